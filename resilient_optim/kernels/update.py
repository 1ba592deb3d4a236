"""One application of an elementwise rule to one parameter: what every backend is given."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, reduce
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from ..schema.errors import InvalidArgumentError
from .ops import Value, maximum, minimum

Rule = Callable[..., tuple[Value, ...]]
"""`rule(weight, grad, <slots by name>, <operands by name>) -> (weight, <the same slots>)`.

A slot that a group does not keep has the default None and is returned as None.
"""


class Encoded(Protocol):
    """Stored values that can be decoded and written back. Every container is one."""

    parts: dict[str, Tensor]
    """The tensors, in the order in which a fused kernel takes them."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def codec(self) -> str:
        """Tells a fused backend how to read `parts`. An unknown codec takes the torch path."""

    @property
    def rounds(self) -> bool:
        """Whether `store` uses its noise."""

    @property
    def height(self) -> int:
        """The rows that share a block."""

    def rows(self, rows: range) -> Encoded | None:
        """A view of a range of the first axis, if the encoding allows one."""

    def decode(self) -> Tensor:
        """The values in fp32 (fp64 if held so). May share memory with `parts`."""

    def store(self, values: Tensor, noise: Tensor | None = None) -> None:
        """Encode in place: stochastically given 16 bits of noise per element, else to nearest."""


class Outer(NamedTuple):
    """An operand `combine(rows[i], columns[j])`, the parameter being seen as a matrix.

    The rows are the first axis and the columns all the others; a vector is a single row.
    """

    rows: Tensor
    columns: Tensor
    combine: Literal["max", "min", "mul"]


COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "max": maximum,
    "min": minimum,
    "mul": lambda a, b: a * b,
}

Operand = float | bool | Outer | Tensor | None
"""A bool or None chooses a variant of the rule. A tensor has the parameter's shape."""


def as_columns(vectors: Sequence[Tensor], combine: str) -> Tensor:
    """An `Outer`'s columns, from a vector for each axis after the first. They may be stacked."""
    join = COMBINE[combine]
    return reduce(lambda a, b: join(a[..., :, None], b[..., None, :]).flatten(-2), vectors)


class Update(NamedTuple):
    rule: Rule
    weight: Encoded
    grad: Tensor
    states: Mapping[str, Encoded]
    """In the order in which the rule returns them."""
    operands: Mapping[str, Operand]
    seed: int
    offset: int = 0
    """The global index of the first element, where this is a part of a larger tensor."""
    clip: Tensor | None = None
    """One number on the gradient's device, by which the gradient is multiplied as it is read."""


def copy_rule(old: Value, new: Value) -> tuple[Value]:
    """Store the gradient's values in the weight's place."""
    return (new,)


@cache
def arguments(rule: Rule) -> tuple[str, ...]:
    """The names that a rule takes after the weight and the gradient."""
    return tuple(inspect.signature(rule).parameters)[2:]


def apply_rule(
    rule: Rule, weight: Value, grad: Value, states: Mapping[str, Value], operands: Mapping[str, Any]
) -> list[Value]:
    """The new states and, last, the new weight. A value's position is its lane of noise."""
    result = rule(weight, grad, **states, **operands)
    weight, *rest = result if isinstance(result, tuple) else (result,)
    rest = [value for value in rest if value is not None]
    if len(rest) != len(states):
        raise InvalidArgumentError(
            f"{rule.__name__} must return the weight and then {list(states)}, "
            f"but returned {len(rest) + 1} values."
        )
    return [*rest, weight]


def working_dtype(tensor: Tensor) -> torch.dtype:
    """What a step computes in: fp64 for an fp64 tensor, and fp32 for any other."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def widened(tensor: Tensor) -> Tensor:
    """The tensor in its `working_dtype`. No copy is made if it has that already."""
    return tensor.to(working_dtype(tensor))


def clipped(grad: Tensor, clip: Tensor | None) -> Tensor:
    """The gradient itself, or a copy in its `working_dtype` that is multiplied by `clip`."""
    return grad if clip is None else grad.to(working_dtype(grad), copy=True).mul_(clip)


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    columns = 1
    for length in shape[1:] if len(shape) > 1 else shape:
        columns *= length
    return (shape[0] if len(shape) > 1 else 1), columns
