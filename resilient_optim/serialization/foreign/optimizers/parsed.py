"""Parse an optimizer's `state_dict` into groups of parameters that may not have names yet."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ....live import stock
from ....migration.names import strip_wrappers
from ....schema.errors import UnsupportedFormatError
from ....schema.slots import Shape
from ....schema.snapshot import ParamState, SlotState, Snapshot, TensorRef
from ....schema.text import first_few, printable
from ....tensors.portable import from_portable, to_portable
from ....tensors.refs import MemoryRef
from ..parsing.file_tensors import loaded, stand_in
from ..parsing.pickles import objects
from .quantised import QuantisedRef, decoded_slots


@dataclass
class ParsedParam:
    """One position of an optimizer. `values` is empty if it never had a gradient."""

    values: dict[str, Any]
    name: str | None = None
    shape: Shape | None = None

    def stand_ins(self) -> dict[str, Any]:
        """The values, for code that looks at a tensor's shape and dtype only."""
        values = self.values.items()
        return {name: stand_in(v) if isinstance(v, TensorRef) else loaded(v) for name, v in values}


@dataclass
class ParsedGroup:
    entries: list[ParsedParam]
    options: dict[str, Any]
    sorted_by_shape: bool = False
    """The optimizer put the largest shapes first, so only equal ones are in model order."""


Describe = Callable[[ParsedParam, dict[str, Any]], dict[str, SlotState]]


@dataclass
class ParsedOptimizer:
    """A parsed `state_dict`. `identify.recognise` fills in its name, family and `describe`."""

    source: str
    groups: list[ParsedGroup]
    shared: dict[Any, Any]
    notes: list[str] = field(default_factory=list)
    step: int | None = None
    """The training step, if something beside the optimizer records it."""
    name: str = "an unknown optimizer"
    family: str = "undeclared:unknown"
    parked: dict[str, ParamState] = field(default_factory=dict)
    describe: Describe | None = None
    """Gives a parameter's slots, if the declarations are not those of a stock family."""

    @property
    def entries(self) -> list[ParsedParam]:
        return [entry for group in self.groups for entry in group.entries]

    @property
    def named(self) -> bool:
        return all(entry.name is not None for entry in self.entries)

    @property
    def slot_names(self) -> set[str]:
        return {slot for entry in self.entries for slot in entry.values}

    @property
    def option_names(self) -> set[str]:
        return {option for group in self.groups for option in group.options}

    def slots(self, entry: ParsedParam, options: dict[str, Any]) -> dict[str, SlotState]:
        if not entry.values:
            return {}
        if self.describe:
            return self.describe(entry, options)
        return stock_slots(self.family, entry, options)


def stock_slots(family: str, entry: ParsedParam, options: dict[str, Any]) -> dict[str, SlotState]:
    """`stock.describe`, without reading any tensor."""
    refs = {name: value for name, value in entry.values.items() if isinstance(value, TensorRef)}
    slots = stock.describe(family, entry.shape or (), options, entry.stand_ins(), "state")
    return slots | {name: replace(slots[name], parts={"": ref}) for name, ref in refs.items()}


def counter(steps: int) -> TensorRef:
    return MemoryRef(torch.tensor(steps, dtype=torch.int64, device="cpu"))


def live_options(live: Snapshot | None, family: str) -> dict[str, Any]:
    """What a live optimizer of the family has for the options that a file leaves out."""
    optimizers = live.optimizers.values() if live else ()
    groups = (group for state in optimizers if state.family == family for group in state.groups)
    return next((from_portable(group.options) for group in groups), {})


def is_optimizer(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("param_groups"), list | tuple)


def parse(state_dict: dict[Any, Any], source: str) -> ParsedOptimizer:
    state = state_dict.get("state", {})
    state = dict(enumerate(state) if isinstance(state, list) else state)
    saved = ParsedOptimizer(source, [], {})
    listed = [key for group in state_dict["param_groups"] for key in group.get("params", ())]
    if len(set(listed)) < len(listed):
        raise refusal(source, "lists one parameter twice, so its state cannot be told apart.")
    for group in state_dict["param_groups"]:
        keys = list(group.get("params", ()))
        # A distributed checkpoint turns every key into a str.
        held = [state.pop(key) if key in state else state.pop(str(key), {}) for key in keys]
        entries = [ParsedParam(_values(values, source)) for values in held]
        for entry, name in zip(entries, _names(keys, group), strict=True):
            entry.name = name
        saved.groups.append(ParsedGroup(entries, _options(group, saved.notes)))
    if ungrouped := [key for key, value in state.items() if isinstance(value, dict) and value]:
        saved.notes.append(
            f"Left behind, as it is of no group's parameter: {first_few(ungrouped, 4)}."
        )
    saved.shared = {
        key: loaded(value) for key, value in state.items() if not isinstance(value, dict)
    }
    if others := [key for key in state_dict if key not in ("state", "param_groups")]:
        saved.notes.append(
            f"Left behind in {source}, beside the optimizer's state: {first_few(others, 4)}."
        )
    return saved


def _names(keys: list[Any], group: dict[str, Any]) -> list[str | None]:
    """Keys that are names come first: after a distributed load, `param_names` is stale."""
    for names in (keys, group.get("param_names") or ()):
        if len(names) == len(keys) and all(isinstance(name, str) for name in names):
            return list(map(strip_wrappers, names))
    return [None] * len(keys)


def _values(state: dict[str, Any], source: str) -> dict[str, Any]:
    values = decoded_slots(state)
    for slot, value in values.items():
        for kind in objects(value):
            if kind.endswith(("DTensor", "ShardedTensor")):
                raise refusal(source, "holds one rank's shards. Save it with torch's DCP instead.")
            raise refusal(source, f"keeps {slot!r} as a pickled {kind}, which is not supported.")
    return values


def _options(group: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    options = {}
    for key, value in group.items():
        if kind := next(objects(value), None):
            notes.append(f"The option {key!r} is left behind: it is a pickled {kind}.")
        elif key not in ("params", "param_names"):
            options[key] = loaded(value)
    return options


def portable_options(group: ParsedGroup) -> dict[str, Any]:
    return dict(to_portable(group.options, "param_groups", scalars=True))


def stored_sizes(entry: ParsedParam) -> dict[str, list[Any]]:
    coded = (
        (name, value) for name, value in entry.values.items() if isinstance(value, QuantisedRef)
    )
    return {name: [value.label, value.stored_bytes] for name, value in coded}


def refusal(source: str, cause: str) -> UnsupportedFormatError:
    return UnsupportedFormatError(printable(f"{source} {cause}"))
