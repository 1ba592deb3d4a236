"""Read one shard of a checkpoint: a safetensors file that the manifest lists."""

from __future__ import annotations

import re
import threading
from functools import cached_property, lru_cache
from typing import Any

from ...schema.errors import CorruptCheckpointError
from ...schema.records import count, expect
from ..store import Store
from ..store.base import scatter
from .filenames import SHARED
from .manifest import checksum
from .shard_writer import SMALL

_FILE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,200}\.safetensors")
_MAX_HEADER = 100_000_008
_WINDOW = 1 << 20
_SHARED_ADVICE = (
    "Load it into a model that already holds these frozen weights, or get the other weights with "
    "read_weights(url, skip_damaged=True)."
)


class ShardReader:
    """One shard. Its size and header are checked before the first read."""

    def __init__(self, store: Store, record: dict[str, Any], stand_in: bool = False) -> None:
        self.record, self.name = record, expect(record["name"], str)
        if not _FILE_NAME.fullmatch(self.name):
            raise ValueError(f"{self.name!r:.80} is not a plain file name")
        self.shared = expect(record.get("shared", False), bool)
        self.size = count(record["size"])
        self.header_size = count(record["header_size"], min(self.size, _MAX_HEADER))
        self._header_checksum = expect(record["header_checksum"], str)
        self._directory, self._stand_in = store, stand_in
        self._checked, self._lock = False, threading.Lock()
        self._window = lru_cache(maxsize=8)(self._read_window)

    @cached_property
    def store(self) -> Store:
        """Behind a link, a shared file is in the first `shared` along the way that has it."""
        directory = self._directory
        while self.shared:
            beside, target = directory.parent().child(SHARED), directory.link_target()
            if target is None or any(entry.name == self.name for entry in beside.entries()):
                return beside
            directory = target
        return directory

    def corrupt(self, problem: str) -> CorruptCheckpointError:
        advice = _SHARED_ADVICE if self.shared else "Use another checkpoint or copy."
        error = CorruptCheckpointError(f"{self.name} in {self.store.url} {problem}. {advice}")
        error._stand_in = self._directory.url if self._stand_in else None
        return error

    def check(self) -> None:
        if self._checked:
            return
        with self._lock:
            if self._checked:
                return
            try:
                size = self.store.size(self.name)
            except FileNotFoundError:
                raise self.corrupt("is missing") from None
            if size != self.size:
                how = "is truncated" if size < self.size else "has grown"
                raise self.corrupt(f"{how}: it has {size:,} bytes, not {self.size:,}")
            header = memoryview(bytearray(self.header_size))
            self._read(0, header)
            if checksum(header) != self._header_checksum:
                raise self.corrupt("has a damaged header, which fails its checksum")
            self._checked = True

    def _read(self, offset: int, *buffers: memoryview) -> None:
        try:
            self.store.read_into(self.name, offset, *buffers)
        except (FileNotFoundError, EOFError):
            raise self.corrupt("was removed or cut short while it was being read") from None

    def _read_window(self, number: int) -> memoryview:
        start = number * _WINDOW
        window = memoryview(bytearray(min(_WINDOW + SMALL, self.size - start)))
        self._read(start, window)
        return window

    def read_into(self, offset: int, *buffers: memoryview) -> None:
        if not self._directory.remote or sum(map(len, buffers)) > SMALL:
            self._read(offset, *buffers)
        else:  # small tensors lie together, and a request for each would take long
            number, start = divmod(offset, _WINDOW)
            scatter(self._window(number)[start:], buffers)
