"""What `save_pretrained` would put into a Trainer's checkpoint, apart from the weights."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any

import torch

_WEIGHTS = ("model.safetensors*", "pytorch_model.bin*", "adapter_model.*")


def has_weights(folder: str) -> bool:
    return any(next(Path(folder).glob(pattern), None) for pattern in _WEIGHTS)


def _model(trainer: Any) -> Any:
    return trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)


def _adapters(model: Any) -> dict[str, Any]:
    """The configs by name, of a model whose `save_pretrained` writes only its adapters."""
    wrapped = hasattr(model, "get_base_model") or getattr(model, "_hf_peft_config_loaded", False)
    return getattr(model, "peft_config", {}) if wrapped else {}


def adapter_keys(trainer: Any) -> list[str]:
    """The keys that PEFT's files would have. No tensor is gathered."""
    model = _model(trainer)
    if not (names := _adapters(model)):
        return []
    from peft import get_peft_model_state_dict

    return [key for name in names for key in get_peft_model_state_dict(model, adapter_name=name)]


def save(trainer: Any, folder: str) -> None:
    """Write the configs, the tokenizer and the training arguments."""
    model = _model(trainer)
    os.makedirs(folder, exist_ok=True)
    stale = [file for pattern in _WEIGHTS for file in Path(folder).glob(pattern)]
    for file in stale:  # of an earlier run that had this step
        file.unlink()
    if adapters := _adapters(model):
        for name, config in adapters.items():
            config.save_pretrained(folder if name == "default" else os.path.join(folder, name))
    elif hasattr(model, "save_pretrained") and hasattr(model, "config"):
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
        config.dtype = model.dtype
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
    if processor := trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None):
        processor.save_pretrained(folder)
    torch.save(trainer.args, os.path.join(folder, "training_args.bin"))
