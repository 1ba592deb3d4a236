"""The optimizers that `step` times, and which of them race one another."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import nn

import resilient_optim as ro
from resilient_optim.kernels.matrices.products import _has_native_bf16

from .common import gpt2_shapes

Named = list[tuple[str, nn.Parameter]]
Factory = Callable[[Named], torch.optim.Optimizer]


def _peer(path: str, **options: Any) -> Factory:
    module, _, name = path.rpartition(".")
    return lambda named: getattr(import_module(module), name)([p for _, p in named], **options)


def _adam_mini(named: Named) -> torch.optim.Optimizer:
    return import_module("adam_mini").Adam_mini(named, dim=768, n_heads=12, verbose=False)


def _trion(named: Named) -> torch.optim.Optimizer:
    options = {"use_muon": True, "rank": 64, "ns_type": "torch", "scaling_type": "kj"}
    return ro.Trion([{"params": named, **options}])


class _Float32Muon(torch.optim.Optimizer):
    """Torch's Muon multiplies in bfloat16, which many CPUs only emulate. This is fairer there."""

    def __init__(self, named: Named) -> None:
        super().__init__([param for _, param in named], {})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for param in self.param_groups[0]["params"]:
            if not (state := self.state[param]):
                state["momentum"] = torch.zeros_like(param)
            blend = param.grad.lerp(state["momentum"].lerp_(param.grad, 0.05), 0.95)
            tall = blend.shape[0] > blend.shape[1]
            x = (blend.T if tall else blend).float()
            x.div_(x.norm().clamp(min=1e-7))
            for _ in range(5):
                gram = x @ x.T
                factor = torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
                x = torch.addmm(x, factor, x, beta=3.4445)
            param.mul_(1 - 1e-4).add_(x.T if tall else x, alpha=-1e-3)


class _ClippedAdamW(torch.optim.AdamW):
    """Fused AdamW after `clip_grad_norm_`, as a training loop calls them."""

    def __init__(self, named: Named) -> None:
        super().__init__([param for _, param in named], fused=True)

    def step(self, closure: Any = None) -> Any:
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
        return super().step(closure)


def _micro_adam(backend: str) -> Factory:
    return lambda named: ro.MicroAdam(
        named, m=10, lr=1e-3, quant_block_size=100_000, backend=backend
    )


def _matrices(layers: int) -> dict[str, tuple[int, ...]]:
    """What Muon is for: GPT-2-small's matrices without the embeddings."""
    shapes = gpt2_shapes(layers).items()
    return {name: shape for name, shape in shapes if name[0] == "h" and len(shape) == 2}


FUSED, CLIPPED = "torch AdamW(fused)", "clip_grad_norm_ and fused AdamW"
LORA, LAYER, SMALL_LAYER = "500 LoRA factors", "one layer's matrices", "one layer at width 192"
BF16_LAYER = LAYER if torch.cuda.is_available() or _has_native_bf16() else SMALL_LAYER
"""Where bfloat16 products are emulated, one step of torch's Muon at full width takes minutes."""
OPTIMIZERS: dict[str, Factory] = {
    "Adam8bit": lambda named: ro.Adam8bit(named, weight_decay=0.01),
    "Adam8bit, max_grad_norm": lambda named: ro.Adam8bit(named, weight_decay=0.01, max_grad_norm=1),
    "Adam8bit, 4-bit": lambda named: ro.Adam8bit(named, weight_decay=0.01, state_format="4bit"),
    "AdamW": lambda named: ro.AdamW(named),
    "Lion": lambda named: ro.Lion(named),
    "MADGRAD": lambda named: ro.MADGRAD(named),
    "AdamMini": lambda named: ro.AdamMini(named, dim=768, n_heads=12, verbose=False),
    "SM3": lambda named: ro.SM3(named),
    "Automagic": lambda named: ro.Automagic(named),
    "Trion": _trion,
    "Muon": lambda named: ro.Muon([{"params": named, "use_muon": True}]),
    "Muon, fp32": lambda named: ro.Muon([{"params": named, "use_muon": True}], ns_dtype="fp32"),
    "DCTAdamW": lambda named: ro.DCTAdamW(named),
    "MicroAdam": _micro_adam("auto"),
    FUSED: _peer("torch.optim.AdamW", fused=True),
    CLIPPED: _ClippedAdamW,
    "bitsandbytes AdamW8bit": _peer("bitsandbytes.optim.AdamW8bit"),
    "torchao AdamW8bit": _peer("torchao.optim.AdamW8bit"),
    "lion-pytorch": _peer("lion_pytorch.Lion"),
    "madgrad": _peer("madgrad.MADGRAD"),
    "adam-mini": _adam_mini,
    "pytorch_optimizer SM3": _peer("pytorch_optimizer.SM3"),
    "torch Adafactor": _peer("torch.optim.Adafactor"),
    "torch Muon": _peer("torch.optim.Muon"),
    "Muon in float32": _Float32Muon,
    "MicroAdam, torch path": _micro_adam("torch"),
}

