"""Each optimizer's bytes of state, and its training curves with fp32 and 8-bit state."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import click
import torch
from torch import nn

import resilient_optim as ro
from resilient_optim.containers import container_type
from resilient_optim.schema.slots import STATE_FORMATS

from .common import Task, gpt2_shapes, seeded_model, warm_up_and_decay

Options = dict[str, Any]
STEPS, SEEDS = 400, 3
TRAINED: dict[str, Options] = {
    "Adam8bit": {"lr": 5e-3},
    "AdamMini": {"lr": 5e-3, "dim": 64, "n_heads": 4},
    "Automagic": {"lr": 1e-3, "max_lr": 3e-3, "lr_bump": 1e-4, "beta2": 0.99},
    "DCTAdamW": {"lr": 5e-3, "rank": 16, "use_ef": True},
    "Lion": {"lr": 5e-4},
    "MADGRAD": {"lr": 1e-2},
    "MicroAdam": {"lr": 5e-3},
    "Muon": {"lr": 0.02, "aux_lr": 5e-3},
    "SM3": {"lr": 0.03, "momentum": 0.9},
    "Trion": {"lr": 0.02, "rank": 16, "aux_lr": 5e-3},
}
SIZED: list[tuple[str, Options]] = [
    *((name, {}) for name in sorted({*TRAINED, "AdamW"} - {"AdamMini"})),
    ("AdamMini", {"dim": 768, "n_heads": 12}),
    ("DCTAdamW", {"use_ef": True}),
    ("MADGRAD", {"momentum": 0.0}),
    ("SM3", {"momentum": 0.9}),
]


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
def size() -> None:
    """Bytes of state per parameter on GPT-2-small's shapes."""
    named = [(n, nn.Parameter(torch.empty(s, device="meta"))) for n, s in gpt2_shapes().items()]
    for name, options in sorted(SIZED, key=lambda case: case[0]):
        sizes = [
            state_bytes(getattr(ro, name)(named, state_format=state_format, **options))
            / sum(param.numel() for _, param in named)
            for state_format in STATE_FORMATS
        ]
        shown = (f"{label} {size:.3f}" for label, size in zip(STATE_FORMATS, sizes, strict=True))
        click.echo(f"{name:10} {'  '.join(shown)}  {options}")


def state_bytes(optimizer: ro.ResilientOptimizer) -> int:
    """What the declarations come to, without allocating it."""
    return sum(
        container_type(slot.storage).zeros(slot.storage, slot.shape, "meta").nbytes
        for group in optimizer.param_groups
        for param in group["params"]
        for slot in optimizer.declare(param, group).values()
    )


def train_once(name: str, options: Options, seed: int) -> Options:
    task, model = Task(seed, size=16, length=16), seeded_model(seed)
    optimizer = getattr(ro, name)(model, seed=seed, **options)
    scheduler = None if name == "Automagic" else warm_up_and_decay(optimizer, STEPS)
    curve = task.train(model, optimizer, STEPS, scheduler)
    return {"curve": curve, "final": task.validation_loss(model, 1024)}


@main.command()
@click.argument("names", nargs=-1, type=click.Choice(list(TRAINED)))
@click.option("--results", type=Path, help="A JSON file that gathers the runs of several calls.")
@click.option("--plot", type=Path, help="Where to draw the curves.")
def train(names: Sequence[str], results: Path | None, plot: Path | None) -> None:
    """Train a small transformer with fp32 and with 8-bit state, on the same seeds and batches."""
    runs = json.loads(results.read_text()) if results and results.exists() else {}
    for name in names or [name for name in TRAINED if name not in runs]:
        formats = ("fp32",) if name == "MicroAdam" else ("fp32", "8bit")  # it has only one
        runs[name] = {
            f: [train_once(name, TRAINED[name] | {"state_format": f}, s) for s in range(SEEDS)]
            for f in formats
        }
        if results:
            results.write_text(json.dumps(runs))
    for name, by_format in sorted(runs.items()):
        finals = {f: [run["final"] for run in seeds] for f, seeds in by_format.items()}
        line = f"{name:10} " + "  ".join(f"{f} {fmean(losses):.4f}" for f, losses in finals.items())
        if "8bit" in finals:
            gaps = [b / a - 1 for a, b in zip(finals["fp32"], finals["8bit"], strict=True)]
            line += f"  gap {fmean(gaps):+.2%} ({min(gaps):+.2%} to {max(gaps):+.2%})"
        click.echo(line)
    if plot:
        draw(runs, plot)


def draw(runs: Options, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.5), layout="constrained")
    panels = figure.subplots(math.ceil(len(runs) / 5), 5, sharex=True, sharey=True, squeeze=False)
    for panel, (name, by_format) in zip(panels.flat, sorted(runs.items()), strict=False):
        for (state_format, seeds), style in zip(by_format.items(), ("-", "--"), strict=False):
            curve = torch.tensor([run["curve"] for run in seeds]).mean(0).view(-1, 10).mean(1)
            panel.plot(range(5, STEPS, 10), curve, style, label=state_format)
        panel.set_title(name, fontsize=10)
        panel.grid(alpha=0.3)
    panels[0, 0].set_ylim(top=3.2)
    panels[0, 0].legend(title="state")
    figure.supxlabel("step")
    figure.supylabel(f"training loss, mean of {SEEDS} seeds")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main()
