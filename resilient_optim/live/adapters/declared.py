"""Another library's optimizer whose class has a declaration."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...containers.coding import initial
from ...declarations.describing import describe, redeclared, shape_of
from ...declarations.form import Holder
from ...declarations.registry import NOTHING, UNDECLARED, Declaration, class_name
from ...migration.groups import OptionKinds
from ...migration.optimizer_plan import Arrival
from ...migration.remap import redeclare
from ...schema.slots import PLAIN, STEP, ResolvedSlot, Role, Shape, is_plain_name
from ...schema.snapshot import OptimizerState, ParamState
from ...tensors.devices import is_ordinary
from ...tensors.portable import from_portable, state_to_portable
from ...tensors.refs import torch_dtype
from .base import Adapter, Contents, Held, Labels, ParamGroup
from .code import allocates_when_built, arguments_of
from .places import is_entry, named_by_key, place_of


def placed(key: Any, value: Any, param: Tensor, group: ParamGroup) -> Any:
    """A tensor from the host, where and how another library's optimizer expects it."""
    if not is_ordinary(value) or value.is_sparse:
        return value
    if key == STEP and not (group.get("fused") or group.get("capturable")):
        return value.cpu()
    if value.shape == param.shape and not param.is_contiguous():
        # Fused optimizers assume that the state has the same strides as the weights.
        return torch.empty_like(param, dtype=value.dtype).copy_(value)
    return value.to(param.device)


def as_saved(holder: Holder, saved: ParamState, shape: Shape) -> dict[str, ResolvedSlot]:
    """The slots that nothing is known of. Those that had the weights' dtype follow it."""
    slots = {n: s for n, s in redeclare(saved, shape).items() if s.role is Role.OTHER}
    for name, slot in slots.items():
        if slot.storage.dtype == saved.dtype and slot.storage.kind == "dense" and slot.axes != ():
            slots[name] = replace(slot, storage=replace(slot.storage, dtype=holder.dtype))
    return slots


def is_relative(saved: OptimizerState, kind: type) -> bool:
    """Whether it was saved, with no declaration, by this class or by a parent."""
    bases = (base for base in kind.__mro__ if base not in torch.optim.Optimizer.__mro__)
    return saved.family in {f"{UNDECLARED}{base.__name__}" for base in bases}


