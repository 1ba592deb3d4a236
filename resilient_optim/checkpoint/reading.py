"""`named_state` and `read_state`: optimizer state as plain fp32 tensors, by name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..containers.coding import check_layout, decoded
from ..live.model import Model
from ..live.training_state import Optimizers, TrainingState
from ..migration.masters.values import Remainder, remainder_in, without_remainder
from ..schema.errors import NamingError
from ..schema.plain import Tagged
from ..schema.slots import PLAIN, Role, Slot, Storage
from ..schema.snapshot import SlotState, Snapshot
from ..serialization.format.reader import StoredTensor
from ..serialization.opening import locate, open_snapshot, passing_over_damage, require_state
from ..serialization.runs.listing import WEIGHTS_ONLY
from ..serialization.store import Location, StorageOptions
from ..tensors.refs import MemoryRef
from .ranks.exchange import gathered

_MASTER = "master"
_KEPT_BYTES = 1 << 30
"""How much of a run's state stays in memory once it is verified. The rest is fetched again."""


class Slots(Mapping[str, Tensor]):
    """One parameter's state. Each look-up decodes a copy."""

    def __init__(
        self, name: str, slots: Mapping[str, SlotState], remainder: Remainder | None = None
    ) -> None:
        """A `remainder` completes the weight that is in the slot `master`."""
        self._name, self._remainder = name, remainder
        self._slots = {key: held for key, held in slots.items() if _is_numeric(held)}

    def __getitem__(self, key: str) -> Tensor:
        held = self._slots[key]
        check_layout(held, f"{self._name}/{key}")
        ref = decoded(_whole(held))
        if key == _MASTER and self._remainder:
            ref = self._remainder._replace(held=_whole(self._remainder.held)).joined(ref)
        values = ref.read()
        return values.to(values.dtype if values.is_complex() else torch.float32, copy=ref.borrowed)

    def __contains__(self, key: object) -> bool:
        return key in self._slots

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)

    def __repr__(self) -> str:
        return f"Slots({', '.join(self._slots)})"


def _whole(held: SlotState) -> SlotState:
    return replace(held, parts={part: gathered(ref) for part, ref in held.parts.items()})


def _is_numeric(held: SlotState) -> bool:
    if held.slot.storage != PLAIN:
        return held.slot.role is not Role.KEY
    sparse = isinstance(held.value, Tagged) and held.value.kind == "sparse"
    return sparse or isinstance(held.value, int | float)


def _by_name(snapshot: Snapshot, advice: str) -> dict[str, Mapping[str, Tensor]]:
    result: dict[str, Mapping[str, Tensor]] = {}
    for key, optimizer in snapshot.optimizers.items():
        if not optimizer.named:
            raise NamingError(snapshot.metadata.get("unnamed") or advice)
        for name, state in optimizer.params.items():
            weight, remainder = snapshot.weights.get(name), remainder_in(state)
            slots, values = state.slots, weight and weight.values
            # DeepSpeed's masters are the snapshot's weights.
            if (
                values
                and values.shape == state.shape
                and (remainder or snapshot.metadata.get("masters"))
            ):
                slot = Slot(Role.WEIGHTS, storage=Storage("dense", values.dtype))
                master = SlotState(slot.resolve(values.shape), {"": values})
                slots = without_remainder(state).slots | {_MASTER: master}
            if slots:
                result[f"{name} ({key})" if name in result else name] = Slots(
                    name, slots, remainder
                )
    return result


def _verify_state(snapshot: Snapshot) -> None:
    room = _KEPT_BYTES
    params = (p for optimizer in snapshot.optimizers.values() for p in optimizer.params.values())
    for held in (held for param in params for held in param.slots.values()):
        for part, ref in held.parts.items():
            if isinstance(ref, StoredTensor):
                if (room := room - ref.nbytes) >= 0:
                    held.parts[part] = MemoryRef(ref.read())
                else:
                    ref.verify()


def named_state(
    optimizer: Optimizers, model: Model | None = None
) -> Mapping[str, Mapping[str, Tensor]]:
    """`{parameter name: {slot: fp32 tensor}}`, decoded on look-up. `step` is among the slots.

    With `master_bits`, so is `master`, the whole master weight.
    A parameter that has no state yet is left out. A slot shows its values at the time of the
    look-up, so copy what should outlast the next step: `dict(state[name])`. Looking up
    state that is spread over ranks gathers it, so every rank must do so, in the same order.
    """
    snapshot = TrainingState(optimizer, model).capture_optimizers()
    return _by_name(snapshot, "The optimizer does not know its parameters' names. Pass the model.")


@passing_over_damage
def read_state(
    url: Location, *, model: Any = None, storage_options: StorageOptions = None
) -> Mapping[str, Mapping[str, Tensor]]:
    """As `named_state`, from a checkpoint. Only what is looked up is fetched.

    Of a run, the state is verified at once, since a look-up is too late to choose another step.
    `model` names state that was saved by position.
    """
    snapshot = open_snapshot(url, storage_options, model=model)
    if not snapshot.metadata.get(WEIGHTS_ONLY):
        require_state(snapshot)
    if snapshot.source != locate(url, storage_options).url:
        _verify_state(snapshot)
    return _by_name(
        snapshot,
        f"{snapshot.source} was saved without parameter names. Load it into its optimizer, and "
        "save it again with the model.",
    )
