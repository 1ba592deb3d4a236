"""`ModelInfo`: a model's names, shapes, ties and order, from its weights, config or module."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from ....migration.names import strip_wrappers
from ....schema.snapshot import DTYPES, TensorRef, Weight
from ....schema.text import first_few
from ....tensors.refs import dtype_name, row_chunks
from ..parsing.archives import Safetensors
from ..parsing.file_tensors import identity

_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


@dataclass
class ModelInfo:
    source: str
    weights: dict[str, Weight]
    orders: list[list[str]] = field(default_factory=list)
    """Lists of names known to be in the model's order, the most trusted first."""
    layer_norms: set[str] | None = None
    """The parameters of `nn.LayerNorm` modules, if the modules are known."""
    parts: list[str] = field(default_factory=list)
    """The prefixes of the separate models that it was put together from."""
    listed: Any = None
    """The names of the optimizer's parameters by group, if a file lists them."""
    notes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    """Sentences on what could not be found out, for an error message."""
    adapter_configs: dict[str, dict[str, Any]] = field(default_factory=dict)
    published: Callable[[], dict[str, Weight]] = dict
    """Both as in a `Snapshot`."""

    @property
    def parameters(self) -> dict[str, Weight]:
        return {name: weight for name, weight in self.weights.items() if not weight.buffer}

    def all_names(self) -> list[str]:
        return [name for first, w in self.weights.items() for name in (first, *w.aliases)]

    def renamed(self, names: Mapping[str, str]) -> ModelInfo:
        def new(name: str) -> str:
            return names.get(name, name)

        weights = {
            new(name): replace(weight, aliases=tuple(map(new, weight.aliases)))
            for name, weight in self.weights.items()
        }
        norms = None if self.layer_norms is None else set(map(new, self.layer_norms))
        orders = [list(map(new, order)) for order in self.orders]
        return replace(self, weights=weights, orders=orders, layer_norms=norms)

    def prefixed(self, prefix: str) -> ModelInfo:
        return self.renamed({name: prefix + name for name in self.all_names()})

    def aligned(self, other: ModelInfo) -> ModelInfo:
        """With the wrapper's prefix that `other` has, instead of its own."""
        return self.renamed(alignment(self.all_names(), other.all_names()))


def alignment(names: Collection[str], targets: Collection[str]) -> dict[str, str]:
    """Add or remove the one prefix (`module.`, `model.`) that turns most names into targets."""

    def prefixes(longer: Iterable[str], shorter: set[str]) -> Counter[str]:
        cuts = ((name, i + 1) for name in longer for i, c in enumerate(name) if c == ".")
        return Counter(name[:cut] for name, cut in cuts if name[cut:] in shorter)

    same = len(set(names) & set(targets))
    options = [(n, prefix, True) for prefix, n in prefixes(targets, set(names)).items()]
    options += [(n, prefix, False) for prefix, n in prefixes(names, set(targets)).items()]
    options.sort(reverse=True)
    # Two prefixes that do equally well are ambiguous, as with a student and its teacher.
    if not options or options[0][0] <= max([same, *(n for n, _, _ in options[1:2])]):
        return {}
    _, prefix, add = options[0]
    return {name: prefix + name if add else name.removeprefix(prefix) for name in names}


def of_module(model: nn.Module, source: str) -> ModelInfo:
    """Names, shapes, ties and flags, without the values."""
    saved = set(map(strip_wrappers, model.state_dict(keep_vars=True)))
    tensors = [
        *((n, t, False) for n, t in model.named_parameters(remove_duplicate=False)),
        *((n, t, True) for n, t in model.named_buffers(remove_duplicate=False)),
    ]
    weights: dict[str, Weight] = {}
    seen: dict[int, Weight] = {}
    for name, tensor, buffer in tensors:
        name = strip_wrappers(name)
        if id(tensor) in seen:
            seen[id(tensor)].aliases += (name,)
        elif not nn.parameter.is_lazy(tensor) and (name in saved or not buffer):
            frozen = not buffer and not tensor.requires_grad
            weight = Weight(tuple(tensor.shape), dtype_name(tensor.dtype), {}, (), buffer, frozen)
            weights[name] = seen[id(tensor)] = weight
    norms = {
        strip_wrappers(name)
        for path, module in model.named_modules()
        if isinstance(module, nn.LayerNorm)
        for name, _ in module.named_parameters(path)
    }
    return ModelInfo(source, weights, [[n for n, w in weights.items() if not w.buffer]], norms)


