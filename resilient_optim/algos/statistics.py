"""The statistics of a gradient that span more than one element.

They leave non-finite entries out, so that such an entry spoils its own weight, where it shows, and
not the statistics that it shares with others.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels import dispatch
from ..kernels.ops import Value, where
from ..kernels.reduction import How, Reduction
from ..kernels.update import Operand, matrix_shape

_LARGEST = torch.finfo(torch.float32).max


def finite(grad: Value) -> Value:
    return where(abs(grad) <= _LARGEST, grad, 0.0)


def square(grad: Value) -> Value:
    grad = finite(grad)
    return grad * grad


def _reduce(reduction: Reduction, backend: str) -> tuple[Tensor | None, Tensor | None]:
    grad = reduction.grad
    if grad.numel():
        return dispatch.reduce(reduction, backend)
    # An empty shard. Zero changes no sum, and no maximum of squares.
    rows, columns = (grad.new_zeros(n, dtype=torch.float32) for n in matrix_shape(grad.shape))
    return rows, columns


def by_row(
    expression: Callable[..., Value], grad: Tensor, backend: str, **operands: Operand
) -> Tensor:
    """The sum of `expression(grad, **operands)` over each row."""
    rows, _ = _reduce(Reduction(expression, grad, operands, rows="sum"), backend)
    assert rows is not None
    return rows


def by_column(expression: Callable[..., Value], grad: Tensor, backend: str) -> Tensor:
    """The sum over each column."""
    _, columns = _reduce(Reduction(expression, grad, {}, columns="sum"), backend)
    assert columns is not None
    return columns


def by_row_and_column(
    how: How, expression: Callable[..., Value], grad: Tensor, backend: str, **operands: Operand
) -> tuple[Tensor, Tensor]:
    """The sums or the maxima, both in one pass."""
    rows, columns = _reduce(Reduction(expression, grad, operands, how, how), backend)
    assert rows is not None and columns is not None
    return rows, columns
