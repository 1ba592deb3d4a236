"""Step parameters of one shape together, as a cohort.

A model has hundreds of tensors but few shapes. With their statistics stacked, the number of
launches and collectives grows with the shapes and not with the tensors.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence

from torch import Tensor

from ..kernels.update import Update
from .base import Group, ResilientOptimizer, Stepping, cohort_key
from .core.cohort import Cohort as Cohort
from .core.launch_cache import are_cacheable, cacheable
from .core.state import State

_ELEMENTS = 1 << 26
"""The most elements in a cohort of several tensors. Non-contiguous gradients are copied."""
_COPIED_ELEMENTS = {"cpu": 1 << 20, "accelerator": 1 << 24}
"""The same, where the step always takes a temporary of the cohort's size."""


class CohortOptimizer(ResilientOptimizer):
    """An optimizer that gives `update_cohort` instead of `update`."""

    applies_clipping = True

    def update_cohort(self, cohort: Cohort) -> Sequence[Update] | None:
        """Update the members at once and return nothing, or return `elementwise_cohort(...)`."""
        raise NotImplementedError

    @cacheable
    def kinship(self, state: State) -> Hashable:
        """A further key that the members of a cohort must share. It must be equal on all ranks."""
        return None

    def takes_copies(self, state: State) -> bool:
        """Whether the step needs a temporary of this parameter's size. Such cohorts stay small."""
        return False

    @cacheable
    def update(self, group: Group, state: State, param: Tensor) -> Update | None:
        return next(iter(self.update_cohort(Cohort(group, [state], [param])) or ()), None)

    def _update_together(self, cohort: Cohort) -> Sequence[Update]:
        return self.update_cohort(cohort) or ()

    def _kinships(self, states: list[State]) -> list[Hashable]:
        return [] if are_cacheable(self.kinship) else list(map(self.kinship, states))

    def _cohorts(self, stepping: Iterable[Stepping]) -> Iterator[Cohort]:
        filling: dict[Hashable, Cohort] = {}
        for group, state, param in stepping:
            ranks = state.shard.ranks
            own = state.shape, ranks and ranks.group, self.kinship(state)
            key = cohort_key(group, state, param), own
            cohort = filling.setdefault(key, Cohort(group, [], []))
            cohort.states.append(state)
            cohort.params.append(param)
            limit = _ELEMENTS
            if self.takes_copies(state):
                limit = min(limit, _COPIED_ELEMENTS["cpu" if param.is_cpu else "accelerator"])
            if (len(cohort.params) + 1) * state.size > limit:
                yield filling.pop(key)
        yield from filling.values()
