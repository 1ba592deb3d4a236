"""DCT-AdamW: AdamW in a subspace of cosine directions, chosen anew from the gradient.

A matrix keeps two moments of `rank` numbers for each index of its longer side. Vectors, and
matrices with a side of `max_shape` or more, take plain AdamW. Error feedback adds a buffer of the
weights' size, which `state_format` narrows. Rates are AdamW's, or a few times more at a low rank.

Modoranu et al., 2025, arXiv:2505.17967. The moments always follow a change of subspace, as in the
paper. Its basis is orthonormal, so that rotation is a choice of columns and needs no product.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import ClassVar, cast

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..containers import Dense, LowRank, low_rank
from ..containers.lowrank import LowRankStack, matrix_sides
from ..kernels import dispatch
from ..kernels.ops import Value, sqrt
from ..kernels.update import Update
from ..schema.slots import Fill, Role, Shape, Slot
from .adam import ADAM_LIMITS, adam_operands, adam_rule, adam_slots
from .base import CommonOptions, Group, Params
from .core.state import State
from .helpers.batches import MatrixBatch, batches, edited, stacked
from .helpers.stacks import STACK_LIMITS, MatrixOptimizer
from .limits import BOOLEAN, COUNT, Limits


class DCTAdamW(MatrixOptimizer):
    """The subspace is chosen at the first step and at every multiple of `update_proj_gap`.

    With `use_ef`, what the projection leaves out of a gradient is added to the next one.
    """

    steps_shards = applies_clipping = steps_separately = True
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
        if isinstance(state["exp_avg"], LowRank):
            return None  # `_step_batch` updates it
        return self.elementwise(adam_rule, state, param, adam_operands(group, state))

    def optimizer_step(self) -> None:
        super().optimizer_step()
        matrices = (item for item in self.loop_params() if isinstance(item[1]["exp_avg"], LowRank))
        for _, batch in batches(matrices, lambda _, s, __: (s.step, s["exp_avg"].storage)):
            self._step_batch(batch)

    def _step_batch(self, batch: MatrixBatch) -> None:
        group, step = batch.group, batch.states[0].step
        beta1, beta2 = map(float, group["betas"])
        with _moments(batch, "exp_avg") as first, _moments(batch, "exp_avg_sq") as second:
            projected = _project(batch, second)
            first.rotate(projected.indices)
            second.rotate(projected.indices)
            moments = {
                "mean": Dense.of(first.coefficients),
                "square": Dense.of(second.coefficients),
            }
            operands = {"beta1": beta1, "beta2": beta2, "eps": float(group["eps"])}
            operands["correction"] = 1 / (1 - beta2**step)
            direction = torch.empty_like(grad := projected.coefficients)
            update = Update(_direction, Dense.of(direction), grad, moments, operands, seed=0)
            dispatch.run([update], group["backend"])
        rate, weights = float(group["lr"]) / (1 - beta1**step), list(map(self.weight, batch.params))
        batch.descend_in_subspace(weights, projected, direction, rate)


def _direction(
    unset: Value,
    grad: Value,
    mean: Value,
    square: Value,
    *,
    beta1: float,
    beta2: float,
    eps: float,
    correction: float,
) -> tuple[Value, Value, Value]:
    mean = mean + (1 - beta1) * (grad - mean)
    square = beta2 * abs(square) + (1 - beta2) * grad * grad
    return mean / (sqrt(square * correction) + eps), mean, square


@contextmanager
def _moments(batch: MatrixBatch, name: str) -> Iterator[LowRank]:
    """The members' slots as one stack, to be changed in place."""
    slots = [cast(LowRank, state[name]) for state in batch.states]
    like = slots[0]
    shape = len(slots), *like.coefficients.shape[:-2], *like.sides
    with (
        edited([slot.parts["coefficients"] for slot in slots]) as coefficients,
        edited([slot.parts["indices"] for slot in slots]) as indices,
    ):
        parts = {"coefficients": coefficients, "indices": indices}
        yield LowRankStack(replace(like.storage, kind=LowRankStack.kind), shape, parts)


def _project(batch: MatrixBatch, current: LowRank) -> LowRank:
    """The gradients and any fed-back errors in this step's subspaces, the same on every rank."""
    group, state = batch.group, batch.states[0]
    projected = current.zeros(current.storage, current.shape, state.device)
    total = batch.accumulated("error") if group["use_ef"] else stacked(batch.gradients())
    whole = state.shard.gather(total.transpose(0, 1)).transpose(0, 1)
    whole = whole.float().contiguous().view(current.shape)
    if state.step == 1 or state.step % group["update_proj_gap"] == 0:
        projected.fit(whole, backend=group["backend"])
    else:
        projected.parts["indices"].copy_(current.indices)
        projected.project(whole, group["backend"])
    if group["use_ef"]:
        batch.add_in_subspace(total, projected, projected.coefficients, alpha=-1)
        batch.write_back("error", total)
    return projected
