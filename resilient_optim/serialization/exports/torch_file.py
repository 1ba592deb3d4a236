"""Write a `torch.save` file a few rows at a time. Torch itself needs every tensor in memory."""

from __future__ import annotations

import math
import os
import pickle
import struct
import sys
import tempfile
import zipfile
from collections import OrderedDict
from contextlib import suppress
from io import BytesIO
from typing import IO, Any

import torch
from torch import Tensor

from ...schema.snapshot import TensorRef
from ...tensors.refs import MemoryRef, row_chunks, torch_dtype
from ..format.shard_writer import bytes_of
from ..progress import Advance
from ..store import Store, syscalls
from ..store.base import temporary_name
from ..store.local import LocalStore

_ALIGNMENT = 64
"""Of each tensor in the file, which `torch.load(mmap=True)` relies on."""
_UPLOAD_BYTES = 8 << 20


class _StorageRecord:
    def __init__(self, key: int, ref: TensorRef) -> None:
        self.key, self.ref = key, ref


class _Pickler(pickle.Pickler):
    """Pickles each tensor as torch does: a call that rebuilds it from a record of the archive."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=2)
        self.storages: list[_StorageRecord] = []

    def reducer_override(self, obj: Any) -> Any:
        ref = MemoryRef(obj) if isinstance(obj, Tensor) and not obj.is_sparse else obj
        if not isinstance(ref, TensorRef):
            return NotImplemented
        self.storages.append(_StorageRecord(len(self.storages), ref))
        shape = tuple(ref.shape)
        stride = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        view: tuple[Any, ...] = (0, shape, stride, False, OrderedDict(), torch_dtype(ref.dtype))
        return torch._utils._rebuild_tensor_v3, (self.storages[-1], *view)

    def persistent_id(self, obj: Any) -> Any:
        if not isinstance(obj, _StorageRecord):
            return None
        return "storage", torch.UntypedStorage, str(obj.key), "cpu", obj.ref.nbytes


def save(tree: Any, file: IO[bytes], advance: Advance) -> None:
    """`torch.save` for a tree in which `TensorRef`s may stand for tensors."""
    pickled = BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(tree)
    with zipfile.ZipFile(file, "w") as archive:

        def record(name: str) -> IO[bytes]:
            info = zipfile.ZipInfo(f"archive/{name}")
            # The header, the name, our padding field's own header, and the field for large sizes.
            padding = -(file.tell() + 30 + len(info.filename) + 4 + 20) % _ALIGNMENT
            info.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            return archive.open(info, "w", force_zip64=True)

        texts = {"data.pkl": pickled.getvalue(), "byteorder": sys.byteorder.encode()}
        for name, data in (texts | {"version": b"3\n"}).items():
            with record(name) as out:
                out.write(data)
        for storage in pickler.storages:
            with record(f"data/{storage.key}") as out:
                for rows in row_chunks(storage.ref.shape):
                    advance(out.write(bytes_of(storage.ref.read(rows))))


def write_file(tree: Any, target: Store, advance: Advance, *, overwrite: bool) -> None:
    """Save to the file that `target` names. It appears under that name only when it is whole."""
    folder = target.parent()
    if isinstance(target, LocalStore):
        _write_locally(tree, target.path, advance, overwrite)
        return
    # A store must know a file's size before its first byte, and an archive's is known at its end.
    with tempfile.TemporaryFile() as spool:
        save(tree, spool, advance)
        size = spool.tell()
        spool.seek(0)
        if overwrite:
            folder.remove(target.name)
        folder.write(target.name, iter(lambda: spool.read(_UPLOAD_BYTES), b""), size)


def _write_locally(tree: Any, path: str, advance: Advance, overwrite: bool) -> None:
    folder, temporary = os.path.dirname(path), temporary_name(path)
    os.makedirs(folder, exist_ok=True)
    try:
        with open(temporary, "xb") as file:
            save(tree, file, advance)
            file.flush()
            syscalls.sync(file.fileno())
        if not overwrite and os.path.lexists(path):
            raise FileExistsError(f"{path} appeared meanwhile, and was left as it is.")
        syscalls.when_free(os.replace, temporary, path)
        syscalls.sync_directory(folder)
    finally:
        with suppress(OSError):
            os.unlink(temporary)
