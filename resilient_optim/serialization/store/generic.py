"""A store on any fsspec file system. It uses only calls that do not expand globs."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from typing import Any

from fsspec import AbstractFileSystem

from ...schema.errors import StorageError
from .base import DirEntry, is_plain_name, slices, temporary_name
from .connection import CLEANUP_SECONDS, RefusedError, Result, layers
from .remote import RANGE_BYTES, RemoteStore, part_size

_BUCKET_PROTOCOLS = frozenset({"s3", "gs", "gcs", "abfs"})
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "created")
_NO_REPOSITORY = (
    "the repository or its branch does not exist, or is private. Create it first, or give a token "
    "that can read it, by `hf auth login`, HF_TOKEN or storage_options"
)
_LOCKS: dict[int, threading.RLock] = {}


class FsspecStore(RemoteStore):
    def entries(self) -> list[DirEntry]:
        return self._call("list", None, self._entries)

    def write(self, name: str, chunks: Iterable[bytes | memoryview], size: int) -> None:
        self._call("write", name, lambda: self._prepare(name, overwrite=False), FileExistsError)
        # The driver retries each block itself. Ours would send the same bytes a second time.
        step = partial(self._call, "write", name, patience=0)
        file = None
        try:
            file = step(lambda: self._fs.open(self._path(name), "wb", block_size=part_size(size)))
            for view in slices(chunks, size, RANGE_BYTES):
                step(partial(file.write, bytes(view)))
            step(file.close)
            self._call("write", name, lambda: self._check_size(name, size))
        except BaseException:
            # An open handle would publish its part of the file whenever it is collected.
            if file is not None:
                with suppress(StorageError):
                    step(file.close)
            self._clean_up(name)
            raise

    def commit(self, name: str, data: bytes, *, overwrite: bool) -> None:
        self._call("write", name, lambda: self._prepare(name, overwrite), FileExistsError)
        if not self._has_directories:
            self._call("write", name, lambda: self._put(name, data, overwrite), FileExistsError)
            return
        temporary = temporary_name(name)
        try:
            self.write(temporary, [data], len(data))
            rename = partial(self._rename, temporary, name, overwrite)
            self._call("write", name, rename, FileExistsError, patience=0)
        except BaseException:
            self._clean_up(temporary)
            raise

    def remove(self, name: str) -> None:
        self._call("remove", name, lambda: self._remove(name))

    def remove_if_empty(self) -> None:
        def remove() -> None:
            is_dir = self._has_directories and self._parts and self._fs.isdir(self._path())
            if is_dir and not self._entries():
                with suppress(FileNotFoundError, NotADirectoryError):
                    self._fs.rmdir(self._path())

        self._call("remove", None, remove)

    def _call(
        self,
        action: str,
        name: str | None,
        operation: Callable[[], Result],
        *expected: type[Exception],
        patience: float | None = None,
    ) -> Result:
        def guarded() -> Result:
            if self._backend.async_impl:
                return operation()
            # A blocking driver shares one socket or file position, and may need its cache on.
            with _LOCKS.setdefault(os.getpid(), threading.RLock()):
                self._backend.dircache.clear()
                return operation()

        return super()._call(action, name, guarded, *expected, patience=patience)

    @property
    def _fs(self) -> Any:
        return self._connection.driver

    @property
    def _backend(self) -> Any:
        return list(layers(self._fs))[-1]

    @property
    def _backend_path(self) -> str:
        return self._path() if self._backend is self._fs else self._fs.path

    @property
    def _has_buckets(self) -> bool:
        protocol = self._backend.protocol
        return not _BUCKET_PROTOCOLS.isdisjoint([protocol] if type(protocol) is str else protocol)

    @property
    def _has_directories(self) -> bool:
        """Inferred from the driver having its own `mv`: fsspec's default copies and deletes."""
        return not self._has_buckets and type(self._backend).mv is not AbstractFileSystem.mv

    def _path(self, *names: str) -> str:
        address = self._address(*names)
        if self._has_buckets and {"?", "#"} & set(address):
            raise RefusedError("its driver would read '?' or '#' in a name as a version")
        return self._fs._strip_protocol(address)

    @contextmanager
    def _in_existing_bucket(self) -> Iterator[None]:
        """Drivers report a missing bucket or repository as a missing file: a new run."""
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):
            if self._backend.protocol == "hf":
                try:
                    self._backend.resolve_path(self._backend_path)
                except FileNotFoundError:
                    self._backend.invalidate_cache()  # It would remember this for ever.
                    raise RefusedError(_NO_REPOSITORY) from None
            if self._has_buckets:
                try:
                    self._backend.info(self._backend_path.strip("/").partition("/")[0])
                except FileNotFoundError:
                    raise RefusedError("the bucket does not exist. Create it first") from None
                except Exception as error:
                    # A right to the files need not include one to the bucket's own record.
                    if self._connection.is_transient(error):
                        raise
            raise FileNotFoundError from None

    def _entries(self) -> list[DirEntry]:
        path, listing = self._path(), []
        with suppress(FileNotFoundError), self._in_existing_bucket():
            listing = self._fs.ls(path, detail=True)
        found, path = [], path.strip("/")
        for info in listing:
            directory, _, name = info["name"].strip("/").rpartition("/")
            # A file is listed as itself, and a directory sometimes with its own marker.
            outside = path and directory == path.rpartition("/")[0]
            if not outside and is_plain_name(name):
                is_dir = info["type"] == "directory"
                found.append(
                    DirEntry(name, is_dir, 0 if is_dir else int(info["size"]), _time(info))
                )
        return sorted(found, key=lambda entry: entry.name)

    def _size(self, name: str) -> int:
        with self._in_existing_bucket():
            info = self._fs.info(self._path(name))
        if info["type"] == "directory":
            raise FileNotFoundError
        return int(info["size"])

    def _check_size(self, name: str, size: int) -> None:
        if (stored := self._size(name)) != size:
            raise RefusedError(f"the store kept {stored:,} bytes of {size:,}")

    def _start(self, name: str, limit: int) -> bytes:
        size = self._size(name)
        if size > limit:
            return self._fs.cat_file(self._path(name), start=0, end=limit)[:limit]
        # With no range, so that a longer file committed since is not cut to the old size.
        return self._fs.cat_file(self._path(name))[:limit]

    def _fill(self, name: str, offset: int, view: memoryview) -> None:
        end = offset + len(view)
        try:
            data = self._fs.cat_file(self._path(name), start=offset, end=end)
        except Exception:
            if self._size(name) < end:  # Each driver has its own error for this.
                raise EOFError from None
            raise
        if len(data) < len(view):
            raise EOFError
        if len(data) > len(view):
            raise RefusedError("the driver sent more than the range that was asked for")
        view[:] = data

    def _exists(self, name: str) -> bool:
        """Unlike fsspec's `exists`, this raises on an error instead of returning False."""
        with suppress(FileNotFoundError):
            self._size(name)
            return True
        return False

    def _prepare(self, name: str, overwrite: bool) -> None:
        if self._exists(name) and not overwrite:
            raise FileExistsError
        if self._has_directories:
            try:
                self._fs.makedirs(self._path(), exist_ok=True)
            except FileExistsError:
                raise RefusedError("a file has the name of its directory") from None

    def _put(self, name: str, data: bytes, overwrite: bool) -> None:
        # Checked again: a blocking driver now holds the lock, and may ignore the mode.
        if not (overwrite or self._has_buckets) and self._exists(name):
            raise FileExistsError
        try:
            self._fs.pipe_file(self._path(name), data, mode="overwrite" if overwrite else "create")
        except Exception as error:
            # After a lost reply, the driver's second attempt conflicts with its first.
            if not self._exists(name):
                if isinstance(error, FileExistsError):
                    raise RefusedError("a file is in its way") from None
                raise
            if self._start(name, len(data) + 1) != data:
                if overwrite:
                    raise
                raise FileExistsError from None

    def _rename(self, temporary: str, name: str, overwrite: bool) -> None:
        if not overwrite and self._exists(name):
            raise FileExistsError
        if self._fs.isdir(self._path(name)):  # The file would land inside it.
            raise RefusedError("a directory has that name")
        self._fs.mv(self._path(temporary), self._path(name))

    def _remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._size(name)
            self._fs.rm_file(self._path(name))

    def _clean_up(self, name: str) -> None:
        with suppress(StorageError):
            self._call("remove", name, lambda: self._remove(name), patience=CLEANUP_SECONDS)


def _time(info: dict[str, Any]) -> float | None:
    for key in _TIME_KEYS:
        if isinstance(value := info.get(key), datetime):
            return value.timestamp()
        if isinstance(value, int | float):
            return float(value)
    return None
