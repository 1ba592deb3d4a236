"""Which rank holds which rows of an optimizer's state, for our optimizers and any other."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..containers import container_type
from ..schema.slots import PLAIN, ResolvedSlot, Shape
from ..schema.snapshot import SlotState, TensorRef
from ..tensors.refs import MemoryRef, is_whole, read_owned, rows_of, torch_dtype
from ..tensors.regions import Region, is_distributed, owned_by, region_of


def owner_of(optimizer: Any, param: Tensor) -> int | None:
    """The one rank that keeps a parameter's state, scalars aside; None if all do."""
    return optimizer.owner_of(param) if hasattr(optimizer, "owner_of") else None


def follows_rows(optimizer: Any, param: Tensor, slot: ResolvedSlot) -> bool:
    """Whether a slot is sharded as its parameter's rows are."""
    if not is_distributed(param) or slot.storage == PLAIN or not slot.shape:
        return False
    if hasattr(optimizer, "follows_rows"):
        return bool(optimizer.follows_rows(param, slot))
    return slot.axes[0] == 0 and slot.shape[0] == param.shape[0]


def slot_region(optimizer: Any, param: Tensor, slot: ResolvedSlot, shape: Shape) -> Region | None:
    """Where a slot's part of the given shape belongs; None if on every rank."""
    if slot.shape and shape and (owner := owner_of(optimizer, param)) is not None:
        return owned_by(owner, shape)
    return region_of(param) if follows_rows(optimizer, param, slot) else None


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
