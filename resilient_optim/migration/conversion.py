"""Convert one optimizer's state into another's, through the moments of the gradient.

Each moment is bias-corrected, and then given the bias that the target would have at the same step
under its own decay. With a constant gradient the result is the target's own state.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from ..containers.coding import decoded, encoded, recoded
from ..schema.slots import STEP, Fill, ResolvedSlot, Role
from ..schema.snapshot import OptimizerState, ParamState, SlotState, TensorRef
from .moments import bias_factor, covers, mapped, moment, moment_slots, pooled, scaled
from .remap import initial_state, step_of, without_births


def why_not(source: OptimizerState, target: OptimizerState) -> str | None:
    """Why one optimizer's state cannot be converted for another, or None if it can."""
    if source.family == target.family:
        return None
    if not source.facts.moments:
        return "its state is not known to be a plain average of gradients"
    if not (target.facts.moments and target.facts.derivable):
        return "the target keeps state that does not follow from averages of gradients"
    needed = max(target.facts.moments)
    if needed not in source.facts.moments:
        return f"it keeps no {'first' if needed == 1 else 'second'} moment of the gradient"
    return None


def convert_param(
    state: ParamState,
    source: OptimizerState,
    target: OptimizerState,
    declared: Mapping[str, ResolvedSlot],
    weight: TensorRef | None,
) -> tuple[ParamState, list[str]]:
    """The slots in `declared`, for the saved shape, and what became of each.

    Nothing large is read until the result is. The rounding key is left out unless the source has
    one, since an optimizer makes its own.
    """
    if not state.slots:
        return state, []
    same_family = source.family == target.family
    if same_family and _same_meaning(state, declared):
        return _relabelled(state, declared)
    state = without_births(state)
    powers = set(source.facts.moments) & set(target.facts.moments)
    slots: dict[str, SlotState] = {}
    remarks, used = [], {STEP}
    for name, slot in declared.items():
        held = state.slots.get(name)
        if slot.role is Role.KEY:
            slots |= {name: held} if held else {}
        elif held and (name == STEP or (same_family and _fits(held.slot, slot) and not slot.power)):
            slots[name] = _as(held, slot)
            used.add(name)
        elif derived := _derived(state, name, slot, powers):
            slots[name], sources, remark = derived
            used |= sources
            remarks.append(f"{name} {remark}")
        else:
            slots[name] = initial_state(slot, weight)
            if slot.axes != () or name == STEP:
                remarks.append(f"{name} reset")
    remarks += [
        f"{name} dropped"
        for name, held in state.slots.items()
        if name not in used and held.slot.axes != ()
    ]
    return replace(state, slots=slots), remarks


def _fits(old: ResolvedSlot, new: ResolvedSlot) -> bool:
    return (old.role, old.power, old.axes, old.shape) == (new.role, new.power, new.axes, new.shape)


def _as(held: SlotState, slot: ResolvedSlot) -> SlotState:
    return replace(recoded(held, slot.storage), slot=slot)


def _same_meaning(state: ParamState, declared: Mapping[str, ResolvedSlot]) -> bool:
    aside = (Role.KEY, Role.BIRTH)
    saved = {name: held.slot for name, held in state.slots.items() if held.slot.role not in aside}
    wanted = {name: slot for name, slot in declared.items() if slot.role not in aside}
    return saved.keys() == wanted.keys() and all(
        _fits(saved[name], slot) and saved[name].decay == slot.decay
        for name, slot in wanted.items()
    )


def _relabelled(
    state: ParamState, declared: Mapping[str, ResolvedSlot]
) -> tuple[ParamState, list[str]]:
    """Change only the containers. A slot that keeps its container keeps its exact codes."""
    if not any(slot.fill is Fill.NEWBORN for slot in declared.values()):
        state = without_births(state)
    slots = {
        name: _as(held, declared[name]) if name in declared else held
        for name, held in state.slots.items()
        if name in declared or held.slot.role is Role.BIRTH
    }
    remarks = [f"{name} carried" for name in slots if name in declared and declared[name].axes]
    return replace(state, slots=slots), remarks


def _derived(
    state: ParamState, name: str, slot: ResolvedSlot, powers: set[int]
) -> tuple[SlotState, set[str], str] | None:
    """A slot computed from the saved ones, the names of those, and a remark for the report."""
    shape, step = state.shape, step_of(state)
    if shape is None or not covers(slot, shape):
        return None
    if slot.role is Role.SIGN:
        return _signs(state, slot)
    if slot.role not in (Role.AVERAGE, Role.SUM, Role.MAXIMUM) or slot.power not in powers:
        return None
    sources = moment_slots(state, slot.power)
    own = state.slots.get(name)
    if slot.role is Role.MAXIMUM and own and _fits(own.slot, slot):
        sources = {name: own}
    similar = {n: held for n, held in sources.items() if held.slot.axes == slot.axes}
    for source, held in similar.items():
        if held.slot.shape == slot.shape:
            factor = bias_factor(slot, step) / bias_factor(held.slot, step)
            result = (
                _as(held, slot) if factor == 1 else encoded(slot, scaled(decoded(held), factor))
            )
            words = "carried" if source == name else f"carried from {source}"
            return result, {source}, words + _correction(held.slot, slot)
    if (estimate := moment(state, slot.power)) is None:
        return None
    old = next(iter(sources.values())).slot
    finer = math.prod(slot.shape) > math.prod(old.shape)
    how = "spread over each element" if finer and slot.is_elementwise(shape) else "averaged"
    verb = "carried" if how == "averaged" and old.is_elementwise(shape) else "approximated"
    result = encoded(slot, scaled(pooled(estimate, slot), bias_factor(slot, step)))
    return (
        result,
        set(sources),
        f"{verb} from {' and '.join(sources)}, {how}{_correction(old, slot)}",
    )


def _correction(old: ResolvedSlot, new: ResolvedSlot) -> str:
    if (old.decay, old.role is Role.SUM) == (new.decay, new.role is Role.SUM):
        return ""
    was, now = ("a varying one" if s.decay is None else f"{s.decay:g}" for s in (old, new))
    return f", rescaled for the decay (was {was}, now {now})"


def _signs(state: ParamState, slot: ResolvedSlot) -> tuple[SlotState, set[str], str] | None:
    """Estimate the sign of the last update by that of the momentum."""
    momentum, sources = moment(state, 1), set(moment_slots(state, 1))
    if momentum is None or not slot.is_elementwise(momentum.shape):
        return None
    signs = encoded(slot, mapped(lambda values: values > 0, momentum))
    return signs, sources, f"approximated by the signs of {' and '.join(sources)}"
