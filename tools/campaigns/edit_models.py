"""The models of the campaign `edits`, each with what an edit needs to know of its structure."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Axes = dict[str, int]
"""The parameters that share one dimension, by name, with the axis on which each has it."""


@dataclass(frozen=True)
class Sizes:
    width: int
    neurons: int
    tokens: int
    layers: int
    experts: int = 4


@dataclass(frozen=True)
class Architecture:
    build: Callable[[Sizes], nn.Module]
    stack: str
    head: str
    neurons: Axes
    """Within a layer."""
    tokens: Axes
    adapted: tuple[str, ...]
    """The modules that may get adapters."""
    experts: Axes | str | None = None
    """Within a layer: fused tensors, or the name of a list of modules."""
    real: bool = False
    """It trains on its own loss. The others train on random gradients."""


def _of(**members: nn.Module) -> nn.Module:
    module = nn.Module()
    for name, member in members.items():
        module.add_module(name, member)
    return module


def _stacked(sizes: Sizes, layers: list[nn.Module]) -> nn.Module:
    return _of(
        embed=nn.Embedding(sizes.tokens, sizes.width),
        layers=nn.ModuleList(layers),
        head=nn.Linear(sizes.width, sizes.tokens, bias=False),
    )


def _mlp(sizes: Sizes, **more: nn.Module) -> nn.Module:
    width, neurons = sizes.width, sizes.neurons
    return _of(**more, up=nn.Linear(width, neurons), down=nn.Linear(neurons, width))


def plain(sizes: Sizes) -> nn.Module:
    """Torch's own initialisation, and no tensor that starts from a constant."""
    return _stacked(sizes, [_mlp(sizes) for _ in range(sizes.layers)])


def _initialised(kind: str) -> Callable[[Sizes], nn.Module]:
    @torch.no_grad()
    def build(sizes: Sizes) -> nn.Module:
        layers = [_mlp(sizes, norm=nn.LayerNorm(sizes.width)) for _ in range(sizes.layers)]
        model: Any = _stacked(sizes, layers)
        for name, param in model.named_parameters():
            if name.endswith("bias") or (kind == "zero" and ".down." in name):
                param.zero_()
            elif param.ndim == 2:
                drawn = torch.randn_like(param)
                param.copy_(0.02 * (drawn.round().clamp(-1, 1) if kind == "ternary" else drawn))
        if kind == "copies":
            model.layers = nn.ModuleList(copy.deepcopy(layers[0]) for _ in layers)
        return model  # type: ignore[no-any-return]

    return build


def upcycled(sizes: Sizes) -> nn.Module:
    """Each layer's experts start as copies of one."""

    def layer() -> nn.Module:
        expert = _mlp(sizes)
        return _of(
            norm=nn.LayerNorm(sizes.width),
            experts=nn.ModuleList(copy.deepcopy(expert) for _ in range(sizes.experts)),
        )

    return _stacked(sizes, [layer() for _ in range(sizes.layers)])


def _transformers(config: str, model: str, **options: Any) -> Callable[[Sizes], nn.Module]:
    def build(sizes: Sizes) -> nn.Module:
        import transformers

        given = {
            "vocab_size": sizes.tokens,
            "hidden_size": sizes.width,
            "n_inner" if config == "GPT2Config" else "intermediate_size": sizes.neurons,
            "num_hidden_layers": sizes.layers,
            "num_attention_heads": 2,
            "max_position_embeddings": 24,
            "tie_word_embeddings": False,
            "use_cache": False,
            "bos_token_id": None,
            "eos_token_id": None,
        }
        if "num_local_experts" in options:
            given["num_local_experts"] = sizes.experts
        built: nn.Module = getattr(transformers, model)(
            getattr(transformers, config)(**options | given)
        )
        return built

    return build


_NEURONS = {"up.weight": 0, "up.bias": 0, "down.weight": 1}
_TOKENS = {"embed.weight": 0, "head.weight": 0}
_LLAMA_TOKENS = {"model.embed_tokens.weight": 0, "lm_head.weight": 0}
ARCHITECTURES = {
    "plain": Architecture(plain, "layers", "head", _NEURONS, _TOKENS, ("up",)),
    **{
        kind: Architecture(_initialised(kind), "layers", "head", _NEURONS, _TOKENS, ("up",))
        for kind in ("normal", "zero", "ternary", "copies")
    },
    "upcycled": Architecture(
        upcycled,
        "layers",
        "head",
        {f"experts.1.{name}": axis for name, axis in _NEURONS.items()},
        _TOKENS,
        ("up",),
        "experts",
    ),
    "llama": Architecture(
        _transformers("LlamaConfig", "LlamaForCausalLM", num_key_value_heads=1),
        "model.layers",
        "lm_head",
        {"mlp.gate_proj.weight": 0, "mlp.up_proj.weight": 0, "mlp.down_proj.weight": 1},
        _LLAMA_TOKENS,
        ("q_proj", "up_proj"),
        real=True,
    ),
    "gpt2": Architecture(
        _transformers("GPT2Config", "GPT2LMHeadModel"),
        "transformer.h",
        "lm_head",
        {"mlp.c_fc.weight": 1, "mlp.c_fc.bias": 0, "mlp.c_proj.weight": 0},
        {"transformer.wte.weight": 0, "lm_head.weight": 0},
        ("c_attn",),
        real=True,
    ),
    "mixtral": Architecture(
        _transformers(
            "MixtralConfig", "MixtralForCausalLM", num_key_value_heads=1, num_local_experts=4
        ),
        "model.layers",
        "lm_head",
        {"self_attn.q_proj.weight": 0, "self_attn.o_proj.weight": 1},
        _LLAMA_TOKENS,
        ("v_proj",),
        {"mlp.gate.weight": 0, "mlp.experts.gate_up_proj": 0, "mlp.experts.down_proj": 0},
        real=True,
    ),
}


def with_adapters(model: nn.Module, architecture: Architecture) -> nn.Module:
    """PEFT's adapters, injected in place, on a frozen model."""
    import peft

    targets = list(architecture.adapted)
    config = peft.LoraConfig(
        r=4, lora_alpha=32, target_modules=targets, fan_in_fan_out="c_attn" in targets
    )
    adapted: nn.Module = peft.inject_adapter_in_model(config, model)
    return adapted


def sharing(module: nn.Module, axes: Axes) -> list[tuple[nn.Module, str, int]]:
    """The module, name and axis of each parameter with a dimension, its adapter's included."""
    found = []
    for name, axis in axes.items():
        path, _, leaf = name.rpartition(".")
        owner: Any = module.get_submodule(path)
        if hasattr(owner, "base_layer"):
            if leaf == "weight":
                found.append(((owner.lora_B, owner.lora_A)[axis]["default"], leaf, axis))
            owner = owner.base_layer
        found.append((owner, leaf, axis))
    return found


def fill_gradients(model: nn.Module, architecture: Architecture, tokens: int) -> None:
    if architecture.real:
        text: Tensor = torch.randint(tokens // 2, (2, 12))
        model(text, labels=text).loss.backward()
        return
    for name, param in model.named_parameters():
        if param.requires_grad:
            param.grad = torch.randn_like(param)
            if name == "embed.weight":
                param.grad[::2] = 0  # tokens that the text never uses
