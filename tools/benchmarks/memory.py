"""Peak memory in training steps of a bf16 Llama of 100 million parameters. For Linux with glibc.

Each optimizer trains in a process of its own. One peak is that of all tensors, activations and
temporaries included. The other is the growth of the resident size, which also has what libraries
allocate without torch. "no optimizer" shows how much of either is the model's own.
"""

from __future__ import annotations

import ctypes
import gc
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import accumulate
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import click
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.profiler import profile

import resilient_optim as ro

from .common import imported
from .results import Results, Run, results_option
from .step import state_bytes

LAYERS, VOCABULARY, TOKENS, STEPS = 12, 10_000, 4, 3


def _discarding(params: Iterable[Tensor]) -> Optimizer:
    """Frees each gradient as soon as it is complete, and so has nothing to step by."""
    optimizer = torch.optim.SGD(params)
    for param in optimizer.param_groups[0]["params"]:
        param.register_post_accumulate_grad_hook(lambda param: setattr(param, "grad", None))
    return optimizer


_IN_BACKWARD = partial(ro.Adam8bit, step_in_backward=True)
CONTENDERS: dict[str, Callable[..., Optimizer]] = {
    "torch AdamW(fused)": partial(torch.optim.AdamW, fused=True),
    "bitsandbytes AdamW8bit": imported("bitsandbytes.optim.AdamW8bit"),
    "torchao AdamW8bit": imported("torchao.optim.AdamW8bit"),
    "torchao AdamW4bit": imported("torchao.optim.AdamW4bit"),
    "8 bits": ro.Adam8bit,
    "8 bits, in backward": _IN_BACKWARD,
    "8 bits, in backward, 24-bit masters": partial(_IN_BACKWARD, master_bits=24),
    "4 bits, in backward": partial(_IN_BACKWARD, state_format="4bit"),
    "no optimizer": _discarding,
}


def _status(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def train(name: str, layers: int, tied: bool) -> dict[str, int]:
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY * (2 if tied else 1),
        hidden_size=768,
        intermediate_size=2048,
        num_hidden_layers=layers,
        num_attention_heads=12,
        tie_word_embeddings=tied,
        use_cache=False,
    )
    model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    optimizer = CONTENDERS[name](model.parameters())
    for batch in torch.randint(VOCABULARY, (STEPS, 1, TOKENS)):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return {
        "parameters": model.num_parameters(),
        "state": state_bytes(optimizer),
        "largest": max(param.nbytes for param in model.parameters()),
    }


def measure(name: str, tied: bool) -> Run:
    train(name, 1, tied)  # loads the libraries, and compiles each kernel for each shape
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = _status("VmRSS")
    sizes = train(name, LAYERS, tied) | {"resident": _status("VmHWM") - before}
    gc.collect()
    with profile(profile_memory=True) as trace:  # apart, since a trace takes memory itself
        train(name, LAYERS, tied)
    events = trace.profiler.kineto_results.events()  # type: ignore[union-attr]
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return sizes | {"tensors": max(accumulate(size for _, size in changes))}


def in_a_new_process(name: str, tied: bool) -> Run:
    # Freed tensors go back to the system at once, so the resident size is what is in use.
    os.environ["GLIBC_TUNABLES"] = "glibc.malloc.mmap_threshold=65536"
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(measure, name, tied).result()


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(CONTENDERS)))
@click.option("--tied", is_flag=True, help="One matrix of twice the size is embedding and head.")
@results_option
def main(names: Sequence[str], tied: bool, results: Results) -> None:
    experiment = "memory, tied" if tied else "memory"
    click.echo("| Bytes a parameter | State | Tensors | Less one largest gradient | Resident |")
    click.echo("|---" * 5 + "|")
    for name in names or CONTENDERS:
        results.ensure(experiment, name, 0, partial(in_a_new_process, name, tied))
        run = results.of(experiment, name)[0]
        sizes = (run["state"], run["tensors"], run["tensors"] - run["largest"], run["resident"])
        cells = " | ".join(f"{size / run['parameters']:.3f}" for size in sizes)
        click.echo(f"| {name} | {cells} |")


if __name__ == "__main__":
    main()
