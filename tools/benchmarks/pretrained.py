"""Fine-tune distilgpt2: the loss under each state format, and after a model edit.

\b
    apt-get install python3.11-doc
    python -m tools.benchmarks.pretrained formats
    python -m tools.benchmarks.pretrained edits
    python -m tools.benchmarks.pretrained report --plot docs/img/pretrained.png

The text is the source of Python's library reference (Python Software Foundation, PSF License).
A seed fixes the batches and the new weights, so the runs that share one are compared in pairs.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import cycle, pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import click
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import resilient_optim as ro

from .common import imported
from .results import Results, Run, results_option, seeds_option
from .step import state_bytes

MODEL = "distilbert/distilgpt2"
OPTIONS: dict[str, Any] = {"lr": 5e-5, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
BATCH, LENGTH, WARM_UP, NEW_TOKENS = 2, 64, 10, 100
MEASURED, MEASURED_AFTER_EDIT = (0, 20, 40, 60, 80), (0, 2, 5, 10, 20)
CURVE_SEQUENCES, FINAL_SEQUENCES = 16, 64

REFERENCE = "torch AdamW, fp32"
FORMATS: dict[str, Callable[..., Optimizer]] = {
    REFERENCE: partial(torch.optim.AdamW, fused=True),
    "8 bits": partial(ro.AdamW, state_format="8bit"),
    "4 bits": partial(ro.AdamW, state_format="4bit"),
    "bitsandbytes, 8 bits": imported("bitsandbytes.optim.AdamW8bit"),
    "torchao, 4 bits": imported("torchao.optim.AdamW4bit"),
}
STRATEGIES = ("migrate", "migrate + warm-up", "fresh", "fresh + warm-up")
EDITS = ("tokens added", "layer inserted")


@cache
def read_text(folder: Path) -> tuple[str, str]:
    """The training text, and that of every tenth file, which is held out."""
    pages = [file.read_text("utf-8") for file in sorted(folder.glob("*.txt"))]
    if len(pages) < 10:
        raise click.UsageError(f"--text needs ten or more .txt files; {folder} has {len(pages)}.")
    pages = [re.sub(r"\s+", " ", re.sub(r"([-=~^*+])\1{3,}", "", page)) for page in pages]
    return " ".join(page for i, page in enumerate(pages) if i % 10), " ".join(pages[::10])


@cache
def sequences(folder: Path, new_tokens: int) -> tuple[Tensor, Tensor]:
    """Training and held-out sequences. New tokens are the commonest words that took several."""
    tokenizer, texts = AutoTokenizer.from_pretrained(MODEL), read_text(folder)
    common = Counter(re.findall(r" \S{5,}", texts[0])).most_common(20 * new_tokens)
    words = [word for word, _ in common if len(tokenizer.tokenize(word)) > 1]
    tokenizer.add_tokens(words[:new_tokens])
    training, held_out = (
        torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, LENGTH, LENGTH)
        for text in texts
    )
    return training, held_out[shuffled(len(held_out), 0)]


def shuffled(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def pretrained() -> Any:
    """With dropout off, and torch's one-pass form of GPT-2's activation."""
    return AutoModelForCausalLM.from_pretrained(
        MODEL, activation_function="gelu_pytorch_tanh", use_cache=False
    ).eval()


def loss_of(model: nn.Module, batch: Tensor) -> Tensor:
    return model(batch, labels=batch).loss


@torch.no_grad()
def validation_loss(model: nn.Module, held_out: Tensor) -> float:
    return fmean(loss_of(model, batch).item() for batch in held_out.split(8))


def train(
    model: nn.Module,
    optimizer: Optimizer,
    batches: Sequence[Tensor],
    held_out: Tensor,
    measured: Sequence[int],
    warm_up: int,
) -> list[float]:
    """The validation loss at each of the `measured` steps."""
    curve = []
    for start, stop in pairwise((0, *measured)):
        for step in range(start, stop):
            for group in optimizer.param_groups:
                group["lr"] = OPTIONS["lr"] * min(1, (step + 1) / warm_up)
            loss_of(model, batches[step]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        curve.append(validation_loss(model, held_out[:CURVE_SEQUENCES]))
    return curve


def checkpoint_of(seed: int) -> Path:
    return Path("build/pretrained", str(seed))


def fine_tune(name: str, seed: int, text: Path) -> Run:
    training, held_out = sequences(text, 0)
    model = pretrained()
    optimizer = FORMATS[name](model.parameters(), **OPTIONS)
    batches = training[shuffled(len(training), seed)].split(BATCH)
    curve = train(model, optimizer, batches, held_out, MEASURED, WARM_UP)
    if name == REFERENCE:
        ro.save(checkpoint_of(seed), optimizer, model, overwrite=True)
    size = state_bytes(optimizer) / model.num_parameters()
    final = validation_loss(model, held_out[:FINAL_SEQUENCES])
    return {"curve": curve, "final": final, "bytes": size}


def insert_layer(model: Any) -> None:
    """In the middle. Its outputs start at zero, so the model's function is unchanged."""
    layers = model.transformer.h
    layer = type(layers[0])(model.config, layer_idx=len(layers)).eval()
    for projection in (layer.attn.c_proj, layer.mlp.c_proj):
        nn.init.zeros_(projection.weight)
    layers.insert(len(layers) // 2, layer)
    model.config.n_layer += 1


def edit_and_go_on(edit: str, strategy: str, seed: int, text: Path) -> Run:
    checkpoint, model = checkpoint_of(seed), pretrained()
    ro.load(checkpoint, ro.AdamW(model), model)
    torch.manual_seed(seed)
    new_tokens = NEW_TOKENS if edit == "tokens added" else 0
    if new_tokens:
        model.resize_token_embeddings(model.config.vocab_size + new_tokens)
    else:
        insert_layer(model)
    optimizer = ro.AdamW(model, **OPTIONS)
    if "migrate" in strategy:
        click.echo(ro.load(checkpoint, optimizer, model, migrate=True), err=True)
    training, held_out = sequences(text, new_tokens)
    batches = training[shuffled(len(training), seed)].split(BATCH)[MEASURED[-1] :]
    warm_up = WARM_UP if "warm-up" in strategy else 1
    curve = train(model, optimizer, batches, held_out, MEASURED_AFTER_EDIT, warm_up)
    return {"curve": curve}


text_option = click.option(
    "--text",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default="/usr/share/doc/python3.11/html/_sources/library",
    help="A folder of .txt files.",
)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("names", nargs=-1, type=click.Choice(list(FORMATS)))
@seeds_option
@text_option
@results_option
def formats(names: Sequence[str], seeds: Sequence[int], text: Path, results: Results) -> None:
    """Fine-tune with each optimizer. The fp32 run leaves a checkpoint of 1 GB for `edits`."""
    for seed in seeds:
        for name in names or FORMATS:
            results.ensure("formats", name, seed, partial(fine_tune, name, seed, text))


@main.command()
@seeds_option
@text_option
@results_option
def edits(seeds: Sequence[int], text: Path, results: Results) -> None:
    """Edit the model that the fp32 run left, and go on with or without its state."""
    for seed in seeds:
        if not checkpoint_of(seed).exists():
            fine_tune(REFERENCE, seed, text)
        for edit in EDITS:
            for strategy in STRATEGIES:
                run = partial(edit_and_go_on, edit, strategy, seed, text)
                results.ensure(edit, strategy, seed, run)


def curves(results: Results, experiment: str, name: str) -> dict[int, Tensor]:
    return {seed: torch.tensor(run["curve"]) for seed, run in results.of(experiment, name).items()}


def draw(panel: Any, steps: Sequence[int], lines: Mapping[str, Sequence[Tensor]]) -> None:
    """Each line is a mean over seeds, in a band that spans them."""
    for (name, seeds), style in zip(lines.items(), cycle(("-", "--"))):
        if seeds:
            values = torch.stack(list(seeds))
            (line,) = panel.plot(steps, values.mean(0), style, marker=".", label=name)
            panel.fill_between(steps, *values.aminmax(dim=0), color=line.get_color(), alpha=0.12)
    panel.grid(alpha=0.3)
    panel.locator_params("x", integer=True, nbins=5)


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 6.5), layout="constrained")
    (losses, gaps), after_edits = figure.subplots(2, 2)
    runs = {name: curves(results, "formats", name) for name in FORMATS}
    draw(losses, MEASURED, {REFERENCE: list(runs[REFERENCE].values())})
    losses.set(title="Fine-tuning in fp32", xlabel="step", ylabel="validation loss")
    percent = {
        name: [100 * (curve / runs[REFERENCE][seed] - 1) for seed, curve in by_seed.items()]
        for name, by_seed in runs.items()
    }
    draw(gaps, MEASURED, percent)
    gaps.set(title="Against fp32 on the same seed", xlabel="step", ylabel="difference, %")
    gaps.legend(fontsize=8)
    for edit, panel in zip(EDITS, after_edits, strict=True):
        lines = {name: list(curves(results, edit, name).values()) for name in STRATEGIES}
        draw(panel, MEASURED_AFTER_EDIT, lines)
        panel.set(title=edit.capitalize(), xlabel="steps after the edit", ylabel="validation loss")
        panel.legend(fontsize=8)
    figure.savefig(path, dpi=90)


@main.command()
@click.option("--plot", "path", type=Path, help="Where to draw the curves.")
@results_option
def report(path: Path | None, results: Results) -> None:
    """Print the tables of the runs so far."""
    results.echo_gaps("formats", FORMATS)
    click.echo(f"\n| Edit | Step | {' | '.join(STRATEGIES)} |\n{'|---' * (2 + len(STRATEGIES))}|")
    for edit in EDITS:
        runs = [curves(results, edit, name) for name in STRATEGIES]
        if seeds := set.intersection(*map(set, runs)):
            for index, step in enumerate(MEASURED_AFTER_EDIT):
                means = (f"{fmean(run[seed][index] for seed in seeds):.3f}" for run in runs)
                click.echo(f"| {edit} | {step} | {' | '.join(means)} |")
    if path:
        plot(results, path)


if __name__ == "__main__":
    main()
