"""A directory on a mounted file system."""

from __future__ import annotations

import errno
import os
import stat
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from ...schema.errors import StorageError
from ...schema.text import printable
from . import syscalls
from .base import DirEntry, Store, byte_view, checked_name, slices, temporary_name
from .syscalls import is_in_use, when_free

WRITEBACK_BYTES = 8 << 20
STALE_CLAIM_SECONDS = 30.0
_BINARY = getattr(os, "O_BINARY", 0)
_NO_SUCH_CALL = syscalls.UNSUPPORTED | {errno.EPERM, errno.EMLINK, errno.EXDEV}
_ABSENT = (FileNotFoundError, NotADirectoryError)


class LocalStore(Store):
    concurrency = 4

    def __init__(self, path: str) -> None:
        # Dropping "link/.." as text would lead elsewhere than the system does.
        resolve = os.path.realpath if os.pardir in path.split(os.sep) else os.path.abspath
        self.path = self.url = resolve(path)
        self.name = os.path.basename(self.path)

    def child(self, name: str) -> LocalStore:
        return LocalStore(self._path(name))

    def parent(self) -> LocalStore:
        return LocalStore(os.path.dirname(self.path))

    def entries(self) -> list[DirEntry]:
        found = []
        with _reporting("list", self.path), suppress(*_ABSENT), os.scandir(self.path) as listing:
            for item in listing:
                try:
                    status = item.stat()
                except OSError as error:
                    if isinstance(error, _ABSENT) or error.errno == errno.ELOOP:
                        continue  # Removed meanwhile, or a link that leads nowhere.
                    raise
                is_dir = stat.S_ISDIR(status.st_mode)
                size = 0 if is_dir else status.st_size
                found.append(DirEntry(item.name, is_dir, size, status.st_mtime))
        return sorted(found)

    def size(self, name: str) -> int:
        path = self._path(name)
        with _reporting("read", path, FileNotFoundError):
            return _file_size(path)

    def read(self, name: str, limit: int) -> bytes:
        with self._reading(name) as descriptor, open(descriptor, "rb", closefd=False) as file:
            return file.read(min(limit, os.fstat(descriptor).st_size))

    def read_into(self, name: str, offset: int, *buffers: memoryview) -> None:
        views = deque(filter(None, map(byte_view, buffers)))
        end = offset + sum(map(len, views))
        with self._reading(name) as descriptor:
            fits = end <= os.fstat(descriptor).st_size
            while fits and views and (count := syscalls.read_at(descriptor, offset, views)):
                offset += count
                while views and count >= len(views[0]):
                    count -= len(views.popleft())
                if count:
                    views[0] = views[0][count:]
        if views:
            raise EOFError(f"{printable(self._path(name))} ends before byte {end:,}.")

    def write(self, name: str, chunks: Iterable[bytes | memoryview], size: int) -> None:
        path = self._path(name)
        self._write_file(path, chunks, size)
        with _removed_on_failure(path), _reporting("write", path):
            syscalls.sync_directory(self.path)

    def commit(self, name: str, data: bytes, *, overwrite: bool) -> None:
        path, temporary = self._path(name), self._path(temporary_name(name))
        self._write_file(temporary, [data], len(data))
        try:
            with _reporting("write", path, FileExistsError):
                published = (_replace if overwrite else _publish)(temporary, path)
                if overwrite and not published:
                    self.remove(name)
            if not published:
                # Buckets mounted without renames show a file only once it is closed.
                self._write_file(path, [data], len(data))
        finally:
            with suppress(OSError):
                when_free(os.unlink, temporary)
        with _reporting("write", path):
            syscalls.sync_directory(self.path)
            # Whoever made this directory may have died before syncing its parent.
            syscalls.sync_directory(os.path.dirname(self.path))

    def remove(self, name: str) -> None:
        path = self._path(name)
        with _reporting("remove", path), suppress(*_ABSENT):
            when_free(os.unlink, path)
            # A power cut must not bring a manifest back after its shards have gone.
            syscalls.sync_directory(self.path)

    def remove_if_empty(self) -> None:
        with _reporting("remove", self.path), suppress(*_ABSENT):
            try:
                os.rmdir(self.path)
            except OSError as error:
                stays = error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.EBUSY)
                if not (stays or is_in_use(error)):
                    raise

    def is_link(self) -> bool:
        return os.path.islink(self.path)

    def link_target(self) -> LocalStore | None:
        if not self.is_link():
            return None
        with _reporting("read", self.path):
            target = os.path.join(os.path.dirname(self.path), os.readlink(self.path))
        folder, name = os.path.split(target.rstrip(os.sep))
        return LocalStore(os.path.join(os.path.realpath(folder), name))

    def _path(self, name: str) -> str:
        return os.path.join(self.path, checked_name(name))

    @contextmanager
    def _reading(self, name: str) -> Iterator[int]:
        path = self._path(name)
        with _reporting("read", path, FileNotFoundError):
            _file_size(path)  # Opening a named pipe would wait for ever.
            descriptor = os.open(path, os.O_RDONLY | _BINARY)
            try:
                yield descriptor
            finally:
                os.close(descriptor)

    def _create(self, path: str) -> int:
        for _ in range(8):  # A cleaner may remove the directory while it is still empty.
            with suppress(FileNotFoundError):
                return _open_new(path)
            with suppress(FileNotFoundError):
                syscalls.make_directories(self.path)
        return _open_new(path)

    def _write_file(self, path: str, chunks: Iterable[bytes | memoryview], size: int) -> None:
        with _reporting("write", path, FileExistsError):
            descriptor = self._create(path)
        with _removed_on_failure(path):
            try:
                _stream(descriptor, path, slices(chunks, size, WRITEBACK_BYTES))
            except BaseException:
                with suppress(OSError):
                    os.close(descriptor)
                raise
            with _reporting("write", path):
                os.close(descriptor)  # Network mounts may report a full disk only here.


