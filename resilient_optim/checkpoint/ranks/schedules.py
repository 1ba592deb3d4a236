"""One scheduler's state from those of the stages, with its lists in the order of the joined groups.

A load then divides it by the parameters' names, as it does after any regrouping. States are in
their JSON form here, since they travel between the ranks.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from ...schema.plain import to_json
from ...schema.snapshot import Snapshot
from ...serialization.format.document import FlatSnapshot, JsonTensor

Places = Mapping[int, Sequence[int]]
"""By stage, where each of its groups is among the joined ones."""


class _NotJoinableError(Exception):
    """The schedulers differ in more than their lists by group, so each rank keeps its own."""


def _refuse(*_: object) -> NoReturn:
    raise _NotJoinableError


def own_schedulers(snapshot: Snapshot) -> dict[str, Any]:
    """By name: the optimizer's key, the class and the state."""
    found = {}
    for name, extra in snapshot.extras.items():
        if extra.optimizer:
            with suppress(_NotJoinableError):
                found[name] = [extra.optimizer, extra.type, to_json(extra.load(), _refuse)]
    return found


def joined_schedulers(
    ranks: Sequence[Mapping[str, Any]], stages: Sequence[int], places: Mapping[str, Places]
) -> dict[str, Any]:
    """The states of those that can be joined, from each rank's `own_schedulers`."""
    joined = {}
    for name, (key, kind, _) in ranks[0].items():
        own, at = [each.get(name) for each in ranks], places[key]
        fits = (
            held == own[first] and held[:2] == [key, kind] and first in at
            if held
            else not (own[first] or at.get(first))
            for held, first in zip(own, stages, strict=True)
        )
        if all(fits):
            with suppress(_NotJoinableError):
                joined[name] = _joined({i: held[2] for i in at if (held := own[i])}, at)
    return joined


def _joined(values: Mapping[int, Any], places: Places) -> Any:
    one, *others = each = list(values.values())
    equal = all(other == one for other in others)
    if all(isinstance(value, dict) and "$" not in value for value in each):
        if all(other.keys() == one.keys() for other in others):
            return {k: _joined({i: v[k] for i, v in values.items()}, places) for k in one}
    elif all(isinstance(value, list) for value in each):
        if one and all(isinstance(member, dict) and "last_epoch" in member for member in one):
            if all(len(other) == len(one) for other in others):  # schedulers inside this one
                inner = ({i: v[at] for i, v in values.items()} for at in range(len(one)))
                return [_joined(members, places) for members in inner]
        elif all(len(value) == len(places[i]) for i, value in values.items()):
            milestones = equal and all(type(member) is int for member in one)
            return one if milestones else _by_group(values, places)
    return one if equal else _refuse()


def _by_group(values: Mapping[int, list[Any]], places: Places) -> list[Any]:
    found: dict[int, Any] = {}
    for stage, members in values.items():
        for at, member in zip(places[stage], members, strict=True):
            if found.setdefault(at, member) != member:
                _refuse()
    return [found[at] for at in sorted(found)]


def put_schedulers(flat: FlatSnapshot, joined: Mapping[str, Any], rank: int) -> None:
    """The first rank writes the joined states, and the others none."""
    for name, state in joined.items():
        if rank == 0:
            flat.sections["extras"][flat.document["extras"][name]["text"]] = JsonTensor(state)
        elif own := flat.document["runtime"].pop(f"rank-{rank}/extras/{name}", None):
            del flat.sections["extras"][own["text"]]
