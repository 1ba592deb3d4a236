"""What the benchmarks share: GPT-2-small's shapes, a fair timer, and a real training task."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pkgutil import resolve_name

import torch
from torch import nn

from resilient_optim.demo.language_model import LanguageModel, batch, tokens


def gpt2_shapes(layers: int = 12) -> dict[str, tuple[int, ...]]:
    """The 148 tensors and 124 million parameters of GPT-2-small, under its names."""
    shapes: dict[str, tuple[int, ...]] = {"wte.weight": (50257, 768), "wpe.weight": (1024, 768)}
    modules = {
        "ln_1": (768,),
        "attn.c_attn": (768, 2304),
        "attn.c_proj": (768, 768),
        "ln_2": (768,),
        "mlp.c_fc": (768, 3072),
        "mlp.c_proj": (3072, 768),
    }
    for layer in range(layers):
        for module, shape in modules.items():
            shapes[f"h.{layer}.{module}.weight"] = shape
            shapes[f"h.{layer}.{module}.bias"] = shape[-1:]
    return shapes | {"ln_f.weight": (768,), "ln_f.bias": (768,)}


def parameters_with_gradients(
    shapes: Mapping[str, tuple[int, ...]], dtype: torch.dtype = torch.float32
) -> list[tuple[str, nn.Parameter]]:
    named = []
    for name, shape in shapes.items():
        param = nn.Parameter(torch.empty(shape).normal_(std=0.02).to(dtype))
        param.grad = torch.empty(shape).normal_(std=1e-3).to(dtype)
        named.append((name, param))
    return named


def imported(path: str) -> Callable[..., torch.optim.Optimizer]:
    """Another library's optimizer, which need not be installed until it is built."""
    return lambda *args, **options: resolve_name(path)(*args, **options)


def race(jobs: Mapping[str, Callable[[], object]], rounds: int = 7) -> dict[str, float]:
    """Median seconds of each job. They take turns, so that a busy moment hits them all alike."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for number in range(rounds + 1):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            if number:  # the first round warms up
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


class Task:
    """Language modelling on `corpus` or Python's language reference, every tenth stretch held out.

    The seed fixes the order of the batches, so runs that share it can be compared in pairs.
    """

    def __init__(
        self,
        seed: int,
        words: Sequence[str] = (),
        size: int = 16,
        length: int = 64,
        corpus: torch.Tensor | None = None,
    ) -> None:
        stretches = (tokens(words) if corpus is None else corpus).split(2048)
        self.data = torch.cat([part for i, part in enumerate(stretches) if i % 10])
        held_out = torch.cat(stretches[::10])
        self.held_out = held_out[: len(held_out) // (length + 1) * (length + 1)].view(
            -1, length + 1
        )
        self.size, self.length = size, length
        self.generator = torch.Generator().manual_seed(seed)

    def train(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        steps: int,
        scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
    ) -> list[float]:
        losses = []
        for _ in range(steps):
            loss = model(batch(self.data, self.size, self.length, self.generator))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if scheduler is not None:
                scheduler.step()
            losses.append(loss.item())
        return losses

    @torch.no_grad()
    def validation_loss(self, model: nn.Module, sequences: int | None = None) -> float:
        chosen = self.held_out[:: len(self.held_out) // (sequences or len(self.held_out))]
        return sum(model(part).item() * len(part) for part in chosen.split(64)) / len(chosen)


def seeded_model(seed: int) -> LanguageModel:
    torch.manual_seed(seed)
    return LanguageModel()


def warm_up_and_decay(
    optimizer: torch.optim.Optimizer, steps: int
) -> torch.optim.lr_scheduler.LambdaLR:
    return torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (steps / 20), 1 - step / steps)
    )
