"""Import the state of the original implementations of our optimizers."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...declarations.form import Coded
from ...declarations.registry import NOTHING, own_class
from ...live.adapters.own import facts_of
from ...migration.names import strip_wrappers
from ...schema.slots import FP32, STEP, STEP_SLOT, Fill, Role, Shape, Slot, Storage
from ...schema.snapshot import SlotState, Snapshot, TensorRef
from ...schema.text import first_few
from ...tensors.portable import from_portable
from ...tensors.refs import reshaped
from ..helpers.adam_mini_blocks import is_decayed
from . import micro_adam
from .parsed import ParsedGroup, ParsedOptimizer, ParsedParam, counter, declared_slots, live_options

Declare = Callable[[ParsedParam, dict[str, Any]], dict[str, Slot]]


def recognise(saved: ParsedOptimizer, live: Snapshot | None) -> bool:
    slots, options = saved.slot_names, saved.option_names
    if "lr_mask" in slots:
        _adopt(saved, "Automagic", live, "ai-toolkit Automagic")
        saved.notes.append("The file lacks min_lr, max_lr and lr_bump: the live ones stay.")
    elif "use_muon" in options and "rank" in options:
        _trion(saved)
        _adopt(saved, "Trion", live)
    elif {"I", "V", "error"} <= slots:
        micro_adam.adopt(saved, live)
    elif {"beta1", "beta2", "name"} <= options and (not slots or "m" in slots):
        _adam_mini(saved)
    elif "accumulator_0" in slots:
        _sm3(saved)
        _adopt(saved, "SM3", live)
    elif {"grad_sum_sq", "s"} <= slots <= {"grad_sum_sq", "s", "x0"} and "k" in saved.shared:
        _count(saved.groups, int(from_portable(saved.shared.pop("k"))))
        _adopt(saved, "MADGRAD", live)
    elif slots - {STEP} == {"exp_avg"} and "betas" in options and "eps" not in options:
        _adopt(saved, "Lion", live, saved.name if saved.name.startswith("bitsandbytes") else "")
    else:
        return False
    return True


def _adopt(saved: ParsedOptimizer, family: str, live: Snapshot | None, name: str = "") -> None:
    """Give the slots the declarations of our class, which has the same names for them."""
    param = nn.Parameter(torch.zeros(1, 1, device="cpu"))
    template = own_class(family)([param])
    defaults = template.defaults | live_options(live, family)
    saved.name, saved.family = name or family, family
    for entry in saved.entries:
        entry.shape = entry.shape or _largest_shape(entry)
    _declare(saved, lambda e, options: template.slots_of(param, _shape(e), defaults | options))


def _declare(saved: ParsedOptimizer, declare: Declare) -> None:
    def describe(entry: ParsedParam, options: dict[str, Any]) -> dict[str, SlotState]:
        declared = {STEP: STEP_SLOT, **declare(entry, options)}
        slots = declared_slots(NOTHING, entry, options)
        for name in declared.keys() & slots.keys():
            slot = declared[name].resolve(_shape(entry))
            if isinstance(ref := entry.values[name], Coded):
                slots[name] = SlotState(replace(slot, storage=ref.storage), ref.parts)
                continue
            ref = counter(int(from_portable(ref))) if name == STEP else reshaped(ref, slot.shape)
            slots[name] = SlotState(replace(slot, storage=Storage("dense", ref.dtype)), {"": ref})
        return slots

    saved.describe, saved.facts = describe, facts_of(own_class(saved.family))


def _shape(entry: ParsedParam) -> Shape:
    return (_largest_shape(entry) or ()) if entry.shape is None else entry.shape


def _largest_shape(entry: ParsedParam) -> Shape | None:
    shapes = (v.shape for v in entry.values.values() if isinstance(v, TensorRef | Coded))
    return max(shapes, key=lambda shape: (len(shape), math.prod(shape)), default=None)


def _count(groups: list[ParsedGroup], steps: int) -> None:
    """The original has one counter where we have one for each parameter."""
    for group in groups:
        group.options["optim_steps"] = steps
        for entry in group.entries:
            if entry.values:
                entry.values.setdefault(STEP, steps)


def _trion(saved: ParsedOptimizer) -> None:
    steps = max(int(group.options.pop("step", 0)) for group in saved.groups)
    for group in saved.groups:
        group.sorted_by_shape = bool(group.options["use_muon"])
        for scratch in ("lowrank_updates", "lowrank_indices"):
            group.options.pop(scratch, None)
        for entry in group.entries:
            entry.values.pop("param_id", None)
        if group.sorted_by_shape and (lacking := sum(not e.values for e in group.entries)):
            saved.notes.append(
                f"{lacking} matrices have no momentum. In a distributed run, the original Trion "
                "saves only those of its own process."
            )
    _count(saved.groups, steps)


def _sm3(saved: ParsedOptimizer) -> None:
    for entry in filter(lambda entry: entry.values, saved.entries):
        if not isinstance(entry.values.get("momentum_buffer"), TensorRef):
            entry.values.pop("momentum_buffer", None)  # 0.0, where there is no momentum
        axes = range(len(entry.values["accumulator_0"].shape))
        entry.shape = tuple(entry.values[f"accumulator_{axis}"].shape[axis] for axis in axes)


_MINI_SLOTS = {STEP, "iteration", "m", "v", "vmean"}


def _adam_mini(saved: ParsedOptimizer) -> None:
    partition = {"partition": "gist" if "iteration" in saved.slot_names else "official"}
    saved.name = saved.family = "AdamMini"
    if dropped := sorted(saved.slot_names - _MINI_SLOTS):
        saved.notes.append(f"Adam-mini's bookkeeping is not needed: {first_few(dropped, 4)}.")
    decay = max(group.options["weight_decay"] for group in saved.groups)
    merged: dict[str, ParsedGroup] = {}
    for group in saved.groups:
        (entry,), options = group.entries, group.options
        entry.name = strip_wrappers(options.pop("name"))
        # A momentum that is cut into heads or pieces has lost the parameter's shape.
        recut = "head_per_gpu" in entry.values or "iteration" in entry.values
        if "m" in entry.values and not (recut and "vmean" in entry.values):
            entry.shape = entry.values["m"].shape
        held = {STEP if name == "iteration" else name: v for name, v in entry.values.items()}
        entry.values = {name: value for name, value in held.items() if name in _MINI_SLOTS}
        # Ours takes all in one group and exempts by name. It also cuts GPT-2's c_attn by heads.
        options |= partition | {"betas": (options.pop("beta1"), options.pop("beta2"))}
        options["fused_qkv_names"] = set()
        if not is_decayed(entry.name, partition):
            options["weight_decay"] = decay
        key = repr(sorted(options.items()))
        merged.setdefault(key, ParsedGroup([], options)).entries.append(entry)
    saved.groups = list(merged.values())
    _declare(saved, _mini_slots)


def _mini_slots(entry: ParsedParam, options: dict[str, Any]) -> dict[str, Slot]:
    """Declare the blocks as they were saved, which may match none of our partitions."""
    m, v = (
        Slot(Role.AVERAGE, power, beta, bias_corrected=True, fill=Fill.NEWBORN)
        for power, beta in enumerate(options["betas"], 1)
    )
    shape = _shape(entry)
    if "vmean" not in entry.values:
        return {"m": m, "v": v}
    blocks, v = math.prod(entry.values["vmean"].shape), replace(v, storage=FP32)
    if not entry.values["vmean"].shape or (blocks == 1 and len(shape) < 2):
        return {"m": m, "vmean": replace(v, axes=())}
    if len(shape) > 1 and shape[0] % blocks == 0:
        return {"m": m, "vmean": replace(v, axes=(0, None), shape=(blocks, 1))}
    return {"m": m, "vmean": replace(v, axes="opaque", shape=(blocks, 1), fill=Fill.RESET)}
