"""MicroAdam's state: 4-bit codes and top-k selection over the blocks of a flat tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

LEVELS = 15
MAX_SELECTION_BLOCK = 1 << 15
"""Positions within a selection block are int16."""
_CPU_CHUNK = 1 << 18
_ACCELERATOR_CHUNK = 1 << 24


class Span(NamedTuple):
    """Consecutive blocks of one width."""

    first: int
    blocks: int
    start: int
    width: int

    @property
    def stop(self) -> int:
        return self.start + self.blocks * self.width

    def of(self, flat: Tensor) -> Tensor:
        """These blocks of a flat tensor, one to a row."""
        return flat[self.start : self.stop].view(self.blocks, self.width)


def spans(flat: Tensor, block: int) -> Iterator[Span]:
    """Cover a flat tensor with runs of whole blocks, and then the shorter last block."""
    whole, rest = divmod(len(flat), block)
    run = max(1, (_CPU_CHUNK if flat.is_cpu else _ACCELERATOR_CHUNK) // block)
    for first in range(0, whole, run):
        yield Span(first, min(run, whole - first), first * block, block)
    if rest:
        yield Span(whole, 1, whole * block, rest)


class FourBit(NamedTuple):
    """Two codes to a byte, the earlier in the high half, between each block's bf16 extremes."""

    codes: Tensor
    min_vals: Tensor
    max_vals: Tensor
    block: int

    def _grid(self, span: Span) -> tuple[Tensor, Tensor]:
        blocks = slice(span.first, span.first + span.blocks)
        low = self.min_vals[blocks, None].float()
        # By a number, CUDA would multiply by the reciprocal, and lose a bit that the kernels keep.
        return low, (self.max_vals[blocks, None].float() - low) / torch.full_like(low, LEVELS)

    def _bytes(self, span: Span) -> Tensor:
        return self.codes[span.start // 2 : (span.stop + 1) // 2]

    def decode(self, span: Span) -> Tensor:
        packed, (low, unit) = self._bytes(span), self._grid(span)
        codes = torch.stack([packed >> 4, packed & LEVELS], 1).flatten()
        codes = codes[: span.stop - span.start].view(span.blocks, span.width)
        return codes.float().mul_(unit).add_(low)

    def encode(self, span: Span, values: Tensor) -> None:
        blocks = slice(span.first, span.first + span.blocks)
        self.min_vals[blocks], self.max_vals[blocks] = values.amin(1), values.amax(1)
        low, unit = self._grid(span)
        levels = (values - low).div_(unit.masked_fill(unit == 0, math.inf)).add_(0.5)
        codes = levels.clamp_(0, LEVELS).to(torch.uint8).flatten()
        if len(codes) % 2:
            codes = pad(codes, (0, 1))
        self._bytes(span).copy_(codes[::2] << 4 | codes[1::2])


def kept(length: int, block: int, density: float) -> int:
    """How many of `length` elements are selected: the same share of each block, rounded up."""
    whole, rest = divmod(length, block)

    def share(width: int) -> int:
        # 0.07 * 100 is a little over 7 in floating point.
        return max(math.ceil(round(density * width, 9)), min(width, 1))

    return whole * share(block) + share(rest)


class Selection(NamedTuple):
    """Each block's largest entries: int16 positions in the block, and values. One step a row."""

    indices: Tensor
    values: Tensor
    block: int
    density: float

    def _entries(self, part: Tensor, row: int, span: Span) -> Tensor:
        start, stop = (kept(end, self.block, self.density) for end in (span.start, span.stop))
        return part[row, start:stop].view(span.blocks, -1)

    def read(self, row: int, span: Span) -> tuple[Tensor, Tensor]:
        """Positions and values. Positions are clamped to the block, in case a file was corrupt."""
        positions = self._entries(self.indices, row, span).long().clamp_(0, span.width - 1)
        return positions, self._entries(self.values, row, span).float()

    def select(self, row: int, span: Span, blocks: Tensor) -> Tensor:
        """Overwrite a row with the largest entries of `blocks`, and return their positions."""
        indices = self._entries(self.indices, row, span)
        positions = blocks.abs().topk(indices.shape[1], sorted=False).indices.sort().values
        indices.copy_(positions)
        self._entries(self.values, row, span).copy_(blocks.gather(1, positions))
        return positions


class MicroAdamState(NamedTuple):
    """One parameter's window of sparse gradients, and its quantised error."""

    window: Selection
    error: FourBit

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return (*self.window[:2], *self.error[:3])

    def addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, self.parts))


class MicroAdamScalars(NamedTuple):
    """The numbers of one MicroAdam step, which all of its tensors share."""

    newest: int
    """The row of the window that this step fills."""
    gains: list[tuple[float, float]]
    """For each row of the window, newest first, its weights in the two moments."""
    lr: float
    eps: float
    alpha: float
