"""Set the index maps of routes from the values, and from the maps found in nearby tensors."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from ...schema.slots import Shape
from ...schema.snapshot import TensorRef, Weight
from ..names import module_of
from .comparison import Comparison, Maps, is_comparable
from .fingerprint import SAMPLE, is_distinctive
from .indices import NEW, IndexMap, leading, same_map
from .links import Matching
from .routes import Route, transposed
from .similarity import SUPPORTED, Likeness

_SMALL_MODEL = 1 << 22
"""Elements up to which every tensor that differs is compared whole, whatever its sample shows."""


def _comparable(saved: Weight, live: Weight) -> tuple[TensorRef, TensorRef] | None:
    old, new = saved.values, live.values
    return (old, new) if old and new and is_comparable(old, new) else None


def _centred(old: Shape, new: Shape) -> list[Maps]:
    """The maps of a convolution whose kernel was resized at both ends, if it was resized."""

    def centred(before: int, after: int) -> IndexMap:
        indices = torch.arange(after, device="cpu") + (before - after) // 2
        outside = (indices < 0) | (indices >= before)
        return None if before == after else indices.masked_fill(outside, NEW)

    maps = [*map(leading, old[:2], new[:2]), *map(centred, old[2:], new[2:])]
    return [maps] if old[2:] != new[2:] else []


def _is_a_random_stream(maps: Maps, old: Shape, new: Shape) -> bool:
    """Whether the maps both drop and add indices, and shift all values equally far in memory.

    That is how one seed fills a tensor when more or fewer numbers were drawn before it.
    """
    partial = False
    for axis, indices in enumerate(maps):
        places = torch.arange(new[axis], device="cpu")
        sources = places if indices is None else indices
        kept = sources >= 0
        shifts = places * math.prod(new[axis + 1 :]) - sources * math.prod(old[axis + 1 :])
        if len(shifts[kept].unique()) > 1:
            return False
        partial |= int(kept.sum()) < min(old[axis], new[axis])
    return partial


def is_derived_from(live: Weight, saved: Weight) -> bool:
    """Whether a tensor has a quarter or more of a saved one's indices along each changed axis."""
    pair, old, new = _comparable(saved, live), saved.shape, live.shape
    if pair is None or not (is_distinctive(saved) and is_distinctive(live)):
        return False
    guesses = [list(map(leading, old, new)), *_centred(old, new)]
    maps, likeness = Comparison(*pair).find_maps(guesses)
    enough = all(
        indices is None or 4 * int((indices >= 0).sum()) >= max(4, min(before, after))
        for indices, before, after in zip(maps, old, new, strict=True)
    )
    return enough and likeness.is_close and not _is_a_random_stream(maps, old, new)


class _Hint(NamedTuple):
    """An index map that the values of one tensor showed."""

    position: int
    order: int
    """How many tensors had been examined before that one."""
    name: str
    axis: int
    indices: Tensor


