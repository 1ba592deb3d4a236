"""`state_dict()` and `load_state_dict()` for our optimizers, by name.

The dictionary keeps torch's form, since other tools renumber or drop anything else. What loading by
name needs is stored in each group under `HEADER`, as JSON text and plain tensors.

`torch.distributed.checkpoint` loads only the tensors that a fresh optimizer has too, but replaces
text whole. So the header also repeats the births, and shows when any other state is missing.
Nothing here is collective, since trainers call it on one rank.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..containers import container_type
from ..migration.matching.fingerprint import fingerprint_of
from ..migration.names import strip_wrappers
from ..migration.report import Report
from ..migration.rules import Rules
from ..schema.errors import (
    CorruptCheckpointError,
    InvalidArgumentError,
    MismatchError,
    ResilientOptimError,
    ResilientOptimWarning,
)
from ..schema.records import MALFORMED, Declarations, shape_from_json, slot_from_json
from ..schema.slots import PLAIN, ResolvedSlot, Role, Storage, part_key
from ..schema.snapshot import SOLE, Group, OptimizerState, ParamState, SlotState, Snapshot, Weight
from ..tensors.portable import from_portable, to_portable
from ..tensors.refs import ComputedRef, MemoryRef, dtype_name
from ..tensors.regions import is_distributed
from . import stock
from .interrupts import whole_load
from .optimizer import HEADER, options_of
from .restore import restore
from .training_state import TrainingState


def export_state_dict(optimizer: Optimizer) -> dict[str, Any]:
    with optimizer.register_state_dict_post_hook(_add_headers, prepend=True):
        return Optimizer.state_dict(optimizer)


def _add_headers(optimizer: Any, packed: dict[str, Any]) -> None:
    training = TrainingState(optimizer)
    snapshot = training.capture_optimizers()
    state = snapshot.optimizers[SOLE]
    live = {name: param for name, (param, _) in training.optimizers[SOLE].members.items()}
    whole = {name for name, param in live.items() if not is_distributed(param)}
    grouped = {name for group in state.groups for name in group.params}
    parked = [name for name in state.params if name not in grouped]
    # Torch returns the live dictionaries. Copy them, so that a caller cannot change the state.
    packed["state"] = {key: dict(flat) for key, flat in packed["state"].items() if flat}
    for index, (group, out) in enumerate(zip(state.groups, packed["param_groups"], strict=True)):
        # NumPy scalars and config lists would not pass torch.load(weights_only=True).
        plain = {
            key: value for key, value in group.options.items() if not isinstance(out[key], Tensor)
        }
        out.update(from_portable(plain))
        declarations = Declarations()
        parked_here = [] if index else parked
        records = [
            {
                "name": name,
                "shape": (param := state.params[name]).shape,
                "dtype": param.dtype,
                "frozen": param.frozen,
                "fingerprint": fingerprint_of(snapshot.weights[name]) if name in whole else "",
                "slots": {key: declarations.number(held.slot) for key, held in param.slots.items()},
                **_births(param),
                **({"owned": True} if name in live and _is_owned(optimizer, live[name]) else {}),
            }
            for name in [*group.params, *parked_here]
        ]
        header = {"name": state.name, "family": state.family, "params": records}
        text = json.dumps(header | {"declarations": declarations.to_json()})
        out[HEADER] = (
            (text, [_flat(state.params[name]) for name in parked_here]) if parked_here else text
        )


def _is_owned(optimizer: Any, param: Tensor) -> bool:
    return optimizer.owner_of(param) is not None


def _births(state: ParamState) -> dict[str, Any]:
    """The birth slots, run-length encoded as `[steps, lengths]`."""
    runs = {
        name: [run.tolist() for run in held.parts[""].read().unique_consecutive(return_counts=True)]
        for name, held in state.slots.items()
        if held.slot.role is Role.BIRTH
    }
    return {"births": runs} if runs else {}


def _flat(state: ParamState) -> dict[str, Tensor]:
    parts = ((key, part) for key, held in state.slots.items() for part in held.parts.items())
    return {part_key(key, name): ref.read() for key, (name, ref) in parts}


def import_state_dict(
    optimizer: Any, state_dict: dict[str, Any], migrate: bool | Rules | None = None
) -> Report:
    if migrate is None:
        migrate = bool(optimizer.param_groups[0].get("migrate", False))
    elif not isinstance(migrate, bool | Rules):
        raise InvalidArgumentError(f"migrate must be True, False or Rules, not {migrate!r}.")
    state_dict = dict(state_dict)
    for hook in optimizer._optimizer_load_state_dict_pre_hooks.values():
        state_dict = hook(optimizer, state_dict) or state_dict
    training = TrainingState(optimizer)
    saved = read_state_dict(state_dict, training.optimizers[SOLE].outline())
    for note in saved.notes:
        warnings.warn(note, ResilientOptimWarning, stacklevel=3)
    with whole_load():
        report = restore(training, saved, migrate=migrate, announce=True)
        for hook in optimizer._optimizer_load_state_dict_post_hooks.values():
            hook(optimizer)
    return report


def read_state_dict(state_dict: Mapping[str, Any], like: OptimizerState | None = None) -> Snapshot:
    """A state dictionary as a snapshot. One without our headers is taken to be of `like`'s kind."""
    try:
        return _read(state_dict, like)
    except MALFORMED as error:
        if isinstance(error, ResilientOptimError):
            raise
        raise CorruptCheckpointError(
            f"This is not an optimizer's state_dict ({type(error).__name__}: {error}). It should "
            "hold 'state' and 'param_groups'. Nothing was changed."
        ) from error


