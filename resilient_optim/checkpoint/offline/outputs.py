"""Write a checkpoint that is made from others."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ...schema.snapshot import Snapshot
from ...serialization.format.document import flatten
from ...serialization.store import Location, StorageOptions
from ...serialization.writing.guards import output_folder
from ...serialization.writing.writer import write_checkpoint

_OF_THE_SOURCE = ("stored", "unnamed", "masters")
"""Metadata that describes another tool's file, and would be false of ours."""


def write_output(
    snapshot: Snapshot,
    url: Location,
    *,
    inputs: Iterable[Location],
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Write a snapshot that is read from `inputs` as a checkpoint: all of it, or nothing."""
    store = output_folder(url, inputs=inputs, overwrite=overwrite, storage_options=storage_options)
    metadata = {key: value for key, value in snapshot.metadata.items() if key not in _OF_THE_SOURCE}
    write_checkpoint(store, flatten(replace(snapshot, metadata=metadata)), overwrite=overwrite)
