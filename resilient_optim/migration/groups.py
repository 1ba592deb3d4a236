"""Decide each live group's options from the saved groups that its parameters were in."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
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
"""Options that say how the optimizer runs, or name a group. A load never changes them."""
PROGRESS = ("optim_steps",)
_SYNONYMS = {"decouple": "decoupled_weight_decay", "decoupled_weight_decay": "decouple"}


@dataclass
class GroupPlan:
    """The options that one live group will have after a load."""

    options: dict[str, Any]
    """What the group will have."""
    source: int | None
    """The index of the saved group that it takes over from."""
    updates: dict[str, Any] = field(default_factory=dict)
    """Those of the options that come from the checkpoint."""
    changes: list[Change] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)


def _settings(saved: Group, live: Group, progress: Collection[str]) -> dict[str, Any]:
    """A saved group's hyperparameters, under the names that the live optimizer uses."""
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
    origins: Mapping[int, tuple[str, Group]],
    policy: Policy,
    progress: Collection[str],
) -> GroupPlan:
    """`origins` maps each saved group that has a parameter of this one to (its name, the group)."""
    plan = GroupPlan(dict(live.options), next(iter(origins), None))
    if plan.source is None:
        return plan
    first_name, first = origins[plan.source]
    settings = _settings(first, live, progress)
    shown = simplify(settings)
    changes = {}
    for name, group in origins.values():
        theirs = simplify(_settings(group, live, progress))
        differing = [key for key in shown | theirs if shown.get(key) != theirs.get(key)]
        if differing and policy == "saved":
            values = ", ".join(f"{key} {shown.get(key)} and {theirs.get(key)}" for key in differing)
            plan.conflicts.append(f"{where} mixes {first_name} and {name}, saved with {values}")
        for key, was in theirs.items():
            if key in live.options and was != (now := simplify(live.options[key])):
                changes[key, repr(was)] = Change(where, key, was, now, policy)
    plan.changes = list(changes.values())
    plan.updates = settings if policy == "saved" else {}
    plan.updates |= {key: first.options[key] for key in progress if key in first.options}
    plan.options |= plan.updates
    return plan
