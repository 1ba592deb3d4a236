"""Send each update and reduction to the backend that should run it."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import torch

from ..schema.errors import InvalidArgumentError, ResilientOptimWarning
from . import batch, torch_backend
from .batch import Backend, Batch, Job
from .reduction import Reduction, Statistics
from .update import Update

BACKENDS = ("auto", "torch", "numba", "triton")
_MODULES = {"numba": ".cpu.backend", "triton": ".gpu.backend"}
_AUTOMATIC = {"cpu": "numba", "cuda": "triton"}


@cache
def load(name: str) -> Any:
    """A fused backend's module, or the `ImportError` from importing it."""
    try:
        return import_module(_MODULES[name], __package__)
    except ImportError as error:
        return error


def _obstacle(name: str, device: torch.device) -> str | None:
    """Why a backend cannot run on a device, or None if it can."""
    module = load(name)
    if isinstance(module, ImportError):
        package = "triton-windows" if (name, sys.platform) == ("triton", "win32") else name
        return f"{name.title()} cannot be imported ({module}). Install {package}"
    return module.obstacle(device)


def check_backend(backend: str, device: torch.device) -> None:
    """Refuse a backend that was asked for by name and cannot serve this device."""
    if backend in _MODULES and (obstacle := _obstacle(backend, device)):
        raise InvalidArgumentError(
            f"backend={backend!r} cannot run on {device}: {obstacle}, or use backend='auto'."
        )


def automatic(device: torch.device) -> tuple[str, str]:
    """The backend that `"auto"` means on a device, and why."""
    name = _AUTOMATIC.get(device.type, "torch")
    if name == "torch":
        return name, f"There are no kernels for {device.type}, so steps take the torch path"
    if obstacle := _obstacle(name, device):
        return "torch", f"Optimizer steps on {device} take the much slower torch path: {obstacle}"
    return name, f"{name.title()} is installed, and compiles kernels for {device.type}"


@cache
def choose(backend: str, device: torch.device) -> Backend | None:
    """The fused backend for a device, or None for the torch path. Warns once if it is missing."""
    check_backend(backend, device)
    name, reason = automatic(device) if backend == "auto" else (backend, "")
    if reason and name != _AUTOMATIC.get(device.type, "torch"):
        warnings.warn(
            f"{reason}, or pass backend='torch' to silence this.",
            ResilientOptimWarning,
            stacklevel=2,
        )
    return None if name == "torch" else load(name)


def run(updates: Iterable[Update], backend: str = "auto") -> list[Job]:
    """Apply the updates in place, and return the launches that they shared.

    What no fused kernel covers runs on the torch path.
    """
    waiting = Batch(checked=backend == "auto")
    for position, update in enumerate(updates):
        if not update.grad.numel():  # an empty shard has only taken part in the collectives
            continue
        fused = choose(backend, update.grad.device)
        if fused is None or not waiting.add(fused, update, position):
            torch_backend.run(update)
    return waiting.run()


def reduce_alike(reductions: Sequence[Reduction], backend: str = "auto") -> Statistics:
    """The same statistics of tensors of one shape, from one launch, stacked on a first axis.

    Fused ones depend neither on the number of threads nor on the other tensors.
    """
    fused = choose(backend, reductions[0].grad.device)
    if fused and (done := batch.reduce(fused, reductions, checked=backend == "auto")):
        return batch.combined(*done)
    sides = zip(*map(torch_backend.reduce, reductions), strict=True)
    rows, columns = (None if side[0] is None else torch.stack(side) for side in sides)
    return rows, columns


def reduce(reduction: Reduction, backend: str = "auto") -> Statistics:
    """The row and column statistics of one tensor."""
    rows, columns = (None if s is None else s[0] for s in reduce_alike([reduction], backend))
    return rows, columns
