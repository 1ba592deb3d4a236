"""The adapters of a snapshot: as recorded, or as its names, shapes and PEFT's config tell."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from ..schema.adapters import FACTORS, UNEQUAL_RANKS, AdaptedWeight
from ..schema.errors import UnsupportedFormatError
from ..schema.records import MALFORMED
from ..schema.slots import Shape
from ..schema.snapshot import Snapshot, Weight
from .names import COMPANIONS, CONFIG, PREFIX, is_original, original_of, parse, plain_name

Config = Mapping[str, Any]


def adapters_of(
    snapshot: Snapshot, *, config: Config | None = None, base: Mapping[str, Weight] | None = None
) -> list[AdaptedWeight]:
    """Every adapted weight, once for each of its adapters and each of its tied names.

    Args:
        config: PEFT's, for a snapshot with no record. By default, the one found beside it.
        base: the weights of the base model, which help to tell what the adapters are on.
    """
    bases = Bases(snapshot.weights, base or {})
    if snapshot.adapters:
        return [bases.place(e) if not (e.target or e.name) else e for e in snapshot.adapters]
    found = []
    for each in group(snapshot.weights):
        settings = config or config_of(snapshot, each) or {}
        try:
            found.append(_configured(each, snapshot.weights, bases, settings))
        except (*MALFORMED, re.error) as error:
            raise UnsupportedFormatError(
                f"The {CONFIG} of {snapshot.source} does not describe {each.module}: {error}"
            ) from None
    found = list(_with_tied_tokens(found, bases))
    return [_oriented(e, found) if e.experts else e for e in _as_in_blocks(found)]


def _with_tied_tokens(found: list[AdaptedWeight], bases: Bases) -> Iterator[AdaptedWeight]:
    """A tied head takes the tokens of its embedding, whether or not PEFT's file says so."""
    tokens = [each for each in found if each.kind == "tokens"]
    indices = {each.tensors["rows"]: each.indices for each in tokens if each.indices}
    for each in found:
        if each.kind == "tokens":
            each = replace(each, indices=indices.get(each.tensors["rows"], ()))
            heads = bases.tied_to(each.target) - {other.target for other in tokens}
            yield from (bases.on(each, head) for head in sorted(heads))
        yield each


def _as_in_blocks(found: list[AdaptedWeight]) -> Iterator[AdaptedWeight]:
    """A square matrix is a `Conv1D` if the others in its block are.

    PEFT's `fan_in_fan_out` is that of the last layer that it adapted, and false if quantised.
    """
    layers = [e for e in found if e.kind == "lora" and e.name and len(e.shape or ()) == 2]
    blocks = {id(e): at[0] for e in layers if (at := re.match(r".*?\.\d+\.", e.module))}
    ways: dict[str | None, set[bool]] = defaultdict(set)
    for each in layers:
        if id(each) in blocks and len(set(each.shape or ())) == 2:
            ways[blocks[id(each)]].add(each.transposed)
    for each in found:
        yield replace(each, transposed=True) if ways[blocks.get(id(each))] == {True} else each


def _oriented(each: AdaptedWeight, others: list[AdaptedWeight]) -> AdaptedWeight:
    """Square experts do not show whether they are transposed. The model's other ones are alike."""
    if not each.shape or each.shape[1] != each.shape[2]:
        return each
    shown = (e for e in others if e.experts and e.shape and e.shape[1] != e.shape[2])
    if sibling := next(shown, None):
        return replace(each, transposed=sibling.transposed)
    return replace(each, variant="square experts, which may be transposed")


def config_of(snapshot: Snapshot, each: AdaptedWeight) -> Config | None:
    for prefix, configs in snapshot.adapter_configs.items():
        if each.module.startswith(prefix) and each.name in configs:
            return configs[each.name]
    return None


