"""`Store`: the interface to a directory on any file system."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...schema.errors import InvalidArgumentError, StorageError


class ListingUnsupportedError(StorageError):
    """The store serves files by name, but cannot say which there are."""


class DirEntry(NamedTuple):
    """A file or a directory in a listing."""

    name: str
    is_dir: bool
    size: int
    modified: float | None
    """Seconds since the epoch, if the store tells."""


class PendingUpload(NamedTuple):
    path: str
    """Relative to the directory that was asked."""
    upload_id: str
    active: float
    """When it began or last received a part, in seconds since the epoch."""


class Store(ABC):
    """One directory, which need not exist yet. Names are literal, and never hold a separator.

    Every method may be called from several threads. A missing file raises `FileNotFoundError`;
    any other failure raises `StorageError`, with no secret in it.
    """

    url: str
    """For messages: holds no credentials."""
    name: str
    """The last component of the path."""
    concurrency: int
    """How many reads or writes are worth running at once."""
    remote: bool = False
    """Whether a request spends its time waiting for a server."""

    @abstractmethod
    def child(self, name: str) -> Store: ...

    @abstractmethod
    def parent(self) -> Store: ...

    @abstractmethod
    def entries(self) -> list[DirEntry]:
        """What the directory holds now; empty if it does not exist or is a file."""

    @abstractmethod
    def size(self, name: str) -> int:
        """The size of a file. A directory of that name counts as a missing file."""

    @abstractmethod
    def read(self, name: str, limit: int) -> bytes:
        """The whole file, or its first `limit` bytes if it is longer."""

    @abstractmethod
    def read_into(self, name: str, offset: int, *buffers: memoryview) -> None:
        """Fill each buffer in turn, from `offset` on. Raises `EOFError` if the file ends first."""

    @abstractmethod
    def write(self, name: str, chunks: Iterable[bytes | memoryview], size: int) -> None:
        """Write a new file of `size` bytes durably, in bounded memory.

        A chunk is valid only until the next one is asked for. An exception from `chunks` passes
        through as it is. On any failure, what was written is removed. A name that is taken raises
        `FileExistsError`, but only `commit` settles a race for one.
        """

    @abstractmethod
    def commit(self, name: str, data: bytes, *, overwrite: bool) -> None:
        """Make a small file appear whole or not at all, after all earlier writes are durable.

        Without `overwrite`, exactly one of several racing writers wins, and the others get
        `FileExistsError`.
        """

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file, if it is there."""

    @abstractmethod
    def remove_if_empty(self) -> None:
        """Remove the directory itself, if the store has directories and this one is empty."""

    def tree(self, most_requests: int) -> dict[str, dict[str, str]]:
        """The files in subdirectories, each with a version that changes with its bytes, or "".

        It spares a request for each directory. One that is missing from it may exist all the same:
        not every store can list like this, or within `most_requests`.
        """
        return {}

    def is_link(self) -> bool:
        """Whether the directory is a symbolic link, whose files belong somewhere else."""
        return False

    def link_target(self) -> Store | None:
        """Where the link leads, which may be another link. None if the directory is no link."""
        return None

    def pending_uploads(self) -> list[PendingUpload]:
        """Unfinished uploads at any depth below the directory, which `entries` does not show."""
        return []

    def abort_upload(self, upload: PendingUpload) -> None:
        """Abort one of `pending_uploads`."""
        raise InvalidArgumentError(f"{self.url} has no pending uploads.")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.url!r}>"


def is_plain_name(name: str) -> bool:
    return not (name in ("", ".", "..") or "/" in name or os.sep in name or "\0" in name)


def checked_name(name: str) -> str:
    """Refuse a name that could lead out of its directory."""
    if not is_plain_name(name):
        raise InvalidArgumentError(f"{name!r} is not a plain file name.")
    return name


def temporary_name(name: str) -> str:
    return f"{name}.{os.urandom(8).hex()}.tmp"


def byte_view(data: bytes | bytearray | memoryview) -> memoryview:
    view = memoryview(data)
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def scatter(data: memoryview, buffers: Iterable[memoryview]) -> None:
    """Fill each buffer in turn from the start of `data`."""
    for view in map(byte_view, buffers):
        view[:], data = data[: len(view)], data[len(view) :]


def slices(chunks: Iterable[bytes | memoryview], size: int, most: int) -> Iterator[memoryview]:
    """Cut `chunks` into views of at most `most` bytes, and check that they add up to `size`."""
    seen = 0
    for chunk in chunks:
        view = byte_view(chunk)
        seen += len(view)
        if seen > size:
            raise InvalidArgumentError(f"A file of {size:,} bytes was given more than that.")
        for start in range(0, len(view), most):
            yield view[start : start + most]
    if seen < size:
        raise InvalidArgumentError(f"A file of {size:,} bytes was given only {seen:,}.")
