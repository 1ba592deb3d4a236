"""Plan a load: from a saved snapshot and the live names and shapes, to the state to install.

Planning changes nothing. Its result refers to the saved tensors lazily, and includes the report.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from ..containers.coding import check_layout
from ..schema.errors import InvalidArgumentError, MismatchError
from ..schema.facts import UNDECLARED, Facts
from ..schema.plain import simplify
from ..schema.slots import ResolvedSlot, Shape
from ..schema.snapshot import Group, OptimizerState, ParamState, Snapshot, Weight
from ..schema.text import first_few, plural
from .changes import find_changes
from .conversion import convert_param, why_not
from .groups import (
    PROGRESS,
    GroupPlan,
    OptionKinds,
    Policy,
    own_kinds,
    plan_group,
    start_new_groups,
)
from .losses import listed
from .matching.assumptions import mark_assumptions
from .matching.links import Matching
from .matching.match import match
from .matching.pairing import align_positions, pair_optimizers, redistributed, tensors_of
from .matching.router import Router
from .matching.routes import Route
from .moments import with_clamped_momentum
from .names import module_of
from .remap import redeclare, remap
from .report import Entry, Report
from .report_builder import ReportBuilder, amended
from .rules import Rules
from .weights import KEEP_CHANGED, WeightPolicy, plan_weights, report_overwritten

BY_RANK = "resilient_optim ranks"
"""The key in `shared` of each rank's options and shared state, where those differed."""


@dataclass
class Arrival:
    """Saved state, as it is offered to a live optimizer."""

    saved: OptimizerState
    policy: Policy
    in_order: bool
    """Every parameter has its saved position and shape."""
    edited: Mapping[str, tuple[str, ...]]
    """The saved names behind each parameter that is new, or whose entries are not the same."""
    warnings: list[str]
    is_live: bool
    """It is the optimizer's own, as in `rebind`."""


class Receiver(Protocol):
    """What a plan asks of a live optimizer."""

    @property
    def kinds(self) -> OptionKinds: ...

    def accept(self, arrival: Arrival) -> OptimizerState: ...

    def declare(
        self, name: str, options: dict[str, object], saved: ParamState, shape: Shape
    ) -> dict[str, ResolvedSlot]: ...


@dataclass
class Target:
    """What to load into. Its optimizers list their groups and parameters, without state."""

    snapshot: Snapshot
    receivers: Mapping[str, Receiver] = field(default_factory=dict)
    """By optimizer. One that is not here keeps the saved declarations."""
    has_model: bool = True
    """False if only the optimizers' own parameters are known."""
    renames: Callable[[Mapping[str, Weight]], dict[str, str]] | None = None
    """From the saved tensors, the saved name that the model's own load gives each other name."""


@dataclass
class Plan:
    snapshot: Snapshot
    """Under the live names and shapes. Only the weights that are to be loaded have `parts`."""
    groups: dict[str, list[GroupPlan]]
    paired: dict[str, str]
    """The saved optimizer's key for each live one."""
    routes: dict[str, Route]
    report: Report
    differing: list[str]
    """The saved names of the trained weights that the model does not hold."""


def make_plan(
    saved: Snapshot,
    target: Target,
    *,
    migrate: bool | Rules = False,
    hyperparameters: Policy = "saved",
    weights: WeightPolicy = False,
    problems: Collection[str] = (),
    suspects: Collection[str] = (),
) -> Plan:
    """Unless migrating, raise `MismatchError` for every difference and the caller's `problems`."""
    if hyperparameters not in ("saved", "current"):
        raise InvalidArgumentError(
            f"hyperparameters must be 'saved' or 'current', not {hyperparameters!r}."
        )
    paired = pair_optimizers(saved, target.snapshot)
    saved = align_positions(saved, target.snapshot, paired)
    matching = start_matching(saved, target.snapshot)
    matching.suspects = suspects
    if target.renames and matching.saved.keys() - matching.live.keys():
        matching.hooked = target.renames(matching.saved)
    rules = migrate if isinstance(migrate, Rules) else Rules()
    match(matching, rules)
    planner = Planner(saved, target, matching, rules, hyperparameters)
    planner.builder.differences += problems
    return planner.run(paired, weights=weights, strict=migrate is False)


def start_matching(saved: Snapshot, live: Snapshot) -> Matching:
    states = [optimizer.params for optimizer in saved.optimizers.values()]
    trained = frozenset(name for params in states for name in params if params[name].slots)
    targets = tensors_of(live)
    return Matching(tensors_of(saved, targets), targets, trained)


