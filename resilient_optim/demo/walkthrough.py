"""Train, get killed, resume, edit the model, resume again: each in a real process."""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from ..analysis.inspecting import inspect
from ..analysis.summary import render
from ..schema.errors import CheckpointExistsError, ResilientOptimError

KILL_AT = 70
_PROGRESS = re.compile(r"step (\d+) loss (\S+)( saved)?")

Say = Callable[[str], None]


def _job(say: Say, checkpoint: Path, *arguments: str, kill_at: int | None = None) -> dict[int, str]:
    """Run the job, passing on what it prints. Returns the loss at each step, digit for digit."""
    command = [sys.executable, "-m", f"{__package__}.job", str(checkpoint), *arguments]
    losses = {}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            for line in job.stdout or ():
                if not (progress := _PROGRESS.fullmatch(line.rstrip())):
                    say(f"   {line.rstrip()}")
                    continue
                step = int(progress[1])
                losses[step] = progress[2]
                if len(losses) == 1 or step % 25 == 0:
                    say(f"   step {step:3}  loss {float(progress[2]):.3f}{progress[3] or ''}")
                if step == kill_at:
                    say(f"   step {step:3}  killed, with no chance to clean up")
                    return losses
            if job.wait():
                raise ResilientOptimError(f"The training job ended with status {job.returncode}.")
        finally:
            job.kill()
    return losses


def run_demo(directory: Path, say: Say) -> None:
    checkpoint = directory / "checkpoint"
    if checkpoint.exists():
        raise CheckpointExistsError(f"{checkpoint} exists. Remove it, or name another directory.")
    say("1. Train a small transformer on Python's language reference with Adam8bit.")
    first = _job(say, checkpoint, "99", kill_at=KILL_AT)

    say("\n2. Resume in a new process.")
    second = _job(say, checkpoint, "150")
    repeated = sorted(first.keys() & second.keys())
    if not repeated or any(first[step] != second[step] for step in repeated):
        raise ResilientOptimError("The resumed run does not repeat the killed one exactly.")
    say(f"   Steps {repeated[0]} to {repeated[-1]} ran in both processes: every loss is identical.")

    say("\n3. Add 8 word tokens, insert a layer in the middle, and resume with migrate=True.")
    say("   (A token now stands for more text, so the loss starts higher.)")
    _job(say, checkpoint, "250", "edit")

    say(f"\n4. roptim inspect {checkpoint}\n")
    say(render(inspect(checkpoint)))
