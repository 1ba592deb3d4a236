"""Parse an optimizer's `state_dict` into groups of parameters that may not have names yet."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from ...containers.coding import check_layout
from ...declarations.describing import describe
from ...declarations.form import Coded
from ...declarations.registry import NOTHING, Declaration
from ...live.adapters.places import named_by_key
from ...live.optimizer import portable_options
from ...migration.names import strip_wrappers
from ...schema.errors import CorruptCheckpointError, ResilientOptimError, UnsupportedFormatError
from ...schema.facts import Facts
from ...schema.slots import Shape
from ...schema.snapshot import (
    Group,
    OptimizerState,
    ParamState,
    SlotState,
    Snapshot,
    TensorRef,
    Weight,
)
from ...schema.text import first_few, printable
from ...tensors.portable import from_portable, state_to_portable, to_portable
from ...tensors.refs import MemoryRef


@dataclass
class ParsedParam:
    """One position of an optimizer. `values` are portable, and none if it never had a gradient."""

    values: dict[str, Any]
    name: str | None = None
    shape: Shape | None = None
    keyed_by_name: bool = False
    weight: Weight | None = None
    """What the `state_dict` itself says of the parameter."""
    bands: dict[str, str] = field(default_factory=dict)
    """By slot, the bands that it had before they were taken apart."""


@dataclass
class ParsedGroup:
    entries: list[ParsedParam]
    options: dict[str, Any]
    sorted_by_shape: bool = False
    """The optimizer put the largest shapes first, so only equal ones are in model order."""


Describe = Callable[[ParsedParam, dict[str, Any]], dict[str, SlotState]]


@dataclass
class ParsedOptimizer:
    """A parsed `state_dict`. `identify.recognise` says whose it is."""

    source: str
    groups: list[ParsedGroup]
    shared: dict[Any, Any]
    beside: dict[Any, Any] = field(default_factory=dict)
    """Its keys other than `state` and `param_groups`."""
    notes: list[str] = field(default_factory=list)
    step: int | None = None
    """The training step, if something beside the optimizer records it."""
    name: str = NOTHING.name
    family: str = NOTHING.family
    facts: Facts = NOTHING.facts
    parked: dict[str, ParamState] = field(default_factory=dict)
    describe: Describe = lambda entry, options: declared_slots(NOTHING, entry, options)

    @property
    def entries(self) -> list[ParsedParam]:
        return [entry for group in self.groups for entry in group.entries]

    @property
    def named(self) -> bool:
        return all(entry.name is not None for entry in self.entries)

    @property
    def names(self) -> list[str]:
        """The names, or else the positions."""
        named = self.named
        return [e.name if named and e.name else str(i) for i, e in enumerate(self.entries)]

    @property
    def slot_names(self) -> set[str]:
        return {slot for entry in self.entries for slot in entry.values}

    @property
    def option_names(self) -> set[str]:
        return {option for group in self.groups for option in group.options}

    def as_state(self, weights: Mapping[str, Weight]) -> OptimizerState:
        """`weights` has the shapes and dtypes that are known from elsewhere."""
        names = self.names
        if len(set(names)) < len(names):
            raise ValueError("two parameters have one name")
        state = OptimizerState(self.name, self.family, [], {}, self.named, self.shared, self.facts)
        upcoming = iter(names)
        for group in self.groups:
            members = [next(upcoming) for _ in group.entries]
            for name, entry in zip(members, group.entries, strict=True):
                weight = entry.weight or weights.get(name)
                if entry.shape is None and weight is not None:
                    entry.shape = weight.shape
                slots = self.describe(entry, group.options) if entry.values else {}
                dtype = weight.dtype if weight else _dtype(entry)
                frozen = entry.weight is not None and entry.weight.frozen
                state.params[name] = ParamState(entry.shape, dtype, slots, frozen)
            state.groups.append(Group(members, portable_options(group.options, "param_groups")))
        state.params |= self.parked
        return state


def _dtype(entry: ParsedParam) -> str:
    """A guess at the weights' dtype. Nothing narrower than fp32 is safe to assume."""
    wide = (v.dtype for v in entry.values.values() if isinstance(v, TensorRef) and v.shape)
    return next((dtype for dtype in wide if dtype in ("float64", "complex64")), "float32")


def declared_slots(
    declaration: Declaration, entry: ParsedParam, options: dict[str, Any]
) -> dict[str, SlotState]:
    slots = describe(declaration, entry.shape or (), options, entry.values)
    for name, value in entry.values.items():
        if isinstance(value, Coded):
            check_layout(slots[name], f"The quantised {name} of {entry.name or 'a parameter'}")
    return slots


def counter(steps: int) -> TensorRef:
    return MemoryRef(torch.tensor(steps, dtype=torch.int64, device="cpu"))


def live_options(live: Snapshot | None, family: str) -> dict[str, Any]:
    """What a live optimizer of the family has for the options that a file leaves out."""
    optimizers = live.optimizers.values() if live else ()
    groups = (group for state in optimizers if state.family == family for group in state.groups)
    return next((from_portable(group.options) for group in groups), {})


def is_optimizer(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("param_groups"), list | tuple)


def parse(state_dict: Mapping[Any, Any], source: str) -> ParsedOptimizer:
    """The state's values may be live or portable. The options must be live."""
    state = state_dict.get("state", {})
    state = dict(enumerate(state) if isinstance(state, list) else state)
    saved = ParsedOptimizer(source, [], {})
    listed = [key for group in state_dict["param_groups"] for key in group.get("params", ())]
    if len(set(listed)) < len(listed):
        raise refusal(source, "lists one parameter twice, so its state cannot be told apart.")
    for group in state_dict["param_groups"]:
        keys, entries = list(group.get("params", ())), []
        for key, name in zip(keys, _names(keys, group), strict=True):
            # A distributed checkpoint turns every key into a str.
            held = state.pop(key) if key in state else state.pop(str(key), {})
            values = state_to_portable(named_by_key(held), f"The state of {name or key}")
            entries.append(ParsedParam(values, name, keyed_by_name=isinstance(key, str)))
        options = {k: v for k, v in group.items() if k not in ("params", "param_names")}
        saved.groups.append(ParsedGroup(entries, options))
    kinds = {int, *map(type, listed)}
    ungrouped = [
        key for key, value in state.items() if isinstance(value, dict) and type(key) in kinds
    ]
    if left := [key for key in ungrouped if state.pop(key)]:
        saved.notes.append(f"Left behind, as it is of no group's parameter: {first_few(left, 4)}.")
    saved.shared = to_portable(state, "state", objects=True)
    saved.beside = {k: v for k, v in state_dict.items() if k not in ("state", "param_groups")}
    return saved


def _names(keys: list[Any], group: dict[str, Any]) -> list[str | None]:
    """Keys that are names come first: after a distributed load, `param_names` is stale."""
    for names in (keys, group.get("param_names") or ()):
        if len(names) == len(keys) and all(isinstance(name, str) for name in names):
            return list(map(strip_wrappers, names))
    return [None] * len(keys)


def refusal(source: str, cause: str) -> UnsupportedFormatError:
    return UnsupportedFormatError(printable(f"{source} {cause}"))


@contextmanager
def well_formed(problem: str) -> Iterator[None]:
    """`problem` has a place for what went wrong."""
    try:
        yield
    except ResilientOptimError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError) as e:
        message = problem.replace("{}", f"{type(e).__name__}: {e}")
        raise CorruptCheckpointError(printable(message)) from e
