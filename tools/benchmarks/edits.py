"""Validation loss after a model edit: migrated state against the usual alternatives.

Each seed trains the demo's transformer on real text with AdamW at a constant rate, makes each edit,
and goes on under each strategy with the same batches. `--seeds` may be run one at a time: results
gather in `--results`, and the table and the plot cover all that are there.
"""

from __future__ import annotations

import argparse
import copy
import json
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import resilient_optim as ro
from resilient_optim.demo.job import WORDS
from resilient_optim.demo.language_model import Block, LanguageModel

from .common import Task, seeded_model

RATE, BEFORE, AFTER, WARM_UP = 3e-3, 1000, 100, 30
MEASURED = (0, 2, 5, 10, 20, 35, 50, 75, AFTER)
STRATEGIES = ("migrate", "fresh", "fresh + warm-up", "zero-padding")
Curves = dict[str, dict[str, list[float]]]


def widen(model: LanguageModel) -> None:
    """Twice the neurons. The new ones have no outgoing weights, so the output is unchanged."""
    for layer in model.layers:
        assert isinstance(layer, Block)
        up, down = layer.mlp_up, layer.mlp_down
        more = nn.Linear(up.in_features, up.out_features)
        up.weight = nn.Parameter(torch.cat([up.weight, more.weight]))
        up.bias = nn.Parameter(torch.cat([up.bias, more.bias]))
        down.weight = nn.Parameter(torch.cat([down.weight, torch.zeros_like(down.weight)], 1))


def prune(model: LanguageModel) -> None:
    """Remove the second of the four heads, in every layer."""
    kept = [index for index in range(64) if index // 16 != 1]
    for layer in model.layers:
        assert isinstance(layer, Block)
        for projection in (layer.q_proj, layer.k_proj, layer.v_proj):
            projection.weight = nn.Parameter(projection.weight[kept])
        layer.o_proj.weight = nn.Parameter(layer.o_proj.weight[:, kept])


EDITS: dict[str, Callable[[LanguageModel], object]] = {
    "tokens added": lambda model: model.add_tokens(len(WORDS)),
    "MLP widened": widen,
    "layer inserted": lambda model: model.layers.insert(1, Block(64, 4, 256).silence()),
    "heads pruned": prune,
}


def with_lora(base: LanguageModel, rank: int) -> nn.Module:
    from peft import LoraConfig, get_peft_model

    targets = ["q_proj", "v_proj", "mlp_up", "mlp_down"]
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules=targets)
    return get_peft_model(copy.deepcopy(base), config)


def pad_with_zeros(optimizer: ro.AdamW) -> None:
    """What one does by hand: zero moments for all that is new, under the old step count."""
    for _, state, param in optimizer.loop_params(check_grad=False):
        state["step"].store(torch.tensor(optimizer.optim_steps))
        for key in [key for key in optimizer.state[param] if key.startswith("birth_")]:
            del optimizer.state[param][key]


def go_on(edited: nn.Module, checkpoint: str, strategy: str, task: Task) -> list[float]:
    model = copy.deepcopy(edited)
    optimizer = ro.AdamW(model, lr=RATE)
    if strategy in ("migrate", "zero-padding"):
        ro.load(checkpoint, optimizer, model, migrate=True)
    if strategy == "zero-padding":
        pad_with_zeros(optimizer)
    ramp = WARM_UP if "warm-up" in strategy else 1
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / ramp))
    losses = []
    for start, stop in zip((0, *MEASURED), MEASURED, strict=False):
        task.train(model, optimizer, stop - start, scheduler)
        losses.append(task.validation_loss(model, 128))
    return losses


def run_seed(seed: int, folder: str) -> Curves:
    def train(model: nn.Module, name: str, steps: int) -> str:
        optimizer = ro.AdamW(model, lr=RATE)
        Task(seed + len(name)).train(model, optimizer, steps)
        ro.save(f"{folder}/{name}", optimizer, model)
        return f"{folder}/{name}"

    def compare(
        edited: nn.Module, checkpoint: str, words: tuple[str, ...] = ()
    ) -> dict[str, list[float]]:
        return {s: go_on(edited, checkpoint, s, Task(seed + 100, words)) for s in STRATEGIES}

    base = seeded_model(seed)
    checkpoint = train(base, "full", BEFORE)
    curves = {}
    for name, edit in EDITS.items():
        edited = copy.deepcopy(base)
        with torch.no_grad():
            edit(edited)
        curves[name] = compare(edited, checkpoint, WORDS if name == "tokens added" else ())
    checkpoint = train(with_lora(base, 4), "adapters", BEFORE // 2)
    wider = with_lora(base, 8)
    ro.load(checkpoint, ro.AdamW(wider), wider, migrate=True)  # all strategies get the weights
    return curves | {"LoRA rank doubled": compare(wider, checkpoint)}


def report(seeds: list[Curves], plot: Path) -> None:
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, len(seeds[0]), figsize=(15, 3.2), layout="constrained")
    print("| Edit | Step | " + " | ".join(STRATEGIES) + " |")
    for edit, panel in zip(seeds[0], panels, strict=True):
        runs = {s: list(zip(*(seed[edit][s] for seed in seeds), strict=True)) for s in STRATEGIES}
        for strategy, points in runs.items():
            dashes = "--" if strategy == "zero-padding" else "-"
            panel.plot(MEASURED, list(map(statistics.mean, points)), dashes, label=strategy)
            panel.fill_between(MEASURED, list(map(min, points)), list(map(max, points)), alpha=0.12)
        panel.set(title=edit, xlabel="steps after the edit")
        for step in (5, 20, AFTER):
            means = (statistics.mean(points[MEASURED.index(step)]) for points in runs.values())
            print(f"| {edit} | {step} | " + " | ".join(f"{mean:.3f}" for mean in means) + " |")
    panels[0].set(ylabel="validation loss")
    panels[0].legend()
    figure.savefig(plot, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--results", type=Path, help="a folder that keeps each seed's curves")
    parser.add_argument("--plot", type=Path, default=Path("docs/img/edits.png"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        results = options.results or Path(scratch)
        results.mkdir(parents=True, exist_ok=True)
        for seed in options.seeds:
            (results / f"{seed}.json").write_text(json.dumps(run_seed(seed, f"{scratch}/{seed}")))
        report([json.loads(file.read_text()) for file in results.glob("*.json")], options.plot)


if __name__ == "__main__":
    main()
