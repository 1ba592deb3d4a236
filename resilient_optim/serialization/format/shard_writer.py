"""Stream tensors into a safetensors file. The library itself can only write to a local path."""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import xxhash

from ...schema.snapshot import DTYPES, TensorRef
from .finite import FiniteCheck, passes
from .manifest import checksum

if TYPE_CHECKING:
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
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def _blocks(ref: TensorRef) -> Iterator[memoryview]:
    if isinstance(ref, RawTensor):
        return ref.blocks()
    from ...tensors.refs import row_chunks

    elements = _CHUNK_BYTES // max(4, DTYPES[ref.dtype][1])
    return (bytes_of(ref.read(rows)) for rows in row_chunks(ref.shape, elements))


class Digest:
    """Iterating yields a tensor's bytes, and sets `checksums` and `healthy` on the way."""

    def __init__(self, ref: TensorRef, check: FiniteCheck | None) -> None:
        self._ref, self._check = ref, check
        self.checksums, self.healthy = "", True

    def __iter__(self) -> Iterator[memoryview]:
        done, hasher, room = [], xxhash.xxh3_64(), CHECKSUM_BLOCK
        for data in _blocks(self._ref):
            while data:
                head = data[: min(room, _CACHED_BYTES)]
                data, room = data[len(head) :], room - len(head)
                hasher.update(head)
                if self._check and self.healthy:
                    self.healthy = passes(head, self._ref.dtype, self._check)
                if not room:
                    done.append(hasher.hexdigest())
                    hasher, room = xxhash.xxh3_64(), CHECKSUM_BLOCK
                yield head
        if room < CHECKSUM_BLOCK:  # a last, shorter block
            done.append(hasher.hexdigest())
        self.checksums = "".join(done)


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
        self.tensors = dict(sorted(tensors.items(), key=lambda item: _place(item[1])))
        entries: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
        starts, end = {}, 0
        for key, ref in self.tensors.items():
            starts[key], end = end, end + ref.nbytes
            entries[key] = {
                "dtype": DTYPES[ref.dtype][0],
                "shape": ref.shape,
                "data_offsets": (starts[key], end),
            }
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self.header = len(text).to_bytes(8, "little") + text
        self.offsets = {key: len(self.header) + start for key, start in starts.items()}
        self.size = len(self.header) + end
        self.digests: dict[str, Digest] = {}

    def chunks(self, checks: Mapping[str, FiniteCheck]) -> Iterator[bytes | memoryview]:
        yield self.header
        for key, ref in self.tensors.items():
            self.digests[key] = Digest(ref, checks.get(key))
            yield from self.digests[key]

    def record(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "size": self.size,
            "header_size": len(self.header),
            "header_checksum": checksum(self.header),
        } | ({"shared": True} if self.shared else {})


def _place(ref: TensorRef) -> tuple[int, bool, bool]:
    """Sizes with more factors of two go first, which aligns every tensor without padding.

    Small tensors lie together, so that one request fetches many of them.
    """
    return -min(8, ref.nbytes & -ref.nbytes or 8), ref.byproduct, ref.nbytes > SMALL
