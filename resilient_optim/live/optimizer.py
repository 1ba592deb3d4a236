"""Read the state of one live optimizer as a snapshot, by name, and install new state."""

from __future__ import annotations

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..migration.masters.values import apart, remainder_in, without_remainder
from ..migration.matching.links import Link
from ..migration.matching.routes import Route, SourceMap
from ..migration.names import strip_wrappers
from ..migration.optimizer_plan import Arrival
from ..migration.remap import remap
from ..schema.errors import (
    InvalidArgumentError,
    MismatchError,
    PartialLoadError,
    ResilientOptimWarning,
)
from ..schema.slots import KEY, PLAIN, ResolvedSlot, Shape, part_key
from ..schema.snapshot import SOLE, Group, OptimizerState, ParamState, SlotState, TensorRef
from ..tensors.portable import from_portable, in_memory, to_portable, with_refs
from ..tensors.refs import MemoryRef, dtype_name
from ..tensors.regions import Region, distributed_like, is_distributed
from .adapters.admitting import without_absent_objects
from .adapters.base import Adapter
from .adapters.choosing import adapt, unwrap
from .adapters.places import is_optimizer
from .model import LiveModel, shape_of
from .parking import PARKING, Parked, Parking, parking_of
from .placement import follows_rows, local_rows, slot_region, with_owner


def portable_options(options: dict[str, Any], where: str) -> dict[str, Any]:
    return dict(to_portable(options, where, scalars=True, objects=True))


Fetch = Callable[[str, dict[str, SlotState]], None]
_STEP_BEFORE = "_resilient_optim_step_before_partial_load"


