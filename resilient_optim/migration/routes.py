"""Turn each match into a route: where every entry of the new tensor comes from."""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..containers.refs import Computed, row_chunks
from ..schema.slots import Shape
from ..schema.snapshot import TensorRef
from .directed import refuse_rules, sides
from .fingerprint import holds, is_distinctive
from .indices import NEW, Comparison, IndexMap, find_maps, leading, simplified
from .links import Link, Matching
from .rules import Pattern, Rules, Sections

_FUSED = {
    3: re.compile(r"(?:^|[._])(?:w?qkv|c_attn|in_proj_(?:weight|bias))(?:$|[._])", re.IGNORECASE),
    2: re.compile(r"(?:^|\.)gate_up_proj(?:$|\.)"),
}
_SMALL_MODEL = 1 << 22
"""Elements up to which a model is searched for permutations even if no weight is recognised."""


@dataclass
class Piece:
    """One saved tensor's share. `maps` has one entry per axis, and applies after `transposed`."""

    source: str
    maps: list[IndexMap]
    transposed: bool = False


@dataclass
class Route:
    """No `pieces` means that the shapes have nothing in common."""

    link: Link
    pieces: list[Piece]
    remarks: list[str] = field(default_factory=list)
    verified: bool = True

    @property
    def is_identity(self) -> bool:
        return len(self.pieces) == 1 and not (
            self.pieces[0].transposed or any(m is not None for m in self.pieces[0].maps)
        )

    def added(self, axis: int) -> Tensor | None:
        """Which indices along an axis are new; None if none is."""
        maps = [piece.maps[axis] for piece in self.pieces]
        if any(indices is None for indices in maps):
            return None
        mask = torch.stack([indices < 0 for indices in maps if indices is not None]).all(0)
        return mask if mask.any() else None


def transposed(ref: TensorRef) -> TensorRef:
    def compute(rows: range | None) -> Tensor:
        span = slice(None) if rows is None else slice(rows.start, rows.stop)
        return torch.cat([ref.read(chunk)[:, span].T.clone() for chunk in row_chunks(ref.shape)], 1)

    return Computed(ref.shape[::-1], ref.dtype, compute)


def _by_section(sections: Sections) -> Tensor:
    starts = itertools.accumulate(sections.old, initial=0)
    parts = []
    for start, old, new in zip(starts, sections.old, sections.new, strict=False):
        indices = torch.arange(new, device="cpu")
        parts.append((indices + start).masked_fill(indices >= old, NEW))
    return torch.cat(parts)