def changes_base(config: Config) -> bool:
    """Whether the adapter's start is taken out of the base, as in PiSSA, OLoRA and LoftQ."""
    start = config.get("init_lora_weights", True)
    return start not in (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def group(weights: Mapping[str, Weight]) -> Iterator[AdaptedWeight]:
    """Adapters as far as names tell: their tensors, kinds, and ranks if they have no experts."""
    first = {text: name for name, weight in weights.items() for text in (name, *weight.aliases)}
    modules: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    words: dict[tuple[str, str], str] = {}
    for text, name in first.items():
        if not (parts := parse(text)):
            continue
        key = parts.module, parts.adapter
        if parts.role == "copy":
            original = first.get(original_of(parts))
            target, shape = plain_name(text), weights[name].shape
            yield AdaptedWeight("copy", key[0], {"copy": name}, key[1], target, original, shape)
        else:
            modules[key][parts.role + " bias" * (parts.leaf == ".bias")] = name
            words[key] = words.get(key, "") + f" {parts.word}"
    for (module, adapter), tensors in modules.items():
        beside = {role: f"{module}.{role}".lstrip(".") for role in COMPANIONS}
        tensors |= {role: first[text] for role, text in beside.items() if text in first}
        bias, said = tensors.pop("up bias", None), words[module, adapter]
        each = AdaptedWeight(_kind(tensors, said), module, tensors, adapter)
        lengths = {
            (weights[tensors[role]].shape[axis:] or (0,))[0]
            for role, axes in each.rank_axes().items()
            for axis in axes
        }
        if len(lengths) > 1 or 0 in lengths:
            each = replace(each, variant=UNEQUAL_RANKS)
        each = replace(each, rank=max(lengths, default=None), transposed="embedding" in said)
        yield each
        if bias:
            yield replace(each, kind="bias", tensors={"up": bias}, shape=weights[bias].shape)


def _kind(tensors: Mapping[str, str], words: str) -> str:
    roles = tensors.keys() - {*COMPANIONS, *(core for _, _, core in FACTORS)}
    if roles == {"rows"} or roles == {"up", "down"}:
        return "tokens" if "rows" in roles else "lora"
    sides = [{role for role in roles if role.startswith(w)} for w in ("w1", "w2")]
    whole = all(side in ({w}, {f"{w}_a", f"{w}_b"}) for w, side in zip(("w1", "w2"), sides))  # noqa: B905
    return "other" if not whole else "loha" if "hada_" in words else "lokr"


class Bases:
    """Finds the weight that an adapter is on, in a snapshot or else in a base model."""

    def __init__(self, own: Mapping[str, Weight], others: Mapping[str, Weight]) -> None:
        self._own, self._others = own, others

    @cached_property
    def known(self) -> dict[str, tuple[str | None, Shape]]:
        """By plain name: the name in the snapshot, and the shape."""
        known: dict[str, tuple[str | None, Shape]] = {}
        for weights in (self._own, self._others):
            for name, weight in weights.items():
                for text in (name, *weight.aliases):
                    if is_original(text) or not parse(text):
                        here = name if weights is self._own else None
                        known.setdefault(plain_name(text), (here, weight.dequantised.shape))
        return known

    @cached_property
    def _flat(self) -> dict[str, list[str]]:
        flat = defaultdict(list)
        for target in self.known:
            *words, leaf = target.split(".")
            for start in range(len(words) if leaf == "weight" else 0):
                flat["_".join(words[start:])].append(target)
        return flat

    def tied_to(self, target: str | None) -> set[str]:
        ties = ({*map(plain_name, (n, *w.aliases))} for n, w in self._others.items() if w.aliases)
        return next((names for names in ties if target in names), set())

    def on(self, each: AdaptedWeight, target: str) -> AdaptedWeight:
        base, shape = self.known.get(target, (None, each.shape))
        return replace(each, target=target, base=base, shape=shape)

    def place(self, each: AdaptedWeight) -> AdaptedWeight:
        """The layout of kohya spells a module's path with underscores, after a prefix."""
        path = plain_name(f"{each.module}.")
        own = path + ("bias" if each.kind == "bias" else "weight")
        if each.name or own in self.known:
            return self.on(each, own)
        words = re.split(r"_|\$\$", each.module.rpartition(".")[2])
        for start in range(3):
            if len(found := self._flat.get("_".join(words[start:]), [])) == 1:
                return self.on(each, found[0])
        return each


def _configured(
    each: AdaptedWeight, weights: Mapping[str, Weight], bases: Bases, config: Config
) -> AdaptedWeight:
    if each.kind == "copy":
        return each
    path = plain_name(f"{each.module.rpartition(PREFIX)[2]}.")[:-1]
    each = bases.place(each)
    if each.kind == "other":
        return each
    if each.kind == "tokens":
        indices = config.get("trainable_token_indices") or config.get("token_indices") or ()
        if isinstance(indices, Mapping):
            indices = next((v for k, v in indices.items() if path.endswith(k)), ())
        return replace(each, indices=tuple(map(int, indices)))
    if "alpha" in each.tensors and (stored := weights[each.tensors["alpha"]].values):
        alpha = float(stored.read())
        return replace(each, alpha=alpha, scale=alpha / each.rank if each.rank else 1.0)
    if each.kind == "lora" and each.target not in bases.known:
        each = _on_parameter(each, weights, bases, config, path) or each
        if each.target and not each.target.endswith(".weight"):
            path += "." + each.target.rpartition(".")[2]
    if (given := config.get("lora_alpha", config.get("alpha"))) is None:
        return each
    alpha = float(_for_module(config.get("alpha_pattern"), path, given))
    rank = _for_module(config.get("rank_pattern"), path, config["r"])
    if each.rank not in (rank, None) and not each.variant:
        raise ValueError(f"it gives the rank {rank}, and the tensors have {each.rank}")
    variants = [key for key in VARIANTS if config.get(key)]
    if changes_base(config) and not (each.base and weights[each.base].parts):
        variants.append(CHANGED_BASE)
    up = weights[each.tensors["up"]].shape if each.kind == "lora" and not each.experts else ()
    flipped = len(up) == 2 and bool(config.get("fan_in_fan_out"))
    if len(up) == 2 and each.shape and each.shape[0] != each.shape[-1]:
        flipped = up[0] == each.shape[-1]
    return replace(
        each,
        alpha=alpha,
        scale=alpha / (math.sqrt(rank) if config.get("use_rslora") else rank),
        transposed=each.transposed or flipped,
        variant=next(iter(variants), each.variant),
    )


CHANGED_BASE = "its start changed the base, which was not saved"
VARIANTS = ("alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config", "kasa_config")


def _for_module(pattern: Mapping[str, Any] | None, path: str, default: Any) -> Any:
    fitting = (v for key, v in (pattern or {}).items() if re.fullmatch(rf"(.*\.)?({key})", path))
    return next(fitting, default)


def _on_parameter(
    each: AdaptedWeight, weights: Mapping[str, Weight], bases: Bases, config: Config, path: str
) -> AdaptedWeight | None:
    """For `target_parameters`, PEFT wraps a module once for each, the first innermost."""
    wanted = config.get("target_parameters")
    module = plain_name(f"{each.module}.")
    down, up = (weights[each.tensors[role]].shape for role in ("down", "up"))
    leaves = [name.removeprefix(module) for name in bases.known if name.startswith(module)]
    leaves = [
        leaf
        for leaf in leaves
        if "." not in leaf
        and sorted(bases.known[module + leaf][1][-2:]) == sorted((up[0], down[1]))
        and (not wanted or f".{path}.{leaf}".endswith(tuple(f".{text}" for text in wanted)))
    ]
    if len(leaves) > 1:
        leaves = leaves[::-1][each.module.count(".base_layer") :]
    if leaves:
        each = bases.on(each, module + leaves[0])
        experts = each.shape[0] if each.shape and len(each.shape) == 3 else 0
        flipped = bool(experts and each.shape and each.shape[1] != up[0])
        return replace(each, experts=experts, rank=down[0] // (experts or 1), transposed=flipped)
    if not any(f".{path}".endswith(f".{text}".rpartition(".")[0]) for text in wanted or ()):
        return None
    rank = _for_module(config.get("rank_pattern"), path, config["r"])
    experts = down[0] // rank if down[0] != rank else 0
    return replace(each, target=None, experts=experts, rank=rank)
