"""A snapshot as the manifest's JSON plus tensors by key, and back. See `docs/format.md`."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ...declarations.upgrading import facts_in_version_1, keep_layout_of_version_1, upgraded
from ...schema.adapters import AdaptedWeight
from ...schema.errors import CorruptCheckpointError
from ...schema.facts import Facts
from ...schema.plain import from_json, to_json
from ...schema.records import (
    MALFORMED,
    Declarations,
    count,
    expect,
    shape_from_json,
    slot_from_json,
)
from ...schema.slots import PLAIN, ResolvedSlot, part_key
from ...schema.snapshot import (
    Extra,
    Group,
    OptimizerState,
    ParamState,
    SlotState,
    Snapshot,
    TensorRef,
    Weight,
)

if TYPE_CHECKING:
    from torch import Tensor

Get = Callable[[str], TensorRef]


class FlatSnapshot(NamedTuple):
    """A snapshot as the manifest's JSON, which refers to the tensors in `sections` by key."""

    document: dict[str, Any]
    sections: dict[str, dict[str, TensorRef]]
    """The tensors by key, for each kind of shard: "model", "optimizer" and "extras"."""


class JsonTensor(TensorRef):
    """JSON as a tensor of bytes. Extras are stored so, in a shard, to keep the manifest small."""

    dtype = "uint8"

    def __init__(self, data: Any) -> None:
        self._bytes = json.dumps(data, separators=(",", ":"), allow_nan=False).encode()
        self.shape = (len(self._bytes),)

    def read(self, rows: range | None = None) -> Tensor:
        import torch

        data = self._bytes if rows is None else self._bytes[rows.start : rows.stop]
        return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def flatten(snapshot: Snapshot) -> FlatSnapshot:
    from ...migration.matching.fingerprint import fingerprint_of, take_fingerprints

    take_fingerprints(snapshot.weights.values())
    sections: dict[str, dict[str, TensorRef]] = {"model": {}, "optimizer": {}, "extras": {}}
    taken = {"__metadata__": 1}  # reserved by safetensors
    declarations = Declarations()

    def put(section: str, key: str, ref: TensorRef) -> str:
        wish = key = key.encode(errors="backslashreplace").decode()
        while key in taken:
            taken[wish] += 1
            key = f"{wish}#{taken[wish]}"
        taken[key] = 1
        sections[section][key] = ref
        return key

    def tree(section: str, key: str, value: Any) -> Any:
        return to_json(value, lambda ref: put(section, key, ref))

    def slot(key: str, held: SlotState) -> dict[str, Any]:
        record: dict[str, Any] = {"declaration": declarations.number(held.slot)}
        if held.slot.storage == PLAIN:
            return record | {"value": tree("optimizer", key, held.value)}
        parts = held.parts.items()
        return record | {"parts": {p: put("optimizer", part_key(key, p), ref) for p, ref in parts}}

    def optimizer(key: str, state: OptimizerState) -> dict[str, Any]:
        return {
            "name": state.name,
            "family": state.family,
            "facts": state.facts.to_json(),
            "named": state.named,
            "groups": [
                {
                    "params": list(group.params),
                    "options": tree("optimizer", f"{key}/options", group.options),
                }
                for group in state.groups
            ],
            "shared": tree("optimizer", f"{key}/shared", state.shared),
            "params": {
                name: {
                    "shape": param.shape,
                    "dtype": param.dtype,
                    "frozen": param.frozen,
                    "slots": {n: slot(f"{name}/{n}", held) for n, held in param.slots.items()},
                }
                for name, param in state.params.items()
            },
        }

    def weight(name: str, held: Weight) -> dict[str, Any]:
        # A closure that called itself would keep the tensors until a garbage collection.
        return values(name, held, held.unpacked and values(name, held.unpacked))

    def values(name: str, held: Weight, unpacked: Any = None) -> dict[str, Any]:
        return {
            "shape": held.shape,
            "dtype": held.dtype,
            "aliases": held.aliases,
            "buffer": held.buffer,
            "frozen": held.frozen,
            "fingerprint": fingerprint_of(held),
            "parts": {p: put("model", part_key(name, p), ref) for p, ref in held.parts.items()},
            **_unless_empty(quantised=held.quantised, unpacked=unpacked, tuned=held.tuned),
        }

    def extra(key: str, held: Extra) -> dict[str, Any]:
        text = put("extras", key, JsonTensor(tree("extras", f"{key}/tensor", held.load())))
        return {
            "type": held.type,
            "stateful": held.stateful,
            "optimizer": held.optimizer,
            "text": text,
        }

    document = {
        "step": snapshot.step,
        "metadata": snapshot.metadata,
        "weights": {name: weight(name, held) for name, held in snapshot.weights.items()},
        "optimizers": {key: optimizer(key, state) for key, state in snapshot.optimizers.items()},
        "extras": {name: extra(f"extras/{name}", held) for name, held in snapshot.extras.items()},
        "runtime": {
            name: extra(f"runtime/{name}", held) for name, held in snapshot.runtime.items()
        },
        **_unless_empty(
            adapters=[each.to_json() for each in snapshot.adapters],
            adapter_configs=snapshot.adapter_configs,
            models=snapshot.models,
        ),
    }
    return FlatSnapshot(document | {"declarations": declarations.to_json()}, sections)


