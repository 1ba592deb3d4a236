"""Row and column statistics of gradients, for a cohort at a time.

Non-finite entries are left out. Such an entry then makes only its own weight non-finite, and not
the statistics that it shares with other weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from torch import Tensor

from ...kernels import dispatch
from ...kernels.ops import Value, where
from ...kernels.reduction import How, Reduction, Statistics
from ...kernels.update import Operand, Outer, matrix_shape, widened

Expression = Callable[..., Value]
Operands = Sequence[Mapping[str, Operand]]
"""An expression's other arguments, for each gradient."""


def finite(grad: Value) -> Value:
    return where(abs(grad) < math.inf, grad, 0.0)


def square(grad: Value) -> Value:
    grad = finite(grad)
    return grad * grad


def _reduce(
    hows: tuple[How, How],
    expression: Expression,
    grads: list[Tensor],
    backend: str,
    operands: Operands,
    clip: Tensor | None,
) -> Statistics:
    if grads[0].numel():
        pairs = zip(grads, operands or [{}] * len(grads), strict=True)
        reductions = [Reduction(expression, *pair, *hows, clip) for pair in pairs]
        return dispatch.reduce_alike(reductions, backend)
    # Empty shards. Zero changes no sum, and no maximum of squares.
    lengths = matrix_shape(grads[0].shape)
    rows, columns = (widened(grads[0]).new_zeros(len(grads), n) for n in lengths)
    return rows, columns


def by_row(
    expression: Expression,
    grads: list[Tensor],
    backend: str,
    operands: Operands = (),
    *,
    clip: Tensor | None = None,
) -> Tensor:
    """The sum of `expression(clip * grad, **operands)` over each row, as [gradients, rows]."""
    rows, _ = _reduce(("sum", None), expression, grads, backend, operands, clip)
    assert rows is not None
    return rows


def by_column(
    expression: Expression, grads: list[Tensor], backend: str, *, clip: Tensor | None = None
) -> Tensor:
    """The sum over each column."""
    _, columns = _reduce((None, "sum"), expression, grads, backend, (), clip)
    assert columns is not None
    return columns


def by_row_and_column(
    how: How,
    expression: Expression,
    grads: list[Tensor],
    backend: str,
    operands: Operands = (),
    *,
    clip: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The sums or the maxima, both in one pass."""
    rows, columns = _reduce((how, how), expression, grads, backend, operands, clip)
    assert rows is not None and columns is not None
    return rows, columns


def outers(rows: Tensor, columns: Tensor, combine: Literal["min", "mul"] = "mul") -> list[Outer]:
    """An operand for each member, from stacked vectors."""
    return [Outer(*pair, combine) for pair in zip(rows, columns, strict=True)]
