"""The weights of a schedule-free run, which trains at another point than it evaluates at."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..containers.coding import cast, decoded
from ..schema.errors import warn
from ..schema.slots import Role
from ..schema.snapshot import Group, OptimizerState, SlotState, Snapshot, TensorRef
from ..tensors.refs import ComputedRef
from .moments import floats

IN_TRAIN_MODE = "train_mode"
"""In the metadata, where it outlasts the optimizer's state. Also the usual key in a group."""


def _training(snapshot: Snapshot) -> Iterator[tuple[OptimizerState, Group]]:
    for optimizer in snapshot.optimizers.values():
        key = optimizer.facts.train_mode
        for group in optimizer.groups:
            if group.options.get(key or IN_TRAIN_MODE, bool(key)) is True:
                yield optimizer, group


def in_train_mode(snapshot: Snapshot) -> bool:
    if not snapshot.optimizers:
        return bool(snapshot.metadata.get(IN_TRAIN_MODE))
    return any(_training(snapshot))


def with_averaged_weights(snapshot: Snapshot) -> Snapshot:
    """The weights that `optimizer.eval()` would give. Warns if they cannot be worked out."""
    weights, unknown = dict(snapshot.weights), in_train_mode(snapshot) and not snapshot.optimizers
    for optimizer, group in _training(snapshot):
        for name in (name for name in group.params if optimizer.params[name].slots):
            slots = optimizer.params[name].slots.values()
            base = next((s for s in slots if s.slot.role is Role.WEIGHTS and s.slot.decay), None)
            if base is None or name not in weights or set(weights[name].parts) - {""}:
                unknown = True
            elif weights[name].parts:
                averaged = _averaged(weights[name].parts[""], base)
                weights[name] = replace(weights[name], parts={"": averaged}, fingerprint="")
    if unknown:
        warn(
            f"{snapshot.source} may have been saved in the train mode of a schedule-free "
            "optimizer. These are then the weights that it trains at, and not its averaged ones: "
            "load the checkpoint, and call optimizer.eval()."
        )
    return replace(snapshot, weights=weights)


def _averaged(weight: TensorRef, base: SlotState) -> TensorRef:
    values, share = decoded(base), 1 - 1 / (base.slot.decay or 1)
    average = ComputedRef(
        weight.shape, "", lambda rows: floats(weight, rows).lerp(floats(values, rows), share)
    )
    return cast(average, weight.dtype)
