"""The base under the adapters, where it was saved in another quantisation or not at all."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...adapters.finding import CHANGED_BASE, adapters_of, changes_base, config_of
from ...adapters.names import parse, plain_name
from ...schema.adapters import AdaptedWeight
from ...schema.errors import UnsupportedFormatError
from ...schema.snapshot import DTYPES, Snapshot, Weight
from ..losses import listed
from ..matching.fingerprint import fingerprint_of, has_values_of, recorded
from ..matching.similarity import Array, likenesses, resolution
from ..names import in_base


def restated(saved: Snapshot, live: Snapshot) -> tuple[Snapshot, set[str]]:
    """The snapshot with its adapters listed and its base in the model's terms, and the names of
    the model's weights that are a saved one in another quantisation.
    """
    saved = replace(saved, weights=dict(saved.weights), warnings=list(saved.warnings))
    adapters = _adapters(saved, live)
    saved.adapters = _with_bases(saved, live, adapters) if adapters else []
    saved.warnings += _other_starts(saved, live)
    return saved, _requantise(saved, live)


def _other_starts(saved: Snapshot, live: Snapshot) -> Iterator[str]:
    """What PiSSA and its like take out of the base depends on the rank and the scale."""
    old = next((config_of(saved, e) for e in saved.adapters if e.variant == CHANGED_BASE), None)
    news = [config for held in live.adapter_configs.values() for config in held.values()]
    keys = ("init_lora_weights", "r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora")
    if old and news and all(any((n.get(k) or 0) != (old.get(k) or 0) for k in keys) for n in news):
        yield (
            f"The saved adapter's start, {old['init_lora_weights']!r:.40}, changed the base, which "
            "was not saved. The model's config has another start, rank or scale, so its output is "
            "not the saved one unless you built it on that changed base."
        )


def sample_of(weight: Weight) -> Array:
    """Empty if the values are unknown."""
    values = np.frombuffer(recorded(weight), "<f4")
    return (values if np.isfinite(values).all() else np.nan_to_num(values)).astype(np.float64)


def is_near(live: Weight, saved: Weight) -> bool | None:
    """Whether the values differ by no more than quantisation could explain. None if unknown."""
    if not 0 < len(recorded(live)) == len(recorded(saved)):
        return None
    ours, theirs = sample_of(live), sample_of(saved)
    close = likenesses(ours[None], theirs[None], resolution("bfloat16"))[0].is_close
    return close or has_values_of(live, saved)


def _adapters(saved: Snapshot, live: Snapshot) -> list[AdaptedWeight]:
    try:
        return adapters_of(saved, base=live.weights)
    except UnsupportedFormatError as error:
        saved.warnings.append(f"{error}. That file is ignored.")
        return adapters_of(replace(saved, adapter_configs={}), base=live.weights)


def _by_base_name(snapshot: Snapshot) -> dict[str, str]:
    pairs = ((text, name) for name, w in snapshot.weights.items() for text in (name, *w.aliases))
    return {in_base(text): name for text, name in pairs if not parse(text)}


def _with_bases(
    saved: Snapshot, live: Snapshot, adapters: list[AdaptedWeight]
) -> list[AdaptedWeight]:
    """An adapter that was saved alone was saved for the rest of this model."""
    ours = _by_base_name(live)
    found = {id(e): ours.get(in_base(e.target)) for e in adapters if e.target and not e.base}
    if not any(found[id(e)] for e in adapters if id(e) in found and e.kind != "copy"):
        return adapters
    theirs = {in_base(text) for name, w in saved.weights.items() for text in (name, *w.aliases)}
    originals = _by_base_name(saved)
    for name in dict.fromkeys(ours.values()):
        weight = live.weights[name]
        texts = (name, *weight.aliases)
        lacking = tuple(text for text in texts if in_base(text) not in theirs)
        if lacking == texts:
            bare = Weight(weight.shape, weight.dtype, {}, weight.aliases, weight.buffer, True)
            saved.weights[name] = bare
        elif lacking and (
            source := next(filter(None, map(originals.get, map(in_base, texts))), "")
        ):
            held = saved.weights[source]  # PEFT's file may have only one of two tied names
            saved.weights[source] = replace(held, aliases=held.aliases + lacking)
    published = {plain_name(name): weight for name, weight in saved.published().items()}
    placed = []
    for each in adapters:
        base = found.get(id(each))
        if base in saved.weights and each.kind != "copy":
            weight, original = saved.weights[base], published.get(in_base(base))
            if not weight.parts and changes_base(config_of(saved, each) or {}):
                each = replace(each, variant=CHANGED_BASE)
            elif not (weight.parts or weight.fingerprint or live.weights[base].quantised):
                fits = original is not None and original.shape == weight.shape
                weight.fingerprint = fingerprint_of(original) if original and fits else ""
                weight.fingerprint = each.fingerprint or weight.fingerprint
            each = replace(each, base=base)
        placed.append(each)
    return placed


def _as_quantised(saved: Weight, live: Weight) -> Weight:
    """An older checkpoint does not say that a tensor is quantised."""
    if saved.parts.keys() - {""}:
        return replace(saved, quantised=True)
    if (
        saved.quantised
        or not saved.frozen
        or (saved.shape, saved.dtype) == (live.shape, live.dtype)
    ):
        return saved
    shape = live.dequantised.shape
    size = math.prod(saved.shape) * DTYPES.get(saved.dtype, ("", 0))[1]
    packed = saved.shape[1:] == (1,) != shape[1:] and size == -(-math.prod(shape) // 2)
    if packed or (saved.dtype == "int8" and saved.shape == shape and len(shape) == 2):
        return replace(saved, quantised=True, unpacked=Weight(shape, "float32"))
    return saved


def _requantise(saved: Snapshot, live: Snapshot) -> set[str]:
    """A frozen weight and its quantised self stand for each other. The model keeps its own."""
    suspects = (w for side in (saved, live) for w in side.weights.values())
    if not any(w.quantised or w.dtype.endswith("int8") or len(w.parts) > 1 for w in suspects):
        return set()
    states = (each for held in saved.optimizers.values() for each in held.params.items())
    trained = {name for name, state in states if state.slots}
    names: dict[str, None] = {}
    theirs, unverified = _by_base_name(saved), []
    for text, name in _by_base_name(live).items():
        if (source := theirs.get(text)) is None or source in trained or name in names:
            continue
        new = live.weights[name]
        old = _as_quantised(saved.weights[source], new)
        if old.tuned or old.buffer or not (old.quantised or new.quantised):
            continue
        if old.dequantised.shape != new.dequantised.shape or _is_alike(old, new):
            continue
        near = is_near(new.dequantised, old.dequantised)
        if near is not False or not old.parts:
            names[name] = None
            unverified += [name] * (near is None)
            mark = fingerprint_of(old.dequantised if near is False else new)
            saved.weights[source] = replace(
                old, shape=new.shape, dtype=new.dtype, parts={}, fingerprint=mark, live=None
            )
            saved.weights[source].unpacked = old.dequantised
    if names:
        saved.notes = [
            *saved.notes,
            f"The quantisation of {listed(names)} is not the saved one. The model keeps its own "
            "values" + (", which could not all be compared with those." if unverified else "."),
        ]
    return set(names)


def _is_alike(old: Weight, new: Weight) -> bool:
    """Whether both are stored in the same way, as far as the saved one tells."""
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return False
    if not old.parts:
        return not old.fingerprint or has_values_of(new, old)
    layouts = [{part: (ref.shape, ref.dtype) for part, ref in w.parts.items()} for w in (old, new)]
    return layouts[0] == layouts[1] or not new.parts
