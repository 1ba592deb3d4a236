"""Decide the state of an optimizer's schedulers after a load, and the rates that go with it.

Under `"saved"` that is the saved state, rearranged for the live groups. Under `"current"` it is
where the live schedule gets to by the saved step. What a scheduler does decides how that is found:

- one that counts its own steps is replayed;
- one that is told the step, as timm's are, is told the step that gives the saved rates;
- any other keeps the saved values of whatever a step changes, with a warning if in doubt.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..migration.groups import GroupPlan, Policy
from ..migration.plan import Plan
from ..migration.remap import step_of
from ..migration.report import Change, Report
from ..schema.plain import simplify
from ..schema.snapshot import Snapshot
from ..tensors.portable import from_portable
from .extras import copied
from .replay import Path, Schedule, Waypoint, differing, grown_by, plain, put, same
from .training_state import TrainingState

MAX_REPLAY = 100_000_000
_MAX_SEARCH = 100_000
_PROBE = 1000
"""The steps for which a schedule is watched to see what changes."""
_POSITION = "last_epoch"
"""Where torch's interface has a scheduler keep its step."""


def plan_schedule(
    training: TrainingState,
    saved: Snapshot,
    plan: Plan,
    key: str,
    states: dict[str, Any],
    policy: Policy,
) -> dict[str, Any]:
    """The states to load, from the saved ones. The rates go into `plan`; nothing live changes."""
    schedule = Schedule(map(training.extras.get, states), training.optimizers[key].optimizer)
    groups, report = plan.groups[key], plan.report
    owner, sources = _scheduled_groups(groups, saved.extras[min(states)].optimizer)
    before = [
        from_portable(group.options) for group in saved.optimizers[owner or plan.paired[key]].groups
    ]
    live = schedule.live
    # The groups of other saved optimizers, which join this schedule with their own base rates.
    joining = {i: g for i, g in enumerate(groups) if g.origin and sources[i] is None}
    for index, group in joining.items():
        if "initial_lr" in live.options[index] and "lr" in group.updates:
            group.updates.setdefault("initial_lr", copied(group.updates["lr"]))
    brought = {index: group.updates for index, group in joining.items() if policy == "saved"}
    regrouping = _Regrouping(schedule, before, sources, brought)
    old = Waypoint(
        list(map(regrouping.apply, states.values(), live.states, states)),
        [
            own | (brought.get(index, {}) if at is None else before[at])
            for index, (at, own) in enumerate(zip(sources, live.options, strict=True))
        ],
    )
    title = " and ".join(f"extras[{name!r}]" for name in states)
    if policy == "saved":
        report.warnings += regrouping.doubts
    point = old
    if policy == "current" or None in sources:
        params = plan.snapshot.optimizers[key].params.values()
        search = _Search(
            schedule,
            live if policy == "current" else old,
            old,
            {index: before[at] for index, at in enumerate(sources) if at is not None},
            saved.step or 0,
            max(map(step_of, params), default=0),
        )
        generators = training.generators.state_dict()
        try:
            point = search.run()
        finally:
            training.generators.load_state_dict(generators)
        if search.doubt:
            shown = ", ".join(f"{float(rate):g}" for rate in point.rates if rate is not None)
            report.warnings.append(
                f"The rates that {title} would have reached are not certain: {search.doubt}. They "
                f"are now {shown}. If that is wrong, set them after the load"
                + (", or pass hyperparameters='saved'." if policy == "current" else ".")
            )
        for index, (group, now) in enumerate(zip(groups, point.options, strict=True)):
            was = (live if policy == "current" else old).options[index]
            moved = {k: v for k, v in now.items() if not _equal(was, k, v)}
            if index in brought:
                moved = {k: v for k, v in moved.items() if not same(was.get(k), v)}
                if "lr" in moved and group.origin:
                    report.warnings.append(
                        f"Group {index} comes from the optimizer {group.origin[0]!r}, where its "
                        f"rate was {float(was['lr']):g}. It now follows {title}, which was saved "
                        f"for {owner!r} and gives it {float(now['lr']):g}. To keep both schedules, "
                        "keep two optimizers."
                    )
            if policy == "current" or sources[index] is None:
                _update(group, moved, report)
    if policy == "current":
        progress = differing(live, point)
        changed = [path for path in search.arguments if path not in progress]
    else:
        changed = list(filter(schedule.is_argument, differing(old, live)))
    names, theirs, ours = list(states), old.values(), live.values()
    for path in changed:
        was, now = (simplify(plain(values[path])) for values in (theirs, ours))
        name = ".".join(map(str, path[1:]))
        report.hyperparameters.append(Change(names[path[0]], name, was, now, policy))
    return dict(zip(states, point.states, strict=True))


