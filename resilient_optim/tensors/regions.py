"""Which rows of a tensor are on which rank. Nothing here communicates."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..schema.errors import UnstorableValueError
from ..schema.slots import Shape

NOT_CHUNKED = "is not cut as torch.chunk would cut it, in the order of the ranks"


class Region(NamedTuple):
    """Where a tensor's rows are: in chunks of `chunk` rows, the last ones short or empty."""

    rows: range
    """The rows on this rank."""
    chunk: int
    holders: tuple[tuple[int, ...], ...]
    """For each replica of the tensor, the global rank that holds each chunk."""


class RowSplit(NamedTuple):
    """How a DTensor's rows are sharded: as by `torch.chunk`, along one axis of its mesh."""

    mesh_axis: int
    chunk: int
    """The number of rows on each rank, but for the last ranks, which may have fewer or none."""
    rows: range
    """The rows on this rank."""


class PlacementError(ValueError):
    """A DTensor is not sharded by rows. The message continues a sentence that names it."""


def is_distributed(tensor: Tensor) -> bool:
    """Whether it is a DTensor. Importing that class to ask would take seconds."""
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


def local_of(tensor: Any) -> Tensor:
    """A DTensor's local tensor. A plain tensor is returned as it is."""
    return tensor._local_tensor if is_distributed(tensor) else tensor


def row_split(tensor: Any) -> RowSplit | None:
    """None for a DTensor that is replicated. Raises `PlacementError` for any other placement."""
    from torch.distributed.tensor import Shard

    mesh, placements = tensor.device_mesh, tensor.placements
    sharded = {axis: p for axis, p in enumerate(placements) if not p.is_replicate()}
    # The exact type, since a strided shard may be a subclass.
    if len(sharded) > 1 or any(type(p) is not Shard or p.dim for p in sharded.values()):
        raise PlacementError(
            f"is placed as {tuple(placements)}. Only one Shard(0) and any number of Replicate() "
            "are supported, as fully_shard makes them by default"
        )
    if (coordinate := mesh.get_coordinate()) is None:
        raise PlacementError(
            "lies on a mesh that this rank is not part of. Leave it out on this rank"
        )
    if not sharded:
        return None
    (axis,), length = sharded, tensor.shape[0]
    chunk = -(-length // mesh.shape[axis])
    rows = range(length)[chunk * coordinate[axis] :][:chunk]
    if local_of(tensor).shape != (len(rows), *tensor.shape[1:]):
        raise PlacementError(NOT_CHUNKED)
    return RowSplit(axis, chunk, rows)


def region_of(tensor: Any, where: str = "A DTensor") -> Region | None:
    """None if every rank holds all of the tensor."""
    try:
        split = row_split(tensor) if is_distributed(tensor) else None
    except PlacementError as error:
        raise UnstorableValueError(
            f"{where} {error}. Its mesh has shape {tuple(tensor.device_mesh.shape)}. To save other "
            "placements, such as tensor parallelism's, use torch.distributed.checkpoint."
        ) from None
    if split is None or not split.chunk:
        return None
    holders = _holders(tensor.device_mesh, split.mesh_axis)
    return Region(split.rows, split.chunk, holders) if len(holders[0]) > 1 else None


@lru_cache(maxsize=16)
def _holders(mesh: Any, axis: int) -> tuple[tuple[int, ...], ...]:
    lines = mesh.mesh.movedim(axis, -1).reshape(-1, mesh.shape[axis])
    return tuple(map(tuple, lines.tolist()))


def owned_by(owner: int, shape: Shape) -> Region:
    """The region of a tensor that is whole on one rank, and absent from the others."""
    here = torch.distributed.get_rank() == owner
    return Region(range(shape[0] if here else 0), shape[0], ((owner,),))


def distributed_like(param: Any, local: Tensor, shape: Shape, *, by_rows: bool) -> Tensor:
    """Wrap `local` as a DTensor on the parameter's mesh: sharded as it is, or else replicated.

    `DTensor.from_local` would copy the shard of an offloaded parameter to the mesh's device.
    """
    from torch.distributed.tensor import DTensor, Replicate
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    mesh, whole = param.device_mesh, torch.empty(shape, device="meta")
    placements = param.placements if by_rows else (Replicate(),) * mesh.ndim
    spec = DTensorSpec(mesh, placements, TensorMeta(whole.shape, whole.stride(), local.dtype))
    return DTensor(local, spec, requires_grad=False)
