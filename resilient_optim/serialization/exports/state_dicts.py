"""Convert a snapshot to stock PyTorch's `state_dict`s, with `TensorRef`s in place of tensors."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from ...algos.base import CommonOptions
from ...containers.coding import cast, decoded, recoded
from ...migration.groups import DECOUPLED, LAST_NORM, PROGRESS, with_one_spelling
from ...migration.masters.values import remainders_of, with_master_weights
from ...migration.remap import without_births
from ...schema.errors import UnsupportedFormatError
from ...schema.facts import Facts
from ...schema.plain import simplify
from ...schema.slots import FP32, NARROW, PLAIN, STEP, Role, Storage, is_plain_name
from ...schema.snapshot import SOLE, Group, OptimizerState, ParamState, SlotState, Snapshot
from ...schema.text import first_few, plural
from ...tensors.portable import from_portable
from ...tensors.refs import flat

_OURS = {*CommonOptions.__annotations__, *PROGRESS, LAST_NORM, NARROW, "min_8bit_size"} - {
    "capturable",
    "differentiable",
}
_ADAM_OPTIONS = {
    "amsgrad": False,
    "maximize": False,
    "foreach": None,
    "capturable": False,
    "differentiable": False,
    "fused": None,
}


def as_stock(snapshot: Snapshot, dtype: str | None = None) -> Snapshot:
    """Dense state with one step count and torch's option names. `notes` say what was changed."""
    notes = list(snapshot.notes)
    if mastered := remainders_of(snapshot):
        snapshot = with_master_weights(snapshot)
        for state in snapshot.optimizers.values():
            for name in mastered.keys() & state.params.keys():
                state.params[name].dtype = "float32"
        notes.append(
            "torch's optimizers keep no master weights. An export that holds the model has them as "
            "its weights, in fp32; any other leaves their low bits behind."
        )
    optimizers = {
        key: _optimizer(state, dtype, notes) for key, state in snapshot.optimizers.items()
    }
    return replace(snapshot, optimizers=optimizers, notes=list(dict.fromkeys(notes)))


def _optimizer(state: OptimizerState, dtype: str | None, notes: list[str]) -> OptimizerState:
    grouped = [name for group in state.groups for name in group.params]
    if parked := sum(bool(state.params[name].slots) for name in state.params.keys() - grouped):
        notes.append(
            f"The parked state of {plural(parked, 'frozen parameter')} is left behind: torch keeps "
            "none outside its groups."
        )
    slots = [held.slot for name in grouped for held in state.params[name].slots.values()]
    if any(slot.role is Role.BIRTH for slot in slots):
        notes.append("Entries that a model edit added were rescaled to their tensor's step count.")
    if any(group.options.get("max_grad_norm") for group in state.groups):
        notes.append("torch's optimizers have no max_grad_norm. Clip with clip_grad_norm_.")
    adam = state.family == "adam"
    params = {name: _param(state.params[name], dtype, adam) for name in grouped}
    if paths := {n for p in params.values() for n in p.slots if not is_plain_name(n)}:
        raise UnsupportedFormatError(
            f"{state.name} keeps {min(paths)} outside a plain state_dict. Nothing was written. "
            "Load the checkpoint into it, and save its own state_dict()."
        )
    if state.facts.wrappers:
        notes.append(f"Left behind: the attributes of {', '.join(state.facts.wrappers)}.")
        state = replace(state, shared={})
    if not adam:
        params = {name: _own_form(param, state.facts) for name, param in params.items()}
        if state.name.startswith("resilient_optim.") or state.family == "Lion":
            notes.append(
                f"No torch.optim class takes the state of {state.name}. It is written as plain "
                "tensors under its own slot names."
            )
        return replace(state, params=params)
    groups = [Group(group.params, _adam_options(group.options)) for group in state.groups]
    kinds = {g.options.get(DECOUPLED) for g in groups if g.options.get("weight_decay")}
    if True in kinds and torch.__version__ < "2.7":  # its classes ignore the option
        if False in kinds:
            raise UnsupportedFormatError(
                "Some groups decouple their weight decay and others do not, which no Adam can do "
                "before torch 2.7. Nothing was written. Convert it under a later release."
            )
        notes.append(
            "The weight decay is decoupled, so load this into torch.optim.AdamW: before torch 2.7, "
            "Adam would add it to the gradient."
        )
    if coupled := False in kinds:
        notes.append(
            "The weight decay is not decoupled, so load this into torch.optim.Adam: AdamW would "
            "decouple it."
        )
    name = "torch.optim.Adam" if coupled else "torch.optim.AdamW"
    return replace(state, name=name, groups=groups, params=params)


