"""Load a snapshot into live objects: plan, read everything, and only then change anything."""

from __future__ import annotations

from collections.abc import Callable, Collection, MutableMapping
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from ..migration.groups import Policy
from ..migration.losses import listed
from ..migration.names import module_of
from ..migration.plan import Plan, make_plan
from ..migration.report import Report
from ..migration.rules import Rules
from ..migration.schedule_free import in_train_mode
from ..migration.weights import KEEP_CHANGED, WeightPolicy, find_suspects
from ..schema.errors import InvalidArgumentError, PartialLoadError, warn
from ..schema.snapshot import SlotState, Snapshot
from ..schema.text import format_bytes
from ..tensors.devices import host_by_default
from ..tensors.memory import available
from ..tensors.portable import from_portable
from ..tensors.refs import MemoryRef
from ..tensors.regions import local_of, region_of
from .averages import Averages, Followed
from .extras import Accessor, accessor, all_or_none, fill_in_place, preserved
from .interrupts import whole_load
from .model import inner_tensors
from .optimizer import Installation, LiveOptimizer
from .per_rank import SINGLE_PROCESS, RankInfo, for_rank
from .placement import local_rows
from .schedulers import plan_schedule
from .training_state import TrainingState
from .transfer.extras import Placer, has_tensors
from .transfer.reading import PlannedTensor, fill, parts_of, read_all, state_parts, verify_all

_STREAMING_BYTES = 256 << 20
"""What a load in two passes may take, besides the model and the optimizer."""
Together = Callable[[Callable[[], Any], Callable[[list[Any]], Any]], Any]
"""Runs some work on every rank, and gives a verdict on the results. Raises if any rank failed."""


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


@host_by_default()
def prepare(
    training: TrainingState,
    saved: Snapshot,
    *,
    weights: WeightPolicy,
    migrate: bool | Rules,
    hyperparameters: Policy,
    rank_info: RankInfo = SINGLE_PROCESS,
    low_memory: bool | None = False,
    sharing: int = 1,
) -> Restoration:
    """Plan, and read or verify what this rank needs. Nothing is changed yet.

    `sharing` is the number of ranks that load into this machine's memory.
    """
    if not (low_memory is None or isinstance(low_memory, bool)):
        raise InvalidArgumentError(
            f"low_memory must be True, False or None, not {low_memory!r:.60}."
        )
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

    def planned(suspects: Collection[str] = ()) -> tuple[Plan, bool]:
        plan = make_plan(
            saved,
            target,
            migrate=migrate,
            hyperparameters=hyperparameters,
            weights=weights if wanted and has_weights else False,
            problems=list(problems.values()),
            suspects=suspects,
        )
        parts = parts_of(plan.snapshot, training)
        streams, warnings = _streams(low_memory, parts, sharing)
        plan.report.warnings += warnings
        if streams:
            verify_all(parts)
        else:
            read_all(parts, training, saved)
        return plan, streams

    plan, streams = planned()
    if suspects := find_suspects(plan.snapshot.weights, target.snapshot.weights, plan.routes):
        del plan  # and the memory that it holds
        plan, streams = planned(suspects)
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
        tensors="in files" if streams else "in memory",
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


def _streams(
    low_memory: bool | None, parts: list[PlannedTensor], sharing: int
) -> tuple[bool, list[str]]:
    """Whether to load in two passes, and the warning if nobody asked for that."""
    needed = sum(part.nbytes for part in parts) if low_memory is None else 0
    if needed <= _STREAMING_BYTES or needed + _STREAMING_BYTES <= (free := available(sharing)):
        return bool(low_memory), []
    return True, [
        f"A copy of what is loaded takes {format_bytes(needed)}, and {format_bytes(free)} of host "
        "memory are available, so it is verified first and then streamed in. If that second pass "
        "fails, the objects are left partly loaded. Pass low_memory=True to silence this, or False "
        "to forbid it."
    ]


