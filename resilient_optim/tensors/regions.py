"""Which part of a tensor is on which rank. Nothing here communicates."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..schema.errors import UnstorableValueError
from ..schema.slots import Shape
from .grids import NOT_CHUNKED, PlacementError, Tile, Tiling, grid_of, placements_like, shape_of


class Region(NamedTuple):
    """Where a tensor is: in chunks of `chunk` rows, the last ones short or empty, or in tiles."""

    rows: range
    """The chunk on this rank. It is empty, and `chunk` is 0, where there is a `tile` instead."""
    chunk: int
    holders: tuple[tuple[int, ...], ...]
    """For each replica of the tensor, the global rank that holds each chunk or tile."""
    grid: Tiling | None = None
    """That of a DTensor."""

    @property
    def tile(self) -> Tile | None:
        """What this rank holds, unless the tensor is cut into chunks of rows."""
        return self.grid.own if self.grid and not self.chunk else None

    def local_shape(self, shape: Shape) -> Shape:
        return shape_of(self.tile) if self.tile else (len(self.rows), *shape[1:])


def is_distributed(tensor: Tensor) -> bool:
    """Whether it is a DTensor. Importing that class to ask would take seconds."""
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


def local_of(tensor: Any) -> Tensor:
    """A DTensor's local tensor. A plain tensor is returned as it is."""
    if not is_distributed(tensor):
        return tensor  # type: ignore[no-any-return]
    local: Tensor = tensor._local_tensor
    if local.shape.count(0) > 1:  # FSDP2 drops the rows of a shard that has no columns
        with suppress(PlacementError):
            shape = shape_of(grid_of(tensor.device_mesh, tensor.placements, tensor.shape).own)
            return local if all(shape) else local.view(shape)
    return local


def checked_grid(tensor: Any) -> Tiling:
    """A DTensor's grid. Raises `PlacementError` unless its local tensor is this rank's tile."""
    grid = grid_of(tensor.device_mesh, tensor.placements, tensor.shape)
    if local_of(tensor).shape != shape_of(grid.own):
        raise PlacementError(NOT_CHUNKED)
    return grid


def region_of(tensor: Any, where: str = "A DTensor") -> Region | None:
    """None if every rank of its mesh holds all of the tensor."""
    try:
        return _region(checked_grid(tensor)) if is_distributed(tensor) else None
    except PlacementError as error:
        raise UnstorableValueError(f"{where} {error}.") from None


def region_like(param: Any, shape: Shape) -> Region | None:
    """The region of a part of a DTensor's state that is sharded with it."""
    return _region(grid_of(param.device_mesh, placements_like(param, shape), shape))


def _region(grid: Tiling) -> Region | None:
    if not grid.mesh_axes:
        return None
    rows = grid.own[0][0] if grid.chunk and grid.own[0] else range(0)
    return Region(rows, grid.chunk or 0, grid.holders, grid)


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
    placements = placements_like(param, shape) if by_rows else (Replicate(),) * mesh.ndim
    if by_rows and shape == param.shape and not local.numel():
        local = local.view(param._local_tensor.shape)
    spec = DTensorSpec(mesh, placements, TensorMeta(whole.shape, whole.stride(), local.dtype))
    return DTensor(local, spec, requires_grad=False)
