"""Parameter names without the wrappers that training adds."""

from __future__ import annotations

import re
from functools import lru_cache

from ..schema.text import split_indices

WRAPPERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
_PREFIXES = re.compile(r"^(?:module\.|base_model\.model\.)+")
_ADAPTER = re.compile(
    r"(\.lora_(?:embedding_)?[AB]|\.lora_magnitude_vector)\.(?!(?:weight|bias)$)[^.]+"
)
_TRAINED_COPY = re.compile(r"\.modules_to_save\.[^.]+\.")


def strip_wrappers(name: str) -> str:
    """Remove what `torch.compile`, activation checkpointing and FSDP put into a name.

    DDP's `module.` stays, as a model may have a `module` of its own; matching allows for it.
    """
    return ".".join(word for word in name.split(".") if word not in WRAPPERS)


def without_wrappers(name: str) -> str:
    """Also remove DDP's prefix, and what PEFT puts around the base model's own parameters."""
    name = _PREFIXES.sub("", strip_wrappers(name))
    return name.replace(".base_layer.", ".")


def without_adapter_name(name: str) -> str:
    """Also remove the adapter's name, as PEFT does when it saves."""
    name = _ADAPTER.sub(r"\1", without_wrappers(name))
    return _TRAINED_COPY.sub(".", name)


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


@lru_cache(maxsize=1 << 17)
def role_of(name: str) -> tuple[str, ...]:
    """A name without wrappers and indices, which the tensors of one kind share across layers."""
    return split_indices(without_adapter_name(name))[0]


def stack_position(name: str) -> tuple[str, int, str] | None:
    """Split `model.layers.3.mlp.weight` at its first index: ("model.layers.", 3, ".mlp.weight")."""
    text, indices = split_indices(name)
    return (text[0], indices[0], name[len(f"{text[0]}{indices[0]}") :]) if indices else None
