"""Saving and loading GPT-2-small with AdamW's state (1.49 GB), beside peers at equal durability.

python -m tools.benchmarks.checkpoints [stall] [save] [load] [memory] [scaling] [--directory DIR]
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

import resilient_optim as ro

from .common import gpt2_shapes, race

Job = Callable[[], object]


class Run:
    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.model = nn.ParameterDict(
            {name.replace(".", "_"): torch.rand(shape) for name, shape in shapes.items()}
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        for param in self.model.parameters():
            param.grad = param.detach()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def tensors(self) -> dict[str, Tensor]:
        """What the peers save: the same tensors, already gathered and named for them."""
        found = {}
        for name, param in self.model.named_parameters():
            found[name] = param.detach()
            found |= {f"{name}/{slot}": v for slot, v in self.optimizer.state[param].items()}
        return found

    def save(self, path: Path) -> None:
        ro.save(path, self.optimizer, self.model)

    def load(self, path: Path) -> None:
        ro.load(path, self.optimizer, self.model)


def timed(jobs: Mapping[str, Job], settle: Job, rounds: int = 3) -> dict[str, float]:
    """Median seconds, in turns, after a round to warm up. `settle` follows each, off the clock."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - start)
            settle()
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def empty(directory: Path) -> None:
    shutil.rmtree(directory)
    directory.mkdir()
    os.sync()


def report(title: str, seconds: Mapping[str, float]) -> None:
    ours = next(iter(seconds.values()))
    print(title)
    for name, value in seconds.items():
        print(f"  {name:<36}{value:8.3f} s   ours / this = {ours / value:.2f}", flush=True)


def stall(directory: Path) -> None:
    run, steps = Run(gpt2_shapes()), iter(range(1 << 30))
    tensors, pending = run.tensors(), list[Any]()
    buffers = {name: torch.empty_like(tensor) for name, tensor in tensors.items()}
    manager = ro.CheckpointManager(directory / "run", run.optimizer, run.model)

    def settle() -> None:
        manager.wait()
        while pending:
            pending.pop().result()
        empty(directory)

    jobs: dict[str, Job] = {
        "manager.save": lambda: manager.save(next(steps)),
        "copy into reused memory": lambda: [buffers[n].copy_(t) for n, t in tensors.items()],
        "dcp.async_save": lambda: pending.append(dcp.async_save(tensors, checkpoint_id=directory)),
    }
    report("Stall of a background save", timed(jobs, settle))


def save(directory: Path) -> None:
    run = Run(gpt2_shapes())
    tensors = run.tensors()

    def synced(write: Callable[[Any], object]) -> None:
        with open(directory / "file", "wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())

    jobs: dict[str, Job] = {
        "ro.save": lambda: run.save(directory / "ours"),
        "raw writes + fsync": lambda: synced(
            lambda file: [file.write(tensor.numpy().data) for tensor in tensors.values()]
        ),
        "torch.save + fsync": lambda: synced(lambda file: torch.save(tensors, file)),
    }
    report("Blocking save", timed(jobs, lambda: empty(directory)))


def load(directory: Path) -> None:
    run = Run(gpt2_shapes())
    run.save(directory / "ours")
    dcp.save(run.tensors(), checkpoint_id=directory / "dcp")
    jobs: dict[str, Job] = {
        "ro.load, verified": lambda: run.load(directory / "ours"),
        "dcp.load": lambda: dcp.load(run.tensors(), checkpoint_id=directory / "dcp"),
    }
    report("Load, from the page cache", race(jobs, rounds=3))


def _resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def memory(directory: Path) -> None:
    """Linux only."""
    run = Run(gpt2_shapes())
    size = sum(tensor.nbytes for tensor in run.tensors().values())
    print(f"Peak extra memory, for {size / 1e6:,.0f} MB of tensors")
    for name, job in {"ro.save": run.save, "ro.load": run.load}.items():
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = _resident("VmRSS")
        job(directory / "ours")
        print(f"  {name:<36}{(_resident('VmHWM') - before) / 1e6:8,.0f} MB", flush=True)


def scaling(directory: Path) -> None:
    cases: dict[str, list[tuple[int, tuple[int, ...]]]] = {
        "bytes (0.1 and 1 GB)": [(32, (256, 1024)), (32, (2560, 1024))],
        "parameters (1,000 and 10,000)": [(1000, (16,)), (10_000, (16,))],
    }
    for title, sizes in cases.items():
        saves, loads = [], []
        for count, shape in sizes:
            run, path = Run({f"p{i}": shape for i in range(count)}), directory / "ours"
            saves.append(timed({"": partial(run.save, path)}, lambda: empty(directory), 3)[""])
            run.save(path)
            loads.append(race({"": partial(run.load, path)}, rounds=3)[""])
            empty(directory)
        print(f"Ten times the {title}")
        for name, (small, large) in {"ro.save": saves, "ro.load": loads}.items():
            print(f"  {name:<10}{small:8.3f} s {large:8.3f} s   x {large / small:.1f}", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (stall, save, load, memory, scaling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--directory", help="on the disk to measure")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is ")
    for name in options.parts:
        with tempfile.TemporaryDirectory(dir=options.directory) as directory:
            parts[name](Path(directory))


if __name__ == "__main__":
    main()
