"""How far new entries move after a growth at step 1,000, against a fresh optimizer's.

A 32 x 64 matrix gets noisy, steady gradients, and grows by half along one axis. The figure is the
ratio of the peak root-mean-square update of the new entries over the next 100 steps.
"""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Callable

import torch
from torch import nn
from torch.optim import Optimizer

import resilient_optim as ro

KINDS: dict[str, Callable[[nn.Module], Optimizer]] = {
    "Adam8bit": ro.Adam8bit,
    "AdamW": lambda model: ro.AdamW(model, weight_decay=0),
    "AdamMini": lambda model: ro.AdamMini(model, verbose=False),
    "Automagic": ro.Automagic,
    "SM3": ro.SM3,
    "MADGRAD": ro.MADGRAD,
    "Lion": ro.Lion,
    "torch.optim.AdamW": lambda model: torch.optim.AdamW(model.parameters(), weight_decay=0),
}
SCALES = (1 / 20, 1, 20)
Region = tuple[slice, slice]


def matrix(rows: int, columns: int) -> nn.Module:
    return nn.ModuleDict({"mlp": nn.Linear(columns, rows, bias=False)})


def peak_update(
    model: nn.Module, optimizer: Optimizer, new: Region, scale: float, steps: int
) -> float:
    (weight,), generator, peak = model.parameters(), torch.Generator().manual_seed(steps), 0.0
    for _ in range(steps):
        weight.grad = 1 + torch.randn(weight.shape, generator=generator)
        weight.grad[new] *= scale
        before = weight.detach()[new].clone()
        optimizer.step()
        peak = max(peak, float((weight.detach()[new] - before).square().mean().sqrt()))
    return peak


def main() -> None:
    warnings.simplefilter("ignore", ro.ResilientOptimWarning)
    everything = slice(None)
    growths = {
        "rows": ((48, 64), (slice(32, None), everything)),
        "columns": ((32, 96), (everything, slice(64, None))),
    }
    print("| Optimizer | " + " | ".join(f"{g}, {s:g}x" for g in growths for s in SCALES) + " |")
    for name, build in KINDS.items():
        ratios = []
        with tempfile.TemporaryDirectory() as checkpoint:
            old = matrix(32, 64)
            peak_update(old, veteran := build(old), (everything, everything), 1, 1000)
            ro.save(checkpoint, veteran, old)
            for shape, new in growths.values():
                for scale in SCALES:
                    model = matrix(*shape)
                    fresh = peak_update(model, build(model), new, scale, 100)
                    ro.load(checkpoint, optimizer := build(model), model, migrate=True)
                    ratios.append(peak_update(model, optimizer, new, scale, 100) / fresh)
        print(f"| `{name}` | " + " | ".join(f"{ratio:.2f}" for ratio in ratios) + " |")


if __name__ == "__main__":
    main()
