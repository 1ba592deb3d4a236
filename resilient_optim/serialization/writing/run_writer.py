"""Add a checkpoint to a run, at the place that `RunHistory` chose: write, then commit."""

from __future__ import annotations

from typing import Any

from ...schema.text import first_few
from ..format.document import FlatSnapshot
from ..format.finite import finite_checks
from ..format.index import Index
from ..runs.lineage import RUN
from ..runs.listing import describe
from .frozen_weights import FrozenWeights
from .run_history import HistoryPosition, RunHistory
from .writer import Draft, drafting, exists_error


class RunWriter:
    def __init__(self, history: RunHistory, *, check_finite: bool) -> None:
        self._history, self.check_finite = history, check_finite
        self.frozen_weights = FrozenWeights()

    def add(self, flat: FlatSnapshot, position: HistoryPosition) -> list[str]:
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
    ) -> list[str]:
        """Returns warnings, since this may not be the caller's thread."""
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
        remarks = []
        if saved.status == "non-finite":
            remarks.append(
                f"Step {saved.step} was saved, but resume() will pass over it. {saved.problem}"
            )
        if index.rewritten:
            remarks.append(
                f"Step {saved.step} wrote its frozen weights again, since "
                f"{first_few(index.rewritten)} in {self._history.store.url}/shared is damaged or "
                "unreadable. Earlier steps still rest on that: `roptim verify` lists them. They "
                "load into a model that holds the same frozen weights, and "
                "read_weights(url, skip_damaged=True) gives their other weights."
            )
        return remarks
