"""`CheckpointManager`. It only joins the steps; see `docs/manager.md` for how they divide."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import TracebackType
from typing import Any

from torch import nn

from ..algos.live.restore import restore
from ..algos.live.run import LiveRun, Optimizers
from ..migration.groups import Policy
from ..migration.report import Report
from ..schema.errors import (
    CorruptCheckpointError,
    InvalidArgumentError,
    ResilientOptimError,
    ResilientOptimWarning,
    StorageError,
)
from ..schema.slots import STATE_FORMATS
from ..schema.text import plural, printable
from ..serialization.document import Flat, flatten
from ..serialization.ledger import Ledger, Placement
from ..serialization.opening import Location, StorageOptions
from ..serialization.progress import progress
from ..serialization.reader import Checkpoint
from ..serialization.retention import Retention
from ..serialization.rules_file import Migrate, as_policy
from ..serialization.run_writer import RunWriter
from ..serialization.runs import METRICS, Saved, scan
from ..serialization.store import open_store
from .background import Background
from .resuming import resume_newest, resume_step
from .saving import capture, checked_step
from .staging import Staging, finish
from .triggers import Intervals, Signals, asks_to_stop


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
        save_on_signals: True for SIGTERM and SIGUSR1, or a list. `maybe_save` acts on them.
        weights, state_format: as in `save`.
        check_finite: False for a model that trains with infinite weights on purpose.
        storage_options: passed to fsspec.
    """

    def __init__(
        self,
        url: Location,
        optimizer: Optimizers,
        model: nn.Module | None = None,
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
    ) -> None:
        if state_format not in (None, *STATE_FORMATS):
            raise InvalidArgumentError(
                f"state_format must be one of {STATE_FORMATS} or None, not {state_format!r}."
            )
        retention = Retention(
            keep_last, keep_every, keep_best, keep_optimizer_last, best_metric, best_mode
        )
        self._ledger = Ledger(open_store(url, storage_options), retention)
        self.url = self._ledger.store.url
        self.optimizer, self.model, self.extras = optimizer, model, extras
        self._live()  # wrong arguments show now, and not at the first save
        self.should_stop = False
        """Set by `maybe_save`, once it has saved for a signal that asks the process to end."""
        self._weights, self._state_format = weights, state_format
        self._writer = RunWriter(self._ledger, check_finite=check_finite)
        self._staging, self._background = Staging(), Background()
        self._started: int | None = None
        """The step of the last save that has not been seen to fail, or that of the resume."""
        self._surveyed = self._closed = False
        self._intervals = Intervals(every_steps, every_seconds)
        self._signals = Signals(save_on_signals)

    def _live(self) -> LiveRun:
        return LiveRun(self.optimizer, self.model, self.extras)

    # Resuming

    def resume(
        self,
        step: int | None = None,
        migrate: Migrate = False,
        weights: bool = True,
        hyperparameters: Policy = "saved",
    ) -> Report:
        """Load the newest checkpoint that verifies, or roll back to `step`. Deletes nothing.

        `report.step` is 0 on a new run, and `report.warnings` says what was skipped. If this
        raises, nothing was changed. The other arguments are those of `load`.
        """
        self._check_open()
        policy = as_policy(migrate)
        self.wait()

        def attempt(saved: Saved) -> Report:
            try:
                checkpoint = Checkpoint(saved.store)
            except FileNotFoundError:
                raise CorruptCheckpointError("It was removed while being opened.") from None
            with progress(f"Reading {saved.store.name}", checkpoint.nbytes) as checkpoint.advance:
                return restore(
                    self._live(),
                    checkpoint.snapshot,
                    weights=weights,
                    migrate=policy,
                    hyperparameters=hyperparameters,
                )

        run = self._ledger.survey()
        if step is None:
            found = resume_newest(self.url, run, attempt)
        else:
            found = resume_step(self.url, run, checked_step(step), attempt)
        if not found.saved and (names := self._ledger.strangers()):
            found.warnings.append(
                f"This starts a new run, though {self.url} holds {names[-1]}, which no manager "
                "wrote. To go on from that, call resilient_optim.load."
            )
        self._ledger.resumed(found.saved, found.damaged)
        self._surveyed, self._started = True, self._ledger.step
        found.report.step = self._ledger.step or 0
        self._intervals.restart(found.report.step)
        found.report.warnings[:0] = found.warnings
        _warn(found.warnings)
        return found.report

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
            overwrite: replace a sound checkpoint of this step too.
        """
        self._check_open()
        step, numbers = checked_step(step), self._checked_metrics(metrics)
        self.wait()
        placement = self._place_early(step, overwrite)
        snapshot = capture(self._live(), step, self._weights, self._state_format)
        snapshot.metadata = snapshot.metadata | {METRICS: numbers}
        flat = flatten(snapshot) if blocking else self._staging.copy(snapshot)

        def job() -> list[str]:
            return self._store(
                finish(flat), placement or self._ledger.place(step, overwrite=overwrite)
            )

        remarks = []
        if blocking:
            remarks = job()
        else:
            self._background.start(f"Saving step {step} to {self.url}", job)
        self._started = step
        self._intervals.restart(step)
        _warn(remarks)

    def _place_early(self, step: int, overwrite: bool) -> Placement | None:
        """Where a refusal is likely, it should come from this call and not from a later one."""
        if self._surveyed and (self._ledger.step is None or step > self._ledger.step):
            return None
        if not self._surveyed:
            found = [saved for saved in self._ledger.survey() if saved.status != "unfinished"]
            self._surveyed = True
            if found:
                _warn(
                    [
                        f"{self.url} already holds {plural(len(found), 'checkpoint')}, up to step "
                        f"{found[-1].step}, but resume() was not called. This job starts anew "
                        "beside them, and will never prune them."
                    ],
                    stacklevel=4,
                )
        return self._ledger.place(step, overwrite=overwrite)

    def _store(self, flat: Flat, placement: Placement) -> list[str]:
        """Write, commit and prune. Returns warnings, since this may not be the caller's thread."""
        with suppress(StorageError):  # tried again below, and then reported
            self._ledger.make_room()
        saved = self._writer.add(flat, placement)
        remarks = []
        if saved.status == "non-finite":
            remarks.append(
                f"Step {saved.step} was saved, but resume() will pass over it. {saved.problem}"
            )
        try:
            self._ledger.prune()
        except ResilientOptimError as error:
            remarks.append(f"Step {saved.step} was saved, but pruning failed. {error}")
        return remarks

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
        retention = self._ledger.retention
        if numbers and retention.keep_best and retention.best_metric not in numbers:
            text = f"keep_best goes by {retention.best_metric!r}, which is not among the metrics."
            _warn([f"{text} Pass it, or set best_metric."], stacklevel=4)
        return {name: value if math.isfinite(value) else None for name, value in numbers.items()}

    def maybe_save(self, step: int, metrics: Mapping[str, Any] | None = None) -> bool:
        """Call this after every step. It saves if an interval has passed or a signal has come.

        After a signal it returns only once the checkpoint is committed; then see `should_stop`.
        """
        self._check_open()
        step = checked_step(step)
        if received := self._signals.take():
            try:
                self.wait()
            finally:  # an earlier save's failure is all the more reason for this one
                if step != self._started:
                    self.save(step, metrics, blocking=True)
                self.should_stop |= asks_to_stop(received)
            return True
        self._collect(block=False)
        if step == self._started or not self._intervals.due(step):
            return False
        self.save(step, metrics)
        return True

    # Waiting

    def wait(self) -> None:
        """Block until the save in progress is committed, or raise its error."""
        self._collect(block=True)

    def _collect(self, *, block: bool) -> None:
        try:
            remarks = self._background.collect(block=block)
        except Exception:
            self._started = self._ledger.step
            raise
        _warn(remarks, stacklevel=4)

    def steps(self) -> list[int]:
        """The committed steps whose manifests can be read, ascending. Waits as `wait` does."""
        self.wait()
        return [saved.step for saved in scan(self._ledger.store) if saved.id]

    def close(self) -> None:
        """Wait, then give back the copy's memory and the signals."""
        try:
            self.wait()
        finally:
            self._closed = True
            self._signals.close()
            self._staging.release()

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


def _warn(texts: Iterable[str], stacklevel: int = 3) -> None:
    for text in texts:
        warnings.warn(printable(text), ResilientOptimWarning, stacklevel=stacklevel)
