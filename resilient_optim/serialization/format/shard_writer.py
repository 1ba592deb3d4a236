"""Stream tensors into a safetensors file. The library itself can only write to a local path."""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import xxhash

from ...schema.snapshot import DTYPES, TensorRef
from .finite import FiniteCheck, passes
from .manifest import checksum

if TYPE_CHECKING:
    import torch
    from torch import Tensor

CHECKSUM_BLOCK = 4 << 20
"""A tensor has one checksum for each run of this many bytes, so that part of it can be verified."""
SMALL = 64 << 10
_CHUNK_BYTES = 16 << 20
_CACHED_BYTES = 1 << 20  # hashed, checked and written while they are in the processor's cache


class RawTensor(TensorRef):
    """A tensor whose bytes can be read without torch."""

    @abstractmethod
    def blocks(self) -> Iterator[memoryview]: ...


def bytes_of(tensor: Tensor) -> memoryview:
    """A tensor's bytes in row-major order. A contiguous CPU tensor is not copied."""
    import torch

    if tensor.numel() == 0:
        return memoryview(b"")
    if tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or not tensor.is_cpu:
        tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
    if tensor.dtype not in _numpy_dtypes():
        tensor = tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    return tensor.contiguous().numpy().data.cast("B")


@cache
def _numpy_dtypes() -> frozenset[torch.dtype]:
    import torch

    return frozenset({torch.float32, torch.float16, torch.int64, torch.uint8})


def _blocks(ref: TensorRef) -> Iterator[memoryview]:
    if isinstance(ref, RawTensor):
        return ref.blocks()
    from ...tensors.refs import row_chunks

    elements = _CHUNK_BYTES // max(4, DTYPES[ref.dtype][1])
    return (bytes_of(ref.read(rows)) for rows in row_chunks(ref.shape, elements))


class Digest:
    """Iterating yields a tensor's bytes, and sets `checksums` and `healthy` on the way."""

    def __init__(self, ref: TensorRef, check: FiniteCheck | None) -> None:
        self.ref, self.check = ref, check
        self.checksums, self.healthy = "", True

    def __iter__(self) -> Iterator[memoryview]:
        done, hasher, room = [], xxhash.xxh3_64(), CHECKSUM_BLOCK
        for data in _blocks(self.ref):
            while data:
                head = data[: min(room, _CACHED_BYTES)]
                data, room = data[len(head) :], room - len(head)
                hasher.update(head)
                if self.check and self.healthy:
                    self.healthy = passes(head, self.ref.dtype, self.check)
                if not room:
                    done.append(hasher.hexdigest())
                    hasher, room = xxhash.xxh3_64(), CHECKSUM_BLOCK
                yield head
        if room < CHECKSUM_BLOCK:  # a last, shorter block
            done.append(hasher.hexdigest())
        self.checksums = "".join(done)


def _batches(digests: Iterable[Digest]) -> Iterator[list[Digest]]:
    """Runs of tensors of one dtype and check that fit the cache together, or else single ones."""
    batch: list[Digest] = []
    kind, room = None, 0
    for digest in digests:
        own, size = (digest.ref.dtype, digest.check), digest.ref.nbytes
        if own != kind or size > room:
            if batch:
                yield batch
            batch, kind, room = [], own, _CACHED_BYTES
        batch.append(digest)
        room -= size
    if batch:
        yield batch


def _joined(batch: list[Digest]) -> memoryview:
    """As iterating over each, but they share one check and one write."""
    refs = [digest.ref for digest in batch]
    pieces = [
        b"".join(r.blocks()) if isinstance(r, RawTensor) else bytes_of(r.read()) for r in refs
    ]
    data, dtype, check = memoryview(b"".join(pieces)), refs[0].dtype, batch[0].check
    suspect = check if check and not passes(data, dtype, check) else None
    start = 0
    for digest, piece in zip(batch, pieces, strict=True):
        own, start = data[start : start + len(piece)], start + len(piece)
        digest.checksums = checksum(own) if own else ""
        digest.healthy = not suspect or passes(own, dtype, suspect)
    return data


class ShardWriter:
    """One safetensors file to write. `digests` is filled as `chunks` is consumed."""

    def __init__(
        self,
        name: str,
        tensors: Mapping[str, TensorRef],
        shared: bool = False,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        self.name, self.shared = name, shared
        sizes = {key: ref.nbytes for key, ref in tensors.items()}
        order = sorted(tensors, key=lambda key: _place(tensors[key], sizes[key]))
        self.tensors = {key: tensors[key] for key in order}
        entries: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
        starts, end = {}, 0
        for key, ref in self.tensors.items():
            starts[key], end = end, end + sizes[key]
            entries[key] = {
                "dtype": DTYPES[ref.dtype][0],
                "shape": ref.shape,
                "data_offsets": (starts[key], end),
            }
        text = json.dumps(entries, separators=(",", ":"), check_circular=False).encode()
        text += b" " * (-len(text) % 8)
        self.header = len(text).to_bytes(8, "little") + text
        self.offsets = {key: len(self.header) + start for key, start in starts.items()}
        self.size = len(self.header) + end
        self.digests: dict[str, Digest] = {}

    def chunks(self, checks: Mapping[str, FiniteCheck]) -> Iterator[bytes | memoryview]:
        yield self.header
        self.digests = {key: Digest(ref, checks.get(key)) for key, ref in self.tensors.items()}
        for batch in _batches(self.digests.values()):
            yield from batch[0] if len(batch) == 1 else [_joined(batch)]

    def record(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "size": self.size,
            "header_size": len(self.header),
            "header_checksum": checksum(self.header),
        } | ({"shared": True} if self.shared else {})


def _place(ref: TensorRef, size: int) -> tuple[int, bool, bool, str]:
    """Sizes with more factors of two go first, which aligns every tensor without padding.

    Small tensors lie together, so that one request fetches many of them, and by dtype, so that one
    check covers many.
    """
    return (
        -min(8, size & -size or 8),
        ref.byproduct,
        size > SMALL,
        "" if size > SMALL else ref.dtype,
    )
