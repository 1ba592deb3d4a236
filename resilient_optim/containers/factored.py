"""`Factored`: a non-negative tensor as one vector per axis."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Literal

import torch
from torch import Tensor

from ..kernels.update import COMBINE, Outer, as_columns
from ..schema.slots import Shape, Storage
from ..schema.snapshot import TensorRef
from ..tensors.refs import MemoryRef, cached, row_ranges
from .base import Container, Layout

FACTORED = Storage("factored")
FACTORED_MAXIMA = Storage("factored", options=(("keeps", "maxima"),))
"""None of our optimizers uses it. It is part of the format, so a custom one may have."""


class Factored(Container):
    """Each vector holds the mean, or the maximum, over all the other axes.

    Means decode to their normalised product, which is exact for a tensor of rank one (Adafactor:
    Shazeer and Stern, 2018). Maxima decode to their minimum, which is never too small (SM3: Anil
    et al., 2019).
    """

    kind = "factored"

    @classmethod
    def layout(cls, storage: Storage, shape: Shape) -> Layout:
        if not shape or storage not in (FACTORED, FACTORED_MAXIMA):
            raise ValueError("factored state needs an axis, and keeps means or maxima in fp32")
        return {f"axis_{axis}": ((length,), "float32") for axis, length in enumerate(shape)}

    def outer(self) -> Outer:
        """The values as an operand of a rule, never expanded. May share memory with `parts`."""
        *leading, last = self.parts.values()
        combine: Literal["min", "mul"] = "min" if self.storage == FACTORED_MAXIMA else "mul"
        if not leading:
            return Outer(last.new_ones(1), last, "mul")
        if combine == "mul":
            leading = [v / v.mean().clamp(min=torch.finfo(v.dtype).tiny) for v in leading]
        return Outer(leading[0], as_columns([*leading[1:], last], combine), combine)

    def row_decoder(self) -> Callable[[slice], Tensor]:
        if len(self.shape) < 2:
            return super().row_decoder()
        left, right, combine = self.outer()
        return lambda rows: COMBINE[combine](left[rows, None], right).unflatten(1, self.shape[1:])

    def decode(self) -> Tensor:
        if len(self.shape) < 2:
            return self.parts["axis_0"].clone()
        return self.row_decoder()(slice(None))

    def store(self, values: Tensor, noise: Tensor | None = None) -> None:
        vectors = _reduce_axes(self.storage, MemoryRef(values))
        for part, vector in zip(self.parts.values(), vectors, strict=True):
            part.copy_(vector)

    @classmethod
    def encode_lazily(cls, storage: Storage, values: TensorRef) -> dict[str, TensorRef]:
        vectors = cache(lambda: _reduce_axes(storage, values))

        def part(axis: int) -> TensorRef:
            return cached((values.shape[axis],), "float32", lambda: vectors()[axis])

        return {f"axis_{axis}": part(axis) for axis in range(len(values.shape))}


def _reduce_axes(storage: Storage, values: TensorRef) -> list[Tensor]:
    """For each axis, the mean or the maximum over the others, in one pass. They are on the CPU."""
    shape, maxima = values.shape, storage == FACTORED_MAXIMA
    if not all(shape):
        return [torch.zeros(length, dtype=torch.float32, device="cpu") for length in shape]
    reduce, join = (torch.amax, torch.maximum) if maxima else (torch.sum, torch.add)
    start = -math.inf if maxima else 0.0
    totals = [torch.full((length,), start, dtype=torch.float64, device="cpu") for length in shape]
    for rows in row_ranges(shape):
        chunk = values.read(rows).float()
        for axis, total in enumerate([totals[0][rows.start : rows.stop], *totals[1:]]):
            others = [other for other in range(len(shape)) if other != axis]
            join(total, (reduce(chunk, others) if others else chunk).cpu(), out=total)
    return [(t if maxima else t * (len(t) / math.prod(shape))).float() for t in totals]
