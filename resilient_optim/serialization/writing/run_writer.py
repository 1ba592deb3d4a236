"""Add a checkpoint to a run, at the place that `RunHistory` chose: write, then commit."""

from __future__ import annotations

from typing import Any

from ..format.document import FlatSnapshot
from ..format.finite import finite_checks
from ..format.index import Index
from ..runs.lineage import RUN
from ..runs.listing import CheckpointInfo, describe
from .frozen_weights import FrozenWeights
from .run_history import Placement, RunHistory
from .writer import Draft, drafting, exists_error


class RunWriter:
    def __init__(self, history: RunHistory, *, check_finite: bool) -> None:
        self._history, self.check_finite = history, check_finite
        self.frozen_weights = FrozenWeights()

    def add(self, flat: FlatSnapshot, placement: Placement) -> CheckpointInfo:
        with drafting(self._history.directory(placement.step)) as draft:
            index = self.write(draft, flat, placement)
            return self.commit(draft, flat.document, index, placement)

    def write(self, draft: Draft, flat: FlatSnapshot, placement: Placement) -> Index:
        checks = finite_checks(flat.document) if self.check_finite else {}
        previous = (
            None if placement.previous is None else self._history.directory(placement.previous)
        )
        sections, index = self.frozen_weights.divide(flat, previous, checks)
        draft.write(sections, checks, index)
        self.frozen_weights.note(index)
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
        self._history.committed(placement, saved)
        return saved
