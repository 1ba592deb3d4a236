"""`migrate`: fit a checkpoint to an edited model, with neither in memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from ...adapters.names import PREFIX
from ...live.adapted import live_adapters, live_configs
from ...live.configs import live_models
from ...live.model import LiveModel, Model, as_module
from ...migration.adapting.bases import restated
from ...migration.copies import Edit, held_in
from ...migration.groups import assign_groups
from ...migration.matching.fingerprint import fingerprint_of
from ...migration.matching.links import Matching
from ...migration.matching.match import match
from ...migration.optimizer_plan import Target
from ...migration.plan import Planner, start_matching
from ...migration.report import Report
from ...migration.rules import Rules
from ...migration.weights import KEEP_CHANGED
from ...schema.errors import NamingError
from ...schema.snapshot import Group, OptimizerState, ParamState, Snapshot
from ...schema.text import split_indices
from ...serialization.opening import open_snapshot, passing_over_damage
from ...serialization.rules_file import as_policy
from ...serialization.store import Location, StorageOptions
from ...tensors.devices import host_by_default
from .outputs import write_output


@passing_over_damage
@host_by_default()
def migrate(
    source: Location,
    destination: Location,
    *,
    model: Location | Model,
    rules: Rules | Location | None = None,
    source_model: Location | Model | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> Report:
    """Write a checkpoint that the edited model loads with no further migration.

    Args:
        model: the edited model: a weights file, a Transformers or PEFT folder, a module, or a
            dict of modules.
        rules: `Rules`, or the path of a rules file.
        source_model: the model before the edit, to name another tool's positional state.
        dry_run: only plan, and return the report.
    """
    model = as_module(model) if isinstance(model, Mapping) else model
    policy = Rules() if rules is None else as_policy(rules)
    assert isinstance(policy, Rules)
    saved = open_snapshot(source, storage_options, model=source_model, repair=True)
    if not all(optimizer.named for optimizer in saved.optimizers.values()):
        raise NamingError(
            saved.metadata.get("unnamed")
            or f"{saved.source} was saved without parameter names, so it cannot follow an edit."
        )
    edited = _edited(model, saved, storage_options)
    with_values = any(weight.parts for weight in saved.weights.values())
    saved, _ = restated(saved, edited)
    matching = start_matching(saved, edited)
    match(matching, policy)
    if not isinstance(model, nn.Module):
        _infer_roles(saved, matching)

    notes: list[str] = []
    target = Target(replace(edited, optimizers=_outlines(saved, matching, notes)))
    planner = Planner(saved, target, matching, policy, "current")
    which = with_values and (KEEP_CHANGED if matching.holds_weights else True)
    plan = planner.run({key: key for key in saved.optimizers}, weights=which, strict=False)
    plan.report.notes += notes
    edit = Edit(saved, target.snapshot, plan.routes)
    # Without the live object, an average cannot be told from a teacher, which must stay as it is.
    plan.report.warnings += [
        f"extras[{name!r}] seems to hold a copy of the weights, and is written as it was saved. "
        "For an average to follow the edit, load the source with migrate=True, and save that."
        for name, extra in saved.extras.items()
        if any(edit.outdates(*at) for at in held_in(extra.load()))
    ]
    if not dry_run:
        fitted = planner.edits.fitted | planner.masters.fitted
        for name, weight in edited.weights.items():
            bare = replace(weight, fingerprint=fingerprint_of(weight), parts={}, live=None)
            # A model that was edited from the trained one is the truth about its own weights.
            is_true = matching.holds_weights and weight.parts and name not in fitted
            if name not in plan.snapshot.weights or is_true:
                plan.snapshot.weights[name] = weight if with_values else bare
        write_output(
            replace(plan.snapshot, metadata={}),
            destination,
            inputs=[source, *([] if isinstance(model, nn.Module) else [model])],
            overwrite=overwrite,
            storage_options=storage_options,
        )
    return plan.report


def _edited(
    model: Location | nn.Module, saved: Snapshot, storage_options: StorageOptions
) -> Snapshot:
    if isinstance(model, nn.Module):
        live = LiveModel(model)
        edited = Snapshot({}, weights=live.weights(values=True), models=live_models(live))
        edited.adapters = live_adapters(live, edited.weights)
        return replace(edited, adapter_configs=live_configs(live))
    from ...serialization.foreign.models.weights import read_model

    edited = read_model(model, storage_options)
    if edited.adapter_configs:  # a PEFT folder leaves out the frozen base, which has not changed
        base = {n: w for n, w in saved.weights.items() if w.frozen and n.startswith(PREFIX)}
        edited.weights = base | edited.weights
    return edited


def _infer_roles(saved: Snapshot, matching: Matching) -> None:
    """A file does not say what is a buffer or frozen. A tensor is what its source or peers were."""
    trained = {
        name
        for optimizer in saved.optimizers.values()
        for name, state in optimizer.params.items()
        if not state.frozen
    }
    peers = {split_indices(name)[0]: name for name in matching.saved}
    for name, weight in matching.live.items():
        link = matching.links.get(name)
        like = link.source if link else peers.get(split_indices(name)[0])
        if like is not None:
            weight.buffer, weight.frozen = matching.saved[like].buffer, like not in trained
        elif not weight.dtype.startswith(("float", "bfloat")) or ".running_" in name:
            weight.buffer = weight.frozen = True


def _outlines(saved: Snapshot, matching: Matching, notes: list[str]) -> dict[str, OptimizerState]:
    """The optimizers as they would be if they were built for the edited model."""
    weights = dict(matching.live)
    outlines = {
        key: replace(optimizer, groups=[Group([], g.options) for g in optimizer.groups], params={})
        for key, optimizer in saved.optimizers.items()
    }
    for name, (key, index) in assign_groups(saved, matching.links, weights, notes).items():
        weight = weights[name]
        outlines[key].groups[index].params.append(name)
        outlines[key].params[name] = ParamState(weight.shape, weight.dtype, frozen=weight.frozen)
    return outlines
