"""Slot declarations for `torch.optim`'s classes, and a conservative default for any other."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..schema.slots import FP32, PLAIN, STEP, Fill, ResolvedSlot, Role, Shape, Slot, Storage
from ..schema.snapshot import SlotState
from ..tensors.portable import storable_ref, to_portable
from ..tensors.refs import dtype_name

Options = Mapping[str, Any]
Declare = Callable[[Shape, Options], dict[str, Slot]]

_COUNTER = Slot(Role.COUNTER, axes=())
_SCALAR = Slot(Role.OTHER, axes=())


def _mean(power: int, decay: Any, *, corrected: bool = False, **more: Any) -> Slot:
    # These optimizers have one step count for a whole tensor, so a new entry's empty second moment
    # would not be corrected for, and it would move several times too far. The largest second
    # moment gives smaller steps than a fresh run's, unless the new gradients are larger still.
    fill = Fill.LARGEST if power == 2 else Fill.INIT
    return Slot(Role.AVERAGE, power, float(decay), corrected, fill=fill, **more)


def _adam(shape: Shape, group: Options) -> dict[str, Slot]:
    beta1, beta2 = group["betas"]
    slots = {
        STEP: _COUNTER,
        "exp_avg": _mean(1, beta1, corrected=True),
        "exp_avg_sq": _mean(2, beta2, corrected=True),
    }
    if group.get("amsgrad"):
        slots["max_exp_avg_sq"] = replace(slots["exp_avg_sq"], role=Role.MAXIMUM)
    return slots


def _adamax(shape: Shape, group: Options) -> dict[str, Slot]:
    # `exp_inf` is a maximum of |g|, which is right from its first step on.
    return {
        STEP: _COUNTER,
        "exp_avg": _mean(1, group["betas"][0], corrected=True),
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
    slots = {STEP: _COUNTER, "RMS": _SCALAR}
    if group.get("beta1") is not None:
        slots["exp_avg"] = _mean(1, group["beta1"])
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
        slots["grad_avg"] = _mean(1, group["alpha"], storage=FP32)
    return slots


def _sgd(shape: Shape, group: Options) -> dict[str, Slot]:
    momentum = float(group["momentum"])
    return {"momentum_buffer": Slot(Role.SUM, 1, momentum)} if momentum else {}


DECLARATIONS: dict[str, Declare] = {
    "adam": _adam,
    "sparse_adam": _adam,
    "radam": _adam,
    "nadam": lambda shape, group: _adam(shape, group) | {"mu_product": replace(_SCALAR, init=1.0)},
    "adamax": _adamax,
    "adafactor": _adafactor,
    "transformers_adafactor": _transformers_adafactor,
    "rmsprop": _rmsprop,
    "sgd": _sgd,
    "muon": lambda shape, group: {"momentum_buffer": _mean(1, group["momentum"])},
    "adagrad": lambda shape, group: {
        STEP: _COUNTER,
        "sum": Slot(Role.SUM, 2, init=group["initial_accumulator_value"]),
    },
    "adadelta": lambda shape, group: {
        STEP: _COUNTER,
        "square_avg": Slot(Role.AVERAGE, 2, float(group["rho"])),
        "acc_delta": Slot(Role.AVERAGE, 2, float(group["rho"])),
    },
    "asgd": lambda shape, group: {
        STEP: _COUNTER,
        "eta": _SCALAR,
        "mu": _SCALAR,
        "ax": Slot(Role.WEIGHTS, fill=Fill.WEIGHTS),
    },
    "rprop": lambda shape, group: {
        STEP: _COUNTER,
        "prev": Slot(Role.AVERAGE, 1, 0.0),
        "step_size": Slot(Role.RATE, init=float(group["lr"]), bounds=tuple(group["step_sizes"])),
    },
}
"""By family. `torch.optim.LBFGS` has none: its state is one flat history of all parameters."""

_FAMILIES = {
    f"torch.optim.{name}": name.lower()
    for name in (
        *("Adam", "RAdam", "NAdam", "Adamax", "Adafactor", "RMSprop", "SGD", "Muon"),
        *("Adagrad", "Adadelta", "ASGD", "Rprop", "LBFGS"),
    )
} | {
    "torch.optim.AdamW": "adam",
    "torch.optim.SparseAdam": "sparse_adam",
    "transformers.optimization.Adafactor": "transformers_adafactor",
}


def class_name(kind: type) -> str:
    if getattr(torch.optim, kind.__name__, None) is kind:
        return f"torch.optim.{kind.__name__}"
    return f"{kind.__module__}.{kind.__qualname__}"


def family_of(kind: type) -> str:
    """A subclass belongs to its parent's family; an undeclared class is a family of its own."""
    families = (_FAMILIES.get(class_name(parent)) for parent in kind.__mro__)
    return next(filter(None, families), f"undeclared:{kind.__name__}")


