"""Tell every rank what the others hold of an optimizer that is partitioned among them."""

from __future__ import annotations

import base64
from dataclasses import replace
from typing import Any

import torch

from ...live.placement import with_owner
from ...live.training_state import PARTITIONED
from ...schema.plain import from_json, to_json
from ...schema.records import slot_from_json, slot_to_json
from ...schema.snapshot import SlotState, Snapshot, TensorRef
from ...serialization.format.shard_writer import bytes_of
from ...tensors.refs import MemoryRef, torch_dtype


def _inline(ref: TensorRef) -> Any:
    return [ref.dtype, ref.shape, base64.b64encode(bytes_of(ref.read())).decode()]


def _tensor(data: Any) -> TensorRef:
    dtype, shape, text = data
    values = torch.empty(shape, dtype=torch_dtype(dtype), device="cpu")
    values.view(-1).view(torch.uint8).numpy()[:] = bytearray(base64.b64decode(text))
    return MemoryRef(values)


def own_partition(snapshot: Snapshot, rank: int) -> list[Any]:
    """The declarations of this rank's slots, with the values of scalars and of plain data."""

    def record(held: SlotState) -> list[Any]:
        small = {} if held.slot.shape else held.parts
        return [slot_to_json(held.slot), to_json([small, held.value], _inline)]

    return [
        [key, name, rank, {slot: record(held) for slot, held in state.slots.items()}]
        for key in snapshot.metadata.get(PARTITIONED, ())
        for name, state in snapshot.optimizers[key].params.items()
        if state.slots
    ]


def with_partitions(snapshot: Snapshot, partitions: list[Any], rank: int) -> Snapshot:
    """The snapshot with every rank's slots, each marked as that rank's to write."""
    for key, name, owner, records in partitions:
        state = snapshot.optimizers[key].params[name]
        for slot, (declaration, values) in records.items() if owner != rank else ():
            state.slots[slot] = SlotState(slot_from_json(declaration), *from_json(values, _tensor))
        state.slots = {slot: with_owner(held, owner) for slot, held in state.slots.items()}
    metadata = {key: value for key, value in snapshot.metadata.items() if key != PARTITIONED}
    return replace(snapshot, metadata=metadata)
