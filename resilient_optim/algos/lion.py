"""Lion: step by the sign of a blend of momentum and gradient.

Keeps one momentum per weight: 4 bytes, or 1.02 with `state_format="8bit"`. Every step has the same
size, so start with a learning rate 3 to 10 times below AdamW's and a decay that much above.

Chen et al., 2023, arXiv:2302.06675, Algorithm 2.
"""

from __future__ import annotations

from typing import ClassVar

from torch import Tensor
from typing_extensions import Unpack

from ..kernels.ops import Value, sign
from ..schema.slots import Role, Shape, Slot
from .base import CommonOptions, Group, Params, ResilientOptimizer
from .limits import BETAS, NOT_NEGATIVE, POSITIVE, Limits


def lion_rule(
    weight: Value,
    grad: Value,
    exp_avg: Value,
    *,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
) -> tuple[Value, Value]:
    # The sign of an infinite gradient would pass for an ordinary step, for ever. This makes it NaN.
    direction = sign(beta1 * exp_avg + (1 - beta1) * grad) + 0.0 * grad
    weight = weight * (1 - lr * weight_decay) - lr * direction
    return weight, beta2 * exp_avg + (1 - beta2) * grad


class Lion(ResilientOptimizer):
    """Sign descent with momentum and decoupled weight decay."""

    moments, scaling = (1,), "sign"
    rule = staticmethod(lion_rule)
    limits: ClassVar[Limits] = {"lr": POSITIVE, "betas": BETAS, "weight_decay": NOT_NEGATIVE}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **common: Unpack[CommonOptions],
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay}, **common)

    def slots(self, shape: Shape, group: Group) -> dict[str, Slot]:
        return {"exp_avg": Slot(Role.AVERAGE, 1, group["betas"][1])}
