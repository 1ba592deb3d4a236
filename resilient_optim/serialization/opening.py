"""Open the checkpoint, run or other tool's file at a location that a user gave."""

from __future__ import annotations

import warnings
from typing import Any

from ..schema.errors import CorruptCheckpointError, ResilientOptimWarning
from ..schema.snapshot import Snapshot
from ..schema.text import printable
from .format.filenames import SHARD_NAME, STEP_NAME, numbered_folders
from .format.manifest import MANIFEST, NewerFormatError
from .format.reader import Checkpoint
from .store import ListingUnsupportedError, Location, StorageOptions, Store, open_store


def locate(url: Location, storage_options: StorageOptions = None) -> Store:
    """The directory at a location. The path of a manifest means the directory that holds it."""
    store = open_store(url, storage_options)
    return store.parent() if store.name == MANIFEST else store


def open_checkpoint(url: Location, storage_options: StorageOptions = None) -> Checkpoint | None:
    """Our own checkpoint at a location, or the newest of the run there. None if it has neither."""
    store = locate(url, storage_options)
    try:
        return Checkpoint(store)
    except FileNotFoundError:
        pass
    try:
        names = [entry.name for entry in store.entries()]
    except ListingUnsupportedError:
        return None
    if any(map(STEP_NAME.fullmatch, names)) and (checkpoint := _open_newest(store)):
        return checkpoint
    _refuse_uncommitted(store, names)
    return open_numbered(store, names)


def open_numbered(store: Store, names: list[str]) -> Checkpoint | None:
    """Our newest checkpoint among `checkpoint-N` folders; None if a stock trainer's is newer."""
    skipped: list[str] = []
    for _, name in reversed(numbered_folders(names)):
        files = {entry.name for entry in store.child(name).entries()}
        if MANIFEST in files:
            checkpoint = Checkpoint(store.child(name))
            checkpoint.snapshot.notes.append(f"Took {name}, the newest in {store.url}.")
            for text in skipped:
                warnings.warn(printable(text), ResilientOptimWarning, stacklevel=5)
            return checkpoint
        if files & {"optimizer.pt", "optimizer.bin"}:
            break
        skipped.append(f"Skipped {name}, which has no {MANIFEST}.")
    return None


def _open_newest(store: Store) -> Checkpoint | None:
    from .runs.listing import newest_first, scan

    run, skipped = scan(store), []
    for saved in newest_first(run):
        if saved.status == "unsupported":
            raise NewerFormatError(saved.problem)
        if saved.status != "ok":
            skipped.append(f"Skipped step {saved.step}. {saved.problem}")
            continue
        checkpoint = Checkpoint(saved.store)
        checkpoint.snapshot.notes.append(
            f"{store.url} is a run, and step {saved.step} is its newest usable checkpoint."
        )
        for text in skipped:
            warnings.warn(printable(text), ResilientOptimWarning, stacklevel=5)
        return checkpoint
    if run:
        raise CorruptCheckpointError(
            f"The run {store.url} has no usable checkpoint. {' '.join(skipped[:5])} "
            "To open one all the same, give its own directory."
        )
    return None


def _refuse_uncommitted(store: Store, names: list[str]) -> None:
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
