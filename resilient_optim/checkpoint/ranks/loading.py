"""One load by all ranks: the same checkpoint, the same plan, and a change on all or on none."""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import xxhash

from ...live.restore import Restoration
from ...live.training_state import TrainingState
from ...migration.groups import Policy
from ...migration.plan import Plan
from ...migration.report import Report
from ...migration.weights import WeightPolicy
from ...schema.errors import CheckpointNotFoundError, CorruptCheckpointError, RankError
from ...schema.snapshot import Snapshot
from ...serialization.format.reader import Checkpoint
from ...serialization.opening import choose_checkpoint, locate, open_snapshot, tell
from ...serialization.rules_file import Migrate, as_policy
from ...serialization.runs.listing import CheckpointInfo
from ...serialization.store import Location, StorageOptions, Store
from ..mending import prepare_mended
from ..resuming import Attempt, Resumption
from .coordinator import Coordinator
from .stages import Stage, note_encoded_again


class JointLoad:
    """A load on all ranks. The constructor pools their samples to fingerprint sharded weights."""

    def __init__(
        self,
        coordinator: Coordinator,
        build: Callable[[], TrainingState],
        weights: WeightPolicy,
        migrate: Migrate,
        hyperparameters: Policy,
        low_memory: bool | None = None,
    ) -> None:
        self._coordinator = coordinator
        self._options: dict[str, Any] = {"weights": weights, "hyperparameters": hyperparameters}

        def checked() -> TrainingState:
            self._options["migrate"] = as_policy(migrate)
            return build()

        self._stage = Stage(coordinator, checked)
        self._training = self._stage.training
        self._options["low_memory"] = low_memory
        if low_memory is None:
            machine = socket.gethostname()
            self._options["sharing"] = coordinator.agree(lambda: machine, Counter)[machine]

    def from_url(self, url: Location, storage_options: StorageOptions) -> Report:
        """The first rank chooses the checkpoint, since a run may gain one in the meantime."""
        store, opened = locate(url, storage_options), []

        def choose() -> tuple[Any, str | None, list[str]]:
            checkpoint, skipped = choose_checkpoint(store)
            if checkpoint is None:
                return None, None, []
            opened.append(checkpoint)
            child = checkpoint.store.name if checkpoint.store.url != store.url else None
            return checkpoint.document.get("id") or "", child, skipped

        def read() -> Snapshot:
            if save is None:
                live, model = self._training.target().snapshot, self._training.module
                return open_snapshot(url, storage_options, model=model, live=live, repair=True)
            return (opened or [_open(store.child(child) if child else store, save)])[0].snapshot

        save, child, skipped = self._coordinator.lead(choose)
        tell(skipped)
        try:
            report = self._restore(read)
        except CorruptCheckpointError as error:
            # Whichever rank found the damage, all of them have this error and must start again.
            error._stand_in = store.child(child).url if child else None
            raise
        report.warnings[:0] = skipped
        return report

    def from_run(
        self, run: Store, choose: Callable[[Attempt], Resumption]
    ) -> tuple[int | None, Report, list[str], Sequence[int]]:
        """The first rank does `choose`, and the others follow it from attempt to attempt.

        Returns the step, if there was a checkpoint, the report, the warnings of the choice, and
        the steps that are held.
        """
        coordinator, reports = self._coordinator, []

        def follow(order: dict[str, Any]) -> Report:
            directory = run.child(order["try"])
            reports.append(self._restore(lambda: _open(directory, order["id"]).snapshot))
            return reports[0]

        def attempt(saved: CheckpointInfo) -> Report:
            return follow(coordinator.lead(lambda: {"try": saved.store.name, "id": saved.id}))

        if coordinator.is_first:
            try:
                found = choose(attempt)
            except Exception as error:
                # After damage the others wait for another attempt, so they must be told.
                if not coordinator.has_shared(error) or isinstance(error, CorruptCheckpointError):
                    coordinator.fail(error)
                raise
            step = found.saved.step if found.saved else None
            outcome = {"step": step, "notes": found.report.notes, "warnings": found.warnings}
            coordinator.lead(lambda: outcome | {"held": found.held})
            return step, found.report, found.warnings, found.held
        while "try" in (order := coordinator.lead(lambda: None)):
            with suppress(CorruptCheckpointError):
                follow(order)
        report = reports[0] if reports else Report(notes=order["notes"])
        return order["step"], report, order["warnings"], order["held"]

    def _restore(self, read: Callable[[], Snapshot]) -> Report:
        ready: list[Restoration] = []

        def plan() -> tuple[str, list[str]]:
            saved = self._stage.narrowed(read())
            ready.append(
                prepare_mended(
                    self._training, saved, rank_info=self._coordinator.rank_info, **self._options
                )
            )
            return _digest(ready[0].plan), ready[0].report.lost

        lost = self._coordinator.agree(plan, self._stage.settle)
        (restoration,) = ready
        restoration.report.lost = lost
        note_encoded_again(restoration.plan)
        edited = set(restoration.report.counts()) - {"kept", "converted", "parked"}
        if edited and self._training.fingerprints:
            restoration.report.notes.append(
                "Sharded weights are recognised by their fingerprints, but not compared row by "
                "row. Indices that moved within one need Rules(index_map=...)."
            )
        restoration.apply(self._coordinator.agree)
        return restoration.report


def _open(store: Store, save: str) -> Checkpoint:
    try:
        checkpoint = Checkpoint(store)
    except FileNotFoundError:
        raise CheckpointNotFoundError(
            f"The first rank found a checkpoint at {store.url}, which is not there now. Nothing "
            "was changed. All ranks must see the same storage."
        ) from None
    if checkpoint.document.get("id") != save:
        raise RankError(
            f"The first rank found another checkpoint at {store.url} than is there now. Nothing "
            "was changed. All ranks must see the same storage."
        )
    return checkpoint


def _digest(plan: Plan) -> str:
    digest = xxhash.xxh3_64()
    for name, route in sorted(plan.routes.items()):
        for source_map in route.source_maps:
            digest.update(ascii((name, source_map.source, source_map.transposed)).encode())
            for indices in source_map.maps:
                digest.update(b"same" if indices is None else indices.cpu().numpy().tobytes())
    outcomes = [*plan.report.entries.items(), *plan.report.weights.items()]
    digest.update(ascii(sorted((name, entry.action) for name, entry in outcomes)).encode())
    return digest.hexdigest()
