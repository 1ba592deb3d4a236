"""`DeclaredOptimizer`: state that is allocated, viewed and saved by its declared slots."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn

from ...containers import Container, Dense
from ...containers.coding import as_slot_state, initial
from ...containers.quanto import QuantoWeight, is_quanto
from ...declarations.describing import describe
from ...declarations.registry import NOTHING
from ...declarations.upgrading import lacks_bands
from ...kernels import dispatch
from ...kernels.masters import Master, completed
from ...kernels.update import Encoded
from ...live.adapters.base import HEADER
from ...live.optimizer import watch_parking
from ...live.parking import PARKING, parking_of
from ...migration.report import Report
from ...migration.rules import Rules
from ...schema.errors import InvalidArgumentError, MismatchError, warn
from ...schema.slots import (
    KEY,
    KEY_SLOT,
    MASTER_BITS,
    NARROW,
    REMAINDERS,
    STEP,
    STEP_SLOT,
    ResolvedSlot,
    Role,
    Shape,
    Slot,
    has_bands,
    remainder_slots,
)
from ...schema.snapshot import ParamState, SlotState
from ...tensors.portable import state_to_portable
from ...tensors.refs import dtype_name, torch_dtype
from ...tensors.regions import is_distributed, local_of
from ..sharding import WHOLE, Shard, TileShard, held_as, shard_of
from ..state_dicts.exchange import export_state_dict, import_state_dict
from .launch_cache import cacheable
from .param_names import Group, locations
from .state import State, held_slots, in_declared_form, place

_KNOWS_BANDS = "_knows_bands"
"""A pickle without it is from the release of format version 1."""


class DeclaredOptimizer(torch.optim.Optimizer):
    """The part of `ResilientOptimizer` that manages state. It has no `step`."""

    steps_shards: ClassVar[bool] = False
    """Set it beside an `update` that works on this rank's rows, with `state.shard`'s help."""
    steps_elementwise: ClassVar[bool] = False
    """Set that as well beside an `update` that needs no other element, and so suits any shard."""
    _locations: dict[Tensor, tuple[int, str | None]]

    def slots(self, shape: Shape, group: Group) -> dict[str, Slot]:
        """Declare the state of a parameter. The base class adds `step` and `rounding_key`."""
        return {}

    def slots_of(self, param: Tensor, shape: Shape, group: Group) -> dict[str, Slot]:
        """Override this instead of `slots` where the shape alone does not decide."""
        return self.slots(shape, group)

    @cacheable
    def weight(self, param: Tensor) -> Encoded:
        """The parameter, or its master, to `decode` in fp32 and `store` with rounding."""
        if type(param) is not nn.Parameter and is_quanto(param):
            return QuantoWeight(param._data, param._scale)  # type: ignore[attr-defined]
        view = self._views.get(param)
        if view is not None and view.remainder is not None:
            return Master(local_of(param), view.remainder)
        return Dense.of(local_of(param))

    # State

    def declare(
        self, param: Tensor, group: Group, shape: Shape | None = None
    ) -> dict[str, ResolvedSlot]:
        """Every slot that the parameter has under these options."""
        shape = tuple(param.shape if shape is None else shape)
        slots = {STEP: STEP_SLOT, KEY: KEY_SLOT, **self.slots_of(param, shape, group)}
        if not is_quanto(param):
            slots |= remainder_slots(dtype_name(param.dtype), group.get(MASTER_BITS))
        form = shape, group["state_format"], has_bands(group)
        found = {name: slot.resolve(*form) for name, slot in slots.items()}
        if param.dtype == torch.float64:
            found = {name: slot.widened() for name, slot in found.items()}
        return {name: held_as(slot, param) for name, slot in found.items()}

    def state_of(self, param: Tensor, group: Group) -> State:
        """The typed view of a parameter's state, which is allocated on first use."""
        flat, view = self.state[param], self._views.get(param)
        if view is None or not view.is_view_of(flat, param, group) or param in self._stale:
            view = self._bind(param, group, flat)
            if view.leftover:
                self._take_leftover(param, view, view.leftover)
                view = self._bind(param, group, flat)
            self._stale.discard(param)
        return view

    def _take_leftover(self, param: Tensor, view: State, name: str) -> None:
        """Add a remainder to a weight that was cast to another dtype, or else drop it."""
        weight, dtype = local_of(param).detach(), torch_dtype(REMAINDERS[name])
        if weight.dtype == dtype or (view.remainder is None and weight.itemsize == 2):
            warn(
                f"{type(self).__name__} drops the master weights that it had, and only their 16 "
                "bits remain. Set master_bits=24 or 32 to keep them."
            )
        else:
            target = Dense.of(weight) if view.remainder is None else Master(weight, view.remainder)
            target.store(completed(weight, view.tensor(name), dtype))
        del view.flat[name]

    def take_leftovers(self) -> None:
        """Do now what the next step would, for the masters of weights that were cast."""
        for group in self.param_groups:
            for param in filter(self._stale.__contains__, group["params"]):
                if param in self._views and self._views[param].leftover:
                    self.state_of(param, group)

    def _bind(self, param: Tensor, group: Group, flat: dict[str, Any]) -> State:
        dispatch.check_backend(group["backend"], param.device)
        shard, absent = self._checked_shard(param, group, self.label(param)), self._absent(param)
        declared = self.declare(param, group)
        held = held_slots(flat, declared, tuple(param.shape), param)
        present = {key.partition("::")[0] for key in flat}
        misfits = present & set(declared) - set(held)
        if (
            misfits
            or self._exchanges_slots(param, present, declared)
            or (flat and self._state_shape(param) != param.shape)
        ):
            raise MismatchError(
                f"The state of {self.label(param)} was made for another shape or other options.",
                advice="No weight was changed. Call resilient_optim.rebind(optimizer, model).",
            )
        slots = {name: slot for name, (slot, _) in held.items()} | declared
        self._views.pop(param, None)
        containers = {}
        parts: dict[str, dict[str, Tensor]] = {}
        for name, slot in slots.items():
            rows = shard if isinstance(shard, TileShard) and shard.cuts(slot) else None
            found = self._taken(held[name][1], rows, param) if name in held else None
            if absent and slot.shape and slot.role is not Role.REMAINDER:
                parts[name] = {}
                continue
            own = rows.local_slot(slot) if rows else slot
            made = containers[name] = self._container(name, own, found, param, group)
            parts[name] = rows.distribute(slot, made) if rows else made.parts
        for name, tensors in parts.items():
            place(flat, name, tensors)
        view = self._views[param] = State(flat, param, group, slots, containers, shard)
        view.leftover = next((n for n in REMAINDERS if n in slots and n not in declared), None)
        if view.leftover:
            self._stale.add(param)
        return view

    def _exchanges_slots(
        self, param: Tensor, present: set[str], declared: dict[str, ResolvedSlot]
    ) -> bool:
        """Whether new slots would start from nothing at a late step, in the place of its own."""
        view = self._current_view(param)
        if view is None or not present or not view.step:
            return False
        old, new = (
            {name for name, slot in slots.items() if slot.role in (Role.AVERAGE, Role.SUM)}
            for slots in (view.slots, declared)
        )
        return bool(old - new) and bool(new - present)

    def _container(
        self, name: str, slot: ResolvedSlot, found: Container | None, param: Tensor, group: Group
    ) -> Container:
        device = torch.device("cpu") if name in (STEP, KEY) else param.device
        if found is not None:
            return in_declared_form(found, slot, device)
        if name == KEY:
            return Dense.of(torch.tensor(self.key_of(param, group), device=device))
        weight = self.weight(param).decode() if slot.role is Role.WEIGHTS else None
        return initial(slot, device, weight)

    def key_of(self, param: Tensor, group: Group) -> int:
        """A random number from the seed and the parameter's name, the same in every process."""
        position, name = self._locate(param)
        name = name and name.removeprefix("module.")  # so that DDP rounds as one process does
        return xxhash.xxh3_64_intdigest(f"{int(group['seed'])}/{name or position}".encode()) >> 1

    def _current_view(self, param: Tensor) -> State | None:
        """The last view, unless the parameter's entry in `state` has been replaced since."""
        view = self._views.get(param)
        return view if view is not None and view.flat is self.state.get(param) else None

    def _state_shape(self, param: Tensor) -> Shape:
        view = self._current_view(param)
        return tuple(param.shape if view is None else view.shape)

    def describe(self, param: Tensor, group: Group) -> tuple[Shape, dict[str, SlotState]]:
        """The shape that a parameter's state was made for, and its slots. Changes nothing."""
        flat, shape = self.state.get(param, {}), self._state_shape(param)
        if not flat:
            return tuple(param.shape), {}
        view = self._views.get(param)
        held = held_slots(flat, view.slots, shape, param) if view is not None else {}
        held |= held_slots(flat, self.declare(param, group, shape), shape, param)
        rest = {key: value for key, value in flat.items() if key.partition("::")[0] not in held}
        slots = {name: as_slot_state(slot, container) for name, (slot, container) in held.items()}
        if self._absent(param):
            declared = self.declare(param, group, shape)
            slots = {name: SlotState(slot) for name, slot in declared.items()} | slots
        return shape, slots | describe(
            NOTHING, shape, group, state_to_portable(rest, self.label(param))
        )

    def refresh(self) -> None:
        """Rebuild the cached views, after state or parameters were replaced from outside."""
        self._views.clear()
        self.forget_names()
        for group in self.param_groups:
            for param in group["params"]:
                if STEP in self.state.get(param, ()):
                    self._bind(param, group, self.state[param])  # which changes no weight

    # Ranks

    def follows_rows(self, param: Tensor, slot: ResolvedSlot) -> bool:
        """Whether a slot's parts are DTensors, sharded as the parameter is."""
        return is_distributed(param) and shard_of(param).cuts(slot)

    def owner_of(self, param: Tensor) -> int | None:
        """The global rank that alone keeps a parameter's state, but for its scalars, if any."""
        return None

    def _absent(self, param: Tensor) -> bool:
        owner = self.owner_of(param)
        return owner is not None and owner != dist.get_rank()

    def _taken(self, held: Container, rows: TileShard | None, param: Tensor) -> Container:
        if any(is_distributed(p) and not (rows and rows.matches(p)) for p in held.parts.values()):
            raise MismatchError(
                f"The state of {self.label(param)} is not sharded as the parameter is.",
                advice="No weight was changed. To cut state anew, save it and load it with "
                "resilient_optim or torch.distributed.checkpoint.",
            )
        return rows.take(held) if rows else held

    def _checked_shard(self, param: Tensor, group: Group, label: str) -> Shard:
        kind = type(self)
        shard = shard_of(param, f"{kind.__name__}: {label}")
        if not is_distributed(param):
            return WHOLE
        if group.get("stochastic_accumulation"):
            raise InvalidArgumentError(
                f"{kind.__name__}: stochastic_accumulation cannot reach the gradient of {label}, "
                "a DTensor. Keep the shards in fp32, with FSDP2's MixedPrecisionPolicy."
            )
        # A step that was written for whole tensors would compute statistics of the shard alone.
        marks = {"steps_shards", "update", "update_cohort", "optimizer_step"}
        stepper = next(base for base in kind.__mro__ if marks & vars(base).keys())
        if not vars(stepper).get("steps_shards"):
            raise InvalidArgumentError(
                f"{kind.__name__}: {label} is a DTensor, but {stepper.__name__} has a step of its "
                "own and does not set steps_shards. See docs/sharding.md, or use DDP."
            )
        if type(shard) is TileShard and not (
            vars(stepper).get("steps_elementwise")
            and all(map(shard.can_cut, self.declare(param, group).values()))
        ):
            raise InvalidArgumentError(
                f"{kind.__name__}: {label} is placed as {shard.param.placements}, as by tensor "
                f"parallelism, but {kind.__name__} is not elementwise and needs whole rows: "
                "Shard(0) on one axis of the mesh. Give such parameters to Adam8bit, AdamW, Lion "
                "or MADGRAD."
            )
        return shard

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        # A flattened state_dict gives back only those keys that the live group has.
        group[HEADER] = ""
        try:
            for name, param in zip(_labels(group), group["params"], strict=True):
                self._checked_shard(param, group, name)
        except InvalidArgumentError:
            self.param_groups.pop()
            raise

    # Names

    def name_of(self, param: Tensor) -> str | None:
        """The parameter's name, if the optimizer was given names."""
        return self._locate(param)[1]

    def is_frozen(self, param: Tensor) -> bool:
        """Whether the user has frozen a parameter. One that is swapped out is not frozen."""
        return not param.requires_grad

    def label(self, param: Tensor) -> str:
        """How a message refers to a parameter."""
        position, name = self._locate(param)
        return name or f"parameter {position} of shape {tuple(param.shape)}"

    def forget_names(self) -> None:
        """Clear the cached names, after the groups' parameters were changed from outside."""
        self._locations.clear()

    def _locate(self, param: Tensor) -> tuple[int, str | None]:
        if param not in self._locations:
            self._locations = locations(self.param_groups)
        return self._locations[param]

    # Copies and state dictionaries

    def _reset_caches(self) -> None:
        self._views: dict[Tensor, State] = {}
        self._stale: set[Tensor] = set()
        self._locations = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {PARKING: parking_of(self), _KNOWS_BANDS: True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._reset_caches()
        for group in () if _KNOWS_BANDS in state else self.param_groups:
            described = (self.describe(param, group) for param in group["params"])
            if lacks_bands(group, (ParamState(shape, "", slots) for shape, slots in described)):
                group[NARROW] = False
        watch_parking(self)
        self.refresh()

    def state_dict(self) -> dict[str, Any]:
        """As torch's, with the declarations and shapes that loading by name needs."""
        return export_state_dict(self)

    def load_state_dict(  # type: ignore[override]
        self, state_dict: dict[str, Any], migrate: bool | Rules | None = None
    ) -> Report:
        """Load by parameter name, whole or not at all. No state is cast to the weights' dtype.

        `migrate` overrides, for this call, the policy that the optimizer was built with.
        """
        return import_state_dict(self, state_dict, migrate)


def _labels(group: Group) -> list[str]:
    return group.get("param_names") or [f"a parameter of {p.shape}" for p in group["params"]]
