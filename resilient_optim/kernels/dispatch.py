"""Send each update and reduction to the backend that should run it."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..schema.errors import InvalidArgumentError, ResilientOptimWarning
from . import batch, torch_backend
from .batch import Backend, Batch, Job
from .reduction import Reduction
from .update import Update

BACKENDS = ("auto", "torch", "numba", "triton")
_MODULES = {"numba": ".cpu.backend", "triton": ".gpu.backend"}
_AUTOMATIC = {"cpu": "numba", "cuda": "triton"}


@cache
def load(name: str) -> Any:
    """A fused backend's module, or the `ImportError` that stands in its way."""
    try:
        return import_module(_MODULES[name], __package__)
    except ImportError as error:
        return error


def _obstacle(name: str, device: torch.device) -> str | None:
    module = load(name)
    if isinstance(module, ImportError):
        return f"{name.title()} cannot be imported ({module}). Install {name}"
    return module.obstacle(device)


def check_backend(backend: str, device: torch.device) -> None:
    """Refuse a backend that was asked for by name and cannot serve this device."""
    if backend in _MODULES and (obstacle := _obstacle(backend, device)):
        raise InvalidArgumentError(
            f"backend={backend!r} cannot run on {device}: {obstacle}, or use backend='auto'."
        )


@cache
def choose(backend: str, device: torch.device) -> Backend | None:
    """The fused backend for a device, or None for the torch path. Warns once about a lack."""
    check_backend(backend, device)
    name = _AUTOMATIC.get(device.type, "torch") if backend == "auto" else backend
    if name == "torch":
        return None
    if obstacle := _obstacle(name, device):
        warnings.warn(
            f"Optimizer steps on {device} take the much slower torch path: {obstacle}, "
            "or pass backend='torch' to silence this.",
            ResilientOptimWarning,
            stacklevel=2,
        )
        return None
    return load(name)


def run(updates: Iterable[Update], backend: str = "auto") -> list[Job]:
    """Apply the updates in place, and return the launches that they shared.

    What no fused kernel covers runs on the torch path.
    """
    waiting = Batch(checked=backend == "auto")
    for position, update in enumerate(updates):
        fused = choose(backend, update.grad.device)
        if fused is None or not waiting.add(fused, update, position):
            torch_backend.run(update)
    return waiting.run()


def reduce(reduction: Reduction, backend: str = "auto") -> tuple[Tensor | None, Tensor | None]:
    """The row and column statistics, at once. Fused ones do not depend on the number of threads."""
    fused = choose(backend, reduction.grad.device)
    result = batch.reduce(fused, reduction, checked=backend == "auto") if fused else None
    return result or torch_backend.reduce(reduction)
