"""Hand state with bands to `torch.distributed.checkpoint` as rows that stand alone.

It loads only into tensors of the saved keys and shapes. Bands would change both with the number of
ranks, and from those of its checkpoints that were written before there were bands.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...containers import Auto8bit
from ...containers.coding import recoded
from ...live.optimizer import LiveOptimizer
from ...schema.slots import ResolvedSlot, Storage
from ...schema.snapshot import OptimizerState, ParamState, SlotState
from ...tensors.regions import is_distributed
from ..core.param_names import locations
from ..core.state import find_container, place
from ..sharding import TileShard, shard_of


def _asked_by_distributed_checkpoint() -> bool:
    callers = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return "torch.distributed.checkpoint.state_dict" in callers


def _label(storage: Storage) -> str:
    return f"{storage.label}/{storage.height}"


def take_bands_apart(
    live: LiveOptimizer, state: OptimizerState, packed: dict[str, Any]
) -> dict[str, dict[str, str]]:
    """Change `packed` and its description `state`. Returns the bands that each slot had."""
    everywhere, places = _asked_by_distributed_checkpoint(), locations(live.optimizer.param_groups)
    had: dict[str, dict[str, str]] = {}
    for name, (param, _) in live.members.items():
        slots = state.params[name].slots if everywhere or is_distributed(param) else {}
        for key, slot in [
            (k, held.slot) for k, held in slots.items() if held.slot.storage.height > 1
        ]:
            flat, shard = packed["state"][places[param][0]], shard_of(param)
            alone = replace(slot, storage=slot.storage.without_bands(slot.shape))
            slots[key] = SlotState(alone)
            had.setdefault(name, {})[key] = _label(slot.storage)
            if (held := find_container(flat, key, slot)) is None:  # another rank keeps it
                continue
            rows = shard if isinstance(shard, TileShard) and shard.cuts(slot) else None
            held = rows.take(held) if rows else held
            assert isinstance(held, Auto8bit)
            local = held.without_bands()
            place(flat, key, rows.distribute(alone, local) if rows else local.parts)
    return had


def join_bands(
    saved: ParamState, had: Mapping[str, str], declared: Mapping[str, ResolvedSlot]
) -> None:
    """Where the live bands are those that the state had, it gets the same codes again."""
    for key, slot in declared.items():
        held = saved.slots.get(key)
        if held and held.slot.shape == slot.shape and had.get(key) == _label(slot.storage):
            saved.slots[key] = recoded(held, slot.storage)
