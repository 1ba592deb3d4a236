"""Which part of a parameter this rank holds, and the collectives that its statistics need.

An algorithm reaches them through `state.shard`. For a parameter that is not sharded that is
`WHOLE`, whose collectives return their argument, so the same code runs in one process and many.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from ..containers import Auto8bit, Container, Dense, Tiled8bit, container_type
from ..containers.coding import encode
from ..containers.tiled8bit import tiled, untiled
from ..kernels.update import working_dtype
from ..schema.errors import InvalidArgumentError
from ..schema.slots import BLOCK, ResolvedSlot, Role, Shape
from ..tensors import grids
from ..tensors.grids import NOT_CHUNKED, PlacementError, Tiling
from ..tensors.regions import checked_grid, distributed_like, is_distributed, local_of, region_like


def gradient(param: Any) -> Tensor:
    """The gradient of this rank's shard. A `Partial` gradient is reduced first."""
    grad = param.grad
    if grad.dtype != param.dtype and torch.float64 in (grad.dtype, param.dtype):
        grad = grad.to(working_dtype(param))  # under `grad_dtype`; the weights set the precision
    if not is_distributed(grad):
        return grad
    if grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    return grad.to_local()


class RankGroup:
    """A process group, and the device type that its collectives need, if they need one."""

    def __init__(self, group: dist.ProcessGroup, device: str | None = None) -> None:
        self.group, self.device = group, device
        self.members: list[int] = dist.get_process_group_ranks(group)
        self.index = self.members.index(dist.get_rank())

    def outgoing(self, tensor: Tensor) -> Tensor:
        # FSDP2 may keep its shards on the CPU, where NCCL cannot reach them.
        moves = self.device not in (None, tensor.device.type)
        return (tensor.to(self.device) if moves else tensor).contiguous()

    def reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        sent = self.outgoing(tensor)
        dist.all_reduce(sent, operation, self.group)
        return sent.to(tensor.device)

    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None:
        """Give contiguous tensors the values that they have on one member, in one message."""
        views = [tensor.view(-1).view(torch.uint8) for tensor in tensors]
        packed = self.outgoing(torch.cat(views))
        dist.broadcast(packed, self.members[source], self.group)
        for view, values in zip(views, packed.split([len(v) for v in views]), strict=True):
            view.copy_(values)


class Shard:
    """What this rank holds of a parameter. This base class holds all of it; see `TileShard`.

    Every rank must call the collectives in the same order, even if it holds no rows.
    """

    ranks: RankGroup | None = None
    """The ranks that hold the other rows."""
    offset = 0
    """Where its elements' indices begin, for their rounding noise: after the shards before it."""

    def cut(self, whole: Tensor, axis: int = 0) -> Tensor:
        """This rank's part of something whose first axis is that axis of the parameter."""
        return whole

    def gather(self, rows: Tensor, to: int | None = None) -> Tensor:
        """All ranks' rows, on every rank or only on the member `to`; the others get their own."""
        return rows

    def sum(self, partial: Tensor) -> Tensor:
        """The sum over the ranks. May overwrite its argument, as `max` may."""
        return partial

    def max(self, partial: Tensor) -> Tensor:
        return partial

    def mean(self, by_row: Tensor) -> Tensor:
        """The mean over all the rows, given one value for each of this rank's on the last axis."""
        return by_row.mean(-1)

    def sum_segments(self, values: Tensor, length: int, segments: int) -> Tensor:
        """Sum equal segments of a last axis of full `length`, which is sharded as the rows are."""
        return values.unflatten(-1, (segments, -1)).sum(-1)

    def cuts(self, slot: ResolvedSlot) -> bool:
        """Whether a slot is sharded with the parameter. If not, every rank has all of it."""
        return False


WHOLE = Shard()


