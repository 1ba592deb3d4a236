"""Refuse a model whose parameters and optimizer state lie in another library's flat buffers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ..schema.errors import InvalidArgumentError

_DEEPSPEED = (
    "Save and load with the engine's save_checkpoint and load_checkpoint. resilient_optim reads "
    "those files, into a model that is not under DeepSpeed."
)
_FSDP1 = (
    "was flattened by FullyShardedDataParallel, so it and its state are slices of a flat buffer",
    "Use torch.distributed.fsdp.fully_shard (FSDP2), or save with torch.distributed.checkpoint, "
    "whose files resilient_optim reads.",
)
_MARKS = {
    "ds_id": ("is partitioned by DeepSpeed's ZeRO-3, which keeps its values and state", _DEEPSPEED),
    "_hp_mapping": ("is stepped by DeepSpeed, in a flat copy that has its state", _DEEPSPEED),
    "_fsdp_flattened": _FSDP1,
    "_is_flat_param": _FSDP1,
}
"""The attributes that these libraries give a parameter, with the cause and the way out."""


def refuse_flattened(tensors: Iterable[tuple[str, Tensor]]) -> None:
    for name, tensor in tensors:
        if marks := _MARKS.keys() & vars(tensor).keys():
            cause, advice = _MARKS[min(marks)]
            raise InvalidArgumentError(f"{name} {cause}. Nothing was saved or changed. {advice}")


def refuse_emptied(optimizer: Any) -> None:
    """Between steps, ZeRO-3 leaves the optimizer's groups empty, and its state under no name."""
    state = getattr(optimizer, "state", None) or ()
    params = [
        param for group in getattr(optimizer, "param_groups", ()) for param in group["params"]
    ]
    if not params and any(isinstance(key, Tensor) for key in state):
        raise InvalidArgumentError(
            f"{type(optimizer).__name__} has state but no parameters, as under DeepSpeed's ZeRO-3. "
            f"Nothing was saved or changed. {_DEEPSPEED}"
        )
    refuse_flattened(("A parameter", param) for param in params)
