"""Decide which saved tensor each tensor of the model comes from.

Rules come first. A name then holds until the values speak against it (`by_samples`). A tensor whose
values show nothing goes where the rest of its module, or of its stack of layers, went.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable

from ...adapters.names import file_key, is_original, parse
from ...schema.text import split_indices
from ..names import in_base, stack_position, without_adapter_name, without_wrappers
from ..rules import Rules
from .by_rules import check_displaced, follow_rules, spellings
from .by_samples import SampleMatcher
from .by_slices import is_derived_from
from .fingerprint import forms, has_values_of, is_distinctive
from .links import Basis, Link, Matching

_SEARCH_BUDGET = 1 << 28
"""Elements to compare in all, which keeps the search to seconds."""
_CANDIDATES = 8


def match(matching: Matching, rules: Rules) -> None:
    """Complete `matching.links`."""
    follow_rules(matching, rules)
    matching.reserved |= matching.unnamed
    by_name = _match_names(matching)
    samples = SampleMatcher(matching)
    samples.link(by_name)
    if not _is_unedited(matching, by_name):
        _follow_modules(matching, by_name, samples)
        if _search(matching, by_name):
            _follow_modules(matching, by_name, samples)
        _follow_stacks(matching, by_name)
    taken = matching.taken() - {link.source for link in matching.links.values() if link.copy}
    untied = {link.source for link in matching.links.values() if link.basis in ("name", "identity")}
    for name, link in by_name.items():
        shares = link.copy or (link.basis == "untied" and link.source in untied)
        free = shares or link.source not in taken
        if name not in matching.links and name not in matching.ambiguous and free:
            matching.links[name] = link
    samples.compare((name, link.source) for name, link in matching.links.items())
    _mark_copies(matching)
    check_displaced(matching)


def _match_names(matching: Matching) -> dict[str, Link]:
    """Matches by name alone: exact or tied, then without wrappers, then without adapter names."""
    saved = {
        text: name
        for text, name in spellings(matching.saved).items()
        if name not in matching.reserved
    }
    found = {
        name: Link((saved[text],), "hook")
        for name, text in matching.hooked.items()
        if text in saved
    }
    found |= {name: link for name, link in matching.named.items() if link.source in saved}
    passes: list[tuple[Callable[[str], str], Basis]] = [
        (str, "name"),
        (without_wrappers, "name"),
        (without_adapter_name, "adapter"),
    ]
    for normalise, basis in passes:
        taken = {link.source for link in found.values()}
        offered = _unique((normalise(t), name) for t, name in saved.items() if name not in taken)
        waiting = [(n, w) for n, w in matching.live.items() if n not in found]
        wanted = _unique((normalise(t), n) for n, w in waiting for t in (n, *w.aliases))
        for name, weight in waiting:
            keys = [normalise(text) for text in (name, *weight.aliases)]
            sources = [offered[key] for key in keys if key in offered and key in wanted]
            if len(set(sources)) > 1:  # newly tied: prefer the one whose values it has
                sources.sort(key=lambda source: not has_values_of(weight, matching.saved[source]))
            if sources:
                # PEFT's files leave the adapter's name out; putting it back renames nothing.
                parts = parse(name)
                restored = parts and parts.role != "copy" and file_key(sources[0]) == sources[0]
                found[name] = Link((sources[0],), "name" if restored else basis)
    copied = any(map(is_original, matching.live.keys() - found.keys()))
    originals = {in_base(t): name for t, name in saved.items() if copied and not parse(t)}
    for name in matching.live.keys() - found.keys():
        # PEFT keeps a frozen original beside the copy of a module that it trains.
        if is_original(name) and (original := originals.get(in_base(name))):
            found[name] = Link((original,), "adapter", copy=True)
    targets: dict[str, list[str]] = defaultdict(list)
    for name, link in found.items():
        if not link.copy:
            targets[link.source].append(name)
    for source, names in targets.items():
        names.sort(key=lambda name: without_wrappers(name) != without_wrappers(source))
        for name in names[1:]:
            found[name].basis = "untied"
    return found


def _is_unedited(matching: Matching, by_name: dict[str, Link]) -> bool:
    """Whether both sides have the same names and shapes, and nothing was seen to move."""
    return (
        len(by_name) == len(matching.live) == len(matching.saved)
        and all(link.source == by_name[name].source for name, link in matching.links.items())
        and all(
            matching.live[name].shape == matching.saved[link.source].shape
            for name, link in by_name.items()
        )
    )


def _unique(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    table = defaultdict(set)
    for key, value in pairs:
        table[key].add(value)
    return {key: values.pop() for key, values in table.items() if len(values) == 1}


def _follow_modules(matching: Matching, by_name: dict[str, Link], samples: SampleMatcher) -> None:
    """Match a tensor with no evidence of its own as the rest of its module was matched."""
    origins: dict[str, set[str]] = defaultdict(set)  # by prefixes that end in a dot, or are empty
    for name, link in matching.links.items():
        if link.basis == "rule":
            continue  # a rule moves what it names, and no more
        new, old = without_wrappers(name).split("."), without_wrappers(link.source).split(".")
        while new and old and new.pop() == old.pop():
            origins[".".join([*new, ""])].add(".".join([*old, ""]))
    saved = _unique((without_wrappers(name), name) for name in matching.saved)
    taken = matching.taken()
    shown = {
        link.source for name, link in matching.links.items() if samples.shows(name, link.source)
    }
    for name in [name for name in matching.live if name not in matching.links]:
        words = without_wrappers(name).split(".")
        prefixes = (".".join([*words[:length], ""]) for length in reversed(range(len(words))))
        module = next((prefix for prefix in prefixes if prefix in origins), None)
        if module is None:
            continue
        rest = ".".join(words).removeprefix(module)
        within_layer = stack_position(rest) is None
        if module in origins[module] and not (within_layer and stack_position(module)):
            continue  # only an outer module is known to have stayed, which says little
        sources = {saved.get(origin + rest, "") for origin in origins[module]} - {""}
        sources -= matching.reserved
        same_name = by_name.get(name)
        if len(sources) > 1:
            matching.ambiguous.add(name)
        elif sources and (within_layer or not sources & taken):
            (source,) = sources
            samples.compare([(name, source)])
            likeness = matching.likeness.get((name, source))
            alike = (
                likeness and likeness.kind != "unrelated" and is_distinctive(matching.live[name])
            )
            if source in shown and not alike:
                by_name.pop(name, None)  # its layer is a copy, in which this was set anew
                continue
            basis = same_name.basis if same_name and same_name.source == source else "neighbours"
            matching.links[name] = Link((source,), basis, confirmed=within_layer)


def _search(matching: Matching, by_name: dict[str, Link]) -> bool:
    """Search the unmatched tensors for matrices that were both moved and resized or permuted."""
    if not matching.is_related:
        return False
    excluded = matching.taken() | matching.reserved
    if matching.is_new:
        excluded |= matching.trained
    spare = [n for n, w in matching.saved.items() if n not in excluded and len(w.shape) > 1]
    budget, found = _SEARCH_BUDGET, False
    for name, weight in matching.live.items():
        if name in matching.links or len(weight.shape) < 2:
            continue
        own = by_name[name].source if name in by_name else None
        if own in spare and not stack_position(name):
            continue  # nothing suggests that it moved
        role = split_indices(name)[0]
        alike = [source for source in spare if split_indices(source)[0] == role] or spare
        alike = [source for source in alike if matching.saved[source].frozen == weight.frozen]
        for source in sorted(alike, key=lambda source: source != own)[:_CANDIDATES]:
            budget -= max(math.prod(weight.shape), math.prod(matching.saved[source].shape), 1 << 18)
            if budget < 0:
                return found
            if not has_values_of(weight, matching.saved[source]) and is_derived_from(
                weight, matching.saved[source]
            ):
                basis = by_name[name].basis if source == own else "weights"
                matching.links[name], found = Link((source,), basis, confirmed=True), True
                break
    return found


def _follow_stacks(matching: Matching, by_name: dict[str, Link]) -> None:
    """In a numbered stack whose layers moved, match the rest by their neighbours' offsets."""
    shifts: dict[str, dict[int, int]] = defaultdict(dict)
    for name, link in matching.links.items():
        new, old = stack_position(name), stack_position(link.source)
        if new and old and link.confirmed and link.basis != "rule":
            shifts[new[0]][new[1]] = old[1] - new[1]
    moved = {stack: sorted(known.items()) for stack, known in shifts.items() if any(known.values())}
    if not moved:
        return
    taken = matching.taken() | matching.reserved
    saved = _unique((without_wrappers(name), name) for name in matching.saved)
    unclaimed = {form for n, w in matching.saved.items() if n not in taken for form in forms(w)}
    for name, weight in matching.live.items():
        position = stack_position(name)
        if name in matching.links or position is None or position[0] not in moved:
            continue
        stack, index, rest = position
        at = bisect_left(moved[stack], (index,))
        around = {shift for _, shift in moved[stack][max(at - 1, 0) : at + 1]}
        options = {saved.get(without_wrappers(f"{stack}{index + s}{rest}"), "") for s in around}
        options = options - taken - {""}
        same = {source for source in options if has_values_of(weight, matching.saved[source])}
        settled = options if len(around) == 1 else set()
        if settled and (
            same or around == {0} or weight.shape != matching.saved[min(options)].shape
        ):
            (source,) = settled
            basis: Basis = "name" if around == {0} else "neighbours"
            matching.links[name] = Link((source,), basis, confirmed=bool(same))
            taken.add(source)
        elif options or unclaimed.intersection(forms(weight)[:1]):
            matching.ambiguous.add(name)
        else:
            by_name.pop(name, None)


def _mark_copies(matching: Matching) -> None:
    """Of tensors with one source, mark all as copies but the original.

    That is one that trains if any does, then one that kept the name, then the first.
    """
    seen: set[str] = set()
    order = {name: position for position, name in enumerate(matching.live)}

    def rank(name: str) -> tuple[bool, bool, int]:
        return matching.live[name].frozen, matching.links[name].basis != "name", order[name]

    for link in map(matching.links.__getitem__, sorted(matching.links, key=rank)):
        if not link.copy:
            link.copy = link.source in seen
            seen.add(link.source)
