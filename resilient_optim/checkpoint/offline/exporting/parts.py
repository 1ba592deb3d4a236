"""Divide a checkpoint into the models in it, each with its own names, weights and adapter."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ....adapters.finding import group
from ....adapters.names import PREFIX, is_original, parse, plain_name
from ....schema.adapters import AdaptedWeight
from ....schema.errors import CheckpointNotFoundError, InvalidArgumentError, UnsupportedFormatError
from ....schema.snapshot import Snapshot, TensorRef, Weight

COMPONENTS = {
    "lora_unet_": "unet",
    "lora_transformer_": "transformer",
    "lora_te_": "text_encoder",
    "lora_te1_": "text_encoder",
    "lora_te2_": "text_encoder_2",
    "lora_te3_": "text_encoder_3",
}
"""The models of a diffusers pipeline, by their prefixes in the layout of kohya."""


class _Unnamed(str):
    """Tells the default of `adapter` from a choice of the adapter with that name."""


UNNAMED: str = _Unnamed("default")


@dataclass
class ModelPart:
    """One model. A tensor's local name is the one in that model alone, without adapters."""

    snapshot: Snapshot
    root: str
    """What stands before the local names."""
    adapters: list[AdaptedWeight] = field(default_factory=list)
    """Those to export."""

    def local(self, name: str) -> str:
        return plain_name(name).removeprefix(self.root)

    @cached_property
    def originals(self) -> dict[str, str]:
        """The snapshot's names of the model's own tensors, by each of their local names."""
        weights = self.snapshot.weights
        theirs = {
            name
            for each in self.snapshot.adapters or group(weights)
            if each.kind != "copy"
            for name in each.tensors.values()
        }
        return {
            self.local(text): name
            for name, weight in weights.items()
            if name not in theirs
            for text in (name, *weight.aliases)
            if plain_name(text).startswith(self.root) and (is_original(text) or not parse(text))
        }

    @cached_property
    def record(self) -> dict[str, Any]:
        """What the checkpoint says of the model's class, config and origin."""
        models = self.snapshot.models.items()
        return next((record for at, record in models if plain_name(at) == self.root), {})

    @cached_property
    def component(self) -> str:
        """Its name in a diffusers pipeline, if it can be told."""
        key, kind = self.root.rstrip(".").rpartition(".")[2], str(self.record.get("class"))
        if key in COMPONENTS.values():
            return key
        if self.record.get("library") == "diffusers":
            return "unet" if "UNet" in kind else "transformer" if "Transformer" in kind else ""
        if not self.record and "time_embedding.linear_1.weight" in self.originals:
            return "unet"
        return "text_encoder" if kind == "CLIPTextModel" else ""

    @property
    def title(self) -> str:
        return f"{self.root[:-1]} in {self.snapshot.source}" if self.root else self.snapshot.source

    def weight(self, local: str) -> Weight:
        return self.snapshot.weights[self.originals[local]]

    def target(self, each: AdaptedWeight) -> str:
        if each.target is None:
            raise InvalidArgumentError(
                f"Which weight {each.module} in {self.snapshot.source} adapts cannot be told. "
                "Nothing was written. Pass the model that it was trained on as --base."
            )
        return each.target.removeprefix(self.root)

    def values(self, name: str) -> TensorRef:
        weight = self.snapshot.weights[name]
        if "" not in weight.parts or is_quantised(weight):
            problem = "is quantised" if is_quantised(weight) else "was saved without its values"
            raise UnsupportedFormatError(
                f"{self.local(name)} in {self.snapshot.source} {problem}. Nothing was written. "
                "Load the checkpoint into the model, and call save_pretrained."
            )
        return weight.parts[""]


def is_quantised(weight: Weight) -> bool:
    """Older checkpoints do not say so, but a parameter that is not of floats is."""
    codes = not weight.buffer and weight.dtype in ("uint8", "int8")
    return weight.quantised or codes or bool(weight.parts.keys() - {""})


def trained_in(snapshot: Snapshot) -> set[str]:
    """The parameters that train, or once did."""
    states = (each for held in snapshot.optimizers.values() for each in held.params.items())
    stepped = {name for name, state in states if state.slots}
    return {
        name
        for name, weight in snapshot.weights.items()
        if name in stepped or weight.tuned or not (weight.frozen or weight.buffer)
    }