def declare(family: str, shape: Shape, group: Options) -> dict[str, Slot]:
    """The slots that a stock optimizer keeps for a parameter; empty if we know of none."""
    return DECLARATIONS[family](shape, group) if family in DECLARATIONS else {}


def describe(
    family: str, shape: Shape, group: Options, state: Mapping[str, Any], where: str
) -> dict[str, SlotState]:
    """Pair what one parameter's `state` holds with its declarations. The values stay as they are.

    An entry that is undeclared, or not of the declared shape, gets `Role.OTHER`.
    """
    declared = declare(family, shape, group)
    slots = {}
    for name, value in state.items():
        slot = declared.get(name)
        if not isinstance(value, Tensor) or value.is_sparse:
            if slot is None or slot.axes != ():
                number = isinstance(value, int | float) or value is None
                slot = _SCALAR if number else Slot(Role.OTHER, axes="opaque", shape=())
            resolved = replace(slot, storage=PLAIN).resolve(shape)
            slots[name] = SlotState(resolved, value=to_portable(value, f"{where}[{name!r}]"))
            continue
        resolved = _held(slot, shape, tuple(value.shape), value.dtype)
        slots[name] = SlotState(resolved, {"": storable_ref(value, f"{where}[{name!r}]")})
    return slots


@lru_cache(maxsize=4096)
def _held(slot: Slot | None, shape: Shape, own: Shape, dtype: torch.dtype) -> ResolvedSlot:
    if slot is None or slot.resolve(shape).shape != own:
        slot = _undeclared(own, shape)
    storage = Storage("dense", dtype_name(dtype))
    pinned = slot.storage is not None or not dtype.is_floating_point
    return replace(slot.resolve(shape), storage=storage, pinned=pinned)


def _undeclared(own: Shape, shape: Shape) -> Slot:
    if own == tuple(shape):
        return Slot(Role.OTHER, fill=Fill.RESET)
    return Slot(Role.OTHER, axes="opaque", shape=own, fill=Fill.RESET) if own else _SCALAR


def shape_of(family: str, shape: Shape, group: Options, state: Mapping[str, Any]) -> Shape:
    """The shape that state was made for: `shape`, unless the parameter was resized in place."""
    if all(getattr(value, "shape", ()) in ((), shape) for value in state.values()):
        return shape
    found = list(shape)
    for name, slot in declare(family, shape, group).items():
        axes, value = slot.resolve(shape).axes, state.get(name)
        if isinstance(value, Tensor) and axes != "opaque" and value.ndim == len(axes):
            for axis, length in zip(axes, value.shape, strict=True):
                if axis is not None:
                    found[axis] = length
    return tuple(found)


def declare_like(
    family: str,
    shape: Shape,
    dtype: str,
    group: Options,
    saved: Mapping[str, ResolvedSlot],
    saved_dtype: str,
) -> dict[str, ResolvedSlot]:
    """The slots that a stock optimizer needs, staying as close to the `saved` ones as it allows.

    These optimizers keep dense state in the dtype of the parameter, which their kernels rely on.
    """
    declared = {name: slot.resolve(shape) for name, slot in declare(family, shape, group).items()}
    slots = {name: slot for name, slot in saved.items() if slot.role is Role.OTHER} | declared
    for name, slot in slots.items():
        held = saved[name].storage if name in saved else None
        if held == PLAIN and slot.axes != ():
            slots[name] = saved[name]  # sparse momentum, or a list
            continue
        if name not in declared:
            follows = held == Storage("dense", saved_dtype) and slot.axes != ()
            storage = Storage("dense", dtype) if follows else slot.storage
        elif name == STEP and family in ("sparse_adam", "transformers_adafactor"):
            storage = PLAIN
        elif family == "transformers_adafactor":
            storage = FP32
        elif slot.axes == ():
            storage = held if held and held.dtype.startswith("float") else FP32
        else:
            storage = Storage("dense", dtype)
        slots[name] = replace(slot, storage=storage)
    return slots
