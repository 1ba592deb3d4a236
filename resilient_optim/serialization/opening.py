"""From a location that a user gave to the snapshot there."""

from __future__ import annotations

import os
from typing import Any

from ..schema.errors import CorruptCheckpointError
from ..schema.snapshot import Snapshot
from .manifest import MANIFEST
from .reader import Checkpoint
from .store import ListingUnsupportedError, Store, open_store
from .writer import SHARD_NAME

Location = str | os.PathLike[str]
StorageOptions = dict[str, Any] | None


def open_checkpoint(url: Location, storage_options: StorageOptions = None) -> Checkpoint | None:
    """Our own checkpoint at a location, or None if something else is there, or nothing."""
    store = open_store(url, storage_options)
    store = store.parent() if store.name == MANIFEST else store
    try:
        return Checkpoint(store)
    except FileNotFoundError:
        _refuse_uncommitted(store)
        return None


def _refuse_uncommitted(store: Store) -> None:
    try:
        names = [entry.name for entry in store.entries()]
    except ListingUnsupportedError:
        return
    if any(map(SHARD_NAME.fullmatch, names)):
        raise CorruptCheckpointError(
            f"{store.url} has shards, but {MANIFEST} is missing: the save never finished, or the "
            "copy is incomplete. Use another checkpoint or copy."
        )


def open_snapshot(
    url: Location,
    storage_options: StorageOptions = None,
    *,
    model: Any = None,
    live: Snapshot | None = None,
    repair: bool = False,
) -> Snapshot:
    """The state at a location, ours or another tool's.

    `model` and `live` help to name state that was saved by position. `repair` mends the known
    faults of other tools' state, for callers that will train on it.
    """
    if checkpoint := open_checkpoint(url, storage_options):
        return checkpoint.snapshot
    from . import foreign

    snapshot = foreign.read(url, storage_options=storage_options, model=model, live=live)
    return foreign.repaired(snapshot) if repair else snapshot
