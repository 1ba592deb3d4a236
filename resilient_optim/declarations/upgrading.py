"""Give a stored optimizer what was declared for it after it was saved."""

from __future__ import annotations

from ..schema.facts import Facts
from ..schema.snapshot import OptimizerState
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


def upgraded(state: OptimizerState) -> OptimizerState:
    declaration = by_saved_name(state.name) if state.family.startswith(UNDECLARED) else None
    if declaration is None or state.facts.wrappers:
        return state
    from .describing import redeclared  # it imports torch

    return redeclared(state, declaration)
