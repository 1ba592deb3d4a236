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
STAGES = "stages"
"""The key there of how many sets of ranks held different parameters, if more than one did."""
_RANK_KEY = re.compile(r"rank-([0-9]{1,9})/((?:extras|runtime)/.*)", re.DOTALL)
_RNG, MODULES = "runtime/rng", "runtime/modules"


class RankInfo(NamedTuple):
    """This process's rank in a process group, and the group's size."""

    rank: int
    size: int


SINGLE_PROCESS = RankInfo(0, 1)


def all_extras(snapshot: Snapshot) -> dict[str, Extra]:
    extras = {f"extras/{name}": extra for name, extra in snapshot.extras.items()}
    return extras | {f"runtime/{name}": extra for name, extra in snapshot.runtime.items()}


def rank_key(name: str) -> tuple[int, str]:
    """The rank that a name in `runtime` is of, and its key in that rank's `all_extras`."""
    match = _RANK_KEY.fullmatch(name)
    return (int(match[1]), match[2]) if match else (0, f"runtime/{name}")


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
    versions = {f"extras/{name}": {0: extra} for name, extra in saved.extras.items()}
    for name, extra in saved.runtime.items():
        rank, key = rank_key(name)
        versions.setdefault(key, {})[rank] = extra
    found = {key: each[0] for key, each in versions.items() if 0 in each}
    own = {key: each[rank_info.rank] for key, each in versions.items() if rank_info.rank in each}
    left, differing = set(), {key for key, each in versions.items() if len(each) > 1}
    if MODULES in versions and saved.metadata.get(STAGES):
        # Each stage has its own modules, and they may be divided otherwise now.
        each = [*reversed(versions[MODULES].values()), *filter(None, [own.get(MODULES)])]
        own[MODULES] = found[MODULES] = replace(
            each[0], load=lambda: {k: v for extra in each for k, v in extra.load().items()}
        )
        differing.discard(MODULES)
    if size == rank_info.size:
        found |= own
    else:
        found = {key: each[min(each)] for key, each in versions.items()} | found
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
