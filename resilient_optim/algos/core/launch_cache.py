"""Reuse the last step's kernel launches, with new gradients and scalars.

Building a launch's table costs far more than a small tensor's arithmetic, and on a GPU more than a
large one's. So the tables are kept for as long as every tensor in them keeps its address. The
checks use `map`, so that no Python code runs for each parameter.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from operator import attrgetter, is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...kernels.batch import Job, scalars_of
from ...kernels.noise import step_seed
from ...kernels.program import HEADER
from ...kernels.update import Operand
from ...schema.slots import KEY, STEP
from .param_names import Group

Operands = Callable[[Group, Any], Mapping[str, Operand]]
Member = tuple[Group, Tensor]

_GRAD = attrgetter("grad")
_FORM = attrgetter("dtype", "shape")
_GRAD_FORM = attrgetter("layout", "dtype", "shape", "device")


class _StepOnlyState(NamedTuple):
    """Replaces a `State`, so that operands that read only `step` are computed once per group."""

    step: int

    def bias_correction(self, decay: float, power: float = 1.0) -> float:
        return (1 - decay**self.step) ** -power


def _same(now: Iterable[Any], then: list[Any]) -> bool:
    now = list(now)
    return len(now) == len(then) and all(map(is_, now, then))


class _Launch:
    """One cached job. Its tensors with one group and one step count share their scalars."""

    def __init__(self, job: Job, members: list[Member], state: Mapping[Tensor, Any]) -> None:
        self.job = job
        self.params = [param for _, param in members]
        self.flats = [state[param] for param in self.params]
        self.held = list(chain.from_iterable(map(dict.values, self.flats)))
        self.pinned = self.params + [value for value in self.held if isinstance(value, Tensor)]
        self.addresses = list(map(Tensor.data_ptr, self.pinned))
        self.forms = list(map(_FORM, self.params))
        self.grad_forms = list(map(_GRAD_FORM, map(_GRAD, self.params)))
        self.counters = [flat[STEP].numpy() for flat in self.flats]
        self.keys = [flat[KEY].numpy() for flat in self.flats]
        self.steps = list(map(np.ndarray.item, self.counters))

        labels = [(id(group), step) for (group, _), step in zip(members, self.steps, strict=True)]
        examples = {label: row for row, label in enumerate(labels)}
        numbers = {label: number for number, label in enumerate(examples)}
        self.cohorts = [(members[row][0], row) for row in examples.values()]
        self.cohort_of = np.array([numbers[label] for label in labels])
        self.table = np.frombuffer(job.table, np.int64).reshape(len(members), -1)

    def is_in_place(self) -> bool:
        grads = list(map(_GRAD, self.params))
        return (
            _same(chain.from_iterable(map(dict.values, self.flats)), self.held)
            and list(map(Tensor.data_ptr, self.pinned)) == self.addresses
            and list(map(np.ndarray.item, self.counters)) == self.steps
            and list(map(_FORM, self.params)) == self.forms
            and set(map(type, grads)) == {Tensor}
            and list(map(_GRAD_FORM, grads)) == self.grad_forms
            and all(map(Tensor.is_contiguous, self.params + grads))
        )

    def scalars(self, operands: Operands) -> list[list[float]] | None:
        """The next step's scalars by group and step count; None if the kernel needs more."""
        try:
            given = [
                operands(group, _StepOnlyState(self.steps[row] + 1)) for group, row in self.cohorts
            ]
        except AttributeError:  # they depend on more of a parameter's state than its step
            return None
        numbers = [scalars_of(values, self.job.signature.operands) for values in given]
        return None if None in numbers else numbers  # type: ignore[return-value]

    def run(self, scalars: list[list[float]]) -> None:
        steps = np.array(self.steps, np.int64) + 1
        keys = np.array(list(map(np.ndarray.item, self.keys)), np.int64)
        self.table[:, HEADER.index("seed")] = step_seed(keys.view(np.uint64), steps.view(np.uint64))
        self.table[:, len(HEADER)] = list(map(Tensor.data_ptr, map(_GRAD, self.params)))
        if scalars[0]:
            np.frombuffer(self.job.scalars)[:] = np.array(scalars)[self.cohort_of].ravel()
        self.job.run()
        self.steps = steps.tolist()
        list(map(np.ndarray.fill, self.counters, self.steps))


class LaunchCache:
    """The launches of a step that can be repeated. `others` has the parameters they leave out."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        jobs: Sequence[tuple[Job, list[Member]]],
        operands: Operands,
    ) -> None:
        launches = (
            _Launch(job, members, optimizer.state)
            for job, members in jobs
            if all(kind in ("scalar", True, False, None) for _, kind in job.signature.operands)
            and all(
                type(p) in (nn.Parameter, Tensor) and type(p.grad) is Tensor for _, p in members
            )
        )
        self._launches = [launch for launch in launches if launch.scalars(operands) is not None]
        self._outline = self._outline_of(optimizer)
        covered = {id(param) for launch in self._launches for param in launch.params}
        groups = optimizer.param_groups
        self.others = [(g, p) for g in groups for p in g["params"] if id(p) not in covered]

    @staticmethod
    def _outline_of(optimizer: torch.optim.Optimizer) -> list[Any]:
        outline: list[Any] = [*optimizer.state, *optimizer.state.values()]
        for group in optimizer.param_groups:
            outline += group, *group["params"]
        return outline

    def is_valid(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether nothing has changed but the values in tensors and the hyperparameters."""
        in_place = map(_Launch.is_in_place, self._launches)
        return _same(self._outline_of(optimizer), self._outline) and all(in_place)

    def run(self, operands: Operands) -> bool:
        """Step the cached parameters. Returns False, having changed nothing, if it cannot."""
        scalars = [launch.scalars(operands) for launch in self._launches]
        if None in scalars:
            return False
        for launch, numbers in zip(self._launches, scalars, strict=True):
            launch.run(numbers or [])
        return True
