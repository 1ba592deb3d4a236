"""Apply an update that was computed with matrix products to the weights."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from ...kernels import dispatch
from ...kernels.ops import Value
from ...kernels.update import Encoded, Update
from ..core.param_names import Group
from ..core.state import State


def _descend(weight: Value, direction: Value, *, shrink: float, rate: float) -> tuple[Value]:
    return (shrink * weight - rate * direction,)


def shrinkage(group: Group) -> float:
    return 1 - float(group["lr"]) * float(group["weight_decay"])


def descend(members: Iterable[tuple[Encoded, Tensor, State]], rate: float, group: Group) -> None:
    """Decay the weights and subtract `rate` times their directions. This is not deferred."""
    operands = {"shrink": shrinkage(group), "rate": rate}
    updates = (
        Update(_descend, weight, direction, {}, operands, state.seed, state.offset)
        for weight, direction, state in members
        if direction.numel()
    )
    dispatch.run(updates, group["backend"])
