"""Read what a plan refers to: all at once, only to verify it, or straight into its place."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from ...migration.losses import listed
from ...schema.errors import InvalidArgumentError
from ...schema.snapshot import DTYPES, BatchReader, SlotState, Snapshot, TensorRef
from ...tensors.devices import wait_for
from ...tensors.memory import host_tensor
from ...tensors.portable import in_memory
from ...tensors.refs import MemoryRef, region_in, torch_dtype
from ...tensors.regions import Region, region_of
from ..placement import read_region, region_chunks
from ..training_state import TrainingState

_READERS = 8
_WORTH_A_THREAD = 1 << 16
_HOST = torch.device("cpu")


class PlannedTensor(NamedTuple):
    """One tensor of a plan: `holder[key]`."""

    holder: dict[str, TensorRef]
    key: str
    region: Region | None
    device: torch.device | None
    """Where state will live. None for a weight, and where only the optimizer knows."""

    @property
    def ref(self) -> TensorRef:
        return self.holder[self.key]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.region.local_shape(self.ref.shape) if self.region else self.ref.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.ref.dtype][1]

    def keep(self, local: Tensor) -> None:
        whole, region = self.ref.shape, self.region
        self.holder[self.key] = MemoryRef.part(local, whole, region) if region else MemoryRef(local)

    def read(self) -> None:
        self.holder[self.key] = read_region(self.ref, self.region)

    def read_to_device(self) -> None:
        """Only a few rows are ever on the way."""
        dtype, device = torch_dtype(self.ref.dtype), self.device or _HOST
        if device == _HOST:
            local = host_tensor(self.shape, dtype)
        else:
            local = torch.empty(self.shape, dtype=dtype, device=device)
        fill(local, self.ref, self.region)
        self.keep(local)


def fill(local: Tensor, ref: TensorRef, region: Region | None) -> None:
    """Overwrite this rank's part of a tensor, a few rows at a time."""
    for index, values in region_chunks(ref, region):
        local[index].copy_(values)


def state_parts(
    training: TrainingState, key: str, name: str, slots: dict[str, SlotState]
) -> Iterator[PlannedTensor]:
    live = training.optimizers[key]
    device = live.adapter.device_of(live.members[name][0]) if name in live.members else _HOST
    for held in slots.values():
        regions = live.regions(name, held)
        for part in held.parts:
            yield PlannedTensor(
                held.parts, part, regions.get(part), device if held.slot.shape else None
            )


def parts_of(snapshot: Snapshot, training: TrainingState) -> list[PlannedTensor]:
    """Every tensor that is to be loaded. Plain values, with any tensors in them, are read now."""
    tensors = training.tensors()
    params = (item for each in snapshot.optimizers.values() for item in each.params.items())
    filled = [*snapshot.weights, *(name for name, state in params if state.slots)]
    if meta := [name for name in filled if name in tensors and tensors[name].is_meta]:
        raise InvalidArgumentError(
            f"{listed(dict.fromkeys(meta))}: a tensor on the meta device has no memory to load "
            "into. Nothing was changed. Call model.to_empty(device=...), and then build the "
            "optimizer."
        )
    parts: list[PlannedTensor] = []
    for name, weight in snapshot.weights.items():
        weight.parts, region = dict(weight.parts), region_of(tensors[name], name)
        parts += (
            PlannedTensor(weight.parts, key, None if key else region, None) for key in weight.parts
        )
    for key, optimizer in snapshot.optimizers.items():
        optimizer.shared = in_memory(optimizer.shared)
        for name, state in optimizer.params.items():
            for slot, held in state.slots.items():
                state.slots[slot] = SlotState(held.slot, dict(held.parts), in_memory(held.value))
            parts += state_parts(training, key, name, state.slots)
    return parts


def read_all(parts: list[PlannedTensor], training: TrainingState, saved: Snapshot) -> None:
    """Replace every reference by this rank's part of its tensor, verified and in memory."""
    # Other threads would copy within a device on other streams than the caller's.
    threads = all(not isinstance(r, MemoryRef) or r.tensor.is_cpu for r in _state_refs(saved))
    wait_for(tensor.device for tensor in training.tensors().values())
    batches: dict[BatchReader | None, list[PlannedTensor]] = defaultdict(list)
    for part in parts:
        batches[None if part.region and not part.region.rows else part.ref.reader].append(part)
    others = batches.pop(None, [])
    for reader, batch in batches.items():
        assert reader is not None
        wanted = [(part.ref, part.region.rows if part.region else None) for part in batch]
        for part, local in zip(batch, reader.read_many(wanted), strict=True):
            part.keep(local)
    pool = ThreadPoolExecutor(_READERS)
    try:
        jobs: list[Callable[[], object]] = [
            pool.submit(part.read).result
            if threads and part.ref.nbytes > _WORTH_A_THREAD
            else part.read
            for part in others
        ]
        for job in jobs:
            job()
    finally:
        pool.shutdown(cancel_futures=True)


def verify_all(parts: list[PlannedTensor]) -> None:
    """Read and compute everything once, and keep only the scalars."""
    for part in parts:
        if not part.ref.shape:
            part.read()
        for _ in region_chunks(part.ref, part.region):
            pass


def take_over(parts: list[PlannedTensor], own: Snapshot) -> None:
    """Keep the tensors of an optimizer's `own` state that stay as they are, and make the others."""
    unclaimed = {id(ref) for ref in _state_refs(own)}
    for part in parts:
        ref = part.ref
        stays = isinstance(ref, MemoryRef) and part.device in (None, ref.tensor.device)
        if stays and id(ref) in unclaimed and region_in(ref) == part.region:
            unclaimed.remove(id(ref))
        else:
            part.read_to_device()


def _state_refs(snapshot: Snapshot) -> Iterator[TensorRef]:
    for optimizer in snapshot.optimizers.values():
        for state in optimizer.params.values():
            for held in state.slots.values():
                yield from held.parts.values()
