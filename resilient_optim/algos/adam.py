"""Adam with decoupled or coupled weight decay, in 8-bit or fp32 state.

`Adam8bit` keeps 2.05 bytes of state per weight instead of 8, and takes the same learning rates.

Kingma and Ba, 2014, arXiv:1412.6980; Loshchilov and Hutter, 2017, arXiv:1711.05101; AMSGrad:
Reddi et al., 2019, arXiv:1904.09237; block-wise 8-bit state: Dettmers et al., 2021,
arXiv:2110.02861. `Adam8bit` takes the arguments of its namesake in Ostris' AI Toolkit, and
`AdamW8bit` those of its namesake in bitsandbytes.
"""

from __future__ import annotations

import math
import sys
from dataclasses import replace
from typing import ClassVar

from torch import Tensor
from typing_extensions import Unpack

from ..kernels.ops import Value, maximum, sqrt
from ..kernels.update import Operand
from ..schema.errors import InvalidArgumentError, warn
from ..schema.slots import FORMATS, Fill, ResolvedSlot, Role, Shape, Slot
from .base import CommonOptions, Group, Params, ResilientOptimizer
from .core.state import State
from .limits import BETAS, BOOLEAN, NOT_NEGATIVE, Limits, check_limits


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
    family, moments = "adam", (1, 2)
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


class AdamW8bit(_Adam):
    """`bitsandbytes.optim.AdamW8bit`, with its arguments and defaults.

    A tensor of fewer than `min_8bit_size` elements keeps fp32 state. As in bitsandbytes,
    `optim_bits` has no effect. `percentile_clipping` and `block_wise` are its earlier releases'.
    """

    limits: ClassVar[Limits] = {**_Adam.limits, "min_8bit_size": "[0, inf]"}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: object = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        maximize: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        check_limits("AdamW8bit", {"optim_bits": optim_bits}, {"optim_bits": (8, 32)})
        if args is not None:
            raise InvalidArgumentError(
                "AdamW8bit: args is not supported. Pass min_8bit_size as an argument, and "
                "state_format='fp32' for 32-bit state. There is no max_unorm or skip_zeros."
            )
        if is_paged not in BOOLEAN:
            raise InvalidArgumentError(
                f"AdamW8bit: is_paged must be True or False, not {is_paged!r}. Earlier releases of "
                "bitsandbytes had percentile_clipping in its position: pass that by name."
            )
        if percentile_clipping != 100:
            raise InvalidArgumentError(
                f"AdamW8bit: percentile_clipping={percentile_clipping!r} is not supported, as no "
                "history of gradient norms is kept. Leave it at 100, and clip with "
                "torch.nn.utils.clip_grad_norm_."
            )
        if is_paged:
            _warn("is_paged=True has no effect: the state stays on the weights' device.")
        if not block_wise:
            _warn("block_wise=False has no effect: 8-bit state always has a scale for each block.")
        common.setdefault("state_format", "8bit")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        variants = {"decouple": True, "amsgrad": amsgrad, "maximize": maximize}
        super().__init__(params, defaults | variants | {"min_8bit_size": min_8bit_size}, **common)

    def declare(
        self, param: Tensor, group: Group, shape: Shape | None = None
    ) -> dict[str, ResolvedSlot]:
        size = math.prod(param.shape if shape is None else shape)
        if FORMATS[group["state_format"]].storage.is_coded and size < group["min_8bit_size"]:
            group = group | {"state_format": "fp32"}
        return super().declare(param, group, shape)

    def init_optimizer_states(self) -> None:
        overridden = _overridden_in_bitsandbytes()
        params = (param for group in self.param_groups for param in group["params"])
        if labels := [self.label(param) for param in params if id(param) in overridden]:
            _warn(
                f"what bitsandbytes' GlobalOptimManager sets for {', '.join(labels)} has no "
                "effect. Set it in a group instead: state_format='fp32' for optim_bits=32."
            )


def _overridden_in_bitsandbytes() -> set[int]:
    """The ids of parameters with settings of their own. Its embedding layers register theirs."""
    if (library := sys.modules.get("bitsandbytes.optim")) is None:
        return set()
    manager = library.GlobalOptimManager.get_instance()
    by_module = manager.module_weight_config_triple
    return {*manager.pid2config, *(id(getattr(module, name)) for module, name, _ in by_module)}


def _warn(message: str) -> None:
    warn(f"AdamW8bit: {message}")
