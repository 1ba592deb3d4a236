"""Name the optimizers and schedulers that a library keeps in lists, whatever their order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from ..live.training_state import TrainingState
from ..migration.names import without_wrappers
from ..schema.snapshot import SOLE, Snapshot
from ..serialization.opening import open_snapshot
from ..serialization.store import Location, StorageOptions


class NamedObjects(NamedTuple):
    optimizers: dict[str, Optimizer]
    schedulers: dict[str, Any]


def numbered(stem: str, items: Sequence[Any]) -> dict[str, Any]:
    """`stem`, `stem_1`, ...: the names of Accelerate's files, which the importers use too."""
    return {f"{stem}_{index}" if index else stem: item for index, item in enumerate(items)}


def for_saving(optimizers: Sequence[Optimizer], schedulers: Sequence[Any]) -> NamedObjects:
    return NamedObjects(numbered(SOLE, optimizers), numbered("scheduler", schedulers))


def for_loading(
    url: Location,
    optimizers: Sequence[Optimizer],
    schedulers: Sequence[Any],
    model: nn.Module,
    storage_options: StorageOptions,
) -> NamedObjects:
    """Each optimizer under the key of the saved one that had its parameters. Schedulers follow."""
    named = for_saving(optimizers, schedulers)
    if len(optimizers) < 2:
        return named
    training = TrainingState(named.optimizers, model)
    live = training.target().snapshot
    saved = open_snapshot(url, storage_options, model=model, live=live)
    keys = _paired(live, saved)
    taken: dict[str, Any] = {}
    for own, scheduler in named.schedulers.items():
        key = keys.get(training.scheduled(scheduler) or "")
        extras = saved.extras.items()
        theirs = [name for name, extra in extras if key and extra.optimizer == key]
        if own in saved.extras and saved.extras[own].optimizer is None:
            theirs.append(own)  # the file does not say whose it is
        taken[next((n for n in theirs if n not in taken), f"new {own}")] = scheduler
    return NamedObjects({keys[own]: each for own, each in named.optimizers.items()}, taken)


def _paired(live: Snapshot, saved: Snapshot) -> dict[str, str]:
    """Those that share the most names pair off first. After a rename, the position decides."""
    ours, theirs = (
        {key: set(map(without_wrappers, state.params)) for key, state in side.optimizers.items()}
        for side in (live, saved)
    )
    pairs = {(a, b): (len(ours[a] & theirs[b]), a == b) for a in ours for b in theirs}
    keys: dict[str, str] = {}
    for a, b in sorted(pairs, key=pairs.__getitem__, reverse=True):
        if any(pairs[a, b]) and a not in keys and b not in keys.values():
            keys[a] = b
    return {key: keys.get(key, f"new {key}") for key in ours}
