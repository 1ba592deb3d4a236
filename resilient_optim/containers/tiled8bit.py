"""`Tiled8bit`: 8-bit state of a parameter whose shards cut through its blocks."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ..schema.slots import BLOCK, Shape, Storage
from ..tensors.grids import Span, Tile, cut, length, paste, shape_of
from .auto8bit import Auto8bit
from .base import Container, Layout

Spans = Sequence[Sequence[Span]]
"""For each axis after the first, what each shard has of it."""


def tiled(storage: Storage, spans: Spans) -> Storage:
    """The storage in which a slot of `Auto8bit` is held, where its shards have these spans."""
    cuts = json.dumps([[[(r.start, r.stop) for r in span] for span in axis] for axis in spans])
    options = (*storage.options, ("label", "8bit by shard"), ("cuts", cuts.replace(" ", "")))
    return Storage(Tiled8bit.kind, storage.dtype, options)


def untiled(storage: Storage) -> Storage:
    if storage.kind != Tiled8bit.kind:
        return storage
    return Storage(Auto8bit.kind, storage.dtype, (("code", storage.option("code")),))


@lru_cache(maxsize=256)
def _spans(cuts: str, shape: Shape) -> Spans:
    spans = [[tuple(range(*run) for run in span) for span in axis] for axis in json.loads(cuts)]
    for axis, size in zip(spans, shape, strict=True):
        runs = sorted((run.start, run.start + len(run)) for span in axis for run in span)
        if [0, *(stop for _, stop in runs)] != [*(start for start, _ in runs), size]:
            raise ValueError("its cuts do not divide its shape")
    return spans


class Tiled8bit(Container):
    """Each shard's columns are an `Auto8bit` of their own, so that a step needs no other rank.

    `scales` has an axis over the shards for each axis of the values but the first, and is padded
    to the blocks of the widest shard. A checkpoint holds such a slot as an `Auto8bit`.
    """

    kind = "tiled8bit"
    rowwise = True

    @classmethod
    def layout(cls, storage: Storage, shape: Shape) -> Layout:
        spans = _spans(storage.option("cuts"), tuple(shape[1:]))
        widest = math.prod(max(map(length, axis)) for axis in spans)
        (rows, *rest), dtype = Auto8bit.layout(storage, (shape[0], widest))["scales"]
        scales = (rows, *map(len, spans), *rest)
        return {"codes": (tuple(shape), "uint8"), "scales": (scales, dtype)}

    @staticmethod
    def shard(storage: Storage, codes: Tensor, scales: Tensor) -> Auto8bit:
        """A view of one shard's parts."""
        blocks = -(-math.prod(codes.shape[1:]) // BLOCK)
        parts = {"codes": codes, "scales": scales.flatten(1, codes.ndim)[:, :blocks]}
        return Auto8bit(untiled(storage), tuple(codes.shape), parts)

    def _shards(self) -> Iterator[tuple[list[Span | None], Auto8bit]]:
        spans = _spans(self.storage.option("cuts"), tuple(self.shape[1:]))
        for index in itertools.product(*(range(len(axis)) for axis in spans)):
            tile: Tile = tuple(axis[at] for axis, at in zip(spans, index, strict=True))
            if self.shape[0] and all(shape_of(tile)):
                codes = cut(self.parts["codes"], [None, *tile]).contiguous()
                scales = cut(self.parts["scales"], [None, *((range(at, at + 1),) for at in index)])
                yield [None, *tile], self.shard(self.storage, codes, scales)

    @property
    def rounds(self) -> bool:
        return True

    def decode(self) -> Tensor:
        values = self.parts["codes"].new_empty(self.shape, dtype=torch.float32)
        for tile, shard in self._shards():
            shard.parts["scales"] = shard.parts["scales"].contiguous()
            paste(values, tile, shard.decode())
        return values

    def store(self, values: Tensor, noise: Tensor | None = None) -> None:
        for tile, shard in self._shards():
            shard.store(cut(values, tile).contiguous(), None if noise is None else cut(noise, tile))
            paste(self.parts["codes"], tile, shard.parts["codes"])
