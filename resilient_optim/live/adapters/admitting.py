"""Decide whether saved state fits an undeclared optimizer, and can follow the model's edits."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ...migration.groups import undecided
from ...migration.plan import Arrival
from ...schema.errors import MismatchError
from ...schema.snapshot import OptimizerState, ParamState, TensorRef
from ...tensors.portable import with_refs
from .places import By, place_of, slot_name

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


def left_out_inner(saved: OptimizerState) -> MismatchError:
    return MismatchError(
        f"The release that saved {saved.name} left out the optimizer inside it.",
        advice=_WEIGHTS_ALONE,
    )


def without_arguments(
    saved: dict[str, Any], live: dict[str, Any], arguments: Collection[str], arrival: Arrival
) -> dict[str, Any]:
    """By layer, the attributes less those that a step assigns and the constructor takes too."""
    kept = {}
    for label, attributes in saved.items():
        own = live.get(label, {})
        both = [n for n in attributes if n in arguments and isinstance(own.get(n), int | float)]
        kept[label] = {name: value for name, value in attributes.items() if name not in both}
        if unsure := [name for name in both if attributes[name] != own[name]]:
            arrival.warnings.append(undecided(unsure))
    return kept


def check_follows(saved: OptimizerState, arrival: Arrival, *, declared: bool) -> None:
    """Refuse an order or an edit that some of the state cannot follow."""
    if not arrival.in_order and _is_positional(saved):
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


def _is_positional(saved: OptimizerState) -> bool:
    """Whether a tensor that belongs to no parameter has the size of one, or of a group."""
    sizes = {name: math.prod(state.shape or ()) for name, state in saved.params.items()}
    totals = [sum(sizes[name] for name in group.params) for group in saved.groups]
    shapes = {state.shape for state in saved.params.values()}
    refs: list[TensorRef] = []
    with_refs(saved.shared, refs.append)
    return any(
        size > 1 and (ref.shape in shapes or size in (*totals, sum(totals)))
        for ref in refs
        for size in [math.prod(ref.shape)]
    )