SHAPES: dict[str, dict[str, tuple[int, ...]]] = {
    "GPT-2-small": gpt2_shapes(),
    "hidden matrices": _matrices(12),
    LAYER: _matrices(1),
    SMALL_LAYER: {name: (m // 4, n // 4) for name, (m, n) in _matrices(1).items()},
    LORA: {
        f"{layer}.lora_{side}.weight": shape
        for layer in range(250)
        for side, shape in (("A", (16, 768)), ("B", (768, 16)))
    },
}


class Race(NamedTuple):
    ours: str
    peers: tuple[str, ...]
    shapes: str = "GPT-2-small"
    dtype: str = "float32"
    slow: bool = False
    """A peer takes seconds for a step on a CPU, so there are fewer rounds."""


AGAINST_TORCH = {
    "adam8bit": Race("Adam8bit", (FUSED,)),
    "clipped": Race("Adam8bit, max_grad_norm", (CLIPPED,)),
    "4bit": Race("Adam8bit, 4-bit", (FUSED,)),
    "lora": Race("Adam8bit", (FUSED,), LORA),
    "lora-automagic": Race("Automagic", (FUSED,), LORA),
    "lora-sm3": Race("SM3", (FUSED,), LORA),
    "lora-adam-mini": Race("AdamMini", (FUSED,), LORA),
    "lora-madgrad": Race("MADGRAD", (FUSED,), LORA),
    "lora-micro-adam": Race("MicroAdam", (FUSED,), LORA),
    "lora-trion": Race("Trion", (FUSED,), LORA, slow=True),
    "lora-dct-adamw": Race("DCTAdamW", (FUSED,), LORA, slow=True),
    "lora-muon": Race("Muon", ("torch Muon",), LORA, slow=True),
    "muon": Race("Muon", ("torch Muon",), BF16_LAYER, slow=True),
    "lora-muon-fp32": Race("Muon, fp32", ("Muon in float32",), LORA, slow=True),
    "muon-fp32": Race("Muon, fp32", ("Muon in float32",), LAYER, slow=True),
}
"""The races that `torch` stands for on the command line. Each pair of Muons has one precision."""
RACES = AGAINST_TORCH | {
    "adam8bit-bf16": Race("Adam8bit", (FUSED,), dtype="bfloat16"),
    "adam8bit-peers": Race("Adam8bit", ("bitsandbytes AdamW8bit", "torchao AdamW8bit"), slow=True),
    "lora-clipped": Race("Adam8bit, max_grad_norm", (CLIPPED,), LORA),
    "lora-lion": Race("Lion", (FUSED,), LORA),
    "adamw": Race("AdamW", (FUSED,)),
    "lion": Race("Lion", ("lion-pytorch",)),
    "madgrad": Race("MADGRAD", ("madgrad",), slow=True),
    "adam-mini": Race("AdamMini", ("adam-mini",)),
    "sm3": Race("SM3", ("pytorch_optimizer SM3",)),
    "automagic": Race("Automagic", ("torch Adafactor",)),
    "trion": Race("Trion", ("torch Muon", "Muon in float32"), BF16_LAYER, slow=True),
    "micro-adam": Race("MicroAdam", ("MicroAdam, torch path",), slow=True),
}
