"""PEFT adapters, whose files shorten the names of their parameters."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ....adapters.names import PREFIX
from .model_info import ModelInfo

_PARAMETER_PREFIXES = {"LOHA": ("hada_",), "ADALORA": ("lora_",), "VERA": ("vera_lambda_",)}


def with_live_names(
    saved: ModelInfo, config: dict[str, Any], adapter: str = "default"
) -> ModelInfo:
    names = {key: _live_name(key, config, adapter) for key in saved.all_names()}
    info = replace(saved.renamed(names), adapter_configs={"": {adapter: config}})
    for name, weight in info.weights.items():
        # PEFT also saves embeddings that were resized or adapted, though it does not train them.
        bias = name.endswith("bias") and config.get("bias", "none") != "none"
        if adapter not in name.split(".") and not bias:
            info.weights[name] = replace(weight, frozen=True)
    return info


def _live_name(key: str, config: dict[str, Any], adapter: str) -> str:
    if key == "prompt_embeddings" and config.get("peft_type") == "PROMPT_TUNING":
        return f"prompt_encoder.{adapter}.embedding.weight"
    words = key.split(".")
    if adapter in words:
        return key
    kind = str(config.get("peft_type"))
    own = (*_PARAMETER_PREFIXES.get(kind, (f"{kind.lower()}_",)), "trainable_tokens_delta")
    for index, word in enumerate(words):
        if word.startswith(own):
            rest = words[index + 1 :] or (["weight"] if word == "lora_magnitude_vector" else [])
            return ".".join([*words[: index + 1], adapter, *rest])
    for end in range(1, len(words)):
        module = ".".join(words[:end])
        if module.endswith(tuple(config.get("modules_to_save") or ())):
            return ".".join([module, "modules_to_save", adapter, *words[end:]])
    return key


def over_base(adapter: ModelInfo, base: ModelInfo) -> ModelInfo:
    """An adapter's parameters come in the order of the modules that they adapt."""
    orders = [[PREFIX + name for name in order] for order in base.orders]
    return replace(adapter, orders=[*adapter.orders, *orders], gaps=[*adapter.gaps, *base.gaps])


def is_adapted(info: ModelInfo) -> bool:
    return any(PREFIX in name for name in info.weights)
