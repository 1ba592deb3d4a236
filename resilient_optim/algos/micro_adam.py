"""MicroAdam: Adam's moments, rebuilt at each step from the largest entries of recent gradients.

Keeps a window of `m` sparse gradients and a 4-bit error that feeds back what they left out: 0.9
bytes per weight by default, whatever the `state_format`. A step moves a tenth of the weights at
most. Start from AdamW's rate.

Modoranu et al., 2024, arXiv:2405.15593, with the `alpha` of IST-DASLab's package. The selection
blocks have a fixed, saved length, where the original's depends on the GPU.
"""

from __future__ import annotations

import math
from typing import ClassVar, cast

from torch import Tensor
from typing_extensions import Unpack

from ..containers import Nibbles, SparseWindow, four_bit, sparse_window
from ..kernels.compression import MAX_SELECTION_BLOCK, MicroAdamState
from ..kernels.micro_adam import QUANTISATION_ERROR, micro_adam_step
from ..kernels.ops import Value
from ..schema.errors import InvalidArgumentError
from ..schema.slots import Fill, Role, Shape, Slot
from .adam import ADAM_LIMITS
from .base import CommonOptions, Group, Params
from .cohorts import Cohort, CohortOptimizer
from .core.state import State
from .limits import COUNT, Limits


def _descend(weight: Value, grad: Value, *, change: Value, shrink: float) -> tuple[Value]:
    return (shrink * weight - change,)


def _packed(state: State) -> MicroAdamState:
    window, error = cast(SparseWindow, state["window"]), cast(Nibbles, state["error"])
    return MicroAdamState(window.packed, error.packed)


class MicroAdam(CohortOptimizer):
    """`k_init` is the share of each gradient that enters the window.

    An `alpha` in (0, 1) applies that share of the error to the weights at every step. -2 applies
    what the 4-bit codes lose instead.
    """

    steps_shards = applies_clipping = True
    limits: ClassVar[Limits] = {
        **ADAM_LIMITS,
        "m": COUNT,
        "quant_block_size": COUNT,
        "k_init": "(0, 1]",
        "alpha": "[-2, 1)",
        "selection_block_size": f"int [1, {MAX_SELECTION_BLOCK}]",
    }

    def __init__(
        self,
        params: Params,
        m: int = 10,
        lr: float | Tensor = 1e-3,
        quant_block_size: int = 100_000,
        k_init: float = 0.01,
        alpha: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        eps: float = 1e-8,
        *,
        selection_block_size: int = MAX_SELECTION_BLOCK,
        **common: Unpack[CommonOptions],
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "alpha": alpha,
            "m": m,
            "k_init": k_init,
            "selection_block_size": selection_block_size,
            "quant_block_size": quant_block_size,
        }
        super().__init__(params, defaults, **common)

    def validate(self, group: Group) -> None:
        super().validate(group)
        if (block := group["quant_block_size"]) % 2:
            raise InvalidArgumentError(f"MicroAdam: quant_block_size must be even, not {block}.")
        if (alpha := group["alpha"]) < 0 and alpha != QUANTISATION_ERROR:
            raise InvalidArgumentError(f"MicroAdam: alpha must be in [0, 1) or -2, not {alpha}.")

    def slots(self, shape: Shape, group: Group) -> dict[str, Slot]:
        # An edit recuts the blocks, so it empties the window, which is full again in `m` steps.
        window = Slot(
            Role.OTHER,
            1,
            axes="opaque",
            shape=(group["m"], math.prod(shape)),
            fill=Fill.RESET,
            storage=sparse_window(group["selection_block_size"], group["k_init"]),
        )
        error = Slot(Role.RESIDUAL, 1, storage=four_bit(group["quant_block_size"]))
        return {"window": window, "error": error}

    def takes_copies(self, state: State) -> bool:
        return True

    def update_cohort(self, cohort: Cohort) -> None:
        group, shard = cohort.group, cohort.first.shard
        beta1, beta2 = map(float, group["betas"])
        # The blocks ignore the rows, so every rank keeps them all, and needs the whole gradient.
        grads = [cohort.first.clipped(shard.gather(grad)) for grad in cohort.gradients()]
        changes = micro_adam_step(
            grads,
            cohort.views(_packed),
            step=cohort.first.step,
            lr=float(group["lr"]),
            betas=(beta1, beta2),
            eps=float(group["eps"]),
            alpha=float(group["alpha"]),
            backend=group["backend"],
        )
        shrink = 1 - float(group["lr"]) * float(group["weight_decay"])
        own = shard.cut(changes.transpose(0, 1)).transpose(0, 1) if changes.ndim > 1 else changes
        cohort.run(self.elementwise_cohort(_descend, cohort, {"change": own, "shrink": shrink}))