class TileShard(Shard):
    """A shard of any placements. It has no collectives, and so suits elementwise rules alone."""

    def __init__(self, param: Any, grid: Tiling) -> None:
        self.param, self.tile, self.length = param, grid.own, len(param)
        starts, shape = (span[0].start if span else 0 for span in self.tile), param.shape
        here = grids.shape_of(self.tile)
        self.offset = sum(
            math.prod(here[:axis]) * start * math.prod(shape[axis + 1 :])
            for axis, start in enumerate(starts)
        )

    def cut(self, whole: Tensor, axis: int = 0) -> Tensor:
        return grids.cut(whole, self.tile[axis : axis + 1])

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise InvalidArgumentError(
            f"state.shard has no collectives for a parameter placed as {self.param.placements}. "
            "They need Shard(0) on one axis of the mesh, and Replicate() on the others."
        )

    gather = sum = max = mean = sum_segments = _refuse

    def cuts(self, slot: ResolvedSlot) -> bool:
        axes = () if slot.axes == "opaque" else slot.axes
        follows = axes[:1] == (0,) and slot.shape[0] == self.length
        # Births are replicated: they are small, and a block that spans ranks needs them all.
        return follows and slot.role is not Role.BIRTH and container_type(slot.storage).rowwise

    def can_cut(self, slot: ResolvedSlot) -> bool:
        suits = issubclass(container_type(slot.storage), Dense | Auto8bit | Tiled8bit)
        elementwise = suits and slot.is_elementwise(self.param.shape)
        return elementwise or not self.cuts(slot)

    def local_slot(self, slot: ResolvedSlot) -> ResolvedSlot:
        """A slot that it `cuts`, as this rank's container has it."""
        return replace(slot, shape=self._local_shape(slot.shape), storage=untiled(slot.storage))

    def _local_shape(self, shape: Shape) -> Shape:
        region = region_like(self.param, shape)
        return region.local_shape(shape) if region else shape

    def matches(self, tensor: Any) -> bool:
        """Whether a DTensor is sharded as the parameter is."""
        placements = grids.placements_like(self.param, tensor.shape)
        return (tensor.device_mesh, tensor.placements) == (self.param.device_mesh, placements)

    def take(self, whole: Container) -> Container:
        """This rank's part of a container whose parts are DTensors, or whole plain tensors."""
        shape, plain = (
            self._local_shape(whole.shape),
            not any(map(is_distributed, whole.parts.values())),
        )
        if plain and whole.height > 1:
            return Dense.of(self.cut(whole.decode()).clone())
        if plain and shape[1:] != whole.shape[1:]:
            return encode(untiled(whole.storage), grids.cut(whole.decode(), self.tile))
        parts = {
            name: local_of(part) if is_distributed(part) else self.cut(part).clone()
            for name, part in whole.parts.items()
        }
        if isinstance(whole, Tiled8bit):
            return whole.shard(whole.storage, shape, parts)
        return type(whole)(whole.storage, shape, parts)

    def distribute(self, slot: ResolvedSlot, local: Container) -> dict[str, Tensor]:
        """The parts of a slot as DTensors, which share their memory with this rank's container."""
        kind, parts = container_type(slot.storage), local.parts
        layout = kind.layout(slot.storage, slot.shape)
        if issubclass(kind, Tiled8bit):
            sizes = {name: self._local_shape(layout[name][0]) for name in kind.stacked}
            parts = parts | {name: parts[name].new_zeros(size) for name, size in sizes.items()}
            views = kind.shard(slot.storage, local.shape, parts).parts
            local.parts = views | {name: views[name].copy_(local.parts[name]) for name in sizes}
        return {
            name: distributed_like(self.param, part, layout[name][0], by_rows=True)
            for name, part in parts.items()
        }


