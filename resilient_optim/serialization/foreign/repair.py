"""Mends imported state that would wreck the next step if it were used as it is."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ...containers.coding import decoded
from ...containers.refs import Computed
from ...schema.slots import STEP
from ...schema.snapshot import ParamState, Snapshot
from ...schema.text import plural
from .codes import Linear


def repaired(snapshot: Snapshot) -> Snapshot:
    """The snapshot to train from. Any other than AI Toolkit's Adam8bit comes back as it is."""
    optimizers, count = dict(snapshot.optimizers), 0
    for key, optimizer in optimizers.items():
        mended = {name: _mended(p) for name, p in optimizer.params.items() if _is_zeroed(p)}
        optimizers[key] = replace(optimizer, params=optimizer.params | mended)
        count += len(mended)
    if not count:
        return snapshot
    note = (
        "AI Toolkit rounds small second moments to zero, which would blow up the next step. "
        f"Any such zeros in {plural(count, 'parameter')} were raised to a quarter of one code."
    )
    return replace(snapshot, optimizers=optimizers, notes=[*snapshot.notes, note])


def _is_zeroed(param: ParamState) -> bool:
    slots = param.slots
    return {STEP, "exp_avg", "exp_avg_sq"} <= set(slots) and isinstance(
        slots["exp_avg_sq"].parts.get(""), Linear
    )


def _mended(param: ParamState) -> ParamState:
    first, second = param.slots["exp_avg"], param.slots["exp_avg_sq"]
    codes = second.parts[""]
    assert isinstance(codes, Linear)
    # A zero was anything below half a code. A scale of 1 marks a tensor that had no finite scale.
    middle = 0.0 if codes.scale == 1 else codes.scale / 4
    step = max(1, int(decoded(param.slots[STEP]).read()))
    correction1, correction2 = (1 - (state.slot.decay or 0) ** step for state in (first, second))

    def compute(rows: range | None) -> Tensor:
        values = codes.read(rows)
        # With at least this, the element moves by no more than the learning rate.
        least = (decoded(first).read(rows).float() / correction1) ** 2 * correction2
        return torch.where(values == 0, least.clamp(min=middle), values)

    state = replace(second, parts={"": Computed(codes.shape, "float32", compute)})
    return replace(param, slots=param.slots | {"exp_avg_sq": state})
