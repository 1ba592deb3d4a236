"""What the stores behind a URL have in common."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from .base import Store, byte_view, checked_name, scatter
from .connection import Connection, Result

Self = TypeVar("Self", bound="RemoteStore")
MIB = 1 << 20
RANGE_BYTES = 8 * MIB
SMALLEST_PART = 8 * MIB
MOST_PARTS = 10_000


def part_size(size: int) -> int:
    """The whole number of MiB that sends a file in no more parts than S3 allows."""
    return max(SMALLEST_PART, -(-size // (MOST_PARTS * MIB)) * MIB)


class RemoteStore(Store):
    """The directory `root/parts`. `suffix` is the rest of a chained URL. None holds a secret."""

    concurrency = 8
    remote = True

    def __init__(
        self, connection: Connection, root: str, parts: tuple[str, ...], suffix: str = ""
    ) -> None:
        self._connection, self._root, self._suffix = connection, root, suffix
        self._locate(parts)

    def child(self: Self, name: str) -> Self:
        return copy.copy(self)._locate((*self._parts, checked_name(name)))

    def parent(self: Self) -> Self:
        return copy.copy(self)._locate(self._parts[:-1])

    def size(self, name: str) -> int:
        return self._call("read", name, lambda: self._size(name), FileNotFoundError)

    def read(self, name: str, limit: int) -> bytes:
        if limit == 0:  # Servers disagree on what an empty range means.
            self.size(name)
            return b""
        return self._call("read", name, lambda: self._start(name, limit), FileNotFoundError)

    def read_into(self, name: str, offset: int, *buffers: memoryview) -> None:
        size = sum(buffer.nbytes for buffer in buffers)
        view = byte_view(buffers[0] if len(buffers) == 1 else bytearray(size))
        if not view:
            self.size(name)
        for start in range(0, len(view), RANGE_BYTES):
            fill = partial(self._fill, name, offset + start, view[start : start + RANGE_BYTES])
            self._call("read", name, fill, FileNotFoundError, EOFError)
        if len(buffers) > 1:
            scatter(view, buffers)

    def remove_if_empty(self) -> None:
        pass

    # These three make a single attempt, and may raise the driver's own errors.

    @abstractmethod
    def _size(self, name: str) -> int: ...

    @abstractmethod
    def _start(self, name: str, limit: int) -> bytes: ...

    @abstractmethod
    def _fill(self, name: str, offset: int, view: memoryview) -> None: ...

    def _locate(self: Self, parts: tuple[str, ...]) -> Self:
        self._parts = parts
        self.url = self._address() + self._suffix
        self.name = parts[-1] if parts else self._root.rpartition("/")[2]
        return self

    def _address(self, *names: str) -> str:
        path = "/".join((*self._parts, *names))
        slash = "/" if path and not self._root.endswith("/") else ""
        return f"{self._root}{slash}{path}"

    def _call(
        self,
        action: str,
        name: str | None,
        operation: Callable[[], Result],
        *expected: type[Exception],
        patience: float | None = None,
    ) -> Result:
        url = self.url if name is None else self._address(checked_name(name)) + self._suffix
        return self._connection.call(action, url, operation, *expected, patience=patience)
