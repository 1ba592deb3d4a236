"""Generators and extras that differ from rank to rank.

A checkpoint has the first rank's in the usual place, and those of another rank, where they differ,
in `runtime` under `rank-<r>/extras/<name>` and `rank-<r>/runtime/<name>`.
"""

from __future__ import annotations

import re
from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

from ..migration.report import Report
from ..schema.snapshot import Extra, Snapshot
from ..schema.text import plural

RANKS = "ranks"
"""The key in a checkpoint's metadata of how many ranks saved it, if more than one did."""
_PERSONAL = re.compile(r"rank-([0-9]{1,9})/((?:extras|runtime)/.*)", re.DOTALL)
_RNG = "runtime/rng"


class Seat(NamedTuple):
    rank: int
    size: int


ALONE = Seat(0, 1)


def all_extras(snapshot: Snapshot) -> dict[str, Extra]:
    extras = {f"extras/{name}": extra for name, extra in snapshot.extras.items()}
    return extras | {f"runtime/{name}": extra for name, extra in snapshot.runtime.items()}


def as_saved_by(rank: int, snapshot: Snapshot, differing: Container[str]) -> Snapshot:
    """`differing` has the keys of `all_extras` under which the first rank holds something else."""
    if rank == 0:
        return snapshot
    own = {f"rank-{rank}/{k}": e for k, e in all_extras(snapshot).items() if k in differing}
    return replace(snapshot, extras={}, runtime=own)


def as_seen_from(
    seat: Seat, saved: Snapshot, wanted: Container[str]
) -> tuple[Snapshot, set[str], Report]:
    """The snapshot with this rank's extras, the names of those that cannot be used, and remarks."""
    size, remarks = saved.metadata.get(RANKS, 1), Report()
    if type(size) is not int or (size == 1 and (seat == ALONE or not saved.runtime)):
        return saved, set(), remarks
    personal = {name: match for name in saved.runtime if (match := _PERSONAL.fullmatch(name))}
    runtime = {name: extra for name, extra in saved.runtime.items() if name not in personal}
    found = all_extras(replace(saved, runtime=runtime))
    own = {m[2]: saved.runtime[name] for name, m in personal.items() if int(m[1]) == seat.rank}
    left = set()
    if size == seat.size:
        found |= own
    else:
        differing = {match[2] for match in personal.values()}
        change = (
            f"{plural(size, 'rank')} saved this, and {seat.size} load{'s' * (seat.size == 1)} it"
        )
        remarks.notes.append(f"{change}, so training will not repeat the original run exactly.")
        found |= {key: extra for key, extra in own.items() if key == _RNG}
        if seat.size > size and (size == 1 or _RNG in differing):
            remarks.notes.append(f"The ranks from {size} on keep their own random generators.")
            if seat.rank >= size:
                found.pop(_RNG, None)
        for key in sorted((differing - {_RNG}) & found.keys()):
            kind, _, name = key.partition("/")
            if kind == "extras" and found[key].stateful:
                del found[key]
                left.add(name)
                fate = "stays as it is here" if name in wanted else ""
            else:
                fate = "is the first rank's everywhere"
            if fate:
                text = f"{change}. {kind}[{name!r}] differed from rank to rank, and {fate}."
                remarks.warnings.append(text)
    extras, runtime = (
        {key.removeprefix(kind): extra for key, extra in found.items() if key.startswith(kind)}
        for kind in ("extras/", "runtime/")
    )
    return replace(saved, extras=extras, runtime=runtime), left, remarks
