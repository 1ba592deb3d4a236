"""Follow an edit to a live model: regroup its parameters, then migrate as from a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..migration.groups import GroupRef, assign_groups
from ..migration.matching.by_slices import is_derived_from
from ..migration.matching.links import Link
from ..migration.matching.match import match
from ..migration.matching.pairing import renamed
from ..migration.names import without_wrappers
from ..migration.plan import Planner, start_matching
from ..migration.remap import step_of
from ..migration.report import Report
from ..migration.rules import Rules
from ..schema.errors import InvalidArgumentError, MismatchError
from ..schema.snapshot import Snapshot, Weight
from ..tensors.devices import host_by_default
from .adapters.own import is_own
from .interrupts import uninterrupted
from .model import LiveModel
from .parking import parking_of
from .restore import Restoration
from .training_state import Optimizers, TrainingState
from .transfer.reading import parts_of, take_over


@host_by_default()
def follow_edit(optimizer: Optimizers, model: nn.Module, migrate: bool | Rules) -> Report:
    before, now = TrainingState(optimizer), LiveModel(model)
    for live in before.optimizers.values():
        if not live.adapter.can_regroup():
            raise InvalidArgumentError(
                f"The optimizers inside {type(live.optimizer).__name__} have groups of their own, "
                "which rebind cannot change. Save, build it anew, and load with migrate=True."
            )
    weights = now.weights(values=False)
    saved, params = _capture_before(before, now, weights)
    # A frozen tensor that the optimizer never held, such as a teacher's, continues nothing in it.
    known = set(map(id, params.values()))
    members = {
        name: weight
        for name, weight in weights.items()
        if not weight.buffer
        and (not weight.frozen or name in saved.weights or id(now.tensors[name]) in known)
    }
    matching = start_matching(saved, Snapshot({}, weights=members))
    for name, param in params.items():
        if id(param) in now.names:
            new = now.names[id(param)][0]
            same_name = (
                without_wrappers(new) == without_wrappers(name) or name in now.names[id(param)]
            )
            matching.links[new] = Link((name,), "name" if same_name else "identity", confirmed=True)
    matching.holds_weights = matching.is_related = matching.is_live = True
    rules = migrate if isinstance(migrate, Rules) else Rules()
    match(matching, rules)

    notes: list[str] = []
    group_of = assign_groups(saved, matching.links, weights, notes)
    with uninterrupted(), _regrouped(before, now, group_of):
        training = TrainingState(optimizer, model)
        planner = Planner(saved, training.target(), matching, rules, "current")
        plan = planner.run(
            {key: key for key in training.optimizers}, weights=False, strict=migrate is False
        )
        plan.report.notes += notes
        take_over(parts_of(plan.snapshot, training), saved)
        Restoration(
            training, saved, plan, "current", skip=set(), modules=False, tensors="in place"
        ).apply()
        for live in training.optimizers.values():
            if is_own(type(live.optimizer)):
                live.optimizer.take_leftovers()
        for param in model.parameters():
            if param.grad is not None and param.grad.shape != param.shape:
                param.grad = None
    return plan.report


def _capture_before(
    before: TrainingState, now: LiveModel, weights: dict[str, Weight]
) -> tuple[Snapshot, dict[str, Tensor]]:
    """The optimizers as a snapshot, and the parameter for each of its names."""
    saved = before.capture_optimizers()
    saved.source = "The optimizer"
    params: dict[str, Tensor] = {}
    known = {id(p) for live in before.optimizers.values() for p, _ in live.members.values()}
    added = {n: w for n, w in weights.items() if not w.buffer and id(now.tensors[n]) not in known}
    for key, live in before.optimizers.items():
        names = {name: name for name in live.members}
        if not live.named:
            for name, (param, _) in live.members.items():
                replacement = now.names.get(id(param)) or _replacement(saved.weights[name], added)
                names[name] = replacement[0] if replacement else f"parameter {name}"
            saved.weights = {names.get(n, n): weight for n, weight in saved.weights.items()}
        saved.optimizers[key] = replace(renamed(saved.optimizers[key], names), named=True)
        params |= {names[name]: param for name, (param, _) in live.members.items()}
        params |= {n: p.param for n, p in parking_of(live.optimizer).items() if p.param is not None}
        for name, state in saved.optimizers[key].params.items():
            if name in saved.weights and state.shape != saved.weights[name].shape:
                # Resized in place: the old values are gone, and only the state tells the shape.
                saved.weights[name] = Weight(state.shape or (), state.dtype, frozen=state.frozen)
    states = (
        state for optimizer in saved.optimizers.values() for state in optimizer.params.values()
    )
    saved.step = saved.step or max(map(step_of, states), default=0)
    return saved, params


def _replacement(old: Weight, added: dict[str, Weight]) -> list[str]:
    """The name of the only new parameter that has values of a replaced, unnamed one."""
    candidates = [name for name, new in added.items() if is_derived_from(new, old)]
    if len(candidates) != 1:
        return []
    del added[candidates[0]]
    return candidates


@contextmanager
def _regrouped(
    training: TrainingState, model: LiveModel, group_of: dict[str, GroupRef]
) -> Iterator[None]:
    """Refill the groups in place, where schedulers see them; put them back if the block fails."""
    members: dict[GroupRef, list[str]] = {}
    for name, group_ref in group_of.items():
        members.setdefault(group_ref, []).append(name)
    undo: list[tuple[dict[str, Any], dict[str, Any]]] = []
    try:
        for key, live in training.optimizers.items():
            for index, group in enumerate(live.optimizer.param_groups):
                undo.append((group, dict(group)))
                names = members.get((key, index), [])
                group["params"] = [model.tensors[name] for name in names]
                if live.adapter.keeps_names or "param_names" in group:
                    group["param_names"] = names
                ndim = live.adapter.ndim
                if ndim and (others := [n for n in names if model.tensors[n].ndim != ndim]):
                    raise MismatchError(
                        f"{live.name} takes only {'matrices' if ndim == 2 else f'{ndim} axes'}, "
                        f"and {others[0]} has no other optimizer.",
                        advice="Nothing was changed. Pass all the model's optimizers, in a dict.",
                    )
            live.adapter.regrouped()
        with torch.no_grad():
            yield
    except BaseException:
        for group, options in undo:
            group.clear()
            group.update(options)
        for live in training.optimizers.values():
            live.adapter.regrouped()
        raise
