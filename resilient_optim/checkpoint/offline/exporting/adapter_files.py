"""An adapter alone, in the file of PEFT, of diffusers or of kohya."""

from __future__ import annotations

import json
import math
import os
import re
from dataclasses import replace
from statistics import mode
from typing import Any

import torch

from ....adapters import names
from ....adapters.finding import changes_base
from ....adapters.merging import why_unknown
from ....schema.adapters import AdaptedWeight
from ....schema.errors import UnsupportedFormatError
from ....schema.snapshot import TensorRef, Weight
from ....schema.text import first_few
from ....tensors.refs import ComputedRef, MemoryRef, torch_dtype
from .context import Context
from .parts import COMPONENTS, ModelPart, is_quantised, trained_in
from .writing import Release, json_bytes

_REPEATABLE = ("pissa", "olora")
"""Initialisations that change the base, and that PEFT repeats when it loads the adapter."""
_CLIP_LAYER = re.compile(r"(?:self_attn|mlp)([._])(\w+_proj|fc[12])")
_PEFT_KEYS = {"down": "lora_A.weight", "up": "lora_B.weight", "magnitude": "lora_magnitude_vector"}
_KOHYA_KEYS = {
    **{role: f"lora_{role}.weight" for role in ("down", "up", "mid")},
    "magnitude": "dora_scale",
}


def peft_file(context: Context, scales: dict[str, float]) -> Release:
    part, settings = context.part, context.adapter_config
    if not part.adapters[0].name:
        tensors, config = _as_lora(context, "peft", "")
        config = {"peft_type": "LORA", **config}
    elif settings is None or (context.given.config and not context.given_adapter_config):
        raise context.lacks(names.CONFIG)
    else:
        tensors, config = _own_tensors(part, scales), dict(settings.values)
        if config.get("target_parameters"):  # PEFT sets it for a Conv1D, and then cannot load it
            config["fan_in_fan_out"] = False
        for name in _base_to_ship(context, "peft"):
            for text in (name, *part.snapshot.weights[name].aliases):
                if not names.is_original(text) and not names.parse(text):
                    tensors[_key(part, text)] = part.values(name)
    base = context.given.base
    if base is not None and "://" not in os.fspath(base):  # a URL may hold a password
        config["base_model_name_or_path"] = os.fspath(base)
    config["base_model_name_or_path"] = (
        config.get("base_model_name_or_path") or context.base_name or None
    )
    if context.model is not None and not (config.get("task_type") or config.get("auto_mapping")):
        kind = type(context.model)
        config["auto_mapping"] = {
            "base_model_class": kind.__name__,
            "parent_library": kind.__module__,
        }
    texts = {names.CONFIG: json_bytes(config | {"inference_mode": True})}
    texts |= context.tokenizer({local: part.weight(local).shape for local in context.embeddings})
    return Release("adapter_model", {names.PREFIX + k: ref for k, ref in tensors.items()}, texts)


def diffusers_file(contexts: list[Context]) -> Release:
    tensors: dict[str, TensorRef] = {}
    metadata: dict[str, Any] = {}
    for context in contexts:
        component = _component(context.part, "diffusers")
        own, config = _as_lora(context, "diffusers", _inner_prefix(context.part))
        tensors |= {f"{component}.{key}": ref for key, ref in own.items()}
        metadata |= {f"{component}.{key}": value for key, value in config.items()}
    _check_distinct(contexts)
    return Release(
        "pytorch_lora_weights", tensors, {}, {"lora_adapter_metadata": json.dumps(metadata)}
    )


def kohya_file(contexts: list[Context]) -> Release:
    tensors: dict[str, TensorRef] = {}
    two = any(context.part.component == "text_encoder_2" for context in contexts)
    for context in contexts:
        part = context.part
        if part.adapters[0].name:
            _component(part, "kohya")
        _check_plain(context, "kohya", ("lora", "loha", "lokr"))
        _pad_text_encoder(part, "out_proj")
        # diffusers misreads a file whose layers differ in alpha, so the factors make up for that.
        alpha = (
            mode([(each.scale or 0) * each.rank for each in part.adapters if each.rank] or [1]) or 1
        )
        for each in part.adapters:
            module = each.module.rpartition(".")[2]
            if each.name or not module.startswith(("lora_", "lycoris_")):
                module = _kohya_name(part, each, two)
            if "magnitude" in each.tensors and not each.tensors["magnitude"].endswith("dora_scale"):
                raise _cannot_hold(part, "kohya", "DoRA, whose norms its loaders take otherwise")
            method = "hada" if each.kind == "loha" else each.kind
            for role, ref in _factors(part, each, alpha / each.rank if each.rank else 1).items():
                tensors[f"{module}.{_KOHYA_KEYS.get(role, f'{method}_{role}')}"] = ref
            tensors[f"{module}.alpha"] = MemoryRef(torch.tensor(float(alpha), device="cpu"))
    _check_distinct(contexts)
    return Release("lora", tensors)


