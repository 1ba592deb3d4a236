"""Read the state of one live optimizer, ours or any other, as a snapshot, and install new state."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..containers.coding import initial
from ..migration.groups import PROGRESS, GroupPlan
from ..migration.matching.links import Link
from ..migration.matching.routes import Route, SourceMap
from ..migration.names import strip_wrappers
from ..migration.remap import redeclare, remap
from ..schema.errors import InvalidArgumentError, MismatchError, ResilientOptimWarning
from ..schema.slots import PLAIN, STEP, ResolvedSlot, Role, Shape, part_key
from ..schema.snapshot import SOLE, Group, OptimizerState, ParamState, SlotState, TensorRef
from ..tensors.portable import from_portable, to_portable
from ..tensors.refs import MemoryRef, dtype_name
from ..tensors.regions import Region, distributed_like, is_distributed
from . import stock
from .model import LiveModel, shape_of
from .parking import PARKING, Parked, Parking, parking_of
from .placement import follows_rows, local_rows, owner_of, slot_region, with_owner

HEADER = "resilient_optim"
"""The key under which `state_dict()` adds declarations to a group."""
STRUCTURE = ("params", "param_names", HEADER)
_WRAPPERS = ("AcceleratedOptimizer", "LightningOptimizer", "FabricOptimizer")
_OWN_KEYS = "state_dict keys"


def unwrap(optimizer: Any) -> Any:
    while any(kind.__name__ in _WRAPPERS for kind in type(optimizer).__mro__):
        optimizer = optimizer.optimizer
    return optimizer


def options_of(group: dict[str, Any], where: str) -> dict[str, Any]:
    options = {key: value for key, value in group.items() if key not in STRUCTURE}
    return dict(to_portable(options, where, scalars=True))


class LiveOptimizer:
    """An optimizer without its framework's wrappers, with a name for each parameter."""

    def __init__(self, key: str, optimizer: Optimizer, model: LiveModel | None) -> None:
        self.key, self.model = key, model
        self.optimizer: Any = unwrap(optimizer)
        if not isinstance(unwrap(optimizer), Optimizer):
            raise InvalidArgumentError(
                f"Expected a torch optimizer or a dict of them, not {type(optimizer).__name__}. "
                "The order of the arguments is: location, optimizer, model."
            )
        kind = type(self.optimizer)
        self.ours = hasattr(kind, "state_of") and hasattr(kind, "declare")
        self.name = stock.class_name(kind)
        if self.name.startswith("resilient_optim."):
            self.name = f"resilient_optim.{kind.__name__}"
        self.family = (
            (self.optimizer.family or kind.__name__) if self.ours else stock.family_of(kind)
        )
        self.progress = self.optimizer.progress if self.ours else PROGRESS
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
                "all the parameters, such as an nn.ModuleDict.",
            )
        return name

    def _members(self) -> Iterator[tuple[str, Tensor, dict[str, Any]]]:
        for names, group in zip(self.names, self.optimizer.param_groups, strict=True):
            for name, param in zip(names, group["params"], strict=True):
                yield name, param, group

    # Reading

    def is_frozen(self, param: Tensor) -> bool:
        return self.optimizer.is_frozen(param) if self.ours else not param.requires_grad

    def outline(self) -> OptimizerState:
        """The groups and parameters, without state."""
        groups = [
            Group(list(dict.fromkeys(names)), options_of(group, f"param_groups[{index}]"))
            for index, (names, group) in enumerate(
                zip(self.names, self.optimizer.param_groups, strict=True)
            )
        ]
        params = {
            name: ParamState(shape_of(name, p), dtype_name(p.dtype), frozen=self.is_frozen(p))
            for name, (p, _) in self.members.items()
        }
        return OptimizerState(self.name, self.family, groups, params, self.named)

    def capture(self) -> OptimizerState:
        """The state, by reference. Nothing is allocated or changed."""
        result = self.outline()
        for name, (param, group) in self.members.items():
            if self.ours:
                shape, slots = self.optimizer.describe(param, group)
                if (owner := owner_of(self.optimizer, param)) is not None:
                    slots = {key: with_owner(held, owner) for key, held in slots.items()}
            else:
                held = self.optimizer.state.get(param, {})
                shape = stock.shape_of(self.family, tuple(param.shape), group, held)
                slots = stock.describe(self.family, shape, group, held, f"The state of {name}")
            result.params[name] = replace(result.params[name], shape=shape, slots=slots)
        names = {id(param): name for name, (param, _) in self.members.items()}
        names |= {key: known[0] for key, known in self.model.names.items()} if self.model else {}
        for name, parked in parking_of(self.optimizer).items():
            name = names.get(id(parked.param), name)
            if name not in result.params:
                result.params[name] = replace(parked.state, frozen=True)
            elif not result.params[name].slots:
                result.params[name] = replace(parked.state, frozen=result.params[name].frozen)
        shared = {k: v for k, v in self.optimizer.state.items() if not isinstance(k, Tensor)}
        if not self.ours and type(self.optimizer).state_dict is not Optimizer.state_dict:
            own = self.optimizer.state_dict()
            own = {k: v for k, v in own.items() if k not in ("state", "param_groups")}
            shared |= {_OWN_KEYS: own} if own else {}
        result.shared = to_portable(shared, "optimizer.state")
        return result

    def declare(
        self, name: str, options: dict[str, Any], saved: ParamState, shape: Shape
    ) -> dict[str, ResolvedSlot]:
        """The slots that a parameter should hold, given what was saved for it."""
        param, group = self.members[name]
        dtype = dtype_name(param.dtype)
        options = from_portable(options) | {key: group[key] for key in STRUCTURE if key in group}
        known = {
            key: slot for key, slot in redeclare(saved, shape).items() if slot.role is not Role.KEY
        }
        if self.ours:
            self.optimizer.validate(
                self.optimizer.defaults | options | {"lr": self.optimizer.defaults.get("lr")}
            )
            unknown = {key: slot for key, slot in known.items() if slot.role is Role.OTHER}
            declared: dict[str, ResolvedSlot] = self.optimizer.declare(param, options, shape)
            return declared | {
                k: s for k, s in unknown.items() if k not in declared and s.axes == ()
            }
        return stock.declare_like(self.family, shape, dtype, options, known, saved.dtype)

    def regions(self, name: str, held: SlotState) -> dict[str, Region | None]:
        """By part, the rows of a slot that belong here. Parked state is whole on every rank."""
        if name not in self.members:
            return {}
        place = partial(slot_region, self.optimizer, self.members[name][0], held.slot)
        return {part: place(ref.shape) for part, ref in held.parts.items()}

    # Installing

    def install(
        self, state: OptimizerState, plans: list[GroupPlan], shared: dict[Any, Any]
    ) -> None:
        """Replace all state by tensors that are already in memory."""
        optimizer = self.optimizer
        for plan, group in zip(plans, optimizer.param_groups, strict=True):
            for key, value in plan.updates.items():
                set_option(group, key, value)
        if own := shared.pop(_OWN_KEYS, None):
            optimizer.load_state_dict(optimizer.state_dict() | own)
        optimizer.state.clear()
        if self.ours:
            optimizer.refresh()  # frees the old tensors before the new ones reach the device
        optimizer.state.update(shared)
        parking = Parking()
        for name, held in state.params.items():
            if name in self.members:
                self._put(name, held.slots)
            else:
                parking[name] = Parked(held, self.model.tensors.get(name) if self.model else None)
        vars(optimizer).pop(PARKING, None)
        if parking:
            vars(optimizer)[PARKING] = parking
            watch_parking(optimizer)
        if self.ours:
            optimizer.refresh()

    def _put(self, name: str, slots: dict[str, SlotState]) -> None:
        param, group = self.members[name]
        owner = owner_of(self.optimizer, param)
        elsewhere = owner is not None and owner != torch.distributed.get_rank()
        flat = {}
        if not slots and self.family == "adagrad":  # it allocates when it is built, not on demand
            for key, slot in stock.declare(self.family, tuple(param.shape), group).items():
                resolved = slot.resolve(tuple(param.shape))
                tensor = initial(resolved, "cpu", None).parts[""]
                first = MemoryRef(tensor if key == STEP else tensor.to(param.dtype))
                flat[key] = self._tensor(key, resolved, first, name)
        for key, held in slots.items():
            if held.slot.storage == PLAIN:
                flat[key] = _moved(from_portable(held.value), param.device)
            elif held.slot.shape and elsewhere:
                continue
            for part, ref in held.parts.items():
                flat[part_key(key, part)] = self._tensor(key, held.slot, ref, name)
        if flat:
            self.optimizer.state[param] = flat

    def _tensor(self, key: str, slot: ResolvedSlot, ref: TensorRef, name: str) -> Tensor:
        param, _ = self.members[name]
        if is_distributed(param):
            by_rows = follows_rows(self.optimizer, param, slot)
            # Torch's optimizers compute on DTensors, which do not mix with plain ones.
            if by_rows or (not self.ours and slot.shape):
                local = local_rows(ref, slot_region(self.optimizer, param, slot, ref.shape))
                local = local.to(param.device).contiguous()
                return distributed_like(param, local, ref.shape, by_rows=by_rows)
        return self._placed(key, ref.read(), name)

    def _placed(self, key: str, tensor: Tensor, name: str) -> Tensor:
        param, group = self.members[name]
        if self.ours:
            return tensor.contiguous()  # `refresh` moves it to the device
        if key == STEP and not (group.get("fused") or group.get("capturable")):
            return tensor.cpu()
        if tensor.shape == param.shape and not param.is_contiguous():
            # Fused optimizers assume that the state has the same strides as the weights.
            return torch.empty_like(param, dtype=tensor.dtype).copy_(tensor)
        return tensor.to(param.device)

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
                name, options_of(group, "the group"), parked.state, tuple(param.shape)
            )
            remapped = remap(route, [parked.state], declared, tuple(param.shape), None)
            if remapped.lost:
                warnings.warn(
                    f"{name} trains again, under options that do not fit all of its parked state: "
                    f"{', '.join(remapped.lost)}.",
                    ResilientOptimWarning,
                    stacklevel=4,
                )
            self._put(name, remapped.slots)
            del parking[key]


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.to(device)
    if type(value) is dict:
        return {key: _moved(member, device) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_moved(member, device) for member in value)
    return value


def set_option(group: dict[str, Any], key: str, value: Any) -> None:
    """Set an option, in the form that the group has it: a tensor rate stays a tensor."""
    group[key] = _like(group[key], value) if key in group else value


def _like(old: Any, new: Any) -> Any:
    number = isinstance(new, int | float) or (isinstance(new, Tensor) and new.numel() == 1)
    if isinstance(old, Tensor) and old.numel() == 1 and number:
        return torch.full_like(old, float(new))
    if isinstance(old, float) and number and isinstance(new, Tensor):
        return new.item()
    if isinstance(old, tuple) and isinstance(new, tuple | list) and len(old) == len(new):
        return tuple(map(_like, old, new))
    return new


def watch_parking(optimizer: Optimizer) -> None:
    """Have parked state restored before the first step after its parameter has joined a group."""
    if parking_of(optimizer) and _unpark_hook not in optimizer._optimizer_step_pre_hooks.values():
        optimizer.register_step_pre_hook(_unpark_hook)


def _unpark_hook(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    size = sum(len(group["params"]) for group in optimizer.param_groups)
    parking = parking_of(optimizer)
    if parking and vars(parking).get("checked_at") != size:
        LiveOptimizer("", optimizer, None).unpark()
        vars(parking)["checked_at"] = size
