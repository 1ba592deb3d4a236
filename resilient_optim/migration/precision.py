"""Change the containers of a snapshot's state."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import replace

from ..containers.coding import recoded
from ..containers.factored import FACTORED
from ..containers.lowrank import low_rank
from ..kernels.update import matrix_shape
from ..schema.errors import InvalidArgumentError
from ..schema.slots import (
    PLAIN,
    STATE_FORMATS,
    ResolvedSlot,
    Role,
    Shape,
    Storage,
    check_state_format,
)
from ..schema.snapshot import Group, OptimizerState, ParamState, Snapshot
from .moments import with_clamped_momentum

Choice = Callable[[ResolvedSlot, Shape], Storage]
"""The container for a slot of a parameter of some shape."""

_STATISTICS = (Role.AVERAGE, Role.SUM, Role.MAXIMUM)


def in_format(snapshot: Snapshot, state_format: str) -> Snapshot:
    """The same state in the containers that `state_format` gives it, encoded when it is read."""
    check_state_format(state_format)
    return _in_containers(snapshot, choice(state_format))


def compressed(snapshot: Snapshot, state: str) -> Snapshot:
    """As `in_format`, and also for the lossy `"factored"` and `"lowrank:R"`."""
    snapshot = trainable(snapshot) if state in STATE_FORMATS else snapshot
    result = _in_containers(snapshot, choice(state))
    for optimizer in result.optimizers.values() if state in STATE_FORMATS else ():
        optimizer.groups = [
            Group(g.params, g.options | {key: state for key in g.options if key == "state_format"})
            for g in optimizer.groups
        ]
    return result


def trainable(snapshot: Snapshot) -> Snapshot:
    """The snapshot as a load would install it: see `moments.with_clamped_momentum`."""
    return _each_param(snapshot, with_clamped_momentum)


def choice(state: str) -> Choice:
    if state in STATE_FORMATS:
        return lambda slot, shape: slot.in_format(state, shape).storage
    if state == "factored":
        return _factored
    if match := re.fullmatch(r"lowrank:([1-9][0-9]{0,8})", str(state)):
        return lambda slot, shape: _low_rank(slot, shape, int(match[1]))
    raise InvalidArgumentError(
        f"The state's format must be fp32, bf16, 8bit, factored, or lowrank:R with a rank R of 1 "
        f"or more, not {state!r}."
    )


def _is_matrix_of(power: int, slot: ResolvedSlot, shape: Shape) -> bool:
    suits = slot.role in _STATISTICS and slot.power == power and not slot.pinned
    return suits and len(shape) > 1 and slot.is_elementwise(shape)


def _factored(slot: ResolvedSlot, shape: Shape) -> Storage:
    shrinks = _is_matrix_of(2, slot, shape) and sum(shape) < math.prod(shape)
    return FACTORED if shrinks else slot.storage


def _low_rank(slot: ResolvedSlot, shape: Shape, rank: int) -> Storage:
    suits = _is_matrix_of(1, slot, shape) and slot.role is not Role.MAXIMUM
    return low_rank(rank) if suits and rank < min(matrix_shape(shape)) else slot.storage


def _in_containers(snapshot: Snapshot, choose: Choice) -> Snapshot:
    def param(state: ParamState) -> ParamState:
        slots = {
            name: recoded(held, choose(held.slot, state.shape))
            for name, held in state.slots.items()
            if state.shape is not None and held.slot.storage != PLAIN
        }
        return replace(state, slots=state.slots | slots)

    return _each_param(snapshot, param)


def _each_param(snapshot: Snapshot, param: Callable[[ParamState], ParamState]) -> Snapshot:
    def optimizer(state: OptimizerState) -> OptimizerState:
        return replace(state, params={name: param(held) for name, held in state.params.items()})

    return replace(snapshot, optimizers={k: optimizer(o) for k, o in snapshot.optimizers.items()})
