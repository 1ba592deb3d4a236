"""A manager's saves, each in two parts: the capture, and a job that may run in the background."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ..schema.errors import ResilientOptimError, StorageError, warn
from ..schema.snapshot import Snapshot
from ..schema.text import plural
from ..serialization.format.document import flatten
from ..serialization.format.filenames import step_name
from ..serialization.format.index import Index
from ..serialization.writing.frozen_weights import FrozenWeights
from ..serialization.writing.run_history import HistoryPosition, RunHistory
from ..serialization.writing.run_writer import RunWriter
from ..serialization.writing.writer import Draft
from .background import Job
from .ranks.coordinator import Peers
from .ranks.saving import JointSave
from .saving import for_single_process
from .staging import Staging, finish


class SaveJobs:
    """Builds the job for each of a manager's saves.

    Without a `staging`, a job reads the live tensors, and must be done before they change.
    """

    def __init__(
        self, history: RunHistory, state_format: str | None, *, check_finite: bool
    ) -> None:
        self._history, self._state_format = history, state_format
        self._writer = RunWriter(history, check_finite=check_finite)
        self.scanned = False
        """Whether the checkpoints from before this manager have been listed."""

    def resumed(self) -> None:
        """The resume listed the run, and may have met damage in files that were trusted."""
        self.scanned, self._writer.frozen_weights = True, FrozenWeights()

    def single(
        self, take: Callable[[], Snapshot], step: int, staging: Staging | None, overwrite: bool
    ) -> Job:
        """Capture in one process, and return the job that writes and prunes."""
        early = self._place_early(step, overwrite)
        snapshot = for_single_process(take(), self._state_format)
        flat = staging.copy(snapshot) if staging else flatten(snapshot)

        def job() -> list[str]:
            position = self._place(early, step, overwrite)
            return self._writer.add(finish(flat), position) + self._prune(step)

        return job

    def joint(
        self,
        peers: Peers,
        take: Callable[[], Snapshot],
        step: int,
        staging: Staging | None,
        overwrite: bool,
    ) -> Job:
        """The same on several ranks. Only the first one keeps the `RunHistory`."""
        position: HistoryPosition | None = None

        def check() -> None:
            nonlocal position
            position = self._place_early(step, overwrite)

        def begin() -> str | None:
            nonlocal position
            position = self._place(position, step, overwrite)
            return None if position.previous is None else step_name(position.previous)

        def commit(draft: Draft, document: dict[str, Any], index: Index) -> list[str]:
            assert position is not None
            return self._writer.commit(draft, document, index, position) + self._prune(step)

        coordinator = peers.coordinator_for(f"save to {self._history.store.url}")
        return partial(
            JointSave(coordinator, take, self._state_format, check=check, staging=staging).write,
            self._history.directory(step),
            commit,
            begin=begin,
            frozen_weights=self._writer.frozen_weights,
            check_finite=self._writer.check_finite,
        )

    def _place_early(self, step: int, overwrite: bool) -> HistoryPosition | None:
        """Place the step now if it may be refused, so that this call raises, not a later one."""
        history = self._history
        if self.scanned and (history.step is None or step > history.step):
            return None
        if not self.scanned:
            found = [saved for saved in history.rescan() if saved.status != "unfinished"]
            self.scanned = True
            if found:
                warn(
                    f"{history.store.url} already holds {plural(len(found), 'checkpoint')}, up to "
                    f"step {found[-1].step}, but resume() was not called. This job starts anew "
                    "beside them, and will never prune them."
                )
        return history.place(step, overwrite=overwrite)

    def _place(self, early: HistoryPosition | None, step: int, overwrite: bool) -> HistoryPosition:
        position = early or self._history.place(step, overwrite=overwrite)
        with suppress(StorageError):  # tried again after the commit, and then reported
            self._history.record_holds()
            self._history.clear_dead_saves()
        return position

    def _prune(self, step: int) -> list[str]:
        """Returns warnings, since this may not be the caller's thread."""
        try:
            self._history.prune()
        except ResilientOptimError as error:
            return [f"Step {step} was saved, but pruning failed. {error}"]
        return []
