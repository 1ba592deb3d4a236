"""A model's width and head counts, from the module or from a `config.json` near a checkpoint."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from torch import nn

from ...algos.helpers.adam_mini_blocks import geometry_of
from ...live.model import as_module
from ...serialization.store import Location, StorageOptions, open_store

_MAX_BYTES = 16 << 20


def model_geometry(model: Any, source: Location, storage_options: StorageOptions) -> dict[str, int]:
    """Empty if no config is found in, or beside, either location."""
    if isinstance(model, nn.Module | Mapping):
        return geometry_of(as_module(model))
    for location in filter(None, (model, source)):
        store = open_store(location, storage_options)
        name = store.name if store.name.lower().endswith("config.json") else "config.json"
        for folder in (store, store.parent()):
            with suppress(FileNotFoundError, ValueError, TypeError, AttributeError):
                config = json.loads(folder.read(name, _MAX_BYTES))
                holder = nn.Module()
                vars(holder)["config"] = SimpleNamespace(**config.get("text_config", config))
                if found := geometry_of(holder):
                    return found
    return {}
