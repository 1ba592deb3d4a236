"""Load a snapshot into live objects: plan, read everything, and only then change anything."""

from __future__ import annotations

from collections.abc import Callable, Collection, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ..migration.groups import Policy
from ..migration.losses import listed
from ..migration.names import module_of
from ..migration.plan import Plan, make_plan
from ..migration.report import Report
from ..migration.rules import Rules
from ..migration.schedule_free import in_train_mode
from ..migration.weights import KEEP_CHANGED, WeightPolicy, find_suspects
from ..schema.errors import InvalidArgumentError, warn
from ..schema.snapshot import SlotState, Snapshot
from ..tensors.portable import from_portable, in_memory
from ..tensors.regions import Region, local_of, region_of
from .averages import Averages, Followed
from .extras import Accessor, accessor, all_or_none, fill_in_place, preserved
from .interrupts import whole_load
from .model import inner_tensors
from .optimizer import Installation
from .per_rank import SINGLE_PROCESS, RankInfo, for_rank
from .placement import local_rows, read_region
from .schedulers import plan_schedule
from .training_state import TrainingState

_READERS = 8


def restore(
    training: TrainingState,
    saved: Snapshot,
    *,
    weights: WeightPolicy = True,
    migrate: bool | Rules = False,
    hyperparameters: Policy = "saved",
    announce: bool = False,
) -> Report:
    """Plan, read and apply. `announce` warns of changes, for callers that ignore the report."""
    restoration = prepare(
        training, saved, weights=weights, migrate=migrate, hyperparameters=hyperparameters
    )
    report = restoration.report
    if announce and (changed := [f"{n} {a}" for a, n in report.counts().items() if a != "kept"]):
        report.warnings.append(
            f"Not all optimizer state was loaded as it was saved: {', '.join(changed)}. "
            "load_state_dict returns the report."
        )
    restoration.apply()
    return report


def prepare(
    training: TrainingState,
    saved: Snapshot,
    *,
    weights: WeightPolicy,
    migrate: bool | Rules,
    hyperparameters: Policy,
    rank_info: RankInfo = SINGLE_PROCESS,
) -> Restoration:
    """Plan, and read what this rank needs. Nothing is changed yet."""
    if isinstance(weights, str) and weights != KEEP_CHANGED:
        raise InvalidArgumentError(
            f"weights must be True, False or {KEEP_CHANGED!r}, not {weights!r:.60}."
        )
    saved, left, remarks = for_rank(rank_info, saved, training.extras)
    has_weights = any(weight.parts for weight in saved.weights.values())
    wanted = bool(weights) and training.model is not None
    missing = _missing_extras(training, saved, hyperparameters)
    problems = {name: text for name, text in missing.items() if name not in left}
    target = training.target(weights=wanted and has_weights)

    def planned(suspects: Collection[str] = ()) -> Plan:
        plan = make_plan(
            saved,
            target,
            migrate=migrate,
            hyperparameters=hyperparameters,
            weights=weights if wanted and has_weights else False,
            problems=list(problems.values()),
            suspects=suspects,
        )
        read_all(plan.snapshot, training)
        return plan

    plan = planned()
    if suspects := find_suspects(plan.snapshot.weights, target.snapshot.weights, plan.routes):
        del plan  # and the memory that it holds
        plan = planned(suspects)
    report = plan.report
    report.notes += remarks.notes
    report.warnings += remarks.warnings
    if wanted and not has_weights:
        report.warnings.append(
            f"{saved.source} holds no weights, so the model keeps its own. Pass weights=False if "
            "they come from elsewhere."
        )
    elif has_weights and not wanted:
        report.notes.append("The saved weights were not asked for.")
        unused = [n for n in plan.differing if n in saved.weights and saved.weights[n].parts]
        report.lost = sorted({*report.lost, *unused})
        if weights and unused:
            report.warnings.append(
                f"The trained weights of {listed(unused)} are left unused, and the optimizer's "
                "parameters hold other values. Pass the model, or weights=False if they come from "
                "elsewhere."
            )
    if plan.differing and not (wanted and has_weights) and in_train_mode(saved):
        report.warnings.append(
            "The schedule-free optimizer was saved in train mode, and needs the weights of that "
            "mode, which the model does not hold. Load them too, or take them with "
            "read_weights(averaged=False)."
        )
    report.warnings += [f"{problem}, so it stays as it is." for problem in problems.values()]
    unasked = [
        n for n, extra in saved.extras.items() if extra.stateful and n not in training.extras
    ]
    report.warnings += map(not_asked_for, unasked)
    report.lost += [f"extras[{name!r}]" for name in saved.extras if name in {*unasked, *problems}]
    report.lost += [f"extras[{name!r}]" for name in sorted(left)]
    averages = Averages(saved, target.snapshot, plan, keeps=wanted and weights == KEEP_CHANGED)
    return Restoration(
        training,
        saved,
        plan,
        hyperparameters,
        skip=set(problems),
        modules=wanted,
        averages=averages,
    )


