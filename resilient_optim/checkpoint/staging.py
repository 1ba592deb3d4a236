"""Copy a snapshot into reusable host buffers, so that training can go on during a save."""

from __future__ import annotations

import torch

from ..migration.matching.fingerprint import fingerprint, sample
from ..schema.errors import warn
from ..schema.snapshot import Snapshot, TensorRef
from ..serialization.format.document import FlatSnapshot, flatten
from ..serialization.writing.frozen_weights import FrozenTensor, frozen_keys
from ..tensors.devices import wait_for
from ..tensors.hashing import content_hash
from ..tensors.memory import host_tensor
from ..tensors.pinned import PinnedPool
from ..tensors.refs import MemoryRef, row_chunks, torch_dtype

_LATER = "later"
"""Marks a fingerprint that `finish` computes from the copy, outside the training thread."""


class Staging:
    """Holds one copy. It is overwritten by the next, so its writer must have ended by then.

    What is on a GPU goes to pinned memory, except for frozen weights. Those are hashed where they
    are, and copied only if they have changed.
    """

    def __init__(self) -> None:
        self._buffers: dict[str, MemoryRef] = {}
        self._pinned = PinnedPool(_slab)
        self._frozen: dict[str, FrozenTensor] = {}

    def copy(self, snapshot: Snapshot) -> FlatSnapshot:
        """The snapshot's values as they are now. Pass the result to `finish` before writing it."""
        for weight in snapshot.weights.values():
            if "" in weight.parts and not weight.fingerprint:
                weight.fingerprint = _LATER
        return self.hold(flatten(snapshot))

    def hold(self, flat: FlatSnapshot) -> FlatSnapshot:
        """Replace the tensors of `flat` by copies, and return it."""
        refs = {key: ref for section in flat.sections.values() for key, ref in section.items()}
        live = {key: r for key, r in refs.items() if isinstance(r, MemoryRef) and r.nbytes}
        with torch.inference_mode(False), torch.no_grad():
            marks = {
                key: content_hash(live[key].tensor) for key in frozen_keys(flat.document, live)
            }
            before = {k: held for k, held in self._frozen.items() if k in marks}
            same = {k: r for k, r in before.items() if r.mark == marks[k] and _fits(r, refs[k])}
            pinned = {k: r for k, r in live.items() if r.tensor.is_cuda and k not in marks}
            plain = {k: r for k, r in refs.items() if k not in same and k not in pinned}
            # Free what no longer fits first, so that a model edit never needs two copies.
            changing = before.keys() - same.keys()
            self._frozen, before = same, {}
            self._buffers = {k: r for k, r in self._buffers.items() if _fits(r, plain.get(k))}
            staged: dict[str, TensorRef] = dict(same)
            for key, room in zip(pinned, self._pinned.lay_out([*pinned.values()]), strict=True):
                room.start_copy(pinned[key].tensor)
                staged[key] = room
            staged |= {key: self._copied(key, ref) for key, ref in plain.items()}
        wait_for(ref.tensor.device for ref in pinned.values())
        for key, mark in marks.items():
            if key not in same:
                staged[key] = self._frozen[key] = FrozenTensor(staged[key], mark)
                if key not in changing:  # one that changes, as a teacher may, keeps its buffer
                    del self._buffers[key]
            elif same[key].checksums is not None:
                same[key].values = live[key]
        for section in flat.sections.values():
            section.update({key: staged[key] for key in section})
        return flat

    def _copied(self, key: str, ref: TensorRef) -> MemoryRef:
        if key not in self._buffers:
            self._buffers[key] = MemoryRef(host_tensor(ref.shape, torch_dtype(ref.dtype)))
        buffer = self._buffers[key]
        for rows in [None] if isinstance(ref, MemoryRef) else row_chunks(ref.shape):
            buffer.read(rows).copy_(ref.read(rows))
        return buffer

    def release(self) -> None:
        self._buffers, self._frozen = {}, {}
        self._pinned.release()


def _slab(size: int) -> torch.Tensor:
    try:
        return host_tensor((size,), torch.uint8, pinned=True)
    except RuntimeError as error:  # a slower checkpoint is better than none
        reason = str(error).partition("\n")[0]
        warn(f"Host memory could not be pinned, so background saves stall longer: {reason}")
        return host_tensor((size,), torch.uint8)


def _fits(buffer: TensorRef, ref: TensorRef | None) -> bool:
    return ref is not None and (buffer.shape, buffer.dtype) == (tuple(ref.shape), ref.dtype)


def finish(flat: FlatSnapshot) -> FlatSnapshot:
    """Compute the fingerprints that `Staging.copy` deferred."""
    for weight in flat.document["weights"].values():
        if weight["fingerprint"] == _LATER:
            ref = flat.sections["model"][weight["parts"][""]]
            weight["fingerprint"] = getattr(ref, "fingerprint", "") or fingerprint(sample(ref))
            if isinstance(ref, FrozenTensor):
                ref.fingerprint = weight["fingerprint"]
    return flat
