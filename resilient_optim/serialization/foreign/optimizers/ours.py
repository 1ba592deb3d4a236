"""The `state_dict` of one of our optimizers, as the Trainer, Lightning or DCP has written it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ....live.optimizer import HEADER
from ....live.state_dict import read_state_dict
from ....schema.slots import part_key
from ....schema.snapshot import SOLE, SlotState
from .parsed import ParsedOptimizer, ParsedParam


def recognise(saved: ParsedOptimizer) -> bool:
    """Take the declarations from the groups' headers, without reading any state."""
    if HEADER not in saved.option_names:
        return False
    entries, named = saved.entries, saved.named
    keys = {id(entry): entry.name if named else i for i, entry in enumerate(entries)}
    outline = {
        "state": {keys[id(entry)]: entry.stand_ins() for entry in entries},
        "param_groups": [
            group.options | {"params": [keys[id(entry)] for entry in group.entries]}
            for group in saved.groups
        ],
    }
    optimizer = read_state_dict(outline).optimizers[SOLE]
    params = {id(entry): optimizer.params.pop(str(keys[id(entry)])) for entry in entries}
    for entry in entries:
        entry.shape = params[id(entry)].shape
    for group in saved.groups:
        group.options.pop(HEADER, None)

    def describe(entry: ParsedParam, options: dict[str, Any]) -> dict[str, SlotState]:
        return {
            name: replace(held, parts={p: entry.values[part_key(name, p)] for p in held.parts})
            for name, held in params[id(entry)].slots.items()
        }

    saved.name, saved.family, saved.describe = optimizer.name, optimizer.family, describe
    saved.parked = optimizer.params
    return True
