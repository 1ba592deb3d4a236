"""Write a folder that `torch.distributed.checkpoint.load` reads, at any world size."""

from __future__ import annotations

import pickle
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from io import BytesIO
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from ...schema.errors import UnstorableValueError
from ...schema.snapshot import TensorRef
from ...tensors.refs import MemoryRef, row_chunks, torch_dtype
from ..progress import Advance
from ..store import Store

METADATA = ".metadata"
_SUFFIX = ".distcp"
_CHUNK_ELEMENTS = 4 << 20
_FILE_BYTES = 64 << 20

Path = tuple[str | int, ...]


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """Flatten as DCP does: through mappings, and through lists that hold mappings or tensors."""
    if isinstance(value, Mapping):
        for key, member in value.items():
            yield from _leaves(member, (*path, str(key)))
    elif isinstance(value, list) and _is_nested(value):
        for index, member in enumerate(value):
            yield from _leaves(member, (*path, index))
    else:
        yield path, MemoryRef(value) if isinstance(value, Tensor) and not value.is_sparse else value


def _is_nested(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_nested, value))
    return isinstance(value, Mapping | Tensor | TensorRef)


class _Files:
    """Gathers records, each a whole `torch.save`, into files of a size that fits in memory."""

    def __init__(self, store: Store) -> None:
        self._store, self._save = store, uuid.uuid4().hex[:12]
        self._records: list[bytes] = []
        self._size = 0
        self.names: list[str] = []

    @property
    def _name(self) -> str:
        return f"__{self._save}_{len(self.names)}{_SUFFIX}"

    def add(self, value: Any) -> _StorageInfo:
        if self._size >= _FILE_BYTES:
            self.flush()
        record = BytesIO()
        torch.save(value, record)
        self._records.append(record.getvalue())
        self._size += record.tell()
        return _StorageInfo(self._name, self._size - record.tell(), record.tell())

    def flush(self) -> None:
        self.names.append(self._name)
        self._store.write(self.names[-1], self._records, self._size)
        self._records, self._size = [], 0


def write_folder(
    tree: Mapping[str, Any], store: Store, advance: Advance, *, overwrite: bool
) -> None:
    """The metadata goes last, and commits the rest. Until then an earlier export stays whole."""
    replaced = [entry.name for entry in store.entries() if entry.name.endswith(_SUFFIX)]
    files = _Files(store)
    index = dcp.Metadata({}, planner_data={}, storage_data={})
    try:
        for path, value in _leaves(tree, ()):
            key = ".".join(map(str, path))
            if index.planner_data.setdefault(key, path) != path:
                raise UnstorableValueError(f"Two values would share the key {key!r}. Rename one.")
            if isinstance(value, TensorRef):
                _add_tensor(index, files, key, value, advance)
            else:
                index.state_dict_metadata[key] = dcp.BytesStorageMetadata()
                index.storage_data[dcp.MetadataIndex(key)] = files.add(value)
        files.flush()
    except BaseException:
        _remove(store, files.names)
        raise
    store.commit(METADATA, pickle.dumps(index), overwrite=overwrite)
    _remove(store, replaced)


def _add_tensor(
    index: dcp.Metadata, files: _Files, key: str, ref: TensorRef, advance: Advance
) -> None:
    chunks: list[dcp.ChunkStorageMetadata] = []
    for rows in row_chunks(ref.shape, _CHUNK_ELEMENTS):
        # A copy, since torch saves all the memory that a view is of.
        values = ref.read(rows).cpu().clone(memory_format=torch.contiguous_format)
        offsets = torch.Size([rows.start if rows else 0, *[0] * values.ndim][: values.ndim])
        index.storage_data[dcp.MetadataIndex(key, offsets, len(chunks))] = files.add(values)
        chunks.append(dcp.ChunkStorageMetadata(offsets, values.shape))
        advance(values.nbytes)
    properties = dcp.TensorProperties(torch_dtype(ref.dtype))
    index.state_dict_metadata[key] = dcp.TensorStorageMetadata(
        properties, torch.Size(ref.shape), chunks
    )


def _remove(store: Store, names: list[str]) -> None:
    with suppress(OSError):
        for name in names:
            store.remove(name)
        store.remove_if_empty()
