"""A background save holds the values at the call, and its outcome always reaches the caller."""

import json
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import resilient_optim as ro
from resilient_optim.serialization.format.finite import FiniteCheck, passes
from resilient_optim.serialization.format.shard_writer import bytes_of
from resilient_optim.serialization.store.local import LocalStore
from resilient_optim.serialization.writing.frozen_weights import FrozenWeights
from tests.checkpoint.manager.helpers import advance, filled, flip, held_at, resumed, strict, warns
from tests.support import ROOT, Net, assert_same, everything, train
from tools.campaigns.subject import Place, Reference, Subject, unlisted_files

pytestmark = strict


def test_a_run_goes_on_bit_for_bit_in_any_store(anywhere):
    for start in (0, 2):
        subject = Subject()
        with subject.manager(anywhere, keep_last=2) as run:
            assert subject.resume(run).step == start
            advance(subject, run, 2)
    assert run.steps() == [3, 4]
    assert resumed(anywhere) == (4, Reference()[4])
    assert unlisted_files(anywhere) == []


def test_the_checkpoint_holds_the_values_at_the_call(subject, disk):
    subject.extras["data"] = data = {"seen": [1], "counts": torch.zeros(3)}
    with subject.manager(disk) as run, held_at("entries"):
        run.save(subject.train())
        expected = subject.digest()
        subject.train()
        data["seen"].append(2)
        data["counts"] += 1
    assert_same(subject.resume(subject.manager(disk)).extras["data"]["counts"], torch.zeros(3))
    assert (subject.digest(), data["seen"]) == (expected, [1])


@pytest.mark.parametrize("options", [{}, {"weights": False}, {"state_format": "bf16"}])
def test_background_and_blocking_saves_write_the_same(subject, root, options):
    subject.train()
    manifests = []
    for name in ("background", "blocking"):
        with subject.manager(Place(str(root / name)), **options) as run:
            run.save(1, blocking=name == "blocking")
        manifests.append(json.loads((root / name / "step-1/manifest.json").read_bytes()))
    for key in ("weights", "optimizers", "tensors"):
        assert manifests[0][key] == manifests[1][key]
    assert all(len(weight["fingerprint"]) > 16 for weight in manifests[0]["weights"].values())


def test_the_copy_reuses_its_memory_and_follows_an_edit(root):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    with ro.CheckpointManager(root, optimizer, model) as run:
        train(model, optimizer)
        with torch.inference_mode():
            run.save(1)
        first = dict(run._staging._buffers)
        model.b = nn.Linear(32, 32, bias=False)
        model.embed = nn.Embedding(24, 32)
        with pytest.warns(ro.ResilientOptimWarning, match="parameter 4 is dropped"):
            ro.rebind(optimizer, model)
        run.save(2)
        assert run._staging._buffers["a.weight"] is first["a.weight"]
        assert "b.bias" not in run._staging._buffers
        expected = everything(optimizer, model)
        train(model, optimizer)
        assert run.resume().step == 2
    assert_same(everything(optimizer, model), expected)


@pytest.mark.parametrize("call", ["wait", "close", "save", "maybe_save"])
def test_a_writers_error_reaches_the_caller_once(subject, disk, call, caplog):
    run = subject.manager(disk, every_steps=1000)
    with mock.patch.object(LocalStore, "commit", side_effect=ro.StorageError("No room.")):
        run.save(subject.train())
        with pytest.raises(ro.StorageError, match="No room"):
            for _ in range(3000):  # maybe_save does not wait
                getattr(run, call)(*[2] * ("save" in call))
                time.sleep(0.01)
    assert "Saving step 1" in caplog.text
    assert run.steps() == [] and unlisted_files(disk) == []


