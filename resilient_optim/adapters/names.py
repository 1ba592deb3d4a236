"""The names that PEFT, kohya, LyCORIS and AI Toolkit give to tensors. No other module has them."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any, NamedTuple

PREFIX = "base_model.model."
"""What a `PeftModel` puts before the names of the model inside it."""
CONFIG = "adapter_config.json"
FILE = "adapter_model.safetensors"

ROLES = {
    **dict.fromkeys(("lora_A", "lora_embedding_A", "lora_down"), "down"),
    **dict.fromkeys(("lora_B", "lora_embedding_B", "lora_up"), "up"),
    **dict.fromkeys(("lora_magnitude_vector", "dora_scale"), "magnitude"),
    "lora_mid": "mid",
    "lora_E": "values",
    "trainable_tokens_delta": "rows",
    **{
        f"{method}_{role}": role
        for method in ("hada", "lokr")
        for role in ("w1", "w1_a", "w1_b", "t1", "w2", "w2_a", "w2_b", "t2")
    },
}
COMPANIONS = ("alpha", "scalar", "magnitude")
"""Names, and roles, that belong to an adapter only beside its factors."""
MEMBERS = (
    *("base_layer", "lora_A", "lora_B", "lora_E"),
    *("lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector"),
)
"""In the order in which PEFT's layer has them."""
KOHYA_MEMBERS = ("lora_down", "lora_mid", "lora_up")

_PARAMETER_PREFIXES = {"LOHA": ("hada_",), "ADALORA": ("lora_",), "VERA": ("vera_lambda_",)}
_TENSOR = re.compile(
    rf"(?:(.*)\.)?({'|'.join(ROLES)})(?:\.(?!(?:weight|bias)$)([^.]+))?(\.weight|\.bias)?"
)
_COPY = re.compile(r"(.*)\.modules_to_save\.([^.]+)(\..+)")
_WRAPPING = re.compile(r"(?<![^.])(?:base_model\.model|base_layer|token_adapter)\.")
_ORIGINAL = ".original_module."

remembered = lru_cache(maxsize=1 << 17)
"""For a function of a name, which a save or a load asks about at many stages."""


class TensorName(NamedTuple):
    """`{module}.{word}.{adapter}{leaf}`"""

    module: str
    word: str
    adapter: str
    leaf: str

    @property
    def role(self) -> str:
        return ROLES.get(self.word, "copy")


@remembered
def parse(name: str) -> TensorName | None:
    """The parts of the name of an adapter's tensor. None for any other name."""
    if "_" not in name:
        return None
    if found := _COPY.fullmatch(name):
        return TensorName(found[1], "modules_to_save", found[2], found[3])
    found = _TENSOR.fullmatch(name)
    return TensorName(*found.groups("")) if found else None


def unwrapped(name: str) -> str:
    """Without what PEFT puts around the base model's own tensors."""
    return _WRAPPING.sub("", name)


def is_original(name: str) -> bool:
    """Whether this is the frozen tensor that PEFT keeps beside a copy that it trains."""
    return _ORIGINAL in name


def original_of(copy: TensorName) -> str:
    return f"{copy.module}{_ORIGINAL}{copy.leaf[1:]}"


def file_key(name: str) -> str:
    """The name without that of its adapter, as in PEFT's files."""
    if not (parts := parse(name)) or not parts.adapter:
        return name
    if parts.role == "copy":
        return parts.module + parts.leaf
    leaf = "" if parts.role == "magnitude" else parts.leaf
    return f"{parts.module}.{parts.word}{leaf}".lstrip(".")


def toolkit_key(name: str) -> str:
    """For newer models, AI Toolkit saves `a$$b.lora_down.weight` as `a.b.lora_A.weight`."""
    name = name.replace(".lora_down.", ".lora_A.").replace(".lora_up.", ".lora_B.")
    return name.replace("$$", ".")


@remembered
def plain_name(name: str) -> str:
    """The name in the model without adapters. A trained copy and its original have the same."""
    return unwrapped(file_key(name)).replace(_ORIGINAL, ".")


def live_name(key: str, config: dict[str, Any], adapter: str) -> str:
    """The name in the model of a key in PEFT's file."""
    if key == "prompt_embeddings" and config.get("peft_type") == "PROMPT_TUNING":
        return f"prompt_encoder.{adapter}.embedding.weight"
    words = key.split(".")
    if adapter in words or is_original(key):
        return key
    if "modules_to_save" in words:  # PEFT saves a resized embedding under both spellings
        return key.replace(".modules_to_save.", f".modules_to_save.{adapter}.")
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
