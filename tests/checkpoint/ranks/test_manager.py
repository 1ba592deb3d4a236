"""The manager on several ranks: one history, one choice, one answer to a signal."""

import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist

import resilient_optim as ro
from resilient_optim.demo.language_model import LanguageModel
from resilient_optim.serialization.store.local import LocalStore
from tests.checkpoint.ranks.jobs import gathered, job, on_ranks, train
from tests.checkpoint.ranks.test_failures import flip_last_byte, full_disk, real_write
from tests.s3_servers import moto_server  # noqa: F401
from tests.support import assert_same, python, shake


def keep_and_resume(folder, how):
    def frozen_job(seed):
        model, optimizer = job("alone" if how == "ddp" else how, seed=seed, vocabulary=3001)
        model.embed.requires_grad_(False)
        return torch.nn.parallel.DistributedDataParallel(
            model
        ) if how == "ddp" else model, optimizer

    model, optimizer = frozen_job(0)
    states, rules = {}, {"keep_last": 4, "keep_optimizer_last": 3, "every_steps": 2}
    with ro.CheckpointManager(folder, optimizer, model, **rules) as run:
        assert run.resume().step == 0
        for step in range(1, 11):
            train(model, optimizer, 1)
            states[step] = gathered(model, optimizer)
            assert run.maybe_save(step, {"loss": dist.get_rank()}) == (step % 2 == 0)
        assert run.steps() == [4, 6, 8, 10]
    assert_same(ro.read_weights(folder / "step-4"), states[4]["weights"])
    assert ro.verify(folder)["ok"]
    assert len(list(folder.glob("shared/*"))) == 2  # one for each rank, and for all the steps
    dist.barrier()
    if dist.get_rank() == 0:
        flip_last_byte(next(folder.glob("step-10/optimizer-*-100000.safetensors")))
    dist.barrier()

    model, optimizer = frozen_job(1)
    with ro.CheckpointManager(folder, optimizer, model) as run:
        with pytest.warns(ro.ResilientOptimWarning, match="Skipped step 10.*checksum"):
            assert run.resume().step == 8
        assert_same(gathered(model, optimizer), states[8])
        for kind, step in [(ro.CorruptCheckpointError, 10), (ro.CheckpointNotFoundError, 3)]:
            with pytest.raises(kind):
                run.resume(step)
        assert run.resume(6).step == 6
        run.save(7)
        run.wait()
        with pytest.raises(ro.CheckpointExistsError):
            run.save(7)
    assert len(list(folder.glob("shared/*"))) == 2
    model, optimizer = job(how, vocabulary=5)
    with pytest.raises(ro.MismatchError, match="does not match"):
        ro.CheckpointManager(folder, optimizer, model).resume()


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_ranks_prune_share_frozen_weights_and_pass_over_one_ranks_damage(tmp_path, how):
    on_ranks(2, keep_and_resume, tmp_path, how)


def through_s3(url, options):
    model, optimizer = job("fsdp")
    train(model, optimizer)
    with ro.CheckpointManager(url, optimizer, model, keep_last=1, storage_options=options) as run:
        run.save(1)
        run.save(2)
    expected = gathered(model, optimizer)
    model, optimizer = job("ddp", seed=1)
    assert ro.load(url, optimizer, model, storage_options=options).step == 2
    assert_same(gathered(model, optimizer), expected)


def test_ranks_save_to_s3_and_load_from_it(moto_server):  # noqa: F811
    url, options = f"{moto_server.new_bucket()}/run", moto_server.storage_options
    on_ranks(2, through_s3, url, options)
    (result,) = ro.verify(url, storage_options=options)["checkpoints"]
    assert (result["step"], result["status"]) == (2, "ok")


def preempt(folder):
    model, optimizer = job("fsdp")
    with ro.CheckpointManager(folder / "signal", optimizer, model, save_on_signals=True) as run:
        for step in range(1, 10):
            train(model, optimizer, 1)
            if (step, dist.get_rank()) == (3, 2):
                signal.raise_signal(signal.SIGTERM)
            run.maybe_save(step)
            if run.should_stop:
                break
        assert (step, run.steps()) == (3, [3])
    seconds = 1e-6 if dist.get_rank() == 1 else 1e6  # stands for one clock that is ahead
    with ro.CheckpointManager(folder / "clock", optimizer, model, every_seconds=seconds) as run:
        assert run.maybe_save(1)
        assert run.steps() == [1]


def test_one_ranks_signal_or_clock_makes_all_save(tmp_path):
    on_ranks(3, preempt, tmp_path)


def signal_at_the_end(folder):
    model, optimizer = job("fsdp")
    run = ro.CheckpointManager(folder, optimizer, model, save_on_signals=True)
    with pytest.raises(SystemExit), run:
        train(model, optimizer)
        run.maybe_save(2)
        if dist.get_rank() == 1:
            signal.raise_signal(signal.SIGTERM)
    assert run.should_stop
    assert_same(ro.read_state(folder / "step-2"), gathered(model, optimizer)["state"])


