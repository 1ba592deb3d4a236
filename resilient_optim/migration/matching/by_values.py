"""Compare live and saved values to find which indices of which saved tensor an edit kept."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict

import torch
from torch import Tensor

from ...schema.slots import Shape
from ...schema.snapshot import TensorRef, Weight
from ...tensors.refs import is_whole
from .fingerprint import SAMPLE, has_values_of, is_distinctive
from .indices import NEW, Comparison, IndexMap, find_maps, leading
from .links import Matching
from .routes import Route, SourceMap, transposed

_SMALL_MODEL = 1 << 22
"""Elements up to which a model is searched for permutations even if no weight is recognised."""


def _comparable(saved: Weight, live: Weight) -> tuple[TensorRef, TensorRef] | None:
    old, new = saved.values, live.values
    if old is None or new is None or not (is_whole(old) and is_whole(new)):
        return None
    return (
        (old, new)
        if len(old.shape) == len(new.shape) > 0 and 0 not in old.shape + new.shape
        else None
    )


def _shifted(old: Shape, new: Shape) -> list[list[IndexMap]]:
    """The usual index maps: each axis resized at its end, or a kernel's axes at both ends."""

    def centred(before: int, after: int) -> IndexMap:
        indices = torch.arange(after, device="cpu") + (before - after) // 2
        return (
            None
            if before == after
            else indices.masked_fill((indices < 0) | (indices >= before), NEW)
        )

    ends = list(map(leading, old, new))
    return [ends, ends[:2] + list(map(centred, old[2:], new[2:]))] if old[2:] != new[2:] else [ends]


def is_derived_from(live: Weight, saved: Weight) -> bool:
    """Whether a tensor has a quarter or more of a saved one's indices along each changed axis."""
    pair = _comparable(saved, live)
    if pair is None or not (is_distinctive(saved) and is_distinctive(live)):
        return False
    maps = find_maps(Comparison(*pair), _shifted(saved.shape, live.shape))
    return maps is not None and all(
        indices is None or 4 * int((indices >= 0).sum()) >= max(4, min(old, new))
        for indices, old, new in zip(maps, saved.shape, live.shape, strict=True)
    )


class ValueMatcher:
    """Finds the index maps of routes from the weights, and tries one tensor's on its neighbours."""

    def __init__(self, matching: Matching) -> None:
        self.matching = matching
        size = sum(math.prod(weight.shape) for weight in matching.live.values())
        self.search_all = matching.holds_weights or size <= _SMALL_MODEL
        self.seen: dict[tuple[str, int, int], list[Tensor]] = defaultdict(list)
        """Maps found so far, by enclosing module and the lengths before and after."""

    def find_maps_for(self, name: str, route: Route) -> bool:
        """Set the route's index maps from the weights. Returns False if they show none."""
        source_map = route.source_maps[0]
        saved, live = self.matching.saved[source_map.source], self.matching.live[name]
        unedited = saved.shape == live.shape and not source_map.transposed
        if unedited and saved.fingerprint:
            route.agrees = has_values_of(live, saved)
        pair = _comparable(saved, live)
        if pair is None or (unedited and not self._may_have_moved(route, saved, live)):
            return False
        if not (is_distinctive(saved) and live.dtype.startswith(("float", "bfloat"))):
            return self._reuse_module_map(name, source_map)
        old = transposed(pair[0]) if source_map.transposed else pair[0]
        comparison = Comparison(old, pair[1])
        maps = find_maps(comparison, self._guesses(name, old.shape, live.shape))
        if maps is None or not self._is_an_edit(maps, source_map.maps, old.shape, live):
            route.agrees = self._flip(route, old, pair[1])
            return route.agrees
        if not all(map(_same, maps, source_map.maps)):
            route.remarks.append("indices found from the weights")
        if comparison.ambiguous:
            route.remarks.append(f"{comparison.ambiguous} ambiguous indices start afresh")
        source_map.maps, route.agrees = maps, True
        for indices, before in zip(maps, old.shape, strict=True):
            if indices is not None:
                for module in _enclosing(name):
                    self.seen[module, before, len(indices)].append(indices)
        return True

    def _may_have_moved(self, route: Route, saved: Weight, live: Weight) -> bool:
        """A fingerprint is only a sample, so a few rows of a large tensor can move unseen."""
        if not route.agrees:
            return self.search_all
        memory = [getattr(weight.values, "tensor", None) for weight in (saved, live)]
        if (
            isinstance(memory[0], Tensor)
            and isinstance(memory[1], Tensor)
            and memory[0].is_set_to(memory[1])
        ):
            return False
        if route.link.source not in self.matching.trained or math.prod(live.shape) <= SAMPLE:
            return False
        return not (saved.values and live.values and saved.values.is_known_equal(live.values))

    @staticmethod
    def _is_an_edit(maps: list[IndexMap], usual: list[IndexMap], old: Shape, live: Weight) -> bool:
        """False if rows differ but none moved: they trained on since, as embedding rows do."""
        if all(map(_same, maps, usual)):
            return True
        if not is_distinctive(live):
            return False  # constant, as at initialisation, so a match proves nothing
        vector = maps[0] if len(maps) == 1 and old == live.shape else None
        if vector is not None and bool((vector < 0).any()):
            return False  # single numbers can be equal by chance, so all must match
        return any(map(_shows_a_move, maps, old))

    @staticmethod
    def _flip(route: Route, old: TensorRef, new: TensorRef) -> bool:
        fits = len(new.shape) == 2 and old.shape == new.shape[::-1]
        if not (fits and Comparison(transposed(old), new).agrees([None, None])):
            return False
        source_map = route.source_maps[0]
        source_map.maps, source_map.transposed = [None, None], not source_map.transposed
        route.remarks.append("transposed, as the weights show")
        return True

    def _nearby(self, name: str, old: int, new: int) -> list[Tensor]:
        found = (self.seen.get((module, old, new)) for module in _enclosing(name))
        return next(filter(None, found), [])[-2:]

    def _guesses(self, name: str, old: Shape, new: Shape) -> list[list[IndexMap]]:
        usual, *others = _shifted(old, new)
        options = [
            [first, *(m for m in self._nearby(name, a, b) if not _same(m, first))]
            for first, a, b in zip(usual, old, new, strict=True)
        ]
        return [list(maps) for maps in itertools.islice(itertools.product(*options), 9)] + others

    def _reuse_module_map(self, name: str, source_map: SourceMap) -> bool:
        """Give a constant vector, such as a zero bias, the index map of its module's weight."""
        old, new = self.matching.saved[source_map.source].shape, self.matching.live[name].shape
        found = self.seen.get((_enclosing(name)[0], old[0], new[0]))
        if len(new) != 1 or not found or old == new:
            return False
        source_map.maps = [found[0]]
        return True


def _shows_a_move(indices: IndexMap, old: int) -> bool:
    """Whether an index map is evidence that slices moved.

    Slices with equal initial values look like copies of one that never trained. So copies count
    only if they explain the whole new axis, or if every old index is still used.
    """
    if indices is None:
        return False
    kept = indices >= 0
    moved = indices[kept & (indices != torch.arange(len(indices), device="cpu"))]
    uses = torch.bincount(indices[kept], minlength=old)
    return len(moved) > 0 and bool((uses[moved] == 1).any() or kept.all() or uses.all())


def _same(a: IndexMap, b: IndexMap) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b)


def _enclosing(name: str) -> list[str]:
    words = name.split(".")
    return [".".join(words[:length]) for length in reversed(range(len(words)))]
