"""Group updates by kernel, so that each kernel is launched once for all of its tensors."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ..schema.slots import BLOCK, MIN_COLUMNS
from .codecs import CODES
from .compression import MicroAdamScalars, MicroAdamState
from .program import CODECS, DENSE_CODECS, HEADER, Kinds, Signature
from .reduction import Reduction, Statistics
from .update import Encoded, Operand, Outer, Update, matrix_shape

GRAD_CODECS = {getattr(torch, name): name for name in DENSE_CODECS}


class Backend(Protocol):
    """What `cpu.backend` and `gpu.backend` offer."""

    BLOCKS_PER_UNIT: int
    """The blocks in one unit of work of an update."""
    TILE: tuple[int, int]
    """A reduction's unit of work, in rows and columns."""

    def trusts(self, signature: Signature, scalars: list[float], device: torch.device) -> bool:
        """Whether `backend="auto"` may use the kernel that is generated for a signature."""

    def passes_check(self, key: Hashable, name: str, agrees: Callable[[], bool]) -> bool:
        """The same for any kernel. `agrees` compares it with the torch path, once for each key."""

    def launch(self, job: Job) -> None: ...

    def run_micro_adam(
        self, work: Tensor, states: list[MicroAdamState], scalars: MicroAdamScalars
    ) -> None:
        """Turn each row of `work` from a gradient into the change of the weights."""

    def combine(self, partials: Tensor, how: str) -> Tensor:
        """Reduce the middle one of three axes."""


