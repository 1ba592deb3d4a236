"""Repair imported state that is not safe to train from as it is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ....containers.coding import decoded
from ....schema.slots import STEP, STEP_SLOT
from ....schema.snapshot import ParamState, SlotState, Snapshot
from ....schema.text import plural
from ....tensors.refs import ComputedRef
from .parsed import counter
from .quantised import Int8Ref


def repaired(snapshot: Snapshot) -> Snapshot:
    """The snapshot to train from. One that needs nothing comes back as it is."""
    for needs, mend, note in _REPAIRS:
        for key, optimizer in snapshot.optimizers.items():
            params = optimizer.params.items()
            if mended := {n: mend(p) for n, p in params if needs(optimizer.family, p.slots)}:
                optimizer = replace(optimizer, params=optimizer.params | mended)
                snapshot = replace(
                    snapshot,
                    optimizers=snapshot.optimizers | {key: optimizer},
                    notes=[*snapshot.notes, note.format(plural(len(mended), "parameter"))],
                )
    return snapshot


def _is_zeroed(family: str, slots: dict[str, SlotState]) -> bool:
    second = slots.get("exp_avg_sq")
    return family == "adam" and second is not None and isinstance(second.parts.get(""), Int8Ref)


def _without_zeros(param: ParamState) -> ParamState:
    first, second = param.slots["exp_avg"], param.slots["exp_avg_sq"]
    codes = second.parts[""]
    assert isinstance(codes, Int8Ref)
    # A zero was anything below half a code. A scale of 1 marks a tensor that had no finite scale.
    middle = 0.0 if codes.scale == 1 else codes.scale / 4
    step = max(1, int(decoded(param.slots[STEP]).read()))
    correction1, correction2 = (1 - (state.slot.decay or 0) ** step for state in (first, second))

    def compute(rows: range | None) -> Tensor:
        values = codes.read(rows)
        # With at least this, the element moves by no more than the learning rate.
        least = (decoded(first).read(rows).float() / correction1) ** 2 * correction2
        return torch.where(values == 0, least.clamp(min=middle), values)

    state = replace(second, parts={"": ComputedRef(codes.shape, "float32", compute)})
    return replace(param, slots=param.slots | {"exp_avg_sq": state})


def _without_statistics(param: ParamState) -> ParamState:
    return replace(param, slots={n: s for n, s in param.slots.items() if n not in _STATISTICS})


def _with_counter(param: ParamState) -> ParamState:
    step = SlotState(STEP_SLOT.resolve(()), {"": counter(0)})
    return replace(param, slots=param.slots | {STEP: step})


_STATISTICS = {"avg_lr", "RMS"}
_REPAIRS: tuple[tuple[Callable[..., bool], Callable[[ParamState], ParamState], str], ...] = (
    (
        _is_zeroed,
        _without_zeros,
        "AI Toolkit rounds small second moments to zero, which would blow up the next step. "
        "Any such zeros in {} were raised to a quarter of one code.",
    ),
    (
        lambda family, slots: family == "Automagic" and not _STATISTICS.isdisjoint(slots),
        _without_statistics,
        "The avg_lr and RMS of {} are left behind: no step uses them.",
    ),
    (
        lambda family, slots: family == "Lion" and bool(slots) and STEP not in slots,
        _with_counter,
        "The step counts of {} start at 0: Lion saved none, and its steps do not depend on them.",
    ),
)
