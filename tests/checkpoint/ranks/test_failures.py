"""Whatever goes wrong on one rank is an error on all, and leaves things as they were."""

import os
import random
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial

import resilient_optim as ro
from resilient_optim.checkpoint.ranks.coordinator import find_peers
from resilient_optim.serialization.store.local import LocalStore
from tests.checkpoint.ranks.jobs import Loader, gathered, job, on_ranks, stock, train
from tests.s3_servers import free_port
from tests.support import assert_same

real_write = LocalStore.write


def die_while_writing(store, name, chunks, size):
    def cut():
        yield next(iter(chunks))
        os.kill(os.getpid(), signal.SIGKILL)

    real_write(store, name, cut(), size)


def kill_one(folder, victim):
    model, optimizer = job("fsdp")
    run = ro.CheckpointManager(folder, optimizer, model, keep_last=1)
    train(model, optimizer)
    run.save(1, blocking=True)
    expected = gathered(model, optimizer)
    train(model, optimizer)
    if dist.get_rank() == victim:
        LocalStore.write = die_while_writing
    dist.barrier()
    with pytest.raises(ro.RankError) as caught:
        ro.save(folder / "step-2", optimizer, model, timeout=3)
    return expected, str(caught.value)


def resume(folder):
    model, optimizer = job("fsdp", seed=1)
    with ro.CheckpointManager(folder, optimizer, model) as run:
        with pytest.warns(ro.ResilientOptimWarning, match="Skipped step 2"):
            step = run.resume().step
        state = gathered(model, optimizer)
        run.save(2)
    return step, state


def test_a_killed_rank_is_an_error_on_the_others_and_leaves_nothing(tmp_path):
    for _, message in on_ranks(3, kill_one, tmp_path, 2, dying=[2])[:2]:
        assert "Waited 3 s for rank 2 to save" in message
    assert [path.name for path in tmp_path.iterdir()] == ["step-1"]


def test_after_the_stores_own_process_is_killed_the_earlier_checkpoint_resumes(tmp_path):
    rendezvous = f"tcp://127.0.0.1:{free_port()}"
    _, (expected, message) = on_ranks(2, kill_one, tmp_path, 0, dying=[0], rendezvous=rendezvous)
    assert "store cannot be reached" in message
    assert not (tmp_path / "step-2" / "manifest.json").exists()
    for step, state in on_ranks(3, resume, tmp_path):
        assert step == 1
        assert_same(state, expected)
    assert ro.verify(tmp_path)["ok"]
    assert len({path.name.split("-")[1] for path in tmp_path.glob("step-2/*-*")}) == 1


def full_disk(*arguments, **options):
    raise ro.StorageError("No space left on device")


def failing_saves(folder):
    model, optimizer = job("fsdp")
    rank = dist.get_rank()
    train(model, optimizer)
    ro.save(folder / "good", optimizer, model)
    files = sorted(folder.rglob("*"))

    def fails(kind, words, url=folder / "good", **options):
        with pytest.raises(kind, match=words):
            ro.save(url, optimizer, model, **{"overwrite": True} | options)
        dist.barrier()
        assert sorted(folder.rglob("*")) == files
        dist.barrier()

    for method, victim in (("write", 1), ("write", 0), ("commit", 0)):
        with pytest.MonkeyPatch.context() as patch:
            if rank == victim:
                patch.setattr(LocalStore, method, full_disk)
            fails(ro.StorageError, "No space" if rank == victim else f"Rank {victim} .*No space")
    fails(ro.CheckpointExistsError, "already holds", overwrite=False)
    fails(ro.UnstorableValueError, "without pickle", extras={"odd": object() if rank else 1})
    fails(ro.UnstorableValueError, "is a DTensor", extras={"ema": model.state_dict()})
    fails(ro.RankError, "different steps", step=rank)
    fails(ro.RankError, "but rank 1 to save to .*'alone'", folder / str(rank))
    fails(ro.InvalidArgumentError, "spread over several ranks", process_group="alone")
    fails(ro.InvalidArgumentError, "process_group must be", process_group="mine")
    fails(ro.InvalidArgumentError, "timeout must be", timeout=0)
    pair = dist.new_group([0, 1])
    if rank < 2:
        with pytest.raises(ro.InvalidArgumentError, match="Rank 2 holds some"):
            ro.save(folder / "pair", optimizer, model, process_group=pair)

    model, optimizer = job("alone", seed=rank)
    fails(ro.RankError, "different parameters, or values")
    model, optimizer = job("alone")
    optimizer.state[model.gate.bias] |= {"step": torch.ones(())} if rank else {}
    fails(ro.RankError, "different state", step=1)
    summands = DTensor.from_local(torch.ones(3, 6), init_device_mesh("cpu", (3,)), [Partial()])
    model = nn.ParameterDict({"wide": nn.Parameter(summands)})
    optimizer = stock(model)
    fails(ro.UnstorableValueError, r"wide is placed as \(Partial")


