"""Write a step that was worked out with matrix products into the weights, or into a slot."""

from __future__ import annotations

import torch
from torch import Tensor

from ..containers import LowRank
from ..containers.lowrank import upright
from ..kernels import dispatch
from ..kernels.ops import Value
from ..kernels.update import Encoded, Update
from .naming import Group
from .state import State


def _descend(weight: Value, direction: Value, *, shrink: float, rate: float) -> tuple[Value]:
    return (shrink * weight - rate * direction,)


def _replace(old: Value, new: Value) -> tuple[Value]:
    return (new,)


def _shrink(group: Group) -> float:
    return 1 - float(group["lr"]) * float(group["weight_decay"])


def descend(weight: Encoded, direction: Tensor, rate: float, group: Group, state: State) -> None:
    """Decay the weights and subtract `rate * direction`, at once, so that it can be freed."""
    operands = {"shrink": _shrink(group), "rate": rate}
    dispatch.run([Update(_descend, weight, direction, {}, operands, state.seed)], group["backend"])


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
        upright(tensor).addmm_(coefficients, subspace.vectors(), beta=_shrink(group), alpha=-rate)
    else:
        descend(weight, subspace.expand(coefficients), rate, group, state)


def write_back(slot: Encoded, values: Tensor, group: Group, state: State) -> None:
    """Keep decoded values that were changed in place. In fp32 they are the slot itself."""
    if slot.codec != "float32":
        seed = ~state.seed & 0xFFFFFFFF  # not the bits that round the weights
        dispatch.run([Update(_replace, slot, values, {}, {}, seed)], group["backend"])
