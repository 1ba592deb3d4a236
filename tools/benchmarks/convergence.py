"""What do fewer bits cost in validation loss? The demo's transformer, against fp32 on each seed.

The first contender of each experiment is its reference. All share its hyperparameters.
"""

from __future__ import annotations

import argparse
import copy
import inspect
import typing
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import click
import torch
from torch import nn
from torch.nn import functional
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

import resilient_optim as ro

from .common import Task, imported, seeded_model, warm_up_and_decay
from .results import Results, Run, results_option, seeds_option
from .step import state_bytes

STEPS = {"adam": 1000, "lora": 500, "muon": 1000}
RATES = {"adam": 3e-3, "lora": 3e-2, "muon": 0.02}
Factory = Callable[..., Optimizer]


def _trained(model: nn.Module) -> list[nn.Parameter]:
    return [param for param in model.parameters() if param.requires_grad]


def _stock(model: nn.Module, lr: float) -> Optimizer:
    return torch.optim.AdamW(_trained(model), lr, fused=True)


def _torchao(model: nn.Module, lr: float) -> Optimizer:
    return imported("torchao.optim.AdamW4bit")(_trained(model), lr, weight_decay=0.01)


def _in_bf16(factory: Factory, **options: Any) -> Factory:
    return lambda model, lr: factory(model.bfloat16(), lr, **options)


CONTENDERS: dict[str, dict[str, Factory]] = {
    "adam": {
        "torch AdamW": _stock,
        "8 bits": partial(ro.AdamW, state_format="8bit"),
        "4 bits": partial(ro.AdamW, state_format="4bit"),
        "torchao, 4 bits": _torchao,
        "bf16, 24-bit masters": _in_bf16(ro.AdamW, master_bits=24),
        "bf16, 24-bit masters, 8 bits": _in_bf16(ro.AdamW, master_bits=24, state_format="8bit"),
        "bf16, 8 bits": _in_bf16(ro.AdamW, state_format="8bit"),
        "bf16, 4 bits": _in_bf16(ro.AdamW, state_format="4bit"),
        "bf16, torch AdamW": _in_bf16(_stock),
    },
    "lora": {
        "torch AdamW": _stock,
        "8 bits": partial(ro.AdamW, state_format="8bit"),
        "4 bits": partial(ro.AdamW, state_format="4bit"),
    },
    "muon": {
        "fp32": partial(ro.Muon, aux_lr=RATES["adam"]),
        "8 bits": partial(ro.Muon, aux_lr=RATES["adam"], state_format="8bit"),
    },
}


class _WideProducts(TorchFunctionMode):
    """bf16 products as hardware makes them, summed in fp32. Many CPUs are 20x slower otherwise."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (functional.linear, functional.scaled_dot_product_attention):
            return func(*args, **kwargs or {})
        wide = (None if tensor is None else tensor.float() for tensor in args)
        return func(*wide, **kwargs or {}).bfloat16()


def train(model: nn.Module, optimizer: Optimizer, task: Task, steps: int) -> Run:
    with _WideProducts() if next(model.parameters()).dtype == torch.bfloat16 else nullcontext():
        task.train(model, optimizer, steps, warm_up_and_decay(optimizer, steps))
        loss = task.validation_loss(model)
    size = state_bytes(optimizer) / sum(param.numel() for param in _trained(model))
    return {"final": loss, "bytes": size}


@cache
def _base() -> nn.Module:
    model = seeded_model(0)
    train(model, _stock(model, RATES["adam"]), Task(0), STEPS["adam"])
    return model


def adapters(seed: int) -> tuple[nn.Module, Task]:
    """Rank 8 on every matrix of the layers, to take a model from English to Python code."""
    from peft import LoraConfig, get_peft_model

    base = copy.deepcopy(_base())
    torch.manual_seed(seed)
    model = get_peft_model(base, LoraConfig(r=8, target_modules=r".*(_proj|mlp_up|mlp_down)"))
    code = " ".join("".join(map(inspect.getsource, (argparse, inspect, typing))).split())
    return model, Task(seed, corpus=torch.tensor(list(code.encode("ascii", "ignore"))))


def run(experiment: str, name: str, seed: int, lr: float) -> Run:
    model, task = adapters(seed) if experiment == "lora" else (seeded_model(seed), Task(seed))
    start = task.validation_loss(model)
    optimizer = CONTENDERS[experiment][name](model, lr)
    return {"start": start} | train(model, optimizer, task, STEPS[experiment])


@click.command(help=__doc__)
@click.argument("experiments", nargs=-1, type=click.Choice(list(CONTENDERS)))
@click.option("--only", multiple=True, help="Run just this contender.")
@click.option("--lr", type=float, help="Another rate than the experiment's own.")
@seeds_option
@results_option
def main(
    experiments: Sequence[str],
    only: Sequence[str],
    lr: float | None,
    seeds: Sequence[int],
    results: Results,
) -> None:
    for experiment in experiments or CONTENDERS:
        rate = lr or RATES[experiment]
        title = f"{experiment}, lr {rate:g}"
        for name in CONTENDERS[experiment]:
            for seed in seeds if name in only or not only else ():
                results.ensure(title, name, seed, partial(run, experiment, name, seed, rate))
        results.echo_gaps(title, CONTENDERS[experiment])


if __name__ == "__main__":
    main()
