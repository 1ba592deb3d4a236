"""Which tensors of a PEFT model a checkpoint must hold. The frozen base comes from elsewhere."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from safetensors import safe_open
from torch import nn
from torch.optim import Optimizer

from ..adapters.names import FILE
from ..live.training_state import TrainingState
from ..migration.names import without_adapter_name


def weights_to_save(
    optimizer: Optimizer, model: nn.Module, folder: str, keys: Collection[str] = ()
) -> bool | set[str]:
    """All of them, unless `save_pretrained` has just put only adapters into `folder`.

    Then: what it put there, such as resized embeddings, what is or was trained, and the buffers.
    `keys` are those that it would put there, where it was not called.
    """
    files = [*Path(folder).glob(FILE), *Path(folder).glob(f"*/{FILE}")]
    if not files and not keys:
        return True
    in_files = set(map(without_adapter_name, keys))
    for path in files:
        with safe_open(path, "pt") as file:
            in_files.update(map(without_adapter_name, file.keys()))
    snapshot = TrainingState(optimizer, model).capture_optimizers()
    states = (state for held in snapshot.optimizers.values() for state in held.params.items())
    return {name for name, state in states if state.slots} | {
        name
        for name, weight in snapshot.weights.items()
        if weight.buffer
        or weight.tuned
        or not weight.frozen
        or not in_files.isdisjoint(map(without_adapter_name, (name, *weight.aliases)))
    }