def _stream(descriptor: int, path: str, views: Iterable[memoryview]) -> None:
    written = flushed = 0
    for view in views:  # Outside `_reporting`: the caller's errors are not the disk's.
        with _reporting("write", path):
            while view:
                count = os.write(descriptor, view)
                view, written = view[count:], written + count
        # Stop at a boundary, since writing to a page on its way to the disk can block.
        if (boundary := written - written % WRITEBACK_BYTES) > flushed:
            syscalls.start_writeback(descriptor, flushed, boundary - flushed)
            flushed = boundary
    with _reporting("write", path):
        syscalls.sync(descriptor)


def _open_new(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY, 0o666)


def _file_size(path: str) -> int:
    with suppress(NotADirectoryError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            return status.st_size
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


def _publish(temporary: str, path: str) -> bool:
    """Give a file its name unless that is taken. False if the file system has no way to."""
    identity = os.stat(temporary)
    for move in (os.link, syscalls.rename_exclusively, _rename_under_claim):
        try:
            move(temporary, path)
        except OSError as error:
            if _is_at(identity, path):
                return True
            if error.errno not in _NO_SUCH_CALL:
                raise
        else:
            return True
    return False


def _replace(temporary: str, path: str) -> bool:
    """Rename over whatever is there. False if the file system cannot rename."""
    identity = os.stat(temporary)
    try:
        when_free(os.replace, temporary, path)
    except OSError as error:
        if error.errno in syscalls.UNSUPPORTED:
            return False
        if not _is_at(identity, path):
            raise
    return True


def _is_at(identity: os.stat_result, path: str) -> bool:
    """NFS reports a link or a rename as failed when only its reply was lost."""
    try:
        return identity.st_ino != 0 and os.path.samestat(identity, os.stat(path))
    except OSError:
        return False


def _rename_under_claim(temporary: str, path: str) -> None:
    """Check, then rename, while a claim file keeps other writers waiting."""
    claim = f"{path}.{'0' * 16}.tmp"
    while True:
        with suppress(FileExistsError):
            os.close(_open_new(claim))
            break
        with suppress(FileNotFoundError):
            if abs(time.time() - os.stat(claim).st_mtime) > STALE_CLAIM_SECONDS:
                when_free(os.unlink, claim)  # Its owner was killed.
        time.sleep(0.01)
    try:
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        when_free(os.rename, temporary, path)
    finally:
        with suppress(OSError):
            when_free(os.unlink, claim)


@contextmanager
def _removed_on_failure(path: str) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with suppress(OSError):
            when_free(os.unlink, path)
        raise


@contextmanager
def _reporting(action: str, path: str, *expected: type[OSError]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, (StorageError, *expected)):
            raise
        reason = error.strerror or str(error)
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            reason = f"the disk is full ({reason}). Free some space, or save elsewhere"
        elif is_in_use(error):
            reason = f"it is open in another program, or read-only ({reason.rstrip('.')})"
        raise StorageError(f"Cannot {action} {printable(path)}: {reason}.") from error
