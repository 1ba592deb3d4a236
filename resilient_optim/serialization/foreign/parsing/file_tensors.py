"""Tensors that stay in their file until they are read."""

from __future__ import annotations

import math
import struct
import threading
import zipfile
import zlib
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ....schema.slots import Shape
from ....schema.snapshot import TensorRef
from ....tensors.refs import read_owned, torch_dtype
from .files import ForeignFile

_CHUNK_BYTES = 8 << 20


class Blob:
    """A run of bytes that one or more tensors view."""

    def __init__(self, file: ForeignFile, size: int, start: int = 0) -> None:
        self.file, self.size, self.start = file, size, start

    def read(self, offset: int, size: int) -> Tensor:
        return self.file.read(self.start + offset, size)

    def chunks(self) -> Iterator[Tensor]:
        for offset in range(0, self.size, _CHUNK_BYTES):
            yield self.read(offset, min(_CHUNK_BYTES, self.size - offset))

    def verify(self) -> None:
        """Raise if the bytes are known to be damaged. Bare ones have no checksum."""


class ZipMember(Blob):
    """A member of a zip archive. Its CRC is checked once it has been read from end to end."""

    def __init__(self, file: ForeignFile, info: zipfile.ZipInfo) -> None:
        super().__init__(file, info.file_size)
        self._info = info
        self._lock = threading.RLock()
        self._checked = self._crc = 0
        self._verified = not info.CRC  # Zero if torch was told to compute none.

    @cached_property
    def _data(self) -> ForeignFile:
        signature, name, extra = struct.unpack(
            "<4s22xHH", self.file.bytes(self._info.header_offset, 30)
        )
        if signature != b"PK\x03\x04":
            raise self._damaged()
        return self.file.window(self._info.header_offset + 30 + name + extra, self.size)

    def read(self, offset: int, size: int) -> Tensor:
        if self._info.compress_type != zipfile.ZIP_STORED:  # Someone has packed it anew.
            with self.file.parsing("zip"), zipfile.ZipFile(self.file.stream()) as archive:
                whole = bytearray(archive.read(self._info.filename))
            return torch.frombuffer(whole, dtype=torch.uint8)[offset : offset + size].clone()
        data = self._data.read(offset, size)
        if not self._verified:
            self._check(offset, data)
        return data

    def verify(self) -> None:
        with self._lock:
            if not self._verified:
                for _ in self.chunks():
                    pass
                self._verified = True

    def _check(self, offset: int, data: Tensor) -> None:
        with self._lock:
            if offset == 0:
                self._checked = self._crc = 0
            # Reads of whole blocks of codes overlap a little.
            if offset <= self._checked < offset + len(data):
                self._crc = zlib.crc32(data.numpy().data[self._checked - offset :], self._crc)
                self._checked = offset + len(data)
            if self._checked == self.size and self._crc != self._info.CRC:
                raise self._damaged()

    def _damaged(self) -> Exception:
        return self.file.corrupt(
            f"is damaged: its record {self._info.filename!r} fails its CRC check. Get it again."
        )


class FileTensor(TensorRef):
    """A strided view of a blob. Offset and strides count elements."""

    def __init__(
        self, blob: Blob, dtype: str, shape: Any, stride: Any = None, offset: int = 0
    ) -> None:
        self.blob, self.dtype, self.shape, self.offset = blob, dtype, tuple(shape), offset
        dense = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        self.stride = tuple(dense if stride is None else stride)
        self._width = torch_dtype(dtype).itemsize
        if not all(type(n) is int and n >= 0 for n in (*self.shape, *self.stride, offset)):
            raise ValueError("a tensor has a negative or fractional size")
        extent = self._extent(self.shape)
        if extent and (offset + extent) * self._width > blob.size:
            raise ValueError("a tensor is larger than its data")

    def __setstate__(self, state: Any) -> None:
        raise ValueError("a tensor is altered after it was built")

    def _extent(self, shape: Shape) -> int:
        steps = zip(shape, self.stride, strict=True)
        return 1 + sum((size - 1) * step for size, step in steps) if all(shape) else 0

    def read(self, rows: range | None = None) -> Tensor:
        shape, offset = self.shape, self.offset
        if rows is not None:
            shape, offset = (len(rows), *shape[1:]), offset + rows.start * self.stride[0]
        dtype = torch_dtype(self.dtype)
        if not all(shape):
            return torch.empty(shape, dtype=dtype, device="cpu")
        data = self.blob.read(offset * self._width, self._extent(shape) * self._width)
        return data.view(dtype).as_strided(shape, self.stride).contiguous()


def identity(ref: TensorRef) -> Hashable:
    """Equal for two names of one tensor."""
    if isinstance(ref, FileTensor) and all(ref.shape):
        return ref.blob, ref.offset, ref.shape, ref.stride, ref.dtype
    return id(ref)


def loaded(value: Any) -> Any:
    """Plain data with its tensors read."""
    if isinstance(value, TensorRef):
        return read_owned(value)
    if isinstance(value, dict):
        return type(value)({key: loaded(member) for key, member in value.items()})
    if type(value) in (list, tuple):
        return type(value)(map(loaded, value))
    return value
