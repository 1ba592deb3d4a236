"""Give a stored optimizer what was declared for it after it was saved."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ..schema.facts import Facts
from ..schema.slots import NARROW
from ..schema.snapshot import OptimizerState, ParamState
from .registry import UNDECLARED, by_family, by_saved_name

_OURS_IN_VERSION_1 = {
    "AdamMini": Facts(moments=(1, 2)),
    "Automagic": Facts(moments=(2,)),
    "Lion": Facts(moments=(1,), scaling="sign"),
    "MADGRAD": Facts(scaling="cbrt"),
}


def facts_in_version_1(family: str) -> Facts:
    """That version stored no facts, and went by the family."""
    known = by_family(family)
    return _OURS_IN_VERSION_1.get(family) or (known.facts if known else Facts())


def lacks_bands(options: Mapping[str, Any], states: Iterable[ParamState]) -> bool:
    """Whether state of version 1, which has no bands, would get some under its group's options."""
    return options.get("state_format") == "8bit" and any(
        held.slot.lacks_bands("8bit", state.shape or ())
        for state in states
        for held in state.slots.values()
    )


def keep_layout_of_version_1(state: OptimizerState) -> None:
    for group in state.groups:
        if lacks_bands(group.options, (state.params[name] for name in group.params)):
            group.options[NARROW] = False


def upgraded(state: OptimizerState) -> OptimizerState:
    declaration = by_saved_name(state.name) if state.family.startswith(UNDECLARED) else None
    if declaration is None or state.facts.wrappers:
        return state
    from .describing import redeclared  # it imports torch

    return redeclared(state, declaration)