def _read(state_dict: Mapping[str, Any], like: OptimizerState | None) -> Snapshot:
    groups, flats = state_dict["param_groups"], state_dict["state"]
    names = [_names(group) for group in groups]
    listed = [name for group in names for name in group]
    named = None not in listed and len(set(listed)) == len(listed)
    result = OptimizerState("a state_dict", like.family if like else "", [], {}, named)
    snapshot = Snapshot({SOLE: result}, source="The state_dict")
    emptied = []
    for index, (group, own_names) in enumerate(zip(groups, names, strict=True)):
        text, parked = group.get(HEADER) or "{}", []
        if not isinstance(text, str):
            text, parked = text
        header = json.loads(text)
        result.name = header.get("name", like.name if like else result.name)
        result.family = header.get("family", result.family)
        slots = [slot_from_json(data) for data in header.get("declarations", ())]
        records = header.get("params", [])
        records, parked_here = (
            records[: len(records) - len(parked)],
            records[len(records) - len(parked) :],
        )
        by_name = {record["name"]: record for record in records}
        if len(records) != len(own_names):
            records = [None] * len(own_names)
        members: list[str] = []
        for key, name, record in zip(group["params"], own_names, records, strict=True):
            name = (
                name
                if named and name
                else str(sum(len(g.params) for g in result.groups) + len(members))
            )
            if (isinstance(key, str) and name in by_name) or record is None:
                record = by_name.get(name)
            members.append(name)
            flat = flats.get(key, {})
            if record is None:
                result.params[name] = _undeclared(flat, result.family, group, name)
                continue
            state = result.params[name] = _declared(flat, record, slots, name)
            if flat:
                state.slots |= _missing(state, record, slots, name, lazily=like is not None)
            elif record["slots"]:
                emptied.append(name)
            assert state.shape is not None
            snapshot.weights[name] = Weight(
                state.shape, state.dtype, frozen=state.frozen, fingerprint=record["fingerprint"]
            )
        for record, flat in zip(parked_here, parked, strict=True):
            result.params[record["name"]] = _declared(flat, record, slots, record["name"])
        result.groups.append(Group(members, options_of(group, f"param_groups[{index}]")))
    if emptied:
        snapshot.notes.append(
            f"The state of {len(emptied)} parameters was taken out of the state_dict, and starts "
            f"again: {', '.join(emptied[:3])}{', ...' if emptied[3:] else ''}. "
            "torch.distributed.checkpoint does that to frozen and swapped-out parameters; "
            "resilient_optim.load does not."
        )
    known = {key for group in groups for key in group["params"]}
    result.shared = to_portable({k: v for k, v in flats.items() if k not in known}, "state")
    snapshot.step = max((group.get("optim_steps", 0) for group in groups), default=0)
    return snapshot