def _pad_text_encoder(part: ModelPart, needed: str) -> None:
    """Add factors of zeros on an `out_proj`, unless some module's name has `needed` in it.

    diffusers tells the naming of a text encoder's keys by such a one. Without it, it fails or
    drops the other attention layers.
    """
    first, weights = part.adapters[0], part.snapshot.weights
    layer = _CLIP_LAYER.search(first.module)
    plain = all(each.kind == "lora" and "magnitude" not in each.tensors for each in part.adapters)
    if not (part.component.startswith("text_encoder") and layer and plain and first.rank):
        return
    if any(needed in each.module for each in part.adapters):
        return
    down, up = (weights[first.tensors[role]] for role in ("down", "up"))
    width = up.shape[0] if layer[2] == "fc2" else down.shape[1]
    module = _CLIP_LAYER.sub(r"self_attn\1out_proj", first.module)
    for role, shape in {"down": (first.rank, width), "up": (width, first.rank)}.items():
        zeros = MemoryRef(torch.zeros(shape, dtype=torch_dtype(down.dtype), device="cpu"))
        weights[f"{module}.{role}"] = Weight(shape, down.dtype, {"": zeros})
    target = first.target and _CLIP_LAYER.sub("self_attn.out_proj", first.target)
    tensors = {role: f"{module}.{role}" for role in ("down", "up")}
    part.adapters.append(replace(first, module=module, target=target, tensors=tensors))


def _kohya_name(part: ModelPart, each: AdaptedWeight, two: bool) -> str:
    component = _component(part, "kohya")
    if component not in ("unet", "text_encoder", "text_encoder_2"):
        raise _cannot_hold(part, "kohya", f"a {component} under the names of diffusers")
    start = [start for start, name in COMPONENTS.items() if name == component][-two]
    return start + (_inner_prefix(part) + _path(part, each)).replace(".", "_")


def _key(part: ModelPart, name: str) -> str:
    return names.file_key(name).replace(names.PREFIX, "", 1).removeprefix(part.root)


def _own_tensors(part: ModelPart, scales: dict[str, float]) -> dict[str, TensorRef]:
    """PEFT's tensors under its own keys. Where a scale was changed by hand, a factor has it."""
    tensors = {}
    for each in part.adapters:
        for role, ref in _factors(part, each, scales.get(each.module, each.scale)).items():
            name = each.tensors[role]
            # A tied head takes the tokens of its embedding.
            tied = () if each.kind == "tokens" else part.snapshot.weights[name].aliases
            for text in (name, *tied):
                if text.startswith(f"{each.module}.") and names.parse(text):
                    tensors[_key(part, text)] = ref
    return tensors


def _factors(part: ModelPart, each: AdaptedWeight, scale: float | None) -> dict[str, TensorRef]:
    """Its tensors by role, such that they have the same effect at another scale."""
    held = {role: part.values(name) for role, name in each.tensors.items() if role != "alpha"}
    factor = float(held.pop("scalar").read()) if "scalar" in held else 1.0
    if each.scale is not None and scale:
        factor *= each.scale / scale
    if each.scaled and not math.isclose(factor, 1):
        ref = held[each.scaled]
        held[each.scaled] = ComputedRef(
            ref.shape, "float32", lambda rows: ref.read(rows).float() * factor
        )
    return held


def _as_lora(
    context: Context, format: str, inner: str
) -> tuple[dict[str, TensorRef], dict[str, Any]]:
    """PEFT's keys and config at the scale 1, which is what a loader that reads no config takes."""
    part = context.part
    _check_plain(context, format, ("lora", "bias"))
    if format == "diffusers":
        _pad_text_encoder(part, "self_attn")
    tensors: dict[str, TensorRef] = {}
    ranks: dict[str, Any] = {}
    for each in part.adapters:
        path, factors = _path(part, each), _factors(part, each, 1.0)
        if "mid" in factors or ("magnitude" in factors and not each.name):
            raise _cannot_hold(part, format, f"the Tucker core or the norms of {each.module}")
        keys = {"up": "lora_B.bias"} if each.kind == "bias" else _PEFT_KEYS
        tensors |= {f"{inner}{path}.{keys[role]}": ref for role, ref in factors.items()}
        ranks |= {path: each.rank} if each.kind == "lora" else {}
    # diffusers may or may not take the inner prefix off.
    patterns = {f"^({re.escape(inner)})?{re.escape(path)}": rank for path, rank in ranks.items()}
    usual = mode(ranks.values())
    unusual = {pattern: rank for pattern, rank in patterns.items() if rank != usual}
    return tensors, {
        "r": usual,
        "lora_alpha": usual,
        "rank_pattern": unusual,
        "alpha_pattern": unusual,
        "target_modules": list(ranks),
        "use_dora": any("magnitude" in each.tensors for each in part.adapters),
        "lora_bias": any(each.kind == "bias" for each in part.adapters),
    }


def _path(part: ModelPart, each: AdaptedWeight) -> str:
    return part.target(each).rpartition(".")[0]


