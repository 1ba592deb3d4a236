"""Compare the kernels with the torch path, resume a run, and time a step, all on one device."""

from __future__ import annotations

import platform
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
from torch import Tensor, nn

from .._version import __version__
from ..algos.adam import Adam8bit, AdamW, AdamW8bit
from ..algos.adam_mini import AdamMini
from ..algos.automagic import Automagic
from ..algos.dct_adamw import DCTAdamW
from ..algos.lion import Lion
from ..algos.madgrad import MADGRAD
from ..algos.micro_adam import MicroAdam
from ..algos.muon import Muon
from ..algos.sm3 import SM3
from ..algos.trion import Trion
from ..checkpoint.manager import CheckpointManager
from ..checkpoint.reading import named_state
from ..kernels import dispatch
from ..schema.errors import InvalidArgumentError, ResilientOptimWarning

_OPTIMIZERS: dict[str, Callable[..., Any]] = {
    "Adam8bit": partial(Adam8bit, weight_decay=0.1),
    "AdamW": AdamW,
    "AdamW8bit": AdamW8bit,
    "Lion": partial(Lion, lr=1e-3),
    "MADGRAD": MADGRAD,
    "SM3": partial(SM3, momentum=0.9),
    "AdamMini": partial(AdamMini, dim=64, n_heads=4),
    "Automagic": partial(Automagic, lr=5e-4, lr_bump=1e-4),
    "Trion": partial(Trion, rank=8, ns_type="triton", ns_dtype="fp32"),
    "Muon": partial(Muon, lr=0.02, ns_dtype="fp32"),
    "DCTAdamW": partial(DCTAdamW, rank=8),
    "MicroAdam": MicroAdam,
}
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_PACKAGES = ("triton", "triton-windows", "numba", "numpy", "transformers", "accelerate")
_AGREEING = 0.99
"""The share of entries that must agree, or all but one. A last bit can tip a few roundings."""


def examine(device_name: str | None = None) -> dict[str, Any]:
    device = _device(device_name)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResilientOptimWarning)  # the result says it all
        optimizers = [_check_optimizer(name, device) for name in _OPTIMIZERS]
        problem = _attempt(partial(_check_resume, device))
        speed = [_race(dtype, device) for dtype in _DTYPES]
    return {
        "ok": not (problem or any(each["problem"] for each in optimizers)),
        "versions": dict(_versions()),
        "device": _describe(device),
        "optimizers": optimizers,
        "checkpoint": {"ok": not problem, "problem": problem},
        "speed": speed,
    }


def _device(name: str | None) -> torch.device:
    if name is None:
        name = next((k for k in ("cuda", "xpu", "mps") if getattr(torch, k).is_available()), "cpu")
    try:
        return (torch.zeros(1, device=name) + 1).cpu().to(name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise InvalidArgumentError(
            f"Torch cannot use the device {name!r}: {reason}. Choose another, such as cpu."
        ) from None


def _versions() -> Iterator[tuple[str, str | None]]:
    yield from {"resilient-optim": __version__, "python": platform.python_version()}.items()
    yield from {"torch": torch.__version__, "cuda": torch.version.cuda}.items()
    for package in _PACKAGES:
        try:
            yield package.removesuffix("-windows"), version(package)
        except PackageNotFoundError:
            yield from [] if package.endswith("-windows") else [(package, None)]


def _describe(device: torch.device) -> dict[str, Any]:
    name = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        name = f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory >> 20} MiB"
    return {"device": str(device), "name": name, "threads": torch.get_num_threads()}


def _attempt(check: Callable[[], str | None]) -> str | None:
    try:
        return check()
    except Exception as error:  # compilers and drivers fail in many ways
        return f"failed ({type(error).__name__}: {error})"


def _model(device: torch.device, dtype: torch.dtype) -> nn.Module:
    """Tensors that share a launch, short last blocks, and rows that vectors cannot reach."""
    shapes = {"mlp": (300, 64), "o_proj": (64, 64), "up_proj": (300, 64), "head": (301, 17)}
    model = nn.ModuleDict({name: nn.Linear(*shape) for name, shape in shapes.items()})
    generator = torch.Generator().manual_seed(0)
    for param in model.parameters():
        param.data = torch.randn(param.shape, generator=generator) / 64
    return model.to(device, dtype)


