"""Run jobs with Triton: on CUDA, or on CPU tensors under `TRITON_INTERPRET=1`."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..batch import Job
from . import source
from .checking import passes_check as passes_check
from .checking import trusts as trusts
from .compiler import VECTOR, kernel_for
from .launching import INTERPRETED, on, upload
from .micro_adam import run_micro_adam as run_micro_adam
from .source import TILE as TILE

BLOCKS_PER_UNIT = source.ROUNDS


def obstacle(device: torch.device) -> str | None:
    if INTERPRETED and device.type != "cpu":  # it would follow the table's addresses on the host
        return "Triton's interpreter serves CPU tensors only. Unset TRITON_INTERPRET"
    if not INTERPRETED and device.type != "cuda":
        return "Triton needs a CUDA device, or TRITON_INTERPRET=1. Move the model to a GPU"
    return None


def launch(job: Job) -> None:
    """Tensors that vectors cannot reach get a launch of their own.

    That is settled at each step, since a gradient may move, as in DDP's buckets.
    """
    kernel = kernel_for(job.signature)
    table = np.frombuffer(job.table, np.int64).reshape(-1, kernel.program.width)
    scalars = np.array(job.scalars).reshape(len(table), len(kernel.program.scalars))
    aligned = kernel.is_aligned(table)
    with on(job.device), np.errstate(all="ignore"):
        table = kernel.completed(table, scalars)
        for vector, rows in (VECTOR, table[aligned]), (1, table[~aligned]):
            if len(rows):
                units = rows[:, 1] - rows[:, 0]
                rows[:, 1] = units.cumsum()
                rows[:, 0] = rows[:, 1] - units
                uploaded = upload(torch.from_numpy(rows), job.device)
                kernel.function[(int(rows[-1, 1]),)](uploaded, len(rows), vector, **kernel.options)


def combine(partials: Tensor, how: str) -> Tensor:
    return partials.sum(1) if how == "sum" else partials.amax(1)
