"""Step parameters of one shape together, as a cohort.

A model has hundreds of tensors but few shapes. With their statistics stacked, the number of
launches and collectives grows with the shapes and not with the tensors.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.update import Update
from .base import Group, ResilientOptimizer, Stepping
from .core.state import State

_ELEMENTS = 1 << 26
"""The most elements in a cohort of several tensors. Non-contiguous gradients are copied."""
_COPIED_ELEMENTS = {"cpu": 1 << 20, "accelerator": 1 << 24}
"""The same, where the step always takes a temporary of the cohort's size."""


class Cohort(NamedTuple):
    """Parameters of one group, shape, device, step count, sharding and kind of gradient."""

    group: Group
    states: list[State]
    params: list[Tensor]

    @property
    def first(self) -> State:
        """The first state. All members have its `shape`, `size`, `step`, `shard` and `clip`."""
        return self.states[0]

    def members(self) -> Iterator[tuple[State, Tensor]]:
        return zip(self.states, self.params, strict=True)

    def tensors(self, name: str) -> list[Tensor]:
        return [state.tensor(name) for state in self.states]

    def stacked(self, name: str) -> Tensor:
        """A copy of a dense slot, with a first axis over the members."""
        return torch.stack(self.tensors(name))

    def store(self, name: str, stacked: Tensor) -> None:
        tensors = self.tensors(name)
        torch._foreach_copy_(tensors, _unstacked(stacked, tensors))

    def average(self, name: str, stacked: Tensor, decay: float) -> Tensor:
        """Move a slot's running averages towards these values, and return a copy of the result."""
        # Tensor by tensor: in a stack, the last bit of a `lerp` could depend on the neighbours.
        tensors = self.tensors(name)
        torch._foreach_lerp_(tensors, _unstacked(stacked, tensors), 1 - decay)
        return torch.stack(tensors)


def _unstacked(stacked: Tensor, like: list[Tensor]) -> tuple[Tensor, ...]:
    return stacked.reshape(len(like), *like[0].shape).unbind()


class CohortOptimizer(ResilientOptimizer):
    """An optimizer that gives `update_cohort` instead of `update`."""

    applies_clipping = True

    def update_cohort(self, cohort: Cohort) -> Sequence[Update] | None:
        """Update the members at once and return nothing, or return an `elementwise` for each."""
        raise NotImplementedError

    def kinship(self, state: State) -> Hashable:
        """A further key that the members of a cohort must share. It must be equal on all ranks."""
        return None

    def takes_copies(self, state: State) -> bool:
        """Whether the step needs a temporary of this parameter's size. Such cohorts stay small."""
        return False

    def update(self, group: Group, state: State, param: Tensor) -> Update | None:
        return next(iter(self.update_cohort(Cohort(group, [state], [param])) or ()), None)

    def _updates(self, stepping: Iterable[Stepping]) -> Iterator[tuple[Group, Tensor, Update]]:
        if getattr(self.update, "__func__", None) is not CohortOptimizer.update:
            yield from super()._updates(stepping)  # a subclass wants to see each parameter
            return
        for cohort in self._cohorts(stepping):
            for param, update in zip(cohort.params, self.update_cohort(cohort) or (), strict=False):
                yield cohort.group, param, update

    def _cohorts(self, stepping: Iterable[Stepping]) -> Iterator[Cohort]:
        """Nothing here depends on a rank's own rows, so all ranks call the same collectives."""
        filling: dict[Hashable, Cohort] = {}
        for group, state, param in stepping:
            grad, ranks = param.grad, state.shard.ranks
            assert grad is not None
            form = state.shape, state.device, state.dtype, grad.dtype, grad.layout
            key = id(group), state.step, form, ranks and ranks.group, self.kinship(state)
            cohort = filling.setdefault(key, Cohort(group, [], []))
            cohort.states.append(state)
            cohort.params.append(param)
            limit = _ELEMENTS
            if self.takes_copies(state):
                limit = min(limit, _COPIED_ELEMENTS["cpu" if grad.is_cpu else "accelerator"])
            if (len(cohort.params) + 1) * state.size > limit:
                yield filling.pop(key)
        yield from filling.values()