def test_exit_waits_and_a_forked_child_can_save(root):
    script = """
import os, sys, threading, time
from resilient_optim.serialization.store.local import LocalStore
from tools.campaigns.subject import Place, Subject

write, parent, ending = LocalStore.write, os.getpid(), threading.Event()
def late(*args):
    if os.getpid() == parent:
        ending.wait()
        time.sleep(0.2)
    write(*args)
LocalStore.write = late

subject = Subject(1200)
run = subject.manager(Place(sys.argv[1] + "/parent"))
run.save(1)
if os.fork() == 0:
    run.close()
    with subject.manager(Place(sys.argv[1] + "/child")) as own:
        own.save(2)
    os._exit(0)
status = os.wait()[1]
ending.set()
sys.exit(status and 1)
"""
    subprocess.run([sys.executable, "-c", script, root], cwd=ROOT, check=True, timeout=120)
    assert ro.verify(root / "parent/step-1")["ok"] and ro.verify(root / "child/step-2")["ok"]


def test_intervals(subject, disk):
    with subject.manager(disk, every_steps=4) as run:
        assert [step for step in (0, 1, 3, 4, 4, 5, 9, 11) if run.maybe_save(step)] == [4, 9]
    with mock.patch("resilient_optim.checkpoint.triggers.time") as clock:
        clock.monotonic.return_value = 0
        with subject.manager(disk, every_seconds=60) as run:
            run.resume()
            for step in range(10, 17):
                clock.monotonic.return_value += 25
                run.maybe_save(step)
            assert run.steps() == [4, 9, 12, 15]


def test_a_signal_saves_at_the_next_boundary(subject, disk, root):
    seen = []
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.append(True))
    with subject.manager(disk, save_on_signals=True) as run:
        assert not run.maybe_save(1)
        signal.raise_signal(signal.SIGUSR1)
        assert seen and not root.exists()
        assert run.maybe_save(2) and not run.should_stop
        assert (root / "step-2/manifest.json").exists()
        if (worker := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]) == -signal.SIGTERM
        run.save(3)
        signal.raise_signal(signal.SIGTERM)
        assert not run.should_stop
        assert run.maybe_save(3) and run.should_stop
        assert (root / "step-3/manifest.json").exists()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    signal.signal(signal.SIGUSR1, before)


def test_a_signal_saves_even_after_a_failed_save(subject, disk):
    with subject.manager(disk, save_on_signals=[signal.SIGUSR2]) as run:
        failures = [ro.StorageError("Once."), *[mock.DEFAULT] * 9]
        flaky = mock.Mock(side_effect=failures, wraps=LocalStore.write)
        with mock.patch.object(LocalStore, "write", lambda *args: flaky(*args)):
            run.save(1)
            signal.raise_signal(signal.SIGUSR2)
            with pytest.raises(ro.StorageError, match="Once"):
                run.maybe_save(1)
        assert run.steps() == [1]


@pytest.mark.parametrize("where", ["weight", "state"])
def test_non_finite_saves_never_displace_the_last_healthy_one(subject, disk, where):
    with subject.manager(disk, keep_last=1, keep_optimizer_last=1) as run:
        digests = advance(subject, run, 2)
        bias = subject.model[1].bias
        (bias.data if where == "weight" else subject.optimizer.state[bias]["exp_avg"])[3] = -1e999
        with pytest.raises(ro.CheckpointExistsError, match="non-finite"):
            run.save(2, blocking=True, overwrite=True)
        for step in (3, 4):
            with warns(r"non-finite values in 1\.bias"):
                run.save(step)
                run.wait()
        assert run.steps() == [2, 4]
    with warns("Skipped step 4"):
        assert resumed(disk) == (2, digests[2])
    with warns("Step 4 was asked for"):
        assert resumed(disk, 4) == (4, subject.digest())


def test_infinities_that_are_meant(subject, disk):
    subject.model.register_buffer("mask", torch.full((3,), -torch.inf))
    subject.manager(disk.below("mask")).save(1, blocking=True)
    subject.model[1].bias.data[0] = torch.inf
    subject.manager(disk.below("unchecked"), check_finite=False).save(1, blocking=True)
    assert ro.verify(disk.url + "/mask")["ok"] and ro.verify(disk.url + "/unchecked")["ok"]


