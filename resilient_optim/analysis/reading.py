"""Open a checkpoint whose tensors are going to be read."""

from __future__ import annotations

from typing import Any

from ..containers.coding import check_layout
from ..schema.errors import UnsupportedFormatError
from ..schema.snapshot import Snapshot
from ..serialization.opening import open_snapshot
from ..serialization.store import Location, StorageOptions


def checked(snapshot: Snapshot) -> Snapshot:
    """Refuse slots whose parts are not as declared, since kernels do not check sizes."""
    for optimizer in snapshot.optimizers.values():
        for name, state in optimizer.params.items():
            for slot, held in state.slots.items():
                check_layout(held, f"{name}/{slot} in {snapshot.source}")
    return snapshot


def open_input(url: Location, storage_options: StorageOptions, model: Any) -> Snapshot:
    """The state to make a new checkpoint from, with other tools' known faults mended."""
    snapshot = open_snapshot(url, storage_options, model=model, repair=True)
    if not snapshot.optimizers:
        raise UnsupportedFormatError(
            f"{snapshot.source} holds only a model's weights, and no optimizer state."
        )
    return checked(snapshot)
