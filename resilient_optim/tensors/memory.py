"""Host memory: how much is available, and tensors that are about to be overwritten in full."""

from __future__ import annotations

import ctypes
import gc
import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from ..schema.slots import Shape

_HUGE_PAGE = 2 << 20
_NEW_OBJECTS = 250_000
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_CGROUP_FILES = {
    "": ("memory.max", "anon"),
    "memory": ("memory.limit_in_bytes", "total_rss"),
}
"""By controller, for versions 2 and 1: the limit, and the use that cannot be reclaimed."""


@cache
def _madvise() -> Any:
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return None
    function = ctypes.CDLL(None).madvise
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function


def host_tensor(shape: Shape, dtype: torch.dtype, *, pinned: bool = False) -> Tensor:
    """As `torch.empty`, on huge pages where Linux has them.

    With small pages, faulting them in takes longer than reading a cached file into them.
    """
    tensor = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pinned)
    if tensor.nbytes >= _HUGE_PAGE and not pinned and _madvise():
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        length = (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        _madvise()(tensor.data_ptr() + skipped, length, mmap.MADV_HUGEPAGE)  # only a hint
    return tensor


@contextmanager
def fewer_collections(wanted: bool = True) -> Iterator[None]:
    """Have Python's garbage collector wait for more new objects than it does by default.

    A save or a load makes dozens for each tensor, and none is garbage before the end. That many set
    off full collections, each of which goes through all the objects of torch and the model.
    """
    before = gc.get_threshold()
    raised = (_NEW_OBJECTS, *before[1:])
    try:
        if wanted and 0 < before[0] < _NEW_OBJECTS:
            gc.set_threshold(*raised)
        yield
    finally:
        if before != raised and gc.get_threshold() == raised and wanted:
            gc.set_threshold(*before)


def available(sharing: int = 1) -> int:
    """The bytes that this process may take, if `sharing` processes take as much."""
    room = min([psutil.virtual_memory().available, *_room_in_cgroups()]) // sharing
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            room = min(room, limit - process.memory_info().vms)
    return max(0, room)


def _room_in_cgroups() -> Iterator[int]:
    """Containers and cluster jobs are limited there, while psutil sees the whole machine."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in _CGROUP_FILES:
            (limit, used), own = _CGROUP_FILES[controller], Path(path.lstrip("/"))
            for folder in (_CGROUPS / controller / part for part in (own, *own.parents)):
                with suppress(OSError, ValueError, KeyError):  # no limit there
                    use = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield int((folder / limit).read_text()) - int(use[used])
