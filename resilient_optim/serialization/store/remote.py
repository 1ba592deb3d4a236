"""What the stores behind a URL have in common."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable
from typing import TypeVar

from .base import Store, byte_view, checked_name
from .connection import Connection, Result

Self = TypeVar("Self", bound="RemoteStore")
RANGE_BYTES = 8 << 20


class RemoteStore(Store):
    """The directory `root/parts`. `suffix` is the rest of a chained URL."""

    concurrency = 8

    def __init__(
        self, connection: Connection, root: str, parts: tuple[str, ...], suffix: str = ""
    ) -> None:
        self._connection, self._root, self._suffix = connection, root, suffix
        self._locate(parts)

    def child(self: Self, name: str) -> Self:
        return copy.copy(self)._locate((*self._parts, checked_name(name)))

    def parent(self: Self) -> Self:
        return copy.copy(self)._locate(self._parts[:-1])

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        view = byte_view(buffer)
        if not view:  # Servers disagree on what an empty range means.
            self.size(name)
        for start in range(0, len(view), RANGE_BYTES):
            piece = view[start : start + RANGE_BYTES]
            self._call(
                "read",
                name,
                lambda: self._fill(name, offset + start, piece),  # noqa: B023
                FileNotFoundError,
                EOFError,
            )

    def remove_if_empty(self) -> None:
        pass

    @abstractmethod
    def _fill(self, name: str, offset: int, view: memoryview) -> None:
        """One attempt at a range that is neither empty nor longer than `RANGE_BYTES`."""

    def _locate(self: Self, parts: tuple[str, ...]) -> Self:
        self._parts = parts
        self.url = self._url_of()
        self.name = parts[-1] if parts else self._root.rstrip("/").rpartition("/")[2]
        return self

    def _url_of(self, *names: str) -> str:
        path = "/".join((*self._parts, *names))
        slash = "/" if path and not self._root.endswith("/") else ""
        return f"{self._root}{slash}{path}{self._suffix}"

    def _call(
        self,
        action: str,
        name: str | None,
        operation: Callable[[], Result],
        *expected: type[Exception],
        retry: bool = True,
    ) -> Result:
        url = self.url if name is None else self._url_of(checked_name(name))
        return self._connection.call(action, url, operation, *expected, retry=retry)
