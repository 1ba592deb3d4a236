"""Which rank holds which rows of an optimizer's state, for our optimizers and any other."""

from __future__ import annotations

import torch
from torch import Tensor

from ..containers import container_type
from ..schema.slots import PLAIN, ResolvedSlot, Shape
from ..schema.snapshot import SlotState, TensorRef
from ..tensors.refs import MemoryRef, is_whole, read_owned, rows_of, torch_dtype
from ..tensors.regions import Region, is_distributed, owned_by, region_of
from .adapters.base import Adapter


def follows_rows(adapter: Adapter, param: Tensor, slot: ResolvedSlot) -> bool:
    """Whether a slot is sharded as its parameter's rows are."""
    dense = is_distributed(param) and slot.storage != PLAIN and bool(slot.shape)
    return dense and adapter.follows_rows(param, slot)


def slot_region(adapter: Adapter, param: Tensor, slot: ResolvedSlot, shape: Shape) -> Region | None:
    """Where a slot's part of the given shape belongs; None if on every rank."""
    if slot.shape and shape and (owner := adapter.owner_of(param)) is not None:
        return owned_by(owner, shape)
    return region_of(param) if follows_rows(adapter, param, slot) else None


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


def read_region(ref: TensorRef, region: Region | None) -> MemoryRef:
    """Read this rank's rows, and no others, into memory of their own."""
    if region is None:
        return MemoryRef(read_owned(ref))
    return MemoryRef.part(read_owned(rows_of(ref, region.rows)), ref.shape, region)


def local_rows(ref: TensorRef, region: Region | None) -> Tensor:
    """This rank's rows of a tensor in memory, without keeping the others alive."""
    if region is None:
        return ref.read()
    return (read_region(ref, region) if is_whole(ref) else ref).read(region.rows)
