"""Run jobs with Triton: on CUDA, or on CPU tensors under `TRITON_INTERPRET=1`."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from ..batch import Job
from . import device as library
from . import source
from .checking import trusts as trusts
from .compiler import VECTOR, kernel_for
from .source import TILE as TILE

BLOCKS_PER_UNIT = source.BLOCKS * source.ROUNDS
ALIGNMENT = VECTOR
INTERPRETED = not isinstance(library.locate, triton.JITFunction)


def obstacle(device: torch.device) -> str | None:
    if INTERPRETED and device.type != "cpu":  # it would follow the table's addresses on the host
        return "Triton's interpreter serves CPU tensors only. Unset TRITON_INTERPRET"
    if not INTERPRETED and device.type != "cuda":
        return "Triton needs a CUDA device, or TRITON_INTERPRET=1. Move the model to a GPU"
    return None


def on(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, wherever the tensors are."""
    return nullcontext() if INTERPRETED else torch.cuda.device(device)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, the copy waits for nothing."""
    return tensor if INTERPRETED else tensor.pin_memory().to(device, non_blocking=True)


def launch(job: Job) -> None:
    kernel = kernel_for(job.signature)
    table = np.frombuffer(job.table, np.int64).reshape(-1, kernel.program.width)
    scalars = np.array(job.scalars).reshape(len(table), len(kernel.program.scalars))
    with on(job.device), np.errstate(all="ignore"):
        rows = upload(torch.from_numpy(kernel.completed(table, scalars)), job.device)
        kernel.function[(job.units,)](rows, len(table), kernel.vector(table), **kernel.options)


def combine(partials: Tensor, how: str) -> Tensor:
    return partials.sum(1) if how == "sum" else partials.amax(1)
