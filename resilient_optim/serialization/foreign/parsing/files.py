"""Files and folders of other tools, on any store."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ....schema.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    ResilientOptimError,
    StorageError,
    UnsupportedFormatError,
)
from ....schema.text import printable
from ...store import ListingUnsupportedError, Store, open_store
from ...store.base import is_plain_name

MAX_JSON_BYTES = 100_000_000
_READ_AHEAD = 1 << 16


@dataclass(frozen=True)
class ForeignFile:
    """`size` bytes of a file from `start` on. A distributed checkpoint packs many into one."""

    store: Store
    name: str
    size: int
    start: int = 0

    @property
    def url(self) -> str:
        return printable(f"{self.store.url.rstrip('/')}/{self.name}")

    @property
    def kind(self) -> str:
        """The name in lower case, by which to tell what the file is."""
        return self.name.lower()

    def corrupt(self, cause: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(f"{self.url} {printable(cause)}")

    def unsupported(self, cause: str) -> UnsupportedFormatError:
        return UnsupportedFormatError(f"{self.url} {printable(cause)}")

    def cut_short(self) -> CorruptCheckpointError:
        return self.corrupt("is cut short: its download or its save did not finish. Get it again.")

    def window(self, offset: int, size: int) -> ForeignFile:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise self.cut_short()
        return replace(self, start=self.start + offset, size=size)

    def read(self, offset: int, size: int) -> Tensor:
        """Bytes as a uint8 tensor, which is aligned for any dtype."""
        window = self.window(offset, size)
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        try:
            if size:
                self.store.read_into(self.name, window.start, data.numpy().data)
        except EOFError:
            raise self.cut_short() from None
        except FileNotFoundError:
            raise self.corrupt("has disappeared since it was opened.") from None
        return data

    def bytes(self, offset: int, size: int) -> bytes:
        return self.read(offset, size).numpy().tobytes()

    def stream(self) -> io.BufferedReader:
        return io.BufferedReader(_FileStream(self), _READ_AHEAD)

    def head(self) -> Any:
        """The first bytes. Raises for an empty file, a Git LFS pointer or a web page."""
        head = self.bytes(0, min(self.size, 64))
        if not head:
            raise self.corrupt("is empty: its download or its save did not finish. Get it again.")
        if head.startswith(b"version https://git-lfs"):
            raise self.unsupported("is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
        if head.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
            raise self.unsupported("is a web page, not a checkpoint. Download the raw file.")
        return head

    def json(self, limit: int = MAX_JSON_BYTES) -> Any:
        self.head()
        if self.size > limit:
            raise self.unsupported(f"is larger than the limit of {limit:,} bytes for such a file.")
        with self.parsing("JSON"):
            return json.loads(self.bytes(0, self.size))

    @contextmanager
    def parsing(self, what: str) -> Iterator[None]:
        """Report any unexpected error in the block as damage to this file."""
        try:
            yield
        except ResilientOptimError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"[:200]
            raise self.corrupt(f"is damaged: it is not well-formed {what} ({cause}).") from error


class _FileStream(io.RawIOBase):
    def __init__(self, file: ForeignFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._file.size - self._position))
        if count:
            buffer[:count] = self._file.bytes(self._position, count)
        self._position += count
        return count


class ForeignFolder:
    """A directory. Where the store has no listings, files are still found by name."""

    def __init__(self, store: Store) -> None:
        self.store, self.url = store, printable(store.url)

    @cached_property
    def listing(self) -> dict[str, bool]:
        """Whether each entry is a directory."""
        try:
            return {entry.name: entry.is_dir for entry in self.store.entries()}
        except ListingUnsupportedError:
            return {}

    def names(self, *, folders: bool = False) -> list[str]:
        return sorted(name for name, is_dir in self.listing.items() if is_dir == folders)

    def child(self, name: str) -> ForeignFolder:
        return ForeignFolder(self.store.child(name))

    def parent(self) -> ForeignFolder:
        return ForeignFolder(self.store.parent())

    def find(self, *names: str) -> ForeignFile | None:
        """The first of these files that exists, or else the first that does in another case."""
        for name in names:
            if file := self.file(name):
                return file
        with suppress(StorageError):  # files may be readable where listing is not allowed
            for name in names:
                if name.lower() in self._spellings:
                    return self.file(self._spellings[name.lower()])
        return None

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {name.lower(): name for name in self.names()}

    def file(self, name: str) -> ForeignFile | None:
        with suppress(FileNotFoundError):
            if is_plain_name(name):
                return ForeignFile(self.store, name, self.store.size(name))
        return None

    def require(self, name: str, wanted_by: ForeignFile) -> ForeignFile:
        if file := self.find(name):
            return file
        raise wanted_by.corrupt(
            f"needs the file {name!r}, which is missing. Copy the whole folder."
        )


def locate(url: Any, storage_options: dict[str, Any] | None) -> ForeignFile | ForeignFolder:
    folder = ForeignFolder(url if isinstance(url, Store) else open_store(url, storage_options))
    if folder.listing or folder.store.parent().url == folder.store.url:
        return folder
    return folder.parent().file(folder.store.name) or folder


def nothing_at(folder: ForeignFolder) -> ResilientOptimError:
    """The error for a folder in which nothing was found."""
    if folder.store.parent().url != folder.store.url and folder.parent().listing.get(
        folder.store.name
    ):
        return CheckpointNotFoundError(f"{folder.url} is an empty folder: it holds no checkpoint.")
    return CheckpointNotFoundError(f"There is no checkpoint at {folder.url}.")
