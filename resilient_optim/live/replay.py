"""Try out an optimizer's schedulers: step them from any point, and put everything back.

The live objects are stepped, not copies: a schedule's functions may refer to the scheduler, to the
optimizer, or to a whole trainer.
"""

from __future__ import annotations

import inspect
import math
import warnings
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, SequentialLR

from .adapters.base import STRUCTURE
from .adapters.choosing import unwrap
from .extras import copied, preserved, scheduler_accessor
from .interrupts import uninterrupted

Path = tuple[Any, ...]
"""Where a value is in a point's states: the scheduler's index, and then keys."""
_STRETCH = 50_000
"""The steps to take between two chances for a signal to arrive."""


class Waypoint(NamedTuple):
    """A moment in a schedule: each scheduler's state, and each group's options."""

    states: list[Any]
    options: list[dict[str, Any]]

    @property
    def rates(self) -> list[Any]:
        return [options.get("lr") for options in self.options]

    def values(self) -> dict[Path, Any]:
        """All that the states hold, the least nested first."""
        found, queue = {}, deque[tuple[Path, Any]](((i,), s) for i, s in enumerate(self.states))
        while queue:
            path, value = queue.popleft()
            if isinstance(value, dict) and value and all(isinstance(key, str) for key in value):
                queue += (((*path, key), member) for key, member in value.items())
            elif isinstance(value, list) and any(isinstance(member, dict) for member in value):
                queue += (((*path, index), member) for index, member in enumerate(value))
            else:
                found[path] = value
        return found


