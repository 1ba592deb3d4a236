"""Find and remove the files that failed or killed saves left, and never those of running ones.

Each file's name has its save's id, which encodes the machine and the process. On the same machine
that tells whether the save still runs, with no lock or lease. From another machine, only the age of
the files can.
"""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

from ...schema.errors import StorageError
from ..format.filenames import SHARD_NAME, SHARED, SHARED_NAME, STEP_NAME, TEMPORARY_NAME
from ..format.manifest import checksum
from ..store import DirEntry, Store
from .listing import read_info

IDLE_SECONDS = 3600.0
"""A save that has written nothing for this long counts as dead."""
_running: set[str] = set()


@cache
def _machine() -> str:
    """An id that is equal for exactly those processes that share a PID namespace."""
    if sys.platform == "linux":
        with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
            marks = (file.read(), os.readlink("/proc/self/ns/pid"), os.uname().nodename)
            return checksum(repr(marks).encode())[:10]
    return os.urandom(5).hex()


@contextmanager
def running_save() -> Iterator[str]:
    """A new save's id: 10 hex digits for the machine, 6 for the process and 10 at random."""
    save = f"{_machine()}{os.getpid() % (1 << 24):06x}{os.urandom(5).hex()}"
    _running.add(save)
    try:
        yield save
    finally:
        _running.discard(save)


def has_ended(save: str, active: float | None) -> bool:
    """Whether a save has stopped. `active` is when it last wrote, if the store tells."""
    if len(save) == 26 and save.startswith(_machine()):
        process = int(save[10:16], 16)
        if process == os.getpid():
            return save not in _running
        if not _exists(process):
            return True
    return active is not None and time.time() - active > IDLE_SECONDS


def _exists(process: int) -> bool:
    if sys.platform != "win32":  # where signal 0 is not harmless
        try:
            os.kill(process, 0)
        except OSError as error:
            return not isinstance(error, ProcessLookupError)
    return True


def of_ended_saves(entries: Iterable[DirEntry], pattern: re.Pattern[str]) -> set[str]:
    """The files of stopped saves. Call it before reading manifests: one may commit in between."""
    saves: dict[str, list[DirEntry]] = {}
    for entry in entries:
        if not entry.is_dir and (match := pattern.fullmatch(entry.name)):
            saves.setdefault(match["save"], []).append(entry)
    return {
        entry.name
        for save, files in saves.items()
        if has_ended(save, max((file.modified for file in files if file.modified), default=None))
        for entry in files
    }


def find_leftovers(store: Store, released: Collection[str] = ()) -> list[DirEntry]:
    """The unused files in a checkpoint's directory. A replaced manifest listed `released`."""
    entries = [entry for entry in store.entries() if not entry.is_dir]
    shards = {entry.name for entry in entries if SHARD_NAME.fullmatch(entry.name)}
    temporary = {entry.name for entry in entries if TEMPORARY_NAME.fullmatch(entry.name)}
    dead = of_ended_saves(entries, SHARD_NAME) | (shards & set(released))
    if not dead and not temporary:
        return []
    saved = read_info(store, 0)
    if saved and saved.status in ("damaged", "unsupported"):
        return []  # nothing says which shards are the checkpoint's
    unlisted = shards - set(saved.files if saved else ())
    names = unlisted | temporary if unlisted <= dead else unlisted & dead
    return [entry for entry in entries if entry.name in names]


def remove_leftovers(store: Store, released: Collection[str] = ()) -> None:
    for entry in find_leftovers(store, released):
        store.remove(entry.name)


def abort_dead_uploads(store: Store, *, run: bool) -> None:
    """Abort the multipart uploads of stopped saves, if the credentials allow it."""
    with suppress(StorageError):
        for upload in store.pending_uploads():
            folder, _, name = upload.path.rpartition("/")
            ours = (STEP_NAME.fullmatch(folder) or folder == SHARED) if run else not folder
            match = (SHARED_NAME if folder == SHARED else SHARD_NAME).fullmatch(name)
            if ours and match and has_ended(match["save"], upload.active):
                store.abort_upload(upload)