class Planner:
    """Turns a matching into a `Plan`, or raises `MismatchError`."""

    def __init__(
        self, saved: Snapshot, target: Target, matching: Matching, rules: Rules, policy: Policy
    ) -> None:
        self.saved, self.target, self.matching, self.policy = saved, target, matching, policy
        router = Router(matching, rules)
        self.routes, self.reset = router.routes(), router.reset
        self._ruled = router.ruled.keys()
        self.changes = find_changes(saved, matching, self.routes)
        self.replaced: set[str] = set()
        """The tensors that keep values of their own, to which the saved state does not belong."""
        self.report = Report(saved.step or 0, saved.source, notes=list(saved.notes))
        self.report.warnings += saved.warnings
        self._assumptions = mark_assumptions(matching, self.routes)
        self.builder = ReportBuilder(matching, self.routes)
        self.conflicts: list[str] = []
        """Differences that are errors even with `migrate=True`."""

    def run(self, paired: dict[str, str], *, weights: WeightPolicy, strict: bool) -> Plan:
        if self.matching.saved and not self.routes and not self.matching.is_live:
            raise MismatchError(
                f"{self.saved.source} shares no name and no weight with this model.",
                [
                    f"saved: {first_few(self.matching.saved)}",
                    f"here: {first_few(self.matching.live)}",
                ],
                "Nothing was changed. If it is the right checkpoint, say how the names "
                "correspond with migrate=Rules(rename=...).",
            )
        self.builder.weights = bool(weights)
        kept = self._keep_changes(weights)
        optimizers, groups = {}, {}
        joined, origins = redistributed(self.saved, self.target.snapshot, paired, self.sources)
        paired = {key: keys[0] for key, keys in origins.items()}
        for key, live in self.target.snapshot.optimizers.items():
            if key not in joined:
                self.builder.differences.append(f"the optimizer {key!r} was not saved")
            saved = joined.get(key) or replace(live, groups=[], params={})
            groups[key], optimizers[key] = _OptimizerPlanner(self, key, saved, live).run()
            self._check_joined(origins.get(key, []), groups[key])
        for key, uses in Counter(k for keys in origins.values() for k in keys).items():
            facts = self.saved.optimizers[key].facts
            if uses > 1 and (common := sorted({*facts.progress} - {*facts.per_group, *PROGRESS})):
                self.report.warnings.append(
                    f"{self.saved.optimizers[key].name} learnt {first_few(common)} from all its "
                    f"parameters together. Each of the {uses} optimizers goes on from those alone."
                )
        for key in self.saved.optimizers.keys() - {k for keys in origins.values() for k in keys}:
            names = [
                name for name, state in self.saved.optimizers[key].params.items() if state.slots
            ]
            self.builder.losses.add(names, None)
            self.report.warnings.append(
                f"The saved optimizer {key!r} was not asked for"
                + (f", so the state of {listed(names)} is left unused." if names else ".")
            )
        loaded = {}
        if weights:
            live_side = self.target.snapshot
            loaded = plan_weights(self.saved, live_side, self.builder, self.report, kept)
        self._refuse(self.builder.differences if strict else [])
        report_overwritten(self.changes, loaded, self.report)
        self.report.warnings += self._assumptions + self._untrained()
        self.builder.losses.add_pruned(self.matching, self.routes, self._ruled, bool(weights))
        self.builder.losses.tell(self.report)
        snapshot = replace(self.saved, optimizers=optimizers, weights=loaded)
        sources = (self.routes[name].link.source for names in self.changes for name in names)
        differing = [source for source in sources if source in self.matching.trained]
        return Plan(snapshot, groups, paired, self.routes, self.report, differing)

    def sources(self, name: str) -> tuple[str, ...]:
        return self.routes[name].link.sources if name in self.routes else ()

    def _check_joined(self, keys: list[str], plans: list[GroupPlan]) -> None:
        """Of several saved optimizers, only the first gives its schedule and its shared state."""
        if len(keys) < 2:
            return
        first, *others = (self.saved.optimizers[key] for key in keys)
        for plan in plans:
            plan.source = plan.source if (plan.source or 0) < len(first.groups) else None
        if any(other.shared for other in others):
            self.report.warnings.append(
                f"Of the state that belongs to no parameter, only that of {keys[0]!r} is loaded."
            )

    def _keep_changes(self, weights: WeightPolicy) -> set[str]:
        """The changed tensors that `weights` keeps. Warns where their values and state part."""
        keeps = weights == KEEP_CHANGED
        changed = self.changes.deliberate + (self.changes.doubtful if keeps else [])
        likeness = {name: self.routes[name].likeness for name in changed}
        modules = {
            module_of(n) for n, like in likeness.items() if like and like.kind == "unrelated"
        }
        replaced = [
            name
            for name, like in likeness.items()
            if module_of(name) in modules and like and not like.is_found
        ]
        if keeps and changed:
            self.replaced.update(replaced)
            afresh = f" The state of {listed(replaced)} starts afresh." if replaced else ""
            self.report.warnings.append(
                f"The model keeps its own values in {listed(changed)}, so their saved weights are "
                f"left unused.{afresh}"
            )
        elif not weights and (replaced := [name for name in replaced if name not in self.reset]):
            for name in replaced:
                self.routes[name].assumption = self.routes[name].assumption or "values"
            self.report.warnings.append(
                f"The model holds the saved weights, but not in {listed(replaced)}. Those get the "
                "state of their name or place all the same. If they are new, Rules(reset=...) "
                "makes it start afresh."
            )
        return set(changed) if keeps else set()

    def _untrained(self) -> list[str]:
        held = {name for live in self.target.snapshot.optimizers.values() for name in live.params}
        new = [
            n
            for n, w in self.matching.live.items()
            if not (w.frozen or w.buffer or n in self.routes)
        ]
        if not (left_out := [name for name in new if name not in held]) or not self.report.weights:
            return []
        return [
            f"No optimizer here trains the new {first_few(left_out)}. Build the optimizer after "
            "the edit, or call resilient_optim.rebind."
        ]

    def _refuse(self, differences: list[str]) -> None:
        if not differences and not self.conflicts:
            return
        advice = ["The optimizer and the model were not changed."]
        if differences:
            advice.append(
                "Pass migrate=True to keep what matches and start the rest afresh, or "
                "migrate=Rules(...) to say what was renamed."
            )
        if self.conflicts:
            advice.append(
                "Group the parameters as they were, in an optimizer that has these options, or "
                "pass hyperparameters='current'."
            )
        problems = differences + self.conflicts
        raise MismatchError(
            f"{self.saved.source} does not match, in {plural(len(problems), 'place')}.",
            problems,
            "\n".join(advice),
        )


