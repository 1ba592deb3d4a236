"""Saves in the background: training goes on, and nothing is removed before the commit."""

import threading
import warnings

import pytest
import torch
from accelerate.utils import ProjectConfiguration
from lightning.pytorch.callbacks import LambdaCallback
from transformers import TrainerCallback

import resilient_optim as ro
from resilient_optim.integrations.lightning import ResilientStrategy
from resilient_optim.serialization.store.local import LocalStore
from tests.integrations.jobs import arguments, assert_same_run, llama, trained, trainer
from tests.integrations.test_accelerate import Job
from tests.integrations.test_lightning import Pair, fit, outcome
from tests.integrations.test_trainer import Scores, folders, with_best
from tests.integrations.test_trainer_remote import Stop, bucket  # noqa: F401
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")


@pytest.fixture
def disk(monkeypatch):
    """Shards for the folder `slow` wait until `go` is set, and those for `full` fail."""

    class Disk:
        slow = full = None
        go = threading.Event()

    write = LocalStore.write

    def held(store, *args):
        if store.name == Disk.slow:
            assert Disk.go.wait(60), "training did not go on during the save"
        if store.name == Disk.full:
            raise ro.StorageError("No space left on device")
        write(store, *args)

    monkeypatch.setattr(LocalStore, "write", held)
    yield Disk
    Disk.go.set()


def test_the_trainer(tmp_path, disk):
    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            if state.global_step == 6:
                assert folders(tmp_path / "a") == ["checkpoint-2", "checkpoint-4"]
                assert not (tmp_path / "a/checkpoint-4/manifest.json").exists()
                disk.go.set()
                made.wait_for_save()
                assert folders(tmp_path / "a") == ["checkpoint-4"]
                ro.copy(tmp_path / "a/checkpoint-4", tmp_path / "copy")

    disk.slow, args = "checkpoint-4", arguments(tmp_path / "a", save_total_limit=1)
    made = trainer(llama(), args, background=True, callbacks=[Watch()])
    made.train()
    assert folders(tmp_path / "a") == ["checkpoint-6"]
    assert not (tmp_path / "a/checkpoint-6/unfinished").exists()
    saved_args = torch.load(tmp_path / "a/checkpoint-6/training_args.bin", weights_only=False)
    assert args.save_total_limit == saved_args.save_total_limit == 1
    assert_same_run(trained(llama(seed=1), tmp_path / "b", resume=tmp_path / "copy"), made)


@pytest.mark.parametrize("step", [4, 6])
def test_a_failure_reaches_the_trainer_and_loses_nothing(tmp_path, disk, step):
    disk.full, args = f"checkpoint-{step}", arguments(tmp_path, save_total_limit=1)
    with pytest.raises(ro.StorageError, match="No space"):
        trained(llama(), args, background=True)
    disk.full = None
    with pytest.raises(ro.CheckpointNotFoundError, match="no finished checkpoint"):
        trained(llama(), args, resume=tmp_path / f"checkpoint-{step}")
    with pytest.warns(ro.ResilientOptimWarning, match="cut short"):
        assert trained(llama(), args, resume=True).resume_report.step == step - 2


def test_the_best_model_stored_once_at_a_url(tmp_path, bucket):  # noqa: F811
    options = bucket.options | {"background": True, "model_files": False}
    scores = Scores()
    trained(llama(), **with_best(tmp_path / "a", scores, Stop(), save_total_limit=2), **options)
    second = with_best(tmp_path / "b", Scores(), save_total_limit=2)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ro.ResilientOptimWarning)
        resumed = trained(llama(seed=1), **second, **options, resume=True)
    assert_same(resumed.model.state_dict(), scores.best)
    assert bucket.folders() == ["checkpoint-2", "checkpoint-6"]
    keys = bucket.keys()
    assert "run/checkpoint-6/config.json" in keys
    assert not [key for key in keys if key.endswith(("unfinished", "model.safetensors"))]


def test_accelerate(tmp_path, disk):
    def job():
        config = ProjectConfiguration(
            str(tmp_path), automatic_checkpoint_naming=True, total_limit=1
        )
        return Job(project_config=config)

    first, disk.slow, disk.full = job().train(2), "checkpoint_1", "checkpoint_2"
    first.accelerator.save_state(background=True)
    first.accelerator.save_state(background=True)
    expected = first.train(3).outcome()
    assert (tmp_path / "checkpoints/checkpoint_0/manifest.json").exists()
    disk.go.set()
    first.accelerator.save_state(background=True)
    with pytest.raises(ro.StorageError, match="No space"):
        first.accelerator.end_training()
    assert [each.parent.name for each in tmp_path.glob("*/*/manifest.json")] == ["checkpoint_1"]
    resumed = job()
    resumed.accelerator.load_state()
    assert_same(resumed.train(3).outcome(), expected)


def test_frozen_weights_are_in_every_save(tmp_path):
    job = Job()
    job.model.a.requires_grad_(False)
    for step in range(3):
        job.model.a.weight.data.fill_(step // 2)
        job.train(1).accelerator.save_state(tmp_path / str(step), background=True)
        job.accelerator.wait_for_save()
        assert_same(ro.read_weights(tmp_path / str(step)), job.model.state_dict())


def test_lightning(tmp_path, disk):
    def watch(trainer, module, *batch):
        if trainer.global_step == 16:
            assert (tmp_path / "a/epoch=0.ckpt/manifest.json").exists()
            assert not (tmp_path / "a/epoch=1.ckpt/manifest.json").exists()
            disk.go.set()
            trainer.save_checkpoint(tmp_path / "by hand")
            assert ro.inspect(tmp_path / "by hand")["step"] == 16
            assert folders(tmp_path / "a") == ["epoch=1.ckpt"]

    disk.slow, disk.full = "epoch=1.ckpt", "epoch=2.ckpt"
    options = {"strategy": ResilientStrategy(background=True), "keep": {}}
    callbacks, module = [LambdaCallback(on_train_batch_end=watch)], Pair()
    with pytest.raises(ro.StorageError, match="No space"):
        fit(module, tmp_path / "a", 3, callbacks=callbacks, **options)
    disk.full = None
    resumed = fit(Pair(), tmp_path / "b", 3, tmp_path / "a/epoch=1.ckpt")
    assert_same(outcome(resumed), outcome(module.trainer))


def test_what_cannot_wait_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.Trainer.init_hf_repo", lambda self: None)
    with pytest.raises(ro.InvalidArgumentError, match="save_last='link'"):
        strategy = ResilientStrategy(background=True)
        fit(Pair(), tmp_path, 1, strategy=strategy, keep={"save_last": "link"})
    with pytest.raises(ro.InvalidArgumentError, match="hub_strategy='end'"):
        trainer(llama(), arguments(tmp_path, push_to_hub=True), background=True)
