"""`State`: the typed view that an algorithm has of one parameter's entry in `optimizer.state`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from ...containers import Container, Dense, container_type
from ...containers.coding import encode
from ...kernels.masters import resized
from ...kernels.noise import noise, step_seed
from ...kernels.update import Outer, as_columns, clipped, working_dtype
from ...schema.errors import InvalidArgumentError
from ...schema.slots import (
    KEY,
    REMAINDERS,
    STATE_FORMATS,
    STEP,
    ResolvedSlot,
    Role,
    Shape,
    Storage,
    birth_name,
    birth_slot,
    part_key,
    remainder_slots,
)
from ...tensors.refs import dtype_name, torch_dtype
from ...tensors.regions import is_distributed
from ..sharding import WHOLE, Shard, held_as

_FORM = attrgetter("dtype", "shape", "device")


def find_container(flat: Mapping[str, Any], name: str, slot: ResolvedSlot) -> Container | None:
    """View a slot in a flat state, if its tensors are there and exactly as declared."""
    kind = container_type(slot.storage)
    parts = {}
    for part, (shape, dtype) in kind.layout(slot.storage, slot.shape).items():
        tensor = flat.get(part_key(name, part))
        if not isinstance(tensor, Tensor) or (tensor.shape, dtype_name(tensor.dtype)) != (
            shape,
            dtype,
        ):
            return None
        parts[part] = tensor
    return kind(slot.storage, slot.shape, parts)


def held_slots(
    flat: Mapping[str, Any], declared: Mapping[str, ResolvedSlot], shape: Shape, param: Tensor
) -> dict[str, tuple[ResolvedSlot, Container]]:
    """The declared slots, births and remainders that a flat state has, in whichever format."""
    births = {
        birth_name(a): birth_slot(a, shape) for a in range(len(shape)) if birth_name(a) in flat
    }
    remainders = {
        name: remainder_slots(dtype, 32)[name].resolve(shape)
        for name, dtype in REMAINDERS.items()
        if name in flat
    }
    found = {}
    for name, slot in {**declared, **births, **remainders}.items():
        for option in _forms(slot, shape, flat.get(name), param):
            if container := find_container(flat, name, option):
                found[name] = option, container
                break
    return found


def _forms(slot: ResolvedSlot, shape: Shape, dense: Any, param: Tensor) -> Iterator[ResolvedSlot]:
    yield slot
    for other, bands in product(STATE_FORMATS, (True, False)):
        yield held_as(slot.in_format(other, shape, bands), param)
    if isinstance(dense, Tensor):
        yield replace(slot, storage=Storage("dense", dtype_name(dense.dtype)))


def place(flat: dict[str, Any], name: str, parts: Mapping[str, Tensor]) -> None:
    """Put a container's parts into a flat state, instead of whatever the slot held."""
    for key in [key for key in flat if key.partition("::")[0] == name]:
        del flat[key]
    flat.update({part_key(name, part): tensor for part, tensor in parts.items()})


def in_declared_form(container: Container, slot: ResolvedSlot, device: torch.device) -> Container:
    """The same values in the declared container, on the given device."""
    if container.storage != slot.storage and slot.role is Role.REMAINDER:
        container = Dense.of(resized(container.parts[""], torch_dtype(slot.storage.dtype)))
    elif container.storage != slot.storage:
        exact = container.storage.kind == "dense"
        container = encode(slot.storage, container.parts[""] if exact else container.decode())
    container.parts = {name: part.to(device) for name, part in container.parts.items()}
    return container