def _unless_empty(**keys: Any) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value}


def unflatten(document: dict[str, Any], get: Get, source: str) -> Snapshot:
    """Raises one of `MALFORMED` if the document is not of the right structure."""
    slots = [slot_from_json(data) for data in document["declarations"]]
    step = document["step"]
    adapters = [AdaptedWeight.from_json(data) for data in document.get("adapters", [])]
    listed = {name for each in adapters for name in (*each.tensors.values(), each.base)}
    if listed - {None} - document["weights"].keys():
        raise ValueError("an adapter lists an unknown weight")
    return Snapshot(
        optimizers={k: _optimizer(data, slots, get) for k, data in document["optimizers"].items()},
        step=None if step is None else count(step),
        weights={name: _weight(data, get) for name, data in document["weights"].items()},
        extras={name: _extra(data, get, source) for name, data in document["extras"].items()},
        runtime={name: _extra(data, get, source) for name, data in document["runtime"].items()},
        metadata=expect(document["metadata"], dict),
        source=source,
        adapters=adapters,
        adapter_configs={k: _dicts(v) for k, v in document.get("adapter_configs", {}).items()},
        models=_dicts(document.get("models", {})),
    )


def _dicts(data: Any) -> dict[str, dict[str, Any]]:
    return {key: expect(value, dict) for key, value in data.items()}


def _names(data: Any) -> list[str]:
    return [expect(name, str) for name in expect(data, list)]


def _optimizer(data: Any, slots: list[ResolvedSlot], get: Get) -> OptimizerState:
    params = {name: _param(record, slots, get) for name, record in data["params"].items()}
    groups = [
        Group(_names(group["params"]), expect(from_json(group["options"], get), dict))
        for group in data["groups"]
    ]
    if not all(name in params for group in groups for name in group.params):
        raise ValueError("a group lists an unknown parameter")
    shared = expect(from_json(data["shared"], get), dict)
    name, family = expect(data["name"], str), expect(data["family"], str)
    facts = Facts.from_json(data["facts"]) if "facts" in data else facts_in_version_1(family)
    named = expect(data["named"], bool)
    state = OptimizerState(name, family, groups, params, named, shared, facts)
    if "facts" not in data:
        keep_layout_of_version_1(state)
    return upgraded(state)


def _param(data: Any, slots: list[ResolvedSlot], get: Get) -> ParamState:
    shape = None if data["shape"] is None else shape_from_json(data["shape"])
    state = ParamState(shape, expect(data["dtype"], str), frozen=expect(data["frozen"], bool))
    for name, record in data["slots"].items():
        slot = slots[count(record["declaration"])]
        axes = () if slot.axes == "opaque" else slot.axes
        if shape is not None and any(axis is not None and axis >= len(shape) for axis in axes):
            raise ValueError("a slot follows an axis that its parameter lacks")
        if slot.storage.kind == PLAIN.kind:
            state.slots[name] = SlotState(slot, value=from_json(record["value"], get))
        else:
            state.slots[name] = SlotState(slot, {p: get(k) for p, k in record["parts"].items()})
    return state


def _weight(data: Any, get: Get) -> Weight:
    weight = Weight(
        shape_from_json(data["shape"]),
        expect(data["dtype"], str),
        {part: get(key) for part, key in data["parts"].items()},
        tuple(_names(data["aliases"])),
        expect(data["buffer"], bool),
        expect(data["frozen"], bool),
        expect(data["fingerprint"], str),
        quantised=expect(data.get("quantised", False), bool),
        unpacked=_weight(data["unpacked"], get) if "unpacked" in data else None,
        tuned=expect(data.get("tuned", False), bool),
    )
    if "" in weight.parts and weight.parts[""].shape != weight.shape:
        raise ValueError("a weight's tensor is not of its shape")
    return weight


def _extra(data: Any, get: Get, source: str) -> Extra:
    text = get(data["text"])

    def load() -> Any:
        try:
            return from_json(json.loads(text.read().numpy().tobytes()), get)
        except MALFORMED as error:
            raise CorruptCheckpointError(
                f"{data['text']!r} in {source} is malformed: {error}"
            ) from None

    optimizer = data["optimizer"] and expect(data["optimizer"], str)
    return Extra(expect(data["type"], str), load, expect(data["stateful"], bool), optimizer)
