"""AI Toolkit's folder: a file of weights for each save, and the `optimizer.pt` of the last one."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...adapters.names import toolkit_key
from ...schema.errors import UnsupportedFormatError
from ...schema.snapshot import TensorRef, Weight
from ...schema.text import first_few
from ...tensors.refs import MemoryRef, torch_dtype
from .models.model_info import ModelInfo, of_tensors
from .parsing import archives
from .parsing.files import ForeignFile, ForeignFolder

_WEIGHTS = re.compile(r"(?P<name>.+?)(?:_(?P<step>[0-9]{9}))?\.safetensors", re.IGNORECASE)


class ToolkitSave(NamedTuple):
    info: ModelInfo
    step: int | None
    warnings: list[str]


def weights_for(folder: ForeignFolder, optimizer: dict[Any, Any]) -> ToolkitSave | None:
    """The weights that were saved with this `state_dict`. None if the folder is of another kind."""
    saves = _saves(folder)
    if not saves:
        return None
    updates = _updates(optimizer)
    # It numbers a save by the step that has just been taken, counting from 0.
    fitting = [(step, file) for step, file in saves if updates in (step, (step or 0) + 1) and step]
    step, file = (fitting or saves)[-1]
    info = of_tensors(archives.load(file), file.url)
    for name, weight in info.weights.items():
        if name.endswith(".alpha") and not weight.shape:
            info.weights[name] = replace(weight, buffer=True)
    info.notes.append(
        f"The weights are those of {file.name}, in the precision that AI Toolkit saves in. If the "
        "job kept an EMA, they are that average."
    )
    warnings = []
    if file is not saves[-1][1]:
        warnings.append(
            f"optimizer.pt has made {updates} steps, so it goes with {file.name}, and not with "
            f"the later {saves[-1][1].name}."
        )
    elif step is not None and updates is not None and updates > step + 1:
        warnings.append(
            f"optimizer.pt has made {updates} steps, but the last weights in {folder.url} are of "
            f"step {step}. Later ones seem to be missing."
        )
    return ToolkitSave(info, step, warnings)


def _saves(folder: ForeignFolder) -> list[tuple[int | None, ForeignFile]]:
    """One job's files by step. The one at the end of training has no number in its name."""
    jobs: dict[str, list[tuple[int | None, ForeignFile]]] = {}
    own = [f"{folder.store.name}_LoRA", folder.store.name]
    matches = [match for match in map(_WEIGHTS.fullmatch, folder.names()) if match]
    names = {match["name"] for match in matches if match["step"]}
    for match in matches:
        if (match["name"] in (*names, *own) or len(matches) == 1) and (f := folder.file(match[0])):
            step = int(match["step"]) if match["step"] else _recorded_step(f)
            if step is not None or match["name"] in (*names, *own):
                jobs.setdefault(match["name"], []).append((step, f))
    chosen = [name for name in own if name in jobs][:1] or list(jobs)
    if len(chosen) > 1:
        raise UnsupportedFormatError(
            f"{folder.url} has those of several jobs, {first_few(chosen, 4)}. Move the others."
        )
    return sorted(jobs[chosen[0]], key=lambda save: (save[0] is None, save[0])) if chosen else []


def _recorded_step(file: ForeignFile) -> int | None:
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        return int(json.loads(archives.load(file).metadata["training_info"])["step"])
    return None


def _updates(optimizer: dict[Any, Any]) -> int | None:
    with suppress(AttributeError, KeyError, TypeError, ValueError, RuntimeError, StopIteration):
        step = next(iter(optimizer["state"].values()))["step"]
        return int(step.read() if isinstance(step, TensorRef) else step)
    return None


def with_live_spelling(saved: ModelInfo, live: ModelInfo) -> ModelInfo:
    """For newer models it saves `a$$b.lora_down.weight` under PEFT's `a.b.lora_A.weight`.

    It then saves no `alpha`, which it has set to the rank.
    """
    names = {}
    for name in live.weights:
        key = toolkit_key(name)
        names[key] = names[re.sub(r"^transformer\.", "diffusion_model.", key)] = name
    info = saved.renamed({key: names[key] for key in names if key not in live.weights})
    for name in [name for name in info.weights if name not in saved.weights]:
        alpha = name.removesuffix("lora_down.weight") + "alpha"
        if alpha in live.weights and alpha not in info.weights:
            dtype = live.weights[alpha].dtype
            rank = torch.tensor(info.weights[name].shape[0], dtype=torch_dtype(dtype), device="cpu")
            info.weights[alpha] = Weight((), dtype, {"": MemoryRef(rank)}, buffer=True)
    return info
