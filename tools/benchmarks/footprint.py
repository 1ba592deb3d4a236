"""Peak memory and the cost of the first step, each optimizer in a process of its own. For Linux.

    python -m tools.benchmarks.footprint Adam8bit "torch AdamW(fused)"

Each runs twice on GPT-2-small's shapes: with an empty kernel cache, then with the one that it left.
Memory is the growth of the peak resident size beyond the weights and gradients: it includes the
state, every temporary, and Numba itself.
"""

from __future__ import annotations

import argparse
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from .contenders import FUSED, OPTIMIZERS
from .step import parameters, state_bytes


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(name: str, cache: str) -> tuple[float, int, int]:
    """The first step's seconds, and the bytes of state and at the peak."""
    os.environ["ROPTIM_CACHE_DIR"] = cache
    optimizer = OPTIMIZERS[name](parameters("GPT-2-small", "float32", "cpu"))
    before, start = _peak(), time.perf_counter()
    optimizer.step()
    first = time.perf_counter() - start
    optimizer.step()
    return first, state_bytes(optimizer), _peak() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("optimizers", nargs="*", default=["Adam8bit", "AdamW", FUSED])
    names = parser.parse_args().optimizers
    if not set(names) <= set(OPTIMIZERS):
        parser.error(f"choose among: {'; '.join(OPTIMIZERS)}")
    print("| Optimizer | State, MB | Peak, MB | First step, cold, s | Cached, s |")
    print("|---" * 5 + "|")
    for name in names:
        with tempfile.TemporaryDirectory() as cache:
            runs = []
            for _ in range(2):
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    runs.append(process.submit(measure, name, cache).result())
        (cold, _, _), (cached, state, peak) = runs
        print(f"| {name} | {state / 1e6:.0f} | {peak / 1e6:.0f} | {cold:.2f} | {cached:.2f} |")


if __name__ == "__main__":
    main()
