"""How a DTensor's placements cut it into tiles, one for each rank. Nothing here communicates."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..schema.slots import Shape

Span = tuple[range, ...]
"""Some indices of one axis, as ascending runs. Only a strided shard has more than one."""
Tile = tuple[Span, ...]

NOT_CHUNKED = "is not cut as torch.chunk would cut it, in the order of the ranks"


class PlacementError(ValueError):
    """A DTensor is placed in a way that we cannot follow. The message continues a sentence."""


class Tiling(NamedTuple):
    """The tiles of a DTensor: every combination of one span on each axis."""

    spans: tuple[tuple[Span, ...], ...]
    mesh: Any
    mesh_axes: tuple[int, ...]
    """Those that cut it. Their coordinates, in this order, count through `tiles`."""
    own: Tile
    chunk: int | None
    """The rows of a tile, if the tiles are the chunks of rows that `torch.chunk` makes."""

    def tiles(self) -> Iterator[Tile]:
        return itertools.product(*self.spans)

    @property
    def holders(self) -> tuple[tuple[int, ...], ...]:
        """For each replica, the global rank that holds each tile."""
        return _holders(self.mesh, self.mesh_axes)


def length(span: Span) -> int:
    return sum(map(len, span))


def shape_of(tile: Tile) -> Shape:
    return tuple(map(length, tile))


def within(span: Span, start: int, stop: int) -> Span:
    """The indices from the span's `start`-th to its `stop`-th."""
    runs, passed = [], 0
    for run in span:
        runs.append(run[max(start - passed, 0) : max(stop - passed, 0)])
        passed += len(run)
    return tuple(filter(None, runs))


def below(span: Span, index: int) -> int:
    """How many of the span's indices are less than this one."""
    return sum(min(max(index - run.start, 0), len(run)) for run in span)


def cut(whole: Tensor, tile: Sequence[Span | None]) -> Tensor:
    """A tile's values, as a view unless it is strided. None stands for a whole axis."""
    for axis, span in enumerate(tile):
        if span is not None:
            runs = [whole.narrow(axis, run.start, len(run)) for run in span or (range(0),)]
            whole = torch.cat(runs, axis) if runs[1:] else runs[0]
    return whole


def paste(whole: Tensor, tile: Sequence[Span | None], values: Tensor, axis: int = 0) -> None:
    """The reverse of `cut`."""
    if axis == len(tile):
        whole.copy_(values)
    elif (span := tile[axis]) is None:
        paste(whole, tile, values, axis + 1)
    elif span:
        for run, part in zip(span, values.split(list(map(len, span)), axis), strict=True):
            paste(whole.narrow(axis, run.start, len(run)), tile, part, axis + 1)


def grid_of(mesh: Any, placements: Sequence[Any], shape: Shape) -> Tiling:
    """Raises `PlacementError` unless the placements are `Shard`s, strided or not, and replicas."""
    if (coordinate := mesh.get_coordinate()) is None:
        raise PlacementError(
            "lies on a mesh that this rank is not part of. Leave it out on this rank"
        )
    return _grid(mesh, tuple(placements), tuple(shape), tuple(coordinate))._replace(mesh=mesh)


@lru_cache(maxsize=1024)
def _grid(mesh: Any, placements: tuple[Any, ...], shape: Shape, coordinate: Shape) -> Tiling:
    cuts = _cuts(mesh, placements)
    spans: list[tuple[Span, ...]] = [((range(size),) if size else (),) for size in shape]
    own = [0] * len(shape)
    for axis, mesh_axis, sections in cuts:
        size = mesh.shape[mesh_axis]
        spans[axis] = tuple(
            sum((_chunk(_chunk(span, sections, s), size, index) for s in range(sections)), ())
            for span in spans[axis]
            for index in range(size)
        )
        own[axis] = own[axis] * size + coordinate[mesh_axis]
    tile = tuple(each[index] for each, index in zip(spans, own, strict=True))
    rows, chunk = spans[0] if cuts else (), None
    if rows and cuts[-1][0] == 0:
        even = tuple(_chunk((range(shape[0]),), len(rows), index) for index in range(len(rows)))
        chunk = length(rows[0]) if rows == even else None
    return Tiling(tuple(spans), mesh, tuple(mesh_axis for _, mesh_axis, _ in cuts), tile, chunk)


def _cuts(mesh: Any, placements: Sequence[Any]) -> list[tuple[int, int, int]]:
    """Each cut's axis, mesh axis and number of sections, in the order in which they are made."""
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    if not all(type(p) in (Shard, _StridedShard) or p.is_replicate() for p in placements):
        raise PlacementError(
            f"is placed as {tuple(placements)}. Only Shard() and Replicate() are supported, so "
            "redistribute it"
        )
    sharded = [
        (a, p) for a, p in enumerate(placements) if not p.is_replicate() and mesh.size(a) > 1
    ]
    first, last = [], []
    for mesh_axis, placement in sharded:
        axis, sections = placement.dim, getattr(placement, "split_factor", 1)
        later = math.prod(mesh.size(a) for a, p in sharded if a > mesh_axis and p.dim == axis)
        if sections == later > 1:  # FSDP2's way to say that it cuts what later mesh axes have cut
            last.append((axis, mesh_axis, 1))
        else:
            first.append((axis, mesh_axis, sections))
    return sorted(first + last[::-1], key=lambda found: found[0])


def placements_like(param: Any, shape: Shape) -> tuple[Any, ...]:
    """The parameter's placements for a part of its state, which may lack or shorten some axes."""
    from torch.distributed.tensor import Replicate, Shard

    strided = {a for _, a, sections in _cuts(param.device_mesh, param.placements) if sections > 1}

    def like(mesh_axis: int, placement: Any) -> Any:
        axis = getattr(placement, "dim", len(shape))
        if axis < len(shape) and shape[axis] == param.shape[axis]:
            return placement
        if axis >= len(shape) or shape[axis] == 1:
            return Replicate()
        return Shard(axis) if mesh_axis in strided else placement

    return tuple(itertools.starmap(like, enumerate(param.placements)))


def _chunk(span: Span, chunks: int, index: int) -> Span:
    size = -(-length(span) // chunks)
    return within(span, size * index, size * (index + 1))


@lru_cache(maxsize=64)
def _holders(mesh: Any, axes: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    ranks = mesh.mesh.movedim(axes, tuple(range(-len(axes), 0)))
    return tuple(map(tuple, ranks.reshape(-1, math.prod(map(mesh.size, axes))).tolist()))