def is_state_dict(value: Any) -> bool:
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        return False
    tensors = sum(isinstance(member, TensorRef) for member in value.values())
    return tensors > len(value) / 2


def of_tensors(tensors: Mapping[str, Any], source: str, *, ordered: bool = True) -> ModelInfo:
    """From a saved `state_dict`, in which tied names share their bytes."""
    info = ModelInfo(source, {})
    seen: dict[Any, Weight] = {}
    left = []
    for name, ref in tensors.items():
        name = strip_wrappers(name)
        if not isinstance(ref, TensorRef) or ref.dtype not in DTYPES:
            left.append(name)
        elif identity(ref) in seen:
            seen[identity(ref)].aliases += (name,)
        else:
            buffer = name.endswith(_BUFFERS) or not ref.dtype.startswith(("float", "bf", "complex"))
            weight = Weight(ref.shape, ref.dtype, {"": ref}, buffer=buffer)
            info.weights[name] = seen[identity(ref)] = weight
    if left:
        info.notes.append(f"Left behind in {source}, as not plain tensors: {first_few(left, 4)}.")
    if isinstance(tensors, Safetensors):
        ordered = False
        # safetensors.torch.save_model maps each name that it drops to the one that it keeps.
        for dropped, kept in tensors.metadata.items():
            if kept in info.weights and dropped not in info.weights:
                info.weights[kept].aliases += (dropped,)
    # Tensors that have been through safetensors are in alphabetical order, not the model's.
    if ordered and (hasattr(tensors, "_metadata") or list(tensors) != sorted(tensors)):
        info.orders.append(list(info.parameters))
    return info


def joined(infos: Mapping[str, ModelInfo]) -> ModelInfo:
    """Several models as one, each under its own key."""
    if len(infos) == 1:
        return next(iter(infos.values()))
    whole = ModelInfo(" and ".join(info.source for info in infos.values()), {})
    for key, info in infos.items():
        part = info.prefixed(f"{key}.")
        whole.weights |= part.weights
        whole.orders += part.orders
        whole.notes += part.notes
        whole.parts.append(f"{key}.")
    whole.notes.append(f"There are several models, so names start with {first_few(whole.parts, 4)}")
    return whole


def with_structure(info: ModelInfo, skeleton: ModelInfo) -> ModelInfo:
    """Saved weights, with the order, ties and buffers of a model that has the same names."""
    weights = dict(info.weights)
    for first, known in skeleton.weights.items():
        tied = (first, *known.aliases)
        held = [name for name in tied if name in weights]
        if not held:
            continue
        weight = weights[held[0]]
        if all(same_values(weight, weights[name]) for name in held[1:]):
            others = [*tied, *(alias for name in held for alias in weights.pop(name).aliases)]
            # A name that the file gives to other values is not this weight's.
            taken = {alias for w in weights.values() for alias in w.aliases} if tied[1:] else ()
            name = held[0] if weight.aliases and info.orders else first
            aliases = tuple(n for n in dict.fromkeys(others) if n != name and n not in taken)
            weights[name] = replace(weight, aliases=aliases, buffer=known.buffer)
    rank = {name: i for i, name in enumerate(info.weights if info.orders else skeleton.weights)}
    return replace(
        info,
        weights=dict(sorted(weights.items(), key=lambda item: rank.get(item[0], len(rank)))),
        orders=[*info.orders, *skeleton.orders],
        layer_norms=skeleton.layer_norms if info.layer_norms is None else info.layer_norms,
    )


def same_values(a: Weight, b: Weight) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return not (a.parts and b.parts) or all(
        torch.equal(a.parts[""].read(rows), b.parts[""].read(rows)) for rows in row_chunks(a.shape)
    )
