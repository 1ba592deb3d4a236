"""Apply an update that was computed with matrix products to the weights, or to a slot."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from ...containers import LowRank
from ...kernels import dispatch
from ...kernels.ops import Value
from ...kernels.update import Encoded, Update, widened, working_dtype
from ...tensors.refs import dtype_name
from ..core.param_names import Group
from ..core.state import State


def _descend(weight: Value, direction: Value, *, shrink: float, rate: float) -> tuple[Value]:
    return (shrink * weight - rate * direction,)


def _replace(old: Value, new: Value) -> tuple[Value]:
    return (new,)


def _shrink(group: Group) -> float:
    return 1 - float(group["lr"]) * float(group["weight_decay"])


def descend(members: Iterable[tuple[Encoded, Tensor, State]], rate: float, group: Group) -> None:
    """Decay the weights and subtract `rate` times their directions. This is not deferred."""
    operands = {"shrink": _shrink(group), "rate": rate}
    updates = (
        Update(_descend, weight, direction, {}, operands, state.seed, state.offset)
        for weight, direction, state in members
        if direction.numel()
    )
    dispatch.run(updates, group["backend"])


def add_in_subspace(
    target: Tensor,
    subspace: LowRank,
    coefficients: Tensor,
    state: State,
    *,
    alpha: float,
    beta: float = 1.0,
) -> Tensor:
    """`beta * target + alpha * subspace.expand(coefficients)` in place, for this rank's rows."""
    rows, columns = subspace.sides
    left, right = coefficients.to(target.dtype), subspace.vectors().to(target.dtype)
    if rows < columns:
        left, right = right.mT, left.mT
    if not subspace.stack:
        matrix = target.view(len(target), columns)
        matrix.addmm_(state.shard.cut(left), right, beta=beta, alpha=alpha)
        return target
    if len(left) != len(target):  # the subspace is that of all the ranks' matrices
        left, right = state.shard.cut(left), state.shard.cut(right)
    left, right = left.flatten(0, -3), right.flatten(0, -3)
    target.view(len(left), rows, columns).baddbmm_(left, right, beta=beta, alpha=alpha)
    return target


def descend_in_subspace(
    weight: Encoded,
    subspace: LowRank,
    coefficients: Tensor,
    rate: float,
    group: Group,
    state: State,
) -> None:
    """The same for a direction on the vectors of `subspace`. fp32 weights need no temporary."""
    tensor = weight.parts.get("")
    if tensor is not None and tensor.dtype == torch.float32 and tensor.is_contiguous():
        add_in_subspace(tensor, subspace, coefficients, state, alpha=-rate, beta=_shrink(group))
    else:
        direction = coefficients.new_empty(weight.shape, dtype=state.dtype)
        add_in_subspace(direction, subspace, coefficients, state, alpha=1, beta=0)
        descend([(weight, direction, state)], rate, group)


def opened(slot: Encoded, grad: Tensor) -> Tensor:
    """A slot's values in the gradient's working dtype, to be changed and given to `write_back`."""
    if not grad.numel():
        return widened(grad)
    return slot.decode().to(working_dtype(grad)).contiguous()


def accumulated(slot: Encoded, grad: Tensor) -> Tensor:
    """As `opened`, plus the gradient."""
    return opened(slot, grad).add_(grad)


def write_back(slot: Encoded, values: Tensor, group: Group, state: State) -> None:
    """Encode values from `opened` into the slot. One of their dtype has changed in place."""
    if slot.codec != dtype_name(values.dtype) and values.numel():
        seed = ~state.seed & 0xFFFFFFFF  # not the bits that round the weights
        dispatch.run([Update(_replace, slot, values, {}, {}, seed, state.offset)], group["backend"])
