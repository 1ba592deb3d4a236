"""The model that a config describes, built by its own library on the meta device."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch

from ....schema.slots import Shape
from ....serialization.foreign.models import architectures


def library_of(config: Mapping[str, Any]) -> str:
    return "transformers" if "model_type" in config else "diffusers" * ("_class_name" in config)


def skeletons(config: dict[str, Any], kind: Any = None, task: Any = None) -> Iterator[Any]:
    """One for each head that it may have. None if the library lacks the class, or is missing."""
    with suppress(Exception):  # Each architecture has its own ways of refusing a config.
        if library_of(config) == "diffusers":
            library = import_module("diffusers")
            if issubclass(model := getattr(library, config["_class_name"]), library.ModelMixin):
                with architectures.contained(), torch.device("meta"):
                    built = model.from_config(config)
                yield built
        elif library_of(config) and kind:
            yield architectures.build(import_module("transformers"), kind, config)
        elif library_of(config):
            yield from architectures.candidates(config, task)
            yield from architectures.candidates(config | {"architectures": None})


def ties_of(model: Any) -> dict[str, str]:
    """The names that a file leaves out, each with the one whose tensor it shares."""
    return dict(getattr(model, "all_tied_weights_keys", None) or {})


def embeddings_of(model: Any) -> list[str]:
    """The tensors with a row for each token. Without a model, PEFT's guess."""
    if model is None:
        return ["model.embed_tokens.weight", "lm_head.weight"]
    layers = []
    with suppress(AttributeError, NotImplementedError):
        layers.append(model.get_input_embeddings())
        layers.append(model.get_output_embeddings())
    return [
        f"{path}.{leaf}"
        for path, module in model.named_modules(remove_duplicate=False)
        if any(module is layer for layer in layers)
        for leaf, _ in module.named_parameters(recurse=False)
    ]


def contradictions(model: Any, shapes: Mapping[str, Shape]) -> list[str]:
    wanted = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    optional = {*ties_of(model), *(getattr(model, "_keys_to_ignore_on_save", None) or ())}
    return [
        *(
            f"{name}  is {shape}, and the config makes it {wanted[name]}"
            for name, shape in shapes.items()
            if wanted.get(name, shape) != shape
        ),
        *(f"{name}  is not in the config's model" for name in shapes if name not in wanted),
        *(
            f"{name}  is in the config's model, but not in the checkpoint"
            for name in wanted
            if name not in shapes and name not in optional
        ),
    ]
