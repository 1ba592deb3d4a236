"""Adam with decoupled or coupled weight decay, in 8-bit or fp32 state.

`Adam8bit` keeps 2.05 bytes of state per weight instead of 8, and takes the same learning rates.

Kingma and Ba, 2014, arXiv:1412.6980; Loshchilov and Hutter, 2017, arXiv:1711.05101; AMSGrad:
Reddi et al., 2019, arXiv:1904.09237; block-wise 8-bit state: Dettmers et al., 2021,
arXiv:2110.02861. `Adam8bit` takes the arguments of its namesake in Ostris' AI Toolkit.
"""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

from torch import Tensor
from typing_extensions import Unpack

from ..kernels.ops import Value, maximum, sqrt
from ..kernels.update import Operand
from ..schema.slots import Fill, Role, Shape, Slot
from .base import CommonOptions, Group, Params, ResilientOptimizer
from .core.state import State
from .limits import BETAS, BOOLEAN, NOT_NEGATIVE, Limits


def adam_rule(
    weight: Value,
    grad: Value,
    exp_avg: Value,
    exp_avg_sq: Value,
    max_exp_avg_sq: Value = None,
    *,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    correction1: Value,
    correction2: Value,
    decouple: bool = True,
    maximize: bool = False,
) -> tuple[Value, ...]:
    if maximize:
        grad = -grad
    if decouple:
        weight = weight * (1 - lr * weight_decay)
    else:
        grad = grad + weight_decay * weight
    exp_avg = beta1 * exp_avg + (1 - beta1) * grad
    variance = exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad * grad
    if max_exp_avg_sq is not None:
        variance = max_exp_avg_sq = maximum(max_exp_avg_sq, exp_avg_sq)
    weight = weight - (lr * correction1) * exp_avg / (sqrt(variance) * correction2 + eps)
    return weight, exp_avg, exp_avg_sq, max_exp_avg_sq


def adam_slots(group: Group) -> dict[str, Slot]:
    beta1, beta2 = group["betas"]
    slots = {
        "exp_avg": Slot(Role.AVERAGE, 1, beta1, bias_corrected=True, fill=Fill.NEWBORN),
        "exp_avg_sq": Slot(Role.AVERAGE, 2, beta2, bias_corrected=True, fill=Fill.NEWBORN),
    }
    if group.get("amsgrad"):
        slots["max_exp_avg_sq"] = replace(slots["exp_avg_sq"], role=Role.MAXIMUM)
    return slots


def adam_operands(group: Group, state: State) -> dict[str, Operand]:
    beta1, beta2 = map(float, group["betas"])
    return {
        "lr": float(group["lr"]),
        "beta1": beta1,
        "beta2": beta2,
        "eps": float(group["eps"]),
        "weight_decay": float(group["weight_decay"]),
        "correction1": state.bias_correction(beta1),
        "correction2": state.bias_correction(beta2, power=0.5),
        "decouple": bool(group.get("decouple", True)),
        "maximize": bool(group.get("maximize")),
    }


ADAM_LIMITS: Limits = {
    "lr": NOT_NEGATIVE,
    "betas": BETAS,
    "eps": NOT_NEGATIVE,
    "weight_decay": NOT_NEGATIVE,
}


class _Adam(ResilientOptimizer):
    family = "adam"
    rule = staticmethod(adam_rule)
    limits: ClassVar[Limits] = {
        **ADAM_LIMITS,
        **dict.fromkeys(("decouple", "amsgrad", "maximize"), BOOLEAN),
    }

    def slots(self, shape: Shape, group: Group) -> dict[str, Slot]:
        return adam_slots(group)

    def operands(self, group: Group, state: State) -> dict[str, Operand]:
        return adam_operands(group, state)


class Adam8bit(_Adam):
    """Adam with both moments in 8 bits. `decouple=False` adds the decay to the gradient."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decouple: bool = True,
        *,
        amsgrad: bool = False,
        maximize: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        common.setdefault("state_format", "8bit")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        variants = {"decouple": decouple, "amsgrad": amsgrad, "maximize": maximize}
        super().__init__(params, defaults | variants, **common)


class AdamW(_Adam):
    """`torch.optim.AdamW` with its defaults, and fp32 state for any weights but fp64 ones."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        decouple: bool = True,
        maximize: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        variants = {"decouple": decouple, "amsgrad": amsgrad, "maximize": maximize}
        super().__init__(params, defaults | variants, **common)
