"""Mark the routes that rest on an assumption, and word a remark and a warning for each kind."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from ...schema.text import first_few
from ..names import without_wrappers
from .links import Matching
from .routes import Assumption, Route

REMARKS: dict[Assumption, str] = {
    "grew": "taken to have grown at the end",
    "grid": "old positions fill the first slots",
    "shrank": "kept the leading indices",
    "neighbour": "indices as in a nearby tensor",
    "order": "a nearby tensor was reordered, and the values do not show whether this one was",
    "values": "its values are not the saved ones",
}
_WARNINGS: dict[Assumption, str] = {
    "shrank": "{} shrank, and the weights do not show which indices remain, so the leading ones "
    "were kept. Pruning anywhere else needs Rules(index_map=...), and a transpose "
    "Rules(transpose=...).",
    "sections": "{}: this looks like a fused weight with unknown sections, and was resized "
    "at its end. If the sections changed, pass Rules(sections=...).",
    "grid": "{}: this looks like a grid of positions, whose old entries do not belong in the first "
    "slots, where they were put. Interpolate the saved table into the model and keep it with "
    "Rules(drop=...), or place the entries with Rules(index_map=...).",
}
_INDEX = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")


def mark_assumptions(matching: Matching, routes: Mapping[str, Route]) -> list[str]:
    """Set `Route.assumption` where a stack calls for it, and return the warnings of all kinds."""
    warnings = _mark_stacks(matching, routes)
    for assumption, text in _WARNINGS.items():
        if names := [name for name, route in routes.items() if route.assumption == assumption]:
            warnings.append(text.format(first_few(names)))
    if unsettled := sorted(matching.ambiguous - routes.keys()):
        warnings.append(
            f"It is ambiguous which saved tensors {first_few(unsettled)} continue, so they start "
            "afresh. Rules(rename=...) settles it."
        )
    return warnings


def _positions(name: str) -> Iterator[tuple[str, str]]:
    """Each numbered stack that a tensor is in, such as its layers and its experts, and where."""
    name = without_wrappers(name)
    return ((name[: index.start()], index[0]) for index in _INDEX.finditer(name))


def _stacks(names: Iterable[str]) -> dict[str, set[str]]:
    stacks = defaultdict(set)
    for name in names:
        for stack, index in _positions(name):
            stacks[stack].add(index)
    return stacks


def _mark_stacks(matching: Matching, routes: Mapping[str, Route]) -> list[str]:
    """Mark what only its place has matched, in a numbered stack that changed."""
    links = matching.links
    if len(links) == len(matching.live) == len(matching.saved) and all(
        link.basis == "name" for link in links.values()
    ):
        return []
    before, after = _stacks(matching.saved), _stacks(matching.live)
    ruled = [name for name, link in links.items() if link.basis == "rule"]
    explained = _stacks([*ruled, *matching.dropped])
    shifted = _stacks(n for n, link in links.items() if link.basis in ("weights", "identity"))
    changed = {}
    for name, route in routes.items():
        likeness, link = route.likeness, route.link
        found = likeness and likeness.is_close and not route.is_identity and not route.assumption
        exact = likeness and likeness.kind == "same"
        if link.basis == "rule":
            continue
        for (new, _), (old, _) in zip(_positions(name), _positions(link.source), strict=False):
            lengths = len(before[old]), len(after[new])
            # The same seed starts the first layers of a longer or shorter stack as it did before.
            seeded = lengths[0] != lengths[1] and (matching.kept_places or matching.is_new)
            seeded = seeded and not (exact or matching.holds_weights) and new not in shifted
            if new in explained or (link.confirmed and not (seeded and matching.kept_places)):
                continue
            if found and not seeded:
                continue
            if before[old] != after[new] or new in shifted:
                route.assumption = route.assumption or "place"
            if lengths[0] != lengths[1]:
                changed[new] = lengths
    return [
        f"The stack {stack + 'N' if stack else 'at the top of the model'} went from {was} to "
        f"{now} layers, and the weights do not show which layer is which, so they were matched by "
        "name. That is right for a change at the end. An insertion or deletion in the middle needs "
        f"a rule, such as Rules(rename={{'{stack}1': '{stack}2'}})."
        for stack, (was, now) in list(changed.items())[:3]
    ]