class DeclaredAdapter(Adapter):
    def __init__(self, optimizer: Any, declaration: Declaration) -> None:
        super().__init__(optimizer)
        self.declaration, self.form = declaration, declaration.form
        self.name, self.family = class_name(type(optimizer)), declaration.family
        self.facts, self.ndim = declaration.facts, declaration.ndim
        known = getattr(optimizer, "defaults", ())
        self._fixed = self.form.fixed | {
            k: v for k, v in self.form.implied.items() if k not in known
        }
        self.kinds = OptionKinds(arguments_of(type(optimizer)), fixed=frozenset(self._fixed))
        self._links: dict[Tensor, dict[str, Any]] = {}
        self._copies_of_weights: list[tuple[Tensor, str]] = []

    def options(self, group: ParamGroup) -> dict[str, Any]:
        return super().options(group) | self._fixed

    def _links_in(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The entries that only point at a group, as optimi's do under gradient release."""
        return {k: v for k, v in state.items() if isinstance(v, dict) and "params" in v}

    def read_params(self, labels: Labels) -> dict[Tensor, Held]:
        return {param: self._held(param, group, labels[param]) for param, group in self.members()}

    def read(self, labels: Labels) -> Contents:
        """With the entries whose keys are no plain names, which `read_params` leaves out."""
        contents = super().read(labels)
        for param, (shape, slots) in contents.params.items():
            live = self.optimizer.state.get(param, {})
            if odd := named_by_key({k: v for k, v in live.items() if not is_plain_name(k)}):
                odd = state_to_portable(odd, f"The state of {labels[param]}")
                slots |= describe(NOTHING, shape, {}, odd)
        return contents

    def _held(self, param: Tensor, group: ParamGroup, label: str) -> Held:
        live, shape = self.optimizer.state.get(param, {}), tuple(param.shape)
        links = self._links_in(live)
        own = {key: value for key, value in live.items() if key not in links and is_plain_name(key)}
        state = self.form.unpack(state_to_portable(own, f"The state of {label}"))
        if any(getattr(value, "shape", ()) not in ((), shape) for value in state.values()):
            shape = shape_of(self.declaration, group, state) or shape  # if resized in place
        return shape, describe(self.declaration, shape, group, state)

    def accept(self, arrival: Arrival) -> OptimizerState:
        saved = arrival.saved
        if is_relative(saved, type(self.optimizer)):
            saved = redeclared(saved, self.declaration)
        return saved

    def declare(
        self, param: Tensor, group: ParamGroup, options: ParamGroup, saved: ParamState, shape: Shape
    ) -> dict[str, ResolvedSlot]:
        holder = Holder(self.optimizer, group, param)
        slots = {n: s for n, s in as_saved(holder, saved, shape).items() if is_entry(n)}
        for name, declared in self.declaration.slots(shape, options).items():
            slot, held = declared.resolve(shape), saved.slots.get(name)
            if held and held.slot.storage == PLAIN and slot.axes != ():
                slots[name] = held.slot  # sparse momentum, or None
            else:
                was = held.slot.storage if held else None
                storage = self.form.storage(holder, slot, was, saved.dtype)
                slots[name] = slot if storage == slot.storage else replace(slot, storage=storage)
        if self.facts.counter and STEP in saved.slots:
            slots.setdefault(STEP, saved.slots[STEP].slot)
        return slots

    def device_of(self, param: Tensor) -> torch.device:
        return param.device

    def clear(self, shared: dict[Any, Any]) -> None:
        state = self.optimizer.state
        self._links = {p: self._links_in(state[p]) for p, _ in self.members() if p in state}
        self._copies_of_weights = []
        state.clear()
        state.update(from_portable(shared))

    def put(self, param: Tensor, group: ParamGroup, state: dict[str, Any]) -> None:
        holder = Holder(self.optimizer, group, param)
        if not state and allocates_when_built(type(self.optimizer)) and not self.facts.progress:
            state = self._initial(holder)
        state = {key: placed(key, value, param, group) for key, value in state.items()}
        if self.facts.counter and not isinstance(state.get(STEP), Tensor):
            state.pop(STEP, None)  # it stood for the group's count
        state |= {key: state[key].reshape(-1) for key in self.facts.flat if key in state}
        packed = state and self.form.pack(holder, state)
        state = {place_of(name)[-1]: value for name, value in packed.items()}
        if state := state | self._links.get(param, {}):
            self.optimizer.state[param] = state

    def _initial(self, holder: Holder) -> dict[str, Any]:
        param = holder.param
        state: dict[str, Any] = {}
        nothing = ParamState(tuple(param.shape), holder.dtype)
        for key, slot in self.declare(
            param, holder.group, holder.group, nothing, param.shape
        ).items():
            if slot.storage == PLAIN:
                state[key] = int(slot.init)
            elif slot.is_elementwise(param.shape) and slot.role is not Role.WEIGHTS:
                dtype = torch_dtype(slot.storage.dtype)
                state[key] = torch.full_like(param, slot.init, dtype=dtype)
            else:
                state[key] = initial(slot, "cpu", param.detach()).parts[""]
                self._copies_of_weights += [(param, key)] * (slot.role is Role.WEIGHTS)
        return state

    def follow_weights(self) -> None:
        for param, group in self.members():
            if state := self.optimizer.state.get(param):
                self.form.follow_weights(Holder(self.optimizer, group, param), state)
        for param, key in self._copies_of_weights:
            self.optimizer.state[param][key].copy_(
                param.reshape_as(self.optimizer.state[param][key])
            )
