"""Numba's cache with checksums. By itself, Numba runs whatever machine code it finds there."""

from __future__ import annotations

import io
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash
from numba import types
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.ccallback import CFunc

_SEAL_BYTES = 16
_log = logging.getLogger("resilient_optim")


def _seal(path: str, data: bytes) -> bytes:
    return xxhash.xxh3_128_digest(Path(path).name.encode() + data)


def _is_intact(path: str) -> bool:
    try:
        data = Path(path).read_bytes()
    except FileNotFoundError:
        return False
    if data[-_SEAL_BYTES:] == _seal(path, data[:-_SEAL_BYTES]):
        return True
    _log.warning("The cached kernel file %s is damaged, and is being rebuilt.", path)
    Path(path).unlink(missing_ok=True)
    return False


class _SealedFiles(IndexDataCacheFile):
    """Each file ends in its checksum, which pickle ignores. One that fails counts as absent.

    A file and its checksum are replaced by one rename, so processes need no lock.
    """

    def save(self, key: Any, data: Any) -> None:
        super().save(key, (key, data))

    def load(self, key: Any) -> Any:
        # Machines that share the cache may give one file's name to code for different processors.
        found = super().load(key)
        return found[1] if found and found[0] == key else None

    def _load_index(self) -> Any:
        return super()._load_index() if _is_intact(self._index_path) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if _is_intact(self._data_path(name)) else None

    @contextmanager
    def _open_for_write(self, filepath: str) -> Iterator[io.BytesIO]:
        buffer = io.BytesIO()
        yield buffer
        with super()._open_for_write(filepath) as file:
            file.write(buffer.getvalue() + _seal(filepath, buffer.getvalue()))


def compile_entry(options: dict[str, Any], function: Callable[..., None], *, cached: bool) -> Any:
    """As `numba.cfunc`, for a function that takes the address of a job."""
    kernel: Any = CFunc(function, ((types.CPointer(types.int64),), types.void), {}, options)
    if cached:
        kernel._cache = FunctionCache(function)
        kernel._cache._cache_file.__class__ = _SealedFiles
    kernel.compile()
    return kernel
