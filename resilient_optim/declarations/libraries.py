"""Prodigy, the schedule-free optimizers, CAME and optimi."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from ..schema.slots import FP32, STEP, Fill, Role, Shape, Slot
from .form import Form, Holder, InFloat32
from .registry import Options, SlotsOf, declare
from .torch_optim import PLAIN_COUNTER, mean

_WEIGHTS = Slot(Role.WEIGHTS, fill=Fill.WEIGHTS)
_OTHER_SUM = Slot(Role.SUM, storage=FP32)
"""Of something else than a power of the gradient, and never narrowed."""


# Mishchenko and Defazio, 2023


def _prodigy(shape: Shape, group: Options) -> dict[str, Slot]:
    (beta1, beta2), every = group["betas"], group.get("slice_p", 1)
    slots = {STEP: PLAIN_COUNTER, "s": _OTHER_SUM, "p0": _WEIGHTS}
    if every > 1:
        sample = (-(-math.prod(shape) // every),)
        slots |= dict.fromkeys(("s", "p0"), replace(_OTHER_SUM, axes="opaque", shape=sample))
    if beta1 > 0:
        slots["exp_avg"] = mean(1, beta1, scale=float(group["d"]))
    return slots | {"exp_avg_sq": mean(2, beta2, scale=float(group["d"]))}


class _Prodigy(Form):
    def follow_weights(self, holder: Holder, state: dict[str, Any]) -> None:
        """A sample of the first weights that an edit has reset starts from today's."""
        every = holder.group.get("slice_p", 1)
        if every > 1 and "p0" in state and not (state["s"].any() or state["p0"].any()):
            state["p0"] = holder.param.detach().flatten()[::every].clone()


declare(
    "prodigyopt.prodigy.Prodigy",
    _prodigy,
    progress=("d", "d_max", "d_numerator", "d_denom", "d_hat", "k"),
    moments=(1, 2),
    scaling="norm",
    flat=("s", "p0"),
    marks=("d", "d0", "d_max", "d_numerator", "d_coef", "safeguard_warmup", "fsdp_in_use"),
    form=_Prodigy(),
)


# Defazio et al., 2024


def _schedule_free(shape: Shape, group: Options) -> dict[str, Slot]:
    if "betas" not in group:
        return {"z": replace(_WEIGHTS, decay=group["momentum"])}
    beta1, beta2 = group["betas"]
    return {"z": replace(_WEIGHTS, decay=beta1), "exp_avg_sq": mean(2, beta2, corrected=True)}


for _name, _marks in (
    ("AdamW", "betas warmup_steps"),
    ("RAdam", "betas silent_sgd_phase"),
    ("SGD", "momentum warmup_steps"),
):
    declare(
        f"schedulefree.{_name.lower()}_schedulefree.{_name}ScheduleFree",
        _schedule_free,
        per_group=("weight_sum", "lr_max", "scheduled_lr"),
        counter="k",
        train_mode="train_mode",
        moments=() if _name == "SGD" else (2,),
        marks=f"{_marks} train_mode weight_sum scheduled_lr weight_lr_power foreach".split(),
    )


# Luo et al., 2023


def _came(shape: Shape, group: Options) -> dict[str, Slot]:
    beta1, beta2, beta3 = group["betas"]
    second = Slot(Role.AVERAGE, 2, beta2, fill=Fill.LARGEST)
    slots = {STEP: PLAIN_COUNTER, "exp_avg": mean(1, beta1), "RMS": Slot(Role.OTHER, axes=())}
    if len(shape) < 2:
        return slots | {"exp_avg_sq": second}
    *batch, rows, columns = range(len(shape))
    for side, axis in (("row", rows), ("col", columns)):
        slots[f"exp_avg_sq_{side}"] = factor = replace(second, axes=(*batch, axis))
        # Of the update's distance from its average, which is no power of the gradient.
        slots[f"exp_avg_res_{side}"] = replace(factor, power=0, decay=beta3)
    return slots


declare(
    "came_pytorch.CAME.CAME",
    _came,
    moments=(2,),
    scaling="norm",
    marks=("clip_threshold", "betas", "eps"),
    form=InFloat32(),
)


# Benjamin Warner's optimi. Its Adams correct the decay itself, so their averages have no bias.

_FIRST, _SECOND = Slot(Role.AVERAGE, 1), Slot(Role.AVERAGE, 2, fill=Fill.LARGEST)
_ADAM = {"exp_avg": _FIRST, "exp_avg_sq": _SECOND}


class _Optimi(Form):
    def pack(self, holder: Holder, state: dict[str, Any]) -> dict[str, Any]:
        """It takes state without `kahan_comp` for none, and then starts afresh."""
        param, group = holder.param.detach(), holder.group
        if param.itemsize == 2 and group["kahan_sum"] is not False:
            group["kahan_sum"] = True
            if getattr(state.get("kahan_comp"), "shape", None) != param.shape:
                state["kahan_comp"] = param.new_zeros(param.shape)
        elif state.get("kahan_comp") is None:
            state["kahan_comp"] = param.new_zeros(1) if group.get("triton") else None
        return state


def _optimi(name: str, slots: dict[str, Slot] | SlotsOf, marks: str, **facts: Any) -> None:
    def with_compensation(shape: Shape, group: Options) -> dict[str, Slot]:
        own = dict(slots(shape, group) if callable(slots) else slots)
        return own | ({"kahan_comp": _OTHER_SUM} if group.get("kahan_sum") else {})

    declare(
        f"optimi.{name.lower()}.{name}",
        with_compensation,
        per_group=("setup", "kahan_sum"),
        family=f"optimi.{'Adam' if name == 'AdamW' else name}",
        marks=f"kahan_sum decouple_lr gradient_release {marks}".split() if marks else (),
        form=_Optimi(),
        **facts,
    )


def _optimi_sgd(shape: Shape, group: Options) -> dict[str, Slot]:
    role = Role.AVERAGE if group["dampening"] else Role.SUM
    return {"exp_avg": Slot(role, 1, group["momentum"])} if group["momentum"] else {}


_optimi("Adam", _ADAM, "beta2 eps decouple_wd", counter=STEP, moments=(1, 2))
_optimi("AdamW", _ADAM, "", counter=STEP, moments=(1, 2))
_optimi("RAdam", _ADAM, "", counter=STEP, moments=(1, 2))
_optimi("StableAdamW", _ADAM, "beta2 eps", counter=STEP, moments=(1, 2), scaling="norm")
_optimi("Ranger", _ADAM | {"la_param": _WEIGHTS}, "beta2 eps k alpha", counter=STEP, moments=(1, 2))
_optimi(
    "Adan",
    _ADAM | dict.fromkeys(("exp_avg_diff", "prev_grad"), _OTHER_SUM),
    "beta2 beta3 eps adam_wd",
    counter=STEP,
    moments=(1,),
    scaling="norm",
)
_optimi(
    "Lion",
    lambda shape, group: {"exp_avg": mean(1, group["beta2"])},
    "beta2",
    moments=(1,),
    scaling="sign",
)
_optimi("SGD", _optimi_sgd, "momentum dampening", moments=(1,))
