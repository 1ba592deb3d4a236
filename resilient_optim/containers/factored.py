"""`Factored`: a non-negative tensor as one vector per axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Literal

import torch
from torch import Tensor

from ..kernels.update import COMBINE, Outer, as_columns
from ..schema.slots import Shape, Storage
from ..schema.snapshot import TensorRef
from ..tensors.refs import cached, row_ranges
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
            return lambda rows: self.parts["axis_0"][rows].clone()
        left, right, combine = self.outer()
        return lambda rows: COMBINE[combine](left[rows, None], right).unflatten(1, self.shape[1:])

    def decode(self) -> Tensor:
        return self.row_decoder()(slice(None))

    def store(self, values: Tensor, noise: Tensor | None = None) -> None:
        if not values.numel():
            return
        for part, total in zip(self.parts.values(), _totals(self.storage, values), strict=True):
            part.copy_(_finished(self.storage, total, values.shape))

    @classmethod
    def encode_lazily(cls, storage: Storage, values: TensorRef) -> dict[str, TensorRef] | None:
        if not all(values.shape):
            return None
        vectors = cache(lambda: _streamed_vectors(storage, values))

        def part(axis: int) -> TensorRef:
            return cached((values.shape[axis],), "float32", lambda: vectors()[axis])

        return {f"axis_{axis}": part(axis) for axis in range(len(values.shape))}


def _totals(storage: Storage, values: Tensor) -> Iterator[Tensor]:
    """For each axis, the sum or the maximum over the others."""
    reduce, values = torch.amax if storage == FACTORED_MAXIMA else torch.sum, values.float()
    for axis in range(values.ndim):
        others = [other for other in range(values.ndim) if other != axis]
        yield reduce(values, others) if others else values


def _finished(storage: Storage, total: Tensor, shape: Shape) -> Tensor:
    """One axis's total as its part: a sum becomes a mean."""
    return total if storage == FACTORED_MAXIMA else total / (math.prod(shape) // len(total))


def _streamed_vectors(storage: Storage, values: TensorRef) -> list[Tensor]:
    """Join the totals of each chunk of rows, in float64 on the CPU."""
    join, start = (torch.maximum, -math.inf) if storage == FACTORED_MAXIMA else (torch.add, 0.0)
    totals = [torch.full((n,), start, dtype=torch.float64, device="cpu") for n in values.shape]
    for rows in row_ranges(values.shape):
        targets = [totals[0][rows.start : rows.stop], *totals[1:]]
        for target, total in zip(targets, _totals(storage, values.read(rows).cpu()), strict=True):
            join(target, total, out=target)
    return [_finished(storage, total, values.shape).float() for total in totals]
