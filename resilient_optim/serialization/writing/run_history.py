"""One writer's view of a run: its lineage, and what it may replace or prune.

Every decision is made here, from listings alone, and is returned as plain data.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ...schema.errors import CorruptCheckpointError, InvalidArgumentError, StorageError
from ..format.filenames import step_name
from ..format.manifest import MANIFEST, manifest_bytes
from ..format.reader import Checkpoint
from ..runs.catalog import FEW, abridged_manifests
from ..runs.garbage import IDLE_SECONDS
from ..runs.holds import hold, how_to_release
from ..runs.lineage import Lineage
from ..runs.listing import CheckpointInfo, latest_written, scan, with_history
from ..runs.pruning import apply_verdicts, collect_garbage
from ..runs.retention import Retention
from ..store import Store
from .writer import exists_error, held_error

_LIKE_A_CHECKPOINT = re.compile(r"(step|checkpoint|ckpt|epoch|global_step)[-_=]?[0-9]")


class HistoryPosition(NamedTuple):
    """Where in the run's history a new checkpoint goes."""

    step: int
    lineage: Lineage
    replaces: bytes | None
    """The manifest that is at this step now, and is to be replaced."""
    replaces_healthy: bool
    previous: int | None
    """The step that was saved or resumed last."""


class RunHistory:
    """What one manager knows of its run's directory."""

    def __init__(self, store: Store, retention: Retention) -> None:
        self.store, self.retention = store, retention
        self.lineage = Lineage.start()
        self.step: int | None = None
        """The step that was saved or resumed last."""
        self._listing: list[CheckpointInfo] = []
        self._ours: set[str] = set()
        """The ids that this writer saved, or found at its resume. The rest are another writer's."""
        self._damaged: set[str] = set()
        self._collected_at: float | None = None
        self._uncatalogued = 0
        """The commits since the run's catalog was last brought up to date."""
        self._unrecorded: dict[int, str] = {}
        """The reason for each hold that the store has not taken yet, by step."""

    def directory(self, step: int) -> Store:
        return self.store.child(step_name(step))

    def rescan(self) -> list[CheckpointInfo]:
        """List the run again, trusting nothing that this writer has seen before."""
        if any(entry.name == MANIFEST for entry in self.store.entries()):
            raise InvalidArgumentError(
                f"{self.store.url} has a {MANIFEST}, so it is one checkpoint and not a run. Give "
                "the manager the directory above it or a new one, or use resilient_optim.load."
            )
        self._listing = scan(self.store, record=True)
        self._uncatalogued = 0
        return self._listing

    def lookalike_entries(self) -> list[str]:
        """The entries that are named like checkpoints, but are not steps of this run."""
        ours = {saved.store.name for saved in self._listing}
        return [
            entry.name
            for entry in self.store.entries()
            if _LIKE_A_CHECKPOINT.match(entry.name)
            and entry.name not in ours
            and (not entry.is_dir or self.store.child(entry.name).entries())
        ]

    def resumed(self, saved: CheckpointInfo | None, damaged: Iterable[CheckpointInfo] = ()) -> None:
        """Continue the history from a checkpoint of the last `rescan`, or start a new one."""
        self.lineage = saved.lineage.fork(saved.step) if saved else Lineage.start()
        self.step = saved.step if saved else None
        self._ours |= {each.id for each in self._listing if each.id}
        self._damaged |= {each.id for each in damaged}

    def hold(self, step: int, reason: str) -> str:
        """Keep a step until the user releases it. Returns a warning, and raises nothing."""
        self._unrecorded[step] = reason
        text = f"{reason} So that step is held: no retention rule removes it."
        try:
            self.record_holds()
        except StorageError as error:
            text += f" {error} Until a save can record it, only this manager knows of the hold."
        return f"{text} {how_to_release(self.directory(step))}"

    def record_holds(self) -> None:
        for step, reason in list(self._unrecorded.items()):
            try:
                hold(self.directory(step), reason)
            except StorageError as error:
                raise StorageError(f"The hold on step {step} is not recorded. {error}") from error
            del self._unrecorded[step]

    def place(self, step: int, *, overwrite: bool = False) -> HistoryPosition:
        """Decide a new checkpoint's lineage. Raises `CheckpointExistsError` for a taken step."""
        lineage = self.lineage
        if self.step is not None and step <= self.step:
            lineage = lineage.fork(step - 1)
        # Read first, so that a manifest which is committed after this is never replaced.
        manifest = manifest_bytes(self.directory(step))
        self._listing = scan(self.store, (s for s in self._listing if s.step != step))
        run = with_history(self._listing, self.lineage)
        there = next((s for s in run if s.step == step and s.status != "unfinished"), None)
        if there and (there.held or step in self._unrecorded):
            raise held_error(there.store)
        if there and not overwrite and not self._may_replace(there):
            raise exists_error(there.store, self._advice(there))
        sequence = 1 + max((saved.lineage.sequence for saved in run), default=0)
        lineage = lineage.at(sequence, {saved.lineage.branch for saved in run if saved.id})
        healthy = bool(there and overwrite and there.status == "ok" and there.history == "current")
        return HistoryPosition(step, lineage, manifest if there else None, healthy, self.step)

    def _may_replace(self, saved: CheckpointInfo) -> bool:
        if not saved.id:
            return saved.status == "damaged"
        if saved.id in self._ours:
            if saved.history == "abandoned" or saved.status == "non-finite":
                return True
        elif saved.lineage.branch == self.lineage.branch:
            return True  # our own commit, which took effect although it was reported as failed
        try:
            return any(Checkpoint(saved.store).problems())
        except (CorruptCheckpointError, FileNotFoundError):
            return True

    def _advice(self, saved: CheckpointInfo) -> str:
        if saved.status == "unsupported":
            return saved.problem
        if saved.id not in self._ours:
            return (
                "Another writer saved it. Call resume() to go on from it, or give each job a "
                "location of its own."
            )
        if saved.history == "other":
            return "It is of another start in this location. Move it, or pass overwrite=True."
        return "Save a later step, roll back with resume(step=...), or pass overwrite=True."

    def committed(self, position: HistoryPosition, saved: CheckpointInfo) -> None:
        self.lineage, self.step = position.lineage, position.step
        self._ours |= {s.id for s in self._listing if s.lineage.branch == self.lineage.branch}
        self._ours.add(saved.id)
        self._uncatalogued += 1
        self._listing = [*(s for s in self._listing if s.step != saved.step), saved]

    def clear_dead_saves(self) -> None:
        """Call it before the first save: a job that is killed in every save never prunes."""
        if self._collected_at is None:
            collect_garbage(self.store, self._listing, thorough=False)

    def _check_survivors(self, run: list[CheckpointInfo], going: set[int]) -> None:
        """Verify a shared file before the last checkpoint that does without it is removed."""
        kept = latest_written(s for s in run if s.status == "ok" and s.step not in going)
        risky = {
            name
            for name in (kept[0].shared if kept else ())
            if kept[0].id not in name  # which that save has just written
            and all(name in saved.shared for saved in kept)
            and any(name not in saved.shared for saved in run if saved.step in going)
        }
        with suppress(FileNotFoundError):  # another job has pruned it
            for tensor in Checkpoint(kept[0].store).tensors.values() if risky else ():
                if any(piece.file.name in risky for piece in tensor.pieces):
                    tensor.verify()

    def prune(self) -> None:
        """Apply the retention rules, and collect garbage. Call it only after a commit."""
        self.record_holds()
        run = with_history(self._listing, self.lineage)
        ours = [saved for saved in run if saved.id in self._ours and saved.managed]
        verdicts = [v for v in self.retention.judge(ours, self._damaged) if v.action != "keep"]
        self._check_survivors(ours, {v.saved.step for v in verdicts if v.action == "remove"})
        changed = {verdict.saved.step for verdict in verdicts}
        self._listing = [saved for saved in self._listing if saved.step not in changed]
        released = apply_verdicts(verdicts)
        thorough = (
            self._collected_at is None or time.monotonic() - self._collected_at > IDLE_SECONDS
        )
        collect_garbage(self.store, self._listing, released, thorough=thorough)
        if thorough:
            self._collected_at = time.monotonic()
        if self._uncatalogued >= FEW:
            self._uncatalogued = 0
            abridged_manifests(self.store, [s.store.name for s in run], record=True)
