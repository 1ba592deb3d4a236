"""The collectives that move tiles: into whole rows for a save, or into one tensor for a look."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...schema.snapshot import Snapshot, TensorRef
from ...tensors.grids import Span, Tile, Tiling, below, paste, shape_of, within
from ...tensors.memory import host_tensor
from ...tensors.refs import MemoryRef, region_in
from ...tensors.regions import Region
from .coordinator import Peers


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def gathered(ref: TensorRef) -> TensorRef:
    """The whole tensor. For one that is spread over ranks, all of them must ask."""
    if not isinstance(ref, MemoryRef) or ref.region is None:
        return ref
    if (grid := ref.region.grid) is None:
        whole = ref.tensor.contiguous() if ref.region.rows else ref.tensor.new_empty(ref.shape)
        dist.broadcast(_bytes(whole), ref.region.holders[0][0])
        return MemoryRef(whole)
    whole = ref.tensor.new_zeros(ref.shape, device=grid.mesh.device_type)
    paste(whole, grid.own, ref.tensor)
    for axis in grid.mesh_axes:
        dist.all_reduce(_bytes(whole), group=grid.mesh.get_group(axis))
    return MemoryRef(whole.to(ref.tensor.device))


class _Move(NamedTuple):
    tile: Tensor
    grid: Tiling
    rows: Tensor
    """Where this rank's chunk of whole rows arrives."""
    region: Region


class RowExchange:
    """A checkpoint's pieces are whole rows, so the ranks of a replica trade their tiles for rows.

    The constructor sends nothing. It gives the snapshot's tiled tensors the regions of their rows,
    and host memory that `run` fills: no more than this rank's share of each.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._moves: dict[tuple[str, ...], _Move] = {}
        for name, weight in snapshot.weights.items():
            weight.parts = self._planned((name,), weight.parts)
        for key, optimizer in snapshot.optimizers.items():
            for name, state in optimizer.params.items():
                slots = {
                    slot: replace(held, parts=self._planned((name, key, slot), held.parts))
                    for slot, held in state.slots.items()
                }
                optimizer.params[name] = replace(state, slots=slots)

    def __len__(self) -> int:
        return len(self._moves)

    def _planned(self, path: tuple[str, ...], parts: dict[str, TensorRef]) -> dict[str, TensorRef]:
        planned, region = dict(parts), None
        for part, ref in parts.items():
            held = region_in(ref)
            if not (isinstance(ref, MemoryRef) and held and held.grid and held.tile):
                continue
            if not ref.nbytes:
                planned[part] = MemoryRef(ref.tensor.new_empty(ref.shape))
                continue
            region = region or _rows_for(path[0], held.holders, ref.shape[0])
            rows = host_tensor(region.local_shape(ref.shape), ref.tensor.dtype)
            self._moves[(*path, part)] = _Move(ref.tensor, held.grid, rows, region)
            planned[part] = MemoryRef.part(rows, ref.shape, region)
            planned[part].borrowed = False
        return planned

    def keep(self, written: Iterable[TensorRef]) -> None:
        """Leave out what is written from another mesh that has a copy, or by another replica."""
        regions, rank = {id(region_in(ref)) for ref in written}, dist.get_rank()
        self._moves = {
            path: move
            for path, move in self._moves.items()
            if id(move.region) in regions and rank in move.region.holders[0]
        }

    def run(self, peers: Peers) -> None:
        """On all ranks, from the thread that trains."""
        # Under NCCL, all ranks must take part in a group's first call.
        _finish([dist.barrier(peers.group, async_op=True)], peers)
        for path in sorted(self._moves):  # one order on all ranks, whichever tensors each has
            _trade(self._moves.pop(path), peers)


def _rows_for(name: str, holders: tuple[tuple[int, ...], ...], length: int) -> Region:
    replica, rank = holders[zlib.crc32(ascii(name).encode()) % len(holders)], dist.get_rank()
    chunk = -(-length // len(replica))
    start = chunk * replica.index(rank) if rank in replica else length
    return Region(range(length)[start : start + chunk], chunk, (replica,))


def _overlap(span: Span, start: int, stop: int) -> tuple[int, int]:
    return below(span, start), below(span, stop)


def _messages(move: _Move) -> Iterator[tuple[int, Tensor, Tile]]:
    """For each rank: this one's values in its rows, and where its values lie in this one's rows."""
    region, start = move.region, move.region.rows.start
    for index, (rank, tile) in enumerate(zip(region.holders[0], move.grid.tiles(), strict=True)):
        low, high = _overlap(move.grid.own[0], index * region.chunk, (index + 1) * region.chunk)
        runs = within(tile[0], *_overlap(tile[0], start, start + len(region.rows)))
        rows = tuple(range(run.start - start, run.stop - start) for run in runs)
        yield rank, move.tile[low:high], (rows, *tile[1:])


def _finish(works: Iterable[Any], peers: Peers) -> None:
    for work in works:
        work.wait(timedelta(seconds=peers.timeout))


def _trade(move: _Move, peers: Peers) -> None:
    operations, arrivals, device = [], [], move.grid.mesh.device_type
    for rank, leaving, place in _messages(move):
        if rank == dist.get_rank():
            arrivals.append((place, leaving))
            continue
        arrivals.append((place, leaving.new_empty(shape_of(place), device=device)))
        for call, values in (dist.isend, leaving), (dist.irecv, arrivals[-1][1]):
            if values.numel():
                data = _bytes(values.to(device).contiguous())
                operations.append(dist.P2POp(call, data, rank, peers.group))
    _finish(dist.batch_isend_irecv(operations) if operations else [], peers)
    for place, values in arrivals:
        if values.numel():
            paste(move.rows, place, values)
