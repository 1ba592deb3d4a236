"""The classes of `torch.optim`, and Transformers' Adafactor."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any

from ..schema.slots import FP32, PLAIN, STEP, Fill, Role, Shape, Slot
from .form import InFloat32, InWeightsDtype
from .registry import Options, SlotsOf, declare

_COUNTER = Slot(Role.COUNTER, axes=())
PLAIN_COUNTER = replace(_COUNTER, storage=PLAIN)
_SCALAR = Slot(Role.OTHER, axes=())
_slot = lru_cache(maxsize=256)(Slot)  # each parameter of a group declares the same


def mean(power: int, decay: Any, *, corrected: bool = False, **more: Any) -> Slot:
    # These optimizers have one step count for a whole tensor, so a new entry's empty second moment
    # would not be corrected for, and it would move several times too far. The largest second
    # moment gives smaller steps than a fresh run's, unless the new gradients are larger still.
    fill = Fill.LARGEST if power == 2 else Fill.INIT
    return _slot(Role.AVERAGE, power, float(decay), corrected, fill=fill, **more)


def adam(shape: Shape, group: Options) -> dict[str, Slot]:
    beta1, beta2 = group["betas"]
    slots = {
        STEP: _COUNTER,
        "exp_avg": mean(1, beta1, corrected=True),
        "exp_avg_sq": mean(2, beta2, corrected=True),
    }
    if group.get("amsgrad"):
        slots["max_exp_avg_sq"] = replace(slots["exp_avg_sq"], role=Role.MAXIMUM)
    return slots


def _adamax(shape: Shape, group: Options) -> dict[str, Slot]:
    # `exp_inf` is a maximum of |g|, which is right from its first step on.
    return {
        STEP: _COUNTER,
        "exp_avg": mean(1, group["betas"][0], corrected=True),
        "exp_inf": Slot(Role.MAXIMUM, 1, float(group["betas"][1])),
    }


def _adafactor(shape: Shape, group: Options) -> dict[str, Slot]:
    second = Slot(Role.AVERAGE, 2, fill=Fill.LARGEST)
    if len(shape) < 2:
        return {STEP: _COUNTER, "variance": second}
    *batch, rows, columns = range(len(shape))
    return {
        STEP: _COUNTER,
        "row_var": replace(second, axes=(*batch, rows, None), shape=(*shape[:-1], 1)),
        "col_var": replace(second, axes=(*batch, None, columns), shape=(*shape[:-2], 1, shape[-1])),
    }


def _transformers_adafactor(shape: Shape, group: Options) -> dict[str, Slot]:
    second = Slot(Role.AVERAGE, 2, fill=Fill.LARGEST)
    slots = {STEP: PLAIN_COUNTER, "RMS": _SCALAR}
    if group.get("beta1") is not None:
        slots["exp_avg"] = mean(1, group["beta1"])
    if len(shape) < 2:
        return slots | {"exp_avg_sq": second}
    *batch, rows, columns = range(len(shape))
    return slots | {
        "exp_avg_sq_row": replace(second, axes=(*batch, rows)),
        "exp_avg_sq_col": replace(second, axes=(*batch, columns)),
    }


def _rmsprop(shape: Shape, group: Options) -> dict[str, Slot]:
    # RMSprop never corrects its average, so zero is what a fresh optimizer starts from too.
    slots = {STEP: _COUNTER, "square_avg": Slot(Role.AVERAGE, 2, float(group["alpha"]))}
    if group["momentum"] > 0:
        slots["momentum_buffer"] = Slot(Role.SUM, 1, float(group["momentum"]))
    if group["centered"]:
        # The variance is the difference of these two, which any rounding can make negative.
        slots["square_avg"] = replace(slots["square_avg"], storage=FP32)
        slots["grad_avg"] = mean(1, group["alpha"], storage=FP32)
    return slots


def _sgd(shape: Shape, group: Options) -> dict[str, Slot]:
    momentum = float(group["momentum"])
    return {"momentum_buffer": Slot(Role.SUM, 1, momentum)} if momentum else {}


def _adagrad(shape: Shape, group: Options) -> dict[str, Slot]:
    return {STEP: _COUNTER, "sum": Slot(Role.SUM, 2, init=group["initial_accumulator_value"])}


def _adadelta(shape: Shape, group: Options) -> dict[str, Slot]:
    square = Slot(Role.AVERAGE, 2, float(group["rho"]))
    return {STEP: _COUNTER, "square_avg": square, "acc_delta": square}


def _rprop(shape: Shape, group: Options) -> dict[str, Slot]:
    return {
        STEP: _COUNTER,
        "prev": Slot(Role.AVERAGE, 1, 0.0),
        "step_size": Slot(Role.RATE, init=float(group["lr"]), bounds=tuple(group["step_sizes"])),
    }


def _declare(name: str, slots: SlotsOf | dict[str, Slot], marks: str = "", **facts: Any) -> None:
    facts.setdefault("family", name.lower())
    facts.setdefault("derivable", True)
    facts.setdefault("form", InWeightsDtype())
    declare(f"torch.optim.{name}", slots, marks=marks.split(), **facts)


# Before torch 2.7 only the class tells whether the decay is decoupled.
for _name, _decoupled in ("AdamW", True), ("Adam", False):
    _form = InWeightsDtype(decoupled_weight_decay=_decoupled)
    _declare(_name, adam, moments=(1, 2), family="adam", form=_form)
_declare("RAdam", adam, moments=(1, 2))
_declare(
    "SparseAdam",
    lambda shape, group: adam(shape, group) | {STEP: PLAIN_COUNTER},
    moments=(1, 2),
    family="sparse_adam",
)
_declare(
    "NAdam",
    lambda shape, group: adam(shape, group) | {"mu_product": replace(_SCALAR, init=1.0)},
    "betas momentum_decay",
    moments=(1, 2),
    derivable=False,  # `mu_product` is a history that no other keeps
)
_declare("Adamax", _adamax)
_declare("Adafactor", _adafactor, "beta2_decay d", moments=(2,), scaling="norm")
_declare("RMSprop", _rmsprop, "alpha centered momentum", moments=(2,))
_declare("SGD", _sgd, "momentum dampening nesterov", moments=(1,))
_declare(
    "Muon",
    lambda shape, group: {"momentum_buffer": mean(1, group["momentum"])},
    "ns_steps momentum ns_coefficients",
    moments=(1,),
    scaling="norm",
    ndim=2,
)
_declare("Adagrad", _adagrad, "lr_decay initial_accumulator_value")
_declare("Adadelta", _adadelta, "rho eps")
_declare(
    "ASGD",
    {STEP: _COUNTER, "eta": _SCALAR, "mu": _SCALAR, "ax": Slot(Role.WEIGHTS, fill=Fill.WEIGHTS)},
    "lambd t0",
)
_declare("Rprop", _rprop, "etas step_sizes")
_declare("LBFGS", {}, "history_size max_iter", joint=True)
declare(
    "transformers.optimization.Adafactor",
    _transformers_adafactor,
    moments=(2,),
    scaling="norm",
    derivable=True,
    family="transformers_adafactor",
    marks=("decay_rate", "relative_step"),
    form=InFloat32(),
)
