"""Updates and reductions of many tensors, described once for all of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from torch import Tensor

from ..reduction import Reduction
from ..update import Operand, Outer, Update

Work = TypeVar("Work", Update, Reduction)


class Each:
    """An operand that is a list: a number or a tensor for each member."""

    __slots__ = ("values",)
    __bool__ = __eq__ = None  # type: ignore[assignment]  # no one answer holds for all members

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = values


Stacked = Mapping[str, Operand | Each]
"""Operands of many members. A tensor, and each vector of an `Outer`, has a first axis over them."""


def operands_of(operands: Stacked, member: int) -> dict[str, Operand]:
    def own(operand: Operand | Each) -> Operand:
        if isinstance(operand, Outer):
            return Outer(operand.rows[member], operand.columns[member], operand.combine)
        if isinstance(operand, Each):
            return operand.values[member]
        return operand[member] if isinstance(operand, Tensor) else operand

    return {name: own(operand) for name, operand in operands.items()}


@dataclass(eq=False)
class Alike(Sequence[Work], Generic[Work]):
    """Updates or reductions that differ only in their tensors and numbers, made on demand."""

    key: Hashable
    """Equal only if `make` binds the same function to the same weights and slots."""
    make: Callable[[int, Tensor, dict[str, Operand]], Work]
    """From a member's position, gradient and operands."""
    grads: Sequence[Tensor] | Tensor
    operands: Stacked
    clip: Tensor | None = None
    counters: Sequence[tuple[np.ndarray, np.ndarray]] = ()
    """Views of each member's rounding key and step count, from which `make` takes its seed."""
    results: Tensor | None = None
    """A new stack at each step, whose members `make` gives as the weights."""

    def __len__(self) -> int:
        return len(self.grads)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        return self.make(index, self.grads[index], operands_of(self.operands, index))

    def __iter__(self) -> Iterator[Work]:
        return map(self.__getitem__, range(len(self)))
