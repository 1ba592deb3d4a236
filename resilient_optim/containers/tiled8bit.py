"""`Tiled8bit` and `Tiled4bit`: state of a parameter whose shards cut through its blocks."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import ClassVar

import torch
from torch import Tensor

from ..schema.slots import Shape, Storage
from ..tensors.grids import Span, Tile, cut, length, paste, shape_of
from .auto8bit import Auto4bit, Auto8bit
from .base import Container, Layout

Spans = Sequence[Sequence[Span]]
"""For each axis after the first, what each shard has of it."""


def tiled(storage: Storage, spans: Spans) -> Storage:
    """The storage in which a slot of `Auto8bit` is held, where its shards have these spans."""
    cuts = json.dumps([[[(r.start, r.stop) for r in span] for span in axis] for axis in spans])
    more = ("label", f"{storage.label} by shard"), ("cuts", cuts.replace(" ", ""))
    return Storage(f"tiled{storage.label}", storage.dtype, (*storage.options, *more))


def untiled(storage: Storage) -> Storage:
    if not storage.kind.startswith("tiled"):
        return storage
    kind = storage.kind.replace("tiled", "auto")
    return Storage(kind, storage.dtype, (("code", storage.option("code")),))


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

    A part that has not the shape of the values is *stacked*: it has an axis over the shards for
    each axis of the values but the first, and is padded to the length of the widest shard's.
    A checkpoint holds such a slot as an `Auto8bit`.
    """

    kind = "tiled8bit"
    rowwise = True
    inner: ClassVar[type[Auto8bit]] = Auto8bit
    stacked: ClassVar[tuple[str, ...]] = ("scales",)

    @classmethod
    def layout(cls, storage: Storage, shape: Shape) -> Layout:
        spans = _spans(storage.option("cuts"), tuple(shape[1:]))
        widest = math.prod(max(map(length, axis)) for axis in spans)
        return {
            name: ((rows, *map(len, spans), *rest) if name in cls.stacked else tuple(shape), dtype)
            for name, ((rows, *rest), dtype) in cls.inner.layout(
                storage, (shape[0], widest)
            ).items()
        }

    @classmethod
    def shard(cls, storage: Storage, shape: Shape, parts: Mapping[str, Tensor]) -> Auto8bit:
        """A view of the parts of one shard, whose values have this shape."""
        views = {
            name: parts[name].flatten(1, len(shape))[:, : size[1]]
            for name, (size, _) in cls.inner.layout(storage, shape).items()
            if name in cls.stacked
        }
        return cls.inner(untiled(storage), shape, dict(parts) | views)

    def _shards(self) -> Iterator[tuple[list[Span | None], Auto8bit]]:
        spans = _spans(self.storage.option("cuts"), tuple(self.shape[1:]))
        for index in itertools.product(*(range(len(axis)) for axis in spans)):
            tile: Tile = tuple(axis[at] for axis, at in zip(spans, index, strict=True))
            if all(shape := (self.shape[0], *shape_of(tile))):
                place = [(range(at, at + 1),) for at in index]
                parts = {
                    name: cut(part, [None, *(place if name in self.stacked else tile)])
                    for name, part in self.parts.items()
                }
                yield [None, *tile], self.shard(self.storage, shape, parts)

    @property
    def rounds(self) -> bool:
        return True

    def decode(self) -> Tensor:
        values = self.parts["codes"].new_empty(self.shape, dtype=torch.float32)
        for tile, shard in self._shards():
            shard.parts = {name: part.contiguous() for name, part in shard.parts.items()}
            paste(values, tile, shard.decode())
        return values

    def store(self, values: Tensor, noise: Tensor | None = None) -> None:
        for tile, shard in self._shards():
            shard.store(cut(values, tile).contiguous(), None if noise is None else cut(noise, tile))
            if "codes" not in self.stacked:  # those of a strided shard are a copy
                paste(self.parts["codes"], tile, shard.parts["codes"])


class Tiled4bit(Tiled8bit):
    kind = "tiled4bit"
    inner = Auto4bit
    stacked = ("codes", "scales")
