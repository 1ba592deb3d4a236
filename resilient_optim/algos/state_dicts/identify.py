"""Infer which optimizer wrote a `state_dict`, which does not say, from its options and slots."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from ...containers.blockwise import blockwise
from ...declarations.describing import shape_of
from ...declarations.form import Coded
from ...declarations.quantised import WRAPPED, Bitsandbytes, Torchao
from ...declarations.registry import NOTHING, UNDECLARED, Declaration, by_family, by_marks
from ...live.adapters.exported import FROM_STATE_DICT, OWN_KEYS
from ...migration.groups import DECOUPLED, LIVE_OPTIONS, is_decoupled, with_one_spelling
from ...schema.slots import STEP
from ...schema.snapshot import OptimizerState, Snapshot, TensorRef
from ...schema.text import first_few
from ...tensors.portable import from_portable, to_portable
from ...tensors.refs import MemoryRef
from . import header, originals
from .parsed import ParsedOptimizer, ParsedParam, declared_slots, refusal

_MOMENTS = {STEP, "exp_avg", "exp_avg_sq"}
_NOT_ADAM = ("trust_clip", "always_adapt", "max_grad_norm", "delta", "wd_ratio", "rectify", "rank")
"""Options of LAMB, AdamP, GaLore and others that keep Adam's slots but take other steps."""
_TORCH_ORDERS = {
    "Adam": " amsgrad maximize foreach capturable differentiable fused",
    "AdamW": " amsgrad foreach maximize capturable differentiable fused",
}
"""Before torch 2.7, the order of the options is all that tells the groups of these two apart."""


def recognise(saved: ParsedOptimizer, live: Snapshot | None, *, lazily: bool = False) -> None:
    """Set the name and family, rename slots and options, and work out the parameters' shapes."""
    is_ours = header.recognise(saved, lazily=lazily)
    fitting = (state for state in (live.optimizers.values() if live else ()) if _fits(saved, state))
    if (state := next(fitting, None)) and (not is_ours or state.family == saved.family):
        _take_for(state, saved, described=is_ours)
    elif not is_ours:
        _by_content(saved, live)
    if saved.beside:
        saved.notes.append(
            f"Left behind in {saved.source}, beside the optimizer's state: "
            f"{first_few(saved.beside, 4)}."
        )


def _take_for(state: OptimizerState, saved: ParsedOptimizer, *, described: bool) -> None:
    """Take it to be of another library's live optimizer, which has the same options."""
    if not described:
        _declare(saved, by_family(state.family) or NOTHING)
    if state.family.startswith(UNDECLARED) and len(state.params) == len(saved.entries):
        for entry, param in zip(saved.entries, state.params.values(), strict=True):
            guess, shape = entry.shape or (), param.shape or ()
            if len(guess) < len(shape) and set(guess) <= set(shape):  # rows and columns
                entry.shape = None
    saved.name, saved.family, saved.facts = state.name, state.family, state.facts
    if state.family.startswith(UNDECLARED) or state.facts.wrappers:
        own = to_portable(saved.beside, saved.source, objects=True)
        saved.shared, saved.beside = saved.shared | {OWN_KEYS: own, FROM_STATE_DICT: True}, {}


def _fits(saved: ParsedOptimizer, live: OptimizerState) -> bool:
    """Torch's classes and ours have options in common with too many others to go by those."""
    common = live.family in ("adam", "Lion") or live.name.startswith(("torch.", "resilient_optim."))
    if common and not live.facts.wrappers:
        return False
    ours = {key for group in live.groups for key in group.options if "/" not in key}
    differing = (ours ^ saved.option_names) - {*live.facts.progress, *LIVE_OPTIONS}
    if "initial_lr" in ours | saved.option_names:  # a scheduler adds keys
        differing = {key for key in differing if not key.endswith(("_lr", "_momentum"))}
    return all(key.startswith("_") for key in differing)


def _by_content(saved: ParsedOptimizer, live: Snapshot | None) -> None:
    if not saved.slot_names.isdisjoint(("state1", WRAPPED)):
        _bitsandbytes(saved)
    for entry in saved.entries:
        entry.values = {k: _ai_toolkit(v) for k, v in Torchao().unpack(entry.values).items()}
    if originals.recognise(saved, live):
        return
    shared = (
        set.intersection(*(set(group.options) for group in saved.groups)) if saved.groups else ()
    )
    if marked := by_marks(shared):
        saved.name = saved.name if saved.name.startswith("bitsandbytes") else marked.name
    elif not _adam_like(saved):
        saved.notes.append("The optimizer is not one that we know, so its slots promise nothing.")
    _declare(saved, marked or by_family(saved.family) or NOTHING)
    for entry in saved.entries if saved.family == "adam" else ():
        if isinstance(step := entry.values.get(STEP), int | float):
            entry.values[STEP] = MemoryRef(torch.tensor(float(step), device="cpu").float())


def _declare(saved: ParsedOptimizer, declaration: Declaration) -> None:
    saved.family, saved.facts = declaration.family, declaration.facts
    saved.describe = partial(declared_slots, declaration)
    for group in saved.groups:
        for entry in group.entries:
            entry.values = declaration.form.unpack(entry.values)
            if declaration is NOTHING:
                entry.shape = _only_shape(entry)
            else:
                entry.shape = shape_of(declaration, group.options, entry.values)


def _only_shape(entry: ParsedParam) -> Any:
    """A guess, for state that has nothing else in it than tensors of one shape, and numbers."""
    values = entry.values.values()
    found = {v.shape for v in values if isinstance(v, TensorRef | Coded)} - {()}
    plain = all(isinstance(v, TensorRef | Coded | int | float | None) for v in values)
    return found.pop() if len(found) == 1 and plain else None


