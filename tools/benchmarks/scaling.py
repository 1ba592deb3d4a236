"""Planning time at ten times the parameters, and `roptim inspect` against `import fsspec`."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn

import resilient_optim as ro
from resilient_optim.live.training_state import TrainingState
from resilient_optim.migration.plan import make_plan
from resilient_optim.serialization.opening import open_snapshot

from .common import gpt2_shapes, parameters_with_gradients, race


def planning(count: int, folder: Path) -> Callable[[], object]:
    """A stack of `count` tensors, with a layer inserted at the front so that all of them move."""
    model = nn.ModuleList(nn.Linear(8, 8) for _ in range(count // 2))
    optimizer = ro.AdamW(model)
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    optimizer.step()
    ro.save(folder, optimizer, model)
    model.insert(0, nn.Linear(8, 8))
    run, saved = TrainingState(ro.AdamW(model), model), open_snapshot(folder)
    return lambda: make_plan(saved, run.target(weights=True), migrate=True, weights=True)


def inspecting(folder: Path) -> None:
    """GPT-2-small's width at 58 layers: 700 tensors, 0.9 GB of state."""
    optimizer = ro.Adam8bit(parameters_with_gradients(gpt2_shapes(58), torch.bfloat16))
    optimizer.step()
    ro.save(folder, optimizer, nn.Identity())
    run = partial(subprocess.run, check=True, capture_output=True)
    roptim = Path(sys.executable).with_name("roptim")
    times = race(
        {
            "inspect": lambda: run([roptim, "inspect", folder]),
            "fsspec": lambda: run([sys.executable, "-c", "import fsspec"]),
        },
        rounds=11,
    )
    size = sum(file.stat().st_size for file in folder.iterdir())
    print(
        f"roptim inspect on {size / 1e9:.1f} GB: {times['inspect']:.3f} s; import fsspec: "
        f"{times['fsspec']:.3f} s; ratio {times['inspect'] / times['fsspec']:.2f}"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        jobs = {str(n): planning(n, Path(scratch, str(n))) for n in (1000, 10_000)}
        small, large = race(jobs, rounds=3).values()
        print(f"planning 1,000: {small:.2f} s; 10,000: {large:.2f} s; ratio {large / small:.1f}")
        inspecting(Path(scratch, "large"))


if __name__ == "__main__":
    main()