@pytest.mark.parametrize(
    "name",
    "float64 float32 bfloat16 float16 float8_e5m2 float8_e4m3fn float8_e4m3fnuz".split(),  # noqa: SIM905
)
def test_the_health_check_agrees_with_torch(name):
    dtype = getattr(torch, name)
    limit = torch.finfo(dtype)
    for value in (0.0, -0.0, limit.max, limit.min, limit.tiny, 1e999, -1e999, 1e999 * 0):
        for sign in (1, -1):
            tensor = torch.tensor([1, -1, value], dtype=torch.float64).copysign(sign).to(dtype)
            data, exact = bytes_of(tensor), tensor.double()
            assert passes(data, name, FiniteCheck.FINITE) == exact.isfinite().all()
            assert passes(data, name, FiniteCheck.NO_NAN) != exact.isnan().any()


def test_frozen_weights_are_written_once(subject, disk, root):
    filled(disk, 2, keep_last=2)
    (first,) = (root / "shared").iterdir()
    assert set(load_file(first)) == {"0.weight", "0.bias"}
    with subject.manager(disk, keep_last=2) as run:
        subject.resume(run)
        advance(subject, run, 2)
        assert list((root / "shared").iterdir()) == [first]
        assert "0.weight" not in load_file(*(root / "step-4").glob("model-*"))
        for param in subject.model[0].parameters():
            param.data += 1  # which leaves no trace in the tensor's version
        digests = advance(subject, run, 1)
        assert first.exists() and resumed(disk) == (5, digests[5])
        advance(subject, run, 1)
        assert not first.exists() and ro.verify(root)["ok"]


def test_a_damaged_shared_file_is_not_built_upon(subject, disk, root):
    filled(disk, 1)
    flip(root / "shared", "*")
    with subject.manager(disk) as run:
        run.resume(weights=False)
        with warns("wrote its frozen weights again"):
            run.save(2, blocking=True)
    assert ro.verify(root / "step-2")["ok"]


@pytest.mark.parametrize(
    "options",
    [
        {"keep_last": 0},
        {"keep_every": 1.5},
        {"best_mode": "low"},
        {"every_steps": 0},
        {"every_seconds": -1},
        {"state_format": "int3"},
        {"save_on_signals": [signal.SIGKILL]},
    ],
)
def test_wrong_settings(subject, disk, options):
    with pytest.raises(ro.InvalidArgumentError, match=next(iter(options))):
        subject.manager(disk, **options)


def test_wrong_calls(subject, disk, root):
    with subject.manager(disk) as run:
        for arguments in [
            (-1,),
            (1.0,),
            (1, {"loss": "low"}),
            (1, {"loss": torch.ones(2)}),
            (1, 2),
        ]:
            with pytest.raises(ro.InvalidArgumentError):
                run.save(*arguments)
    with pytest.raises(ro.InvalidArgumentError, match="closed"):
        run.save(1)
    assert not root.exists()


def test_a_frozen_weight_that_changes_while_it_is_written_again_is_not_committed(
    tmp_path, monkeypatch
):
    """An unchanged one is not copied, so its lost file is written from the live tensor."""
    model = torch.nn.Linear(8, 8)
    model.weight.requires_grad_(False)
    divide = FrozenWeights.divide

    def change_then_divide(*arguments):
        model.weight.data += 1
        return divide(*arguments)

    with ro.CheckpointManager(tmp_path, ro.AdamW(model), model) as run:
        run.save(1)
        run.wait()
        for file in (tmp_path / "shared").iterdir():
            file.unlink()
        with monkeypatch.context() as patch, pytest.raises(ro.StorageError, match="was changed"):
            patch.setattr(FrozenWeights, "divide", change_then_divide)
            run.save(2)
            run.wait()
        assert run.steps() == [1]
        run.save(2)
    assert torch.equal(ro.read_weights(tmp_path / "step-2")["weight"], model.weight)
