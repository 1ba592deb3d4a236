"""DCT-AdamW: AdamW in a subspace of cosine directions, chosen anew from the gradient.

A matrix keeps two moments of `rank` numbers for each index of its longer side. Vectors, and
matrices with a side of `max_shape` or more, take plain AdamW. Error feedback adds a buffer of the
weights' size, which `state_format` narrows. Rates are AdamW's, or a few times more at a low rank.

Modoranu et al., 2025, arXiv:2505.17967. The moments always follow a change of subspace, as in the
paper. Its basis is orthonormal, so that rotation is a choice of columns and needs no product.
"""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar, cast

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..containers import LowRank, low_rank
from ..containers.lowrank import matrix_sides
from ..kernels.update import Update
from ..schema.slots import Fill, Role, Shape, Slot
from .adam import ADAM_LIMITS, adam_operands, adam_rule, adam_slots
from .base import CommonOptions, Group, Params
from .core.state import State
from .helpers.stacks import STACK_LIMITS, MatrixOptimizer
from .helpers.weight_update import accumulated, add_in_subspace, descend_in_subspace, write_back
from .limits import BOOLEAN, COUNT, Limits
from .sharding import gradient


class DCTAdamW(MatrixOptimizer):
    """The subspace is chosen at the first step and at every multiple of `update_proj_gap`.

    With `use_ef`, what the projection leaves out of a gradient is added to the next one.
    """

    steps_shards = applies_clipping = True
    limits: ClassVar[Limits] = {
        **ADAM_LIMITS,
        **STACK_LIMITS,
        **dict.fromkeys(("rank", "update_proj_gap", "max_shape"), COUNT),
        "use_ef": BOOLEAN,
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        rank: int = 128,
        update_proj_gap: int = 1,
        use_ef: bool = False,
        max_shape: int = 32_000,
        stacked: bool | None = None,
        **common: Unpack[CommonOptions],
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        subspace = {"rank": rank, "update_proj_gap": update_proj_gap, "max_shape": max_shape}
        switches = {"use_ef": use_ef, "stacked": stacked}
        super().__init__(params, {**defaults, **subspace, **switches}, **common)

    def slots_of(self, param: Tensor, shape: Shape, group: Group) -> dict[str, Slot]:
        return self.slots(shape, group | {"stacked": self.is_stack(param, group)})

    def slots(self, shape: Shape, group: Group) -> dict[str, Slot]:
        slots, stack = adam_slots(group), len(shape) > 2 and bool(group.get("stacked"))
        if len(shape) < 2 or 0 in shape or max(matrix_sides(shape, stack)) >= group["max_shape"]:
            return slots
        # Opaque, as an edit changes the basis: the moments and their step count then start again.
        storage = low_rank(group["rank"], "dct3", stack)
        slots = {
            name: replace(slot, axes="opaque", shape=shape, fill=Fill.RESET, storage=storage)
            for name, slot in slots.items()
        }
        return slots | ({"error": Slot(Role.RESIDUAL, 1)} if group["use_ef"] else {})

    def update(self, group: Group, state: State, param: Tensor) -> Update | None:
        first, second = state["exp_avg"], cast(LowRank, state["exp_avg_sq"])
        if not isinstance(first, LowRank):
            return self.elementwise(adam_rule, state, param, adam_operands(group, state))
        projected = _project(state.clipped(gradient(param)), second, state, group)
        first.rotate(projected.indices)
        second.rotate(projected.indices)

        (beta1, beta2), grad = map(float, group["betas"]), projected.coefficients
        mean = first.coefficients.lerp_(grad, 1 - beta1)
        variance = second.coefficients.abs_().mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        deviation = (variance / (1 - beta2**state.step)).sqrt_().add_(group["eps"])
        rate = float(group["lr"]) / (1 - beta1**state.step)
        descend_in_subspace(self.weight(param), projected, mean / deviation, rate, group, state)
        return None


def _project(grad: Tensor, current: LowRank, state: State, group: Group) -> LowRank:
    """The gradient and any fed-back error in this step's subspace, the same on every rank."""
    projected = current.zeros(current.storage, current.shape, grad.device)
    total = accumulated(state["error"], grad) if group["use_ef"] else grad
    whole = state.shard.gather(total).float()
    if state.step == 1 or state.step % group["update_proj_gap"] == 0:
        projected.fit(whole, backend=group["backend"])
    else:
        projected.parts["indices"].copy_(current.indices)
        torch.matmul(projected.upright(whole), projected.vectors().mT, out=projected.coefficients)
    if group["use_ef"]:
        add_in_subspace(total, projected, projected.coefficients, state, alpha=-1)
        write_back(state["error"], total, group, state)
    return projected
