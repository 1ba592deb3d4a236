"""Which rows of a parameter this rank holds, and the collectives that its statistics need.

An algorithm reaches them through `state.shard`. For a parameter that is not sharded that is
`WHOLE`, whose collectives return their argument, so the same code runs in one process and many.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from ..containers import Container, container_type
from ..kernels.update import working_dtype
from ..schema.errors import InvalidArgumentError
from ..schema.slots import ResolvedSlot, Role, Shape
from ..tensors.regions import (
    NOT_CHUNKED,
    PlacementError,
    RowSplit,
    is_distributed,
    local_of,
    row_split,
)


def gradient(param: Any) -> Tensor:
    """The gradient of this rank's rows. A `Partial` gradient is reduced first."""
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
    """What this rank holds of a parameter. This base class holds all of it; see `RowShard`.

    Every rank must call the collectives in the same order, even if it holds no rows.
    """

    ranks: RankGroup | None = None
    """The ranks that hold the other rows."""
    offset = 0
    """The index, in the flattened parameter, of the first element that is here."""

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's rows of something that has the parameter's first axis."""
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
        """Whether a slot is sharded with the rows. If not, every rank has all of it."""
        return False


WHOLE = Shard()


class RowShard(Shard):
    """One of the chunks of rows that `torch.chunk` makes. The last ones may be short or empty."""

    ranks: RankGroup

    def __init__(self, param: Any, split: RowSplit) -> None:
        self.mesh, self.placements, self.length = param.device_mesh, param.placements, len(param)
        self.ranks = RankGroup(self.mesh.get_group(split.mesh_axis), self.mesh.device_type)
        self.chunk, self.start, self.stop = split.chunk, split.rows.start, split.rows.stop
        self.offset = self.start * math.prod(param.shape[1:])

    def cut(self, whole: Tensor) -> Tensor:
        return whole[self.start : self.stop]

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

    def cuts(self, slot: ResolvedSlot) -> bool:
        axes = () if slot.axes == "opaque" else slot.axes
        follows = axes[:1] == (0,) and slot.shape[0] == self.length
        # Births are replicated: they are small, and a block that spans ranks needs them all.
        return follows and slot.role is not Role.BIRTH and container_type(slot.storage).rowwise

    def local_shape(self, shape: Shape) -> Shape:
        return (self.stop - self.start, *shape[1:])

    def matches(self, tensor: Any) -> bool:
        """Whether a DTensor has the parameter's mesh and placements."""
        return (tensor.device_mesh, tensor.placements) == (self.mesh, self.placements)

    def take(self, whole: Container) -> Container:
        """This rank's rows of a container whose parts are DTensors, or whole plain tensors."""
        parts = {
            name: local_of(part) if is_distributed(part) else self.cut(part).clone()
            for name, part in whole.parts.items()
        }
        return type(whole)(whole.storage, self.local_shape(whole.shape), parts)


def shard_of(param: Any, label: str = "a parameter") -> Shard:
    """How a parameter is sharded. Raises unless that is by one `Shard(0)` among `Replicate()`s."""
    if getattr(param, "_fsdp_flattened", False) or getattr(param, "_is_flat_param", False):
        raise InvalidArgumentError(
            f"{label} was flattened by FullyShardedDataParallel, which hides its rows. Use "
            "torch.distributed.fsdp.fully_shard (FSDP2) instead."
        )
    if not is_distributed(param):
        return WHOLE
    try:
        split = row_split(param)
    except PlacementError as error:
        raise InvalidArgumentError(f"{label} {error}.") from None
    if param.requires_grad and hasattr(local_of(param), "__tensor_flatten__"):
        raise InvalidArgumentError(
            f"{label} is sharded as {type(local_of(param)).__name__}. Shard plain tensors, or "
            "freeze it."
        )
    if split is None:
        return WHOLE
    shard = RowShard(param, split)
    # The collectives order the shards by rank, and the mesh may order them otherwise.
    if param.device_mesh.get_local_rank(split.mesh_axis) != shard.ranks.index:
        raise InvalidArgumentError(f"{label} {NOT_CHUNKED}.")
    return shard
