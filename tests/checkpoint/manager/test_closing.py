"""A signal that comes after the last `maybe_save` is acted on when the manager closes."""

import gc
import signal
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from torch import nn

import resilient_optim as ro
from tests.checkpoint.manager.helpers import resumed, strict, warns
from tests.support import ROOT, shake
from tools.campaigns.subject import Reference

pytestmark = strict
SCRIPT = """
import os, signal, sys
from tools.campaigns.subject import Place, Subject

subject = Subject()
run = subject.manager(Place(sys.argv[1]), save_on_signals=True, every_steps=100)
run.maybe_save(subject.train(), {"loss": 2})
os.kill(os.getpid(), signal.SIGTERM)
"""


def process(script, root):
    command = [sys.executable, "-c", script, root]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)


def test_the_last_step_is_saved_and_the_process_ends(disk, root):
    done = process(SCRIPT + "run.close()\nprint('went on')", root)
    assert (done.returncode, done.stdout, done.stderr) == (143, "", "")
    assert resumed(disk) == (1, Reference()[1])
    assert ro.inspect(root)["run"]["checkpoints"][0]["metrics"] == {"loss": 2}


def test_the_copy_of_a_background_save_is_freed_without_a_garbage_collection(tmp_path):
    model = nn.Linear(4, 4)
    shake(model, optimizer := torch.optim.AdamW(model.parameters()))
    gc.disable()
    try:
        with ro.CheckpointManager(tmp_path, optimizer, model) as run:
            run.save(1)
            copies = [weakref.ref(held) for held in run._staging._buffers.values()]
        for thread in threading.enumerate():
            if thread.name == "roptim-save":
                thread.join()
        assert copies and not any(copy() for copy in copies)
    finally:
        gc.enable()


def test_a_manager_that_is_never_closed_says_so_at_exit(root):
    assert "SIGTERM came after the last maybe_save" in process(SCRIPT, root).stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_that_would_not_end_the_program_only_saves(subject, disk, number):
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        with subject.manager(disk, save_on_signals=True) as run:
            run.maybe_save(subject.train())
            signal.raise_signal(number)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert run.steps() == [1] and run.should_stop == (number == signal.SIGTERM)


def test_ctrl_c_is_raised_after_the_save(subject, disk):
    run = subject.manager(disk, save_on_signals=[signal.SIGINT])
    with pytest.raises(KeyboardInterrupt), run:
        run.maybe_save(subject.train())
        signal.raise_signal(signal.SIGINT)
    assert run.steps() == [1]


def test_a_second_signal_leaves_a_loop_that_is_stopping_alone(subject, disk):
    with subject.manager(disk, save_on_signals=True) as run:
        signal.raise_signal(signal.SIGTERM)
        assert run.maybe_save(1) and run.should_stop
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    "build", [ro.AdamW, lambda model: torch.optim.AdamW(model.parameters(), fused=True)]
)
def test_a_later_state_is_not_saved_under_the_last_step(root, build):
    optimizer = build(model := nn.Linear(2, 2))
    run = ro.CheckpointManager(root, optimizer, model, save_on_signals=True)
    with warns("SIGTERM came.*not saved"), pytest.raises(SystemExit), run:
        shake(model, optimizer)
        run.maybe_save(2)
        shake(model, optimizer)
        signal.raise_signal(signal.SIGTERM)
    assert run.should_stop and run.steps() == []


def test_an_exception_goes_on_and_nothing_is_saved(subject, disk):
    run = subject.manager(disk, save_on_signals=True)
    with warns("not saved"), pytest.raises(KeyError), run:
        run.maybe_save(1)
        signal.raise_signal(signal.SIGTERM)
        raise KeyError
    assert run.should_stop and run.steps() == []
