"""Plan a load: from a saved snapshot and the live names and shapes, to the state to install.

Planning changes nothing. Its result refers to the saved tensors lazily, and includes the report.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from ..adapters.finding import adapters_of
from ..schema.errors import InvalidArgumentError, MismatchError
from ..schema.snapshot import Snapshot
from ..schema.text import first_few, plural
from .adapting.bases import restated
from .adapting.pairs import name_by_targets
from .changes import Changes
from .groups import (
    PROGRESS,
    GroupPlan,
    Policy,
)
from .losses import listed
from .matching.links import Matching
from .matching.match import match
from .matching.pairing import align_positions, pair_optimizers, redistributed, tensors_of
from .matching.routes import Route
from .names import module_of
from .optimizer_plan import OptimizerPlanner, Planning, Target
from .report import Report
from .rules import Rules
from .weights import KEEP_CHANGED, WeightPolicy, plan_weights, report_overwritten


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
    requantised: set[str] = field(default_factory=set)
    """The model's weights that are a saved one in another quantisation."""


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
    saved, requantised = restated(saved, target.snapshot)
    matching = start_matching(saved, target.snapshot)
    matching.suspects, own = suspects, matching.live
    matching.live = {**target.whole_model, **own}
    if target.renames and matching.saved.keys() - matching.live.keys():
        matching.hooked = target.renames(matching.saved)
    rules = migrate if isinstance(migrate, Rules) else Rules()
    match(matching, rules)
    planner = Planner(saved, target, matching, rules, hyperparameters)
    planner.builder.differences += problems
    if target.whole_model:
        paired = planner.keep_to(own, paired)
    plan = planner.run(paired, weights=weights, strict=migrate is False)
    return replace(plan, requantised=requantised)


def start_matching(saved: Snapshot, live: Snapshot) -> Matching:
    states = [optimizer.params for optimizer in saved.optimizers.values()]
    trained = frozenset(name for params in states for name in params if params[name].slots)
    targets = tensors_of(live)
    sources = tensors_of(saved, targets)
    olds = saved.adapters or adapters_of(Snapshot({}, weights=sources))
    matching = Matching(
        sources, targets, trained, olds, adapters_of(replace(live, weights=targets))
    )
    name_by_targets(matching)
    return matching


class Planner(Planning):
    """Turns a matching into a `Plan`, or raises `MismatchError`."""

    def keep_to(self, own: Collection[str], paired: dict[str, str]) -> dict[str, str]:
        """Leave to other ranks their tensors, and what was saved for those alone."""
        matching, optimizers = self.matching, {}
        theirs = matching.taken() - {source for name in own for source in self.sources(name)}
        for name in self.routes.keys() - own:
            del self.routes[name]
        matching.live = {name: matching.live[name] for name in own}
        self.changes = Changes(*([n for n in names if n in own] for names in self.changes))
        for key, state in self.saved.optimizers.items():
            params = {name: held for name, held in state.params.items() if name not in theirs}
            groups = [replace(g, params=[n for n in g.params if n in params]) for g in state.groups]
            if params or (key in paired.values() and len(self.saved.optimizers) == 1):
                optimizers[key] = replace(state, groups=groups, params=params)
        self.saved = replace(self.saved, optimizers=optimizers)
        return {key: saved for key, saved in paired.items() if saved in optimizers}

    def run(self, paired: dict[str, str], *, weights: WeightPolicy, strict: bool) -> Plan:
        if (
            self.matching.saved
            and not (self.routes or self.builder.taken)
            and not self.matching.is_live
        ):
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
        self.edits.plan(self.builder)
        self.changes = self.edits.without_explained(self.changes)
        kept = self._keep_changes(weights)
        optimizers, groups = {}, {}
        joined, origins = redistributed(self.saved, self.target.snapshot, paired, self.sources)
        paired = {key: keys[0] for key, keys in origins.items()}
        for key, live in self.target.snapshot.optimizers.items():
            if key not in joined:
                self.builder.differences.append(f"the optimizer {key!r} was not saved")
            saved = joined.get(key) or replace(live, groups=[], params={})
            groups[key], optimizers[key] = OptimizerPlanner(self, key, saved, live).run()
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
            loaded = plan_weights(
                self.saved, live_side, self.builder, self.report, kept, self.edits
            )
        self._refuse(self.builder.differences if strict else [])
        replaced = self.changes.deliberate if self.matching.is_live else ()
        self.masters.run(loaded, {*kept, *replaced, *self.edits.values, *self.edits.merged})
        self.edits.finish(loaded, self.report)
        report_overwritten(self.changes, loaded, self.report)
        self.report.warnings += self._assumptions + self._untrained()
        self.builder.losses.add_pruned(self.matching, self.routes, self._ruled, bool(weights))
        self.builder.losses.tell(self.report)
        snapshot = replace(
            self.saved,
            optimizers=optimizers,
            weights=loaded,
            adapters=self.matching.live_adapters,
            adapter_configs=self.target.snapshot.adapter_configs,
            models=self.target.snapshot.models,
        )
        sources = (self.routes[name].link.source for names in self.changes for name in names)
        differing = [source for source in sources if source in self.matching.trained]
        return Plan(snapshot, groups, paired, self.routes, self.report, differing)

    def _check_joined(self, keys: list[str], plans: list[GroupPlan]) -> None:
        """Of several saved optimizers, only the first gives its shared state."""
        if len(keys) < 2:
            return
        saved = self.saved.optimizers
        joined = [(key, index) for key in keys for index in range(len(saved[key].groups))]
        for plan in plans:
            plan.origin = None if plan.source is None else joined[plan.source]
        if any(saved[key].shared for key in keys[1:]):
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
