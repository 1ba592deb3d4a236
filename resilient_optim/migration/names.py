"""Parameter names without the wrappers that training adds."""

from __future__ import annotations

import re

from ..adapters.names import file_key, plain_name, remembered, unwrapped
from ..schema.text import split_indices

WRAPPERS = frozenset(
    {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module"}
)
_REPLICATED = re.compile(r"^(?:module\.)+")


def strip_wrappers(name: str) -> str:
    """Remove what `torch.compile`, activation checkpointing, FSDP and Fabric put into a name.

    DDP's `module.` stays, as a model may have a `module` of its own; matching allows for it.
    """
    if "._" not in f".{name}":
        return name
    return ".".join(word for word in name.split(".") if word not in WRAPPERS)


@remembered
def without_wrappers(name: str) -> str:
    """Also remove DDP's prefix, and what PEFT puts around the base model's own parameters."""
    return _REPLICATED.sub("", unwrapped(strip_wrappers(name)))


def without_adapter_name(name: str) -> str:
    """Also remove the adapter's name, as PEFT does when it saves."""
    return file_key(without_wrappers(name))


def in_base(name: str) -> str:
    """The name in the model without wrappers and without adapters."""
    return without_wrappers(plain_name(name))


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


@remembered
def role_of(name: str) -> tuple[str, ...]:
    """A name without wrappers and indices, which the tensors of one kind share across layers."""
    return split_indices(without_adapter_name(name))[0]


def stack_position(name: str) -> tuple[str, int, str] | None:
    """Split `model.layers.3.mlp.weight` at its first index: ("model.layers.", 3, ".mlp.weight")."""
    text, indices = split_indices(name)
    return (text[0], indices[0], name[len(f"{text[0]}{indices[0]}") :]) if indices else None
