"""Find and read the weights and the config of a model."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from functools import partial
from typing import Any

from ....adapters.names import CONFIG as ADAPTER_CONFIG
from ....migration.rules import MAX_NAME
from ....schema.errors import ResilientOptimError, UnsupportedFormatError
from ....schema.snapshot import Snapshot, Weight
from ..parsing import archives, dcp
from ..parsing.files import ForeignFile, ForeignFolder, locate, nothing_at
from . import adapters, architectures
from .model_info import ModelInfo, is_state_dict, joined, of_tensors
from .ordering import Order

CONFIG = "config.json"
FILES = (
    *("adapter_model.safetensors", "adapter_model.bin"),
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model_fsdp.bin"),
    *("diffusion_pytorch_model.safetensors", "model.pt", "model.pth", "weights.pt", "weights.pth"),
)
_MAX_LIST_BYTES = 16 << 20
_MODEL_KEYS = (
    *("state_dict", "model", "model_state_dict", "model_state", "model_dict", "module"),
    *("net", "network", "weights"),
)


def read_weights(url: Any, storage_options: dict[str, Any] | None = None) -> dict[str, Weight]:
    """The weights in a file, or in a Transformers or PEFT folder. No values are read yet.

    Names are those of the live model, and in its order, as far as the files tell.
    """
    return read_model(url, storage_options).weights


def read_model(url: Any, storage_options: dict[str, Any] | None = None) -> Snapshot:
    """As `read_weights`, with the config of an adapter."""
    info = of_location(url, storage_options)
    if not info.weights:
        raise UnsupportedFormatError(" ".join([f"{info.source} has no weights.", *info.gaps]))
    configs = info.adapter_configs
    return Snapshot({}, weights=in_order(info), source=info.source, adapter_configs=configs)


def in_order(info: ModelInfo) -> dict[str, Weight]:
    return {name: info.weights[name] for name in Order(info.orders).sort(info.weights)[0]}


def of_location(url: Any, storage_options: dict[str, Any] | None) -> ModelInfo:
    """A weights file, a model's folder, a config, or a JSON list of names."""
    place = locate(url, storage_options)
    if isinstance(place, ForeignFolder):
        info = in_folder(place) or ModelInfo(place.url, {})
        if not info.weights and not place.find(CONFIG):
            if not place.listing:
                raise nothing_at(place)
            raise UnsupportedFormatError(f"{place.url} holds neither weights nor a {CONFIG}.")
        return completed(info, place)
    if place.kind.endswith(".json") and not place.kind.endswith(".index.json"):
        content = place.json(_MAX_LIST_BYTES)
        if isinstance(content, dict) and _is_config(content):
            return architectures.with_config(ModelInfo(place.url, {}), content, place.url)
        return ModelInfo(place.url, {}, listed=_checked_names(content, place))
    return completed(of_file(place), ForeignFolder(place.store))


def _is_config(content: dict[str, Any]) -> bool:
    return "model_type" in content or any(type(value) is int for value in content.values())


def _checked_names(content: Any, file: ForeignFile) -> list[Any]:
    if isinstance(content, list):
        names = (name for part in content for name in (part if isinstance(part, list) else [part]))
        if all(isinstance(n, str) and 0 < len(n) <= MAX_NAME and n == n.strip() for n in names):
            return content
    raise file.unsupported(
        'is neither a model\'s config nor a list of names by group, as in [["fc.weight"], '
        f'["fc.bias"]]. A name has 1 to {MAX_NAME:,} characters, and no space at either end.'
    )


def in_folder(folder: ForeignFolder) -> ModelInfo | None:
    """The weights that a folder holds under one of the usual names."""
    file = folder.find(*FILES, dcp.METADATA)
    if file is None:
        return None
    stem, _, suffix = file.name.partition(".")
    infos = {stem: of_file(file)}
    while file := folder.find(f"{stem}_{len(infos)}.{suffix}"):  # Accelerate's further models
        infos[f"{stem}_{len(infos)}"] = of_file(file)
    return joined(infos)


