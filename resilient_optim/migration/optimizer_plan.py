"""The part of a plan that concerns one live optimizer, and what it asks of that optimizer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from ..containers.coding import check_layout
from ..schema.errors import MismatchError
from ..schema.facts import UNDECLARED, Facts
from ..schema.plain import simplify
from ..schema.slots import KEY, KEY_SLOT, MASTER_BITS, ResolvedSlot, Shape, remainder_slots
from ..schema.snapshot import Group, OptimizerState, ParamState, Snapshot, TensorRef, Weight
from ..tensors.portable import from_portable
from ..tensors.refs import padded, region_in
from .adapting.edits import AdapterEdits
from .changes import find_changes
from .conversion import convert_param, why_not
from .gather import zeros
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
from .masters.planning import MasterPlanner, Member
from .masters.values import apart, remainder_in, without_remainder
from .matching.assumptions import mark_assumptions
from .matching.links import Matching
from .matching.router import Router
from .matching.routes import Route
from .moments import with_clamped_momentum
from .remap import for_scaled_weight, redeclare, remap
from .report import Entry, Report
from .report_builder import ReportBuilder, amended
from .rules import Rules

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
    whole_model: Mapping[str, Weight] = field(default_factory=dict)
    """The tensors of all ranks, without values, where these hold different parts of a model."""


class Planning:
    """What all parts of a plan share."""

    def __init__(
        self, saved: Snapshot, target: Target, matching: Matching, rules: Rules, policy: Policy
    ) -> None:
        self.saved, self.target, self.matching, self.policy = saved, target, matching, policy
        router = Router(matching, rules)
        self.routes, self.reset = router.routes(), router.reset
        self.edits = AdapterEdits(matching, self.routes, router.ruled)
        self._ruled = router.ruled.keys() | self.edits.told
        self.changes = find_changes(saved, matching, self.routes)
        self.replaced: set[str] = set()
        """The tensors that keep values of their own, to which the saved state does not belong."""
        self.report = Report(saved.step or 0, saved.source, notes=list(saved.notes))
        self.report.warnings += saved.warnings
        self._assumptions = mark_assumptions(matching, self.routes)
        self.builder = ReportBuilder(matching, self.routes)
        self.masters = MasterPlanner(saved, self.builder, self.report)
        self.conflicts: list[str] = []
        """Differences that are errors even with `migrate=True`."""

    def sources(self, name: str) -> tuple[str, ...]:
        return self.routes[name].link.sources if name in self.routes else ()


class OptimizerPlanner:
    def __init__(
        self, planner: Planning, key: str, saved: OptimizerState, live: OptimizerState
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
            options = from_portable(plan.options) if self.declare else plan.options
            for name in group.params:
                params[name] = self._param(name, live.params[name], options)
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
            came_from = {
                name: group_of[sources[0]]
                for name in group.params
                if (sources := self._sources(name)) and sources[0] in group_of
            }
            moved = {
                name: key
                for name, at in came_from.items()
                for key in (() if self.converting else switches)
                if key in saved[at].options and saved[at].options[key] != group.options.get(key)
            }
            if planner.policy == "saved" and len(moved) == len(group.params):
                moved = {}  # the whole group becomes what it was
            self.report.warnings += [
                f"{name} now has the options of a group with another {key}."
                for name, key in moved.items()
            ]
            origins: dict[int, str] = {}
            for name in (name for name in came_from if name not in moved):
                origins.setdefault(came_from[name], name)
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
        label = f"{name} ({self.key})" if name in self.report.entries else name
        self.report.entries[label] = entry
        if route and live.shape is not None and (trained or not live.frozen):
            live = replace(live, slots=dict(live.slots))
            if declared := self._with_master(live, name, options, trained):
                held = zip(self._sources(name), map(remainder_in, sources), strict=True)
                own = {source: remainder for source, remainder in held if remainder}
                self.planner.masters.members[name].append(Member(label, live, declared, own))
        return live

    def _with_master(
        self,
        live: ParamState,
        name: str,
        options: dict[str, object] | None,
        trained: list[ParamState],
    ) -> dict[str, ResolvedSlot]:
        """What `MasterPlanner` needs of the declaration, if there is or was a master weight."""
        held, shape = next(filter(None, map(remainder_in, trained)), None), live.shape or ()
        bits = options.get(MASTER_BITS) if options is not None else held and held.bits
        if not (held or bits):
            return {}
        if self.declare and options is not None:
            return self.declare(name, options, live, shape)
        if not (live.slots and KEY in trained[0].slots and isinstance(bits, int)):
            return {}
        slots = {KEY: KEY_SLOT, **remainder_slots(self.planner.matching.live[name].dtype, bits)}
        return {key: slot.resolve(shape) for key, slot in slots.items()}

    def _remap(
        self, name: str, route: Route, live: ParamState, options: dict[str, object] | None
    ) -> tuple[Entry, ParamState]:
        assert live.shape is not None
        entry = self.builder.entry(name)
        own = self.planner.matching.live[name].values
        in_place = own if route.is_identity else None
        states, lossy = [], self.converting or route.factor != 1
        for source in route.link.sources:
            state, weight = self.saved.params[source], self.planner.matching.saved[source]
            for slot_name, held in state.slots.items():
                check_layout(held, f"{source}/{slot_name} in {self.planner.saved.source}")
            state = without_remainder(state)
            state = replace(state, shape=weight.shape) if state.shape is None else state
            if (expanded := with_clamped_momentum(state)) is not state:
                state, lossy = expanded, True
                entry = amended(entry, "expanded from a lossy format")
            if route.factor != 1:
                state, unknown = for_scaled_weight(state, route.factor)
                text = f"{listed(unknown)} cannot be rescaled along with an adapter's weights."
                if unknown and text not in self.report.warnings:
                    self.report.warnings.append(text)
            if self.converting:
                if options is None or self.declare is None:
                    self.builder.losses.add([source], "reset")
                    return Entry("dropped", source, "frozen, so it cannot be converted"), live
                wanted = self.declare(name, options, replace(state, slots={}), state.shape or ())
                state, wanted = _recodable(state, {}, in_place), apart(wanted)[0]
                state, remarks = convert_param(state, self.saved, self.live, wanted, weight.values)
                entry = amended(entry, *remarks)
            states.append(state)
        if self.declare and options is not None:
            declared = apart(self.declare(name, options, states[0], live.shape))[0]
        else:
            declared = redeclare(states[0], live.shape)
        states[0] = _recodable(states[0], declared, in_place)
        own = zeros(live.shape, live.dtype) if route.zeroed else own
        remapped = remap(route, states, declared, live.shape, own)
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


def _recodable(
    state: ParamState, declared: Mapping[str, ResolvedSlot], weight: TensorRef | None
) -> ParamState:
    """Let the slots that change their container be read by rows, if they are tiles in memory.

    The other ranks' columns read as zeros, so only tiles that are the live `weight`'s are padded.
    """
    if not (weight and (region := region_in(weight)) and region.tile):
        return state
    slots = dict(state.slots)
    for name, held in slots.items():
        tiles = [at.tile for at in map(region_in, held.parts.values()) if at]
        stays = name in declared and declared[name].storage == held.slot.storage
        if region.tile in tiles and not stays:
            slots[name] = replace(held, parts={k: padded(ref) for k, ref in held.parts.items()})
    return replace(state, slots=slots)
