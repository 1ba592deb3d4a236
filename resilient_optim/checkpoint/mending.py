"""Load a checkpoint whose shared file is damaged, where the live model holds the same bytes."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from torch import Tensor

from ..live.restore import Restoration, prepare
from ..live.training_state import TrainingState
from ..schema.errors import CorruptCheckpointError
from ..schema.snapshot import Snapshot, TensorRef
from ..schema.text import first_few
from ..serialization.format.reader import StoredTensor
from ..tensors.refs import MemoryRef, rows_of


class _Mendable(TensorRef):
    """A stored tensor that, if it proves damaged, is read from a live one with its checksums."""

    def __init__(self, stored: StoredTensor, live: Callable[[], list[MemoryRef]]) -> None:
        self.shape, self.dtype = stored.shape, stored.dtype
        self._stored, self._live = stored, live
        self.twin: MemoryRef | None = None

    def is_known_equal(self, other: TensorRef) -> bool:
        return self._stored.is_known_equal(other)

    def read(self, rows: range | None = None) -> Tensor:
        try:
            return self._stored.read(rows)
        except CorruptCheckpointError:
            if self.twin is None:
                twin = next((ref for ref in self._live() if self._fits(ref)), None)
                if twin is None:
                    raise
                # A copy, since a load in two passes may overwrite it before it is read again.
                self.twin = copy.copy(twin)
                self.twin.tensor = twin.tensor.to("cpu", copy=True)
            return self.twin.read(rows)

    def _fits(self, live: MemoryRef) -> bool:
        if live.shape != self.shape or live.tensor.is_meta:
            return False
        if live.region is None:
            return self.is_known_equal(live)
        # A shard can be compared only with a piece that was written from the same rows.
        piece = self._stored.piece(live.region.rows) if live.region.rows else None
        return piece is not None and piece.is_known_equal(rows_of(live, live.region.rows))


def prepare_mended(training: TrainingState, saved: Snapshot, **options: Any) -> Restoration:
    """As `prepare`, but frozen weights that are damaged may come from the live model."""

    @cache
    def live() -> list[MemoryRef]:
        weights = training.model.weights(values=True).values() if training.model else ()
        return [ref for w in weights for ref in w.parts.values() if isinstance(ref, MemoryRef)]

    weights, shared = dict(saved.weights), []
    for name, weight in saved.weights.items():
        for part, ref in weight.parts.items():
            if isinstance(ref, StoredTensor) and ref.shared:
                shared.append((name, mendable := _Mendable(ref, live)))
                weights[name] = replace(weight, parts=weights[name].parts | {part: mendable})
    restoration = prepare(training, replace(saved, weights=weights), **options)
    if mended := {name: None for name, ref in shared if ref.twin}:
        restoration.report.warnings.append(
            f"The shared file with {first_few(mended)} of {saved.source} is damaged. The model "
            "already held the saved values, by their checksums, so those were used. A manager's "
            "next save writes them again."
        )
    return restoration