class _OptimizerPlanner:
    """The part of a plan that concerns one live optimizer."""

    def __init__(
        self, planner: Planner, key: str, saved: OptimizerState, live: OptimizerState
    ) -> None:
        self.planner, self.key, self.live = planner, key, live
        self.builder, self.routes, self.report = planner.builder, planner.routes, planner.report
        self._sources = planner.sources
        receiver = planner.target.receivers.get(key)
        self.declare = receiver.declare if receiver else None
        self.kinds = receiver.kinds if receiver else OptionKinds()
        self.in_order = not saved.groups or [group.params for group in saved.groups] == [
            [self._unchanged_source(name) for name in group.params] for group in live.groups
        ]
        edited = {n: self._sources(n) for n in live.params if not self._unchanged_source(n)}
        warnings, is_live = self.report.warnings, planner.matching.is_live
        arrival = Arrival(saved, planner.policy, self.in_order, edited, warnings, is_live)
        self.saved = receiver.accept(arrival) if receiver else saved
        if receiver and BY_RANK in self.saved.shared:
            shared = {k: v for k, v in self.saved.shared.items() if k != BY_RANK}
            self.saved = replace(self.saved, shared=shared)
            warnings.append(f"The progress of {saved.name} differed by rank, and is the first's.")
        self.converting = self.saved.family != live.family

    def _unchanged_source(self, name: str) -> str | None:
        route = self.routes.get(name)
        return route.link.source if route and route.is_identity else None

    def run(self) -> tuple[list[GroupPlan], OptimizerState]:
        saved, live = self.saved, self.live
        self._check_kinds()
        plans = self._groups()
        params: dict[str, ParamState] = {}
        for group, plan in zip(live.groups, plans, strict=True):
            for name in group.params:
                params[name] = self._param(name, live.params[name], plan.options)
        used = {source for name in params for source in self._sources(name)}
        for name, weight in self.planner.matching.live.items():
            sources = self._sources(name)
            held = any(s in saved.params and saved.params[s].slots for s in sources)
            link = self.routes[name].link if held else None
            # Do not park a copy's state if another parameter from the same saved tensor trains.
            spare = link and link.copy and not link.section and used.issuperset(sources)
            if held and name not in params and not spare:
                template = ParamState(weight.shape, weight.dtype, frozen=weight.frozen)
                params[name] = self._param(name, template, None)
        self._check_fresh(plans, params)
        self._account_for_the_rest(params)
        groups = [Group(g.params, plan.options) for g, plan in zip(live.groups, plans, strict=True)]
        shared = {} if self.converting else saved.shared
        return plans, replace(live, groups=groups, params=params, shared=shared)

    def _check_fresh(self, plans: list[GroupPlan], params: dict[str, ParamState]) -> None:
        """Empty averages under a group's old step count get no bias correction."""
        facts = self.live.facts
        unknown = self.kinds.mentioned is not None and self.live.family.startswith(UNDECLARED)
        if not unknown and not (facts.counter and 2 in facts.moments):
            return
        counted = (
            group.params
            for group, plan in zip(self.live.groups, plans, strict=True)
            if any(
                type(n) is int and n for n in map(simplify, map(plan.updates.get, facts.progress))
            )
        )
        entries = self.report.entries
        fresh = [n for names in counted for n in names if not params[n].frozen]
        if fresh := [n for n in fresh if n in entries and entries[n].action == "fresh"]:
            self.report.warnings.append(
                f"{self.live.name} counts steps by group, so the first steps of the new "
                f"{listed(fresh)} may be several times too large. A group of their own avoids that."
            )

    def _check_kinds(self) -> None:
        saved, live = self.saved, self.live
        if reason := why_not(saved, live):
            raise MismatchError(
                f"{self.planner.saved.source} holds the state of {saved.name}, which "
                f"{live.name} cannot use.",
                [reason],
                f"Nothing was changed. Load it into {saved.name}.",
            )
        if self.converting:
            self.builder.differences.append(f"the optimizer was {saved.name}, and is {live.name}")
            self.report.warnings.append(
                f"The state of {saved.name} was converted for {live.name}, which keeps its own "
                "hyperparameters. The learning rate needs a new look."
            )
        elif saved.facts.wrappers != live.facts.wrappers:
            self.builder.differences.append(f"the optimizer was {saved.name}, and is {live.name}")
            self.report.warnings.append(
                f"The state of {saved.name} was loaded into {live.name}. That of a wrapper which "
                "only one of them has is dropped, or starts afresh."
            )
        elif saved.name != live.name:
            self.report.notes.append(f"State of {saved.name} was loaded into {live.name}.")
        if saved.facts.joint and not self.in_order:
            raise MismatchError(
                f"{saved.name.rpartition('.')[2]} keeps one flat history of all its parameters, "
                "which cannot follow an edit or another order.",
                advice="Nothing was changed. Pass the parameters in the saved order.",
            )

    def _groups(self) -> list[GroupPlan]:
        planner, saved = self.planner, self.saved.groups
        group_of = {name: index for index, group in enumerate(saved) for name in group.params}
        prefix = f"{self.key} " if len(planner.target.snapshot.optimizers) > 1 else ""
        plans, switches = [], own_kinds(self.live.groups, self.kinds)
        facts = Facts(progress=PROGRESS) if self.converting else self.live.facts
        for index, group in enumerate(self.live.groups):
            origins: dict[int, str] = {}
            for name in group.params:
                if name in self.routes and (source := self._sources(name)[0]) in group_of:
                    was = saved[group_of[source]].options
                    moved = [k for k in switches if k in was and was[k] != group.options.get(k)]
                    if moved and not self.converting:
                        self.report.warnings.append(
                            f"{name} now has the options of a group with another {moved[0]}."
                        )
                    else:
                        origins.setdefault(group_of[source], name)
            if not group.params and index < len(saved) and not saved[index].params:
                origins[index] = ""
            plan = plan_group(
                f"{prefix}group {index}",
                group,
                {saved_index: (name, saved[saved_index]) for saved_index, name in origins.items()},
                "current" if self.converting else planner.policy,
                facts,
                OptionKinds() if self.converting else self.kinds,
            )
            if plan.source is not None and self.saved.name == self.live.name:  # as in a rollback
                later = {*facts.progress} - {*PROGRESS} - saved[plan.source].options.keys()
                plan.options = {k: v for k, v in plan.options.items() if k not in later}
            self.report.hyperparameters += plan.changes
            planner.conflicts += plan.conflicts
            plans.append(plan)
        start_new_groups(plans, facts, self.kinds)
        self.report.warnings += dict.fromkeys(text for plan in plans for text in plan.warnings)
        return plans

    def _param(self, name: str, live: ParamState, options: dict[str, object] | None) -> ParamState:
        """One parameter's new state. Without `options` it is in no group, and so is parked."""
        route = self.routes.get(name)
        sources = [self.saved.params.get(source) for source in self._sources(name)]
        trained = [state for state in sources if state is not None and state.slots]
        if live.frozen and not trained:
            entry = Entry("kept" if route else "fresh", detail="frozen; no state")
        elif route is None:
            entry = self.builder.entry(name)
        elif name in self.planner.reset:
            entry = replace(self.builder.entry(name), action="fresh", detail="reset by rule")
            self.builder.losses.add(self._sources(name) if trained else (), None)
        elif name in self.planner.replaced:
            entry = replace(self.builder.entry(name), action="fresh", detail="its values are new")
        elif not trained and all(state is None or state.frozen for state in sources):
            entry = replace(self.builder.entry(name), action="fresh", detail="not trained before")
            self.builder.differs(name, "is trained now, but was frozen or in no optimizer")
        elif not trained:
            entry = amended(self.builder.entry(name), "no state yet")
        elif len(trained) != len(route.source_maps):
            entry = amended(self.builder.entry(name), "all state reset")
            self.builder.losses.add(self._sources(name), "reset")
        else:
            entry, live = self._remap(name, route, live, options)
        entries = self.report.entries
        entries[f"{name} ({self.key})" if name in entries else name] = entry
        return live

    def _remap(
        self, name: str, route: Route, live: ParamState, options: dict[str, object] | None
    ) -> tuple[Entry, ParamState]:
        assert live.shape is not None
        entry = self.builder.entry(name)
        states, lossy = [], self.converting
        for source in route.link.sources:
            state, weight = self.saved.params[source], self.planner.matching.saved[source]
            for slot_name, held in state.slots.items():
                check_layout(held, f"{source}/{slot_name} in {self.planner.saved.source}")
            state = replace(state, shape=weight.shape if state.shape is None else state.shape)
            if (expanded := with_clamped_momentum(state)) is not state:
                state, lossy = expanded, True
                entry = amended(entry, "expanded from a lossy format")
            if self.converting:
                if options is None or self.declare is None:
                    self.builder.losses.add([source], "reset")
                    return Entry("dropped", source, "frozen, so it cannot be converted"), live
                wanted = self.declare(name, options, replace(state, slots={}), state.shape or ())
                state, remarks = convert_param(state, self.saved, self.live, wanted, weight.values)
                entry = amended(entry, *remarks)
            states.append(state)
        if self.declare and options is not None:
            declared = self.declare(name, options, states[0], live.shape)
        else:
            declared = redeclare(states[0], live.shape)
        remapped = remap(
            route, states, declared, live.shape, self.planner.matching.live[name].values
        )
        if remapped.lost:
            self.builder.losses.add(route.link.sources, "reset")
            self.builder.differs(name, "cannot keep all its state: " + ", ".join(remapped.lost))
        if options is None and not live.frozen and not states[0].frozen:
            self.builder.differs(name, "has saved state, but is not in the optimizer")
        entry = amended(entry, *remapped.remarks, *remapped.lost)
        if (options is None or live.frozen) and entry.action != "resized":
            entry = replace(entry, action="parked")
        elif entry.action == "kept" and (remapped.converted or remapped.lost or lossy):
            entry = replace(entry, action="converted")
        dtype = states[0].dtype if options is None else live.dtype
        return entry, replace(live, slots=remapped.slots, dtype=dtype)

    def _account_for_the_rest(self, params: dict[str, ParamState]) -> None:
        """Report unmatched state as dropped. With no model to check, frozen state is parked."""
        grouped = {name for group in self.saved.groups for name in group.params}
        for source, state in self.saved.params.items():
            if source in self.builder.taken or (state.frozen and not state.slots):
                continue
            ungrouped = source not in grouped or state.frozen
            unseen = not self.planner.target.has_model and source not in params
            wanted = source not in self.planner.matching.dropped and not self.converting
            if ungrouped and unseen and wanted:
                params[source] = state
                self.report.entries[source] = Entry("parked", source)
            else:
                self.report.entries.update([self.builder.gone(source)])
