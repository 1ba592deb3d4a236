"""Merge the saved adapters that the model lacks into its weights, unless they contain them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from ...adapters.merging import (
    Values,
    delta,
    merged,
    norms,
    values_of,
    why_unknown,
    without_magnitude,
)
from ...schema.adapters import AdaptedWeight
from ...schema.errors import UnsupportedFormatError
from ...schema.snapshot import TensorRef, Weight
from ...tensors.refs import is_whole, padded
from ..matching.fingerprint import has_values_of
from ..matching.indices import take_rows
from ..matching.links import Matching
from ..matching.routes import Route
from ..matching.similarity import Array, resolution
from ..names import in_base
from .bases import sample_of

_CERTAIN = 0.15
"""The largest standard error at which a share of an adapter is told to be 0 or 1."""
_ROUGH = 0.5
"""The relative error that quantisation may explain."""


@dataclass
class Merge:
    """The saved adapters of one of the model's weights."""

    adapters: list[AdaptedWeight]
    values: TensorRef | None = None
    """The base with them in it, laid out as the saved one. None if there is an `obstacle`."""
    obstacle: str = ""
    contained: bool | None = False
    """The model's weight has them in it already. None if that cannot be told."""


def find_merges(matching: Matching, routes: Mapping[str, Route]) -> dict[str, Merge]:
    """By the name of the model's weight."""
    used, lost = matching.taken() | matching.dropped, defaultdict(list)
    for old in matching.saved_adapters:
        own = [name for role, name in old.tensors.items() if role != "alpha"]
        if old.base and old.active and old.kind != "copy" and used.isdisjoint(own):
            lost[old.base].append(old)
    values = values_of(matching.saved) if lost else {}
    merges, samples = {}, {}
    for name, route in routes.items():
        if (source := route.link.source) not in lost or len(route.source_maps) != 1:
            continue
        live, saved = matching.live[name], matching.saved[source]
        merge = _merge(_of_names(lost[source], (source, *saved.aliases), (name, *live.aliases)))
        if not merge.adapters:
            continue
        merges[name] = merge
        base = saved.parts.get("") or (padded(live.values) if live.values else None)
        merge.obstacle = next(_obstacles(merge, values, route, saved, live), "")
        if merge.obstacle or base is None:
            continue
        try:
            for each in merge.adapters:
                if not (each.merged and "" in saved.parts):
                    base = merged(each, values, base, "float32")
        except UnsupportedFormatError:
            merge.obstacle = "it does not fit its weight"
            continue
        merge.values = base
        if not route.is_identity:
            continue
        if all(each.kind == "tokens" for each in merge.adapters):
            same = "" not in saved.parts or equals(live, base)
            merge.contained = same and _has_rows(live, merge)
        elif "" in saved.parts:
            merge.contained = not has_values_of(live, saved) and equals(live, base)
        else:
            held = _samples(merge, values, live, saved.dequantised)
            rough = saved.quantised or saved.unpacked is not None
            noise = _ROUGH if rough else max(resolution(live.dtype, saved.dtype) / 2, 1e-5)
            normed = _has_magnitude(merge.adapters[-1], values, live)
            if held is not None and held[0].any() and normed and not rough:
                merge.contained = True
            elif held is not None and not normed and _is_neither(held, live, noise):
                merge.values, merge.obstacle = None, "the model does not hold its base"
            elif normed is not False:
                samples[name] = held
    for name, verdict in _verdicts(samples):
        merges[name].contained = verdict
    return merges


def _obstacles(
    merge: Merge, values: Values, route: Route, saved: Weight, live: Weight
) -> Iterator[str]:
    yield from filter(None, [*(why_unknown(e, values) for e in merge.adapters), merge.obstacle])
    if live.quantised:
        yield "its weight is quantised"
    if "" in saved.parts:
        return
    if live.values is None or not (route.is_identity or merge.adapters[0].kind == "tokens"):
        yield "its weight was not saved, and the model's does not stand for it"
    elif not is_whole(live.values) and any("magnitude" in e.tensors for e in merge.adapters):
        yield "its norms need the whole weight, which was not saved and is sharded"