def _scheduled_groups(
    groups: Sequence[GroupPlan], key: str | None
) -> tuple[str | None, list[int | None]]:
    """Of joined optimizers, the one that a scheduler had; and each live group's index in it."""
    joined = [group.origin for group in groups if group.origin]
    if not joined:
        return None, [group.source for group in groups]
    if key not in dict(joined):
        key = min((g.source, g.origin) for g in groups if g.origin)[1][0]
    return key, [g.origin[1] if g.origin and g.origin[0] == key else None for g in groups]


def _equal(options: dict[str, Any], key: str, value: Any) -> bool:
    return key in options and plain(options[key]) == plain(value)


def _update(group: GroupPlan, options: dict[str, Any], report: Report) -> None:
    """Plan the options that the schedule sets, and report their new values as the current ones."""
    group.updates |= options
    for change in group.changes:
        if change.name in options and change in report.hyperparameters:
            at, now = report.hyperparameters.index(change), simplify(plain(options[change.name]))
            report.hyperparameters[at : at + 1] = (
                [] if same(now, change.saved) else [replace(change, current=now, used="current")]
            )


class _Regrouping:
    """Rearranges a saved state's lists by group. `sources` has each live group's saved index.

    `brought` has the saved options of the groups that had none, being another optimizer's.
    """

    def __init__(
        self,
        schedule: Schedule,
        saved: Sequence[dict[str, Any]],
        sources: Sequence[int | None],
        brought: dict[int, dict[str, Any]],
    ) -> None:
        self.sources, self.count, self.brought = list(sources), len(saved), brought
        self.options = saved, schedule.live.options
        self.functions = {
            name
            for member in schedule.members
            for name, value in getattr(member, "__dict__", {}).items()
            if isinstance(value, list) and all(map(callable, value))
        }
        self.doubts: list[str] = []

    def apply(self, saved: Any, live: Any, where: str) -> Any:
        if type(saved) is dict and isinstance(live, dict):
            theirs, ours = ({k for k in keys if str(k)[:1].isalpha()} for keys in (saved, live))
            if theirs - ours and ours - theirs:
                self.doubts.append(
                    f"{where} was saved with {min(map(str, theirs - ours))}, and has "
                    f"{min(map(str, ours - theirs))} here, so it seems to be of another class. To "
                    "go on with the live schedule, pass hyperparameters='current'."
                )
            return {k: self.apply(v, live.get(k), f"{where}.{k}") for k, v in saved.items()}
        if not (isinstance(saved, list) and isinstance(live, list)):
            return saved
        functions = where.rpartition(".")[2] in self.functions
        if not functions and any(isinstance(member, dict) for member in saved):
            if len(saved) != len(live):
                return saved
            return [self.apply(saved[i], own, f"{where}.{i}") for i, own in enumerate(live)]
        if (len(saved), len(live)) != (self.count, len(self.sources)):
            return saved
        moved = [
            own if at is None else saved[at] for at, own in zip(self.sources, live, strict=True)
        ]
        for index, options in self.brought.items():
            # A list of the groups' base rates, or of their rates.
            for key in ("lr", "initial_lr"):
                sides = zip((saved, live), self.options, strict=True)
                if key in options and all(same(v, [g.get(key) for g in gs]) for v, gs in sides):
                    moved[index] = copied(options[key])
        if (
            functions
            or len(saved) != len(live)
            or any(same(moved, other) for other in (saved, live))
            or any(map(_follows_an_option, (saved, live), self.options))
        ):
            return moved
        # The lengths may agree by chance. Whole numbers are steps, such as milestones.
        if not any(isinstance(member, float) for member in plain(saved)):
            return saved
        stays = same(saved, live)
        self.doubts.append(
            f"The groups were rearranged, and {where} has as many entries as there are groups. It "
            f"was {'not ' * stays}rearranged with them. Check whether it is a list by group."
        )
        return saved if stays else moved


