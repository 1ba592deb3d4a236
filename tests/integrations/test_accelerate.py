"""Accelerate: preparing our optimizers, and saving and loading through it."""

import copy
import warnings

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from torch import nn
from torch.optim.lr_scheduler import StepLR

import resilient_optim as ro
from resilient_optim.integrations.accelerate import ResilientAccelerator
from tests.integrations.jobs import NAMES
from tests.support import Net, actions, assert_same, everything, shake, state_of, train

BOTH = pytest.mark.parametrize("kind", [Accelerator, ResilientAccelerator])


class Counter:
    value = 0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Job:
    def __init__(self, kind=ResilientAccelerator, optimizer=ro.Adam8bit, model=None, **options):
        scaled = options.pop("scaled", False)
        self.accelerator = kind(cpu=True, **options)
        if scaled:  # Accelerate makes one itself only where there is a GPU
            self.accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        model = Net() if model is None else model
        optimizer = optimizer(model.parameters(), lr=1e-2)
        prepared = self.accelerator.prepare(model, optimizer, StepLR(optimizer, 2, 0.5))
        self.model, self.optimizer, self.scheduler = prepared
        self.counter = Counter()
        self.accelerator.register_for_checkpointing(self.counter)

    def train(self, batches, factor=1.0):
        for _ in range(batches):
            with self.accelerator.accumulate(self.model):
                tokens = torch.randint(20, (16,))
                loss = nn.functional.cross_entropy(self.model(tokens), tokens.roll(1))
                self.accelerator.backward(loss * factor)
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
                self.counter.value += 1
        return self

    def outcome(self):
        scaler = self.accelerator.scaler
        counts = self.counter.value, self.accelerator.step, scaler and scaler.state_dict()
        return everything(self.optimizer, self.model) | {"counts": counts}


@BOTH
@pytest.mark.parametrize(
    "options",
    [{}, {"mixed_precision": "bf16"}, {"scaled": True}, {"gradient_accumulation_steps": 2}],
    ids=["plain", "bf16", "scaled", "accumulating"],
)
def test_resumes_bit_for_bit(tmp_path, kind, options):
    whole = Job(kind, **options).train(6)
    whole.accelerator.save_state(
        tmp_path, **{"safe_serialization": False} if kind is Accelerator else {}
    )
    expected = whole.train(4).outcome()
    assert whole.optimizer.optimizer.optim_steps == 10 // options.get(
        "gradient_accumulation_steps", 1
    )
    resumed = Job(kind, **options)
    resumed.accelerator.load_state(tmp_path)
    assert_same(resumed.train(4).outcome(), expected)
    assert ro.inspect(tmp_path)["step"] > 0


@pytest.mark.parametrize("name", NAMES)
def test_prepare_changes_nothing(name):
    models = [model := Net(), copy.deepcopy(model)]
    optimizers = [getattr(ro, name)(model, backend="torch") for model in models]
    for index in range(2):
        torch.manual_seed(1)
        train(models[index], optimizers[index], 2)
        if index:
            models[1], optimizers[1] = Accelerator(cpu=True).prepare(models[1], optimizers[1])
        train(models[index], optimizers[index], 2)
    assert_same(state_of(optimizers[1]), state_of(optimizers[0]))
    assert_same(models[1].state_dict(), models[0].state_dict())


def test_an_overflow_skips_the_step():
    job = Job(scaled=True).train(1)
    before = state_of(job.optimizer, job.model)
    job.train(1, factor=float("inf"))
    assert job.optimizer.step_was_skipped
    assert_same(state_of(job.optimizer, job.model), before)


def test_an_edited_model_at_a_url(moto_server):
    url, storage = f"{moto_server.new_bucket()}/state", moto_server.storage_options
    first = Job().train(3)
    first.accelerator.save_state(url, step=30, extras={"epoch": 2}, storage_options=storage)
    second = Job(model=Net("cba", vocabulary=24))
    with pytest.raises(ro.MismatchError, match="embed.weight"):
        second.accelerator.load_state(url, storage_options=storage)
    extras = {"epoch": 0}
    report = second.accelerator.load_state(
        url, migrate=True, extras=extras, storage_options=storage
    )
    assert (actions(report), report.step, extras) == ({"embed.weight": "resized"}, 30, {"epoch": 2})
    old, new = (state_of(job.optimizer, job.model) for job in (first, second))
    assert_same(new["a.weight"], old["a.weight"])
    assert_same(second.model.embed.weight[:20], first.model.embed.weight)


