"""Repair imported state that is not safe to train from as it is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...containers.coding import decoded
from ...migration.moments import bias_factor, mapped, moment_slots
from ...migration.remap import step_of
from ...schema.slots import FP32, STEP, STEP_SLOT
from ...schema.snapshot import OptimizerState, ParamState, SlotState, Snapshot
from ...schema.text import plural
from ...tensors.refs import row_chunks
from .parsed import counter


def repaired(snapshot: Snapshot) -> Snapshot:
    """The snapshot to train from. One that needs nothing comes back as it is."""
    for needs, mend, kind, text in _REPAIRS:
        for key, optimizer in snapshot.optimizers.items():
            if mended := {n: mend(p) for n, p in optimizer.params.items() if needs(optimizer, p)}:
                optimizer = replace(optimizer, params=optimizer.params | mended)
                said: dict[str, Any] = {kind: [*getattr(snapshot, kind)]}
                said[kind].append(text.format(plural(len(mended), "parameter")))
                optimizers = snapshot.optimizers | {key: optimizer}
                snapshot = replace(snapshot, optimizers=optimizers, **said)
    return snapshot


def _moments(state: ParamState) -> tuple[SlotState | None, dict[str, SlotState]]:
    first, second = (
        {n: s for n, s in moment_slots(state, power).items() if s.slot.shape == state.shape}
        for power in (1, 2)
    )
    return next(iter(first.values()), None), second


def _has_one_scale(optimizer: OptimizerState, state: ParamState) -> bool:
    return any(held.slot.storage.dtype == "int8" for held in _moments(state)[1].values())


def _has_underflowed(optimizer: OptimizerState, state: ParamState) -> bool:
    """Whether fp16 has a second moment of zero, though the gradient was not."""
    first, seconds = _moments(state)
    for held in seconds.values() if 2 in optimizer.facts.moments else ():
        for rows in row_chunks(held.slot.shape) if held.slot.storage.dtype == "float16" else ():
            zeros = decoded(held).read(rows) == 0
            if (zeros & (decoded(first).read(rows) != 0) if first else zeros).any():
                return True
    return False


def _without_zeros(state: ParamState) -> ParamState:
    (first, seconds), step = _moments(state), max(1, step_of(state))

    def raised(held: SlotState) -> SlotState:
        # A zero was anything below half a code. A scale of 1 marks a tensor with no finite scale.
        scale = float(held.parts["scales"].read()) if "scales" in held.parts else _LEAST_FP16
        middle = 0.0 if scale == 1 else scale / 4
        share = bias_factor(held.slot, step) / bias_factor(first.slot, step) ** 2 if first else 0

        def compute(values: Tensor, momentum: Tensor) -> Tensor:
            # With at least this, the element moves by no more than the learning rate.
            return torch.where(values == 0, (momentum**2 * share).clamp(min=middle), values)

        values = mapped(compute, decoded(held), decoded(first or held))
        return SlotState(replace(held.slot, storage=FP32), {"": values})

    return replace(state, slots=state.slots | {n: raised(held) for n, held in seconds.items()})


def _without_statistics(param: ParamState) -> ParamState:
    return replace(param, slots={n: s for n, s in param.slots.items() if n not in _STATISTICS})


def _with_counter(param: ParamState) -> ParamState:
    step = SlotState(STEP_SLOT.resolve(()), {"": counter(0)})
    return replace(param, slots=param.slots | {STEP: step})


_LEAST_FP16 = 2.0**-24
_STATISTICS = {"avg_lr", "RMS"}
_Needs = Callable[[OptimizerState, ParamState], bool]
_REPAIRS: tuple[tuple[_Needs, Callable[[ParamState], ParamState], str, str], ...] = (
    (
        _has_one_scale,
        _without_zeros,
        "notes",
        "AI Toolkit rounds small second moments to zero, which would blow up the next step. "
        "Any such zeros in {} were raised to a quarter of one code.",
    ),
    (
        _has_underflowed,
        _without_zeros,
        "warnings",
        "The second moments of {} were stored in fp16, which turned the small ones into zeros. "
        "Those were raised, or the next step would blow up. Keep the state in fp32 or bf16.",
    ),
    (
        lambda saved, state: (
            saved.family == "Automagic" and not _STATISTICS.isdisjoint(state.slots)
        ),
        _without_statistics,
        "notes",
        "The avg_lr and RMS of {} are left behind: no step uses them.",
    ),
    (
        lambda saved, state: (
            saved.family == "Lion" and bool(state.slots) and STEP not in state.slots
        ),
        _with_counter,
        "notes",
        "The step counts of {} start at 0: Lion saved none, and its steps do not depend on them.",
    ),
)
