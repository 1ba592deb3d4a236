"""Route an adapter's factors to another rank, and its tokens to other indices."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ...adapters.merging import delta, values_of, why_unknown, without_magnitude
from ...schema.adapters import FACTORS, UNEQUAL_RANKS, AdaptedWeight
from ...schema.snapshot import Weight
from ...tensors.refs import MemoryRef, row_chunks
from ..matching.indices import NEW, IndexMap, leading, same_map, simplified
from ..matching.links import Matching
from ..matching.routes import Route
from .bases import sample_of
from .pairs import Pair


def is_zero(weight: Weight) -> bool:
    values = sample_of(weight)
    return len(values) > 0 and not values.any()


def _routed(pair: Pair, routes: Mapping[str, Route]) -> dict[str, Route]:
    """By role, the routes from the one adapter's tensors to the other's."""
    old, new = pair
    found = {role: routes[name] for role, name in new.tensors.items() if name in routes}
    return {
        role: route
        for role, route in found.items()
        if [(m.source, m.transposed) for m in route.source_maps] == [(old.tensors.get(role), False)]
    }


def _settle(route: Route, axes: Collection[int], indices: IndexMap) -> None:
    maps = route.source_maps[0].maps
    if not all(same_map(maps[axis], indices) for axis in axes):
        route.likeness, route.remarks = None, []
    route.source_maps[0].maps = [indices if a in axes else own for a, own in enumerate(maps)]
    if all(own is None for axis, own in enumerate(maps) if axis not in axes):
        route.assumption = None if route.assumption != "place" else "place"


def _grid(outer: IndexMap, inner: IndexMap, old: tuple[int, int]) -> IndexMap:
    """The map of an axis that runs over two indices."""
    a, b = (torch.arange(n) if m is None else m for m, n in zip((outer, inner), old, strict=True))
    both = (a[:, None] * old[1] + b).masked_fill((a[:, None] < 0) | (b < 0), NEW)
    return simplified(both.flatten(), math.prod(old))


def _groups(each: AdaptedWeight, weights: Mapping[str, Weight]) -> int:
    """The groups of the up factor, if each reads its own stretch of the rank; else 0."""
    if each.kind != "lora" or each.variant != UNEQUAL_RANKS or not each.rank:
        return 0
    width = math.prod(weights[each.tensors["up"]].shape[1:2])
    return each.rank // width if 0 < width < each.rank and each.rank % width == 0 else 0


def shared_groups(pair: Pair, matching: Matching) -> int:
    """The number of `_groups`, if both adapters have the same; else 0."""
    old, new = _groups(pair[0], matching.saved), _groups(pair[1], matching.live)
    return old if old == new else 0


def route_ranks(
    pair: Pair, routes: Mapping[str, Route], matching: Matching, ruled: Collection[str]
) -> None:
    """Give the factors one map along the rank, and new components that add nothing yet."""
    (old, new), routed = pair, _routed(pair, routes)
    if new.kind == "tokens" and old.indices and "rows" in routed:
        rows = _token_rows(old, new, routes)
        if new.tensors["rows"] not in ruled:
            _settle(routed["rows"], [0], simplified(rows, len(old.indices)))
    axes = new.rank_axes()
    if not (old.rank and new.rank and axes and axes == old.rank_axes()) or axes.keys() - routed:
        return
    groups = shared_groups(pair, matching)
    unequal = UNEQUAL_RANKS in (old.variant, new.variant)
    if bool(old.experts) != bool(new.experts) or (unequal and not groups):
        return
    maps = {role: routed[role].source_maps[0].maps[held[0]] for role, held in axes.items()}
    free = [role for role in axes if new.tensors[role] not in ruled]
    ranks = leading(old.rank, new.rank)
    if new.experts:
        found = (routed[role].likeness for role in axes)
        if len(free) == len(axes) and not all(like and like.kind == "same" for like in found):
            base = routes.get(new.base or "")
            known = base and base.source_maps and old.base in base.link.sources
            experts = leading(old.experts, new.experts)
            experts = base.source_maps[0].maps[0] if base and known else experts
            maps["down"] = _grid(experts, ranks, (old.experts, old.rank))
            maps["up"] = _grid(ranks, experts, (old.rank, old.experts))
    elif groups:
        if maps["up"] is not None and "up" in free:
            maps["up"] = leading(old.rank // groups, new.rank // groups)
        maps["down"] = _grid(None, maps["up"], (groups, old.rank // groups))
        free = free if old.rank != new.rank else []
    else:
        for roles in ([role for role in factors if role in axes] for factors in FACTORS):
            given = [maps[role] for role in roles if role not in free]
            agreed = all(same_map(maps[role], maps[roles[0]]) for role in roles)
            maps |= {} if agreed else dict.fromkeys(roles, given[0] if given else ranks)
    for role in free:
        if maps[role] is not None or not routed[role].is_identity:
            _settle(routed[role], axes[role], maps[role])
    for left, right, core in FACTORS:
        if left in axes and routed[left].added(axes[left][0]) is not None:
            idle = any(is_zero(matching.live[new.tensors[role]]) for role in (left, right))
            routed[left].zeroed = core in axes or not idle
            routed[right].zeroed = core in axes


def _token_rows(old: AdaptedWeight, new: AdaptedWeight, routes: Mapping[str, Route]) -> Tensor:
    base = routes.get(new.base or "")
    moved = base.source_maps[0].maps[0] if base and base.source_maps else None
    rows = {index: row for row, index in enumerate(old.indices)}
    before = new.indices if moved is None else moved[list(new.indices)].tolist()
    return torch.tensor([rows.get(index, NEW) for index in before], dtype=torch.int64)


def share_lost(
    pairs: Iterable[Pair], routes: Mapping[str, Route], saved: Mapping[str, Weight]
) -> float | None:
    """The norm of what the dropped components added to the weights, over that of all of them."""
    values, lost, whole = values_of(saved), 0.0, 0.0
    for pair in pairs:
        old, routed = without_magnitude(pair[0]), _routed(pair, routes)
        old = replace(old, scale=1.0 if old.scale is None else old.scale, shape=None)
        if why_unknown(old, values) or old.rank_axes().keys() - routed:
            return None
        kept = {name: values[name] for name in old.tensors.values() if name in values}
        for role, axes in old.rank_axes().items():
            factor, indices = values[old.tensors[role]].read(), routed[role].source_maps[0].maps
            if (used := indices[axes[0]]) is not None:
                gone = ~torch.isin(torch.arange(factor.shape[axes[0]]), used)
                cut = factor.cpu().index_fill(axes[0], gone.nonzero().flatten(), 0)
                kept[old.tensors[role]] = MemoryRef(cut)
        before, after = delta(old, values), delta(old, kept)
        for rows in row_chunks(before.shape):
            change = before.read(rows)
            whole += float(change.square().sum())
            lost += float((change - after.read(rows)).square().sum())
    return math.sqrt(lost / whole) if whole else 0.0