def divide(
    snapshot: Snapshot, prefix: str, adapter: str, *, custom: bool, strict: bool
) -> list[ModelPart]:
    """The models below `prefix` that were trained. `custom` takes all of it as one model.

    `strict` refuses to pass over an active adapter unasked, which release 0.1's exports do.
    """
    names = [text for name, w in snapshot.weights.items() for text in (name, *w.aliases)]
    prefix += "." if any(name.startswith(f"{prefix}.") for name in names) else ""
    below = [name for name in names if name.startswith(prefix)]
    if not below or not any(weight.parts for weight in snapshot.weights.values()):
        which = f" whose names start with {prefix!r}. Its first is {names[0]}" if names[:1] else ""
        raise CheckpointNotFoundError(
            f"{snapshot.source} holds no weights{'' if below else which}."
        )
    top = plain_name(prefix)
    found = list(snapshot.adapters or group(snapshot.weights))
    found = [each for each in found if _place(each).startswith(top)]
    wrapped = any(PREFIX in name for name in below)
    found = _chosen(snapshot, found, adapter, wrapped=wrapped, strict=strict)
    roots = [top] if custom and not found else _roots(snapshot, top, below, found)
    parts = [
        ModelPart(snapshot, root, [each for each in found if _place(each).startswith(root)])
        for root in roots
    ]
    trained = trained_in(snapshot)
    known = {name for part in parts for name in part.originals.values()}
    outside = [
        n for n in ModelPart(snapshot, top).originals.values() if n in trained and n not in known
    ]
    outside += [each.module for each in found if not _place(each).startswith(tuple(roots))]
    if outside:
        raise InvalidArgumentError(
            f"{snapshot.source} holds a model inside another module, and {outside[0]} was trained "
            f"too. Nothing was written. To leave that out, pass the prefix "
            f"{' or '.join(map(repr, roots[:5]))}."
        )
    changed = [p for p in parts if p.adapters or not trained.isdisjoint(p.originals.values())]
    return changed or parts


def _place(each: AdaptedWeight) -> str:
    """Its weight, or else a name in the same model. A network of kohya's lies outside of that."""
    if each.target or each.name:
        return each.target or plain_name(f"{each.module}.")
    own = each.module.rpartition(".")[2]
    return next((f"{name}." for start, name in COMPONENTS.items() if own.startswith(start)), "")


def _roots(snapshot: Snapshot, top: str, names: list[str], found: list[AdaptedWeight]) -> list[str]:
    roots = [plain_name(at) for at in snapshot.models]
    roots += [plain_name(at) for at in snapshot.adapter_configs if snapshot.adapters]
    roots += [name.partition(PREFIX)[0] for name in names if PREFIX in name]
    # In a pipeline of which nothing is recorded, the names of its models tell.
    firsts = {_place(each).removeprefix(top).partition(".")[0] for each in found}
    if firsts <= set(COMPONENTS.values()) and firsts != {"transformer"}:
        roots += [f"{top}{first}." for first in sorted(firsts)]
    roots = [root for root in dict.fromkeys(roots) if root.startswith(top)]
    return [a for a in roots if not any(a != b and a.startswith(b) for b in roots)] or [top]


def _chosen(
    snapshot: Snapshot, found: list[AdaptedWeight], adapter: str, *, wrapped: bool, strict: bool
) -> list[AdaptedWeight]:
    """Where none is called "default", that means the only one that was active."""
    names = {each.name for each in found}
    active = {each.name for each in found if each.active} or names
    if adapter == "default" and adapter not in names and len(active) == 1:
        (adapter,) = active
    if found and adapter not in names:
        known = ", ".join(map(repr, sorted(names)))
        raise InvalidArgumentError(
            f"{snapshot.source} has no adapter {adapter!r}, only {known}. Choose with --adapter."
        )
    chosen = [each for each in found if each.name == adapter]
    kinds = {each.kind for each in chosen}
    configs = (config for held in snapshot.adapter_configs.values() for config in held.values())
    prompted = any("num_virtual_tokens" in config for config in configs)
    if "other" in kinds or ((found or wrapped or prompted) and kinds <= {"copy"}):
        raise UnsupportedFormatError(
            f"{snapshot.source} holds an adapter of another kind than LoRA, LoHa or LoKr, and only "
            "those can be exported. Load it into the model, and call save_pretrained."
        )
    if snapshot.adapters and adapter is UNNAMED and (others := active - {adapter}):
        passed_over = f"{', '.join(map(repr, sorted(others)))}, which the model ran with"
        if strict:
            raise InvalidArgumentError(
                f"The adapter 'default' would be exported, and not {passed_over}. Nothing was "
                "written. Choose one with --adapter. A load into the model without adapters, with "
                "migrate=True, merges all that were active."
            )
        snapshot.warnings.append(
            f"The adapter 'default' is exported, and not {passed_over}. Choose with --adapter."
        )
    return chosen
