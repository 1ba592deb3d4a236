"""Tell every rank what the others hold of an optimizer that is partitioned among them."""

from __future__ import annotations

import base64
from dataclasses import replace
from typing import Any

import torch

from ...live.placement import with_owner
from ...live.training_state import PARTITIONED
from ...migration.optimizer_plan import BY_RANK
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

    optimizers = {key: snapshot.optimizers[key] for key in snapshot.metadata.get(PARTITIONED, ())}
    return [
        {
            "key": key,
            "rank": rank,
            "rest": to_json([[group.options for group in state.groups], state.shared], _inline),
            "params": {
                name: {slot: record(held) for slot, held in param.slots.items()}
                for name, param in state.params.items()
            },
        }
        for key, state in optimizers.items()
    ]


def with_partitions(snapshot: Snapshot, partitions: list[Any], rank: int) -> Snapshot:
    """The snapshot with every rank's slots, each marked as that rank's to write."""
    for key in snapshot.metadata.get(PARTITIONED, ()):
        optimizer, parts = snapshot.optimizers[key], [p for p in partitions if p["key"] == key]
        for part in parts:
            for name, records in part["params"].items():
                slots = optimizer.params[name].slots
                for slot, (declaration, values) in records.items():
                    if part["rank"] != rank:
                        slots[slot] = SlotState(
                            slot_from_json(declaration), *from_json(values, _tensor)
                        )
                    slots[slot] = with_owner(slots[slot], part["rank"])
        if any(part["rest"] != parts[0]["rest"] for part in parts):
            rests = [from_json(part["rest"], _tensor) for part in parts]
            for group, options in zip(optimizer.groups, rests[0][0], strict=True):
                group.options = options
            optimizer.shared = rests[0][1] | {BY_RANK: rests}
    metadata = {key: value for key, value in snapshot.metadata.items() if key != PARTITIONED}
    return replace(snapshot, metadata=metadata)