def test_a_plain_checkpoint(tmp_path):
    plain = Job(Accelerator, torch.optim.AdamW, scaled=True).train(3)
    plain.accelerator.save_state(tmp_path)
    plain.train(3)
    ours = Job(optimizer=ro.AdamW, scaled=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ro.ResilientOptimWarning)
        ours.accelerator.load_state(tmp_path)
    assert ours.train(3).outcome()["counts"] == plain.outcome()["counts"]
    torch.testing.assert_close(ours.model.state_dict(), plain.model.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("saved_by", [Accelerator, ResilientAccelerator])
def test_a_registered_average_follows_or_warns(tmp_path, saved_by):
    from diffusers.training_utils import EMAModel

    def build(kind, order):
        accelerator, model = kind(cpu=True), Net(order)
        average = EMAModel(model.parameters())
        accelerator.register_for_checkpointing(average)
        train(*accelerator.prepare(model, ro.AdamW(model)))
        return accelerator, average, [name for name, _ in model.named_parameters()]

    accelerator, first, old = build(saved_by, "abc")
    accelerator.save_state(tmp_path)
    accelerator, second, new = build(ResilientAccelerator, "cba")
    if saved_by is Accelerator:
        with pytest.warns(ro.ResilientOptimWarning, match="loaded by position"):
            accelerator.load_state(tmp_path)
    else:
        accelerator.load_state(tmp_path)
        assert_same(
            dict(zip(new, second.shadow_params, strict=True)),
            dict(zip(old, first.shadow_params, strict=True)),
        )


def test_two_models_with_their_optimizers_in_another_order(tmp_path):
    def build(order):
        accelerator = ResilientAccelerator(cpu=True)
        models = accelerator.prepare(Net(), Net(width=16))
        optimizers = ro.Adam8bit(models[0].parameters()), ro.Lion(models[1].parameters())
        schedulers = [StepLR(each, 1) for each in optimizers]
        accelerator.prepare(*optimizers[::order], *schedulers[::order])
        return accelerator, list(zip(models, optimizers, schedulers, strict=True))

    accelerator, before = build(1)
    for steps, (model, optimizer, scheduler) in enumerate(before, 1):
        train(model, optimizer, steps, scheduler)
    accelerator.save_state(tmp_path)
    accelerator, after = build(-1)
    accelerator.load_state(tmp_path)
    for old, new in zip(before, after, strict=True):
        assert_same(state_of(new[1], new[0]), state_of(old[1], old[0]))
        assert new[2].state_dict() == old[2].state_dict()


def test_automatic_names_survive_a_failed_save(tmp_path):
    def job():
        config = ProjectConfiguration(
            str(tmp_path), automatic_checkpoint_naming=True, total_limit=1
        )
        return Job(project_config=config)

    first = job()
    with pytest.raises(ro.CheckpointNotFoundError):
        first.accelerator.load_state()
    for _ in range(2):
        first.train(1).accelerator.save_state()
    with pytest.raises(ro.UnstorableValueError):
        first.train(1).accelerator.save_state(extras={"bad": object()})
    (tmp_path / "checkpoints" / "checkpoint_2").mkdir()  # as a kill leaves it
    second = job()
    assert second.accelerator.load_state().step == 2
    second.accelerator.save_state()
    assert [each.name for each in (tmp_path / "checkpoints").iterdir()] == ["checkpoint_2"]
    assert ro.inspect(tmp_path / "checkpoints")["step"] == 2


def test_hooks_run(tmp_path):
    job, seen = Job(), []
    shake(job.model, job.optimizer)
    job.accelerator.register_save_state_pre_hook(
        lambda models, weights, at: seen.append(len(weights))
    )
    job.accelerator.register_load_state_pre_hook(lambda models, at: seen.append(models.pop()))
    job.accelerator.load_state(job.accelerator.save_state(tmp_path / "new"))
    assert seen == [1, job.model]


def test_bad_arguments(tmp_path):
    with pytest.raises(ro.InvalidArgumentError, match="prepare"):
        ResilientAccelerator(cpu=True).save_state(tmp_path)
    with pytest.raises(ro.InvalidArgumentError, match="Give a location"):
        Job().accelerator.save_state()
    with pytest.raises(ro.InvalidArgumentError, match="'scheduler' itself"):
        Job().accelerator.save_state(tmp_path, extras={"scheduler": 1})
    with pytest.raises(ro.CheckpointNotFoundError):
        Job().accelerator.load_state(tmp_path / "none")


@pytest.mark.filterwarnings("error::resilient_optim.ResilientOptimWarning")
def test_a_longer_schedule_on_a_prepared_optimizer(tmp_path):
    def prepared(length):
        accelerator, model = ResilientAccelerator(cpu=True), torch.nn.Linear(2, 2)
        _, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length)
        return accelerator, optimizer, accelerator.prepare(scheduler)

    accelerator, optimizer, scheduler = prepared(4)
    for _ in range(4):
        optimizer.step()
        scheduler.step()
    accelerator.save_state(tmp_path)
    accelerator, optimizer, _ = prepared(8)
    accelerator.load_state(tmp_path, hyperparameters="current")
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.5)