def not_asked_for(name: str) -> str:
    return (
        f"The saved extra {name!r} was not asked for, so nothing resumes from it. Build it before "
        f"the load and pass it in extras, or take its state from report.extras[{name!r}]."
    )


def _missing_extras(training: TrainingState, saved: Snapshot, policy: Policy) -> dict[str, str]:
    problems = {}
    for name, item in training.extras.items():
        extra, access = saved.extras.get(name), accessor(item)
        if extra is None:
            problems[name] = f"extras[{name!r}] was not saved"
        elif extra.stateful != (access is not None) or (
            access is not None
            and extra.optimizer is not None
            and not (policy == "current" and training.scheduled(item))
            and extra.type != type(item).__name__
            and not set(extra.load()) <= set(access.get())
        ):
            problems[name] = (
                f"extras[{name!r}] was saved as {extra.type}, not {type(item).__name__}"
            )
    return problems


def read_all(snapshot: Snapshot, training: TrainingState) -> None:
    """Replace every reference by this rank's rows of its tensor, verified and in memory."""
    tensors = training.tensors()
    params = (item for each in snapshot.optimizers.values() for item in each.params.items())
    filled = [*snapshot.weights, *(name for name, state in params if state.slots)]
    if meta := [name for name in filled if name in tensors and tensors[name].is_meta]:
        raise InvalidArgumentError(
            f"{listed(dict.fromkeys(meta))}: a tensor on the meta device has no memory to load "
            "into. Nothing was changed. Call model.to_empty(device=...), and then build the "
            "optimizer."
        )
    holders: list[tuple[Any, dict[str, Region | None]]] = [
        (weight, {"": region_of(tensors[name], name)}) for name, weight in snapshot.weights.items()
    ]
    for key, optimizer in snapshot.optimizers.items():
        optimizer.shared = in_memory(optimizer.shared)
        for name, state in optimizer.params.items():
            for slot, held in state.slots.items():
                state.slots[slot] = SlotState(held.slot, held.parts, in_memory(held.value))
                holders.append((state.slots[slot], training.optimizers[key].regions(name, held)))

    def read(holder: Any, regions: dict[str, Region | None]) -> None:
        holder.parts = {k: read_region(ref, regions.get(k)) for k, ref in holder.parts.items()}

    large = [h for h in holders if sum(ref.nbytes for ref in h[0].parts.values()) > 1 << 16]
    pool = ThreadPoolExecutor(_READERS)
    try:
        jobs = {id(holder): pool.submit(read, holder, regions) for holder, regions in large}
        for holder, regions in holders:
            if id(holder) in jobs:
                jobs[id(holder)].result()
            else:
                read(holder, regions)
    finally:
        pool.shutdown(cancel_futures=True)


