"""The header of our `state_dict()`: what loading by name needs, as text in each group.

`torch.distributed.checkpoint` loads only the tensors that a fresh optimizer has too, but replaces
text whole. So the header also repeats the births and the
option `quantise_narrow`, and shows when any other state is missing.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...containers import container_type
from ...containers.coding import cast
from ...declarations.describing import describe
from ...declarations.registry import NOTHING
from ...declarations.upgrading import facts_in_version_1, lacks_bands
from ...live.adapters.base import HEADER
from ...schema.errors import MismatchError
from ...schema.facts import Facts
from ...schema.records import Declarations, shape_from_json, slot_from_json
from ...schema.slots import (
    NARROW,
    PLAIN,
    REMAINDERS,
    ResolvedSlot,
    Role,
    Storage,
    has_bands,
    part_key,
)
from ...schema.snapshot import (
    DTYPES,
    Group,
    OptimizerState,
    ParamState,
    SlotState,
    TensorRef,
    Weight,
)
from ...schema.text import first_few
from ...tensors.portable import to_portable
from ...tensors.refs import ComputedRef, MemoryRef
from .parsed import ParsedOptimizer


def header_of(
    state: OptimizerState, group: Group, parked: list[str], more: Mapping[str, dict[str, Any]]
) -> Any:
    """A group's header. With parked state, it is a tuple that has those tensors too."""
    declarations = Declarations()
    records = [
        {
            "name": name,
            "shape": (param := state.params[name]).shape,
            "dtype": param.dtype,
            "frozen": param.frozen,
            "fingerprint": "",
            "slots": {key: declarations.number(held.slot) for key, held in param.slots.items()},
            **_births(param),
            **more.get(name, {}),
        }
        for name in [*group.params, *parked]
    ]
    header: dict[str, Any] = {
        "name": state.name,
        "family": state.family,
        "facts": state.facts.to_json(),
    }
    header |= {} if has_bands(group.options) else {NARROW: False}
    text = json.dumps(header | {"params": records, "declarations": declarations.to_json()})
    return (text, [_flat(state.params[name]) for name in parked]) if parked else text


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


def recognise(saved: ParsedOptimizer, *, lazily: bool) -> bool:
    """Take the declarations from the headers. `lazily` refuses missing state only if it is read."""
    headers = [group.options.pop(HEADER, None) or "{}" for group in saved.groups]
    if all(header == "{}" for header in headers):
        return False
    described, emptied, rounded = {}, [], []
    for group, held in zip(saved.groups, headers, strict=True):
        text, parked = (held, []) if isinstance(held, str) else held
        header = json.loads(text)
        if header:
            saved.name, saved.family = header["name"], header["family"]
            facts = header.get("facts")
            saved.facts = (
                facts_in_version_1(saved.family) if facts is None else Facts.from_json(facts)
            )
        slots = [slot_from_json(data) for data in header.get("declarations", ())]
        records = header.get("params", [])
        for flat in reversed(parked):
            record = records.pop()
            values = to_portable(flat, "Parked state")
            saved.parked[record["name"]] = _declared(values, record, slots)
        by_name = {record["name"]: record for record in records}
        if len(records) != len(group.entries):
            records = [None] * len(group.entries)
        for entry, record in zip(group.entries, records, strict=True):
            if (entry.keyed_by_name and entry.name in by_name) or record is None:
                record = by_name.get(entry.name)
            if record is None:
                shapes = (v.shape for v in entry.values.values() if isinstance(v, TensorRef))
                entry.shape = max(shapes, key=len, default=None)
                described[id(entry)] = describe(NOTHING, entry.shape or (), {}, entry.values)
                continue
            state, label = _declared(entry.values, record, slots), entry.name or record["name"]
            entry.bands = record.get("bands", {})
            if NARROW in header or ("facts" not in header and lacks_bands(group.options, [state])):
                group.options[NARROW] = False
            if entry.values:
                described[id(entry)] = state.slots | _missing(state, record, slots, label, lazily)
                if REMAINDERS.keys() & record["slots"].keys() - state.slots.keys():
                    rounded.append(label)
            elif record["slots"]:
                emptied.append(label)
            entry.shape = shape = shape_from_json(record["shape"])
            entry.weight = Weight(
                shape, state.dtype, frozen=state.frozen, fingerprint=record["fingerprint"]
            )
    if emptied:
        saved.notes.append(
            f"The state of {len(emptied)} parameters was taken out of the state_dict, and starts "
            f"again: {first_few(emptied, 3)}. torch.distributed.checkpoint does that to frozen and "
            "swapped-out parameters; resilient_optim.load does not."
        )
    if rounded:
        saved.notes.append(
            f"The master weights of {first_few(rounded, 3)} are dropped, as the state_dict has "
            "lost their low bits. torch.distributed.checkpoint does that where master_bits is now "
            "lower or None; resilient_optim.load reads its folders whole."
        )
    saved.describe = lambda entry, options: described[id(entry)]
    return True


def _declared(
    flat: Mapping[str, Any], record: Mapping[str, Any], slots: list[ResolvedSlot]
) -> ParamState:
    shape = shape_from_json(record["shape"])
    state = ParamState(shape, record["dtype"], frozen=record["frozen"])
    rest = {}
    for key, value in flat.items():
        slot_name, _, part = key.partition("::")
        slot = slots[record["slots"][slot_name]] if slot_name in record["slots"] else None
        if slot is None or slot.storage == PLAIN or not isinstance(value, TensorRef):
            rest[key] = value
            continue
        if slot.role is Role.REMAINDER:  # DCP casts it to the width of the live one
            if DTYPES[value.dtype][1] < DTYPES[slot.storage.dtype][1]:
                continue
            value = cast(value, slot.storage.dtype)
        if not part:  # someone may have cast it
            slot = replace(slot, storage=Storage("dense", value.dtype))
        state.slots.setdefault(slot_name, SlotState(slot)).parts[part] = value
    state.slots |= describe(NOTHING, shape, {}, rest)
    return state


def _missing(
    state: ParamState, record: Mapping[str, Any], slots: list[ResolvedSlot], name: str, lazily: bool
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
        elif record.get("owned") and slot.role is not Role.REMAINDER:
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
