"""Run one kernel on several threads, on torch's own pool where that is OpenMP.

Torch's workers spin for a while after each operation, so a second pool would compete with them for
the cores at the very moment when the backward pass ends and the step begins.
"""

from __future__ import annotations

import ctypes
import os
import threading
from functools import cache
from pathlib import Path
from typing import Any

import torch

_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_IMPORTED_BY = os.getpid()
_FORKED_WITHOUT_EXEC = 0x40


@cache
def _openmp() -> Any:
    """`GOMP_parallel` of the OpenMP library that torch is linked to, if there is one."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


@cache
def _is_forked(pid: int) -> bool:
    """Whether this is a forked child. Linux also tells of a fork before this module's import."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except (OSError, ValueError, IndexError):
        flags = 0
    return pid != _IMPORTED_BY or bool(flags & _FORKED_WITHOUT_EXEC)


def run_parallel(kernel: int, job: int, threads: int) -> None:
    """Call the C function at `kernel` with `job` on each thread, without the GIL."""
    # An OpenMP pool does not survive a fork: the child would wait for workers that it lacks.
    if threads > 1 and not _is_forked(os.getpid()) and _openmp():
        _openmp()(kernel, job, threads, 0)
        return
    function = _KERNEL(kernel)
    workers = [threading.Thread(target=function, args=(job,)) for _ in range(threads - 1)]
    for worker in workers:
        worker.start()
    try:
        function(job)
    finally:
        for worker in workers:
            worker.join()
