"""The adapters of a live model. Names give their tensors; their modules give the rest."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from torch import Tensor, nn

from ..adapters.finding import Bases, group
from ..adapters.names import plain_name
from ..migration.matching.fingerprint import fingerprint_of
from ..schema.adapters import AdaptedWeight
from ..schema.snapshot import Weight
from .model import LiveModel, describe_weight, was_conv1d

_PLAIN_VARIANTS = ("Dora", "MiCA", "Velora")
"""PEFT's variants that differ in how they train, or by a magnitude. All others are unknown."""


def live_adapters(model: LiveModel, weights: Mapping[str, Weight]) -> list[AdaptedWeight]:
    found = [each for each in group(weights) if each.module in model.modules]
    found += _unknown(model, {each.module for each in found})
    bases = Bases(weights, {})
    return [_described(each, model, weights, bases) for each in found]


def live_configs(model: LiveModel) -> dict[str, dict[str, Any]]:
    """PEFT's configs, by the prefix of the outermost module that has them, and by adapter."""
    configs: dict[str, dict[str, Any]] = {}
    for path, module in model.modules.items():
        own, prefix = vars(module), f"{path}.".lstrip(".")
        if not any(map(prefix.startswith, configs)) and own.keys() & {"peft_config", "peft_type"}:
            held = getattr(module, "peft_config", None)
            if isinstance(held, Mapping) and held:
                plain = {name: config.to_dict() for name, config in held.items()}
                text = json.dumps(plain, default=lambda v: sorted(v) if type(v) is set else str(v))
                configs[prefix] = json.loads(text, parse_constant=str)
    return configs


def _unknown(model: LiveModel, known: set[str]) -> Iterator[AdaptedWeight]:
    """The layers of PEFT's other methods, which declare where their tensors are."""
    for path, module in model.modules.items():
        if path not in known and hasattr(type(module), "get_base_layer"):
            tensors: dict[str, dict[str, str]] = {}
            for member in getattr(module, "adapter_layer_names", ()):
                held = getattr(module, member, None)
                for name, tensor in held.named_parameters() if isinstance(held, nn.Module) else ():
                    roles = tensors.setdefault(name.partition(".")[0], {})
                    roles[f"{member}.{name}"] = model.names[id(tensor)][0]
            method = type(module).__module__.split(".")[-2:][0]
            for name, roles in tensors.items():
                yield AdaptedWeight("other", path, roles, name, variant=method)


def _described(
    each: AdaptedWeight, model: LiveModel, weights: Mapping[str, Weight], bases: Bases
) -> AdaptedWeight:
    module = model.modules[each.module]

    def told(*attributes: str) -> Any:
        for held in map(vars(module).get, attributes):
            if (value := held.get(each.name) if isinstance(held, dict) else held) is not None:
                return value
        return None

    if each.name and hasattr(type(module), "active_adapters"):
        each = replace(
            each,
            active=each.name in module.active_adapters and not module.disable_adapters,  # type: ignore[operator]
            merged=each.name in vars(module).get("merged_adapters", ()),
        )
    if each.kind == "copy":
        return each
    if leaf := told("parameter_name"):
        each = bases.on(each, plain_name(f"{each.module}.{leaf}"))
        if each.shape and len(each.shape) == 3 and each.rank:
            flipped = each.shape[0] > 1 and not told("_did_swap_in_out_features")
            experts = each.shape[0]
            each = replace(each, experts=experts, rank=each.rank // experts, transposed=flipped)
    elif (original := _original(module)) is None:
        packed = plain_name(f"{each.module}.in_proj_weight")
        each = bases.on(each, packed) if packed in bases.known else bases.place(each)
    elif id(original) in model.names:
        each = bases.on(each, plain_name(model.names[id(original)][0]))
    else:
        base = describe_weight(each.module, original, values=False).dequantised
        each = replace(each, shape=base.shape, fingerprint=fingerprint_of(base))
    if each.kind == "tokens":
        length = each.shape[0] if each.shape else 1 << 62
        return replace(each, indices=tuple(int(i) % length for i in told("token_indices") or ()))
    scale, alpha = _number(told("scaling", "scale")), _number(told("lora_alpha", "alpha"))
    if "alpha" in each.tensors and (stored := weights[each.tensors["alpha"]].values):
        alpha = _number(stored.read())
        if scale is None and alpha is not None and each.rank:
            scale = alpha / each.rank
    variant = "" if (held := told("lora_variant")) is None else type(held).__name__
    flipped = told("fan_in_fan_out")
    if each.base and weights[each.base].unpacked:
        flipped = was_conv1d(getattr(module, "base_layer", None))
    return replace(
        each,
        alpha=alpha,
        scale=scale,
        transposed=each.transposed or (each.kind == "lora" and bool(flipped)),
        variant=each.variant or ("" if variant.startswith(_PLAIN_VARIANTS) else variant),
    )


def _number(value: Any) -> float | None:
    is_tensor = isinstance(value, Tensor) and value.numel() == 1 and not value.is_meta
    number = float(value) if is_tensor or isinstance(value, Real) else math.nan
    return number if math.isfinite(number) else None


def _original(module: nn.Module) -> Tensor | None:
    """The weight of the module whose `forward` one of kohya's kind has replaced, or will."""
    held = getattr(module, "org_module", None)
    held = held[0] if isinstance(held, list) else held
    held = getattr(vars(module).get("org_forward"), "__self__", None) if held is None else held
    weight = getattr(held, "weight", None)
    return weight if isinstance(weight, Tensor) else None
