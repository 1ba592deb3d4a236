"""Refuse a model whose parameters and optimizer state lie in another library's flat buffers."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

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
    "_fsdp_flattened": _FSDP1,
    "_is_flat_param": _FSDP1,
}
"""The attributes that these libraries give a parameter, with the cause and the way out."""


def refuse_flattened(tensors: Iterable[tuple[str, Tensor]]) -> None:
    for name, tensor in tensors:
        if marks := _MARKS.keys() & vars(tensor).keys():
            cause, advice = _MARKS[min(marks)]
            raise InvalidArgumentError(f"{name} {cause}. Nothing was saved or changed. {advice}")


def under_deepspeed(optimizer: Any) -> bool:
    """ZeRO-3 empties an optimizer's groups. DeepSpeed's other modes put copies in them."""
    groups = getattr(optimizer, "param_groups", ())
    params = (param for group in groups for param in group["params"])
    comm = sys.modules.get("deepspeed.comm")
    running = comm is not None and dist.is_initialized() and comm.is_initialized()
    return bool(running and groups) and not any(isinstance(param, nn.Parameter) for param in params)


def refuse_emptied(optimizer: Any) -> None:
    if under_deepspeed(optimizer):
        raise InvalidArgumentError(
            f"DeepSpeed has replaced the parameters in {type(optimizer).__name__} with its own "
            f"copies or partitions of them. Nothing was saved or changed. {_DEEPSPEED}"
        )
    groups = getattr(optimizer, "param_groups", ())
    refuse_flattened(("A parameter", param) for group in groups for param in group["params"])
