"""Statistics of a gradient by row and by column, with no temporary of its size."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from torch import Tensor

from .ops import Value
from .update import Operand

How = Literal["sum", "max"] | None
Statistics = tuple[Tensor | None, Tensor | None]
"""By row and by column."""


class Reduction(NamedTuple):
    """Reduce `expression(grad, **operands)`, the gradient being seen as a matrix as in `Outer`.

    The result is one fp32 value per row and one per column, or None for what was not asked for.
    An fp64 gradient gives fp64 values.
    """

    expression: Callable[..., Value]
    grad: Tensor
    operands: Mapping[str, Operand]
    rows: How = None
    columns: How = None
    clip: Tensor | None = None
    """As in an `Update`."""
