"""Saving and loading a model with AdamW's state, beside peers at equal durability.

python -m tools.benchmarks.checkpoints [PART ...] [--directory DIR]

`adapters` has 1,000 LoRA factors of rank 16 (0.15 GB), and `large` 0.7 GB of GPT-2's layers.
`stall`, `save`, `load` and `memory` have GPT-2-small (1.49 GB). `scaling` has ten times the bytes
or tensors.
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


def lora_shapes(count: int = 1000, width: int = 768, rank: int = 16) -> dict[str, tuple[int, ...]]:
    """Factors under PEFT's names, without the base that they adapt."""
    return {
        f"base_model.model.layers.{i // 4}.{'qkvo'[i % 4]}_proj.{factor}.default.weight": shape
        for i in range(count // 2)
        for factor, shape in {"lora_A": (rank, width), "lora_B": (width, rank)}.items()
    }


class Run:
    """A model with a tree of modules that gives these names, after one step."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.model = nn.Module()
        for name, shape in shapes.items():
            module, (*path, leaf) = self.model, name.split(".")
            for word in path:
                if not hasattr(module, word):
                    module.add_module(word, nn.Module())
                module = getattr(module, word)
            module.register_parameter(leaf, nn.Parameter(torch.randn(shape) * 0.02))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        for param in self.model.parameters():
            param.grad = param.detach()
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def start_anew(self) -> None:
        """As a job that is about to resume: other weights, up factors of zero, and no state."""
        self.optimizer.state.clear()
        for name, param in self.model.named_parameters():
            param.zero_() if "lora_B" in name else param.uniform_(-0.03, 0.03)

    @torch.no_grad()
    def train_on(self) -> None:
        """As a job that is about to roll back: weights near the saved ones."""
        for param in self.model.parameters():
            param.add_(torch.randn_like(param), alpha=0.002)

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

    def torch_save(self, path: Path) -> None:
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        synced(path, partial(torch.save, state))

    def torch_load(self, path: Path) -> None:
        state = torch.load(path, weights_only=True)
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def synced(path: Path, write: Callable[[Any], object]) -> None:
    with open(path, "wb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())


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
        print(f"  {name:<36}{value:8.3f} s   ours is {value / ours:.2f}x as fast", flush=True)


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
    jobs: dict[str, Job] = {
        "ro.save": lambda: run.save(directory / "ours"),
        "raw writes + fsync": lambda: synced(
            directory / "file",
            lambda file: [file.write(tensor.numpy().data) for tensor in tensors.values()],
        ),
        "torch.save + fsync": lambda: run.torch_save(directory / "file"),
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


def _race_loads(title: str, run: Run, directory: Path, rounds: int) -> None:
    run.save(directory / "ours")
    run.torch_save(directory / "file")
    jobs: dict[str, Job] = {
        "ro.load, verified": lambda: run.load(directory / "ours"),
        "torch.load + load_state_dicts": lambda: run.torch_load(directory / "file"),
    }
    report(f"{title}: load into the model that saved", timed(jobs, lambda: None, rounds))
    report(f"{title}: load into it after more steps", timed(jobs, run.train_on, rounds))
    report(f"{title}: load into a new model", timed(jobs, run.start_anew, rounds))


def adapters(directory: Path) -> None:
    run = Run(lora_shapes())
    jobs: dict[str, Job] = {
        "ro.save": lambda: run.save(directory / "ours"),
        "torch.save + fsync": lambda: run.torch_save(directory / "file"),
    }
    report("1,000 factors: save", timed(jobs, lambda: empty(directory), 7))
    _race_loads("1,000 factors", run, directory, 7)


def large(directory: Path) -> None:
    layers = {name: shape for name, shape in gpt2_shapes(8).items() if name != "wte.weight"}
    _race_loads("0.7 GB", Run(layers), directory, 5)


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
    parts = {part.__name__: part for part in (adapters, large, stall, save, load, memory, scaling)}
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
