"""MADGRAD: dual averaging with a cube-root denominator, and decoupled weight decay.

Keeps two sums per weight and, with momentum, the starting weights: 12 bytes, or 8 without. Rates
run about 10 times AdamW's. Sparse gradients need `momentum=0`.

Defazio and Jelassi, 2021, arXiv:2101.11075; the decay is Less Wright's, as in GPT-NeoX. Unlike
there, a rate of 0 adds nothing to the sums, and 0/0 is 0.
"""

from __future__ import annotations

import math
from typing import ClassVar

from torch import Tensor
from typing_extensions import Unpack

from ..kernels import dispatch
from ..kernels.ops import Value, cbrt, where
from ..kernels.update import Operand, Update, widened
from ..schema.errors import UnsupportedGradientError
from ..schema.slots import FP32, Fill, Role, Shape, Slot
from .base import CommonOptions, Group, Params, ResilientOptimizer
from .core.launch_cache import cacheable
from .core.state import State
from .helpers.sparse import TouchedRows, has_rows
from .limits import FRACTION, NOT_NEGATIVE, POSITIVE, Limits


def _displacement(s: Value, grad_sum_sq: Value, eps: float) -> Value:
    denominator = cbrt(grad_sum_sq) + eps
    return where(denominator == 0, 0.0, s / denominator)


def madgrad_rule(
    weight: Value,
    grad: Value,
    grad_sum_sq: Value,
    s: Value,
    *,
    x0: Value,
    gain: float,
    shrink: float,
    momentum: float,
    eps: float,
) -> tuple[Value, ...]:
    weight = weight * shrink
    new_sum_sq, new_s = grad_sum_sq + gain * grad * grad, s + gain * grad
    displacement = _displacement(new_s, new_sum_sq, eps)
    if x0 is None:  # without momentum, it follows from the current weights
        weight = weight + (_displacement(s, grad_sum_sq, eps) - displacement)
    else:
        weight = weight + (1 - momentum) * (x0 - weight - displacement)
    return weight, new_sum_sq, new_s


class MADGRAD(ResilientOptimizer):
    """Momentumized, adaptive, dual-averaged gradient descent."""

    scaling = "cbrt"
    rule = staticmethod(madgrad_rule)
    sparse_gradients = True
    steps_shards = steps_elementwise = applies_clipping = True
    limits: ClassVar[Limits] = {
        "lr": POSITIVE,
        "momentum": FRACTION,
        "weight_decay": NOT_NEGATIVE,
        "eps": NOT_NEGATIVE,
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        eps: float = 1e-6,
        **common: Unpack[CommonOptions],
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "eps": eps}
        super().__init__(params, defaults, **common)

    def slots(self, shape: Shape, group: Group) -> dict[str, Slot]:
        # Late gradients weigh more, so from a sum of zero a new entry's first step would be huge.
        grad_sum_sq = Slot(Role.SUM, 2, fill=Fill.MEAN)
        if not group["momentum"]:
            return {"grad_sum_sq": grad_sum_sq, "s": Slot(Role.SUM, 1)}
        # The weights are recomputed from `s` at every step, so it needs their precision.
        s = Slot(Role.SUM, 1, storage=FP32)
        return {"grad_sum_sq": grad_sum_sq, "s": s, "x0": Slot(Role.WEIGHTS, fill=Fill.WEIGHTS)}

    @cacheable
    def check_gradient(self, param: Tensor, group: Group) -> None:
        super().check_gradient(param, group)
        if group["momentum"] and (grad := param.grad) is not None and grad.is_sparse:
            raise UnsupportedGradientError(
                f"MADGRAD: the gradient of {self.label(param)} is sparse, which needs momentum=0. "
                "Give it a group of its own. No weight was changed."
            )

    def operands(self, group: Group, state: State) -> dict[str, Operand]:
        lr, eps = float(group["lr"]), float(group["eps"])
        rate = lr + eps if lr else 0.0
        return {
            "x0": state.tensor("x0") if group["momentum"] else None,
            "gain": rate * math.sqrt(group["optim_steps"]),
            "shrink": 1 - rate * float(group["weight_decay"]),
            "momentum": float(group["momentum"]),
            "eps": eps,
        }

    @cacheable
    def update(self, group: Group, state: State, param: Tensor) -> Update | None:
        """The rule alone, but for a sparse gradient, which the cached launch leaves to this."""
        operands = self.operands(group, state)
        update = self.elementwise(madgrad_rule, state, param, operands)
        grad, backend = update.grad, group["backend"]
        if not grad.is_sparse:
            return update
        if group["weight_decay"] or not has_rows(grad, update.weight):  # every row changes
            dispatch.run([update._replace(grad=widened(grad).to_dense())], backend)
        else:
            touched = TouchedRows(
                state.clipped(grad), max(s.height for s in update.states.values())
            )
            touched.apply(madgrad_rule, update.weight, update.states, operands, state.seed, backend)
        return None
