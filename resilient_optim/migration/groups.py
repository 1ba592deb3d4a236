"""Decide each live group's options from the saved groups, and the groups of an edited model."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..schema.facts import Facts
from ..schema.plain import simplify
from ..schema.slots import NARROW, has_bands
from ..schema.snapshot import Group, Snapshot, Weight
from ..schema.text import first_few, fold_names, split_indices
from .matching.links import Link
from .report import Change

GroupRef = tuple[str, int]
"""An optimizer's key, and the position of one of its groups."""
Policy = Literal["saved", "current"]

LIVE_OPTIONS = frozenset(
    {
        "backend",
        "state_format",
        "min_8bit_size",
        "master_bits",
        NARROW,
        "migrate",
        "step_in_backward",
        "fused",
        "foreach",
        "capturable",
        "differentiable",
        "name",
    }
)
"""Options that say how the optimizer runs, or name a group. A load never changes them."""
PROGRESS = ("optim_steps",)
LAST_NORM = "last_grad_norm"
"""Progress that a group has only while it clips and steps in backward."""
DECOUPLED = "decoupled_weight_decay"
_SYNONYMS = ("decouple", "decouple_wd", DECOUPLED)


@dataclass(frozen=True)
class OptionKinds:
    """What is known of a live optimizer's group keys, besides which are progress."""

    arguments: frozenset[str] = frozenset()
    """The constructor takes these."""
    fixed: frozenset[str] = frozenset()
    """The class has these at one value, which no load can change."""
    written: frozenset[str] = frozenset()
    """Arguments that `step` also assigns, so that they may be options or progress."""
    mentioned: frozenset[str] | None = None
    """If progress was inferred from the code, and not declared: the keys that this code names."""
    own_form: bool = False
    """Its `state_dict()` may hold the state in another form than its `state` does."""


@dataclass
class GroupPlan:
    """The options that one live group will have after a load."""

    options: dict[str, Any]
    """What the group will have."""
    source: int | None
    """The index of the saved group that it takes over from."""
    origin: GroupRef | None = None
    """The same group in the snapshot, where several saved optimizers were joined into one."""
    updates: dict[str, Any] = field(default_factory=dict)
    """Those of the options that come from the checkpoint."""
    changes: list[Change] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def is_decoupled(options: Mapping[str, Any]) -> bool | None:
    """Whether a group's weight decay is decoupled from the gradient. None if it does not say."""
    return next((bool(options[key]) for key in _SYNONYMS if key in options), None)


def with_one_spelling(options: Mapping[str, Any]) -> dict[str, Any]:
    return {DECOUPLED if key in _SYNONYMS else key: value for key, value in options.items()}


def _settings(saved: Group, live: Group, progress: Collection[str]) -> dict[str, Any]:
    """A saved group's hyperparameters, under the names that the live optimizer uses."""
    settings = {}
    for key, value in saved.options.items():
        if key not in live.options and key in _SYNONYMS:
            key = next((word for word in _SYNONYMS if word in live.options), key)
        if key not in LIVE_OPTIONS and key not in progress and key not in (*PROGRESS, LAST_NORM):
            settings[key] = value
    return settings


def plan_group(
    where: str,
    live: Group,
    origins: Mapping[int, tuple[str, Group]],
    policy: Policy,
    facts: Facts,
    kinds: OptionKinds,
) -> GroupPlan:
    """`origins` maps each saved group that has a parameter of this one to (its name, the group)."""
    plan = GroupPlan(dict(live.options), next(iter(origins), None))
    if plan.source is None:
        return plan
    progress = (*facts.progress, *(k for k in kinds.written if live.options.get(k, 0) is None))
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
    plan.updates = {k: v for k, v in settings.items() if policy == "saved" and k not in kinds.fixed}
    plan.updates |= {key: first.options[key] for key in progress if key in first.options}
    if live.options.get("step_in_backward") and LAST_NORM in first.options:
        plan.updates[LAST_NORM] = first.options[LAST_NORM]
    same_format = first.options.get("state_format") == live.options.get("state_format")
    if same_format and live.options.get(NARROW) is None and not has_bands(first.options):
        plan.updates[NARROW] = False
    plan.options |= plan.updates
    reached = [simplify([g.options.get(key) for key in progress]) for _, g in origins.values()]
    if set(progress) - set(PROGRESS) and any(point != reached[0] for point in reached):
        plan.warnings.append(
            f"{where} joins groups whose progress differs, and takes that of {first_name}'s."
        )
    if policy == "saved":
        _check_saved(where, plan, shown, live, kinds)
    else:
        _check_current(plan, shown, live, kinds)
    return plan


