"""Send each update to the backend that should run it."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from ..schema.errors import InvalidArgumentError, ResilientOptimWarning
from . import torch_backend
from .reduction import Reduction
from .update import Update

BACKENDS = ("auto", "torch", "numba", "triton")


@cache
def _numba_backend() -> ModuleType | ImportError:
    try:
        from .cpu import backend
    except ImportError as error:
        return error
    return backend


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"Numba cannot be imported ({reason}), so optimizer steps on the CPU take the much slower "
        "torch path. Install numba, or pass backend='torch' to silence this.",
        ResilientOptimWarning,
        stacklevel=2,
    )


def check_backend(backend: str, device: torch.device) -> None:
    """Refuse a backend that was asked for by name and cannot serve this device."""
    if backend == "triton":
        raise InvalidArgumentError(f"backend='triton' cannot run on {device}. Use backend='auto'.")
    if backend != "numba":
        return
    if isinstance(problem := _numba_backend(), ImportError):
        raise InvalidArgumentError(f"backend='numba' needs Numba: {problem}. Install numba.")
    if device.type != "cpu":
        raise InvalidArgumentError(f"backend='numba' cannot run on {device}. Use backend='auto'.")


def run(updates: Iterable[Update], backend: str = "auto") -> None:
    """Apply the updates in place. What no fused kernel covers runs on the torch path."""
    batch = None
    for update in updates:
        if backend != "torch" and update.grad.is_cpu:
            fused = _numba_backend()
            if isinstance(fused, ImportError):
                _warn_once(str(fused))
            else:
                batch = batch or fused.Batch()
                if batch.add(update):
                    continue
        torch_backend.run(update)
    if batch:
        batch.run()


def reduce(reduction: Reduction, backend: str = "auto") -> tuple[Tensor | None, Tensor | None]:
    """The row and column statistics, at once. They do not depend on the number of threads."""
    return torch_backend.reduce(reduction)
