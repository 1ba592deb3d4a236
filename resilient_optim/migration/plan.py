"""The planner: from a saved snapshot and a description of the live objects to what they should hold.

Planning changes nothing. Its result refers to the saved tensors lazily, and comes with the report.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from ..containers.coding import cast, check_layout
from ..schema.errors import InvalidArgumentError, MismatchError
from ..schema.slots import ResolvedSlot
from ..schema.snapshot import Group, OptimizerState, ParamState, Snapshot, Weight
from ..schema.text import plural
from .carry import carry, redeclare
from .directed import closest
from .gather import gather
from .groups import PROGRESS, GroupPlan, Policy, plan_group
from .links import Matching
from .matching import match
from .names import without_adapter_name
from .pairing import align_positions, pair_optimizers, tensors_of
from .report import Action, Entry, Report
from .routes import Route, Router, transposed
from .rules import Rules

Declare = Callable[[str, dict[str, object], ParamState], dict[str, ResolvedSlot]]
"""(parameter name, its group's options, its saved state) -> the slots that it should hold."""

_BASES = {
    "weights": "recognised by its weights",
    "neighbours": "moved with its neighbours",
    "adapter": "the adapter's name differs",
    "untied": "no longer tied",
    "same": "the same tensor",
}


@dataclass
class Target:
    """The live side. Its optimizers list their groups and parameters, without state."""

    snapshot: Snapshot
    declare: Mapping[str, Declare] = field(default_factory=dict)
    """By optimizer. Without one, the saved declarations go on."""
    progress: Mapping[str, Collection[str]] = field(default_factory=dict)
    has_model: bool = True
    """False if only the optimizers' own parameters are known."""


@dataclass
class Plan:
    snapshot: Snapshot
    """Under the live names and shapes. Its weights have `parts` only where they are to be loaded."""
    groups: dict[str, list[GroupPlan]]
    paired: dict[str, str]
    """The saved optimizer's key for each live one."""
    routes: dict[str, Route]
    report: Report


def make_plan(
    saved: Snapshot,
    target: Target,
    *,
    migrate: bool | Rules = False,
    hyperparameters: Policy = "saved",
    weights: bool = False,
    problems: Collection[str] = (),
) -> Plan:
    """Raise `MismatchError` with every difference, the caller's `problems` too, unless migrating."""
    if hyperparameters not in ("saved", "current"):
        raise InvalidArgumentError(
            f"hyperparameters must be 'saved' or 'current', not {hyperparameters!r}."
        )
    paired = pair_optimizers(saved, target.snapshot)
    saved = align_positions(saved, target.snapshot, paired)
    matching = start_matching(saved, target.snapshot)
    rules = migrate if isinstance(migrate, Rules) else Rules()
    match(matching, rules)
    planner = Planner(saved, target, matching, rules, hyperparameters)
    planner.differences += problems
    return planner.run(paired, weights=weights, strict=migrate is False)


def start_matching(saved: Snapshot, live: Snapshot) -> Matching:
    states = [optimizer.params for optimizer in saved.optimizers.values()]
    trained = frozenset(name for params in states for name in params if params[name].slots)
    targets = tensors_of(live)
    return Matching(tensors_of(saved, targets), targets, trained)


class Planner:
    def __init__(
        self, saved: Snapshot, target: Target, matching: Matching, rules: Rules, policy: Policy
    ) -> None:
        self.saved, self.target, self.matching, self.policy = saved, target, matching, policy
        router = Router(matching, rules)
        self.routes, self.reset = router.routes(), router.reset
        self.report = Report(saved.step or 0, saved.source, notes=list(saved.notes))
        self.differences: list[str] = []
        """What only a migration may pass over."""
        self.conflicts: list[str] = []
        self._explained: set[str] = set()
        self._taken = matching.taken()
        self._tied = {alias for weight in matching.live.values() for alias in weight.aliases}

    def run(self, paired: dict[str, str], *, weights: bool, strict: bool) -> Plan:
        if self.matching.saved and not self.routes:
            raise MismatchError(
                f"{self.saved.source} shares no name and no weight with this model.",
                [f"saved: {_some(self.matching.saved)}", f"here: {_some(self.matching.live)}"],
                "Nothing was changed. If it is the right checkpoint, say how the names "
                "correspond with migrate=Rules(rename=...).",
            )
        optimizers, groups = {}, {}
        for key, live in self.target.snapshot.optimizers.items():
            saved = self.saved.optimizers.get(paired.get(key, ""))
            if saved is None:
                self.differences.append(f"the optimizer {key!r} was not saved")
                saved = replace(live, groups=[], params={})
            groups[key], optimizers[key] = self._optimizer(key, saved, live)
        for key in self.saved.optimizers.keys() - paired.values():
            self.report.warnings.append(f"The saved optimizer {key!r} was not asked for.")
        loaded = self._weights() if weights else {}
        self._refuse(strict)
        self.report.warnings += self.matching.warnings
        snapshot = replace(self.saved, optimizers=optimizers, weights=loaded)
        return Plan(snapshot, groups, paired, self.routes, self.report)

    def _refuse(self, strict: bool) -> None:
        differences = self.differences if strict else []
        if not differences and not self.conflicts:
            return
        advice = ["The optimizer and the model were not changed."]
        if differences:
            advice.append(
                "Pass migrate=True to keep what matches and start the rest afresh, or "
                "migrate=Rules(...) to say what was renamed."
            )
        if self.conflicts:
            advice.append("Group the parameters as they were, or pass hyperparameters='current'.")
        problems = differences + self.conflicts
        raise MismatchError(
            f"{self.saved.source} does not match, in {plural(len(problems), 'place')}.",
            problems,
            "\n".join(advice),
        )

    def _differs(self, name: str, text: str) -> None:
        if name not in self._explained:
            self._explained.add(name)
            self.differences.append(f"{name}  {text}")

    def _optimizer(
        self, key: str, saved: OptimizerState, live: OptimizerState
    ) -> tuple[list[GroupPlan], OptimizerState]:
        if saved.family != live.family:
            raise MismatchError(
                f"{self.saved.source} holds the state of {saved.name}, which {live.name} cannot use.",
                advice=f"Nothing was changed. Load it into {saved.name}.",
            )
        if saved.name != live.name:
            self.report.notes.append(f"State of {saved.name} was loaded into {live.name}.")
        plans = self._groups(key, saved, live)
        params: dict[str, ParamState] = {}
        for group, plan in zip(live.groups, plans, strict=True):
            for name in group.params:
                params[name] = self._param(key, name, saved, live.params[name], plan.options)
        used = {source for name in params for source in self._sources(name)}
        for name, weight in self.matching.live.items():
            sources = self._sources(name)
            held = any(s in saved.params and saved.params[s].slots for s in sources)
            if (
                name not in params
                and held
                and not (self.routes[name].link.copy and used >= {*sources})
            ):
                template = ParamState(weight.shape, weight.dtype, frozen=weight.frozen)
                params[name] = self._param(key, name, saved, template, None)
        self._unclaimed(saved, params)
        if saved.family == "lbfgs" and saved.groups:
            self._check_flat_history(saved, live)
        groups = [Group(g.params, plan.options) for g, plan in zip(live.groups, plans, strict=True)]
        return plans, replace(live, groups=groups, params=params, shared=saved.shared)

    def _check_flat_history(self, saved: OptimizerState, live: OptimizerState) -> None:
        names = live.groups[0].params
        intact = all(name in self.routes and self.routes[name].is_identity for name in names)
        if not intact or [self._sources(name)[0] for name in names] != saved.groups[0].params:
            raise MismatchError(
                "LBFGS keeps one flat history of all its parameters, which cannot follow an edit "
                "or another order.",
                advice="Nothing was changed. Pass the parameters in the saved order.",
            )

    def _sources(self, name: str) -> tuple[str, ...]:
        return self.routes[name].link.sources if name in self.routes else ()

    def _groups(self, key: str, saved: OptimizerState, live: OptimizerState) -> list[GroupPlan]:
        homes = {name: i for i, group in enumerate(saved.groups) for name in group.params}
        prefix = f"{key} " if len(self.target.snapshot.optimizers) > 1 else ""
        plans = []
        for index, group in enumerate(live.groups):
            origins: dict[int, str] = {}
            for name in group.params:
                if name in self.routes and (source := self._sources(name)[0]) in homes:
                    origins.setdefault(homes[source], name)
            if not group.params and index < len(saved.groups) and not saved.groups[index].params:
                origins[index] = ""
            plans.append(
                plan_group(
                    f"{prefix}group {index}",
                    group,
                    saved.groups,
                    origins,
                    self.policy,
                    self.target.progress.get(key, PROGRESS),
                    self.report.hyperparameters,
                    self.conflicts,
                )
            )
        return plans

    def _entry(self, name: str) -> Entry:
        """What the route alone says of a tensor. Notes it as a difference, if it is one."""
        route = self.routes.get(name)
        if route is None:
            if name in self.matching.ambiguous:
                self._differs(name, "is ambiguous: several saved tensors could be its source")
                return Entry(
                    "fresh", detail="ambiguous: no one saved tensor is its source", verified=False
                )
            spare = self.matching.saved.keys() - self._taken if len(self.differences) < 8 else ()
            self._differs(name, "was not saved" + closest(name, spare))
            return Entry("fresh", detail="not in the checkpoint")
        link = route.link
        old, new = self.matching.saved[link.source].shape, self.matching.live[name].shape
        moved = link.basis != "name" and (link.source != name or link.basis == "untied")
        words = [_BASES.get(link.basis, "")] * moved + ["a copy"] * (link.copy and not link.section)
        words += [f"{old} to {new}"] * (old != new) + route.remarks
        action: Action = "resized" if old != new else "renamed" if moved else "kept"
        if action == "kept" and not route.is_identity:
            action = "resized"
            words.insert(0, "reordered")
        if old != new:
            self._differs(name, f"saved {old}, model has {new}")
        elif moved:
            self._differs(name, f"continues the saved {link.source}: {words[0] or 'by rule'}")
        elif action != "kept":
            self._differs(name, "holds the saved values in another order")
        elif link.source != name and without_adapter_name(name) == without_adapter_name(
            link.source
        ):
            action = "renamed" if _is_peft(name) != _is_peft(link.source) else "kept"
        verified = route.verified and name not in self.matching.unverified
        return Entry(action, link.source, "; ".join(filter(None, words)), verified)

    def _param(
        self,
        key: str,
        name: str,
        saved: OptimizerState,
        live: ParamState,
        options: dict[str, object] | None,
    ) -> ParamState:
        """One parameter's new state. Without `options` it is in no group, and so is parked."""
        route = self.routes.get(name)
        sources = [saved.params.get(source) for source in self._sources(name)]
        states = [state for state in sources if state is not None and state.slots]
        if live.frozen and not states:
            self._record(key, name, Entry("kept" if route else "fresh", detail="frozen; no state"))
            return live
        entry = self._entry(name)
        if route is None:
            pass
        elif name in self.reset:
            entry, states = replace(entry, action="fresh", detail="reset by rule"), []
        elif not states and not any(state and not state.frozen for state in sources):
            self._differs(name, "is trained now, but was frozen or not in the saved optimizer")
            entry = replace(entry, action="fresh", detail="was not trained before")
        elif not states:
            entry = _amended(entry, "no state yet")
        elif len(states) < len(route.pieces) or not route.pieces:
            entry = _amended(entry, "all state reset")
        else:
            assert live.shape is not None
            for source, state in zip(route.link.sources, states, strict=True):
                for slot_name, held in state.slots.items():
                    check_layout(held, f"{source}/{slot_name} in {self.saved.source}")
            states = [
                replace(s, shape=s.shape or self.matching.saved[n].shape)
                for n, s in zip(route.link.sources, states, strict=True)
            ]
            declare = self.target.declare.get(key)
            if declare and options is not None:
                declared = declare(name, options, states[0])
            else:
                declared = redeclare(states[0], live.shape)
            carried = carry(route, states, declared, live.shape, self.matching.live[name].values)
            if carried.lost:
                self._differs(name, "cannot keep all its state: " + ", ".join(carried.lost))
            entry = _amended(entry, *carried.remarks, *carried.lost)
            if entry.action == "kept" and (carried.converted or carried.lost):
                entry = replace(entry, action="converted")
            live = replace(
                live, slots=carried.slots, dtype=live.dtype if options else states[0].dtype
            )
            if options is None and not live.frozen and not states[0].frozen:
                self._differs(name, "has saved state, but is not in the optimizer")
            if (options is None or live.frozen) and entry.action != "resized":
                entry = replace(entry, action="parked")
        self._record(key, name, entry)
        return live

    def _record(self, key: str, name: str, entry: Entry) -> None:
        entries = self.report.entries
        entries[f"{name} ({key})" if name in entries else name] = entry

    def _gone(self, source: str) -> tuple[str, Entry]:
        by_rule = source in self.matching.dropped
        tied = source in self._tied
        detail = "by rule" if by_rule else "now tied to another" if tied else "not in the model"
        label = f"{source} (saved)" if source in self.matching.live else source
        self._differs(label, f"was saved, but is {detail}")
        return label, Entry("dropped", source, detail)

    def _unclaimed(self, saved: OptimizerState, params: dict[str, ParamState]) -> None:
        """Account for saved state that has no heir."""
        grouped = {name for group in saved.groups for name in group.params}
        sees_model = self.target.has_model
        for source, state in saved.params.items():
            if source in self._taken or (state.frozen and not state.slots):
                continue
            resting = source not in grouped or state.frozen
            if (
                resting
                and not sees_model
                and source not in params
                and source not in self.matching.dropped
            ):
                params[source] = state  # without the model, nothing says that it is gone
                self.report.entries[source] = Entry("parked", source)
            else:
                label, entry = self._gone(source)
                self.report.entries[label] = entry

    def _weights(self) -> dict[str, Weight]:
        loaded = {}
        for name, live in self.target.snapshot.weights.items():
            entry = self._entry(name)
            route = self.routes.get(name)
            if route is not None and route.pieces:
                loaded[name] = self._weight(name, route, live)
                was = self.matching.saved[route.link.source].dtype
                if was != live.dtype:
                    entry = _amended(entry, f"{was} to {live.dtype}")
                    entry = replace(entry, action="converted") if entry.action == "kept" else entry
            self.report.weights[name] = entry
        self.report.weights |= dict(
            self._gone(s) for s in self.saved.weights if s not in self._taken
        )
        return loaded

    def _weight(self, name: str, route: Route, live: Weight) -> Weight:
        sources = [self.matching.saved[piece.source] for piece in route.pieces]
        layout = {part: (ref.shape, ref.dtype) for part, ref in live.parts.items()}
        stored = {part: (ref.shape, ref.dtype) for part, ref in sources[0].parts.items()}
        if not stored:
            self.report.warnings.append(
                f"The values of {name} were not saved, so it keeps its own."
            )
            return replace(live, parts={})
        if set(layout) != {""} or any(set(source.parts) != {""} for source in sources):
            if route.is_identity and layout == stored:
                return replace(live, parts=sources[0].parts)
            raise MismatchError(
                f"{name} is quantised, and its quantisation or its shape differs from the saved one.",
                [f"saved {stored}", f"model has {layout}"],
                "Nothing was changed. Quantise it as it was, or pass weights=False.",
            )
        refs = [source.parts[""] for source in sources]
        if route.is_identity:
            return replace(live, parts={"": cast(refs[0], live.dtype)})
        pieces = [
            (transposed(ref) if piece.transposed else ref, piece.maps)
            for ref, piece in zip(refs, route.pieces, strict=True)
        ]
        return replace(live, parts={"": gather(live.shape, live.dtype, pieces, live.parts[""])})


def _amended(entry: Entry, *remarks: str) -> Entry:
    return replace(entry, detail="; ".join(filter(None, (entry.detail, *remarks))))


def _is_peft(name: str) -> bool:
    return "base_model.model." in name


def _some(names: Collection[str]) -> str:
    return ", ".join(list(names)[:3]) + (", ..." if len(names) > 3 else "")
