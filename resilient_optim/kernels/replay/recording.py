"""Launch the last step's kernels again, on this step's tensors and numbers.

Building a launch's table costs far more than a small tensor's arithmetic, and on a GPU more than a
large one's. So a replay keeps where in the table each input belongs. It keeps no input: every
address, number and seed is read anew, after a check that each tensor has the form it had. No Python
code runs for each tensor.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import batch, dispatch
from ..batch import Job
from ..noise import step_seed
from ..program import HEADER
from ..reduction import Reduction, Statistics
from ..update import Operand, Outer, Update, matrix_shape
from .alike import Alike, Each
from .forms import Forms

_SEED = HEADER.index("seed")


class _Inputs:
    """All that a step gives its kernels, in flat lists, and the structure that orders them."""

    def __init__(self, works: Sequence[Alike[Any]], outputs: Sequence[Tensor] = ()) -> None:
        self.singles: list[Tensor] = []
        self.stacks: list[Tensor] = []
        self.numbers: list[float] = []
        self.structure: list[Any] = []
        self._works = works
        self._layouts: list[tuple[list[tuple[str, int]], int, list[Any]]] = []
        for work in works:
            tensors, start = [self._place(work.grads)], len(self.numbers)
            if work.results is not None:
                tensors.append(self._place(work.results))
            kinds = [self._take(operand, tensors) for operand in work.operands.values()]
            if work.clip is not None:
                tensors.append(("shared", self._place(work.clip)[1]))
            tensors += map(self._place, outputs)
            self._layouts.append((tensors, start, kinds))
            self.structure += work.key, tuple(work.operands), tensors, start, kinds

    def _take(self, operand: Operand | Each, tensors: list[tuple[str, int]]) -> str | bool | None:
        """Add an operand's numbers or tensors, and return its kind."""
        if operand is None or operand is True or operand is False:
            return operand
        if type(operand) is float or not isinstance(operand, (Outer, Each, Tensor)):
            self.numbers.append(operand)
            return "number"
        if isinstance(operand, Outer):
            tensors += self._place(operand.rows), self._place(operand.columns)
            return operand.combine
        if isinstance(operand, Each) and not isinstance(operand.values[0], Tensor):
            self.numbers += operand.values
            return "numbers"
        tensors.append(self._place(operand if isinstance(operand, Tensor) else operand.values))
        return "tensor"

    def _place(self, tensors: Sequence[Tensor] | Tensor) -> tuple[str, int]:
        if isinstance(tensors, Tensor):
            self.stacks.append(tensors)
            return "stack", len(self.stacks) - 1
        self.singles += tensors
        return "single", len(self.singles) - len(tensors)

    def rows(self) -> Iterator[tuple[list[tuple[int, int]], list[int], bool]]:
        """For each member: its tensors, its places in `numbers`, and whether it has a result.

        A tensor is a place in `stacks + singles`, and the bytes from that one's address.
        """

        def cell(kind: str, place: int, member: int) -> tuple[int, int]:
            if kind == "single":
                return len(self.stacks) + place + member, 0
            stack = self.stacks[place]
            moves = kind == "stack" and stack.numel()
            return place, member * stack.stride(0) * stack.itemsize if moves else 0

        for work, (tensors, start, kinds) in zip(self._works, self._layouts, strict=True):
            numbers = []
            for each in (kind == "numbers" for kind in kinds if kind in ("number", "numbers")):
                numbers.append((start, each))
                start += len(work) if each else 1
            for member in range(len(work)):
                yield (
                    [cell(*place, member) for place in tensors],
                    [place + member * each for place, each in numbers],
                    work.results is not None,
                )


def _addresses(*lists: list[Tensor]) -> np.ndarray:
    return np.fromiter(map(Tensor.data_ptr, chain(*lists)), np.int64, sum(map(len, lists)))


def _integers(views: list[np.ndarray]) -> np.ndarray:
    return np.fromiter(map(np.ndarray.item, views), np.int64, len(views)).view(np.uint64)


class _Table:
    """A job, and which input fills each cell of its table and scalars."""

    def __init__(self, job: Job, cells: list[Any], numbers: list[list[int]]) -> None:
        self.job, self._numbers = job, np.array(numbers, np.int64).ravel()
        self._table = np.frombuffer(job.table, np.int64).reshape(len(cells), -1)
        self._tensors, self._offsets = np.array(cells, np.int64).transpose(2, 0, 1).copy()

    def has(self, addresses: np.ndarray) -> bool:
        return np.array_equal(self._table[:, len(HEADER) :], self._cells(addresses))

    def _cells(self, addresses: np.ndarray) -> np.ndarray:
        return addresses[self._tensors] + self._offsets

    def run(self, addresses: np.ndarray, numbers: np.ndarray, seeds: Any) -> None:
        self._table[:, len(HEADER) :] = self._cells(addresses)
        self._table[:, _SEED] = seeds
        if len(self._numbers):
            np.frombuffer(self.job.scalars)[:] = numbers[self._numbers]
        self.job.run()


