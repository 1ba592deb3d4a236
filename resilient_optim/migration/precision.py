"""Change the containers of a snapshot's state."""

from __future__ import annotations

from dataclasses import replace

from ..containers.coding import recoded
from ..schema.errors import InvalidArgumentError
from ..schema.slots import PLAIN, STATE_FORMATS
from ..schema.snapshot import ParamState, Snapshot


def in_format(snapshot: Snapshot, state_format: str) -> Snapshot:
    """The same state in the containers that `state_format` gives it, encoded when it is read."""
    if state_format not in STATE_FORMATS:
        raise InvalidArgumentError(
            f"state_format must be one of {STATE_FORMATS}, not {state_format!r}."
        )

    def convert(state: ParamState) -> ParamState:
        slots = {
            name: recoded(held, held.slot.in_format(state_format, state.shape).storage)
            for name, held in state.slots.items()
            if state.shape is not None and held.slot.storage != PLAIN
        }
        return replace(state, slots=state.slots | slots)

    optimizers = {
        key: replace(optimizer, params={n: convert(s) for n, s in optimizer.params.items()})
        for key, optimizer in snapshot.optimizers.items()
    }
    return replace(snapshot, optimizers=optimizers)