class Restoration:
    """A load whose tensors have been read. Only `apply` changes the objects."""

    def __init__(
        self,
        training: TrainingState,
        saved: Snapshot,
        plan: Plan,
        policy: Policy,
        *,
        skip: set[str],
        modules: bool,
        averages: Averages | None = None,
    ) -> None:
        self.training, self.saved, self.plan, self.policy = training, saved, plan, policy
        self.report = plan.report
        for plans in plan.groups.values():
            for group in plans:
                group.updates = from_portable(group.updates)
        self.loads: list[tuple[str, Accessor, Any]] = []
        self.plain: dict[str, Followed] = {}
        self.schedulers: dict[str, dict[str, Any]] = {}
        """By optimizer and name, the saved states of its schedulers."""
        for name, extra in saved.extras.items():
            state, wanted = from_portable(extra.load()), name in training.extras.keys() - skip
            title, item = f"extras[{name!r}]", training.extras[name] if wanted else None
            if extra.stateful and not wanted:
                self.report.extras[name] = state
            elif extra.stateful and (key := training.scheduled(item)) in plan.paired:
                self.schedulers.setdefault(str(key), {})[name] = state
            else:
                followed = averages.follow(title, state, item) if averages else Followed(state)
                if access := accessor(item):
                    self.loads.append((title, followed.through(access), followed.state))
                else:
                    self.report.extras[name] = followed.state
                    self.plain |= {name: followed} if wanted else {}
        for key, states in self.schedulers.items():
            resumed = plan_schedule(training, saved, plan, key, states, self._policy(key))
            for name, state in resumed.items():
                self._stage(f"extras[{name!r}]", training.extras[name], state)
        if modules and "modules" in saved.runtime:
            self._stage_modules(from_portable(saved.runtime["modules"].load()))
        if "rng" in saved.runtime:
            state = from_portable(saved.runtime["rng"].load())
            self._stage("The random generators", training.generators, state)
            if not training.generators.fits(state):
                self.report.notes.append("The devices differ, so not all generators were restored.")
        self._check_unscheduled()

    def _stage(self, title: str, item: Any, state: Any) -> None:
        access = accessor(item)
        assert access is not None
        self.loads.append((title, access, state))

    def _policy(self, key: str) -> Policy:
        """Under another family of optimizer the saved rates do not apply, so the live ones stay."""
        same_family = (
            self.saved.optimizers[self.plan.paired[key]].family
            == self.training.optimizers[key].family
        )
        return self.policy if same_family else "current"

    def _stage_modules(self, states: dict[str, Any]) -> None:
        assert self.training.model is not None
        routes = self.plan.routes.items()
        origins = {module_of(name): module_of(route.link.source) for name, route in routes}
        own = {module_of(name) for name in getattr(self.plan, "requantised", ())}
        used = {origins.get(name, name) for name in own}
        for name, module in self.training.model.module_states().items():
            if name in own:
                continue
            source = origins.get(name, name)
            if source in states:
                self._stage(f"The module {name!r}", module, states[source])
                used.add(source)
            else:
                self.report.warnings.append(
                    f"The extra state of the module {name!r} was not saved."
                )
        for name in states.keys() - used:
            self.report.warnings.append(f"No module takes the extra state saved for {name!r}.")

    def _check_unscheduled(self) -> None:
        """Warn if a scheduler that was not passed in will overwrite the loaded rate."""
        if not self.saved.runtime:
            return  # a bare state_dict, whose scheduler is loaded by a call of its own
        for key in self.training.optimizers.keys() - self.schedulers.keys():
            groups = self.training.optimizers[key].optimizer.param_groups
            for group, plan in zip(groups, self.plan.groups[key], strict=True):
                saved, live = (
                    plan.updates.get("initial_lr", plan.updates.get("lr")),
                    group.get("initial_lr"),
                )
                if saved is not None and live is not None and float(saved) != float(live):
                    self.report.warnings.append(
                        f"The saved base rate is {float(saved):g}, but a scheduler that was not "
                        f"loaded has {float(live):g} and may put that back. Pass it in extras, or "
                        "pass hyperparameters='current'."
                    )
                    return

    def apply(self, together: Callable[[Callable[[], None]], object] | None = None) -> None:
        """`together` runs the part that may fail, and raises if it failed on any rank."""
        # A scheduler's load_state_dict may set rates. The plan has those that are to stay.
        optimizers = self.training.optimizers.values()
        groups = [group for live in optimizers for group in live.optimizer.param_groups]
        with whole_load() as hold_signals:
            hold_signals()
            with preserved(groups, unless_done=True), all_or_none() as load:

                def begin() -> None:
                    warn(*self.report.warnings)  # first, in case warnings are errors
                    with preserved(groups if self.schedulers else ()):
                        for title, access, state in self.loads:
                            load(title, access, state)
                    for key, live in self.training.optimizers.items():
                        if live.adapter.may_refuse():
                            access = Accessor(live.backup, live.install)
                            load(live.name, access, self._planned(key))

                if together:
                    together(begin)
                else:
                    begin()
            self._install()

    def _planned(self, key: str) -> Installation:
        updates = [group.updates for group in self.plan.groups[key]]
        return Installation(self.plan.snapshot.optimizers[key], updates)

    def _install(self) -> None:
        with torch.no_grad():
            tensors = self.training.tensors()
            for name, weight in self.plan.snapshot.weights.items():
                inner = inner_tensors(tensors[name])
                while weight.parts:
                    part, ref = weight.parts.popitem()
                    local_of(inner[part]).copy_(local_rows(ref, region_of(inner[part])))
            if model := self.training.model:
                model.mark_tuned(n for n, w in self.plan.snapshot.weights.items() if w.tuned)
            for key, live in self.training.optimizers.items():
                if not live.adapter.may_refuse():
                    live.install(self._planned(key))
                live.adapter.follow_weights()
        for name, followed in self.plain.items():
            extras = self.training.extras
            value = self.report.extras[name] = followed.in_place(followed.state, extras[name])
            if not fill_in_place(extras[name], value) and isinstance(extras, MutableMapping):
                extras[name] = value
