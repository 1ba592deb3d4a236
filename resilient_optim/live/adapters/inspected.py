"""An optimizer or a wrapper with no declaration, whose state is found by looking at it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...declarations.describing import describe
from ...declarations.form import Holder
from ...declarations.registry import NOTHING, UNDECLARED, class_name
from ...migration.optimizer_plan import Arrival
from ...schema.facts import Facts
from ...schema.slots import ResolvedSlot, Shape, holder_of, is_plain_name
from ...schema.snapshot import OptimizerState, ParamState, SlotState
from ...schema.text import first_few
from ...tensors.devices import is_ordinary
from ...tensors.portable import from_portable
from ...tensors.refs import MemoryRef
from ...tensors.regions import is_distributed
from . import exported
from .admitting import (
    ATTRIBUTES,
    check_follows,
    is_namesake,
    left_out_inner,
    moved,
    not_allocated,
    progress_of,
)
from .base import Adapter, Contents, Held, Labels, ParamGroup
from .code import allocates_when_built, writes_of
from .declared import as_saved, is_relative, placed
from .nest import Nest
from .places import Survey, address, assign, looks_constant, place_of, progress_in

_LEFT_OUT = "resilient_optim left out"


class InspectedAdapter(Nest):
    def __init__(
        self, layers: Sequence[Any], main: Any, core: Adapter | None, until: type | None
    ) -> None:
        super().__init__(layers, main, core, until)
        wrappers = tuple(sorted({*self.labels.values()} - {""}))
        self.name = class_name(type(self.optimizer))
        if main is not self.optimizer:
            self.name += f"({core.name if core else class_name(type(main))})"
        self.family = core.family if core else f"{UNDECLARED}{type(main).__name__}"
        self.ndim, self.keeps_names = (core.ndim, core.keeps_names) if core else (None, False)
        self.is_partial = bool(core and core.is_partial)
        progress, self.kinds = self._sort_options()
        facts = core.facts if core else Facts()
        if any(hasattr(layer, "train") and hasattr(layer, "eval") for layer in layers):
            facts = replace(facts, train_mode=facts.train_mode or "train_mode")
        self.facts = replace(facts, progress=(*facts.progress, *progress), wrappers=wrappers)
        self._exported: list[tuple[Tensor, str, Any]] = []
        self._put: list[tuple[Tensor, ParamGroup, dict[str, Any]]] = []
        self._own_keys: dict[Any, Any] = {}
        self._first: dict[Tensor, dict[str, Any]] = {}
        """What the constructor allocated, which stays where nothing was saved."""
        self._copies: list[tuple[Tensor, Tensor]] = []

    # Reading

    def _survey(self) -> tuple[Survey, dict[str, Any]]:
        survey = Survey(self.layers)
        attributes: dict[str, Any] = {}
        tables = {id(self.main.state)} if hasattr(self.main, "state") else set()
        for layer in self.layers:
            label, found = self.labels[id(layer)], progress_in(layer, self._known(layer))
            if layer is not self.main and id(found.get("state")) in tables:
                del found["state"]
            tables.add(id(found.get("state")))
            if self.core and layer is self.main:  # which reads the parameters' own entries
                entries = layer.state.items()
                found["state"] = {k: v for k, v in entries if not isinstance(k, Tensor)}
            number = sum(known.rstrip("0123456789") == label for known in attributes)
            attributes[f"{label}{number or ''}"] = survey.split(found, (label,), whole=False)
        return survey, attributes

    def attributes(self) -> dict[str, Any]:
        return self._survey()[1]

    def read_params(self, labels: Labels) -> dict[Tensor, Held]:
        return self.read(labels).params

    def read(self, labels: Labels) -> Contents:
        survey, attributes = self._survey()
        inner = self.core.read_params(labels) if self.core else {}
        for param, state in self.main.state.items() if self.core else ():
            if isinstance(param, Tensor):
                odd = {key: value for key, value in state.items() if not is_plain_name(key)}
                survey.add(param, odd, place_of("")[:-1])
        shared = attributes[""].pop("state", {})
        own_keys = exported.take_the_rest(self.optimizer, survey, attributes, inner)
        params = {}
        for param, _ in self.members():
            shape, slots = inner.get(param, (tuple(param.shape), {}))
            slots |= describe(NOTHING, shape, {}, survey.slots.get(param, {}))
            for name, slot in self._declared_by_layers(param, slots, shape).items():
                if slot.shape == slots[name].slot.shape:
                    slots[name] = replace(slots[name], slot=slot)
            params[param] = shape, slots
        left_out, found = survey.left_out + _overlapping(survey.tensors), {*map(id, survey.tensors)}
        for layer in self.layers:  # which parameter an attribute points at, and a parameter's own
            written = writes_of(type(layer), self._known(layer)).attributes
            left_out += [n for n in written if id(vars(layer).get(n)) in survey.params]
            held = (item for param in survey.params.values() for item in vars(param).items())
            left_out += sorted(
                {
                    n
                    for n, v in held
                    if n in written and isinstance(v, Tensor) and id(v) not in found
                }
            )
        more = {
            ATTRIBUTES: {label: held for label, held in attributes.items() if held},
            exported.OWN_KEYS: own_keys,
            _LEFT_OUT: left_out,
        }
        return Contents(params, shared | {key: value for key, value in more.items() if value})

    def _declared_by_layers(
        self, param: Tensor, slots: dict[str, SlotState], shape: Shape
    ) -> dict[str, ResolvedSlot]:
        """What the other layers declare. A wrapper's slots may lie in the inner `state`."""
        found: dict[str, ResolvedSlot] = {}
        for layer in self._holders(param):
            if declaration := self._declarations.get(id(layer)):
                declared = declaration.slots(shape, self._group_in(layer, param))
                found |= {
                    name: replace(declared[key].resolve(shape), storage=held.slot.storage)
                    for name, held in slots.items()
                    if holder_of(name) in ("", self.labels[id(layer)])
                    and (key := place_of(name)[-1]) in declared
                    and held.parts
                }
        return found

    # Planning

    def accept(self, arrival: Arrival) -> OptimizerState:
        saved = self.core.accept(arrival) if self.core else arrival.saved
        if is_relative(saved, type(self.main)) and is_namesake(saved, self.main):
            return replace(saved, family=f"{UNDECLARED}{saved.name}")
        if is_relative(saved, type(self.main)):
            saved = replace(saved, family=self.family)
        elif is_relative(saved, type(self.optimizer)) and not saved.facts.wrappers:
            saved = self._unwrapped(saved)
        if saved.family != self.family:
            return saved
        shared = dict(saved.shared)
        if shared.pop(exported.FROM_STATE_DICT, False) and self.kinds.own_form:
            own = shared.pop(exported.OWN_KEYS, {}) | ({"state": shared} if shared else {})
            saved, shared = moved(saved, exported.LAYER), {exported.OWN_KEYS: own}
        if left_out := shared.pop(_LEFT_OUT, None):
            arrival.warnings.append(
                f"{saved.name} may not resume exactly: the checkpoint does not hold "
                f"{first_few(map(str, left_out))}."
            )
        shared[exported.OWN_KEYS] = exported.to_load(
            self.optimizer,
            shared.get(exported.OWN_KEYS, {}),
            self._options_in_attributes(),
            arrival,
        )
        live = self.attributes()
        theirs = shared.get(ATTRIBUTES, {})
        shared[ATTRIBUTES] = {
            label: progress_of(layer, theirs.get(label, {}), ours, arrival)
            for (label, ours), layer in zip(live.items(), self.layers, strict=True)
        }
        saved = replace(saved, shared=shared)
        checked = replace(saved, facts=self.facts)
        check_follows(checked, arrival, declared=self.core is not None, groups=len(self.groups))
        eager = [n for n in self.layers if allocates_when_built(type(n)) and not self._known(n)]
        if arrival.is_live and arrival.edited and eager:
            raise not_allocated(saved)
        return saved

    def _allocated(self, survey: Survey, param: Tensor) -> dict[str, Any]:
        """A parameter's slots that a constructor has put there, or that are lookups."""
        layers = {self.labels[id(layer)]: layer for layer in self.layers}
        tables: dict[Any, dict[str, Any]] = defaultdict(dict)
        for name, value in survey.slots.get(param, {}).items():
            tables[place_of(name)[:2]][name] = value
        found: dict[str, Any] = {}
        for (label, table), slots in tables.items():
            if table != "state":
                kept = looks_constant(layers[label], table, [*slots.values()])
            else:  # what has been written to since is no first value
                refs = (value for value in slots.values() if isinstance(value, MemoryRef))
                is_fresh = all(ref.tensor._version < 2 for ref in refs)
                kept = is_fresh and allocates_when_built(type(layers[label]))
            found |= slots if kept else {}
        return found

    def _options_in_attributes(self) -> set[str]:
        constant = (vars(layer).keys() - progress_in(layer).keys() for layer in self.layers)
        return set(self.kinds.arguments).union(*constant)

    def _unwrapped(self, saved: OptimizerState) -> OptimizerState:
        """Format version 1 has a wrapper's own state as the slots, and the rest by position."""
        apart = getattr(self.optimizer, "state", None) is not self.main.state
        if apart and exported.OWN_KEYS not in saved.shared:
            raise left_out_inner(saved)
        saved = moved(saved, self.labels[id(self.optimizer)]) if apart else saved
        return replace(saved, family=self.family, facts=self.facts)

    def declare(
        self, param: Tensor, group: ParamGroup, options: ParamGroup, saved: ParamState, shape: Shape
    ) -> dict[str, ResolvedSlot]:
        slots = as_saved(Holder(self.optimizer, group, param), saved, shape)
        slots |= self._declared_by_layers(param, saved.slots, shape)
        layers = {self.labels[id(layer)] for layer in self._holders(param)} | {"", exported.LAYER}
        slots = {name: slot for name, slot in slots.items() if holder_of(name) in layers}
        if self.core is None:
            return slots
        own = {name: held for name, held in saved.slots.items() if is_plain_name(name)}
        if own or not saved.slots:
            group = self._groups[id(self.main)].get(param, group)
            slots |= self.core.declare(param, group, options, replace(saved, slots=own), shape)
        return slots

    def is_frozen(self, param: Tensor) -> bool:
        return self.core.is_frozen(param) if self.core else super().is_frozen(param)

    def owner_of(self, param: Tensor) -> int | None:
        return self.core.owner_of(param) if self.core else None

    # Installing

    def may_refuse(self) -> bool:
        return True

    def clear(self, shared: dict[Any, Any]) -> None:
        survey, live = self._survey()
        self._own_keys, self._exported, self._put = shared.get(exported.OWN_KEYS, {}), [], []
        self._first = {param: self._allocated(survey, param) for param in survey.slots}
        saved, device = shared.get(ATTRIBUTES, {}), next(self.members())[0].device
        rest = {k: v for k, v in shared.items() if k not in (ATTRIBUTES, exported.OWN_KEYS)}
        rest.pop(_LEFT_OUT, None)
        if self.core:
            self.core.clear({})
        for (label, own), layer in zip(live.items(), self.layers, strict=True):
            # What was not saved stays as it is, but for the parameters' entries.
            attributes = own | saved.get(label, {})
            if layer is self.main:
                attributes["state"] = rest
            survey.set_attributes(layer, attributes, device)

    def put(self, param: Tensor, group: ParamGroup, state: dict[str, Any]) -> None:
        tables = {place_of(name)[:2] for name in state}
        first = self._first.get(param, {}).items()
        fresh = {name: value for name, value in first if place_of(name)[:2] not in tables}
        fresh = from_portable(fresh, param.device)
        self._copies += [(value, param) for value in fresh.values() if _is_copy_of(value, param)]
        state = state | fresh
        self._put.append((param, group, state))
        self._assign(param, group, state)

    def _assign(self, param: Tensor, group: ParamGroup, state: dict[str, Any]) -> None:
        holders = {self.labels[id(layer)]: layer for layer in self._holders(param)}
        if self.core:
            own = {name: value for name, value in state.items() if is_plain_name(name)}
            self.core.put(param, self._group_in(self.main, param), own)
            state = {name: value for name, value in state.items() if name not in own}
        for name, value in state.items():
            label, *place = place_of(name)
            value = placed(place[-1], value, param, group)
            if label == exported.LAYER:
                self._exported.append((param, name, value))
            else:
                assign(holders[label], tuple(place), param, value)

    def finish(self) -> None:
        if self._own_keys or self._exported:
            entries, self._exported = self._exported, []
            exported.load(self.optimizer, self.layers, from_portable(self._own_keys), entries)
            for param, group, state in self._put:  # torch's own load casts them
                if self.core is None or any(map(is_plain_name, state)):
                    self._assign(param, group, state)
        self._own_keys, self._exported, self._put, self._first = {}, [], [], {}
        if self.core:
            self.core.finish()

    def follow_weights(self) -> None:
        if self.core:
            self.core.follow_weights()
        while self._copies:
            Tensor.copy_(*self._copies.pop())


def _is_copy_of(value: Any, param: Tensor) -> bool:
    alike = is_ordinary(value) and value.shape == param.shape and not is_distributed(param)
    return alike and bool(value.any()) and torch.equal(value, param.to(value.dtype))


def _overlapping(tensors: list[Tensor]) -> list[str]:
    """Tensors that were never written to, such as a codebook, may as well be copies."""
    written = [(address(t), t) for t in tensors if t._version]
    # Scalars are often cut from one vector, and then never written to again.
    uses = Counter((at, t.storage_offset() if t.numel() == 1 else None) for at, t in written if at)
    shared = any(count > 1 for count in uses.values())
    return ["which of its tensors share memory"] if shared else []
