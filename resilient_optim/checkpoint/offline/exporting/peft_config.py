"""Hold PEFT's config against an adapter's tensors, and complete the adapter from it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ....adapters.finding import VARIANTS, adapters_of, changes_base, config_of
from ....schema.adapters import AdaptedWeight
from ....schema.errors import UnsupportedFormatError
from ....schema.records import MALFORMED
from ....schema.snapshot import Weight
from .companions import contradiction
from .context import Context

_KINDS = {"LORA": "lora", "LOHA": "loha", "LOKR": "lokr", "TRAINABLE_TOKENS": "tokens"}


def settle(context: Context) -> dict[str, float]:
    """Returns the scale that the config gives each module. The recorded one may differ."""
    part, settings = context.part, context.adapter_config
    recorded, given = bool(part.snapshot.adapters), context.given_adapter_config
    if settings is None and recorded:
        return {}
    # What PEFT wrote beside the checkpoint is as good as a record, if it fits the tensors.
    if given and not recorded and (saved := config_of(part.snapshot, part.adapters[0])):
        with suppress(UnsupportedFormatError):
            part.adapters, recorded = _as_configured(context, saved), True
    told: list[AdaptedWeight] = []
    try:
        problems = list(_mistyped(settings.values)) if settings else []
        if not problems:
            told = _as_configured(context, settings.values if settings else None)
            part.adapters = part.adapters if recorded else told
            if settings and (given or not recorded):
                problems = list(_problems(context, told, settings.values))
    except (UnsupportedFormatError, re.error, *MALFORMED) as error:
        problems = [str(error).rpartition("does not describe ")[2]]
    if problems:
        raise contradiction(settings, part.title, problems, recorded=recorded)
    return {each.module: each.scale for each in told if each.scale is not None}


def _as_configured(context: Context, config: Mapping[str, Any] | None) -> list[AdaptedWeight]:
    part, root = context.part, context.part.root
    names = {*part.originals.values(), *(n for e in part.adapters for n in e.tensors.values())}
    # The config's patterns match names from the model's own top.
    weights = {
        name.removeprefix(root): replace(w, aliases=tuple(a.removeprefix(root) for a in w.aliases))
        for name, w in part.snapshot.weights.items()
        if name in names
    }
    alone = replace(part.snapshot, weights=weights, adapters=[], adapter_configs={})
    published = {} if context.lists_base else context.published
    base = {n: Weight(r.shape, r.dtype, aliases=context.tied_to(n)) for n, r in published.items()}
    back = {name.removeprefix(root): name for name in names}
    return [
        each.renamed(lambda name: back.get(name, root + name))
        for each in adapters_of(alone, config=config, base=base)
        if each.name == part.adapters[0].name
    ]


def _mistyped(config: Mapping[str, Any]) -> Iterator[str]:
    for key in ("r", "lora_alpha", "alpha"):
        if type(config.get(key, 0)) not in (int, float):
            yield f"{key}  is {config[key]!r:.40}, and not a number"


def _problems(
    context: Context, told: list[AdaptedWeight], config: Mapping[str, Any]
) -> Iterator[str]:
    part = context.part
    adapters, kinds = part.adapters, {each.kind for each in part.adapters}
    if _KINDS.get(config.get("peft_type", "")) not in kinds:
        yield f"peft_type  is {config.get('peft_type')!r}, and the tensors are of another kind"
        return
    features = {
        "use_dora": any("magnitude" in each.tensors for each in adapters),
        "lora_bias": "bias" in kinds,
        "trainable_token_indices": "tokens" in kinds and len(kinds - {"copy"}) > 1,
    }
    for key, held in features.items():
        if bool(config.get(key)) != held:
            yield f"{key}  is {config.get(key)}, and there are {'' if held else 'no '}such tensors"
    if saved := config_of(part.snapshot, adapters[0]):
        for key in (*VARIANTS, "layer_replication", *["init_lora_weights"] * changes_base(config)):
            if (config.get(key) or None) != (saved.get(key) or None):
                yield f"{key}  is {config.get(key)!r:.40}, and was {saved.get(key)!r:.40}"
    scales = {(each.module, each.kind): each for each in told}
    for each in adapters:
        path, said = part.local(f"{each.module}.")[:-1], scales.get((each.module, each.kind), each)
        target = part.local(each.target or "")
        # PEFT adapts a tied head with its embedding, and a parameter whatever its module's name.
        tied = config.get("ensure_weight_tying") and (context.tied_to(target) or not context.model)
        unplaced = each.experts and not each.target
        implied = tied or unplaced or _matches(target, config.get("target_parameters"))
        if each.kind == "copy":
            if not (implied or path.endswith(tuple(config.get("modules_to_save") or ()))):
                yield f"{path}  was trained whole, and is not in modules_to_save"
        elif each.kind == "tokens":
            if said.indices and said.indices != each.indices:
                yield f"{path}  trained other tokens than the config lists"
        elif not (implied or _is_targeted(path, config, any_linear=True)):
            yield f"{path}  has an adapter, and is not among the config's targets"
        elif each.scale is not None and not math.isclose(each.scale, said.scale or 0):
            yield f"{path}  was trained at the scale {each.scale:g}, not at {said.scale or 0:g}"
    adapted = {part.local(f"{each.module}.")[:-1] for each in adapters}
    inside = tuple(f"{path}." for path in adapted)
    for path in dict.fromkeys(name.rpartition(".")[0] for name in part.originals):
        if f"{path}.".startswith(inside):
            continue
        if _is_targeted(path, config, any_linear=False):
            yield f"{path}  is among the config's targets, and has no adapter"
        elif any(f"{name}." in f"{path}." for name in config.get("modules_to_save") or ()):
            yield f"{path}  is in modules_to_save, and was not trained whole"


def _matches(path: str, wanted: Any) -> bool:
    if isinstance(wanted, str):
        return bool(re.fullmatch(wanted, path))
    return f".{path}".endswith(tuple(f".{name}" for name in wanted or ()))


def _is_targeted(path: str, config: Mapping[str, Any], *, any_linear: bool) -> bool:
    """PEFT's rule. `any_linear` is the answer where that takes the module's class."""
    modules, layers = config.get("target_modules"), config.get("layers_to_transform")
    if _matches(path, [name.rpartition(".")[0] for name in config.get("target_parameters") or ()]):
        return any_linear
    if _matches(path, config.get("exclude_modules")):
        return False
    if modules in (None, "all-linear"):
        return any_linear
    if layers not in (None, []) and path not in modules:
        index = re.search(r"\.(\d+)\.", path)
        if not index or int(index[1]) not in (layers if isinstance(layers, list) else [layers]):
            return False
    return _matches(path, modules)
