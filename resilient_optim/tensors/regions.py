"""Which rows of a tensor lie on which rank. Nothing here communicates."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..schema.errors import UnstorableValueError
from ..schema.slots import Shape


class Region(NamedTuple):
    """The rows are cut into runs of `chunk`, of which the last ones may be short or empty."""

    rows: range
    """The run that this rank holds."""
    chunk: int
    holders: tuple[tuple[int, ...], ...]
    """For each replica of the tensor, the global rank that holds each run."""


def is_distributed(tensor: Tensor) -> bool:
    """Whether it is a DTensor, without the seconds that importing that class takes."""
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


def local_of(tensor: Any) -> Tensor:
    """The memory that this rank holds."""
    return tensor._local_tensor if is_distributed(tensor) else tensor


def region_of(tensor: Any, where: str = "A DTensor") -> Region | None:
    """None if every rank holds all of the tensor."""
    if not is_distributed(tensor):
        return None
    mesh, placements = tensor.device_mesh, tensor.placements
    cut = [axis for axis, placement in enumerate(placements) if not placement.is_replicate()]
    coordinate = mesh.get_coordinate()
    if coordinate is not None and not cut:
        return None
    if coordinate is not None and len(cut) == 1 and _is_by_rows(placements[cut[0]]):
        holders, length = _holders(mesh, cut[0]), tensor.shape[0]
        chunk = -(-length // len(holders[0]))
        rows = range(length)[chunk * coordinate[cut[0]] :][:chunk]
        if len(rows) == len(local_of(tensor)):
            return Region(rows, chunk, holders) if len(holders[0]) > 1 and length else None
    raise UnstorableValueError(
        f"{where} is placed as {tuple(placements)} on a mesh of shape {tuple(mesh.shape)}. Only "
        "rows that are cut as by torch.chunk along one axis of a mesh that includes this rank are "
        "supported, as FSDP2 and HSDP make them. For tensor parallelism, use "
        "torch.distributed.checkpoint."
    )


def _is_by_rows(placement: Any) -> bool:
    return type(placement).__name__ == "Shard" and placement.dim == 0  # not a strided subclass


@lru_cache(maxsize=16)
def _holders(mesh: Any, axis: int) -> tuple[tuple[int, ...], ...]:
    lines = mesh.mesh.movedim(axis, -1).reshape(-1, mesh.shape[axis])
    return tuple(map(tuple, lines.tolist()))


def owned_by(owner: int, shape: Shape) -> Region:
    """All the rows on one rank."""
    here = torch.distributed.get_rank() == owner
    return Region(range(shape[0] * here), shape[0], ((owner,),))


def distributed_like(param: Any, local: Tensor, shape: Shape, *, by_rows: bool) -> Tensor:
    """A DTensor on the parameter's mesh: cut as the parameter is, or else replicated."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh = param.device_mesh
    tensor = DTensor.from_local(
        local.to(param.device).contiguous(),
        mesh,
        param.placements if by_rows else [Replicate()] * mesh.ndim,
        shape=torch.Size(shape),
        stride=torch.empty(shape, device="meta").stride(),
    )
    return tensor.to(param.device)  # offloaded parameters are not on their mesh's device