def _of_names(
    adapters: list[AdaptedWeight], saved: tuple[str, ...], live: tuple[str, ...]
) -> list[list[AdaptedWeight]]:
    """The adapters under each name of a weight that may be tied."""
    names = {*map(in_base, saved)} & {*map(in_base, live)}
    if len(saved) == 1 or not names:
        return [adapters]
    return [[each for each in adapters if in_base(each.target or "") == name] for name in names]


def _merge(by_name: list[list[AdaptedWeight]]) -> Merge:
    if len({tuple(frozenset(e.tensors.values()) for e in held) for held in by_name}) == 1:
        return Merge(by_name[0])
    obstacle = "its weight is tied to one that it does not adapt alike, so untie them"
    return Merge([each for held in by_name for each in held], obstacle=obstacle)


def _sample(ref: TensorRef) -> Array:
    return sample_of(Weight(ref.shape, ref.dtype, live=ref))


def _has_rows(live: Weight, merge: Merge) -> bool:
    """A sample would miss the rows of a few tokens. A second merge of those changes nothing."""
    if live.values is None or merge.values is None or not is_whole(live.values):
        return False
    indices = torch.tensor([index for each in merge.adapters for index in each.indices])
    ours = take_rows(live.values, indices).cpu()
    return torch.equal(ours, take_rows(merge.values, indices).to(ours.dtype))


def equals(live: Weight, wanted: TensorRef) -> bool:
    """To rounding, by a sample."""
    ours, theirs = sample_of(live), _sample(wanted)
    error = 2 * resolution(live.dtype) * np.linalg.norm(theirs)
    return ours.shape == theirs.shape and bool(np.linalg.norm(ours - theirs) <= error)


def _samples(merge: Merge, values: Values, live: Weight, base: Weight) -> Array | None:
    """Of how the model's weight differs from the base, and of what the adapters add to that."""
    ours, theirs = sample_of(live), sample_of(base)
    if not len(ours) or len(ours) != len(theirs):
        return None
    parts = [without_magnitude(each) for each in merge.adapters if each.kind != "tokens"]
    changes = [_sample(delta(each, values, live.values)) for each in parts]
    inside = sum(change for each, change in zip(parts, changes, strict=True) if each.merged)
    same = has_values_of(live, base) or has_values_of(base, live)
    return np.stack([(0 * ours if same else ours - theirs) + inside, sum(changes)])


def _is_neither(samples: Array, live: Weight, noise: float) -> bool:
    """Whether the model's weight is further than noise from the base and from the merged one."""
    difference, change = samples
    error = min(np.linalg.norm(difference), np.linalg.norm(difference - change))
    return bool(error > noise * np.linalg.norm(sample_of(live)))


def _has_magnitude(each: AdaptedWeight, values: Values, live: Weight) -> bool | None:
    """Whether a weight has the norms that a merge of DoRA leaves. None for another adapter."""
    if "magnitude" not in each.tensors or live.values is None:
        return None
    wanted = values[each.tensors["magnitude"]].read().float().cpu()
    found = norms(replace(each, scale=0.0), values, live.values, tuple(wanted.shape))
    return bool((found - wanted.abs()).norm() <= resolution("bfloat16") * wanted.norm())


def _verdict(samples: Array) -> bool | None:
    """Fit the difference as a multiple of the change, which is 0 or 1 up to noise."""
    difference, change = samples
    if not difference.any():
        return False
    if not (size := change @ change):
        return None
    share = difference @ change / size
    error = np.sqrt(np.mean((difference - share * change) ** 2) / size)
    return None if error > _CERTAIN else bool(share > 0.5)


def _verdicts(samples: Mapping[str, Array | None]) -> Iterator[tuple[str, bool | None]]:
    """Where the noise of quantisation or rounding hides one change, all such decide together."""
    verdicts = {name: None if held is None else _verdict(held) for name, held in samples.items()}
    unclear = [held for n, held in samples.items() if verdicts[n] is None and held is not None]
    known = set(verdicts.values()) - {None}
    common = _verdict(np.concatenate(unclear, 1)) if unclear else None
    common = known.pop() if common is None and len(known) == 1 else common
    return ((name, common if verdict is None else verdict) for name, verdict in verdicts.items())
