"""`read_weights`: a checkpoint's model tensors, with no optimizer."""

from __future__ import annotations

from torch import Tensor

from ..migration.schedule_free import with_averaged_weights
from ..schema.errors import CheckpointNotFoundError, CorruptCheckpointError, warn
from ..schema.text import first_few
from ..serialization.opening import open_snapshot, passing_over_damage
from ..serialization.store import Location, StorageOptions
from ..tensors.devices import host_by_default
from ..tensors.refs import read_owned


@passing_over_damage
@host_by_default()
def read_weights(
    url: Location,
    *,
    skip_damaged: bool = False,
    storage_options: StorageOptions = None,
    averaged: bool = True,
) -> dict[str, Tensor]:
    """A checkpoint's parameters and buffers, verified, for `model.load_state_dict`.

    This needs no optimizer, and works where the optimizer's state has been pruned. Tied names
    share one tensor, and a quantised weight comes as its inner tensors. `skip_damaged` leaves out
    the tensors that fail their checksums, and names them in a warning. Of a schedule-free run it
    gives the averaged weights, to evaluate with; `averaged=False` gives them as they were saved.
    """
    snapshot = open_snapshot(url, storage_options)
    snapshot = with_averaged_weights(snapshot) if averaged else snapshot
    tensors: dict[str, Tensor] = {}
    damaged: dict[str, CorruptCheckpointError] = {}
    for name, weight in snapshot.weights.items():
        for part, ref in weight.parts.items():
            keys = (f"{known}.{part}" if part else known for known in (name, *weight.aliases))
            try:
                tensors |= dict.fromkeys(keys, read_owned(ref))
            except CorruptCheckpointError as error:
                if not skip_damaged:
                    raise
                damaged[name] = error
    if damaged and not tensors:
        raise next(iter(damaged.values()))
    if damaged:
        warn(f"Left out of {snapshot.source}, as damaged: {first_few(damaged, 10)}.")
    if not tensors:
        raise CheckpointNotFoundError(
            f"{snapshot.source} holds no weights: it was saved without a model, or with "
            "weights=False."
        )
    return tensors
