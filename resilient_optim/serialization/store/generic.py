"""Any fsspec file system, through the calls that take names literally."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from .base import Entry, slices
from .remote import RANGE_BYTES, RemoteStore

_LOCK = threading.Lock()


class FsspecStore(RemoteStore):
    @property
    def _fs(self) -> Any:
        return self._connection.driver()[0]

    def _path(self, *names: str) -> str:
        return "/".join(("", *self._parts, *names))

    def entries(self) -> list[Entry]:
        def listing() -> list[Entry]:
            with suppress(FileNotFoundError):
                return sorted(
                    Entry(i["name"].rpartition("/")[2], i["type"] == "directory", i["size"], None)
                    for i in self._fs.ls(self._path(), detail=True)
                    if i["name"] != self._path()
                )
            return []

        return self._call("list", None, listing)

    def _size(self, name: str) -> int:
        info = self._fs.info(self._path(name))
        if info["type"] != "file":
            raise FileNotFoundError
        return int(info["size"])

    def size(self, name: str) -> int:
        return self._call("read", name, lambda: self._size(name), FileNotFoundError)

    def read(self, name: str, limit: int) -> bytes:
        return self._call(
            "read", name, lambda: self._fs.cat_file(self._path(name), 0, limit), FileNotFoundError
        )

    def _fill(self, name: str, offset: int, view: memoryview) -> None:
        data = self._fs.cat_file(self._path(name), offset, offset + len(view))
        if len(data) < len(view):
            raise EOFError
        view[:] = data

    def write(self, name: str, chunks: Iterable[bytes | memoryview], size: int) -> None:
        data = b"".join(bytes(view) for view in slices(chunks, size, RANGE_BYTES))
        self.commit(name, data, overwrite=False)

    def commit(self, name: str, data: bytes, *, overwrite: bool) -> None:
        mode = "overwrite" if overwrite else "create"
        with _LOCK:
            self._call(
                "write",
                name,
                lambda: self._fs.pipe_file(self._path(name), data, mode=mode),
                FileExistsError,
            )

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._call(
                "remove", name, lambda: self._fs.rm_file(self._path(name)), FileNotFoundError
            )
