"""Apply an update that was computed with matrix products to the weights, or to a slot."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from ...containers import LowRank
from ...kernels import dispatch
from ...kernels.ops import Value
from ...kernels.update import Encoded, Update, matrix_shape, widened, working_dtype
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
    rows, columns = matrix_shape(subspace.shape)
    left, right = coefficients.to(target.dtype), subspace.vectors().to(target.dtype)
    if rows < columns:
        left, right = right.T, left.T
    target.view(len(target), columns).addmm_(state.shard.cut(left), right, beta=beta, alpha=alpha)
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


def accumulated(slot: Encoded, grad: Tensor) -> Tensor:
    """A slot's values plus the gradient, to be changed further and given to `write_back`."""
    if not grad.numel():
        return widened(grad)
    return slot.decode().to(working_dtype(grad)).contiguous().add_(grad)


def write_back(slot: Encoded, values: Tensor, group: Group, state: State) -> None:
    """Encode values from `accumulated` into the slot. One of their dtype has changed in place."""
    if slot.codec != dtype_name(values.dtype) and values.numel():
        seed = ~state.seed & 0xFFFFFFFF  # not the bits that round the weights
        dispatch.run([Update(_replace, slot, values, {}, {}, seed, state.offset)], group["backend"])
