"""Run jobs on the CPU, with kernels that Numba compiles."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Hashable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ...schema.slots import BLOCK
from ..batch import Job
from ..program import HEADER, Signature, trace
from .compiler import compile_kernel
from .micro_adam import run_micro_adam as run_micro_adam
from .reducing import TILE as TILE
from .threads import run_parallel

BLOCKS_PER_UNIT = 1
_BLOCKS_PER_CLAIM = 256
_CLAIMS = 256
"""At most, in a launch: long runs suit the processor's prefetching."""
_SIDES = [HEADER.index(name) for name in ("rows", "columns")]


def obstacle(device: torch.device) -> str | None:
    return None if device.type == "cpu" else "Numba's kernels are for the CPU. Move the model there"


def trusts(signature: Signature, scalars: list[float], device: torch.device) -> bool:
    return True


def passes_check(key: Hashable, name: str, agrees: Callable[[], bool]) -> bool:
    return True


@lru_cache(maxsize=1024)
def _kernel(signature: Signature) -> tuple[int, int]:
    """Its address, and the length of a row of its table."""
    program = trace(signature)
    return compile_kernel(program).address, program.width


def launch(job: Job) -> None:
    (kernel, width), claim = _kernel(job.signature), max(_BLOCKS_PER_CLAIM, job.units // _CLAIMS)
    if job.signature.reduces:  # as many elements, in tiles of any size
        rows, columns = (np.frombuffer(job.table, np.int64)[side::width] for side in _SIDES)
        claim = max(1, claim * BLOCK * job.units // max(1, int(rows @ columns)))
    addresses = job.table.buffer_info()[0], job.scalars.buffer_info()[0]
    shared = array("q", (0, job.units, *addresses, claim))
    threads = torch.get_num_threads() if job.units > claim else 1
    run_parallel(kernel, shared.buffer_info()[0], threads)


def combine(partials: Tensor, how: str) -> Tensor:
    # In NumPy, because the order of torch's sums depends on the number of threads.
    values = partials.numpy()
    with np.errstate(all="ignore"):
        result = values.sum(1, dtype=np.float64) if how == "sum" else values.max(1)
        return torch.from_numpy(result.astype(np.float32, copy=False))
