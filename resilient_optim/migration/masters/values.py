"""A snapshot's master weights, joined from a weight and a remainder, or split into them, lazily."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...containers.coding import cast, check_layout, streamed
from ...kernels import masters
from ...schema.slots import REMAINDERS, ResolvedSlot, Storage
from ...schema.snapshot import ParamState, SlotState, Snapshot, TensorRef, Weight
from ...tensors.refs import ComputedRef, padded, torch_dtype


def _computed(dtype: str, function: Callable[..., Tensor], *refs: TensorRef) -> TensorRef:
    """An elementwise function, on the device of its first argument."""

    def compute(rows: range | None) -> Tensor:
        first, *others = (padded(ref).read(rows) for ref in refs)
        return function(first, *(other.to(first.device) for other in others))

    return streamed(ComputedRef(refs[0].shape, dtype, compute))


class Remainder(NamedTuple):
    """A remainder slot with its name, which tells the dtype of the weight that it completes."""

    name: str
    held: SlotState

    @property
    def values(self) -> TensorRef:
        check_layout(self.held, self.name)
        return self.held.parts[""]

    @property
    def bits(self) -> int:
        """Of the master."""
        return 16 + 8 * torch_dtype(self.held.slot.storage.dtype).itemsize

    def joined(self, weight: TensorRef) -> TensorRef:
        """The master."""
        dtype = torch_dtype(REMAINDERS[self.name])
        wide = "float64" if weight.dtype == "float64" else "float32"
        return _computed(wide, lambda w, r: masters.completed(w, r, dtype), weight, self.values)

    def resized(self, storage: Storage) -> Remainder:
        """With the number of bits of another `master_bits`."""
        if storage == self.held.slot.storage:
            return self
        narrow = torch_dtype(storage.dtype)
        values = _computed(storage.dtype, lambda r: masters.resized(r, narrow), self.values)
        return Remainder(
            self.name, SlotState(replace(self.held.slot, storage=storage), {"": values})
        )


def remainder_in(state: ParamState | None) -> Remainder | None:
    slots = state.slots if state else {}
    return next((Remainder(name, slots[name]) for name in REMAINDERS if name in slots), None)


def without_remainder(state: ParamState) -> ParamState:
    return replace(state, slots={n: held for n, held in state.slots.items() if n not in REMAINDERS})


def apart(
    declared: Mapping[str, ResolvedSlot],
) -> tuple[dict[str, ResolvedSlot], Remainder | None]:
    """The declared slots but the remainder; and that, without values."""
    wanted = (Remainder(n, SlotState(declared[n])) for n in REMAINDERS if n in declared)
    return {n: slot for n, slot in declared.items() if n not in REMAINDERS}, next(wanted, None)


def remainders_of(snapshot: Snapshot) -> dict[str, Remainder]:
    states = (each for held in snapshot.optimizers.values() for each in held.params.items())
    return {name: found for name, state in states if (found := remainder_in(state))}


def as_master(weight: Weight, remainder: Remainder | None) -> Weight:
    """The master in place of the weight, if there is one and the weight's values were saved."""
    if remainder is None or set(weight.parts) != {""} or weight.shape != remainder.held.slot.shape:
        return weight
    master = remainder.joined(weight.parts[""])
    return replace(weight, dtype=master.dtype, parts={"": master}, fingerprint="", live=None)


def with_master_weights(snapshot: Snapshot) -> Snapshot:
    """The masters as the weights, and state without remainders."""
    if not (remainders := remainders_of(snapshot)):
        return snapshot
    weights = {name: as_master(w, remainders.get(name)) for name, w in snapshot.weights.items()}
    optimizers = {
        key: replace(held, params={n: without_remainder(p) for n, p in held.params.items()})
        for key, held in snapshot.optimizers.items()
    }
    return replace(snapshot, weights=weights, optimizers=optimizers)


def remainder_to(master: TensorRef, weight: TensorRef, like: Remainder) -> Remainder:
    """What completes `weight` to `master`, where it is a rounding of that."""
    dtype = like.held.slot.storage.dtype
    narrow = torch_dtype(dtype)
    values = _computed(dtype, lambda m, w: masters.remainder_to(m, w, narrow), master, weight)
    return Remainder(like.name, SlotState(like.held.slot, {"": values}))


def split(master: TensorRef, like: Remainder) -> tuple[TensorRef, Remainder]:
    """The weight is torch's cast, but for exact ties at 32 bits, which only one side completes."""
    name, slot = REMAINDERS[like.name], like.held.slot
    dtype, narrow = torch_dtype(name), torch_dtype(slot.storage.dtype)

    def weight(values: Tensor) -> Tensor:
        exact = narrow == torch.int16
        return masters.split(values, dtype, narrow)[0] if exact else values.to(dtype)

    def rest(values: Tensor) -> Tensor:
        return masters.remainder_to(values, weight(values), narrow)

    master = cast(master, "float32")
    held = SlotState(slot, {"": _computed(slot.storage.dtype, rest, master)})
    return _computed(name, weight, master), Remainder(like.name, held)
