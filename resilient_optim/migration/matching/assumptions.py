"""Mark the routes that rest on an assumption, and word a warning for each kind."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from ...schema.text import first_few
from ..names import stack_position, without_wrappers
from .fingerprint import is_distinctive
from .links import Matching
from .routes import Assumption, Route

_WARNINGS: dict[Assumption, str] = {
    "shrank": "{} shrank, and the weights do not show which indices remain, so the leading ones "
    "were kept. Pruning anywhere else needs Rules(index_map=...), and a transpose "
    "Rules(transpose=...).",
    "sections": "{}: this looks like a fused weight with unknown sections, and was resized "
    "at its end. If the sections changed, pass Rules(sections=...).",
    "values": "The model holds the saved weights, but not in {}. They were matched by name or "
    "place all the same. If you changed them on purpose, Rules(drop=...) makes them start afresh, "
    "and in a load weights=False keeps your values, which the saved ones otherwise replace.",
}


def mark_assumptions(matching: Matching, routes: Mapping[str, Route]) -> list[str]:
    """Set `Route.assumption` where it applies, and return the warnings."""
    warnings = _mark_resized_stacks(matching, routes)
    _mark_changed_values(matching, routes)
    for assumption, text in _WARNINGS.items():
        if names := [name for name, route in routes.items() if route.assumption == assumption]:
            warnings.append(text.format(first_few(names)))
    if any(_changes_rank(name, route) for name, route in routes.items()):
        warnings.append(
            "The LoRA rank changed. PEFT scales an adapter by lora_alpha / r, so change lora_alpha "
            "in proportion, or what the adapter has learnt is scaled too."
        )
    if unsettled := sorted(matching.ambiguous - routes.keys()):
        warnings.append(
            f"It is ambiguous which saved tensors {first_few(unsettled)} continue, so they start "
            "afresh. Rules(rename=...) settles it."
        )
    return warnings


def _changes_rank(name: str, route: Route) -> bool:
    return ".lora_A." in name and any(
        source_map.maps[0] is not None for source_map in route.source_maps
    )


def _stacks(names: Iterable[str]) -> dict[str, set[int]]:
    stacks = defaultdict(set)
    for name in names:
        if position := stack_position(without_wrappers(name)):
            stacks[position[0]].add(position[1])
    return stacks


def _mark_resized_stacks(matching: Matching, routes: Mapping[str, Route]) -> list[str]:
    """Mark the layers that were matched by name in a numbered stack whose length changed."""
    before, after = _stacks(matching.saved), _stacks(matching.live)
    ruled = [name for name, route in routes.items() if route.link.basis == "rule"]
    explained = _stacks([*ruled, *matching.dropped])
    changed = {}
    for name, route in routes.items():
        new = stack_position(without_wrappers(name))
        old = stack_position(without_wrappers(route.link.source))
        if new and old and not (route.link.confirmed or route.agrees or new[0] in explained):
            lengths = len(before[old[0]]), len(after[new[0]])
            if lengths[0] != lengths[1]:
                route.assumption = route.assumption or "stack"
                changed[new[0]] = lengths
    return [
        f"The stack {stack}N went from {was} to {now} layers, and the weights do not show which "
        "layer is which, so they were matched by name. That is right for a change at the end. An "
        "insertion or deletion in the middle needs a rule, such as "
        f"Rules(rename={{'{stack}1': '{stack}2'}})."
        for stack, (was, now) in changed.items()
    ]


def _mark_changed_values(matching: Matching, routes: Mapping[str, Route]) -> None:
    """Mark the tensors that differ from their saved values, in an edited model whose others agree.

    Those were changed on purpose. In an unedited model they may only have trained on, as before a
    rollback.
    """
    same_tensors = len(routes) == len(matching.live) == len(matching.saved)
    if (
        same_tensors
        and not matching.is_live
        and all(route.is_identity and route.link.basis == "name" for route in routes.values())
    ):
        return
    held = {
        route.link.source in matching.trained
        for name, route in routes.items()
        if route.agrees and is_distinctive(matching.live[name])
    }
    for name, route in routes.items():
        peers_are_held = (route.link.source in matching.trained) in held or matching.is_live
        chosen = route.link.basis == "rule" or matching.live[name].buffer
        if route.agrees is False and peers_are_held and not chosen:
            route.assumption = route.assumption or "values"
