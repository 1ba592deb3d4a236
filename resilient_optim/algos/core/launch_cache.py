"""What one step finds out about the parameters and the next may reuse, in `LaunchCache`.

That is which of them have gradients, their states, their cohorts, and those cohorts' replays. It
has no option, number or address: an optimizer's own code gives these anew at each step, for a
cohort at a time. The checks use `map`, so that no Python code runs for each parameter.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import chain, compress, repeat
from operator import attrgetter, is_, is_not
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ...kernels.replay.forms import Forms
from ...kernels.replay.recording import UpdateReplay
from ...schema.slots import KEY, STEP
from .cohort import GRAD, Cohort
from .param_names import Group
from .state import State

Member = tuple[Group, Tensor]
Stepping = tuple[Group, State, Tensor]
Method = TypeVar("Method", bound=Callable[..., Any])

_LOCAL = attrgetter("_local_tensor")
_CACHEABLE: set[Callable[..., Any]] = set()


def cacheable(method: Method) -> Method:
    """Declare that a method does nothing that a `LaunchCache` would miss.

    If it takes one parameter, steps need not call it for each. Any other replaces no tensor. The
    declaration is the function's own, so whatever replaces it is called and checked as usual.
    """
    _CACHEABLE.add(method)
    return method


def are_cacheable(*methods: Any) -> bool:
    return all(getattr(method, "__func__", None) in _CACHEABLE for method in methods)


def same(now: list[Any], then: list[Any]) -> bool:
    return len(now) == len(then) and all(map(is_, now, then))


class LaunchCache:
    """The parameters that have gradients, for as long as `is_valid`."""

    def __init__(self, optimizer: torch.optim.Optimizer, stepping: list[Stepping]) -> None:
        self.stepping = stepping
        self.groups = [group for group, _, _ in stepping]
        self.states = [state for _, state, _ in stepping]
        self.params = [param for _, _, param in stepping]
        self.checked = False
        """Whether gradients of these forms have passed `check_gradient`."""
        self.is_current = False
        """Set for the rest of a step that has found it valid, and runs only `cacheable` code."""
        self.replays: dict[str, UpdateReplay] = defaultdict(UpdateReplay)
        """By backend."""

        stepped = set(map(id, self.params))
        everyone = (param for group in optimizer.param_groups for param in group["params"])
        self._idle = [param for param in everyone if id(param) not in stepped]
        self._flats = [state.flat for state in self.states]
        self._sharded = [param for _, state, param in stepping if state.distributed]
        self._objects = [*self._objects_of(optimizer)]
        self._forms = Forms(self.params + list(map(GRAD, self.params)))
        self._parts = [part for state in self.states for part in state.parts]
        self._parts += map(_LOCAL, self._sharded)
        self._part_forms = Forms(self._parts)
        self._counters = [flat[name] for name in (STEP, KEY) for flat in self._flats]
        self._addresses = list(map(Tensor.data_ptr, self._counters))
        self._step_views = [flat[STEP].numpy() for flat in self._flats]

        self._alike: dict[Hashable, tuple[Group, Tensor, list[State]]] = {}
        for group, state, param in stepping:
            key = id(group), state.device, state.dtype
            self._alike.setdefault(key, (group, param, []))[2].append(state)
        self._cohorts: list[Cohort] = []
        self._steps: list[int] = []
        self._kin: list[Hashable] = []

    def _objects_of(self, optimizer: torch.optim.Optimizer) -> Iterator[Any]:
        groups = (chain([group], group["params"]) for group in optimizer.param_groups)
        values = chain.from_iterable(map(dict.values, self._flats))
        state, shards = optimizer.state, map(_LOCAL, self._sharded)
        return chain(state, state.values(), *groups, values, shards, [self.stepping])

    def is_valid(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether `stepping` is what the optimizer would find anew."""
        return self.is_current or (
            all(map(is_, self._objects_of(optimizer), self._objects))  # each ends in `stepping`
            and self._forms.match([*self.params, *map(GRAD, self.params)])
            and not any(map(is_not, map(GRAD, self._idle), repeat(None)))
            and list(map(Tensor.data_ptr, self._counters)) == self._addresses
        )

    def passes_checks(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether the gradients and the states are still of forms that have been checked."""
        return self.checked and self.is_valid(optimizer) and self._part_forms.match(self._parts)

    def clip(self, factor: Callable[[Group, Tensor], Tensor | None]) -> None:
        for group, param, states in self._alike.values():
            own = factor(group, param)
            for state in states:
                state.clip = own

    def advance(
        self,
        kinships: Callable[[list[State]], list[Hashable]],
        cohorts: Callable[[Iterable[Stepping]], Iterable[Cohort]],
    ) -> list[Cohort]:
        """Count a step for each parameter, and return the `cohorts` of those that are not empty."""
        steps = list(map(np.ndarray.item, self._step_views))
        regroup, self._steps = steps != self._steps, [step + 1 for step in steps]
        list(map(np.ndarray.fill, self._step_views, self._steps))
        # Autograd sees neither a replay nor a write to a DTensor's local tensor.
        torch.autograd.graph.increment_version([*self.params, *map(_LOCAL, self._sharded)])
        kin = kinships(self.states)
        if regroup or kin != self._kin:
            sizes = (state.size for state in self.states)
            self._cohorts, self._kin = list(cohorts(compress(self.stepping, sizes))), kin
        else:
            for cohort in self._cohorts:
                cohort.kept = True
        return self._cohorts
