"""The class, config and origin of each Transformers or diffusers model in a module."""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from typing import Any

from .model import LiveModel

_LIBRARIES = {
    "transformers": ("transformers.modeling_utils", "PreTrainedModel"),
    "diffusers": ("diffusers.models.modeling_utils", "ModelMixin"),
}


def live_models(model: LiveModel) -> dict[str, dict[str, Any]]:
    """By the prefix of each outermost one."""
    models: dict[str, dict[str, Any]] = {}
    for library, (home, name) in _LIBRARIES.items():
        kind = getattr(sys.modules.get(home), name, ())
        for path, module in model.modules.items():
            if isinstance(module, kind):
                models[f"{path}.".lstrip(".")] = {"library": library}
    return {
        prefix: record | _described(model.modules[prefix[:-1]], record["library"])
        for prefix, record in models.items()
        if not any(prefix != outer and prefix.startswith(outer) for outer in models)
    }


def _described(module: Any, library: str) -> dict[str, Any]:
    record: dict[str, Any] = {"class": type(module).__name__.removeprefix("FSDP")}
    config = getattr(module, "config", None)
    holders = {
        "config": config if library == "transformers" else module,
        "generation_config": vars(module).get("generation_config"),
    }
    for key, holder in holders.items():
        # A config that its own library cannot write must not stop a save. Export asks for one.
        with suppress(Exception):
            text = holder.to_json_string()
            record[key] = json.loads(text, parse_constant=_refuse)
    if source := str(getattr(config, "_name_or_path", None) or ""):
        record["source"] = os.path.abspath(source) if os.path.isdir(source) else source
    if isinstance(revision := getattr(config, "_commit_hash", None), str):
        record["revision"] = revision
    return record


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")