def _fused_sections(name: str, old: Shape, new: Shape) -> Sections | None:
    """The equal sections of a fused attention or MLP weight, known by its name."""
    for count, pattern in _FUSED.items():
        if old and pattern.search(name) and "lora_A" not in name:
            axis = old.index(max(old))
            if (
                count == 3
                and len(old) == 2
                and old[axis] != 3 * old[1 - axis]
                and "lora" not in name
            ):
                return None  # grouped queries: the sections are not equal
            if old[axis] != new[axis] and old[axis] % count == new[axis] % count == 0:
                return Sections(axis, (old[axis] // count,) * count, (new[axis] // count,) * count)
    return None


class Router:
    def __init__(self, matching: Matching, rules: Rules) -> None:
        self.matching = matching
        self.problems: list[str] = []
        _, live = sides(matching, self.problems)
        self.flipped = live.names("transpose", rules.transpose)
        self.reset = live.names("reset", rules.reset)
        self.ruled: dict[str, list[tuple[str, object]]] = defaultdict(list)
        for kind in ("index_map", "vocabulary", "sections"):
            for text, value in getattr(rules, kind).items():
                for _, name in live.select(kind, Pattern(text)):
                    self.ruled[name].append((kind, value))
        size = sum(math.prod(weight.shape) for weight in matching.live.values())
        self.search_all = matching.holds_weights or size <= _SMALL_MODEL
        self.seen: dict[tuple[str, int, int], list[Tensor]] = defaultdict(list)
        """Maps found so far, by enclosing module and the lengths before and after."""

    def routes(self) -> dict[str, Route]:
        links, live = self.matching.links, self.matching.live
        for name in (self.flipped | self.ruled.keys()) - links.keys():
            self.problems.append(f"{name} has a rule for its indices, but no saved source")
        # Matrices go first: a vector alone says little, and can borrow its neighbours' maps.
        order = sorted(links, key=lambda name: len(live[name].shape) < 2)
        routes = {name: self._route(name, links[name]) for name in order}
        refuse_rules(self.problems)
        cut = [
            n
            for n, r in routes.items()
            if not r.verified and "kept the leading indices" in r.remarks
        ]
        if cut:
            self.matching.warnings.append(
                f"{cut[0]}{f' and {len(cut) - 1} more' if cut[1:] else ''} shrank, and the weights "
                "do not show which indices remain, so the leading ones were kept. Pruning "
                "anywhere else needs Rules(index_map=...), and a transpose Rules(transpose=...)."
            )
        return routes

    def _old_shape(self, name: str, source: str) -> Shape:
        shape = self.matching.saved[source].shape
        return shape[::-1] if name in self.flipped else shape

    def _route(self, name: str, link: Link) -> Route:
        new, old = self.matching.live[name].shape, self._old_shape(name, link.source)
        flipped = name in self.flipped and len(new) == 2
        if name in self.flipped and len(new) > 2:
            self.problems.append(f"transpose needs a matrix, but {name} has shape {new}")
        if link.section or len(link.sources) > 1:
            return self._sectioned(name, link, flipped)
        if len(old) != len(new):
            return Route(link, [], ["the number of axes changed"])
        maps = [leading(a, b) for a, b in zip(old, new, strict=True)]
        route = Route(link, [Piece(link.source, maps, flipped)], ["transposed"] * flipped)
        if name in self.ruled:
            for kind, value in self.ruled[name]:
                self._apply(kind, value, name, old, maps)
            route.remarks.append("indices by rule")
        elif not self._from_values(name, route) and old != new:
            if sections := _fused_sections(name, old, new):
                maps[sections.axis] = _by_section(sections)
                route.remarks.append(f"in {len(sections.old)} sections")
            if any(b < a for a, b in zip(old, new, strict=True)):
                route.remarks.append("kept the leading indices")
                route.verified = False
        return route

    def _from_values(self, name: str, route: Route) -> bool:
        """Take the route's maps from the weights, if they show them."""
        piece = route.pieces[0]
        saved, live = self.matching.saved[piece.source], self.matching.live[name]
        if (
            saved.values is None
            or live.values is None
            or not live.shape
            or 0 in live.shape + saved.shape
        ):
            return False
        unedited = saved.shape == live.shape and not piece.transposed
        if unedited and (not self.search_all or holds(live, saved)):
            return False
        if not (is_distinctive(saved) and live.dtype.startswith(("float", "bfloat"))):
            return self._borrow(name, piece)
        values = transposed(saved.values) if piece.transposed else saved.values
        comparison = Comparison(values, live.values)
        maps = find_maps(comparison, self._guesses(name, piece))
        if maps is None:
            return self._flip(route, values, live.values)
        if unedited and not any(map(_moves, maps)):
            return False  # some rows were trained on, or set anew: that is no edit
        if any(not _same(a, b) for a, b in zip(maps, piece.maps, strict=True)):
            route.remarks.append("indices found from the weights")
        if comparison.twins:
            route.remarks.append(f"{comparison.twins} ambiguous indices start afresh")
        piece.maps = maps
        self.matching.unverified.discard(name)
        for indices, before in zip(maps, values.shape, strict=True):
            if indices is not None:
                for module in _enclosing(name):
                    self.seen[module, before, len(indices)].append(indices)
        return True

    def _flip(self, route: Route, old: TensorRef, new: TensorRef) -> bool:
        fits = len(new.shape) == 2 and old.shape == new.shape[::-1]
        if not (fits and Comparison(transposed(old), new).agrees([None, None])):
            return False
        route.pieces[0].maps, route.pieces[0].transposed = (
            [None, None],
            not route.pieces[0].transposed,
        )
        route.remarks.append("transposed, as the weights show")
        return True

    def _nearby(self, name: str, old: int, new: int) -> list[Tensor]:
        found = (self.seen.get((module, old, new)) for module in _enclosing(name))
        return next(filter(None, found), [])[-2:]

    def _guesses(self, name: str, piece: Piece) -> list[list[IndexMap]]:
        old, new = self._old_shape(name, piece.source), self.matching.live[name].shape
        options = [
            [usual, *(m for m in self._nearby(name, a, b) if not _same(m, usual))]
            for usual, a, b in zip(piece.maps, old, new, strict=True)
        ]
        return [list(maps) for maps in itertools.islice(itertools.product(*options), 9)]

    def _borrow(self, name: str, piece: Piece) -> bool:
        """A constant tensor takes the maps that its own module's weights agree on."""
        old, new = self._old_shape(name, piece.source), self.matching.live[name].shape
        module = next(iter(_enclosing(name)))
        found = [self.seen.get((module, a, b), []) for a, b in zip(old, new, strict=True)]
        if len(new) != 1 or not found[0] or old == new:
            return False
        piece.maps = [found[0][0]]
        return True

    def _apply(self, kind: str, value: object, name: str, old: Shape, maps: list[IndexMap]) -> None:
        new = self.matching.live[name].shape
        wanted: dict[int, Tensor] = {}
        if isinstance(value, Sections):
            fits = -len(old) <= value.axis < len(old) and sum(value.old) == old[value.axis]
            wanted[value.axis if fits else len(old)] = _by_section(value)
        elif isinstance(value, dict):
            wanted = {axis: torch.tensor(m, dtype=torch.int64) for axis, m in value.items()}
        elif isinstance(value, tuple):
            before, after = value
            needs = max(before.values(), default=-1) + 1, max(after.values(), default=-1) + 1
            axes = [a for a in range(len(old)) if old[a] >= needs[0] and new[a] >= needs[1]]
            axis = min(axes, key=lambda a: new[a], default=len(old))  # rows may be padded
            wanted[axis] = torch.full((new[axis] if axes else 0,), NEW)
            if axes:
                ids = torch.tensor([before.get(token, NEW) for token in after], dtype=torch.int64)
                wanted[axis][list(after.values())] = ids
        for axis, indices in wanted.items():
            if not -len(old) <= axis < len(old):
                self.problems.append(f"{kind} does not fit {name}, which goes from {old} to {new}")
            elif len(indices) != new[axis] or ((indices < NEW) | (indices >= old[axis])).any():
                self.problems.append(
                    f"{kind} for axis {axis} of {name} needs {new[axis]} indices below "
                    f"{old[axis]}, or -1 for a new one; it has {len(indices)}"
                )
            else:
                maps[axis] = simplified(indices.cpu(), old[axis])

    def _sectioned(self, name: str, link: Link, flipped: bool) -> Route:
        """A split or a fusion, along the one axis on which the parts add up to the whole."""
        live = self.matching.live
        if link.section:
            whole = self._old_shape(name, link.source)
            parts = [live[target].shape for target in link.section[1]]
        else:
            whole, parts = live[name].shape, [self._old_shape(name, s) for s in link.sources]
        axes = [
            axis
            for axis in range(len(whole))
            if all(len(p) == len(whole) for p in parts)
            and sum(p[axis] for p in parts) == whole[axis]
            and all(p[:axis] + p[axis + 1 :] == whole[:axis] + whole[axis + 1 :] for p in parts)
        ]
        if not axes:
            self.problems.append(f"{name}: the parts {parts} do not add up to {whole} on any axis")
            return Route(link, [])
        axis = axes[0]
        starts = list(itertools.accumulate((part[axis] for part in parts), initial=0))

        def piece(source: str, indices: Tensor) -> Piece:
            return Piece(
                source, [indices if a == axis else None for a in range(len(whole))], flipped
            )

        if link.section:
            start, stop = starts[link.section[0] : link.section[0] + 2]
            return Route(link, [piece(link.source, torch.arange(start, stop))], ["split off"])
        pieces = []
        for source, start, stop in zip(link.sources, starts, starts[1:], strict=False):
            indices = torch.full((whole[axis],), NEW)
            indices[start:stop] = torch.arange(stop - start)
            pieces.append(piece(source, indices))
        return Route(link, pieces, ["fused with " + ", ".join(link.sources[1:])])


def _same(a: IndexMap, b: IndexMap) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b)


def _enclosing(name: str) -> list[str]:
    words = name.split(".")
    return [".".join(words[:length]) for length in reversed(range(len(words)))]


def _moves(indices: IndexMap) -> bool:
    return indices is not None and bool(
        ((indices >= 0) & (indices != torch.arange(len(indices)))).any()
    )