def _train(model: nn.Module, optimizer: Any, steps: range) -> None:
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in model.parameters():
            param.grad = torch.randn(param.shape, generator=generator).to(param)
        optimizer.step()


def _results(model: nn.Module, optimizer: Any) -> dict[str, Tensor]:
    """The state, and how far each weight has moved."""
    found, start = {}, _model(torch.device("cpu"), next(model.parameters()).dtype).state_dict()
    for name, slots in named_state(optimizer, model).items():
        found[name] = model.get_parameter(name).detach().cpu().float() - start[name]
        found |= {f"{slot} of {name}": v.cpu() for slot, v in slots.items() if torch.is_tensor(v)}
    return found


def _check_optimizer(name: str, device: torch.device) -> dict[str, Any]:
    backend, reason = dispatch.automatic(device)

    def outcome(dtype: torch.dtype, backend: str) -> dict[str, Tensor]:
        model = _model(device, dtype)
        _train(model, optimizer := _OPTIMIZERS[name](model, backend=backend), range(1, 4))
        return _results(model, optimizer)

    def compare() -> str | None:
        # MicroAdam's backends break ties differently, and Triton's products may take TF32.
        for label in ["fp32"] if name in ("MicroAdam", "Muon", "Trion") else _DTYPES:
            ours, theirs = (outcome(_DTYPES[label], each) for each in (backend, "torch"))
            for key, expected in theirs.items():
                room = (
                    0.05 if name in ("Muon", "Trion") else 1e-3
                ) * expected.double().square().mean().sqrt()
                share = float(((ours[key] - expected).abs() <= room).float().mean())
                if share < min(_AGREEING, max(0.5, 1 - 1.5 / expected.numel())):
                    return f"disagrees with the torch path in {1 - share:.0%} of {key} ({label})"
        return None

    problem = _attempt(compare)
    return {"name": name, "backend": backend, "reason": reason, "problem": problem}


def _check_resume(device: torch.device) -> str | None:
    """Save in the background while training goes on, and continue from that in a new model."""
    models = [_model(device, torch.bfloat16) for _ in range(2)]
    first, second = map(Adam8bit, models)
    with tempfile.TemporaryDirectory() as folder:
        _train(models[0], first, range(1, 3))
        with CheckpointManager(folder, first, models[0]) as run:
            run.save(2)
            _train(models[0], first, range(3, 5))
        with CheckpointManager(folder, second, models[1]) as run:
            _train(models[1], second, range(run.resume().step + 1, 5))
    expected, found = _results(models[0], first), _results(models[1], second)
    differing = (key for key in expected if not torch.equal(expected[key], found[key]))
    return next((f"resumes with another {key}" for key in differing), None)


def _race(label: str, device: torch.device) -> dict[str, Any]:
    """The two take turns on the same tensors. Each time is the median of seven steps."""
    shape, wait = (1024 if device.type == "cpu" else 4096, 1024), torch.get_device_module(device)
    result: dict[str, Any] = {"weights": label, "parameters": 24 * shape[0] * shape[1]}
    result |= dict.fromkeys(("adam8bit_ms", "fused_adamw_ms", "speed_up"))

    def seconds(optimizer: Any) -> float:
        wait.synchronize(*[device] * (device.type == "cuda"))
        start = time.perf_counter()
        optimizer.step()
        wait.synchronize(*[device] * (device.type == "cuda"))
        return time.perf_counter() - start

    def measure() -> None:
        values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        params = [nn.Parameter(values.to(device, _DTYPES[label], copy=True)) for _ in range(24)]
        for param in params:
            param.grad = param.detach().flip(0)
        optimizers = Adam8bit(params, weight_decay=0.01), torch.optim.AdamW(params, fused=True)
        rounds = [list(map(seconds, optimizers)) for _ in range(9)][2:]
        ours, theirs = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
        result.update(adam8bit_ms=ours, fused_adamw_ms=theirs, speed_up=theirs / ours)

    problem = _attempt(measure)
    return result | {"problem": problem}