class _Recording:
    """Jobs that have run on some inputs. `others` are the members that it cannot run again."""

    def __init__(self, inputs: _Inputs, jobs: Sequence[Job]) -> None:
        self._structure = inputs.structure
        self._written: list[Tensor] = []
        self._tables: list[tuple[_Table, np.ndarray]] = []
        rows, given = list(inputs.rows()), [*inputs.stacks, *inputs.singles]
        for job in jobs if all(tensor.layout is torch.strided for tensor in given) else ():
            cells, parts = [], len(job.written) // len(job.members)
            written: list[Tensor] = []
            for row, member in enumerate(job.members):
                (grad, *rest), _, has_result = rows[member]
                own = job.written[row * parts : (row + 1) * parts - has_result]
                start = len(given) + len(self._written) + len(written)
                cells.append([grad, *((start + i, 0) for i in range(len(own))), *rest])
                written += own
            table = _Table(job, cells, [rows[member][1] for member in job.members])
            # Other addresses are those of copies, which were made to suit the kernel.
            if table.has(_addresses(given, self._written, written)):
                self._tables.append((table, np.array(job.members)))
                self._written += written
                job.written = []
        covered = {member for table, _ in self._tables for member in table.job.members}
        self.others = [member for member in range(len(rows)) if member not in covered]
        self._forms = Forms(inputs.stacks), Forms(inputs.singles), Forms(self._written)
        self._places = _addresses(self._written)

    def run(self, inputs: _Inputs, seeds: np.ndarray | None = None) -> bool:
        """Returns False, having done nothing, if the inputs are not of the recorded forms."""
        (stacks, singles, written), places = self._forms, _addresses(self._written)
        if not (
            inputs.structure == self._structure
            and stacks.match(inputs.stacks)
            and singles.match(inputs.singles)
            and (np.array_equal(places, self._places) or written.match(self._written))
        ):
            return False
        if self._tables:
            addresses = np.concatenate([_addresses(inputs.stacks, inputs.singles), places])
            numbers = np.array(inputs.numbers, np.float64)
            for table, members in self._tables:
                table.run(addresses, numbers, 0 if seeds is None else seeds[members])
        return True


class UpdateReplay:
    """Applies updates as `dispatch.run` does, and faster if they are like the last that it had.

    Left to the caller, as `LaunchCache` does both: to increment the weights' versions, and to
    notice a weight or a slot that has another form at the same address.
    """

    _keys: list[np.ndarray]
    _steps: list[np.ndarray]
    _others: list[tuple[int, int]]

    def __init__(self) -> None:
        self._last: _Recording | None = None
        self._backend = ""

    def run(self, works: Sequence[Alike[Update]], backend: str) -> None:
        inputs = _Inputs(works)
        if self._last and backend == self._backend:
            seeds = step_seed(_integers(self._keys), _integers(self._steps)) if self._keys else None
            if self._last.run(inputs, seeds):
                dispatch.run([works[work][member] for work, member in self._others], backend)
                return
        self._last = None
        jobs = dispatch.run([update for work in works for update in work], backend)
        members = [(number, i) for number, work in enumerate(works) for i in range(len(work))]
        self._keys = [key for work in works for key, _ in work.counters]
        self._steps = [step for work in works for _, step in work.counters]
        self._last, self._backend = _Recording(inputs, jobs), backend
        self._others = [members[member] for member in self._last.others]


class ReductionReplay:
    """The same for `dispatch.reduce_alike`."""

    _job: Job

    def __init__(self) -> None:
        self._last: _Recording | None = None
        self._backend = ""

    def run(self, work: Alike[Reduction], backend: str) -> Statistics:
        if self._last and backend == self._backend:
            partials = batch.new_partials(self._job, len(work), matrix_shape(work.grads[0].shape))
            if self._last.run(_Inputs([work], partials)):
                return batch.combined(self._job, partials)
        self._last, reductions = None, list(work)
        fused = dispatch.choose(backend, reductions[0].grad.device)
        if not (done := fused and batch.reduce(fused, reductions, checked=backend == "auto")):
            return dispatch.reduce_alike(reductions, "torch")
        self._job, partials = done
        recording = _Recording(_Inputs([work], partials), [self._job])
        self._last, self._backend = None if recording.others else recording, backend
        return batch.combined(*done)