def _follows_an_option(values: list[Any], groups: Sequence[dict[str, Any]]) -> bool:
    """Whether a list is one of the groups' options, or a list of rates in proportion to one."""
    values = plain(values)
    for key in groups[0]:
        column = plain([options.get(key) for options in groups])
        if all(isinstance(value, float) for value in values + column) and values[0] and column[0]:
            column = [value * values[0] / column[0] for value in column]
        if same(values, column):
            return True
    return False


class _Search:
    """Finds the point that the schedule at `live` has at the step of `saved`.

    `known` has the options of the live groups that were saved, by index. `step` is the
    checkpoint's, and `updates` the optimizer's own count.
    """

    def __init__(
        self,
        schedule: Schedule,
        live: Waypoint,
        saved: Waypoint,
        known: dict[int, dict[str, Any]],
        step: int,
        updates: int,
    ) -> None:
        self.schedule, self.live, self.saved, self.known = schedule, live, saved, known
        self.step, self.updates = step, updates or step
        self.arguments = differing(live, saved)
        """What differs, and has not been seen to be progress."""
        self.doubt = ""

    def run(self) -> Waypoint:
        if not self.schedule.harmless:
            if found := self._without_idle():
                return found
            self.doubt = (
                "it cannot be tried out on its own, so it was restored as it was saved, with the "
                "saved arguments"
            )
            pairs = zip(self.live.options, self.saved.rates, strict=True)
            return Waypoint(self.saved.states, [options | {"lr": rate} for options, rate in pairs])
        found = self._told() if self.schedule.required() else self._counted()
        return found or self._carried()

    def _without_idle(self) -> Waypoint | None:
        """Search on the others, if one that has no `step` no longer changes their rates.

        A warm-up that wraps their steps records the rates that they gave. It has ended if those
        are the groups' rates.
        """
        schedulers, saved, live = self.schedule.schedulers, self.saved.values(), self.live.values()
        stepping = [i for i, each in enumerate(schedulers) if callable(getattr(each, "step", None))]
        own = [path for path in self.arguments if path[0] not in stepping]
        records = [
            path
            for path in own
            if same(saved[path], self.saved.rates)
            and isinstance(live[path], list)
            and len(live[path]) == len(self.live.options)
        ]
        step = self._saved_position(stepping[0]) if stepping else None
        if step is None or len(records) != 1:
            return None
        counts = (plain(saved[path]) for path in own if path != records[0])
        if any(count not in (step - 1, step, step + 1) for count in counts):
            return None  # more than its count of steps differs
        others = Schedule([schedulers[i] for i in stepping], self.schedule.optimizer)
        if not others.harmless:
            return None
        options = [
            o | {"lr": lr} for o, lr in zip(self.live.options, live[records[0]], strict=True)
        ]
        start = Waypoint([self.live.states[i] for i in stepping], options)
        end = Waypoint([self.saved.states[i] for i in stepping], self.saved.options)
        search = _Search(others, start, end, self.known, self.step, self.updates)
        point, states = search.run(), copied(self.saved.states)
        for index, state in zip(stepping, point.states, strict=True):
            states[index] = state
        put(states, records[0], copied(point.rates))
        self.doubt = search.doubt
        self.arguments = [(stepping[index], *rest) for index, *rest in search.arguments]
        return Waypoint(states, point.options)

    def _saw(self, *trail: Waypoint) -> None:
        """Take note of what changes along a trail."""
        moved = {path for point in trail[1:] for path in differing(trail[0], point)}
        self.arguments = [path for path in self.arguments if path not in moved]

    def _stepped(self, point: Waypoint) -> list[Waypoint]:
        trail = [point, *self.schedule.trail(point, lambda _: self.schedule.step(), [None])]
        self._saw(*trail)
        return trail

    def _fits(self, rates: Sequence[Any], others: Sequence[Any]) -> bool:
        """Whether two lists of rates agree on the groups that were saved."""
        return all(same(rates[index], others[index]) for index in self.known)

    def _agree(self, a: Waypoint, b: Waypoint) -> bool:
        values = a.values()
        scalars = [path for path in differing(a, b) if not isinstance(values[path], list)]
        return self._fits(a.rates, b.rates) and not scalars

    def _saved_position(self, index: int) -> Any:
        values = self.saved.values().items()
        found = (value for path, value in values if (path[0], path[-1]) == (index, _POSITION))
        return next((value for value in found if isinstance(value, int | float)), None)

    # Schedulers that count their steps

    def _counted(self) -> Waypoint | None:
        schedule, live = self.schedule, self.live
        counters = grown_by(1, self._stepped(live))
        start = schedule.rewound(live, counters)
        if start and not counters:  # it may have run out
            counters = grown_by(1, self._stepped(start))
        spans = {self._span(index, counters) for index in range(len(live.states))}
        if len(spans) > 1 or not (span := spans.pop()):
            return None
        here, there = span
        if not 0 <= there <= MAX_REPLAY:
            self.doubt = f"step {there} cannot be replayed"
            return None
        if not (origin := self._origin(start, here, there)):
            return None
        point, problem = schedule.advanced(origin[0], math.floor(there - origin[1]))
        if problem:
            self.doubt = f"it fails before the saved step, {there:g}, and stops there ({problem})"
        elif there % 1:
            point = (schedule.trail(point, schedule.schedulers[0].step, [there]) or [point])[0]
        self._saw(origin[0], point)
        if blank := list(filter(self._is_blank, self.arguments)):
            self.doubt = f"something other than its steps has changed its {blank[0][-1]}"
            return None
        if len(live.states) > 1 and not self._fits(point.rates, self.saved.rates):
            self.doubt = self.doubt or "they were taken to step together, in the order of extras"
        return point

    def _span(self, index: int, counters: list[Path]) -> tuple[float, float] | None:
        """The live and the saved step of one scheduler."""
        live, saved = plain(self.live.values()), plain(self.saved.values())
        own = [path for path in counters if path[0] == index and path in live]
        shared = [path for path in own if isinstance(saved.get(path), int | float)]
        lead = next((path for path in own if path[-1] == _POSITION), None)
        if lead is None and shared:
            lead = max(shared, key=saved.__getitem__)
            later = self.schedule.advanced(self.saved, steps := max(self.updates, _PROBE))[0]
            self._saw(self.saved, later)
            # One that begins again, with each cycle, does not tell the step.
            if plain(later.values().get(lead)) not in (saved[lead] + steps, saved[lead]):
                return None
            return live[lead], saved[lead]
        if (lead := lead or next(iter(own), None)) is None:
            return None
        if (there := self._saved_position(index)) is None:
            self.doubt = f"the saved one kept no step, so the checkpoint's, {self.step}, was used"
            return live[lead], self.step
        moving = [path for path in grown_by(1, self._stepped(self.saved)) if path[0] == index]
        heir = next((path for path in moving if path[-1] == _POSITION), lead)
        if lead in saved and lead not in moving and heir in saved and heir != lead:
            # It has stopped counting, and handed over to one inside it.
            return live[lead] + live.get(heir, 0), there + saved[heir]
        halves = self.schedule.trail(self.live, self.schedule.schedulers[index].step, [0, 0.5])
        clocks = [saved.get(path) for path in grown_by(0.5, halves)]
        fraction = next((value % 1 for value in clocks if isinstance(value, float)), 0)
        return live[lead], there if there % 1 else there + fraction

    def _origin(
        self, start: Waypoint | None, here: float, there: float
    ) -> tuple[Waypoint, float] | None:
        """A point of the live schedule that is not past `there`, and its step."""
        schedule, live, saved = self.schedule, self.live, self.saved
        if here <= 0 and live is not saved:
            # Torch starts a new scheduler from the rate that an earlier one left.
            left_over = self._fits(live.rates, saved.rates) or not any(live.rates)
            return (start, 0) if start and left_over and schedule.torchs_own else (live, here)
        if start and (schedule.torchs_own or there > 0):
            reached = schedule.advanced(start, math.floor(here))[0]
            if here % 1 or self._agree(reached, live):
                return start, 0
            if schedule.torchs_own:
                if not self._fits(reached.rates, live.rates) and not self._was_told(live):
                    self.doubt = "they were not what it gives, so it was replayed from initial_lr"
                return start, 0
        if here <= there and live is not saved:
            return live, here
        if here > there and self._agree(schedule.advanced(saved, int(here - there))[0], live):
            return saved, there
        self.doubt = "it has been stepped, and cannot be taken back to its start"
        return None

    def _was_told(self, point: Waypoint) -> bool:
        """Whether it was last stepped with a fraction of an epoch."""
        halves = self.schedule.trail(point, self.schedule.schedulers[0].step, [0, 0.5])
        return any(point.values().get(path, 0) % 1 for path in grown_by(0.5, halves))

    def _is_blank(self, path: Path) -> bool:
        """Whether a live value looks like progress that has not begun."""
        value = plain(self.live.values()[path])
        blank = not value or value in (math.inf, -math.inf)
        return blank and not (self.schedule.torchs_own or self.schedule.is_argument(path))

    # Schedulers that are told the step

    def _told(self) -> Waypoint | None:
        schedule, live = self.schedule, self.live
        if len(schedule.schedulers) > 1:
            return None
        twice = schedule.trail(live, lambda t: schedule.feed(t, t), [1, 1, _PROBE, _PROBE])
        if any(map(differing, twice[::2], twice[1::2])):
            return None  # it remembers what it is given, which is a metric
        self._saw(live, *twice)
        for name in ("step_update", "step"):  # timm's have both, of which one does nothing
            tell = getattr(schedule.schedulers[0], name, None)
            if tell and any(
                rates and not math.isnan(rates[0]) for rates in self._rates(live, tell, [1])
            ):
                step = self._told_step(tell, per_update=name == "step_update")
                return next(iter(schedule.trail(live, tell, [] if step is None else [step])), None)
        return None

    def _rates(
        self, point: Waypoint, tell: Callable[[Any], object], steps: Any
    ) -> list[list[float]]:
        """The rates at each step; NaN where the call sets none."""
        groups = self.schedule.optimizer.param_groups

        def act(step: int) -> None:
            for group, rate in zip(groups, point.rates, strict=True):
                group["lr"] = rate * math.nan
            tell(step)

        return self.schedule.trail(point, act, steps, lambda: [float(g["lr"]) for g in groups])

    def _told_step(self, tell: Callable[[Any], object], *, per_update: bool) -> float | None:
        saved, values = self.saved, plain(self.saved.values())
        clocks = grown_by(1, self.schedule.trail(self.live, tell, [1, 2]))
        for step in [*map(values.get, clocks), self._saved_position(0)]:
            if isinstance(step, int | float):
                return step

        def matching(steps: Sequence[int]) -> list[int]:
            found = zip(steps, self._rates(saved, tell, steps), strict=False)
            return [step for step, rates in found if self._fits(rates, saved.rates)]

        near = [step + shift for shift in (0, -1, 1) for step in (self.updates, self.step)]
        if per_update and (steps := matching([step for step in near if step >= 0])):
            return steps[0]
        last = min(max(near) + 1, _MAX_SEARCH) if self.updates else _MAX_SEARCH
        if not (steps := matching(range(last + 1))):
            self.doubt = "it keeps no step, and none gives the saved rates"
            return None
        step = self.step if self.step in steps else steps[0]
        if last in steps and self.step == self.updates:
            # The schedule has run out. A count of updates fits too, but need not be one of epochs.
            step = max(set(range(-1, last)) - set(steps)) + 1
        outcomes = self._rates(self.live, tell, steps)
        if not all(same(rates, outcomes[0]) for rates in outcomes):
            self.doubt = (
                f"it keeps no step, and the saved rates fit several from {steps[0]} to "
                f"{steps[-1]}, of which {step} was used (call its {tell.__name__}() with yours)"
            )
        return step

    # All others

    def _carried(self) -> Waypoint:
        """The live arguments, with the saved progress and rates."""
        schedule, live, saved = self.schedule, self.live, self.saved
        groups, reachable = schedule.optimizer.param_groups, [live.rates]
        for trend in (0, 1, -1):

            def act(epoch: int, trend: int = trend) -> None:
                schedule.feed(1.0 + trend * epoch, epoch)

            for start in (live, saved):
                self._saw(start, *schedule.trail(start, act, range(1, 33)))
            reachable += schedule.trail(
                Waypoint(saved.states, live.options),
                act,
                range(1, _PROBE),
                lambda: [plain(group.get("lr")) for group in groups],
            )
        self.arguments = [path for path in self.arguments if not self._is_blank(path)]
        point, values = Waypoint(copied(live.states), copied(live.options)), saved.values()
        for own, theirs in zip(point.states, saved.states, strict=True):
            if isinstance(own, dict) and isinstance(theirs, dict) and own.keys() < theirs.keys():
                own |= theirs | own  # what it gains only once it has run
        for path in differing(live, saved):
            if path not in self.arguments:
                put(point.states, path, values[path])
        # Without a base rate, a live one that does not lead to the saved one is the user's choice.
        stepped = any(v > 0 for path, v in live.values().items() if path[-1] == _POSITION)
        chosen = bool(schedule.required()) and not stepped
        chosen &= not any(self._fits(rates, saved.rates) for rates in reachable)
        doubts = [f"its {path[-1]} has changed" for path in self.arguments]
        doubts += ["its functions may have changed"] * schedule.has_functions
        based = any(
            same(own, live.rates) and same(own, values.get(path))
            for path, own in live.values().items()
        )
        for index, options in enumerate(point.options):
            if (was := self.known.get(index)) is None:
                doubts.append("a group is new")
            elif "initial_lr" in options and was.get("initial_lr"):
                factor = float(options["initial_lr"]) / float(was["initial_lr"])
                options["lr"] = was["lr"] * factor
                doubts += ["its base rate has changed"] * (factor != 1)
            elif not same(options.get("lr"), was.get("lr")):
                doubt = f"a new rate cannot be told from its own change to {float(was['lr']):g}"
                doubts += [] if based else [doubt]
                options["lr"] = options["lr"] if chosen and not based else was["lr"]
        for path, value in point.values().items():  # its own record of the rates
            if path not in self.arguments and same(value, saved.rates):
                put(point.states, path, copied(point.rates))
        if doubts and not self.doubt:
            self.doubt = f"it cannot be replayed, and {doubts[0]}"
        return point
