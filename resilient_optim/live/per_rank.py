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
_RANK_KEY = re.compile(r"rank-([0-9]{1,9})/((?:extras|runtime)/.*)", re.DOTALL)
_RNG = "runtime/rng"


class RankInfo(NamedTuple):
    """This process's rank in a process group, and the group's size."""

    rank: int
    size: int


SINGLE_PROCESS = RankInfo(0, 1)


def all_extras(snapshot: Snapshot) -> dict[str, Extra]:
    extras = {f"extras/{name}": extra for name, extra in snapshot.extras.items()}
    return extras | {f"runtime/{name}": extra for name, extra in snapshot.runtime.items()}


def as_saved_by(rank: int, snapshot: Snapshot, differing: Container[str]) -> Snapshot:
    """The snapshot that one rank writes.

    `differing` has the keys of `all_extras` whose values are not the same as on the first rank.
    """
    if rank == 0:
        return snapshot
    own = {f"rank-{rank}/{k}": e for k, e in all_extras(snapshot).items() if k in differing}
    return replace(snapshot, extras={}, runtime=own)


def for_rank(
    rank_info: RankInfo, saved: Snapshot, wanted: Container[str]
) -> tuple[Snapshot, set[str], Report]:
    """The snapshot with this rank's extras, the names of those that cannot be used, and remarks."""
    size, remarks = saved.metadata.get(RANKS, 1), Report()
    if type(size) is not int or (size == 1 and (rank_info == SINGLE_PROCESS or not saved.runtime)):
        return saved, set(), remarks
    rank_keys = {name: match for name in saved.runtime if (match := _RANK_KEY.fullmatch(name))}
    runtime = {name: extra for name, extra in saved.runtime.items() if name not in rank_keys}
    found = all_extras(replace(saved, runtime=runtime))
    own = {
        m[2]: saved.runtime[name] for name, m in rank_keys.items() if int(m[1]) == rank_info.rank
    }
    left = set()
    if size == rank_info.size:
        found |= own
    else:
        differing = {match[2] for match in rank_keys.values()}
        verb = "loads" if rank_info.size == 1 else "load"
        change = f"{plural(size, 'rank')} saved this, and {rank_info.size} {verb} it"
        remarks.notes.append(f"{change}, so training will not repeat the original run exactly.")
        found |= {key: extra for key, extra in own.items() if key == _RNG}
        if rank_info.size > size and (size == 1 or _RNG in differing):
            remarks.notes.append(f"The ranks from {size} on keep their own random generators.")
            if rank_info.rank >= size:
                found.pop(_RNG, None)
        for key in sorted((differing - {_RNG}) & found.keys()):
            kind, _, name = key.partition("/")
            if kind == "extras" and found[key].stateful:
                del found[key]
                left.add(name)
                fate = "stays as it is here" if name in wanted else "is left unused"
            else:
                fate = "is the first rank's everywhere"
            text = f"{change}. {kind}[{name!r}] differed from rank to rank, and {fate}."
            remarks.warnings.append(text)
    extras, runtime = (
        {key.removeprefix(kind): extra for key, extra in found.items() if key.startswith(kind)}
        for kind in ("extras/", "runtime/")
    )
    return replace(saved, extras=extras, runtime=runtime), left, remarks
