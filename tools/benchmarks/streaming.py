"""The memory and the speed of `convert`, `merge` and `migrate` on large checkpoints.

    python -m tools.benchmarks.streaming memory DIR   # needs 13 GB in DIR
    python -m tools.benchmarks.streaming zero DIR     # needs 13 GB
    python -m tools.benchmarks.streaming speed DIR    # needs 3 GB

The files are made a few rows at a time, and removed afterwards.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

import resilient_optim as ro
from resilient_optim.checkpoint.offline.outputs import write_output
from resilient_optim.declarations import torch_optim
from resilient_optim.schema.slots import STEP, Shape
from resilient_optim.schema.snapshot import (
    SOLE,
    Group,
    OptimizerState,
    ParamState,
    SlotState,
    Snapshot,
    Weight,
)
from resilient_optim.serialization.exports import torch_file
from resilient_optim.serialization.format.shard_writer import ShardWriter
from resilient_optim.tensors.refs import ComputedRef, MemoryRef

from .common import gpt2_shapes

OPTIONS = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
LARGE = {"embed.weight": (65536, 4096)} | {
    f"layers.{i}.{name}.weight": shape
    for i in range(4)
    for name, shape in {"up": (8192, 4096), "down": (4096, 8192)}.items()
}
"""4.3 GB of Adam's state, in which each moment of the embedding is one tensor of 1.07 GB."""

_MEASURED = """
import sys
import resilient_optim.checkpoint.offline.converting, resilient_optim.cli

def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line)

before = peak()
resilient_optim.cli.main(sys.argv[1:], standalone_mode=False)
print(before * 1024, peak() * 1024)
"""


def noise(shape: Shape, power: int) -> ComputedRef:
    def compute(rows: range | None) -> torch.Tensor:
        size = shape if rows is None else (len(rows), *shape[1:])
        return torch.randn(size).mul_(1e-3).pow_(power).add_(1e-6 * (power == 2))

    return ComputedRef(shape, "float32", compute)


def write_adam(path: Path, shapes: Mapping[str, Shape]) -> None:
    """A checkpoint of stock AdamW with random moments, and without the model's values."""
    params = {}
    for name, shape in shapes.items():
        values = {STEP: MemoryRef(torch.tensor(1000.0))}
        moments = {"exp_avg": noise(shape, 1), "exp_avg_sq": noise(shape, 2)}
        slots = {
            key: SlotState(slot.resolve(shape), {"": {**values, **moments}[key]})
            for key, slot in torch_optim.adam(shape, OPTIONS).items()
        }
        params[name] = ParamState(shape, "float32", slots)
    state = OptimizerState("torch.optim.AdamW", "adam", [Group(list(shapes), OPTIONS)], params)
    weights = {name: Weight(shape, "float32") for name, shape in shapes.items()}
    write_output(Snapshot({SOLE: state}, 1000, weights), path, inputs=[])


def write_zero(path: Path, shapes: Mapping[str, Shape], ranks: int = 8) -> None:
    """Random state and master weights, laid out as DeepSpeed's ZeRO-3 saves them."""
    share = (sum(-(-math.prod(shape) // ranks) for shape in shapes.values()),)
    slots = {STEP: 1000, "exp_avg": noise(share, 1), "exp_avg_sq": noise(share, 2)}
    inner = {"state": {0: slots}, "param_groups": [OPTIONS | {"params": [0]}]}
    held = {"partition_count": ranks, "fp32_flat_groups": [noise(share, 1)]}
    state = {"optimizer_state_dict": held | {"optimizer_state_dict": inner}}
    module = {name: torch.empty(0) for name in shapes}
    model = {"module": module, "buffer_names": [], "param_shapes": [dict(shapes)]}
    path.mkdir()
    for rank in range(ranks):
        for kind, tree in {"model": model, "optim": state}.items():
            with open(path / f"zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt", "wb") as file:
                torch_file.save(tree, file, lambda count: None)


def write_model(path: Path, shapes: Mapping[str, Shape]) -> None:
    """A safetensors file of zeros, which takes no space where files may have holes."""
    shard = ShardWriter(path.name, {name: noise(shape, 1) for name, shape in shapes.items()})
    path.write_bytes(shard.header)
    os.truncate(path, shard.size)


def peak_memory(*arguments: object) -> tuple[int, int]:
    """The bytes resident once the package and torch are imported, and at the command's peak."""
    command = [sys.executable, "-c", _MEASURED, *map(str, arguments)]
    before, peak = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()[-2:]
    return int(before), int(peak)


def commands(folder: Path) -> dict[str, list[object]]:
    source, out, model = folder / "source", folder / "out", folder / "grown.safetensors"
    convert = ["convert", source, out]
    return {
        "8bit": [*convert, "--state", "8bit"],
        "bf16": [*convert, "--state", "bf16"],
        "factored": [*convert, "--state", "factored"],
        "lowrank": [*convert, "--state", "lowrank:64"],
        "automagic": [*convert, "--optimizer", "Automagic"],
        "torch": ["convert", source, out / "optimizer.pt", "--to", "torch"],
        "dcp": [*convert, "--to", "dcp"],
        "average": ["merge", source, source, "-o", out, "--mode", "average"],
        "union": ["merge", source, source, "-o", out, "--prefix", "a.", "--prefix", "b."],
        "migrate": ["migrate", source, out, "--model", model],
    }


def memory(folder: Path, only: list[str], write: Callable[..., None]) -> None:
    write(folder / "source", LARGE)
    write_model(folder / "grown.safetensors", LARGE | {"embed.weight": (65536 + 64, 4096)})
    print(f"{sum(8 * math.prod(shape) for shape in LARGE.values()) / 1e9:.1f} GB of state")
    for name, arguments in commands(folder).items():
        if not only or name in only:
            start = time.perf_counter()
            before, peak = peak_memory(*arguments)
            print(
                f"{name:10} {(peak - before) / 1e6:4.0f} MB beyond the {before / 1e6:.0f} MB of "
                f"the interpreter, {time.perf_counter() - start:.0f} s",
                flush=True,
            )
            shutil.rmtree(folder / "out")


def speed(folder: Path, rounds: int = 5) -> None:
    source, out = folder / "source", folder / "out"
    write_adam(source, gpt2_shapes())

    def copy() -> None:
        subprocess.run(["cp", "-r", source, out], check=True)
        subprocess.run(["sync", *out.iterdir()], check=True)

    jobs: dict[str, Callable[[], object]] = {
        "cp and sync": copy,
        "convert": lambda: ro.convert(source, out, state="8bit"),
    }
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            os.sync()
            start = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - start)
            shutil.rmtree(out)
    # The first round imports the modules and loads the compiled kernels.
    medians = {name: statistics.median(values[1:]) for name, values in times.items()}
    size = sum(file.stat().st_size for file in source.iterdir())
    print(
        f"{size / 1e9:.2f} GB:", json.dumps({k: [round(t, 2) for t in v] for k, v in times.items()})
    )
    print(
        f"convert takes {medians['convert'] / medians['cp and sync']:.2f}x the time of cp and sync"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("what", choices=["memory", "zero", "speed"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--only", nargs="*", default=[], choices=list(commands(Path())))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.directory) as folder:
        if arguments.what == "speed":
            speed(Path(folder))
        else:
            write = write_zero if arguments.what == "zero" else write_adam
            memory(Path(folder), arguments.only, write)


if __name__ == "__main__":
    main()
