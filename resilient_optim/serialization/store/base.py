"""What the rest of the package asks of a directory on any file system."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple


class Entry(NamedTuple):
    name: str
    is_dir: bool
    size: int
    modified: float | None
    """Seconds since the epoch, if the store tells."""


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

    @abstractmethod
    def child(self, name: str) -> Store: ...

    @abstractmethod
    def parent(self) -> Store: ...

    @abstractmethod
    def entries(self) -> list[Entry]:
        """What the directory holds now; empty if it does not exist or is a file."""

    @abstractmethod
    def size(self, name: str) -> int:
        """The size of a file. A directory of that name counts as a missing file."""

    @abstractmethod
    def read(self, name: str, limit: int) -> bytes:
        """The whole file, or its first `limit` bytes if it is longer."""

    @abstractmethod
    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        """Fill `buffer` from `offset` on. Raises `EOFError` if the file ends first."""

    @abstractmethod
    def write(self, name: str, chunks: Iterable[bytes | memoryview], size: int) -> None:
        """Write a new file of `size` bytes durably, in bounded memory.

        A chunk is valid only until the next one is asked for. An exception from `chunks` passes
        through as it is. On any failure, what was written is removed.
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