def test_one_ranks_signal_after_the_last_step_makes_all_save_and_stop(tmp_path):
    on_ranks(2, signal_at_the_end, tmp_path)


def live_with_damage(folder, how):
    def frozen_job(**sizes):
        model, optimizer = job("alone" if how == "ddp" else how, vocabulary=3001, **sizes)
        model.embed.requires_grad_(False)
        return model, optimizer

    def spoil(pattern):
        dist.barrier()
        if dist.get_rank() == 0:
            flip_last_byte(next(folder.glob(f"{pattern}-*-100000.safetensors")))
        dist.barrier()

    model, optimizer = frozen_job()
    with ro.CheckpointManager(folder, optimizer, model) as run:
        torch.manual_seed(0)
        train(model, optimizer)
        run.save(1, blocking=True)
        expected = gathered(model, optimizer)
        spoil("shared/frozen")
        with pytest.warns(ro.ResilientOptimWarning, match="Step 2 wrote its frozen weights again"):
            run.save(2, blocking=True)
    assert ro.verify(folder / "step-2")["ok"]
    spoil("step-2/optimizer")
    model, optimizer = frozen_job()
    with pytest.warns(ro.ResilientOptimWarning) as told:
        assert ro.load(folder, optimizer, model).step == 1
    assert "Skipped step 2" in str(told[0].message) and told[0].filename == __file__
    assert dist.get_rank() == 0 or "already held the saved values" in str(told[1].message)
    assert_same(gathered(model, optimizer), expected)

    model, optimizer = frozen_job(layers=1)
    with ro.CheckpointManager(folder, optimizer, model, keep_last=1) as run:
        with pytest.warns(ro.ResilientOptimWarning) as told:
            run.resume(migrate=True)
        assert "--release 1" in str(told[-1].message)
        with pytest.warns(ro.ResilientOptimWarning, match="frozen weights again"):
            run.save(3, blocking=True)
        assert run.steps() == [1, 3]
        with pytest.raises(ro.CheckpointExistsError, match="held"):
            run.save(1, overwrite=True)


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_ranks_mend_shared_files_pass_over_damage_and_hold_a_step(tmp_path, how):
    on_ranks(2, live_with_damage, tmp_path, how)


def train_during_a_save(folder):
    model, optimizer = job("fsdp")
    go, rank = threading.Event(), dist.get_rank()
    LocalStore.write = lambda *arguments: (rank == 0 or go.wait(), real_write(*arguments))
    with ro.CheckpointManager(folder, optimizer, model, save_on_signals=True) as run:
        train(model, optimizer)
        expected = gathered(model, optimizer)
        collectives = dist.group.WORLD._get_sequence_number_for_group()
        run.save(2)
        assert dist.group.WORLD._get_sequence_number_for_group() == collectives > 0
        for step in range(3, 8):  # the first rank's writer waits for the second's all the while
            train(model, optimizer, 1)
            assert not run.maybe_save(step)
        assert not (folder / "step-2" / "manifest.json").exists()
        dist.barrier()
        collectives = dist.group.WORLD._get_sequence_number_for_group()
        go.set()
        run.wait()
        assert dist.group.WORLD._get_sequence_number_for_group() == collectives
        assert_same(ro.read_state(folder), expected["state"])

        LocalStore.write = full_disk if rank else real_write
        run.save(8)
        with pytest.raises(ro.StorageError, match="No space"):
            for step in range(9, 10_000):
                run.maybe_save(step)
        LocalStore.write = real_write

        if rank == 1:
            optimizer.state[model.head.bias]["exp_avg"].to_local().fill_(torch.nan)
        with pytest.warns(ro.ResilientOptimWarning, match="non-finite values in head.bias/exp_avg"):
            run.save(step, blocking=True)
    return step


def test_background_saves_make_no_collective_and_fail_on_all_ranks_at_one_step(tmp_path):
    assert len(set(on_ranks(2, train_during_a_save, tmp_path))) == 1


def test_the_example_under_torchrun_goes_on_from_one_process(tmp_path):
    model = LanguageModel()
    optimizer = ro.Adam8bit(model, backend="torch")
    shake(model, optimizer, 1)
    with ro.CheckpointManager(tmp_path, optimizer, model) as run:
        run.save(17)
    launcher = ["-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    text = python(*launcher, "examples/fsdp.py", tmp_path, 20, env=environment, timeout=300)
    assert "2 ranks went from step 17 to 20" in text
    assert ro.inspect(tmp_path / "step-20")["step"] == 20
    assert ro.verify(tmp_path)["ok"]