def _ai_toolkit(value: Any) -> Any:
    """Its `Auto8bitTensor` is int8 codes times one scale."""
    if isinstance(value, dict) and value.get("_type") == "Auto8bitTensor":
        value = value["state"]
    if not (isinstance(value, dict) and {"quantized", "scale"} <= set(value)):
        return value
    codes, scale = value["quantized"], from_portable(value["scale"])
    storage = blockwise("ai-toolkit", "int8", max(1, math.prod(codes.shape)))
    scales = MemoryRef(torch.tensor([float(scale)], dtype=torch.float32, device="cpu"))
    return Coded(storage, codes.shape, {"codes": codes, "scales": scales})


def _adam_like(saved: ParsedOptimizer) -> bool:
    slots, options = saved.slot_names, saved.option_names
    if not {"betas", "eps"} <= options or not options.isdisjoint(_NOT_ADAM):
        return False
    if "exp_inf" in slots:
        saved.name, saved.family = "torch.optim.Adamax", "adamax"
    elif slots and slots - {"max_exp_avg_sq"} != _MOMENTS:
        return False
    elif "amsgrad" not in options and "foreach" in options:
        saved.name, saved.family = "torch.optim.RAdam", "radam"
    elif "weight_decay" not in options and "maximize" in options:
        saved.name, saved.family = "torch.optim.SparseAdam", "sparse_adam"
    else:
        saved.family = "adam"
        _adam(saved)
    return True


def _tell_old_adams_apart(saved: ParsedOptimizer) -> None:
    """Later releases give both Adam's order, so it is no evidence where one of them runs."""
    if torch.__version__ >= "2.7" or any(is_decoupled(g.options) is not None for g in saved.groups):
        return
    for kind, order in _TORCH_ORDERS.items():
        if all(order in " ".join(group.options) for group in saved.groups):
            for group in saved.groups:
                group.options = group.options | {DECOUPLED: kind == "AdamW"}
            if any(group.options.get("weight_decay") for group in saved.groups):
                saved.notes.append(
                    f"The weight decay is taken to be that of torch.optim.{kind}, from the order "
                    "of the options."
                )


def _adam(saved: ParsedOptimizer) -> None:
    _tell_old_adams_apart(saved)
    values = (value for entry in saved.entries for value in entry.values.values())
    label = next((value.storage.label for value in values if isinstance(value, Coded)), "")
    first = saved.groups[0].options
    if "decouple" in first:
        saved.name = "ai-toolkit Adam8bit"
    elif label.startswith("torchao"):
        saved.name = f"torchao AdamW{label.split()[1].capitalize()}"
    elif not saved.name.startswith("bitsandbytes"):
        coupled = first.get(DECOUPLED) is False
        saved.name = "torch.optim.Adam" if coupled else "torch.optim.AdamW"
    for group in saved.groups:
        group.options = options = with_one_spelling(group.options)
        if "foreach" not in options:  # torchao needs a tensor, which torch's defaults refuse.
            options |= {key: float(options[key]) for key in ("lr", "initial_lr") if key in options}
        options.setdefault("amsgrad", False)
    decays = any(group.options.get("weight_decay") for group in saved.groups)
    if decays and is_decoupled(first) is None:
        saved.notes.append(
            "The file does not say whether weight decay was decoupled (AdamW) or not (Adam): "
            "the optimizer that loads it decides."
        )


def _bitsandbytes(saved: ParsedOptimizer) -> None:
    """Its optimizers all use `state1` and `state2`, and keep other options in `betas`."""
    first = saved.groups[0].options
    for entry in saved.entries:
        entry.values = Bitsandbytes("state1", "state2").unpack(entry.values)
    if first.get("alpha") or len(first["betas"]) != 2:
        raise refusal(saved.source, "is from bitsandbytes' AdEMAMix, which is not supported.")
    if "state2" in saved.slot_names:
        kind, slots = "AdamW", {"state1": "exp_avg", "state2": "exp_avg_sq"}
    elif first["eps"] == 0 and first["betas"][1] >= 0.5:  # No dampening is as large.
        kind, slots = "Lion", {"state1": "exp_avg"}
    elif first["eps"] == 0:
        kind, slots = "SGD", {"state1": "momentum_buffer"}
    elif any(first["betas"]):
        kind, slots = "RMSprop", {"state1": "square_avg"}
    else:
        kind, slots = "Adagrad", {"state1": "sum"}
    coded = any(isinstance(entry.values.get("state1"), Coded) for entry in saved.entries)
    saved.name = f"bitsandbytes {kind}{'8bit' if coded else ''}"
    for entry in saved.entries:
        entry.values = {slots.get(name, name): value for name, value in entry.values.items()}
    for group in saved.groups:
        group.options = _bitsandbytes_options(kind, group.options)


def _bitsandbytes_options(kind: str, options: dict[str, Any]) -> dict[str, Any]:
    first, second = options["betas"]
    unused, own = {
        "AdamW": ("alpha t_alpha t_beta3", {"decoupled_weight_decay": True}),
        "Lion": ("eps", {}),
        "SGD": ("eps betas", {"momentum": first, "dampening": second, "nesterov": False}),
        "RMSprop": ("betas", {"alpha": first, "momentum": 0.0, "centered": False}),
        "Adagrad": ("betas", {"lr_decay": 0.0, "initial_accumulator_value": 0.0}),
    }[kind]
    return {key: value for key, value in options.items() if key not in unused.split()} | own
