"""What the three libraries share under FSDP2: which modes are served, and loading weights alone."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ..live.model import LiveModel, inner_tensors
from ..live.placement import local_rows, read_region
from ..migration.names import strip_wrappers
from ..schema.errors import InvalidArgumentError, MismatchError
from ..schema.snapshot import Snapshot
from ..tensors.portable import from_portable
from ..tensors.regions import is_distributed, local_of, region_of


def is_sharded(model: nn.Module) -> bool:
    return any(map(is_distributed, model.parameters()))


def is_fsdp2(accelerator: Any) -> bool:
    return getattr(accelerator, "is_fsdp2", False)  # new in Accelerate 1.6


def require_fsdp2() -> None:
    import accelerate

    if not hasattr(accelerate.Accelerator, "is_fsdp2"):
        raise InvalidArgumentError(
            f"Sharding needs FSDP2, which Accelerate {accelerate.__version__} does not have. "
            "Install Accelerate 1.6 or later."
        )


def unsupported(mode: str, use_fsdp2: str, stock: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{mode} keeps the parameters in a layout of its own, which only its own code can step "
        f"and save. Use FSDP2: {use_fsdp2}. To stay with {mode}, use {stock}."
    )


def refuse_other_modes(accelerator: Any, use_fsdp2: str, stock: str) -> None:
    """Of Accelerate's ways to shard a model, only FSDP2 gives DTensors."""
    modes = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "FSDP": "FSDP1"}
    if (mode := modes.get(accelerator.distributed_type.value)) and not is_fsdp2(accelerator):
        if mode == "FSDP1":
            require_fsdp2()
        resumes = "" if mode == "Megatron-LM" else f", which resumes {mode}'s checkpoints too"
        raise unsupported(mode, use_fsdp2 + resumes, stock)


def load_weights(saved: Snapshot, model: nn.Module, *, strict: bool = True) -> None:
    """Fill an unedited model, each rank with its own shards. Optimizers and generators stay."""
    live = LiveModel(model)
    weights = {
        strip_wrappers(name): weight
        for first, weight in saved.weights.items()
        for name in (first, *weight.aliases)
    }
    problems, pairs = [], []
    for name, tensor in live.tensors.items():
        parts, inner = weights[name].parts if name in weights else {}, inner_tensors(tensor)
        shapes = {part: tuple(ref.shape) for part, ref in parts.items()}
        if shapes == {part: tuple(each.shape) for part, each in inner.items()}:
            pairs += [(parts[part], each) for part, each in inner.items()]
        elif parts:
            problems.append(f"{name}  saved {weights[name].shape}, model has {tuple(tensor.shape)}")
        elif strict and tensor.requires_grad:
            problems.append(f"{name}  not saved")
    if problems:
        advice = "Nothing was changed. Build the model as it was when saved."
        raise MismatchError(f"The model does not match {saved.source}.", problems, advice)
    read = [(read_region(ref, region_of(tensor)), tensor) for ref, tensor in pairs]
    states = from_portable(saved.runtime["modules"].load()) if "modules" in saved.runtime else {}
    for name, module in live.module_states().items():
        if name in states:
            module.load_state_dict(states[name])
    with torch.no_grad():
        for ref, tensor in read:
            local_of(tensor).copy_(local_rows(ref, region_of(tensor)))
