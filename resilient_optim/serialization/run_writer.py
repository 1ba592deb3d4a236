"""Add a checkpoint to a run, at the place that a `Ledger` chose: write, then commit."""

from __future__ import annotations

from typing import Any

from .document import Flat
from .health import demands
from .index import Index
from .ledger import Ledger, Placement
from .lineage import RUN
from .runs import Saved, describe
from .sharing import Sharing
from .writer import Draft, drafting, exists_error


class RunWriter:
    def __init__(self, ledger: Ledger, *, check_finite: bool) -> None:
        self._ledger, self.check_finite, self.sharing = ledger, check_finite, Sharing()

    def add(self, flat: Flat, placement: Placement) -> Saved:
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
    ) -> Saved:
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