def plain(value: Any) -> Any:
    """Numbers, lists and dicts in place of tensors, arrays and tuples."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(member) for key, member in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple | deque) else value


def same(a: Any, b: Any) -> bool:
    """Equal, but for rounding."""
    a, b = plain(a), plain(b)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b) or (math.isnan(a) and math.isnan(b))
    return bool(a == b)


def differing(a: Waypoint, b: Waypoint) -> list[Path]:
    """What both have, with different values."""
    theirs = b.values()
    return [path for path, v in a.values().items() if path in theirs and not same(v, theirs[path])]


def grown_by(amount: float, trail: Sequence[Waypoint]) -> list[Path]:
    """The numbers that grew by `amount` between the last two points."""
    if len(trail) < 2:
        return []
    before, after = (plain(point.values()) for point in trail[-2:])
    return [
        path
        for path, value in after.items()
        if {type(value), type(before.get(path))} <= {int, float}
        and math.isclose(value - before[path], amount)
    ]


class Schedule:
    """The schedulers of one optimizer."""

    def __init__(self, schedulers: Iterable[Any], optimizer: Optimizer) -> None:
        self.schedulers, self.optimizer = list(map(_unwrapped, schedulers)), optimizer
        self._accessors = list(map(scheduler_accessor, self.schedulers))
        self.members = list(self.schedulers)
        """They, and those nested in them."""
        for member in self.members:
            for value in _held(member):
                holds = any(isinstance(held, Optimizer) for held in _held(value))
                nested = holds and hasattr(value, "state_dict")
                if nested and not any(unwrap(value) is seen for seen in [*self.members, optimizer]):
                    self.members.append(value)
        self.live = self.now()

    @property
    def torchs_own(self) -> bool:
        return all(type(each).__module__.startswith("torch.optim.") for each in self.members)

    @property
    def harmless(self) -> bool:
        """Whether they can be stepped, and have no model or optimizer state to change by that."""
        return all(
            callable(getattr(each, "step", None))
            and not isinstance(each, Optimizer | nn.Module)
            and (isinstance(each, LRScheduler) or not any(map(_is_weighty, _held(each))))
            for each in self.members
        )

    @property
    def has_functions(self) -> bool:
        """Whether part of the schedule is code that was passed in, which no state shows."""
        return any(callable(value) for each in self.members for value in _held(each))

    def is_argument(self, path: Path) -> bool:
        """Whether a constructor takes a value of this name."""
        name = str(path[-1]).lstrip("_")
        return name != "last_epoch" and any(name in _parameters(type(m)) for m in self.members)

    def required(self) -> list[str]:
        """What `step` has to be given."""
        parameters = (p for each in self.schedulers for p in _parameters(each.step).values())
        return [p.name for p in parameters if p.default is p.empty]

    def now(self) -> Waypoint:
        groups = self.optimizer.param_groups
        options = [{k: v for k, v in group.items() if k not in STRUCTURE} for group in groups]
        return Waypoint(copied([access.get() for access in self._accessors]), copied(options))

    def _load(self, states: list[Any]) -> None:
        for access, state in zip(self._accessors, copied(states), strict=True):
            access.set(state)

    def _set(self, options: list[dict[str, Any]]) -> None:
        for group, own in zip(self.optimizer.param_groups, copied(options), strict=True):
            group.update(own)

    @contextmanager
    def _trial(self) -> Iterator[None]:
        attributes = [getattr(each, "__dict__", {}) for each in [self.optimizer, *self.members]]
        changing = [*self.optimizer.param_groups, *attributes]
        with uninterrupted(), warnings.catch_warnings(), preserved(changing):
            warnings.simplefilter("ignore")
            # Some schedulers step their optimizer too, and torch's change a tensor rate in place.
            vars(self.optimizer).update(dict.fromkeys(("step", "zero_grad"), lambda *_, **__: None))
            self._set(self.live.options)
            try:
                yield
            finally:
                with suppress(Exception):
                    self._load(self.live.states)

    def step(self) -> None:
        for scheduler in self.schedulers:
            scheduler.step()

    def feed(self, metric: float, epoch: int) -> None:
        """A step with all the arguments that it takes, but for an optional epoch."""
        for scheduler in self.schedulers:
            parameters = _parameters(scheduler.step).values()
            wanted = [p.name for p in parameters if p.name != "epoch" or p.default is p.empty]
            scheduler.step(**{name: epoch if name == "epoch" else metric for name in wanted})

    def trail(
        self,
        start: Waypoint,
        act: Callable[[Any], object],
        inputs: Iterable[Any],
        look: Callable[[], Any] | None = None,
    ) -> list[Any]:
        """The point, or what `look` gives, after `act` on each input. An error ends the list."""
        found = []
        with self._trial(), suppress(Exception):
            self._load(start.states)
            self._set(start.options)
            for value in inputs:
                act(value)
                found.append((look or self.now)())
        return found

    def advanced(self, start: Waypoint, steps: int) -> tuple[Waypoint, str]:
        """The point `steps` later. If a step fails: the point before it, and the error."""
        problem, taken = "", 0

        def run(count: int) -> None:
            nonlocal problem, taken
            try:
                for taken in range(count):  # noqa: B007
                    self.step()
            except Exception as error:
                problem = f"{type(error).__name__}: {error}"
                raise

        while steps > 0 and not problem:
            reached = self.trail(start, run, [min(steps, _STRETCH)])
            if not (reached := reached or self.trail(start, run, [taken])):
                return start, problem or "it does not accept its own state"
            start, steps = reached[0], steps - _STRETCH
        return start, problem

    def rewound(self, point: Waypoint, counters: Iterable[Path]) -> Waypoint | None:
        """The start of the schedule. For any class but torch's own, this is a guess."""
        states = copied(point.states)
        for path in counters:
            put(states, path, 0)

        def restart(_: None) -> None:
            self._restore_base_rates()
            for scheduler in self.schedulers:
                self._restart(scheduler)

        return next(iter(self.trail(Waypoint(states, point.options), restart, [None])), None)

    def _restore_base_rates(self) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = copied(group.get("initial_lr", group["lr"]))

    def _restart(self, scheduler: Any) -> None:
        """Repeat what torch's constructors end with."""
        if isinstance(scheduler, SequentialLR | ChainedScheduler):
            for member in scheduler._schedulers:
                self._restart(member)
            if isinstance(scheduler, SequentialLR):
                scheduler.last_epoch = 0
                self._restore_base_rates()
                scheduler.recursive_undo()
                scheduler._schedulers[bisect_right(scheduler._milestones, 0)]._initial_step()
            scheduler._last_lr = copied([group["lr"] for group in self.optimizer.param_groups])
        elif isinstance(scheduler, LRScheduler) and hasattr(scheduler, "base_lrs"):
            scheduler.last_epoch = -1
            scheduler._initial_step()


def put(states: Any, path: Path, value: Any) -> None:
    for key in path[:-1]:
        states = states[key]
    states[path[-1]] = value


def _unwrapped(item: Any) -> Any:
    """The scheduler inside a wrapper that has no state of its own, such as Accelerate's."""
    inner = getattr(item, "scheduler", None)
    if inner is None or hasattr(item, "optimizer") or not hasattr(inner, "state_dict"):
        return item
    return inner if set(inner.state_dict()) == set(item.state_dict()) else item


def _held(item: Any) -> Iterator[Any]:
    for value in getattr(item, "__dict__", {}).values():
        members = value.values() if isinstance(value, dict) else value
        yield from members if isinstance(value, list | tuple | dict) else [value]


def _is_weighty(value: Any) -> bool:
    return isinstance(value, nn.Module) or (isinstance(value, Tensor) and value.numel() > 1)


def _parameters(function: Any) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters.items()
    return {name: p for name, p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
