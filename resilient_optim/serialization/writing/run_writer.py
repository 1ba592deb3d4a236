"""Add a checkpoint to a run, at the place that a `RunHistory` chose: write, then commit."""

from __future__ import annotations

from typing import Any

from ..format.document import Flat
from ..format.finite import demands
from ..format.index import Index
from ..runs.lineage import RUN
from ..runs.listing import CheckpointInfo, describe
from .frozen_weights import Sharing
from .run_history import Placement, RunHistory
from .writer import Draft, drafting, exists_error


class RunWriter:
    def __init__(self, ledger: RunHistory, *, check_finite: bool) -> None:
        self._ledger, self.check_finite, self.sharing = ledger, check_finite, Sharing()

    def add(self, flat: Flat, placement: Placement) -> CheckpointInfo:
        with drafting(self._ledger.home(placement.step)) as draft:
            index = self.write(draft, flat, placement)
            return self.commit(draft, flat.document, index, placement)

    def write(self, draft: Draft, flat: Flat, placement: Placement) -> Index:
        checks = demands(flat.document) if self.check_finite else {}
        previous = None if placement.previous is None else self._ledger.home(placement.previous)
        sections, index = self.sharing.divide(flat, previous, checks)
        draft.write(sections, checks, index)
        self.sharing.note(index)
        return index

    def commit(
        self, draft: Draft, document: dict[str, Any], index: Index, placement: Placement
    ) -> CheckpointInfo:
        if index.nonfinite and placement.replaces_healthy:
            raise exists_error(
                draft.store, f"What should replace it is non-finite in {index.nonfinite[0]}."
            )
        metadata = document["metadata"] | {RUN: placement.lineage._asdict()}
        manifest = draft.commit(
            document | {"metadata": metadata},
            index,
            overwrite=placement.replaces is not None,
            only_over=placement.replaces,
        )
        saved = describe(draft.store, placement.step, manifest)
        self._ledger.committed(placement, saved)
        return saved
