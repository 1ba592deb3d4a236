"""Real signals in the middle of a load. It is finished first, and then they are delivered."""

import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import resilient_optim as ro
from resilient_optim.live import restore
from resilient_optim.live.optimizer import LiveOptimizer
from tests.checkpoint.ranks import jobs
from tests.support import ROOT, Net, assert_same, everything, state_of, train


@contextmanager
def signalled(*numbers, within=(LiveOptimizer, "_put")):
    """Signal this process at each call of a function: by default, when the state is half there."""
    real = getattr(*within)

    def send(*args):
        for number in numbers:
            os.kill(os.getpid(), number)
        return real(*args)

    with mock.patch.object(*within, send):
        yield


@pytest.fixture(autouse=True)
def handlers():
    before = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def trained():
    model = Net()
    optimizer = ro.AdamW(model, backend="torch")
    train(model, optimizer)
    return optimizer, model


@pytest.fixture
def saved(tmp_path):
    run = trained()
    with ro.CheckpointManager(tmp_path, *run) as manager:
        manager.save(3)
    return everything(*run)


def resume(url, *run):
    with ro.CheckpointManager(url, *run) as manager:
        manager.resume()


@pytest.mark.parametrize("load", [ro.load, resume])
@pytest.mark.parametrize("within", [(LiveOptimizer, "_put"), (restore, "local_rows")])
def test_ctrl_c_waits_for_the_whole_load(load, within, saved, tmp_path):
    run = trained()
    with pytest.raises(KeyboardInterrupt), signalled(signal.SIGINT, within=within):
        load(tmp_path, *run)
    assert_same(everything(*run), saved)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_while_reading_changes_nothing(saved, tmp_path):
    before = everything(*(run := trained()))
    with pytest.raises(KeyboardInterrupt), signalled(signal.SIGINT, within=(restore, "read_all")):
        ro.load(tmp_path, *run)
    assert_same(everything(*run), before)


def test_ctrl_c_stops_a_replay_and_changes_nothing(tmp_path):
    def scheduled(optimizer, factor):
        return {"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, factor)}

    def press():
        signal.raise_signal(signal.SIGINT)
        return 0.25

    first, run = trained(), trained()
    extras = scheduled(first[0], lambda step: 1)
    extras["scheduler"].last_epoch = 10**8
    ro.save(tmp_path, *first, extras=extras)
    extras = scheduled(run[0], lambda step: 0.5 if step != 9 else press())
    before = everything(*run)
    with pytest.raises(KeyboardInterrupt):
        ro.load(tmp_path, *run, extras=extras, hyperparameters="current")
    assert_same(everything(*run), before)
    assert extras["scheduler"].last_epoch == 0


def test_every_handler_runs_once_and_sees_all_of_it(saved, tmp_path):
    run, seen = trained(), []
    signal.signal(signal.SIGTERM, lambda *_: seen.append(everything(*run)))
    signal.signal(signal.SIGUSR1, lambda *_: seen.append(everything(*run)))
    with pytest.raises(KeyboardInterrupt), signalled(signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        ro.load(tmp_path, *run)
    assert_same(dict(enumerate(seen)), {0: saved, 1: saved})


def test_an_event_loop_hears_of_it_once(saved, tmp_path):
    async def main():
        heard = []
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, heard.append, "stop")
        with signalled(signal.SIGTERM, within=(LiveOptimizer, "install")):
            ro.load(tmp_path, *trained())
        for _ in range(5):
            await asyncio.sleep(0)
        return heard

    assert asyncio.run(main()) == ["stop"]


def test_load_state_dict_runs_its_hooks_too():
    (first, _), (optimizer, _), hook = trained(), trained(), mock.Mock()
    optimizer.register_load_state_dict_post_hook(hook)
    with pytest.raises(KeyboardInterrupt), signalled(signal.SIGINT):
        optimizer.load_state_dict(first.state_dict())
    assert_same(state_of(optimizer), state_of(first))
    hook.assert_called_once()


def test_rebind_keeps_the_groups_with_their_state():
    optimizer, model = trained()
    expected = {name: s for name, s in state_of(optimizer).items() if not name.startswith("c.")}
    model.order.remove("c")
    del model.c
    model.extra = nn.Linear(3, 3)
    with pytest.raises(KeyboardInterrupt), signalled(signal.SIGINT):
        ro.rebind(optimizer, model)
    held = {param for group in optimizer.param_groups for param in group["params"]}
    assert held == set(model.parameters())
    assert_same(state_of(optimizer, model), expected)


def test_a_load_on_another_thread(saved, tmp_path):
    run = trained()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ro.load, tmp_path, *run).result()
    assert_same(everything(*run), saved)


def terminated():
    optimizer, _ = trained()
    optimizer.register_load_state_dict_post_hook(lambda _: print("whole", flush=True))
    with signalled(signal.SIGTERM):
        optimizer.load_state_dict(optimizer.state_dict())
    print("survived")


def test_the_default_action_still_ends_the_process():
    code = "from tests.live.test_interrupts import terminated; terminated()"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "whole\n"), done.stderr


def interrupted_rank(folder, rank):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model, optimizer = jobs.job("fsdp")
    jobs.train(model, optimizer)
    ro.save(folder, optimizer, model)
    expected, finished = jobs.gathered(model, optimizer), False
    jobs.train(model, optimizer)
    with suppress(KeyboardInterrupt), signalled(*[signal.SIGINT] * (dist.get_rank() == rank)):
        ro.load(folder, optimizer, model)
        finished = True
    assert_same(jobs.gathered(model, optimizer), expected)
    return finished


@pytest.mark.parametrize("rank", [0, 1])
def test_one_interrupted_rank_leaves_all_ranks_loaded(rank, tmp_path):
    assert jobs.on_ranks(2, interrupted_rank, tmp_path, rank) == [rank != 0, rank != 1]
