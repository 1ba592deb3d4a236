"""Decide whether saved state fits an undeclared optimizer, and can follow the model's edits."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from ...migration.groups import undecided
from ...migration.optimizer_plan import Arrival
from ...schema.errors import MismatchError
from ...schema.plain import Tagged, simplify
from ...schema.snapshot import OptimizerState, ParamState, TensorRef
from ...schema.text import first_few
from ...tensors.portable import STATE_OF
from .code import arguments_of
from .places import By, looks_constant, place_of, slot_name

ATTRIBUTES = "resilient_optim attributes"
"""The key in `shared` of each layer's attributes."""
_WEIGHTS_ALONE = "Nothing was changed. Take the weights alone, with resilient_optim.read_weights."


def is_namesake(saved: OptimizerState, optimizer: Any) -> bool:
    """Whether it is another library's class of the same name, with other options."""
    packages = {base.__module__.partition(".")[0] for base in type(optimizer).__mro__}
    if saved.name.rpartition("(")[2].partition(".")[0] in packages or not saved.groups:
        return False
    return not getattr(optimizer, "defaults", {}).keys() <= saved.groups[0].options.keys()


def moved(saved: OptimizerState, label: str) -> OptimizerState:
    """With its slots in the `state` of another layer."""

    def param(state: ParamState) -> ParamState:
        names = (slot_name((label, *place_of(name)[1:])) for name in state.slots)
        return replace(state, slots=dict(zip(names, state.slots.values(), strict=True)))

    return replace(saved, params={name: param(state) for name, state in saved.params.items()})


def not_allocated(saved: OptimizerState) -> MismatchError:
    return MismatchError(
        f"{saved.name} allocates state when it is built, and so has none for a new parameter.",
        advice="Nothing was changed. Save, build it anew, and load with migrate=True.",
    )


def left_out_inner(saved: OptimizerState) -> MismatchError:
    return MismatchError(
        f"The release that saved {saved.name} left out the optimizer inside it.",
        advice=_WEIGHTS_ALONE,
    )


def progress_of(
    layer: Any, saved: dict[str, Any], live: dict[str, Any], arrival: Arrival
) -> dict[str, Any]:
    """A layer's saved attributes, less those that are options and should stay the live ones."""
    kept, unsure = dict(saved), []
    for name in saved.keys() & live.keys():
        theirs, ours = saved[name], live[name]
        if looks_constant(layer, name, ours):
            if arrival.policy == "saved" and arrival.in_order:
                continue
            regrouped = isinstance(theirs, list) and len(theirs) != len(ours)
            unsure += [] if regrouped or simplify(theirs) == simplify(ours) else [name]
        elif arrival.policy == "current" and name in arguments_of(type(layer)):
            if not isinstance(ours, int | float):
                continue
            unsure += [] if theirs == ours else [name]
        else:
            continue
        del kept[name]
    arrival.warnings += [undecided(sorted(unsure))] if unsure else []
    return kept


def without_absent_objects(
    saved: OptimizerState, attributes: dict[str, Any], warnings: list[str]
) -> OptimizerState:
    """Leave out the state of each object that the live `attributes` lack: none can be built."""
    absent: list[str] = []

    def is_state(value: Any) -> bool:
        return isinstance(value, Tagged) and value.kind == STATE_OF

    def kept(table: Any, live: Any, where: str) -> Any:
        if not isinstance(table, dict):
            return table
        result = table.copy()
        for key, value in table.items():
            own: Any = live.get(key) if isinstance(live, dict) else None
            if is_state(value) and is_state(own):
                result[key] = Tagged(STATE_OF, kept(value.payload, own.payload, f"{where}.{key}"))
            elif is_state(value):
                absent.append(f"{where}.{key}".lstrip("."))
                del result[key]
            elif isinstance(value, dict) and value:
                result[key] = kept(value, own, "" if key == ATTRIBUTES else f"{where}.{key}")
                if not result[key]:
                    del result[key]
        return result

    shared = kept(saved.shared, {ATTRIBUTES: attributes}, "")
    if absent:
        warnings.append(
            f"{saved.name} was saved with the state of its {first_few(absent)}. The optimizer here "
            "has no such object, so that is left unused. To resume it, build the object first."
        )
    return replace(saved, shared=shared)


def check_follows(saved: OptimizerState, arrival: Arrival, *, declared: bool, groups: int) -> None:
    """Refuse an order or an edit that some of the state cannot follow."""
    if not arrival.in_order and _is_positional(saved, groups):
        raise MismatchError(
            f"{saved.name} keeps some state by position, which cannot follow an edit or another "
            "order of the parameters.",
            advice="Nothing was changed. Pass the parameters as they were saved.",
        )
    slots = [item for state in saved.params.values() for item in state.slots.items()]
    # A table within one entry of `state` is filled once, for all parameters.
    places = {place_of(name)[1:3] for name, _ in slots} if arrival.edited else ()
    at_once = any(table == "state" and not isinstance(key, By) for table, key in places)
    shapes = {held.slot.shape for _, held in slots}
    for name, sources in arrival.edited.items():
        # One without state may have it kept by another, as a pair of LoRA factors does.
        states = (saved.params[source] for source in sources if source in saved.params)
        lent = any(not (s.slots or s.frozen) and s.shape in shapes for s in states)
        if at_once or (lent and not declared):
            raise MismatchError(
                f"{name} is new or edited, and {saved.name} keeps state for it that cannot follow.",
                advice=_WEIGHTS_ALONE,
            )


def _is_positional(saved: OptimizerState, groups: int) -> bool:
    """Whether something that belongs to no parameter is as long as one, a group or all of them."""
    sizes = {name: math.prod(state.shape or ()) for name, state in saved.params.items()}
    totals = [sum(sizes[name] for name in group.params) for group in saved.groups]
    counts = [len(group.params) for group in saved.groups]
    lengths = {*totals, sum(totals), *counts, sum(counts)} - {0, 1}
    shapes = {state.shape for name, state in saved.params.items() if sizes[name] > 1}
    by_group = len(saved.groups) if groups != len(saved.groups) else None

    def is_positional(value: Any) -> bool:
        if isinstance(value, TensorRef):
            return value.shape in shapes or math.prod(value.shape) in lengths
        if isinstance(value, Tagged):
            return is_positional(
                tuple(value.payload) if type(value.payload) is list else value.payload
            )
        if isinstance(value, list) and len(value) in (*lengths, by_group):
            return True
        members = value.values() if isinstance(value, dict) else value
        return isinstance(value, dict | list | tuple) and any(map(is_positional, members))

    progress = (group.options.get(key) for group in saved.groups for key in saved.facts.progress)
    return is_positional((saved.shared, *progress))
