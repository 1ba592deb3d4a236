"""The metrics that a run recorded: with each checkpoint, and in a Transformers Trainer's log."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..schema.records import MALFORMED
from ..schema.snapshot import Snapshot
from ..serialization.format.manifest import MAX_BYTES
from ..serialization.runs.listing import METRICS, CheckpointInfo
from ..serialization.runs.trainer_folders import TRAINER_STATE
from ..serialization.store import Store

_LARGEST = 1e300


def recorded_metrics(
    snapshot: Snapshot, folder: Store, run: list[CheckpointInfo], notes: list[str]
) -> dict[str, list[tuple[int, float | None]]]:
    """Each metric's steps and values, ascending. A value that is not finite is None."""
    records: list[tuple[Any, Any]] = [(saved.step, saved.metrics) for saved in run]
    records.append((snapshot.step, snapshot.metadata.get(METRICS)))
    try:
        records += _trainer_log(snapshot, folder)
    except MALFORMED:
        notes.append("The Trainer's log cannot be read, so its metrics are not drawn.")
    series: dict[str, dict[int, float | None]] = {}
    for step, record in records:
        if type(step) is int and abs(step) < _LARGEST and isinstance(record, dict):
            for name, value in record.items():
                if name != "step" and (value is None or type(value) in (int, float)):
                    finite = value is not None and abs(value) < _LARGEST
                    series.setdefault(name, {})[step] = float(value) if finite else None
    return {name: sorted(values.items()) for name, values in series.items()}


def _trainer_log(snapshot: Snapshot, folder: Store) -> Iterator[tuple[Any, Any]]:
    text = extra.load() if (extra := snapshot.extras.get("trainer_state")) else None
    if not isinstance(text, str):
        text = None
        folder = folder.parent() if folder.name == "optimizer.pt" else folder
        with suppress(FileNotFoundError):
            text = folder.read(TRAINER_STATE, MAX_BYTES)
    for record in json.loads(text)["log_history"] if text else ():
        yield record.get("step"), record
