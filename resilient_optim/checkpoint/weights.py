"""`read_weights`: a checkpoint's model tensors, with no optimizer."""

from __future__ import annotations

from torch import Tensor

from ..schema.errors import CheckpointNotFoundError
from ..serialization.opening import open_snapshot
from ..serialization.store import Location, StorageOptions
from ..tensors.refs import read_owned


def read_weights(url: Location, *, storage_options: StorageOptions = None) -> dict[str, Tensor]:
    """A checkpoint's parameters and buffers, verified, for `model.load_state_dict`.

    This needs no optimizer, and works where the optimizer's state has been pruned. Tied names
    share one tensor, and a quantised weight comes as its inner tensors.
    """
    snapshot = open_snapshot(url, storage_options)
    tensors: dict[str, Tensor] = {}
    for name, weight in snapshot.weights.items():
        for part, ref in weight.parts.items():
            keys = (f"{known}.{part}" if part else known for known in (name, *weight.aliases))
            tensors |= dict.fromkeys(keys, read_owned(ref))
    if not tensors:
        raise CheckpointNotFoundError(
            f"{snapshot.source} holds no weights: it was saved without a model, or with "
            "weights=False."
        )
    return tensors