def _names(group: Mapping[str, Any]) -> list[str | None]:
    # torch.distributed.checkpoint puts names in `params`, and leaves `param_names` stale.
    for names in (group["params"], group.get("param_names") or ()):
        if len(names) == len(group["params"]) and all(isinstance(name, str) for name in names):
            return [strip_wrappers(name) for name in names]
    return [None] * len(group["params"])


def _declared(
    flat: Mapping[str, Any], record: Mapping[str, Any], slots: list[ResolvedSlot], name: str
) -> ParamState:
    shape = shape_from_json(record["shape"])
    state = ParamState(shape, record["dtype"], frozen=record["frozen"])
    rest = {}
    for key, value in flat.items():
        slot_name, _, part = key.partition("::")
        slot = slots[record["slots"][slot_name]] if slot_name in record["slots"] else None
        if slot is None or slot.storage == PLAIN or not isinstance(value, Tensor):
            rest[key] = value
            continue
        if not part:  # someone may have cast it
            slot = replace(slot, storage=Storage("dense", dtype_name(value.dtype)))
        state.slots.setdefault(slot_name, SlotState(slot)).parts[part] = MemoryRef(value)
    state.slots |= stock.describe("", shape, {}, rest, name)
    return state


def _missing(
    state: ParamState,
    record: Mapping[str, Any],
    slots: list[ResolvedSlot],
    name: str,
    *,
    lazily: bool,
) -> dict[str, SlotState]:
    """Births from the header, and placeholders that raise for state that another rank kept."""

    def refuse(rows: range | None = None) -> Tensor:
        raise MismatchError(
            f"The state of {name} is not in this state_dict: another rank kept it.",
            advice="Nothing was changed. Load each rank's own state_dict at the same world size, "
            "or save with full_state_dict(), resilient_optim.save or torch.distributed.checkpoint.",
        )

    found = {}
    for key in record["slots"].keys() - state.slots.keys():
        slot = slots[record["slots"][key]]
        if key in record.get("births", {}):
            found[key] = SlotState(slot, {"": _from_runs(slot, *record["births"][key])})
        elif record.get("owned"):
            if not lazily:  # a live optimizer on another rank may never read it
                refuse()
            layout = container_type(slot.storage).layout(slot.storage, slot.shape)
            found[key] = SlotState(slot, {k: ComputedRef(*v, refuse) for k, v in layout.items()})
    return found


def _from_runs(slot: ResolvedSlot, steps: list[int], lengths: list[int]) -> ComputedRef:
    if len(steps) != len(lengths) or (sum(lengths),) != slot.shape or min(lengths, default=0) < 0:
        raise ValueError("the births do not cover their axis")
    values, counts = (torch.tensor(run, dtype=torch.int64) for run in (steps, lengths))
    return ComputedRef(
        slot.shape, "int64", lambda r: MemoryRef(values.repeat_interleave(counts)).read(r)
    )


def _undeclared(
    flat: Mapping[str, Any], family: str, group: Mapping[str, Any], name: str
) -> ParamState:
    tensors = [value for value in flat.values() if isinstance(value, Tensor)]
    if not tensors:
        return ParamState(None, "float32")
    largest = max(tensors, key=lambda tensor: (tensor.ndim, tensor.numel()))
    family = family if "betas" in group else ""
    slots = stock.describe(family, tuple(largest.shape), group, flat, name)
    return ParamState(tuple(largest.shape), dtype_name(largest.dtype), slots)
