"""Turn each link into a route, with index maps from the rules, the weights, or an assumption."""

from __future__ import annotations

import itertools
from collections import defaultdict

import torch
from torch import Tensor

from ...schema.slots import Shape
from ..rules import Pattern, Rules, Sections
from .by_rules import refuse_rules, sides
from .by_slices import SliceMatcher
from .indices import NEW, IndexMap, leading, same_map, simplified
from .links import Link, Matching
from .routes import Route, SourceMap
from .sections import UNEQUAL, by_section, fused_sections, is_grid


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
        self.values = SliceMatcher(matching)

    def routes(self) -> dict[str, Route]:
        links, live = self.matching.links, self.matching.live
        for name in (self.flipped | self.ruled.keys()) - links.keys():
            self.problems.append(f"{name} has a rule for its indices, but no saved source")
        # Wide matrices go first: the others are weak evidence, and reuse their neighbours' maps.
        order = sorted(
            (name for name in live if name in links),
            key=lambda name: (len(live[name].shape) < 2, min(live[name].shape[:2], default=0) < 16),
        )
        routes = {name: self._route(name, links[name]) for name in order}
        for name, route in routes.items():
            old = self._old_shape(name, route.link.source)
            unsettled = route.assumption or (route.likeness and route.likeness.kind != "same")
            if unsettled and len(old) > 1 and self.values.has_later_hints(name, old, route):
                routes[name] = self._route(name, route.link)  # a later tensor may show its maps
        refuse_rules(self.problems)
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
        route = Route(
            link, [SourceMap(link.source, maps, flipped)], ["transposed"] if flipped else []
        )
        if name in self.ruled:
            for kind, value in self.ruled[name]:
                self._apply(kind, value, name, old, maps)
            route.remarks.append("indices by rule")
            return route
        in_sections = self._assume(name, route, old, new) if old != new else []
        self.values.examine(name, route)
        if old != new and all(map(same_map, route.source_maps[0].maps, maps)):
            route.remarks += in_sections
            if is_grid(name, old, new) and not (route.likeness and route.likeness.kind == "same"):
                route.assumption = "grid"
        return route

    def _assume(self, name: str, route: Route, old: Shape, new: Shape) -> list[str]:
        """With no evidence, an axis changes at its end, or at the end of each of its sections."""
        sections = fused_sections(name, old, new, self.matching.saved, route.link.source)
        shrank = any(b < a for a, b in zip(old, new, strict=True))
        route.assumption = "sections" if sections == UNEQUAL else "shrank" if shrank else "grew"
        if not isinstance(sections, Sections):
            return []
        route.source_maps[0].maps[sections.axis] = by_section(sections)
        return [f"in {len(sections.old)} sections"]

    def _apply(self, kind: str, value: object, name: str, old: Shape, maps: list[IndexMap]) -> None:
        new = self.matching.live[name].shape
        wanted: dict[int, Tensor] = {}
        if isinstance(value, Sections):
            fits = -len(old) <= value.axis < len(old) and sum(value.old) == old[value.axis]
            wanted[value.axis if fits else len(old)] = by_section(value)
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
            elif len(indices) != new[axis]:
                self.problems.append(
                    f"{kind} for axis {axis} of {name} needs {new[axis]} indices, "
                    f"not {len(indices)}"
                )
            elif len(wrong := indices[(indices < NEW) | (indices >= old[axis])]):
                self.problems.append(
                    f"{kind} for axis {axis} of {name} has the index {int(wrong[0])}; it needs "
                    f"one below {old[axis]}, or -1 for a new one"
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

        def source_map(source: str, indices: Tensor) -> SourceMap:
            return SourceMap(
                source, [indices if a == axis else None for a in range(len(whole))], flipped
            )

        if link.section:
            start, stop = starts[link.section[0] : link.section[0] + 2]
            return Route(link, [source_map(link.source, torch.arange(start, stop))], ["split off"])
        pieces = []
        for source, start, stop in zip(link.sources, starts, starts[1:], strict=False):
            indices = torch.full((whole[axis],), NEW)
            indices[start:stop] = torch.arange(stop - start)
            pieces.append(source_map(source, indices))
        return Route(link, pieces, ["fused with " + ", ".join(link.sources[1:])])
