"""Stream tensors into a safetensors file. The library itself can only write to a local path."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import xxhash

from ..schema.snapshot import DTYPES, TensorRef
from .manifest import checksum

if TYPE_CHECKING:
    from torch import Tensor

CHECKSUM_BLOCK = 4 << 20
"""A tensor has one checksum for each run of this many bytes, so that part of it can be verified."""
SMALL = 64 << 10
_CHUNK_BYTES = 16 << 20


def bytes_of(tensor: Tensor) -> memoryview:
    """A tensor's bytes in row-major order; its own memory, if that is how they lie there."""
    import torch

    if tensor.numel() == 0:
        return memoryview(b"")
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data


class _Checksums:
    def __init__(self) -> None:
        self._done: list[str] = []
        self._hash, self._room = xxhash.xxh3_64(), CHECKSUM_BLOCK

    def update(self, data: memoryview) -> None:
        while data:
            head, data = data[: self._room], data[self._room :]
            self._hash.update(head)
            self._room -= len(head)
            if not self._room:
                self._done.append(self._hash.hexdigest())
                self._hash, self._room = xxhash.xxh3_64(), CHECKSUM_BLOCK

    def text(self) -> str:
        return "".join(self._done) + self._hash.hexdigest() * (self._room < CHECKSUM_BLOCK)


class Shard:
    """One file to be written. `checksums` fills as `chunks` is consumed."""

    def __init__(self, name: str, tensors: Mapping[str, TensorRef]) -> None:
        self.name = name
        self.tensors = dict(sorted(tensors.items(), key=lambda item: _place(item[1])))
        entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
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
        self.checksums: dict[str, str] = {}

    def chunks(self) -> Iterator[bytes | memoryview]:
        from ..containers.refs import row_chunks

        yield self.header
        for key, ref in self.tensors.items():
            checksums = _Checksums()
            for rows in row_chunks(ref.shape, _CHUNK_BYTES // max(4, DTYPES[ref.dtype][1])):
                data = bytes_of(ref.read(rows))
                checksums.update(data)
                yield data
            self.checksums[key] = checksums.text()

    def record(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "size": self.size,
            "header_size": len(self.header),
            "header_checksum": checksum(self.header),
        }


def _place(ref: TensorRef) -> tuple[int, bool]:
    """Sizes with more factors of two go first, which aligns every tensor without padding.

    Small tensors lie together, so that one request fetches many of them.
    """
    return -min(8, ref.nbytes & -ref.nbytes or 8), ref.nbytes > SMALL