def _refuse(optimizer: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise PartialLoadError(
        f"{type(optimizer).__name__} and its model are partly loaded, since a load with low_memory "
        "failed. Load a checkpoint into them, or build them anew."
    )


def _on_host(ref: TensorRef) -> TensorRef:
    if not isinstance(ref, MemoryRef):
        return MemoryRef(ref.read().cpu())
    moved = copy.copy(ref)
    moved.tensor = ref.tensor.cpu()
    return moved


class Installation(NamedTuple):
    """State whose tensors are in memory, and the options to set in each group."""

    state: OptimizerState
    updates: list[dict[str, Any]]


class LiveOptimizer:
    """An optimizer without its framework's wrappers, with a name for each parameter."""

    def __init__(
        self,
        key: str,
        optimizer: Optimizer,
        model: LiveModel | None,
        adapt: Callable[[Any], Adapter] = adapt,
    ) -> None:
        self.key, self.model = key, model
        self.optimizer: Any = unwrap(optimizer)
        groups = getattr(self.optimizer, "param_groups", ())
        listed = groups and not any(isinstance(group["params"], Tensor) for group in groups)
        if not listed and (groups or isinstance(self.optimizer, Optimizer)):
            raise InvalidArgumentError(
                f"{type(self.optimizer).__name__} does not list the model's parameters in "
                "param_groups. Pass the optimizer inside it, and the rest among the extras."
            )
        if not is_optimizer(self.optimizer):
            raise InvalidArgumentError(
                f"Expected a torch optimizer or a dict of them, not {type(optimizer).__name__}. "
                "The order of the arguments is: location, optimizer, model."
            )
        self.adapter = adapt(self.optimizer)
        self.name, self.family = self.adapter.name, self.adapter.family
        self.kinds = self.adapter.kinds
        self.named, self.names = self._find_names()
        self.members = {name: (param, group) for name, param, group in self._members()}

    def _find_names(self) -> tuple[bool, list[list[str]]]:
        found = []
        for index, group in enumerate(self.optimizer.param_groups):
            own = group.get("param_names") or ()
            own = own if len(own) == len(group["params"]) else [None] * len(group["params"])
            found.append(
                [self._name(p, name, index) for p, name in zip(group["params"], own, strict=True)]
            )
        uses = Counter(name for names in found for name in set(names))
        distinct = {id(p) for group in self.optimizer.param_groups for p in group["params"]}
        if None not in uses and len(uses) == len(distinct):
            return True, found  # type: ignore[return-value]
        if self.model is not None:
            raise InvalidArgumentError(
                f"The optimizer has several parameters called {uses.most_common(1)[0][0]!r}. "
                "Pass a model that holds them all."
            )
        prefix = "" if self.key == SOLE else f"{self.key}/"
        positions = iter(range(sum(map(len, found))))
        return False, [[f"{prefix}{next(positions)}" for _ in names] for names in found]

    def _name(self, param: Tensor, own: str | None, group: int) -> str | None:
        if self.model is not None and id(param) in self.model.names:
            return self.model.names[id(param)][0]
        name = None if own is None else strip_wrappers(own)
        if self.model is not None and (name is None or name in self.model.tensors):
            raise MismatchError(
                f"Group {group} of the optimizer holds {name or 'a parameter'} of shape "
                f"{tuple(param.shape)}, which is not one of the model's.",
                advice="If the model was edited after the optimizer was built, call "
                "resilient_optim.rebind(optimizer, model). Otherwise pass a module that holds "
                "all the parameters, or a dict of modules.",
            )
        return name

    def _members(self) -> Iterator[tuple[str, Tensor, dict[str, Any]]]:
        for names, group in zip(self.names, self.optimizer.param_groups, strict=True):
            for name, param in zip(names, group["params"], strict=True):
                yield name, param, group

    # Reading

    def is_frozen(self, param: Tensor) -> bool:
        return self.adapter.is_frozen(param)

    def outline(self) -> OptimizerState:
        """The groups and parameters, without state."""
        options = map(self.adapter.options, self.adapter.groups)
        groups = [
            Group(list(dict.fromkeys(names)), portable_options(own, f"param_groups[{index}]"))
            for index, (names, own) in enumerate(zip(self.names, options, strict=True))
        ]
        params = {
            name: ParamState(shape_of(name, p), dtype_name(p.dtype), frozen=self.is_frozen(p))
            for name, (p, _) in self.members.items()
        }
        return OptimizerState(
            self.name, self.family, groups, params, self.named, {}, self.adapter.facts
        )

    def capture(self) -> OptimizerState:
        """The state, by reference. Nothing is allocated or changed."""
        if _STEP_BEFORE in vars(self.optimizer):
            _refuse(self.optimizer)
        return self._capture()

    def _capture(self) -> OptimizerState:
        result = self.outline()
        held, result.shared = self.adapter.read({p: name for name, (p, _) in self.members.items()})
        for name, (param, _) in self.members.items():
            shape, slots = held[param]
            for key, own in () if self.adapter.is_partial else slots.items():
                if (owner := self.adapter.keeper_of(param, own.slot)) is not None:
                    slots[key] = with_owner(own, owner)
            result.params[name].shape, result.params[name].slots = shape, slots
        names = {id(param): name for name, (param, _) in self.members.items()}
        names |= {key: known[0] for key, known in self.model.names.items()} if self.model else {}
        for name, parked in parking_of(self.optimizer).items():
            name = names.get(id(parked.param), name)
            if name not in result.params:
                result.params[name] = replace(parked.state, frozen=True)
            elif not result.params[name].slots:
                result.params[name] = replace(parked.state, frozen=result.params[name].frozen)
        return result

    def accept(self, arrival: Arrival) -> OptimizerState:
        saved = self.adapter.accept(arrival)
        if not saved.shared or saved.family != self.family:  # a conversion takes none of it
            return saved
        return without_absent_objects(saved, self.adapter.attributes(), arrival.warnings)

    def declare(
        self, name: str, options: dict[str, Any], saved: ParamState, shape: Shape
    ) -> dict[str, ResolvedSlot]:
        """The slots that a parameter should hold, given what was saved for it."""
        return self.adapter.declare(*self.members[name], options, saved, shape)

    def regions(self, name: str, held: SlotState) -> dict[str, Region | None]:
        """By part, the rows of a slot that belong here. Parked state is whole on every rank."""
        if name not in self.members:
            return {}
        place = partial(slot_region, self.adapter, self.members[name][0], held.slot)
        return {part: place(ref.shape) for part, ref in held.parts.items()}

    # Installing

    def backup(self, *, on_host: bool = False) -> Installation:
        """What puts the optimizer back as it is. Only shared state is refilled in place."""
        state = self._capture()
        state.shared = in_memory(state.shared)
        for held in state.params.values() if on_host else ():
            held.slots = {
                key: SlotState(
                    slot.slot,
                    {part: _on_host(ref) for part, ref in slot.parts.items()},
                    with_refs(slot.value, _on_host),
                )
                for key, slot in held.slots.items()
            }
        return Installation(state, [from_portable(group.options) for group in state.groups])

    def mark_partly_loaded(self, partly: bool) -> None:
        """While it is, it refuses to step and to be saved."""
        own = vars(self.optimizer)
        if partly and _STEP_BEFORE not in own:
            own[_STEP_BEFORE], own["step"] = own.get("step"), MethodType(_refuse, self.optimizer)
        elif not partly and _STEP_BEFORE in own:
            del own["step"]
            if step := own.pop(_STEP_BEFORE):  # a scheduler's wrapper
                own["step"] = step

    def install(self, installation: Installation, fetch: Fetch | None = None) -> None:
        """Replace all state, and update each group. `fetch` reads each parameter's in turn."""
        (state, updates), optimizer = installation, self.optimizer
        fixed = self.adapter.kinds.fixed
        self.adapter.set_options([{k: v for k, v in u.items() if k not in fixed} for u in updates])
        for group, planned in zip(self.adapter.groups, state.groups, strict=True):
            for key in group.keys() & set(state.facts.progress) - planned.options.keys():
                self.adapter.forget(group, key)
        self.adapter.clear(state.shared)
        parking = Parking()
        for name, held in state.params.items():
            if fetch:
                fetch(name, held.slots)
            if name in self.members:
                self._put(name, held.slots)
                held.slots = {} if fetch else held.slots  # it may have made copies
            else:
                parking[name] = Parked(held, self.model.tensors.get(name) if self.model else None)
        vars(optimizer).pop(PARKING, None)
        if parking:
            vars(optimizer)[PARKING] = parking
            watch_parking(optimizer)
        self.adapter.finish()

    def _put(self, name: str, slots: dict[str, SlotState]) -> None:
        param, group = self.members[name]
        flat = {}
        for key, held in slots.items():
            owner = self.adapter.keeper_of(param, held.slot)
            if held.slot.storage == PLAIN:
                flat[key] = from_portable(held.value, param.device)
            elif owner is not None and owner != torch.distributed.get_rank():
                continue
            for part, ref in held.parts.items():
                flat[part_key(key, part)] = self._tensor(held.slot, ref, param)
        self.adapter.put(param, group, flat)

    def _tensor(self, slot: ResolvedSlot, ref: TensorRef, param: Tensor) -> Tensor:
        if is_distributed(param):
            by_rows = follows_rows(self.adapter, param, slot)
            # DTensors do not mix with plain tensors, and a scalar's moments are DTensors too.
            shaped = slot.shape or (slot.power and not param.ndim)
            if by_rows or (shaped and self.adapter.computes_on_dtensors()):
                local = local_rows(ref, slot_region(self.adapter, param, slot, ref.shape))
                local = local.to(param.device).contiguous()
                return distributed_like(param, local, ref.shape, by_rows=by_rows)
        return ref.read()

    def unpark(self) -> None:
        """Install the parked state of the parameters that have since joined a group."""
        parking = parking_of(self.optimizer)
        names = {id(param): name for name, (param, _) in self.members.items()}
        for key, parked in list(parking.items()):
            name = names.get(id(parked.param), key)
            if name not in self.members:
                continue
            param, group = self.members[name]
            if parked.state.shape != param.shape:
                raise MismatchError(
                    f"{key} was parked as {parked.state.shape}, and is now {tuple(param.shape)}.",
                    advice="No weight was changed. Call resilient_optim.rebind(optimizer, model).",
                )
            route = Route(Link((key,), "identity"), [SourceMap(key, [None] * param.ndim)])
            declared = self.declare(
                name, self.adapter.options(group), parked.state, tuple(param.shape)
            )
            # Ours fit a remainder to their options themselves.
            remainder = remainder_in(parked.state) if KEY in declared else None
            state = without_remainder(parked.state) if remainder else parked.state
            remapped = remap(route, [state], apart(declared)[0], tuple(param.shape), None)
            remapped.slots |= {remainder.name: remainder.held} if remainder else {}
            if remapped.lost:
                warnings.warn(
                    f"{name} trains again, under options that do not fit all of its parked state: "
                    f"{', '.join(remapped.lost)}.",
                    ResilientOptimWarning,
                    stacklevel=4,
                )
            self._put(name, remapped.slots)
            del parking[key]
        self.adapter.finish()


def watch_parking(optimizer: Optimizer) -> None:
    """Have parked state restored before the first step after its parameter has joined a group."""
    hooks = getattr(optimizer, "_optimizer_step_pre_hooks", None)
    if parking_of(optimizer) and hooks is not None and _unpark_hook not in hooks.values():
        optimizer.register_step_pre_hook(_unpark_hook)


def _unpark_hook(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    size = sum(len(group["params"]) for group in optimizer.param_groups)
    parking = parking_of(optimizer)
    if parking and vars(parking).get("checked_at") != size:
        LiveOptimizer("", optimizer, None).unpark()
        vars(parking)["checked_at"] = size