def of_file(file: ForeignFile) -> ModelInfo:
    if file.kind.endswith(".index.json"):
        tensors: dict[str, Any] = {}
        with file.parsing("JSON"):
            for name in sorted(set(file.json()["weight_map"].values())):
                tensors |= archives.load(ForeignFolder(file.store).require(name, file))
        return of_tensors(tensors, file.url, ordered=False)
    content = dcp.load(file) if file.kind == dcp.METADATA else archives.load(file)
    info = in_tree(content, file.url)
    if info is None:
        raise file.unsupported("holds no weights: expected a state_dict of tensors.")
    if isinstance(content, archives.Safetensors):
        with suppress(KeyError, ValueError, TypeError):
            info.listed = json.loads(content.metadata["groups"])
    return info


def model_keys(tree: dict[Any, Any]) -> list[str]:
    """Where a training dictionary keeps its model, or each of its models."""
    keys = [key for key, value in tree.items() if isinstance(key, str) and is_state_dict(value)]
    usual = [key for key in _MODEL_KEYS if key in keys]
    return usual[:1] or [k for k in keys if not any(w in k.lower() for w in ("ema", "rng", "rand"))]


def in_tree(tree: Any, source: str) -> ModelInfo | None:
    if not isinstance(tree, dict):
        return None
    if keys := model_keys(tree):
        return joined({key: of_tensors(tree[key], f"{key!r} in {source}") for key in keys})
    return of_tensors(tree, source) if is_state_dict(tree) else None


def completed(info: ModelInfo, folder: ForeignFolder) -> ModelInfo:
    """Add what the nearest config tells: the live names, their order, ties and buffers."""
    if info.parts:
        return info
    config = folder.find(CONFIG)
    adapter_file = folder.find(ADAPTER_CONFIG)
    if adapter_file and any("base_model" in n or "prompt_" in n for n in info.weights):
        adapter = _settings(adapter_file)
        with adapter_file.parsing("adapter settings"):
            info = adapters.with_live_names(info, adapter)
        config = config or _base_config(adapter.get("base_model_name_or_path"))
        if config is None:
            info.gaps.append("The config of the adapter's base model was not found.")
            return adapters.with_ties(info, adapter, None)
        info.published = partial(_published, adapter.get("base_model_name_or_path"))
        task = str(adapter.get("task_type"))
        base = architectures.base_model(_settings(config), task, config.url)
        return adapters.over_base(adapters.with_ties(info, adapter, base), base)
    if config is None and info.weights:  # Only weights can show that this one belongs here.
        with suppress(ResilientOptimError):
            config = _if_readable(folder.parent().find(CONFIG))
    if config is None or "model_type" not in (settings := _settings(config)):
        return info
    return architectures.with_config(info, settings, config.url)


def _published(name: Any) -> dict[str, Weight]:
    with suppress(ResilientOptimError):
        if (config := _base_config(name)) and (info := in_folder(ForeignFolder(config.store))):
            return architectures.with_config(info, _settings(config), config.url).weights
    return {}


def _if_readable(file: ForeignFile | None) -> ForeignFile | None:
    return file if file and _settings(file) else None


def _settings(file: ForeignFile) -> dict[str, Any]:
    content = file.json()
    return content if isinstance(content, dict) else {}


def _base_config(name: Any) -> ForeignFile | None:
    """In a folder on this machine, or in the Hugging Face cache. Nothing is downloaded."""
    if not isinstance(name, str):
        return None
    path = os.path.join(name, CONFIG)
    if not os.path.isfile(path):
        with suppress(ImportError, ValueError):
            from huggingface_hub import try_to_load_from_cache

            path = str(try_to_load_from_cache(name, CONFIG))
    with suppress(ResilientOptimError):
        if os.path.isfile(path) and isinstance(
            file := locate(os.path.abspath(path), None), ForeignFile
        ):
            return file
    return None
