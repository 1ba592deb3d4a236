"""Does 8-bit state cost any loss? `Adam8bit` against fp32 `torch.optim.AdamW`, in pairs."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable

import torch

import resilient_optim as ro

from .common import Task, seeded_model, warm_up_and_decay


def final_loss(kind: Callable[..., torch.optim.Optimizer], seed: int, steps: int) -> float:
    model, task = seeded_model(seed), Task(seed)
    optimizer = kind(model.parameters(), lr=3e-3, weight_decay=0.01)
    task.train(model, optimizer, steps, warm_up_and_decay(optimizer, steps))
    return task.validation_loss(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    gaps = []
    for seed in options.seeds:
        exact, ours = (final_loss(k, seed, options.steps) for k in (torch.optim.AdamW, ro.Adam8bit))
        gaps.append(ours / exact - 1)
        print(f"seed {seed}: AdamW {exact:.4f}, Adam8bit {ours:.4f}, {gaps[-1]:+.2%}", flush=True)
    print(f"mean {statistics.mean(gaps):+.2%}")


if __name__ == "__main__":
    main()