class Job:
    """One launch: a row of `table` (see `program.HEADER`) and one of `scalars` for each tensor."""

    def __init__(self, backend: Backend, signature: Signature, device: torch.device) -> None:
        self.backend, self.signature, self.device = backend, signature, device
        self.units = 0
        self.table = array("q")
        self.scalars = array("d")
        self.alive: list[Tensor] = []
        self.written: list[Tensor] = []
        self.members: list[int] = []
        """For each row, the position of its update in the batch."""

    def add(
        self,
        geometry: tuple[int, int],
        tensors: list[Tensor],
        scalars: Sequence[float] = (),
        seed: int = 0,
        offset: int = 0,
        band: int = 0,
    ) -> None:
        rows, columns = geometry
        begin = self.units
        if self.signature.reduces:
            bands, stripes = _tiles(self.backend, geometry)
            self.units += bands * stripes
        else:
            blocks = -(-rows * columns // band) if band else rows * -(-columns // BLOCK)
            self.units -= -blocks // self.backend.BLOCKS_PER_UNIT
        self.table.extend((begin, self.units, rows, columns, seed, offset, band))
        self.table.extend(map(Tensor.data_ptr, tensors))
        self.scalars.extend(scalars)
        self.alive += tensors

    def run(self) -> None:
        self.backend.launch(self)
        self.alive.clear()
        if self.written:
            # Autograd must learn that these changed, or a stale graph would give wrong gradients.
            torch.autograd.graph.increment_version(self.written)


def _tiles(backend: Backend, geometry: tuple[int, int]) -> tuple[int, int]:
    return -(-geometry[0] // backend.TILE[0]), -(-geometry[1] // backend.TILE[1])


class Batch:
    """Updates that are queued for `run`. With `checked`, a kernel must pass a check first."""

    def __init__(self, checked: bool) -> None:
        self.jobs: dict[tuple[Signature, torch.device], Job] = {}
        self._checked = checked

    def add(self, backend: Backend, update: Update, position: int) -> bool:
        """Queue an update. Returns False if no kernel covers it."""
        grad, stored = update.grad, [*update.states.values(), update.weight]
        codecs = [item.codec for item in stored]
        if not _is_plain(grad) or not CODECS.issuperset(codecs):
            return False
        device, shape = grad.device, grad.shape
        written = [part for item in stored for part in item.parts.values()]
        # A kernel checks no bounds, so any mismatch is left to the torch path to handle or refuse.
        if any(i.shape != shape for i in stored) or any(p.device != device for p in written):
            return False
        kinds, scalars, inputs = _operands(update.operands, grad)
        if (blocks := _blocks(update, stored)) is None:
            return False
        geometry, band = blocks
        states = tuple(zip(update.states, codecs, strict=False))
        clip = _clip(update)
        forms = codecs[-1], GRAD_CODECS[grad.dtype], states, kinds
        signature = Signature(update.rule, *forms, clips=bool(clip), banded=band > 0)
        key = signature, device
        job = self.jobs.get(key)
        if job is None:
            if self._checked and not backend.trusts(signature, scalars, device):
                return False
            job = self.jobs[key] = Job(backend, signature, device)

        tensors = [grad, *written, *inputs, *clip]
        if all(map(Tensor.is_contiguous, tensors)):
            job.add(geometry, tensors, scalars, update.seed, update.offset, band)
            job.written += written
            job.members.append(position)
            return True
        # Non-contiguous tensors are updated now, through copies that are then freed.
        copies = [tensor.contiguous() for tensor in tensors]
        job = Job(backend, signature, device)
        job.add(geometry, copies, scalars, update.seed, update.offset, band)
        job.written += copies[1 : 1 + len(written)]
        job.run()
        for tensor, copy in zip(written, job.written, strict=True):
            if copy is not tensor:
                tensor.copy_(copy)
        return True

    def run(self) -> list[Job]:
        jobs = [job for job in self.jobs.values() if job.members]
        for job in jobs:
            job.run()
        return jobs


def _blocks(update: Update, stored: list[Encoded]) -> tuple[tuple[int, int], int] | None:
    """The matrix that a kernel walks, and the elements in a band if it has to know of bands."""
    shape, size = update.grad.shape, update.grad.numel()
    heights = {item.height for item in stored if item.codec in CODES}
    by_rows = any(isinstance(operand, Outer) for operand in update.operands.values()) or any(
        item.codec == "bits" for item in stored
    )
    if not (heights or by_rows):  # short rows would waste the vectors
        return (1, size), 0
    if not heights and len(shape) > 1 and size // shape[0] < MIN_COLUMNS:
        heights = {BLOCK // (size // shape[0])}
    if heights <= {1} or (len(shape) == 1 and heights == {BLOCK}):
        return matrix_shape(shape), 0
    if len(heights) > 1 or (by_rows and len(shape) == 1):
        return None
    band = heights.pop() * size // shape[0]
    if by_rows or size % band:
        return (shape[0], size // shape[0]), band
    return (size // band, band), 0


def reduce(
    backend: Backend, reductions: Sequence[Reduction], checked: bool
) -> tuple[Job, list[Tensor]] | None:
    """Reduce tile by tile, for `combined` to finish. Returns None if no kernel covers this."""
    first = reductions[0]
    grad, hows = first.grad, (first.rows, first.columns)
    if not _is_plain(grad):
        return None
    described = [_operands(reduction.operands, grad) for reduction in reductions]
    kinds, scalars, _ = described[0]
    # A kernel checks no bounds, so all members must have one shape, dtype and device.
    forms = {
        (r.expression, r.grad.shape, r.grad.dtype, r.grad.device, r.clip is None)
        for r in reductions
    }
    if len(forms) > 1 or any(own != kinds for own, _, _ in described):
        return None
    signature = Signature(
        first.expression, "", GRAD_CODECS[grad.dtype], (), kinds, hows, clips=first.clip is not None
    )
    if checked and not backend.trusts(signature, scalars, grad.device):
        return None
    geometry = matrix_shape(grad.shape)
    job = Job(backend, signature, grad.device)
    partials = new_partials(job, len(reductions), geometry)
    for reduction, (_, scalars, inputs), *outputs in zip(
        reductions, described, *partials, strict=True
    ):
        tensors = [tensor.contiguous() for tensor in (reduction.grad, *inputs)]
        job.add(geometry, tensors + _clip(reduction) + outputs, scalars)
    job.members += range(len(reductions))
    job.run()
    return job, partials


def total(
    backend: Backend, expression: Callable[..., Any], grads: list[Tensor], checked: bool
) -> Tensor | None:
    """The sum of `expression` over contiguous tensors of one dtype and device, in one launch."""
    signature = Signature(expression, "", GRAD_CODECS[grads[0].dtype], reduces=("sum", None))
    job = Job(backend, signature, grads[0].device)
    if checked and not backend.trusts(signature, [], job.device):
        return None
    sizes = np.fromiter(map(Tensor.numel, grads), np.int64, len(grads))
    starts = np.fromiter(map(Tensor.data_ptr, grads), np.int64, len(grads))
    # Each tensor is a matrix as wide as a tile, and then a shorter row.
    (height, width), ones = backend.TILE, np.ones_like(sizes)
    whole, rest = np.divmod(sizes, width)
    rows, columns = np.append(whole, ones * (rest > 0)), np.append(ones * width, rest)
    starts = np.append(starts, starts + whole * (width * grads[0].itemsize))
    tiles = -(-rows // height)
    job.units, ends = int(tiles.sum()), tiles.cumsum()
    partials = torch.empty(1, int(rows.sum()), 1, dtype=torch.float32, device=job.device)
    header = {"begin": ends - tiles, "end": ends, "rows": rows, "columns": columns}
    outputs = partials.data_ptr() + 4 * (rows.cumsum() - rows), 0
    cells = *(header.get(name, 0) for name in HEADER), starts, *outputs
    job.table.frombytes(
        np.stack(np.broadcast_arrays(*cells), 1, dtype=np.int64)[rows > 0].tobytes()
    )
    job.run()
    return backend.combine(partials, "sum")[0]


def new_partials(job: Job, count: int, geometry: tuple[int, int]) -> list[Tensor]:
    """Room for the tiles' results by row and by column, of `count` matrices."""
    bands, stripes = _tiles(job.backend, geometry)
    sizes = (stripes, geometry[0]), (bands, geometry[1])
    return [
        torch.empty((count, *size) if how else (count, 0), dtype=torch.float32, device=job.device)
        for how, size in zip(job.signature.reduces or (), sizes, strict=True)
    ]


def combined(job: Job, partials: list[Tensor]) -> Statistics:
    combine = job.backend.combine
    rows, columns = (
        None if how is None else part[:, 0] if part.shape[1] == 1 else combine(part, how)
        for how, part in zip(job.signature.reduces or (), partials, strict=True)
    )
    return rows, columns


def _is_plain(grad: Tensor) -> bool:
    return grad.dtype in GRAD_CODECS and grad.layout is torch.strided and grad.numel() > 0


def _operands(
    operands: Mapping[str, Operand], grad: Tensor
) -> tuple[Kinds, list[float], list[Tensor]]:
    kinds: list[tuple[str, str | bool | None]] = []
    scalars: list[float] = []
    tensors: list[Tensor] = []
    for name, operand in operands.items():
        if operand is None or isinstance(operand, bool):
            kinds.append((name, operand))
        elif isinstance(operand, (float, int)):
            kinds.append((name, "scalar"))
            scalars.append(operand)
        elif isinstance(operand, Outer):
            kinds.append((name, operand.combine))
            rows, columns = matrix_shape(grad.shape)
            tensors += (
                _fitted(operand.rows, (rows,), grad),
                _fitted(operand.columns, (columns,), grad),
            )
        else:
            kinds.append((name, "tensor"))
            tensors.append(_fitted(operand, grad.shape, grad))
    return tuple(kinds), scalars, tensors


def _clip(work: Update | Reduction) -> list[Tensor]:
    return [] if work.clip is None else [_fitted(work.clip, (), work.grad)]


def _fitted(operand: Tensor, shape: tuple[int, ...], grad: Tensor) -> Tensor:
    if operand.dtype != torch.float32 or operand.device != grad.device:
        operand = operand.to(grad.device, torch.float32)
    # `expand` checks the lengths, which a kernel cannot.
    return operand if operand.shape == shape else operand.expand(shape).contiguous()