class RowShard(TileShard):
    """One of the chunks of rows that `torch.chunk` makes. The last ones may be short or empty."""

    ranks: RankGroup

    def __init__(self, param: Any, grid: Tiling, mesh_axis: int) -> None:
        super().__init__(param, grid)
        mesh = param.device_mesh
        self.ranks = RankGroup(mesh.get_group(mesh_axis), mesh.device_type)
        self.chunk = grid.chunk or self.length
        self.start = min(self.chunk * self.ranks.index, self.length)
        self.offset = self.start * math.prod(param.shape[1:])

    def gather(self, rows: Tensor, to: int | None = None) -> Tensor:
        ranks, missing = self.ranks, self.chunk - len(rows)
        padded = torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])]) if missing else rows
        sent = ranks.outgoing(padded)
        if to not in (None, ranks.index):
            dist.gather(sent, None, ranks.members[to], ranks.group)  # type: ignore[index]
            return rows
        whole = sent.new_empty(len(ranks.members), *sent.shape)
        if to is None:
            dist.all_gather(list(whole), sent, ranks.group)
        else:
            dist.gather(sent, list(whole), ranks.members[to], ranks.group)
        return whole.flatten(0, 1)[: self.length].to(rows.device)

    def sum(self, partial: Tensor) -> Tensor:
        return self.ranks.reduce(partial, dist.ReduceOp.SUM)

    def max(self, partial: Tensor) -> Tensor:
        return self.ranks.reduce(partial, dist.ReduceOp.MAX)

    def mean(self, by_row: Tensor) -> Tensor:
        return self.sum(by_row.sum(-1)) / self.length

    def sum_segments(self, values: Tensor, length: int, segments: int) -> Tensor:
        width = length // segments
        first, before = divmod(self.start * length // self.length, width)
        padded = pad(values, (before, -(before + values.shape[-1]) % width))
        sums = padded.unflatten(-1, (padded.shape[-1] // width, width)).sum(-1)
        return self.sum(pad(sums, (first, segments - first - sums.shape[-1])))

    def can_cut(self, slot: ResolvedSlot) -> bool:
        return True


def held_as(slot: ResolvedSlot, param: Any) -> ResolvedSlot:
    """The slot in the container that the parameter's shards can hold."""
    if not (slot.storage.is_coded and is_distributed(param) and slot.shape == param.shape):
        return slot
    grid = checked_grid(param)
    if grid.mesh_axes:
        slot = replace(slot, storage=slot.storage.in_chunks(slot.shape, grid.chunk))
    if not slot.storage.is_coded or slot.storage.height > 1:
        return slot
    spans = grid.spans[1:]
    width, inner = grids.length(spans[0][0]), math.prod(param.shape[2:])
    even = tuple((range(i * width, (i + 1) * width),) for i in range(len(spans[0])))
    aligned = spans[0] == even and (len(even) == 1 or width * inner % BLOCK == 0)
    if aligned and all(len(axis) == 1 for axis in spans[1:]):
        return slot
    return replace(slot, storage=tiled(slot.storage, spans))


def shard_of(param: Any, label: str = "a parameter") -> Shard:
    """How a parameter is sharded. Raises for placements other than shards and replicas."""
    if getattr(param, "_fsdp_flattened", False) or getattr(param, "_is_flat_param", False):
        raise InvalidArgumentError(
            f"{label} was flattened by FullyShardedDataParallel, which hides its rows. Use "
            "torch.distributed.fsdp.fully_shard (FSDP2) instead."
        )
    if not is_distributed(param):
        return WHOLE
    try:
        grid = checked_grid(param)
    except PlacementError as error:
        raise InvalidArgumentError(f"{label} {error}.") from None
    if param.requires_grad and hasattr(local_of(param), "__tensor_flatten__"):
        raise InvalidArgumentError(
            f"{label} is sharded as {type(local_of(param)).__name__}. Shard plain tensors, or "
            "freeze it."
        )
    by_rows = [axis for axis, p in enumerate(param.placements) if getattr(p, "dim", None) == 0]
    if not (axes := grid.mesh_axes or by_rows[:1]):
        return WHOLE
    if grid.mesh_axes and (grid.chunk is None or axes[1:]):
        return TileShard(param, grid)
    shard = RowShard(param, grid, axes[0])
    # The collectives order the shards by rank, and the mesh may order them otherwise.
    if param.device_mesh.get_local_rank(axes[0]) != shard.ranks.index:
        raise InvalidArgumentError(f"{label} {NOT_CHUNKED}.")
    return shard
