"""`Route`: which entry of which saved tensor each entry of a live tensor comes from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from ...schema.snapshot import TensorRef
from ...tensors.refs import ComputedRef, row_chunks
from .indices import IndexMap
from .links import Link
from .similarity import Likeness

Assumption = Literal["place", "grew", "grid", "shrank", "sections", "neighbour", "order", "values"]
"""What a route had to assume. The module `assumptions` words each."""


@dataclass
class SourceMap:
    """The indices taken from one saved tensor: a map for each axis, applied after `transposed`."""

    source: str
    maps: list[IndexMap]
    transposed: bool = False


@dataclass
class Route:
    """A link with its index maps. It has no `source_maps` if the shapes cannot be related."""

    link: Link
    source_maps: list[SourceMap]
    remarks: list[str] = field(default_factory=list)
    assumption: Assumption | None = None
    likeness: Likeness | None = None
    """Of the model's values to the saved ones at the mapped indices. None if not compared."""
    sampled: bool = False
    """Only a sample was compared, which can miss a few moved rows."""
    factor: float = 1.0
    """Multiplies the saved values, to make up for an adapter's new scale."""
    zeroed: bool = False
    """New entries start at zero, and not at the model's own values."""

    @property
    def is_identity(self) -> bool:
        if len(self.source_maps) != 1 or self.source_maps[0].transposed:
            return False
        return not [indices for indices in self.source_maps[0].maps if indices is not None]

    def pieces(self, refs: Sequence[TensorRef]) -> list[tuple[TensorRef, list[IndexMap]]]:
        """For `gather`: a tensor of each source's shape, with that source's maps."""
        return [
            (transposed(ref) if source_map.transposed else ref, source_map.maps)
            for ref, source_map in zip(refs, self.source_maps, strict=True)
        ]

    def added(self, axis: int) -> Tensor | None:
        """Which indices along an axis are new; None if none is."""
        maps = [source_map.maps[axis] for source_map in self.source_maps]
        if any(indices is None for indices in maps):
            return None
        mask = torch.stack([indices < 0 for indices in maps if indices is not None]).all(0)
        return mask if mask.any() else None


def transposed(ref: TensorRef) -> TensorRef:
    def compute(rows: range | None) -> Tensor:
        span = slice(None) if rows is None else slice(rows.start, rows.stop)
        return torch.cat([ref.read(chunk)[:, span].T.clone() for chunk in row_chunks(ref.shape)], 1)

    return ComputedRef(ref.shape[::-1], ref.dtype, compute)
