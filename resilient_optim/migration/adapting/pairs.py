"""Pair the model's adapters with the saved ones: by their weights, and then by their tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ...adapters.names import is_original, parse
from ...schema.adapters import AdaptedWeight
from ..matching.links import Link, Matching
from ..names import in_base, without_wrappers

Pair = tuple[AdaptedWeight, AdaptedWeight]
"""A saved adapter and the model's."""


def _by_place(adapters: list[AdaptedWeight]) -> dict[tuple[str, str], list[AdaptedWeight]]:
    places = defaultdict(list)
    for each in adapters:
        if each.target and each.kind not in ("copy", "other"):
            places[in_base(each.target), each.kind].append(each)
    return places


def name_by_targets(matching: Matching) -> None:
    """Say what names alone cannot: a tensor's name does not show which parameter it adapts, in a
    module with several, nor that a trained copy is the weight of a model without adapters.
    """
    olds, news = _by_place(matching.saved_adapters), _by_place(matching.live_adapters)
    plain = {in_base(name): name for name in matching.live if not parse(name)} if olds else {}
    for place, held in olds.items():
        partners = news.get(place, [])
        for old in held:
            named = [new for new in partners if new.name == old.name]
            if len(named) > 1 or sum(other.name == old.name for other in held) > 1:
                continue  # without the base, the parameters of one module cannot be told apart
            if found := named or (partners if len(partners) == len(held) == 1 else []):
                for role in old.tensors.keys() & found[0].tensors.keys():
                    name, source = found[0].tensors[role], old.tensors[role]
                    renamed = not named and without_wrappers(name) != without_wrappers(source)
                    matching.named[name] = Link((source,), "adapter" if renamed else "name")
            elif old.experts and place[0] in plain:
                matching.unnamed.update(old.tensors.values())
    copies = [old for old in matching.saved_adapters if old.kind == "copy" and old.active]
    plain = {in_base(name): name for name in matching.live if not parse(name)} if copies else {}
    copied = {in_base(new.target or "") for new in matching.live_adapters if new.kind == "copy"}
    for old in copies:
        if (target := in_base(old.target or "")) in plain and target not in copied:
            matching.named[plain[target]] = Link((old.tensors["copy"],), "adapter")
            if old.base and all(map(is_original, (old.base, *matching.saved[old.base].aliases))):
                matching.unnamed.add(old.base)


def pairs_of(matching: Matching) -> Iterator[Pair]:
    """The adapters whose first tensors are linked."""
    olds = {(r, n): old for old in matching.saved_adapters[::-1] for r, n in old.tensors.items()}
    seen: set[str] = set()
    for new in matching.live_adapters:
        links = ((r, matching.links.get(n)) for r, n in new.tensors.items() if r != "alpha")
        found = (olds.get((role, link.source)) for role, link in links if link)
        if (old := next(filter(None, found), None)) and seen.isdisjoint(new.tensors.values()):
            seen.update(new.tensors.values())
            yield old, new
