"""Check a Trainer's checkpoint before anything is loaded, and fetch what it opens by path."""

from __future__ import annotations

import json
import os
import re
from typing import Any

from ..schema.errors import CheckpointNotFoundError, CorruptCheckpointError
from ..serialization.format.manifest import MANIFEST
from ..serialization.format.reader import Checkpoint
from ..serialization.opening import open_snapshot
from ..serialization.runs.trainer_folders import TRAINER_STATE, copy_paths
from ..serialization.store import Store
from ..serialization.store.syscalls import when_free
from . import folders
from .folders import TrainerFolder

STATE_EXTRA = "trainer_state"
STOCK_FILES = ("optimizer.pt", "optimizer.bin", "scheduler.pt", "scaler.pt", "rng_state.pth")
_DEEPSPEED = re.compile(r"global_step[0-9]+(_universal)?")
_STOCK_OPTIMIZER = re.compile(rf"optimizer\.pt|optimizer\.bin|optimizer_0|{_DEEPSPEED.pattern}")
"""What the stock Trainer writes: unsharded, under FSDP whole or sharded, and under DeepSpeed."""
_GENERATORS = re.compile(r"rng_state(_[0-9]+)?\.pth")


def find(place: TrainerFolder) -> TrainerFolder:
    """The checkpoint that a location means, with all that a resume needs, or an error."""
    if not place.saved and (run := place.checkpoints()):
        place = folders.newest(run) or place
    if place.saved:
        _refuse_overwritten(place)
        return place
    if not place.has(TRAINER_STATE) or place.has(folders.UNFINISHED):
        raise CheckpointNotFoundError(f"There is no finished checkpoint at {place.store.url}.")
    names = [entry.name for entry in place.store.entries()]
    if not any(map(_STOCK_OPTIMIZER.fullmatch, names)):
        raise _incomplete(place, "optimizer state, neither a manifest.json nor an optimizer.pt")
    if not (place.has("scheduler.pt") or any(map(_DEEPSPEED.fullmatch, names))):
        raise _incomplete(place, "scheduler.pt")
    return place


def _refuse_overwritten(place: TrainerFolder) -> None:
    """Refuse a folder in which a stock Trainer has saved over our older checkpoint."""
    times = {entry.name: entry.modified or 0 for entry in place.store.entries()}
    for name in STOCK_FILES[:3]:  # a sharded mode's optimizer is a folder, which has no time
        if times.get(name, 0) > times.get(MANIFEST, 0):
            raise CorruptCheckpointError(
                f"{place.store.url} holds the checkpoints of two runs: ours, and a stock "
                f"Trainer's that was written later. Nothing was changed. Remove {name} and the "
                f"other's files to resume ours, or {MANIFEST} and its shards to resume the other."
            )


def _incomplete(place: TrainerFolder, what: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{place.store.url} has no {what}, so the run cannot go on as it was. Nothing was changed. "
        "Name another checkpoint, or pass the checkpoint_url that it was saved with. To start a "
        "new run from its weights, load them with from_pretrained and do not resume."
    )


def has_scheduler(source: TrainerFolder) -> bool:
    """False if DeepSpeed's config chose one of its own schedules, which only DeepSpeed can run."""
    if source.saved or source.has("scheduler.pt"):
        return True
    return "scheduler" in open_snapshot(source.url, source.options).extras


def stage(source: TrainerFolder, stand_in: TrainerFolder) -> dict[str, Any]:
    """Return the Trainer's state. The stock Trainer's generators are copied to `stand_in`."""
    extra = Checkpoint(source.store).snapshot.extras.get(STATE_EXTRA) if source.saved else None
    text = extra.load() if extra else source.trainer_state()
    if text is None:
        raise _incomplete(source, f"readable {TRAINER_STATE}")
    if not source.saved:
        names = (entry.name for entry in source.store.entries())
        copy_paths(source.store, stand_in.store, filter(_GENERATORS.fullmatch, names))
    return json.loads(text)


def fetch_model(source: Store, local: TrainerFolder) -> None:
    """Bring a checkpoint's model files here, whole or not at all, unless the folder exists."""
    if os.path.isdir(local.url) or not source.entries():
        return
    partial = local.store.parent().child(f"fetching-{local.store.name}")
    folders.copy_model_files(source, partial)
    when_free(os.rename, partial.url, local.url)
