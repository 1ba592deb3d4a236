"""Time optimizer steps against their peers, in one run and on the same threads.

    python -m tools.benchmarks.step                          # every race
    python -m tools.benchmarks.step torch --avx2             # those against torch, held to AVX2
    python -m tools.benchmarks.step adam8bit lora --threads 1
    python -m tools.benchmarks.step --json step.json --plot step.png

Peers: pip install bitsandbytes torchao lion-pytorch madgrad pytorch_optimizer, and adam-mini with
--no-deps. One that is not installed is named and left out.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch

from .common import parameters_with_gradients, race
from .contenders import AGAINST_TORCH, OPTIMIZERS, RACES, SHAPES, Named, Race

Result = dict[str, Any]
GPU_STEPS = 10
"""Steps between two synchronisations: a training loop does not wait for each one either."""
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+popcnt",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}
"""Holds Numba, torch's own kernels and its matrix products to AVX2. Each is read at import."""


@lru_cache(maxsize=1)
def parameters(shapes: str, dtype: str, device: str) -> Named:
    with torch.device(device):
        return parameters_with_gradients(SHAPES[shapes], getattr(torch, dtype))


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    def size(value: Any) -> int:
        if isinstance(value, dict):
            return sum(map(size, value.values()))
        if hasattr(value, "__tensor_flatten__"):  # torchao's tensors claim to be float32
            return sum(size(getattr(value, name)) for name in value.__tensor_flatten__()[0])
        return value.nbytes if isinstance(value, torch.Tensor) else 0

    return size(optimizer.state)


def seconds(jobs: dict[str, Callable[[], Any]], device: str, rounds: int) -> dict[str, float]:
    if device == "cpu":
        return race(jobs, rounds)

    def burst(job: Callable[[], Any]) -> None:
        for _ in range(GPU_STEPS):
            job()
        torch.cuda.synchronize()

    times = race({name: partial(burst, job) for name, job in jobs.items()}, rounds)
    return {name: time / GPU_STEPS for name, time in times.items()}


def bandwidth(device: str) -> float:
    """Bytes read and written in a second, by the best of some of torch's plainest loops."""
    a, b, c = (torch.rand(50_000_000 * (1 if device == "cpu" else 8), device=device) for _ in "abc")
    passes: dict[str, tuple[int, Callable[[], Any]]] = {
        "copy": (2, lambda: a.copy_(b)),
        "negate": (2, a.neg_),
        "add": (3, lambda: a.add_(b)),
        "multiply and add": (4, lambda: a.addcmul_(b, c)),
    }
    times = seconds({name: job for name, (_, job) in passes.items()}, device, 7)
    return max(a.nbytes * passes[name][0] / time for name, time in times.items())


def measure(entry: Race, device: str) -> Result:
    named = parameters(entry.shapes, entry.dtype, device)
    optimizers = {entry.ours: OPTIMIZERS[entry.ours](named)}
    for peer in entry.peers:
        try:
            optimizers[peer] = OPTIMIZERS[peer](named)
        except ImportError as error:
            print(f"{peer} is left out: {error}")
    count = sum(param.numel() for _, param in named)
    rounds = 3 if entry.slow else 9 if count > 10**7 else 51
    times = seconds({name: o.step for name, o in optimizers.items()}, device, rounds)
    states = {name: state_bytes(optimizer) for name, optimizer in optimizers.items()}
    # The least that a step can move: it reads the gradient, and reads and writes the rest.
    moved = 3 * sum(param.nbytes for _, param in named) + 2 * states[entry.ours]
    return entry._asdict() | {
        "seconds": times,
        "state": {name: size / count for name, size in states.items()},
        "bytes_per_second": moved / times[entry.ours],
    }


def table_rows(result: Result) -> list[str]:
    ours, times, state = result["ours"], result["seconds"], result["state"]
    start = f"| {ours} | {result['shapes']}, {result['dtype']} | {times[ours] * 1e3:.2f}"
    share = result["bytes_per_second"] / result["bandwidth"]
    return [
        f"{start} | {share:.0%} | {peer} | {times[peer] * 1e3:.2f} | "
        f"{times[peer] / times[ours]:.2f}x | {state[ours]:.2f} / {state[peer]:.2f} |"
        for peer in times
        if peer != ours
    ] or [f"{start} | {share:.0%} | | | | {state[ours]:.2f} |"]


def plot(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    pairs = [(r, peer) for r in reversed(results) for peer in r["seconds"] if peer != r["ours"]]
    figure = Figure(figsize=(8, 0.9 + 0.33 * len(pairs)), layout="constrained")
    axes = figure.subplots()
    labels = []
    for r, peer in pairs:
        notes = [n for n in (r["shapes"], r["dtype"]) if n not in ("GPT-2-small", "float32")]
        labels.append(f"{r['ours']} vs {peer}" + "".join(f" ({note})" for note in notes))
    ratios = [r["seconds"][peer] / r["seconds"][r["ours"]] for r, peer in pairs]
    axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color="#3b6ea5")
    for row, ratio in enumerate(ratios):
        text = f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"
        axes.text(1.08 * max(ratio, 1), row, text, va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.6, 2.2 * max(ratios)), xlabel="peer's step time / ours")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("races", nargs="*", help=f"torch, or of {', '.join(RACES)}; default: all")
    parser.add_argument("--avx2", action="store_true", help="hold Numba and torch to AVX2")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), help="instead of a race's own")
    parser.add_argument("--shapes", choices=SHAPES, help="instead of a race's own")
    parser.add_argument("--json", type=Path, help="add the results to this file")
    parser.add_argument("--plot", type=Path, help="draw the results, with those already in --json")
    options = parser.parse_args()
    races = [r for name in options.races for r in (AGAINST_TORCH if name == "torch" else [name])]
    if unknown := set(races) - set(RACES):
        parser.error(f"no such race: {', '.join(sorted(unknown))}")
    if options.avx2 and not AVX2.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, **AVX2})

    torch.set_num_threads(options.threads)
    results = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    peak = bandwidth(options.device)
    machine = f"{options.threads} threads, {torch.backends.cpu.get_cpu_capability()}"
    if options.device == "cuda":
        machine = torch.cuda.get_device_name()
    print(f"torch {torch.__version__}, {machine}, memory at {peak / 1e9:.0f} GB/s")
    print("| Ours | Tensors | ms | Bandwidth | Peer | ms | Speed-up | State, bytes per weight |")
    print("|---" * 8 + "|")
    changes = {key: value for key in ("dtype", "shapes") if (value := getattr(options, key))}
    for name in races or RACES:
        results[name] = measure(RACES[name]._replace(**changes), options.device) | {
            "bandwidth": peak
        }
        print(*table_rows(results[name]), sep="\n", flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    if options.plot:
        plot([results[name] for name in RACES if name in results], options.plot)


if __name__ == "__main__":
    main()