class SliceMatcher:
    """Finds the index maps of routes from the weights, and tries one tensor's on its neighbours."""

    def __init__(self, matching: Matching) -> None:
        self.matching = matching
        self._small = sum(math.prod(w.shape) for w in matching.live.values()) <= _SMALL_MODEL
        self._positions = {name: position for position, name in enumerate(matching.live)}
        self._after: dict[str, str] = {}
        """For each vector, the last matrix that is declared before it."""
        matrix = ""
        for name, weight in matching.live.items():
            if len(weight.shape) > 1:
                matrix = name
            else:
                self._after[name] = matrix
        self._examined: dict[str, int] = {}
        self._equal: set[str] = set()
        """The live tensors that have their source's checksums."""
        self._hints: dict[tuple[int, int], list[_Hint]] = defaultdict(list)
        """By the lengths of the axis before and after, in the model's order."""

    def has_later_hints(self, name: str, old: Shape, route: Route) -> bool:
        """Whether maps that were found after this route's own differ from them."""
        maps = route.source_maps[0].maps if len(route.source_maps) == 1 else []
        return any(
            hint.order >= self._examined.get(name, math.inf) and not same_map(hint.indices, indices)
            for near, indices in zip(self._hints_for(name, old), maps, strict=False)
            for hint in near
        )

    def _hints_for(self, name: str, old: Shape) -> list[list[_Hint]]:
        """For each axis the nearest distinct maps of the same lengths, earlier tensors' first."""
        found: list[list[_Hint]] = []
        for lengths in zip(old, self.matching.live[name].shape, strict=False):
            if not (hints := self._hints.get(lengths)):
                found.append([])
                continue
            at = bisect_left(hints, self._positions[name], key=lambda hint: hint.position)
            near: list[_Hint] = []
            after = [hint for hint in hints[at : at + 3] if hint.name != name]
            for hint in [*hints[max(at - 2, 0) : at][::-1], *after[:1]]:
                if not any(same_map(hint.indices, other.indices) for other in near):
                    near.append(hint)
            found.append(near)
        return found

    def examine(self, name: str, route: Route) -> None:
        """Set the route's likeness, and its maps where the values or a neighbour show them."""
        self._examined.setdefault(name, len(self._examined) + 1)
        source_map = route.source_maps[0]
        saved, live = self.matching.saved[source_map.source], self.matching.live[name]
        old = saved.shape[::-1] if source_map.transposed else saved.shape
        usual, hints = source_map.maps, self._hints_for(name, old)
        pair = _comparable(saved, live)
        if route.is_identity:
            route.likeness = self.matching.likeness.get((name, source_map.source))
            if not self._may_have_moved(name, route, saved, any(hints)):
                route.sampled = name not in self._equal
                return
        guesses = self._guesses(name, old, usual, hints)
        maps, shown = guesses[0], False
        if pair is not None:
            comparison = Comparison(
                transposed(pair[0]) if source_map.transposed else pair[0], pair[1]
            )
            maps, likeness = comparison.find_maps(guesses)
            counts = self._counts(source_map.source, maps, likeness, old, live.shape)
            if not counts:
                maps, likeness = guesses[0], comparison.likeness(guesses[0])
            if not likeness.is_found and self._flip(route, comparison):
                return
            route.likeness = likeness
            shown = counts and likeness.is_found and likeness.spread > 0
            if shown and likeness.kind != "same" and all(map(same_map, maps, usual)):
                shown = comparison.fits_to_the_end(maps)
            if shown and comparison.ambiguous:
                route.remarks.append(f"{comparison.ambiguous} ambiguous indices start afresh")
            if route.is_identity and any(
                max(comparison.evidence(maps, guess), comparison.evidence(guess, maps)) < SUPPORTED
                for guess in self._siblings(name, maps, hints)
            ):
                route.assumption = "order"
        moved = not all(map(same_map, maps, usual))
        source_map.maps = maps
        if shown:
            route.assumption = route.assumption if route.assumption == "order" else None
            route.remarks += ["indices found from the weights"] if moved else []
            self._remember(name, old, maps)
        elif any(hints) and self._follows_its_module(name, maps, hints):
            route.assumption = None
        elif moved:
            route.assumption = "neighbour"

    def _counts(self, source: str, maps: Maps, likeness: Likeness, old: Shape, new: Shape) -> bool:
        """False for what the seed of a new model would explain as well."""
        if self.matching.holds_weights:
            return True
        if self.matching.is_new and likeness.kind != "same" and source in self.matching.trained:
            return False
        return not _is_a_random_stream(maps, old, new)

    def _may_have_moved(self, name: str, route: Route, saved: Weight, hinted: bool) -> bool:
        """Whether to read a tensor of unchanged shape. A sample can miss a few moved rows."""
        matching, likeness, live = self.matching, route.likeness, self.matching.live[name]
        if likeness is None or not is_distinctive(live):
            return hinted
        if route.link.source in matching.suspects:
            return True
        if likeness.kind != "same":
            odd = likeness.uneven or not likeness.is_found
            suspect = matching.is_related and odd and len(live.shape) > 1
            untrained = matching.is_new and route.link.source in matching.trained
            searched = (self._small or suspect) and not untrained
            return hinted or matching.holds_weights or searched
        memory = [getattr(weight.values, "tensor", None) for weight in (saved, live)]
        if (
            isinstance(memory[0], Tensor)
            and isinstance(memory[1], Tensor)
            and memory[0].is_set_to(memory[1])
        ):
            return False
        if hinted and len(live.shape) == 1:
            return True
        if math.prod(live.shape) <= SAMPLE:
            return False
        if not (self._small or hinted or route.link.source in matching.trained):
            return False
        if not (pair := _comparable(saved, live)):
            return hinted
        if pair[0].is_known_equal(pair[1]):
            self._equal.add(name)
        return name not in self._equal

    def _guesses(self, name: str, old: Shape, usual: Maps, hints: list[list[_Hint]]) -> list[Maps]:
        """The first is what holds unless the values speak against it."""
        new, options = self.matching.live[name].shape, []
        for before, after, indices, near in zip(old, new, usual, hints, strict=True):
            own = [h for h in near if len(new) == 1 and self._gives_its_entries(name, h)]
            first = own or (near[:1] if before != after else [])
            choices = [hint.indices for hint in first[:1]] + [indices]
            for hint in near:
                if not any(same_map(hint.indices, other) for other in choices):
                    choices.append(hint.indices)
            options.append(choices)
        combinations = itertools.islice(itertools.product(*options), 16)
        return [list(maps) for maps in combinations] + _centred(old, new)

    def _gives_its_entries(self, name: str, hint: _Hint) -> bool:
        """Whether a vector goes with a matrix's rows: it is its bias, or in the norm after it."""
        matrix = self._after[name]
        rows = hint.axis == 0 and self._after.get(hint.name, hint.name) == matrix
        return rows or _is_its_bias(name, hint)

    def _follows_its_module(self, name: str, maps: Maps, hints: list[list[_Hint]]) -> bool:
        return len(maps) == 1 and any(
            _is_its_bias(name, hint) and same_map(hint.indices, maps[0]) for hint in hints[0]
        )

    def _siblings(self, name: str, maps: Maps, hints: list[list[_Hint]]) -> list[Maps]:
        """The maps with one axis reordered as in a module beside this one."""
        return [
            [*maps[:axis], hint.indices, *maps[axis + 1 :]]
            for axis, near in enumerate(hints)
            for hint in near
            if maps[axis] is None and name.startswith(module_of(module_of(hint.name)))
        ]

    @staticmethod
    def _flip(route: Route, comparison: Comparison) -> bool:
        old, new = comparison.old, comparison.new
        if len(new.shape) != 2 or old.shape != new.shape[::-1]:
            return False
        likeness = Comparison(transposed(old), new).likeness([None, None])
        if not (likeness.is_close and likeness.spread > 0):
            return False
        source_map = route.source_maps[0]
        source_map.maps, source_map.transposed = [None, None], not source_map.transposed
        route.likeness, route.assumption = likeness, None
        route.remarks.append("transposed, as the weights show")
        return True

    def _remember(self, name: str, old: Shape, maps: Maps) -> None:
        for axis, (before, indices) in enumerate(zip(old, maps, strict=True)):
            if indices is not None:
                hint = _Hint(self._positions[name], self._examined[name] - 1, name, axis, indices)
                hints = self._hints[before, len(indices)]
                at = bisect_left(hints, hint.position, key=lambda hint: hint.position)
                again = [h.name for h in hints[at : at + 1] if h.axis == axis] == [name]
                hints[at : at + again] = [hint]


def _is_its_bias(name: str, hint: _Hint) -> bool:
    """Whether a vector goes with the rows of the tensor that a hint came from."""
    stem = name.replace("bias", "weight")
    return hint.axis == 0 and hint.name == stem
