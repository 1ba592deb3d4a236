"""PEFT adapters, whose files shorten the names of their parameters."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ....adapters.names import PREFIX, live_name
from .model_info import ModelInfo


def with_live_names(
    saved: ModelInfo, config: dict[str, Any], adapter: str = "default"
) -> ModelInfo:
    names = {key: live_name(key, config, adapter) for key in saved.all_names()}
    info = replace(saved.renamed(names), adapter_configs={"": {adapter: config}})
    for name, weight in info.weights.items():
        # PEFT also saves embeddings that were resized or adapted, though it does not train them.
        bias = name.endswith("bias") and config.get("bias", "none") != "none"
        if adapter not in name.split(".") and not bias:
            info.weights[name] = replace(weight, frozen=True)
    return info


def over_base(adapter: ModelInfo, base: ModelInfo) -> ModelInfo:
    """An adapter's parameters come in the order of the modules that they adapt."""
    orders = [[PREFIX + name for name in order] for order in base.orders]
    return replace(adapter, orders=[*adapter.orders, *orders], gaps=[*adapter.gaps, *base.gaps])


def is_adapted(info: ModelInfo) -> bool:
    return any(PREFIX in name for name in info.weights)
