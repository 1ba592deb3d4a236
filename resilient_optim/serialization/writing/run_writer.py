"""Add a checkpoint to a run, at the place that `RunHistory` chose: write, then commit."""

from __future__ import annotations

from typing import Any

from ..format.document import FlatSnapshot
from ..format.finite import finite_checks
from ..format.index import Index
from ..runs.lineage import RUN
from ..runs.listing import CheckpointInfo, describe
from .frozen_weights import FrozenWeights
from .run_history import HistoryPosition, RunHistory
from .writer import Draft, drafting, exists_error


class RunWriter:
    def __init__(self, history: RunHistory, *, check_finite: bool) -> None:
        self._history, self.check_finite = history, check_finite
        self.frozen_weights = FrozenWeights()

    def add(self, flat: FlatSnapshot, position: HistoryPosition) -> CheckpointInfo:
        with drafting(self._history.directory(position.step)) as draft:
            index = self.write(draft, flat, position)
            return self.commit(draft, flat.document, index, position)

    def write(self, draft: Draft, flat: FlatSnapshot, position: HistoryPosition) -> Index:
        checks = finite_checks(flat.document) if self.check_finite else {}
        previous = None if position.previous is None else self._history.directory(position.previous)
        sections, index = self.frozen_weights.divide(flat, previous, checks)
        draft.write(sections, checks, index)
        self.frozen_weights.note(index)
        return index

    def commit(
        self, draft: Draft, document: dict[str, Any], index: Index, position: HistoryPosition
    ) -> CheckpointInfo:
        if index.nonfinite and position.replaces_healthy:
            raise exists_error(
                draft.store, f"What should replace it is non-finite in {index.nonfinite[0]}."
            )
        metadata = document["metadata"] | {RUN: position.lineage._asdict()}
        manifest = draft.commit(
            document | {"metadata": metadata},
            index,
            overwrite=position.replaces is not None,
            only_over=position.replaces,
        )
        saved = describe(draft.store, position.step, manifest)
        self._history.committed(position, saved)
        return saved
