"""Decide each live group's options from the saved groups that its parameters were in."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..schema.plain import simplify
from ..schema.snapshot import Group
from .report import Change

Policy = Literal["saved", "current"]

LIVE_OPTIONS = frozenset(
    {
        "backend",
        "state_format",
        "migrate",
        "fused",
        "foreach",
        "capturable",
        "differentiable",
        "name",
    }
)
"""How the optimizer runs, and what its groups are called. A checkpoint never changes these."""
PROGRESS = ("optim_steps",)
_SYNONYMS = {"decouple": "decoupled_weight_decay", "decoupled_weight_decay": "decouple"}


@dataclass
class GroupPlan:
    options: dict[str, Any]
    """What the group will have."""
    updates: dict[str, Any]
    """Those of the options that come from the checkpoint."""
    source: int | None
    """The saved group that it continues."""


def _settings(saved: Group, live: Group, progress: Collection[str]) -> dict[str, Any]:
    """A saved group's hyperparameters, in the live optimizer's words."""
    settings = {}
    for key, value in saved.options.items():
        if key not in live.options and _SYNONYMS.get(key) in live.options:
            key = _SYNONYMS[key]
        if key not in LIVE_OPTIONS and key not in progress and key not in PROGRESS:
            settings[key] = value
    return settings


def plan_group(
    where: str,
    live: Group,
    saved: Sequence[Group],
    origins: Mapping[int, str],
    policy: Policy,
    progress: Collection[str],
    changes: list[Change],
    problems: list[str],
) -> GroupPlan:
    """`origins` maps each saved group that the live one draws on to a parameter that was in it."""
    if not origins:
        return GroupPlan(dict(live.options), {}, None)
    first, *others = origins
    settings = _settings(saved[first], live, progress)
    for other in others if policy == "saved" else ():
        theirs = _settings(saved[other], live, progress)
        if differing := [
            f"{key} {simplify(settings.get(key))} and {simplify(theirs.get(key))}"
            for key in settings | theirs
            if simplify(settings.get(key)) != simplify(theirs.get(key))
        ]:
            problems.append(
                f"{where} holds {origins[first]} and {origins[other]}, which were saved with "
                + ", ".join(differing)
            )
    for index in origins:
        for key, value in _settings(saved[index], live, progress).items():
            was, now = simplify(value), simplify(live.options.get(key))
            change = Change(where, key, was, now, policy)
            if key in live.options and was != now and change not in changes[-len(settings) :]:
                changes.append(change)
    updates = dict(settings) if policy == "saved" else {}
    updates |= {key: saved[first].options[key] for key in progress if key in saved[first].options}
    return GroupPlan(live.options | updates, updates, first)
