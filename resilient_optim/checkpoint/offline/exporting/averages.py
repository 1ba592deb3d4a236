"""`--from EXTRA`: put a saved average of the weights in their place."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ....migration.copies import Copy, Originals, held_in
from ....schema.errors import InvalidArgumentError
from ....schema.snapshot import Snapshot, TensorRef
from ....schema.text import first_few


def averages_in(snapshot: Snapshot, extras: Sequence[str]) -> dict[str, TensorRef]:
    """The averages by their weights' names. `ema.shadow` means one part of the extra `ema`."""
    originals = Originals(snapshot)
    averages: dict[str, TensorRef] = {}
    places: dict[str, str] = {}
    for wanted in extras:
        copies = dict(_copies(originals, wanted))
        # Some averagers save the live model beside its average.
        differing = {at: copy for at, copy in copies.items() if _distance(copy) > 0}
        for place, copy in (differing or dict(list(copies.items())[:1])).items():
            for key, name in _names(copy, place, snapshot).items():
                if places.setdefault(name, place) != place:
                    raise InvalidArgumentError(
                        f"{places[name]!r} and {place!r} in {snapshot.source} both hold a copy of "
                        f"{name}. Pass one of them to --from."
                    )
                averages[name] = copy.held[key].held
    return averages


def _copies(originals: Originals, wanted: str) -> Iterator[tuple[str, Copy]]:
    snapshot, found = originals.snapshot, False
    extras = [name for name in snapshot.extras if f"{wanted}.".startswith(f"{name}.")]
    if not extras:
        raise InvalidArgumentError(
            f"{snapshot.source} has no extra {wanted!r}. It has "
            f"{first_few(map(repr, snapshot.extras), 10) or 'none'}."
        )
    for name in extras:
        for path, held in held_in(snapshot.extras[name].load()):
            for at, copy in originals.copies(path, held).items():
                place = ".".join(str(word) for word in (name, *at) if word != "")
                if copy.readings and f"{place}.".startswith(f"{wanted}."):
                    found = True
                    yield place, copy
    if not found:
        raise InvalidArgumentError(
            f"The extra {wanted!r} in {snapshot.source} holds no copy of the model's weights."
        )


def _distance(copy: Copy) -> float:
    return min(reading.distance for reading in copy.readings)


def _names(copy: Copy, place: str, snapshot: Snapshot) -> dict[object, str]:
    """Which weight each tensor stands for. An average may be nearer to a frozen twin."""
    readings = [reading for reading in copy.readings if reading.related] or copy.readings
    best = min(
        readings,
        key=lambda r: (all(snapshot.weights[name].frozen for name in r.names.values()), r.distance),
    )
    if not best.related and any(reading.names != best.names for reading in readings):
        raise InvalidArgumentError(
            f"Which weights {place!r} in {snapshot.source} is an average of cannot be told. Load "
            "the checkpoint, copy the average into the model, and save that."
        )
    return best.names
