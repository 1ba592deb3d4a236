"""`Factored`: a non-negative tensor as one vector per axis."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from ..kernels.update import COMBINE, Outer, as_columns
from ..schema.slots import Shape, Storage
from .base import Container, Layout

FACTORED = Storage("factored")
FACTORED_MAXIMA = Storage("factored", options=(("keeps", "maxima"),))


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

    def decode(self) -> Tensor:
        rows, columns, combine = self.outer()
        return COMBINE[combine](rows[:, None], columns).reshape(self.shape)

    def store(self, values: Tensor, noise: Tensor | None = None) -> None:
        summary = torch.amax if self.storage == FACTORED_MAXIMA else torch.mean
        for axis, vector in enumerate(self.parts.values()) if values.numel() else ():
            others = [other for other in range(values.ndim) if other != axis]
            vector.copy_(summary(values.float(), others) if others else values)
