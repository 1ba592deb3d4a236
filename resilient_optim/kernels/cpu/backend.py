"""Gather updates by kernel, and run each kernel once over all of its tensors."""

from __future__ import annotations

from array import array
from functools import cache

import torch
from torch import Tensor

from ...schema.slots import BLOCK
from ..program import Signature, trace
from ..update import Outer, Update, matrix_shape
from .compiler import BLOCKS_PER_CLAIM, compile_kernel
from .loops import BLOCK_CODECS, DENSE_CODECS
from .threads import run_parallel

_GRAD_CODECS = {getattr(torch, name): name for name in DENSE_CODECS}
_CODECS = frozenset(DENSE_CODECS | BLOCK_CODECS)


@cache
def _kernel(signature: Signature) -> int:
    return compile_kernel(trace(signature)).address


class _Job:
    """The tables that `loops` describes, and the tensors that they point into."""

    def __init__(self, signature: Signature) -> None:
        self.kernel = _kernel(signature)
        self.blocks = 0
        self.table = array("q")
        self.scalars = array("d")
        self.alive: list[Tensor] = []
        self.written: list[Tensor] = []

    def add(
        self, geometry: tuple[int, int], update: Update, tensors: list[Tensor], scalars: list[float]
    ) -> None:
        rows, columns = geometry
        begin = self.blocks
        self.blocks += rows * -(-columns // BLOCK)
        self.table.extend((begin, self.blocks, columns, update.seed, update.offset))
        self.table.extend(map(Tensor.data_ptr, tensors))
        self.scalars.extend(scalars)
        self.alive += tensors

    def run(self) -> None:
        job = array(
            "q", [0, self.blocks, *(a.buffer_info()[0] for a in (self.table, self.scalars))]
        )
        threads = torch.get_num_threads() if self.blocks > BLOCKS_PER_CLAIM else 1
        run_parallel(self.kernel, job.buffer_info()[0], threads)
        # Autograd must learn that these changed, or a stale graph would give wrong gradients.
        torch.autograd.graph.increment_version(self.written)


class Batch:
    def __init__(self) -> None:
        self._jobs: dict[Signature, _Job] = {}

    def add(self, update: Update) -> bool:
        """Take an update, unless no kernel covers its codecs."""
        stored = [*update.states.values(), update.weight]
        codec_names = [item.codec for item in stored]
        grad_codec = _GRAD_CODECS.get(update.grad.dtype)
        if grad_codec is None or not _CODECS.issuperset(codec_names):
            return False
        size = update.grad.numel()
        if size == 0:
            return True
        geometry = matrix_shape(update.weight.shape)
        kinds, scalars, inputs = _operands(update, geometry)
        if not inputs and all(name in DENSE_CODECS for name in codec_names):
            geometry = (1, size)  # nothing depends on rows, and short ones would waste the vectors
        states = tuple(zip(update.states, codec_names, strict=False))
        signature = Signature(update.rule, codec_names[-1], grad_codec, states, kinds)
        written = [part for item in stored for part in item.parts.values()]
        tensors = [update.grad, *written, *inputs]

        if all(map(Tensor.is_contiguous, tensors)):
            job = self._jobs.get(signature) or self._jobs.setdefault(signature, _Job(signature))
            job.add(geometry, update, tensors, scalars)
            job.written += written
            return True
        # Other layouts go through row-major copies, at once, so that the copies do not pile up.
        copies = [tensor.contiguous() for tensor in tensors]
        job = _Job(signature)
        job.add(geometry, update, copies, scalars)
        job.written += copies[1 : 1 + len(written)]
        job.run()
        for tensor, copy in zip(written, job.written, strict=True):
            if copy is not tensor:
                tensor.copy_(copy)
        return True

    def run(self) -> None:
        for job in self._jobs.values():
            job.run()
        self._jobs.clear()


def _operands(
    update: Update, geometry: tuple[int, int]
) -> tuple[tuple[tuple[str, str | bool | None], ...], list[float], list[Tensor]]:
    kinds: list[tuple[str, str | bool | None]] = []
    scalars, tensors = [], []
    for name, operand in update.operands.items():
        if operand is None or isinstance(operand, bool):
            kinds.append((name, operand))
        elif isinstance(operand, float | int):
            kinds.append((name, "scalar"))
            scalars.append(operand)
        elif isinstance(operand, Outer):
            kinds.append((name, operand.combine))
            # `expand` checks the lengths, which a kernel cannot.
            tensors.append(operand.rows.float().expand(geometry[0]))
            tensors.append(operand.columns.float().expand(geometry[1]))
        else:
            kinds.append((name, "tensor"))
            tensors.append(operand.float().expand(update.weight.shape))
    return tuple(kinds), scalars, tensors
