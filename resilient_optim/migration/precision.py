"""Change the containers of a snapshot's state."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..containers.coding import recoded
from ..containers.factored import FACTORED
from ..containers.lowrank import low_rank
from ..kernels.update import matrix_shape
from ..schema.errors import InvalidArgumentError
from ..schema.slots import (
    NARROW,
    PLAIN,
    STATE_FORMATS,
    ResolvedSlot,
    Role,
    Shape,
    Storage,
    check_state_format,
    has_bands,
)
from ..schema.snapshot import Group, OptimizerState, ParamState, Snapshot
from .moments import with_clamped_momentum

Choice = Callable[[ResolvedSlot, Shape], Storage]
"""The container for a slot of a parameter of some shape."""

_STATISTICS = (Role.AVERAGE, Role.SUM, Role.MAXIMUM)


def in_format(snapshot: Snapshot, state_format: str) -> Snapshot:
    """The same state in the containers that `state_format` gives it, encoded when it is read."""
    check_state_format(state_format)
    return _in_containers(snapshot, state_format, as_grouped=True)


def compressed(snapshot: Snapshot, state: str) -> Snapshot:
    """As `in_format`, and also for the lossy `"factored"` and `"lowrank:R"`."""
    snapshot = trainable(snapshot) if state in STATE_FORMATS else snapshot
    result = _in_containers(snapshot, state, as_grouped=False)
    for optimizer in result.optimizers.values() if state in STATE_FORMATS else ():
        optimizer.groups = [Group(g.params, _converted(g.options, state)) for g in optimizer.groups]
    return result


def _converted(options: dict[str, Any], state_format: str) -> dict[str, Any]:
    chosen = {"state_format": state_format}
    return {key: chosen.get(key, value) for key, value in options.items() if key != NARROW}


def trainable(snapshot: Snapshot) -> Snapshot:
    """The snapshot as a load would install it: see `moments.with_clamped_momentum`."""
    optimizers = {
        key: replace(state, params={n: with_clamped_momentum(p) for n, p in state.params.items()})
        for key, state in snapshot.optimizers.items()
    }
    return replace(snapshot, optimizers=optimizers)


def choice(state: str, bands: bool = True) -> Choice:
    if state in STATE_FORMATS:
        return lambda slot, shape: slot.in_format(state, shape, bands).storage
    if state == "factored":
        return _factored
    if match := re.fullmatch(r"lowrank:([1-9][0-9]{0,8})", str(state)):
        return lambda slot, shape: _low_rank(slot, shape, int(match[1]))
    raise InvalidArgumentError(
        f"The state's format must be {', '.join(STATE_FORMATS)}, factored, or lowrank:R with a "
        f"rank R of 1 or more, not {state!r}."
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


def _in_containers(snapshot: Snapshot, name: str, *, as_grouped: bool) -> Snapshot:
    """`as_grouped` leaves without bands what its group keeps so, in the group's own format."""
    choices = {bands: choice(name, bands) for bands in (False, True)}

    def param(state: ParamState, options: dict[str, Any]) -> ParamState:
        kept = as_grouped and options.get("state_format") == name
        choose = choices[has_bands(options) or not kept]
        slots = {
            key: recoded(held, choose(held.slot, state.shape))
            for key, held in state.slots.items()
            if state.shape is not None and held.slot.storage != PLAIN
        }
        return replace(state, slots=state.slots | slots)

    def optimizer(state: OptimizerState) -> OptimizerState:
        options = {key: group.options for group in state.groups for key in group.params}
        return replace(
            state, params={k: param(held, options.get(k, {})) for k, held in state.params.items()}
        )

    return replace(snapshot, optimizers={k: optimizer(o) for k, o in snapshot.optimizers.items()})
