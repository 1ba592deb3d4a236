"""Host-side helpers for launching Triton kernels, on CUDA or in the interpreter."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
from torch import Tensor

from .device import locate

INTERPRETED = not isinstance(locate, triton.JITFunction)


def on(device: torch.device) -> AbstractContextManager[Any]:
    """Make a device the current one: Triton launches there, wherever the tensors are."""
    return nullcontext() if INTERPRETED else torch.cuda.device(device)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to the device from pinned memory, which does not block the host."""
    return tensor if INTERPRETED else tensor.pin_memory().to(device, non_blocking=True)