def _adam_options(options: dict[str, Any]) -> dict[str, Any]:
    """A group that does not say whether its decay is decoupled leaves that to the loading class."""
    kept = {key: value for key, value in with_one_spelling(options).items() if key not in _OURS}
    if "foreach" not in options:  # torchao needs a tensor, which torch's defaults refuse
        kept |= {key: simplify(kept[key]) for key in ("lr", "initial_lr") if key in kept}
    return _ADAM_OPTIONS | kept


def _own_form(state: ParamState, facts: Facts) -> ParamState:
    """Undo what `describing` does to the slots of another library."""
    slots = dict(state.slots)
    if facts.counter and STEP in slots and slots[STEP].slot.storage == PLAIN:
        del slots[STEP]
    for name in slots.keys() & set(facts.flat):
        slots[name] = replace(slots[name], parts={"": flat(slots[name].parts[""])})
    return replace(state, slots=slots)


def _param(state: ParamState, dtype: str | None, adam: bool) -> ParamState:
    def dense(name: str, held: SlotState) -> SlotState:
        slot = held.slot
        if adam and name == STEP:
            return SlotState(replace(slot, storage=FP32), {"": cast(decoded(held), "float32")})
        if slot.storage == PLAIN or (slot.pinned and slot.storage.kind == "dense"):
            return held
        weights = state.dtype if state.dtype in ("bfloat16", "float16", "float64") else "float32"
        wanted = dtype or (weights if adam else None)
        if wanted and slot.power and slot.role is not Role.OTHER and "complex" not in state.dtype:
            return recoded(held, Storage("dense", wanted))
        return held if slot.storage.kind == "dense" else recoded(held, FP32)

    slots = without_births(state).slots.items()
    return replace(state, slots={n: dense(n, s) for n, s in slots if s.slot.role is not Role.KEY})


def state_dict(state: OptimizerState, *, by_name: bool = False) -> dict[str, Any]:
    """`optimizer.state_dict()`: ids count through the groups, or are names as in torch's DCP."""
    held: dict[Any, Any] = {}
    groups, count = [], 0
    for group in state.groups:
        ids = group.params if by_name else range(count, count + len(group.params))
        count += len(ids)
        for key, name in zip(ids, group.params, strict=True):
            param = state.params[name]
            if param.slots:
                held[key] = {slot: _value(value) for slot, value in param.slots.items()}
            elif by_name and state.family == "adam" and not param.frozen:
                held |= _unused(key, param, group)
        names = {"param_names": list(group.params)} if state.named else {}
        groups.append(from_portable(group.options) | {"params": list(ids)} | names)
    return {"state": held | from_portable(state.shared), "param_groups": groups}


def _value(held: SlotState) -> Any:
    return from_portable(held.value) if held.slot.storage == PLAIN else held.parts[""]


def _unused(name: Any, param: ParamState, group: Group) -> dict[str, Any]:
    """DCP wants state for a parameter that never had a gradient. This is Adam's before step 1."""
    if param.shape is None:
        return {}
    zeros = torch.zeros((), dtype=getattr(torch, param.dtype)).expand(param.shape)
    slots = ["exp_avg", "exp_avg_sq"]
    if group.options["amsgrad"]:
        slots.append("max_exp_avg_sq")
    return {name: {STEP: torch.tensor(0.0), **dict.fromkeys(slots, zeros)}}


def optimizer_tree(snapshot: Snapshot, *, by_name: bool = False) -> dict[str, Any]:
    """Each optimizer's `state_dict` under its key, which is `"optimizer"` for a single one."""
    sole = len(snapshot.optimizers) == 1
    return {
        SOLE if sole else key: state_dict(state, by_name=by_name)
        for key, state in snapshot.optimizers.items()
    }


def training_tree(snapshot: Snapshot, notes: list[str], *, by_name: bool = False) -> dict[str, Any]:
    """The usual training dictionary: `"model"`, `"optimizer"`, the schedulers and `"step"`."""
    model = {
        alias: weight.parts[""]
        for name, weight in snapshot.weights.items()
        if set(weight.parts) == {""}
        for alias in (name, *weight.aliases)
    }
    tree = ({"model": model} if model else {}) | optimizer_tree(snapshot, by_name=by_name)
    tree |= {} if snapshot.step is None else {"step": snapshot.step}
    left = [f"{n} (quantised)" for n, w in snapshot.weights.items() if set(w.parts) - {""}]
    for name, extra in snapshot.extras.items():
        if extra.optimizer is not None and name not in tree:
            tree[name] = from_portable(extra.load())
        elif name != "step":
            left.append(name)
    if "rng" in snapshot.runtime:
        left.append("the random generators")
    if "modules" in snapshot.runtime:
        left.append("the modules' extra state")
    if left:
        notes.append(f"Left behind: {first_few(left, 8)}.")
    return tree