def _check_saved(
    where: str, plan: GroupPlan, saved: dict[str, Any], live: Group, kinds: OptionKinds
) -> None:
    decays = bool(saved.get("weight_decay"))
    for key in sorted(kinds.fixed & saved.keys()):
        if saved[key] != live.options[key] and (decays or key != DECOUPLED):
            plan.conflicts.append(f"{where} was saved with {key}={saved[key]}, which it cannot do")
    now = is_decoupled(live.options)
    if decays and now is not None and is_decoupled(saved) is None and not kinds.fixed:
        plan.warnings.append(
            "The checkpoint does not say whether its weight decay was decoupled (AdamW) or added "
            f"to the gradient (Adam). It is now {'decoupled' if now else 'added to the gradient'}."
        )


def _check_current(plan: GroupPlan, saved: dict[str, Any], live: Group, kinds: OptionKinds) -> None:
    if kinds.mentioned is None:
        return
    scheduled = "initial_lr" in saved or "initial_lr" in live.options
    unsure = [
        key
        for key, value in saved.items()
        if (key in kinds.written and value != simplify(live.options.get(key)))
        or (key not in live.options and (key in kinds.mentioned or not scheduled))
    ]
    if unsure:
        plan.warnings.append(undecided(unsure))


def undecided(keys: Sequence[str]) -> str:
    return (
        f"The saved {first_few(keys)} may be an option or the optimizer's progress, and the live "
        "value stays. resilient_optim.declare(..., progress=...) says what is progress."
    )


def own_kinds(groups: Sequence[Group], kinds: OptionKinds) -> list[str]:
    """The switches by which an optimizer has sorted its parameters, such as `use_muon`."""
    keys = {key for group in groups for key, value in group.options.items() if type(value) is bool}
    return sorted(
        key
        for key in keys - kinds.arguments - LIVE_OPTIONS
        if len({group.options.get(key) is True for group in groups}) > 1
    )


def start_new_groups(plans: Sequence[GroupPlan], facts: Facts, kinds: OptionKinds) -> None:
    """A group that continues none takes over what the others have learnt, such as a step size."""
    model = next((plan for plan in plans if plan.source is not None), None)
    reached = {k: v for k, v in model.updates.items() if k in facts.progress} if model else {}
    own = set(facts.per_group)
    if kinds.mentioned is not None:
        own |= {key for key, value in reached.items() if type(simplify(value)) is int}
        own -= set(PROGRESS)
    reached = {key: value for key, value in reached.items() if key not in own}
    for plan in (plan for plan in plans if plan.source is None and reached):
        plan.updates |= reached
        plan.options |= reached
        if kinds.mentioned is not None and reached.keys() - PROGRESS:
            plan.warnings.append(
                f"A new group takes over {first_few(reached)} from the others, which is a guess. "
                "resilient_optim.declare(..., progress=..., per_group=...) settles it."
            )


def assign_groups(
    saved: Snapshot, links: dict[str, Link], weights: dict[str, Weight], notes: list[str]
) -> dict[str, GroupRef]:
    """Where no live optimizer has grouped them, a group for each parameter:
    its source's, or else that of the most similar parameter.
    """
    old = {
        name: (key, index)
        for key, optimizer in saved.optimizers.items()
        for index, group in enumerate(optimizer.groups)
        for name in group.params
    }
    group_of = {name: old[link.source] for name, link in links.items() if link.source in old}

    def likeness(name: str) -> list[object]:
        rank = len(weights[name].shape)
        return [split_indices(name)[0], (name.rpartition(".")[2], rank), rank, None]

    examples: dict[object, str] = {}
    for name in weights:
        for trait in likeness(name) if name in group_of else ():
            examples.setdefault(trait, name)
    joined: dict[GroupRef, list[str]] = {}
    for name, weight in weights.items():
        if name not in group_of and not (weight.buffer or weight.frozen):
            alike = (examples[trait] for trait in likeness(name) if trait in examples)
            group_of[name] = group_of.get(next(alike, ""), (next(iter(saved.optimizers)), 0))
            joined.setdefault(group_of[name], []).append(name)
    for (key, index), names in joined.items():
        folded = [name for name, _, _ in fold_names((name, 0) for name in names)]
        listed = ", ".join(folded[:6]) + (", ..." if folded[6:] else "")
        notes.append(f"Added to group {index} of {key}: {listed}.")
    return {name: group_of[name] for name in weights if name in group_of}