def test_a_save_that_fails_or_is_refused_anywhere_changes_nothing(tmp_path):
    on_ranks(3, failing_saves, tmp_path)
    assert ro.verify(tmp_path / "good")["ok"]


def first_rank_only(folder):
    model, optimizer = job("ddp")
    train(model, optimizer)
    for lonely in (0, 1):
        if dist.get_rank() == lonely:
            with pytest.raises(ro.RankError, match=f"for rank {1 - lonely} .*='alone'"):
                ro.save(folder / "never", optimizer, model, timeout=0.2)
            ro.save(folder / str(lonely), optimizer, model, process_group="alone")
        dist.barrier()
        ro.load(folder / str(lonely), optimizer, model)  # the ranks are still in step
    assert not (folder / "never").exists()


def test_a_missing_peer_is_a_timeout_that_names_the_way_out(tmp_path):
    on_ranks(2, first_rank_only, tmp_path)


def flip_last_byte(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


class Picky(Loader):
    def load_state_dict(self, state):
        if state["position"] and dist.get_rank() == 1:
            raise ValueError("not here")
        super().load_state_dict(state)


def failing_loads(folder):
    model, optimizer = job("fsdp")
    rank = dist.get_rank()
    train(model, optimizer)
    for name in ("good", "optimizer", "index"):
        ro.save(folder / name, optimizer, model, extras={"loader": Loader(5)})
        for file in folder.glob(f"{name}/{name}-*-100000.safetensors") if rank == 0 else ():
            flip_last_byte(file)
    train(model, optimizer)
    before, generator, loader = gathered(model, optimizer), torch.get_rng_state(), Picky()

    def fails(kind, words, name, **options):
        with pytest.raises(kind, match=words):
            ro.load(folder / name, optimizer, model, **options)
        assert_same(gathered(model, optimizer), before)
        assert torch.equal(torch.get_rng_state(), generator)

    fails(ro.CorruptCheckpointError, "fails its checksum", "optimizer")
    fails(ro.CorruptCheckpointError, "the index of rank 1", "index")
    fails(ro.MismatchError, "not here", "good", extras={"loader": loader})
    assert loader.position == 0
    fails(ro.RankError, "would load different things", "good", weights=rank == 0)
    fails(ro.CheckpointNotFoundError, "nowhere", "nowhere")


def test_a_load_that_fails_anywhere_changes_no_rank(tmp_path):
    on_ranks(2, failing_loads, tmp_path)
    for name in ("optimizer", "index"):
        (result,) = ro.verify(tmp_path / name)["checkpoints"]
        assert (result["status"], len(result["problems"])) == ("damaged", 1)


def exchange():
    peers, noise = find_peers(None, 60), random.Random(0).randbytes(4_500_000).hex()
    store, rank = peers.store, dist.get_rank()
    if rank == 0:  # as a job that was killed in its first round leaves it
        store.set("resilient_optim/door", '{"message":"stale"}')
    dist.barrier()
    time.sleep(0.2 * (rank == 0))
    assert peers.coordinator_for("talk").agree(lambda: noise + str(rank), max) == noise + "1"

    dist.barrier()
    keys, slow, answers = store.num_keys(), peers.coordinator_for("work slowly"), []
    slow.lead(lambda: None)
    rounds = (slow.agree(lambda n=n: n + rank, sum) for n in range(20))
    thread = threading.Thread(target=lambda: answers.extend(rounds))
    thread.start()
    assert [peers.coordinator_for("ask").agree(lambda: -rank, sum) for _ in range(20)] == [-1] * 20
    thread.join()
    assert answers == [2 * n + 1 for n in range(20)]
    dist.barrier()
    assert store.num_keys() <= keys
    dist.barrier()


def test_rounds_take_long_messages_and_two_threads_and_leave_no_keys():
    on_ranks(2, exchange, rendezvous=f"tcp://127.0.0.1:{free_port()}")
