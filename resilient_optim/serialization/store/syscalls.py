"""The system calls behind durability, and what to do where a file system lacks them."""

from __future__ import annotations

import errno
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any

UNSUPPORTED = frozenset({errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP})
IN_USE_SECONDS = 10.0
# ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION and ERROR_LOCK_VIOLATION
_WINDOWS_IN_USE = frozenset({5, 32, 33})
_IOV_MAX = 1024
_AT_FDCWD = -100
_RENAME_NOREPLACE = 1
_SYNC_FILE_RANGE_WRITE = 2


def sync(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # There, fsync stops at the drive's cache. Network mounts refuse the stronger call.
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in UNSUPPORTED | {errno.ENOTTY}:
                raise
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


def sync_directory(path: str) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # On Windows, or in a directory that we may enter but not list.
        return
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


def make_directories(path: str) -> None:
    """Like `os.makedirs`, but each new directory survives a power cut."""
    parent = os.path.dirname(path)
    if os.path.isdir(path) or parent == path:
        return
    make_directories(parent)
    with suppress(FileExistsError):
        os.mkdir(path)
    sync_directory(parent)


def start_writeback(descriptor: int, offset: int, length: int) -> None:
    """Have the disk start on a range without waiting for it. Only a hint: `sync` reports errors."""
    if call := _linux_call("sync_file_range"):
        from ctypes import c_int64

        call(descriptor, c_int64(offset), c_int64(length), _SYNC_FILE_RANGE_WRITE)


def is_in_use(error: OSError) -> bool:
    """Windows neither renames nor removes what a reader or a virus scanner has open."""
    return getattr(error, "winerror", None) in _WINDOWS_IN_USE


def when_free(call: Callable[..., None], *paths: str) -> None:
    """Rename or remove a file, waiting a while for other processes to close it."""
    pause, deadline = 0.005, time.monotonic() + IN_USE_SECONDS
    while True:
        try:
            return call(*paths)
        except OSError as error:
            if not is_in_use(error) or time.monotonic() >= deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 0.5)


def rename_exclusively(source: str, target: str) -> None:
    """Rename, unless `target` exists. Raises one of `UNSUPPORTED` where that cannot be atomic."""
    if os.name == "nt":
        when_free(os.rename, source, target)
        return
    call = _linux_call("renameat2")
    if call is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if call(_AT_FDCWD, os.fsencode(source), _AT_FDCWD, os.fsencode(target), _RENAME_NOREPLACE):
        from ctypes import get_errno

        code = get_errno()
        raise OSError(code, os.strerror(code), target)


def read_at(descriptor: int, offset: int, views: Sequence[memoryview]) -> int:
    """Fill the views in turn, perhaps not to the end. Returns the number of bytes."""
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, list(islice(views, _IOV_MAX)), offset)
    with open(descriptor, "rb", buffering=0, closefd=False) as file:
        file.seek(offset)
        return file.readinto(views[0])


@cache
def _linux_call(name: str) -> Any:
    if sys.platform != "linux":
        return None
    try:
        import ctypes
    except ImportError:  # Python was built without libffi.
        return None
    return getattr(ctypes.CDLL(None, use_errno=True), name, None)
