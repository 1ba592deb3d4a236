"""Which rank holds which part of an optimizer's state, for our optimizers and any other."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..containers import container_type
from ..schema.slots import PLAIN, ResolvedSlot, Shape
from ..schema.snapshot import SlotState, TensorRef
from ..tensors.grids import cut
from ..tensors.refs import MemoryRef, read_owned, region_in, row_chunks, rows_of, torch_dtype
from ..tensors.regions import Region, is_distributed, owned_by, region_like
from .adapters.base import Adapter

_READ_ELEMENTS = 4 << 20


def follows_rows(adapter: Adapter, param: Tensor, slot: ResolvedSlot) -> bool:
    """Whether a slot is sharded as its parameter is."""
    dense = is_distributed(param) and slot.storage != PLAIN and bool(slot.shape)
    return dense and adapter.follows_rows(param, slot)


def slot_region(adapter: Adapter, param: Tensor, slot: ResolvedSlot, shape: Shape) -> Region | None:
    """Where a slot's part of the given shape belongs; None if on every rank."""
    if shape and (owner := adapter.keeper_of(param, slot)) is not None:
        return owned_by(owner, shape)
    return region_like(param, shape) if follows_rows(adapter, param, slot) else None


def with_owner(held: SlotState, owner: int) -> SlotState:
    """A slot that one rank keeps, with that rank as the region of its parts on every rank."""
    slot = held.slot
    if slot.storage == PLAIN or not slot.shape:
        return held
    layout, parts = container_type(slot.storage).layout(slot.storage, slot.shape), {}
    for part, (shape, dtype) in layout.items():
        region = owned_by(owner, shape)
        nothing = torch.empty((0, *shape[1:]), dtype=torch_dtype(dtype), device="cpu")
        parts[part] = MemoryRef.part(
            held.parts[part].read() if region.rows else nothing, shape, region
        )
    return SlotState(slot, dict(parts))


def _holds(ref: TensorRef, region: Region) -> bool:
    """Whether `ref` is this rank's part, in memory."""
    held = region_in(ref) if isinstance(ref, MemoryRef) else None
    return held is not None and (held.rows, held.tile) == (region.rows, region.tile)


def region_chunks(ref: TensorRef, region: Region | None) -> Iterator[tuple[Any, Tensor]]:
    """This rank's part a few rows at a time, each with its index in the local tensor."""
    if region and isinstance(ref, MemoryRef) and _holds(ref, region):
        yield ..., ref.tensor
    elif not ref.shape:
        yield ..., ref.read()
    elif region is None or all(region.local_shape(ref.shape)):
        span, *others = (region and region.tile) or [
            (region.rows if region else range(ref.shape[0]),)
        ]
        done = 0
        for run in span:
            for some in row_chunks((len(run), *ref.shape[1:]), _READ_ELEMENTS):
                rows = run if some is None else run[some.start : some.stop]
                yield slice(done, done + len(rows)), cut(ref.read(rows), [None, *others])
                done += len(rows)


def read_region(ref: TensorRef, region: Region | None) -> MemoryRef:
    """Read this rank's part into memory of its own. A tile is cut from whole rows."""
    if region is None:
        return MemoryRef(read_owned(ref))
    if region.tile is None:
        return MemoryRef.part(read_owned(rows_of(ref, region.rows)), ref.shape, region)
    local = torch.empty(region.local_shape(ref.shape), dtype=torch_dtype(ref.dtype), device="cpu")
    for index, values in region_chunks(ref, region):
        local[index] = values
    return MemoryRef.part(local, ref.shape, region)


def local_rows(ref: TensorRef, region: Region | None) -> Tensor:
    """This rank's part of a tensor in memory, without keeping the others alive."""
    if region is None:
        return ref.read()
    held = ref if isinstance(ref, MemoryRef) and _holds(ref, region) else read_region(ref, region)
    return held.tensor
