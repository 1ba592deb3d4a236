"""Choose the checkpoint of a run to resume from, skipping those that fail."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..migration.report import Report
from ..schema.errors import CheckpointNotFoundError, CorruptCheckpointError, MismatchError
from ..schema.text import plural
from ..serialization.format.manifest import NewerFormatError
from ..serialization.runs.listing import CheckpointInfo, newest_first

Attempt = Callable[[CheckpointInfo], Report]
"""Loads one checkpoint, or raises and changes nothing."""


class Resumption(NamedTuple):
    """The checkpoint that was loaded, its report, and what was skipped on the way."""

    saved: CheckpointInfo | None
    """None on a new run."""
    report: Report
    warnings: list[str]
    damaged: list[CheckpointInfo]
    held: Sequence[int] = ()
    """The steps of the run that may not be replaced."""


def resume_newest(url: str, run: list[CheckpointInfo], attempt: Attempt) -> Resumption:
    skipped: list[str] = []
    damaged: list[CheckpointInfo] = []
    for saved in newest_first(run):
        if saved.status == "unsupported":
            raise NewerFormatError(f"{saved.problem} To pass over it, call resume(step=...).")
        problem = saved.problem
        if saved.status == "ok":
            try:
                report = attempt(saved)
            except CorruptCheckpointError as error:
                problem = str(error)
                damaged.append(saved)
            else:
                return Resumption(saved, report, skipped + _history_warnings(saved, run), damaged)
        skipped.append(f"Skipped step {saved.step}. {problem}")
    if all(saved.status == "unfinished" for saved in run):
        report = Report(notes=[f"{url} holds no checkpoint, so this is a new run."])
        return Resumption(None, report, skipped, [])
    raise CorruptCheckpointError(
        f"{url} holds checkpoints, but none can be resumed. {' '.join(skipped[:10])} Nothing was "
        "changed. Choose one with resume(step=...), or start again in another location."
    )


def _history_warnings(chosen: CheckpointInfo, run: list[CheckpointInfo]) -> list[str]:
    if chosen.history != "current":
        return [f"Step {chosen.step} is not of the latest history, none of which could be loaded."]
    further = [saved.step for saved in run if saved.history == "other" and saved.step > chosen.step]
    if not further:
        return []
    return [
        f"Step {chosen.step} was written last, but another start in this location left "
        f"{plural(len(further), 'checkpoint')} beyond it. If a job forgot to resume, call "
        f"resume(step={further[-1]})."
    ]


def resume_step(url: str, run: list[CheckpointInfo], step: int, attempt: Attempt) -> Resumption:
    """The step that was asked for, or an error. A non-finite one loads, with a warning."""
    committed = {saved.step: saved for saved in run if saved.status != "unfinished"}
    if step not in committed:
        steps = ", ".join(map(str, list(committed)[-10:]))
        there = f"Its last steps are {steps}." if steps else "It has none at all."
        raise CheckpointNotFoundError(f"{url} has no checkpoint of step {step}. {there}")
    saved = committed[step]
    if not saved.id:
        error = NewerFormatError if saved.status == "unsupported" else CorruptCheckpointError
        raise error(saved.problem)
    if saved.status == "weights-only":
        raise MismatchError(
            f"Step {step} of {url} cannot be resumed. {saved.problem}",
            advice="Nothing was changed. To train on from them with a new optimizer, call "
            f"model.load_state_dict(resilient_optim.read_weights({saved.url!r})).",
        )
    remarks = [f"Step {step} was asked for. {saved.problem}"] if saved.problem else []
    return Resumption(saved, attempt(saved), remarks, [])
