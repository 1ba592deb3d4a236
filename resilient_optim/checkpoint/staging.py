"""Copy a snapshot into reusable host buffers, so that training can go on during a save."""

from __future__ import annotations

import torch
from torch import Tensor

from ..migration.matching.fingerprint import fingerprint, sample
from ..schema.snapshot import Snapshot, TensorRef
from ..serialization.format.document import FlatSnapshot, flatten
from ..tensors.memory import host_tensor
from ..tensors.refs import MemoryRef, row_chunks, torch_dtype

_LATER = "later"
"""Marks a fingerprint that `finish` computes from the copy, outside the training thread."""


class Staging:
    """Holds one copy. It is overwritten by the next, so its writer must have ended by then."""

    def __init__(self) -> None:
        self._buffers: dict[str, MemoryRef] = {}

    def copy(self, snapshot: Snapshot) -> FlatSnapshot:
        """The snapshot's values as they are now. Pass the result to `finish` before writing it."""
        for weight in snapshot.weights.values():
            if "" in weight.parts and not weight.fingerprint:
                weight.fingerprint = _LATER
        return self.hold(flatten(snapshot))

    def hold(self, flat: FlatSnapshot) -> FlatSnapshot:
        """Replace the tensors of `flat` by copies, and return it."""
        refs = {key: ref for section in flat.sections.values() for key, ref in section.items()}
        # Free the buffers that no longer fit first, so that a model edit never needs two copies.
        self._buffers = {k: held for k, held in self._buffers.items() if _fits(held, refs.get(k))}
        with torch.inference_mode(False), torch.no_grad():
            devices = {self._stage(key, ref) for key, ref in refs.items()}
        for device in devices:
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()
        for section in flat.sections.values():
            section.update({key: self._buffers[key] for key in section})
        return flat

    def _stage(self, key: str, ref: TensorRef) -> torch.device:
        source: Tensor | None = ref.tensor if isinstance(ref, MemoryRef) else None
        pinned = source is not None and source.is_cuda
        if key not in self._buffers:
            empty = host_tensor(ref.shape, torch_dtype(ref.dtype), pinned=pinned)
            self._buffers[key] = MemoryRef(empty)
        buffer = self._buffers[key]
        if source is not None:
            buffer.tensor.copy_(source, non_blocking=pinned)
            return source.device
        for rows in row_chunks(ref.shape):
            buffer.read(rows).copy_(ref.read(rows))
        return buffer.tensor.device

    def release(self) -> None:
        self._buffers = {}


def _fits(buffer: MemoryRef, ref: TensorRef | None) -> bool:
    return ref is not None and (buffer.shape, buffer.dtype) == (tuple(ref.shape), ref.dtype)


def finish(flat: FlatSnapshot) -> FlatSnapshot:
    """Compute the fingerprints that `Staging.copy` deferred."""
    for weight in flat.document["weights"].values():
        if weight["fingerprint"] == _LATER:
            weight["fingerprint"] = fingerprint(sample(flat.sections["model"][weight["parts"][""]]))
    return flat
