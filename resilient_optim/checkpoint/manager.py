"""`CheckpointManager`, which ties together staging, writing, pruning and resuming."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from types import TracebackType
from typing import Any

from torch import distributed

from ..live.interrupts import whole_load
from ..live.model import Model
from ..live.training_state import Optimizers, TrainingState, by_key
from ..migration.groups import Policy
from ..migration.report import Report
from ..migration.weights import WeightPolicy
from ..schema.errors import (
    CorruptCheckpointError,
    InvalidArgumentError,
    RankError,
    warn,
)
from ..schema.slots import STATE_FORMATS
from ..schema.snapshot import Snapshot
from ..schema.text import first_few
from ..serialization.format.reader import Checkpoint
from ..serialization.rules_file import Migrate, as_policy
from ..serialization.runs.holds import how_to_release
from ..serialization.runs.listing import METRICS, CheckpointInfo, scan
from ..serialization.runs.retention import Retention
from ..serialization.store import Location, StorageOptions, open_store
from ..serialization.writing.run_history import RunHistory
from ..tensors.memory import fewer_collections
from .background import Background
from .mending import prepare_mended
from .ranks.coordinator import TIMEOUT, ProcessGroup, find_peers
from .ranks.loading import JointLoad
from .ranks.voting import Vote, count_votes
from .resuming import Attempt, Resumption, resume_newest, resume_step
from .save_jobs import SaveJobs
from .saving import capture, checked_step
from .staging import Staging
from .triggers import Intervals, Signals, asks_to_stop, signal_names, versions


class CheckpointManager:
    """Saves a run's checkpoints in the background, prunes them, and resumes from the newest.

    Args:
        url: the run's directory, on disk or at any fsspec URL.
        optimizer: any torch optimizer, or a dict of several.
        model: supplies the names, weights and buffers. It may be edited between saves.
        extras: as in `save` and `load`. The dict is looked at anew for each save.
        keep_last: keep this many of the newest healthy checkpoints.
        keep_every: keep the steps that are a multiple of this.
        keep_best: keep this many by `best_metric`, the lowest or, with `best_mode="max"`, the
            highest. With none of these three, everything is kept; the newest always is.
        keep_optimizer_last: older checkpoints than this many keep only their weights and extras.
        every_steps, every_seconds: the intervals of `maybe_save`.
        save_on_signals: True for SIGTERM and SIGUSR1, or a list. `maybe_save` acts on them,
            and `close` on those that come later.
        weights, state_format: as in `save`.
        check_finite: False for a model that trains with infinite weights on purpose.
        storage_options: passed to fsspec.
        process_group, timeout: as in `save`. Every rank builds the manager with the same
            arguments, and calls `resume`, `save`, `maybe_save` and `close` at the same points.
    """

    def __init__(
        self,
        url: Location,
        optimizer: Optimizers,
        model: Model | None = None,
        *,
        extras: Mapping[str, Any] | None = None,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        best_metric: str = "loss",
        best_mode: str = "min",
        keep_optimizer_last: int | None = None,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        save_on_signals: bool | Iterable[int] = False,
        weights: bool = True,
        state_format: str | None = None,
        check_finite: bool = True,
        storage_options: StorageOptions = None,
        process_group: ProcessGroup = None,
        timeout: float = TIMEOUT,
    ) -> None:
        if state_format not in (None, *STATE_FORMATS):
            raise InvalidArgumentError(
                f"state_format must be one of {STATE_FORMATS} or None, not {state_format!r}."
            )
        retention = Retention(
            keep_last, keep_every, keep_best, keep_optimizer_last, best_metric, best_mode
        )
        self._history = RunHistory(open_store(url, storage_options), retention)
        self.url = self._history.store.url
        self.optimizer, self.model, self.extras = optimizer, model, extras
        self._peers = find_peers(process_group, timeout)
        self._live()  # wrong arguments show now, and not at the first save
        self.should_stop = False
        """Set by `maybe_save` or `close`, after saving for a signal that asks to stop."""
        self._weights = weights
        self._jobs = SaveJobs(self._history, state_format, check_finite=check_finite)
        self._staging, self._background = Staging(), Background()
        self._started: int | None = None
        """The step of the last save that has not been seen to fail, or that of the resume."""
        self._held: set[int] = set()
        """The steps that were held at a resume."""
        self._reached: tuple[int, Mapping[str, Any] | None, list[int]] | None = None
        """The last step that the loop named, its metrics, and the parameters' versions then."""
        self._closed = False
        self._intervals = Intervals(every_steps, every_seconds)
        self._signals = Signals(save_on_signals)

    def _live(self) -> TrainingState:
        return TrainingState(self.optimizer, self.model, self.extras)

    # Resuming

    def resume(
        self,
        step: int | None = None,
        migrate: Migrate = False,
        weights: WeightPolicy = True,
        hyperparameters: Policy = "saved",
        *,
        low_memory: bool | None = None,
    ) -> Report:
        """Load the newest checkpoint that verifies, or roll back to `step`. Deletes nothing.

        `report.step` is 0 on a new run, and `report.warnings` says what was skipped. Any error
        but `PartialLoadError` has changed nothing. If it loses anything, the checkpoint is held: no
        retention rule removes it. The other arguments are those of `load`.
        """
        self._check_open()
        self.wait()
        self._staging.release()  # the load needs the memory

        def attempt(saved: CheckpointInfo) -> Report:
            try:
                checkpoint = Checkpoint(saved.store)
            except FileNotFoundError:
                raise CorruptCheckpointError("It was removed while being opened.") from None
            with checkpoint.showing_progress("Reading"):
                restoration = prepare_mended(
                    self._live(),
                    checkpoint.snapshot,
                    weights=weights,
                    migrate=policy,
                    hyperparameters=hyperparameters,
                    low_memory=low_memory,
                )
            restoration.apply()
            return restoration.report

        with whole_load(), fewer_collections(not self._history.store.remote):
            if self._peers:
                coordinator = self._peers.coordinator_for(
                    f"resume {self.url}{'' if step is None else f' at {step}'}"
                )
                joint = JointLoad(
                    coordinator, self._live, weights, migrate, hyperparameters, low_memory
                )
                resumed, report, remarks, held = joint.from_run(
                    self._history.store, partial(self._resume_from, step)
                )
                self._history.step = resumed
            else:
                policy = as_policy(migrate)
                _, report, remarks, _, held = self._resume_from(step, attempt)
            self._jobs.resumed()
            self._started, report.step = self._history.step, self._history.step or 0
            self._held.update(held)
            self._reach(self._started)
            self._intervals.restart(report.step)
            report.warnings[:0] = remarks
            warn(*remarks)
        return report

    def _resume_from(self, step: int | None, attempt: Attempt) -> Resumption:
        run = self._history.rescan()
        if step is None:
            found = resume_newest(self.url, run, attempt)
        else:
            found = resume_step(self.url, run, checked_step(step), attempt)
        if not found.saved and (names := self._history.lookalike_entries()):
            found.warnings.append(
                f"This starts a new run, though {self.url} holds {names[-1]}, which no manager "
                "wrote. To go on from that, call resilient_optim.load."
            )
        self._history.resumed(found.saved, found.damaged)
        held = [saved for saved in run if saved.held]
        if found.saved and found.report.lost:
            reason = (
                f"The resume from step {found.saved.step} lost saved state or weights of "
                f"{first_few(found.report.lost)}."
            )
            # A loss that was asked for drew no warning, and neither does its hold.
            told = found.warnings if found.report.warnings else found.report.notes
            told.append(self._history.hold(found.saved.step, reason))
            held.append(found.saved)
        else:
            found.report.notes += [
                f"Step {s.step} is held. {how_to_release(s.store)}" for s in held
            ]
        return found._replace(held=[saved.step for saved in held])

    # Saving

    def save(
        self,
        step: int,
        metrics: Mapping[str, Any] | None = None,
        blocking: bool = False,
        *,
        overwrite: bool = False,
    ) -> None:
        """Save the run as it is now. Waits for the save before it, and raises that one's error.

        Args:
            step: names the checkpoint. One that is damaged or was abandoned is replaced.
            metrics: numbers by name, for `keep_best` and `roptim inspect`.
            blocking: return only once it is committed. This needs no copy of the tensors.
            overwrite: replace a sound checkpoint of this step too, unless it is held.
        """
        self._check_open()
        step, numbers = checked_step(step), self._checked_metrics(metrics)
        self.wait()

        def take() -> Snapshot:
            snapshot = capture(self._live(), step, self._weights)
            snapshot.metadata = snapshot.metadata | {METRICS: numbers}
            return snapshot

        begin = partial(self._jobs.joint, self._peers) if self._peers else self._jobs.single
        job = begin(take, step, None if blocking else self._staging, overwrite)
        remarks = []
        if blocking:
            remarks = job()
        else:
            self._background.start(f"Saving step {step} to {self.url}", job)
        self._started = step
        self._reach(step, numbers)
        self._intervals.restart(step)
        warn(*remarks)

    def _checked_metrics(self, metrics: Mapping[str, Any] | None) -> dict[str, float | None]:
        try:
            items = {} if metrics is None else metrics
            numbers = {
                str(k): float(v.item() if hasattr(v, "item") else v) for k, v in items.items()
            }
        except (AttributeError, TypeError, ValueError, RuntimeError, OverflowError):
            raise InvalidArgumentError(
                f"metrics must be a dict of numbers, as {{'loss': 2.5}}, not {metrics!r:.80}."
            ) from None
        retention = self._history.retention
        alone = not (retention.keep_last or retention.keep_every)
        if (numbers or alone) and retention.keep_best and retention.best_metric not in numbers:
            text = f"keep_best goes by {retention.best_metric!r}, which is not among the metrics."
            warn(f"{text} Pass it, or set best_metric.")
        return {name: value if math.isfinite(value) else None for name, value in numbers.items()}

    def maybe_save(self, step: int, metrics: Mapping[str, Any] | None = None) -> bool:
        """Call this after every step. It saves if an interval has passed or a signal has come.

        After a signal it returns only once the checkpoint is committed; then see `should_stop`.
        """
        self._check_open()
        step = checked_step(step)
        if not (self._intervals.given or self._signals.watching):
            warn("maybe_save never saves without every_steps, every_seconds or save_on_signals.")
        self._reach(step, metrics)
        due = step != self._started and self._intervals.due(step)
        if step in self._held and step != self._started:
            # After a rollback. What is due stays due, and signals wait, for one more step.
            if due:
                warn(f"Step {step} is held and cannot be replaced, so the next step is saved.")
            return False
        vote = Vote(step, self._signals.take(), due, self._background.ended)
        if self._peers and (self._signals.watching or self._intervals.timed):
            vote = count_votes(self._peers.coordinator_for(f"check on {self.url}"), vote)
        elif self._peers:  # the steps alone decide, and a failure is raised by the next save
            vote = vote._replace(ended=False)
        if received := vote.signals:
            try:
                self.wait()
            finally:  # save even if the earlier save failed
                if step != self._started:
                    self.save(step, metrics, blocking=True)
                self.should_stop |= asks_to_stop(received)
            return True
        if vote.ended:
            self.wait()
        if not vote.due:
            return False
        self.save(step, metrics)
        return True

    def _reach(self, step: int | None, metrics: Mapping[str, Any] | None = None) -> None:
        if self._signals.watching:
            self._reached = None if step is None else (step, metrics, self._versions())

    def _versions(self) -> list[int]:
        return versions(by_key(self.optimizer).values())

    def _save_last(self, received: list[int]) -> bool:
        """Save if a signal has come, and add it to `received`. Whether nothing is left unsaved."""
        step, metrics, then = self._reached or (-1, None, None)
        received += self._signals.take()
        vote = Vote(step, received, then != self._versions(), False)
        if self._peers:
            if not distributed.is_initialized():
                return False
            try:
                vote = count_votes(self._peers.coordinator_for(f"close {self.url}"), vote)
            except RankError:  # another rank has failed, and raises an error of its own
                return False
        received[:] = vote.signals
        changed = vote.due
        if received and not changed and step != self._started and step not in self._held:
            self.save(step, metrics, blocking=True)
        return not changed and step == self._started

    # Waiting

    def wait(self) -> None:
        """Block until the save in progress is committed, or raise its error."""
        try:
            remarks = self._background.collect()
        except Exception:
            self._started = None if self._peers else self._history.step
            raise
        warn(*remarks)

    def steps(self) -> list[int]:
        """The committed steps whose manifests can be read, ascending. Waits as `wait` does."""
        self.wait()
        return [saved.step for saved in scan(self._history.store) if saved.id]

    def close(self) -> None:
        """Wait, then give back the copy's memory and the signals.

        For a signal that no `maybe_save` acted on, this saves the last step. If the signal would
        have ended the program, it then raises `SystemExit`.
        """
        listening = self._signals.watching and not self.should_stop
        # An exception may have cut a step short, and the other ranks know nothing of it.
        orderly, saved = sys.exc_info()[1] is None, False
        received: list[int] = []
        try:
            try:
                self.wait()
            finally:  # save even if the earlier save failed
                saved = listening and orderly and self._save_last(received)
        finally:
            self._closed = True
            self._signals.close()
            self._staging.release()
            received += self._signals.take() if listening else []
            self.should_stop |= asks_to_stop(received)
        if received and not saved:
            warn(
                f"{signal_names(received)} came after the last maybe_save, and the work since the "
                "last checkpoint was not saved. That needs a manager that is closed without an "
                "exception, on every rank, with the parameters as they were at that call."
            )
        if orderly:
            self._signals.stop(received)

    def _check_open(self) -> None:
        if self._closed:
            raise InvalidArgumentError(f"The manager of {self.url} is closed. Build a new one.")

    def __enter__(self) -> CheckpointManager:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"CheckpointManager({self.url!r})"
