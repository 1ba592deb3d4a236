"""Automagic: a learning rate per weight, which grows while the update keeps its sign.

Keeps an 8-bit rate, one bit of sign and a factored second moment: 1.2 bytes per weight at most. It
needs no schedule: `lr` is only where the rates start, and they stay within `min_lr` and `max_lr`.

By Ostris (AI Toolkit); the factoring is Adafactor's (Shazeer and Stern, 2018, arXiv:1804.04235).
Unlike the original's, the rates are rounded stochastically, so that small bumps still add up.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from statistics import fmean
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..containers import BITS
from ..kernels.ops import Value, maximum, minimum, where
from ..kernels.update import Outer, Update, widened
from ..schema.errors import InvalidArgumentError, ResilientOptimWarning
from ..schema.slots import FP32, Fill, Role, Shape, Slot
from .base import CommonOptions, Group, Params
from .cohorts import Cohort, CohortOptimizer
from .core.state import State
from .helpers.grad_statistics import finite, square
from .helpers.swapping import ENABLED, FACTOR, SWAPPING_LIMITS, SwappingOptimizer, respelled
from .limits import FRACTION, NOT_NEGATIVE, POSITIVE, Limits, check_limits


def automagic_rule(
    weight: Value,
    grad: Value,
    lr_mask: Value,
    last_polarity: Value,
    *,
    scale: Value,
    lr_bump: float,
    min_lr: float,
    max_lr: float,
    weight_decay: float,
) -> tuple[Value, Value, Value]:
    direction = grad * scale
    polarity = where(direction > 0, 1.0, 0.0)
    lr_mask = where(polarity == last_polarity, lr_mask + lr_bump, lr_mask - lr_bump)
    lr_mask = minimum(maximum(lr_mask, min_lr), max_lr)
    return weight - lr_mask * (direction + weight_decay * weight), lr_mask, polarity


def _direction_squared(grad: Value, *, scale: Value) -> Value:
    direction = finite(grad) * scale
    return direction * direction


class Automagic(SwappingOptimizer, CohortOptimizer):
    """Tunes its own rates. The first entry of `eps` is added to the squared gradient."""

    moments = (2,)
    limits: ClassVar[Limits] = {
        **dict.fromkeys(("lr", "min_lr", "max_lr", "lr_bump", "weight_decay"), NOT_NEGATIVE),
        **SWAPPING_LIMITS,
        "clip_threshold": POSITIVE,
        "beta2": FRACTION,
    }
    steps_shards = applies_clipping = True
    _warned: bool

    def __init__(
        self,
        params: Params,
        lr: float = 1e-6,
        min_lr: float = 1e-7,
        max_lr: float = 1e-3,
        lr_bump: float = 1e-6,
        eps: float | tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        beta2: float = 0.999,
        weight_decay: float = 0.0,
        do_parameter_swapping: bool = False,
        parameter_swapping_factor: float = 0.1,
        *,
        do_paramiter_swapping: bool = False,
        paramiter_swapping_factor: float | None = None,
        **common: Unpack[CommonOptions],
    ) -> None:
        common.setdefault("state_format", "8bit")
        if paramiter_swapping_factor is not None:
            parameter_swapping_factor = paramiter_swapping_factor
        defaults = {
            "lr": lr,
            "min_lr": min_lr,
            "max_lr": max_lr,
            "lr_bump": lr_bump,
            "eps": eps,
            "clip_threshold": clip_threshold,
            "beta2": beta2,
            "weight_decay": weight_decay,
            ENABLED: do_parameter_swapping or do_paramiter_swapping,
            FACTOR: parameter_swapping_factor,
        }
        super().__init__(params, defaults, **common)

    def validate(self, group: Group) -> None:
        super().validate(group)
        pair = isinstance(group["eps"], Sequence)
        check_limits("Automagic", group, {"eps": "pair [0, inf)" if pair else NOT_NEGATIVE})
        if group["min_lr"] > group["max_lr"]:
            raise InvalidArgumentError("Automagic: min_lr must not be above max_lr.")

    def add_param_group(self, param_group: Group) -> None:
        param_group = respelled(param_group)
        group = self.defaults | param_group
        self.validate(group)
        if not group["min_lr"] <= group["lr"] <= group["max_lr"]:
            raise InvalidArgumentError(
                f"Automagic: lr is the starting rate, and must lie between "
                f"min_lr={group['min_lr']} and max_lr={group['max_lr']}, not {group['lr']!r}."
            )
        super().add_param_group(param_group)

    def slots(self, shape: Shape, group: Group) -> dict[str, Slot]:
        def second_moment(*axes: int) -> Slot:
            # There is no bias correction, so from zero a new entry's first steps would be huge.
            return Slot(Role.AVERAGE, 2, group["beta2"], axes=axes, fill=Fill.MEAN, storage=FP32)

        bounds = float(group["min_lr"]), float(group["max_lr"])
        slots = {
            "lr_mask": Slot(Role.RATE, init=self._starting_rate(group), bounds=bounds),
            "last_polarity": Slot(Role.SIGN, storage=BITS if len(shape) > 1 else FP32),
        }
        if len(shape) < 2:
            return slots | {"exp_avg_sq": second_moment(*range(len(shape)))}
        *batch, rows, columns = range(len(shape))
        return slots | {
            "exp_avg_sq_row": second_moment(*batch, rows),
            "exp_avg_sq_col": second_moment(*batch, columns),
        }

    def _starting_rate(self, group: Group) -> float:
        rate = float(group["initial_lr" if "initial_lr" in group else "lr"])
        if rate < group["min_lr"]:  # set to 0 from outside, to allocate the state
            rate = float(self.defaults["lr"])
        return float(min(max(rate, group["min_lr"]), group["max_lr"]))

    def takes_copies(self, state: State) -> bool:
        return len(state.shape) != 2

    def update_cohort(self, cohort: Cohort) -> Sequence[Update]:
        group, state, axes = cohort.group, cohort.first, len(cohort.first.shape)
        operands = {name: float(group[name]) for name in ("lr_bump", "min_lr", "max_lr")}
        # A step at lr=0 is how torch.distributed.checkpoint allocates state: it must not decay.
        idle = not group["lr"] and (group["min_lr"] > 0 or state.step == 1)
        operands["weight_decay"] = 0.0 if idle else float(group["weight_decay"])
        scaling = _matrix_scales if axes == 2 else _tensor_scales
        scale = scaling(cohort.gradients(), cohort)
        updates = self.elementwise_cohort(automagic_rule, cohort, {**operands, "scale": scale})
        if axes <= 2:
            return updates
        cohort.run(updates)  # these scales are as large as the weights
        return []

    def get_learning_rates(self) -> list[float]:
        """For each group, the mean over its tensors of their mean rates. Collective on shards."""
        rates = []
        for group in self.param_groups:
            stepped = [p for p in group["params"] if self.state.get(p) and p.numel()]
            means = [_mean_rate(self.state_of(param, group)) for param in stepped]
            rates.append(fmean(means) if means else self._starting_rate(group))
        return rates

    def get_avg_learning_rate(self) -> float:
        """The mean over the groups."""
        return fmean(self.get_learning_rates())

    def _prepare(self) -> None:
        for index, group in enumerate(self.param_groups):
            lr = float(group["lr"])
            if not lr or self._warned:
                continue
            if lr != float(group.get("initial_lr", self._rates.setdefault(index, lr))):
                self._warned = True
                warnings.warn(
                    "Automagic tunes its own rates: lr is only where they start, so a scheduler "
                    "has no effect. Remove it, or change max_lr instead.",
                    ResilientOptimWarning,
                    stacklevel=5,
                )
        super()._prepare()

    def refresh(self) -> None:
        super().refresh()
        self._rates.clear()

    def _reset_caches(self) -> None:
        super()._reset_caches()
        self._rates: dict[int, float] = {}
        self._warned = False


def _mean_rate(state: State) -> float:
    chunks = (chunk for _, chunk in state["lr_mask"].chunks())
    total = sum(float(c.decode().sum()) for c in chunks if 0 not in c.shape)  # MPS has no float64
    mean = torch.tensor(total / state.size, dtype=torch.float64, device="cpu")
    return float(state.shard.sum(mean))


def _average(cohort: Cohort, name: str, mean_squares: Tensor) -> Tensor:
    eps: Any = cohort.group["eps"]
    eps = eps[0] if isinstance(eps, Sequence) else eps
    return cohort.average(name, mean_squares.add_(eps), float(cohort.group["beta2"]))


def _clipping(grads: list[Tensor], scale: Outer | Tensor, cohort: Cohort) -> Tensor:
    """What to divide each update by, so that its RMS is at most `clip_threshold`."""
    group, state = cohort.group, cohort.first
    sums, _ = cohort.reduce(_direction_squared, grads, {"scale": scale}, rows="sum")
    totals = state.shard.sum(sums.sum(1))
    return totals.div_(state.size * float(group["clip_threshold"]) ** 2).clamp_(min=1).sqrt_()


def _matrix_scales(grads: list[Tensor], cohort: Cohort) -> Outer | Tensor:
    """Update the second moments, and return the factors that turn gradients into updates."""
    rows, columns = cohort.reduce(square, grads, rows="sum", columns="sum")
    (height, width), shard = cohort.first.shape, cohort.first.shard
    tiny = torch.finfo(rows.dtype).tiny
    rows = _average(cohort, "exp_avg_sq_row", rows.div_(width))
    columns = _average(cohort, "exp_avg_sq_col", shard.sum(columns).div_(height))
    rows.div_(shard.mean(rows).clamp_(min=tiny)[:, None])
    scales = Outer(rows.clamp_(min=tiny).rsqrt_(), columns.clamp_(min=tiny).rsqrt_(), "mul")
    rows.div_(_clipping(grads, scales, cohort)[:, None])
    return scales


def _tensor_scales(grads: list[Tensor], cohort: Cohort) -> Outer | Tensor:
    """The same for vectors, and for batches of matrices such as a convolution's kernels."""
    squares = widened(cohort.first.clipped(torch.stack(grads))).contiguous()
    squares.nan_to_num_(0.0, 0.0, 0.0).square_()
    tiny = torch.finfo(squares.dtype).tiny
    if grads[0].ndim < 2:
        stack = _average(cohort, "exp_avg_sq", squares).clamp_(min=tiny).rsqrt_()
    else:
        rows = _average(cohort, "exp_avg_sq_row", squares.mean(-1)).clamp_(min=tiny)
        columns = _average(cohort, "exp_avg_sq_col", squares.mean(-2)).clamp_(min=tiny)
        rows = rows.div_(rows.mean(-1, keepdim=True)).clamp_(min=tiny).rsqrt_()
        stack = torch.mul(rows.unsqueeze(-1), columns.rsqrt_().unsqueeze(-2), out=squares)
    return stack.div_(_clipping(grads, stack, cohort).view(-1, *[1] * grads[0].ndim))
