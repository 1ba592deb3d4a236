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
from ..kernels.update import Operand

_LARGEST = torch.finfo(torch.float32).max


def finite(grad: Value) -> Value:
    return where(abs(grad) <= _LARGEST, grad, 0.0)


def square(grad: Value) -> Value:
    grad = finite(grad)
    return grad * grad


def by_row(
    expression: Callable[..., Value], grad: Tensor, backend: str, **operands: Operand
) -> Tensor:
    """The sum of `expression(grad, **operands)` over each row."""
    rows, _ = dispatch.reduce(Reduction(expression, grad, operands, rows="sum"), backend)
    assert rows is not None
    return rows


def by_column(expression: Callable[..., Value], grad: Tensor, backend: str) -> Tensor:
    """The sum over each column."""
    _, columns = dispatch.reduce(Reduction(expression, grad, {}, columns="sum"), backend)
    assert columns is not None
    return columns


def by_row_and_column(
    how: How, expression: Callable[..., Value], grad: Tensor, backend: str, **operands: Operand
) -> tuple[Tensor, Tensor]:
    """The sums or the maxima, both in one pass."""
    rows, columns = dispatch.reduce(Reduction(expression, grad, operands, how, how), backend)
    assert rows is not None and columns is not None
    return rows, columns