def _inner_prefix(part: ModelPart) -> str:
    """Transformers 5 dropped it from the names of `CLIPTextModel`. Loaders of LoRAs expect it."""
    targets = (each.target.removeprefix(part.root) for each in part.adapters if each.target)
    flat = any(target.startswith("encoder.layers.") for target in targets)
    return "text_model." if flat and part.component.startswith("text_encoder") else ""


def _component(part: ModelPart, format: str) -> str:
    if not part.component:
        raise UnsupportedFormatError(
            f"--format {format} is for the models of a diffusers pipeline, and {part.title} is not "
            "known to be one. Nothing was written. Use --format peft, or save the model under its "
            "name in the pipeline, as in {'transformer': model}."
        )
    kind = str(part.record.get("class", "CLIP"))
    if part.component.startswith("text_encoder") and not kind.startswith("CLIP"):
        raise _cannot_hold(part, format, f"a {kind}, as only CLIP's text encoders take a LoRA")
    return part.component


def _check_distinct(contexts: list[Context]) -> None:
    components = [context.part.component for context in contexts]
    if len(set(components)) < len(components):
        roots = " or ".join(repr(context.part.root) for context in contexts)
        raise UnsupportedFormatError(
            f"One file cannot hold two such models. Pass the prefix {roots}."
        )


def _cannot_hold(part: ModelPart, format: str, what: str) -> UnsupportedFormatError:
    other = "--format peft or " if format != "peft" and part.adapters[0].name else ""
    return UnsupportedFormatError(
        f"A file for {format} cannot hold all of {part.title}: not {what}. Nothing was written. "
        f"Use {other}--merge."
    )


def _check_plain(context: Context, format: str, kinds: tuple[str, ...]) -> None:
    """Refuse what is more than factors on the weight of a linear or a convolutional layer."""
    part = context.part
    for each in part.adapters:
        values = {name: part.values(name) for name in each.tensors.values()}
        on_layer = (each.target or ".weight").endswith((".weight", ".bias"))
        if each.kind not in kinds or each.transposed or each.experts or not on_layer:
            raise _cannot_hold(part, format, f"the adapter of {each.target or each.module}")
        if reason := why_unknown(each, values):
            raise UnsupportedFormatError(
                f"The adapter in {each.module} cannot be converted: {reason}. Nothing was written."
                + " Pass PEFT's config as --config." * (each.scale is None)
            )
    if changed := _base_to_ship(context, format):
        listed = first_few(map(part.local, changed))
        raise _cannot_hold(part, format, f"{listed}, in which the model differs from its base")


def _base_to_ship(context: Context, format: str) -> list[str]:
    """The model's own tensors that the published base may not have. Refuses another base."""
    part, settings = context.part, context.adapter_config
    weights, published = part.snapshot.weights, context.published
    method = str(settings and settings.values.get("init_lora_weights")).lower()
    repeated = format == "peft" and method in _REPEATABLE
    replaced = {each.target for each in part.adapters if each.kind == "copy"}
    targets = {each.target for each in part.adapters if each.kind not in ("copy", "bias")}
    undone = {each.target for each in part.adapters if each.merged or repeated} & targets
    trained = trained_in(part.snapshot)
    for each in part.snapshot.adapters:  # another adapter, which the base now contains
        trained |= {each.base} if each.merged and each.base and each not in part.adapters else set()
    tokens = any(each.kind == "tokens" for each in part.adapters)
    chosen = not all(weights[name].parts for name in part.originals.values())
    ship, unknown = {}, []
    for local, name in part.originals.items():
        weight, adapted = weights[name], part.root + local in targets
        if part.root + local in replaced | undone:
            continue
        embedding = local in context.embeddings
        if published:
            if local not in published and not (weight.parts or adapted):
                unknown.append(local)
                continue
            differs = not context.is_published(weight, local)
            differs |= name in trained and not weight.frozen
        else:
            differs = name in trained or (
                adapted and changes_base(settings.values if settings else {})
            )
        if differs and weight.frozen and adapted and not embedding:
            raise context.other_base(local)
        if differs and not weight.parts and not is_quantised(weight):
            raise context.other_base(local)
        # PEFT's own file has these, and with no base at hand they cannot be shown to be its.
        usual = (embedding and adapted and not tokens) or (
            not weight.buffer and (chosen or not context.lists_base)
        )
        doubtful = not published and (weight.buffer or (embedding and bool(context.base_name)))
        held = format == "peft" and "" in weight.parts and not is_quantised(weight)
        if differs or (held and (usual or doubtful)):
            ship[name] = local
    for each in part.adapters:
        if published and each.base is None and each.fingerprint and each.shape and each.target:
            weight = Weight(each.shape, "float32", fingerprint=each.fingerprint)
            if not context.is_published(weight, part.target(each)):
                raise context.other_base(part.target(each))
    if unknown:
        context.warnings.append(
            f"{first_few(unknown)} of {part.title} are neither in the checkpoint nor in its base."
        )
    if not published and context.base_name:
        context.notes.append(
            f"The base, {context.base_name}, is not on this machine, so {part.title} was not "
            "compared with it. Pass it as --base."
        )
    return list(ship)
