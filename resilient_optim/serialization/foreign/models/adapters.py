"""PEFT adapters, whose files shorten the names of their parameters."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ....adapters.names import PREFIX, is_original, live_name, parse, plain_name
from ....migration.names import module_of
from ....schema.snapshot import Weight
from .model_info import ModelInfo, same_values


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


def with_ties(info: ModelInfo, config: dict[str, Any], base: ModelInfo | None) -> ModelInfo:
    """PEFT's file repeats under a tied head's name what it holds for the embedding."""
    tying, weights = config.get("ensure_weight_tying"), dict(info.weights)
    known = base.weights if base else {}
    heads = {module_of(alias) for weight in known.values() for alias in weight.aliases}

    def is_head(name: str) -> bool:
        return module_of(plain_name(name)) in heads if known else "head" in name

    def role(name: str, weight: Weight) -> str | None:
        """Only tensors of one role can be the same."""
        if parts := parse(name):
            return parts.role if parts.role == "rows" or (parts.role == "copy" and tying) else None
        return "frozen" if weight.frozen else None

    for head in filter(is_head, info.weights):
        for name, weight in weights.items():
            alias, parts = head, parse(name)
            bare = not (parse(head) or is_original(head) or "base_layer" in head)
            if parts and bare and role(name, weight) == "copy":  # the config does not list the head
                alias = f"{module_of(head)}.modules_to_save.{parts.adapter}{parts.leaf}"
            alike = role(name, weight) and role(name, weight) == role(alias, weights[head])
            if alike and not is_head(name) and same_values(weight, weights[head]):
                weights[name] = replace(weight, aliases=tuple(sorted({*weight.aliases, alias})))
                del weights[head]
                break
    return replace(info, weights=weights)


def over_base(adapter: ModelInfo, base: ModelInfo) -> ModelInfo:
    """An adapter's parameters come in the order of the modules that they adapt."""
    orders = [[PREFIX + name for name in order] for order in base.orders]
    return replace(adapter, orders=[*adapter.orders, *orders], gaps=[*adapter.gaps, *base.gaps])


def is_adapted(info: ModelInfo) -> bool:
    return any(PREFIX in name for name in info.weights)