class Restoration:
    """A load whose tensors have been verified. Only `apply` changes the objects."""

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
        tensors: Literal["in files", "in memory", "in place"] = "in memory",
    ) -> None:
        """`tensors` says where the plan's are: only verified, read, or on their devices."""
        self.tensors = tensors
        self.place = Placer(saved, (tensor.device for tensor in training.tensors().values()))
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
                    # A module copies what it is given.
                    access = access if isinstance(item, nn.Module) else self._placing(name, access)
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

    def _placing(self, name: str, access: Accessor) -> Accessor:
        def set_placed(state: Any) -> None:
            # To ask an object for its state can start a data loader.
            access.set(self.place(name, state, access.get()) if has_tensors(state) else state)

        return Accessor(access.get, set_placed)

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

    def apply(self, together: Together | None = None) -> None:
        # A scheduler's load_state_dict may set rates. The plan has those that are to stay.
        optimizers = self.training.optimizers.values()
        groups = [group for live in optimizers for group in live.optimizer.param_groups]
        run = together or (lambda work, verdict: verdict([work()]))
        with whole_load() as hold_signals:
            hold_signals()
            with preserved(groups, unless_done=True), all_or_none() as load:
                someone_streams = run(lambda: self._begin(load, groups), any)
            try:
                if someone_streams:
                    run(self._install, any)
                else:
                    self._install()
            except Exception as error:
                for live in optimizers:
                    live.mark_partly_loaded(True)
                raise PartialLoadError(
                    "The load failed after it had begun to change the model and the optimizer, so "
                    "they are partly loaded, and the optimizer refuses to step. Load a checkpoint "
                    f"into them, or build them anew. The cause: {type(error).__name__}: {error}"
                ) from error
            for live in optimizers:
                live.mark_partly_loaded(False)

    def _begin(self, load: Callable[[str, Accessor, Any], None], groups: list[Any]) -> bool:
        """All that can be undone, such as finding room on a device. Whether the rest may fail."""
        warn(*self.report.warnings)  # first, in case warnings are errors
        for name, state in self.report.extras.items():
            followed = self.plain.get(name)
            averages = [(*path, key) for path, key in followed.places] if followed else []
            live = self.training.extras[name] if followed else None
            self.report.extras[name] = self.place(name, state, live, set(averages))
        with preserved(groups if self.schedulers else ()):
            for title, access, state in self.loads:
                load(title, access, state)
        for key, live in self.training.optimizers.items():
            if self._installs_early(live):
                backup = partial(live.backup, on_host=self.tensors == "in memory")
                load(live.name, Accessor(backup, live.install), self._planned(key))
        return self.tensors == "in files"

    def _installs_early(self, live: LiveOptimizer) -> bool:
        """Its old state then waits on the host, so that a device never needs room for both."""
        if self.tensors == "in files":
            return False
        on_device = not all(param.is_cpu for param, _ in live.members.values())
        return live.adapter.may_refuse() or (on_device and self.tensors == "in memory")

    def _planned(self, key: str) -> Installation:
        updates = [group.updates for group in self.plan.groups[key]]
        return Installation(self.plan.snapshot.optimizers[key], updates)

    def _fetch(self, key: str, name: str, slots: dict[str, SlotState]) -> None:
        with host_by_default():
            for part in state_parts(self.training, key, name, slots):
                part.read_to_device()

    def _install(self) -> None:
        streams = self.tensors == "in files"
        with torch.no_grad():
            for key, live in self.training.optimizers.items():
                if not self._installs_early(live):
                    live.install(self._planned(key), partial(self._fetch, key) if streams else None)
            self._install_weights()
            for live in self.training.optimizers.values():
                live.adapter.follow_weights()
        for name, followed in self.plain.items():
            extras = self.training.extras
            value = followed.in_place(self.report.extras[name], extras[name])
            self.report.extras[name] = value
            if not fill_in_place(extras[name], value) and isinstance(extras, MutableMapping):
                extras[name] = value

    @host_by_default()
    def _install_weights(self) -> None:
        tensors, weights = self.training.tensors(), self.plan.snapshot.weights
        for name, weight in weights.items():
            inner = inner_tensors(tensors[name])
            while weight.parts:
                part, ref = weight.parts.popitem()
                local, region = local_of(inner[part]), region_of(inner[part])
                if isinstance(ref, MemoryRef):
                    local.copy_(local_rows(ref, region))
                else:
                    fill(local, ref, region)
        if model := self.training.model:
            model.mark_tuned(name for name, weight in weights.items() if weight.tuned)
