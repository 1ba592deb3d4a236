"""`Cohort`: parameters that step together, so that no Python code runs for each of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ...containers import Dense
from ...kernels import dispatch
from ...kernels.ops import Value
from ...kernels.reduction import How, Reduction
from ...kernels.replay.alike import Alike, Stacked
from ...kernels.replay.recording import ReductionReplay, UpdateReplay
from ...kernels.update import Operand, Update, copy_rule, matrix_shape, widened
from ...schema.slots import KEY, STEP
from ...tensors.regions import is_distributed
from ..sharding import gradient
from .param_names import Group
from .state import State

GRAD = attrgetter("grad")
View = TypeVar("View")
_MANY = 32
"""From so many members on, a launch writes a slot sooner than torch's operations on lists."""
_NOTHING = torch.empty(0, device="meta")


def gradients(params: list[Tensor]) -> list[Tensor]:
    """`gradient` of each of some parameters of one dtype and sharding, with like gradients."""
    first = params[0]
    as_held = not is_distributed(first) and GRAD(first).dtype == first.dtype
    return list(map(GRAD if as_held else gradient, params))


def _average(unset: Value, new: Value, average: Value, *, decay: float) -> tuple[Value, Value]:
    # Each operation rounds once. The last bit of a `lerp` could depend on the neighbours.
    average = decay * average + (1 - decay) * new
    return average, average


class _Members(NamedTuple):
    group: Group
    states: list[State]
    params: list[Tensor]


class Cohort(_Members):
    """Parameters of one group, device, step count, sharding and kind of gradient.

    Those of a `CohortOptimizer` also have one shape.
    """

    kept = False
    """Whether it has lasted from an earlier step, so that its launches are worth recording."""

    @property
    def first(self) -> State:
        """The first state. All members have its `shape`, `size`, `step`, `shard` and `clip`."""
        return self.states[0]

    def members(self) -> Iterator[tuple[State, Tensor]]:
        return zip(self.states, self.params, strict=True)

    def gradients(self) -> list[Tensor]:
        """This rank's part of each, not yet clipped."""
        return gradients(self.params)

    def views(self, view: Callable[..., View], *arguments: Hashable) -> list[View]:
        """`view(state, *arguments)` of each member, which is worked out only once."""
        if (key := (view, arguments)) not in self._views:
            self._views[key] = [view(state, *arguments) for state in self.states]
        return list(self._views[key])

    def tensors(self, name: str) -> list[Tensor]:
        return self.views(State.tensor, name)

    def stacked(self, name: str) -> Tensor:
        """A copy of a dense slot, with a first axis over the members."""
        return torch.stack(self.tensors(name))

    def store(self, name: str, stacked: Tensor) -> None:
        tensors = self.tensors(name)
        stacked = stacked.reshape(len(tensors), *tensors[0].shape)
        if not self._launches(stacked, tensors):
            torch._foreach_copy_(tensors, stacked.unbind())
            return

        def make(member: int, values: Tensor, _: dict[str, Operand]) -> Update:
            return Update(copy_rule, Dense.of(tensors[member]), values, {}, {}, 0)

        self.run(Alike((copy_rule, name), make, stacked.contiguous(), {}))

    def average(self, name: str, stacked: Tensor, decay: float) -> Tensor:
        """Move a slot's running averages towards these values, and return a copy of the result."""
        tensors = self.tensors(name)
        stacked = stacked.reshape(len(tensors), *tensors[0].shape)
        if not self._launches(stacked, tensors):
            _, result = _average(None, stacked, self.stacked(name), decay=decay)
            self.store(name, result)
            return result
        results = torch.empty_like(stacked := stacked.contiguous())

        def make(member: int, values: Tensor, own: dict[str, Operand]) -> Update:
            slots = {"average": Dense.of(tensors[member])}
            return Update(_average, Dense.of(results[member]), values, slots, own, 0)

        self.run(Alike((_average, name), make, stacked, {"decay": decay}, results=results))
        return results

    def _launches(self, stacked: Tensor, tensors: list[Tensor]) -> bool:
        """Whether a replay serves a slot. It gives the bits of torch's operations, sooner."""
        if not self.kept or len(tensors) < _MANY:
            return False
        fused = dispatch.choose(self.group["backend"], stacked.device)
        return bool(fused) and stacked.dtype == tensors[0].dtype == torch.float32

    def reduce(
        self,
        expression: Callable[..., Value],
        grads: list[Tensor],
        operands: Stacked | None = None,
        *,
        rows: How = None,
        columns: How = None,
    ) -> tuple[Tensor, Tensor]:
        """The sums or maxima of `expression(clipped gradient, **operands)` by row and by column.

        Both have a first axis over the members. One that is not asked for is empty.
        """
        clip, backend, key = self.first.clip, self.group["backend"], (expression, rows, columns)

        def make(_: int, grad: Tensor, own: dict[str, Operand]) -> Reduction:
            return Reduction(expression, grad, own, rows, columns, clip)

        work = Alike(key, make, grads, operands or {}, clip)
        if not grads[0].numel():  # empty shards: zero changes no sum, and no maximum of squares
            zeros = widened(grads[0]).new_zeros
            height, width = matrix_shape(grads[0].shape)
            return zeros(len(grads), height), zeros(len(grads), width)
        if self.kept:
            sides = self._reductions[rows, columns].run(work, backend)
        else:
            sides = dispatch.reduce_alike(list(work), backend)
        first, second = (_NOTHING if s is None else s for s in sides)
        return first, second

    def run(self, updates: Sequence[Update]) -> None:
        """Apply updates now, so that their operands may be freed."""
        if isinstance(updates, Alike):
            self._updates[updates.key].run([updates], self.group["backend"])
        else:
            dispatch.run(updates, self.group["backend"])

    @cached_property
    def identity(self) -> object:
        """Equal to that of no other cohort, and not a reference to this one."""
        return object()

    @cached_property
    def counters(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(state.flat[KEY].numpy(), state.flat[STEP].numpy()) for state in self.states]

    @cached_property
    def _views(self) -> dict[Hashable, list[Any]]:
        return {}

    @cached_property
    def _reductions(self) -> dict[Hashable, ReductionReplay]:
        return defaultdict(ReductionReplay)

    @cached_property
    def _updates(self) -> dict[Hashable, UpdateReplay]:
        return defaultdict(UpdateReplay)
