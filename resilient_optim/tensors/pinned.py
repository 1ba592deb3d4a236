"""Page-locked host memory, which a GPU can copy to at full speed, with little to spare."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from ..schema.slots import Shape
from ..schema.snapshot import TensorRef
from .refs import torch_dtype

_SMALLEST = 16
"""No element is wider, so none straddles two slabs."""


class PinnedTensor(TensorRef):
    """A tensor in the slabs. Where one ends, it goes on in the next."""

    staged = True

    def __init__(self, shape: Shape, dtype: str, pieces: list[Tensor]) -> None:
        self.shape, self.dtype, self.pieces = shape, dtype, pieces

    def start_copy(self, source: Tensor) -> None:
        """Wait for the source's stream before reading."""
        parts = source.reshape(-1).split([len(piece) for piece in self.pieces])
        for piece, part in zip(self.pieces, parts, strict=True):
            piece.copy_(part, non_blocking=True)

    def read(self, rows: range | None = None) -> Tensor:
        shape = self.shape if rows is None else (len(rows), *self.shape[1:])
        skip, found = 0 if rows is None else rows.start * math.prod(shape[1:]), []
        for piece in self.pieces:
            found.append(piece[max(skip, 0) : max(skip + math.prod(shape), 0)])
            skip -= len(piece)
        found = [piece for piece in found if len(piece)] or found[:1]
        return (found[0] if len(found) == 1 else torch.cat(found)).view(shape)


class PinnedPool:
    """Torch rounds each pinned allocation up to a power of two. So these are a few slabs of such
    sizes, which add up to at most 1.1 times what they hold.
    """

    def __init__(self, allocate: Callable[[int], Tensor]) -> None:
        self._allocate = allocate
        self._slabs: list[Tensor] = []
        self._placed: dict[int, PinnedTensor] = {}

    def lay_out(self, refs: Sequence[TensorRef]) -> list[PinnedTensor]:
        """Room for some tensors, none of them empty. That of the last call is used again."""
        needed, held = sum(ref.nbytes for ref in refs), sum(map(len, self._slabs))
        sizes = list(_slab_sizes(needed))
        if not needed <= held <= max(1.1 * needed, sum(sizes)):
            self.release()
            self._slabs = list(map(self._allocate, sizes))
        self._take_back()
        free, placed = list(self._slabs), self._placed
        # Wider elements go first, which aligns all without padding.
        for index, ref in sorted(enumerate(refs), key=lambda e: -torch_dtype(e[1].dtype).itemsize):
            pieces, missing = [], ref.nbytes
            while missing:
                piece, free[0] = free[0][:missing], free[0][missing:]
                pieces.append(piece.view(torch_dtype(ref.dtype)))
                missing -= len(piece)
                free = free if len(free[0]) else free[1:]
            placed[index] = PinnedTensor(tuple(ref.shape), ref.dtype, pieces)
        return [placed[index] for index in range(len(refs))]

    def _take_back(self) -> None:
        """A thread that is just ending, or a traceback, must not keep a slab alive."""
        while self._placed:
            self._placed.popitem()[1].pieces.clear()

    def release(self) -> None:
        """Unlock the memory, which torch would otherwise keep for later."""
        self._take_back()
        held, self._slabs = bool(self._slabs), []
        empty_cache = getattr(torch.accelerator, "empty_host_cache", None)
        if held and (empty_cache := empty_cache or getattr(torch._C, "_host_emptyCache", None)):
            with suppress(RuntimeError):  # from a build of torch that has no such cache
                empty_cache()


def _slab_sizes(needed: int) -> Iterator[int]:
    """The leading binary digits of the size, rounded up by at most a sixteenth."""
    unit = max(_SMALLEST, 1 << max(0, needed.bit_length() - 5))
    units = -(-needed // unit)
    return (unit << bit for bit in reversed(range(units.bit_length())) if units >> bit & 1)