class State(Mapping[str, Container]):
    """The containers of one parameter, by slot name.

    `shape`, `size` and `slots` are those of the whole parameter. Where it is sharded, the
    containers of the slots that `shard.cuts` hold this rank's part alone. `dtype` is what its
    step computes in.
    """

    clip: Tensor | None = None
    """During a step with `max_grad_norm`: the number by which to multiply the gradient."""
    leftover: str | None = None
    """The slot of a remainder from before the weight was cast, or `master_bits` was turned off."""

    def __init__(
        self,
        flat: dict[str, Any],
        param: Tensor,
        group: Mapping[str, Any],
        slots: dict[str, ResolvedSlot],
        containers: dict[str, Container],
        shard: Shard = WHOLE,
    ) -> None:
        self.shard, self.offset, self.distributed = shard, shard.offset, is_distributed(param)
        self.shape, self.device, self.size = param.shape, param.device, param.numel()
        self.dtype, self._weight_dtype = working_dtype(param), param.dtype
        self.slots, self._group = slots, group
        self._containers = containers
        self.flat, self._tensors = flat, list(flat.values())
        held = (container for name, container in containers.items() if name not in (STEP, KEY))
        self.parts = [part for container in held for part in container.parts.values()]
        self._forms = list(map(_FORM, self.parts))
        self._step = flat[STEP].numpy()  # shares its memory, and is far quicker to index
        self._key = flat[KEY].numpy()
        self._addresses = flat[STEP].data_ptr(), flat[KEY].data_ptr()
        self._births = [containers.get(birth_name(axis)) for axis in range(param.ndim)]
        self.has_births = any(self._births)
        own = (n for n, dtype in REMAINDERS.items() if dtype == dtype_name(param.dtype))
        self.remainder = next((containers[n].parts[""] for n in own if n in slots), None)

    def __getitem__(self, name: str) -> Container:
        return self._containers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._containers)

    def __len__(self) -> int:
        return len(self._containers)

    def is_view_of(self, flat: dict[str, Any], param: Tensor, group: Mapping[str, Any]) -> bool:
        """False once a tensor or the group is replaced, or a tensor is resized, moved or cast."""
        return (
            flat is self.flat
            and group is self._group
            and len(flat) == len(self._tensors)
            and all(map(is_, flat.values(), self._tensors))
            and (flat[STEP].data_ptr(), flat[KEY].data_ptr()) == self._addresses
            and list(map(_FORM, self.parts)) == self._forms
            and param.shape == self.shape
            and param.device == self.device
            and param.dtype == self._weight_dtype
        )

    def tensor(self, name: str) -> Tensor:
        """The tensor of a dense slot, to be changed in place."""
        parts = self._containers[name].parts
        if "" not in parts:
            raise InvalidArgumentError(
                f"The slot {name} is encoded, so it has no one tensor to change. Use its decode() "
                "and store(), or declare it with storage=resilient_optim.schema.slots.FP32."
            )
        return parts[""]

    @property
    def step(self) -> int:
        """The number of this parameter's updates, the one under way included."""
        return self._step.item()

    def advance(self) -> None:
        self._step[()] = self._step.item() + 1

    @property
    def seed(self) -> int:
        return step_seed(self._key.item(), self._step.item())

    def clipped(self, grad: Tensor) -> Tensor:
        """The gradient as the step must see it. It may be the same tensor, so do not change it."""
        return clipped(grad, self.clip)

    def noise(self, lane: int, shape: Shape) -> Tensor:
        """Random bits for `Container.store`. Use another `lane` for each tensor in a step."""
        return noise(self.seed, lane, shape, self.device, self.offset)

    def births(self, axis: int) -> Tensor | None:
        """For each index of an axis, the step at which an edit added it; None if none did."""
        births = self._births[axis]
        return births.parts[""] if births else None

    def correction_since(self, births: Tensor, decay: float, power: float = 1.0) -> Tensor:
        """`bias_correction` for statistics that began at these steps."""
        age = (self.step - births).clamp(min=1).to(self.dtype)
        if decay == 0:
            return torch.ones_like(age)
        return (-torch.expm1(age * math.log(decay))) ** -power

    def bias_correction(self, decay: float, power: float = 1.0) -> float | Outer:
        """`(1 - decay**t) ** -power`, where t counts the steps since an element was added."""
        if not self.has_births:
            return (1 - decay**self.step) ** -power

        def factors(axis: int) -> Tensor:
            births = self.births(axis)
            if births is None:
                births = torch.zeros(self.shape[axis], dtype=torch.int64, device=self.device)
            return self.shard.cut(self.correction_since(births, decay, power), axis)

        # The factor falls with age, so the largest among an element's indices is its own.
        first, *others = map(factors, range(len(self.shape)))
        if not others:
            return Outer(first.new_zeros(1), first, "max")
        return Outer(first, as_columns(others, "max"), "max")
