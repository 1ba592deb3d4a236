"""Estimate the moments of a parameter's gradient from its slots, whichever optimizer wrote them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ..containers.coding import decoded
from ..schema.slots import FP32, PLAIN, ResolvedSlot, Role, Shape
from ..schema.snapshot import ParamState, SlotState, TensorRef
from ..tensors.refs import ComputedRef, cached, row_ranges
from .remap import step_of

LARGEST_UPDATE = 10.0
"""In units of the learning rate. With Adam's usual betas, no gradients can give more than 7.3."""


def bias_factor(slot: ResolvedSlot, step: int) -> float:
    """A slot's value after `step` gradients of 1: `1 - decay**step` for an average.

    A step of 0 means that the count is unknown, and gives the limit.
    """
    share: float = slot.scale**slot.power
    if slot.decay is None or slot.decay >= 1:
        return share
    share *= 1 - slot.decay**step if step > 0 else 1.0
    return share / (1 - slot.decay) if slot.role is Role.SUM else share


def floats(ref: TensorRef, rows: range | None = None) -> Tensor:
    """Values on the CPU, in fp32 or wider. The memory may be shared, so do not write to it."""
    values = ref.read(rows).cpu()
    return values if values.dtype == torch.float64 or values.is_complex() else values.float()


def mapped(function: Callable[..., Tensor], *refs: TensorRef) -> TensorRef:
    """An elementwise function of tensors of one shape, computed when it is read."""

    def compute(rows: range | None) -> Tensor:
        return function(*(floats(ref, rows) for ref in refs)).float()

    return ComputedRef(refs[0].shape, "float32", compute)


def scaled(ref: TensorRef, factor: float) -> TensorRef:
    return ref if factor == 1 else mapped(lambda values: values * factor, ref)


def moment_slots(state: ParamState, power: int) -> dict[str, SlotState]:
    """The slots that average this power of the gradient."""
    return {
        name: held
        for name, held in state.slots.items()
        if held.slot.role in (Role.AVERAGE, Role.SUM)
        and held.slot.power == power
        and held.slot.storage != PLAIN
    }


def moment(state: ParamState, power: int) -> TensorRef | None:
    """The bias-corrected mean of gradient**power for each element. `state` must have no births."""
    found, shape = list(moment_slots(state, power).values()), state.shape
    if shape is None or not found or not all(covers(held.slot, shape) for held in found):
        return None
    whole = [held for held in found if held.slot.is_elementwise(shape)]
    if whole or len(found) == 1:
        values = spread((whole or found)[0], shape)
    elif len(found) == 2 and len(shape) > 1:
        values = _unfactored(*found, shape=shape)
    else:
        return None
    return scaled(values, 1 / bias_factor((whole or found)[0].slot, step_of(state)))


def with_clamped_momentum(state: ParamState) -> ParamState:
    """Make state that was compressed to `factored` or `lowrank:R` safe to train from.

    An approximated moment no longer fits the other one: a low-rank momentum is nonzero even where
    the gradient always was zero, and would be divided by eps alone. So it is clamped to an update
    of `LARGEST_UPDATE`. Any other state is returned as it is.
    """
    compressed = ("factored", "lowrank")
    if not any(held.slot.storage.kind in compressed for held in state.slots.values()):
        return state
    firsts, seconds = moment_slots(state, 1), moment_slots(state, 2)
    slots = [held.slot for held in (firsts | seconds).values()]
    lossy = any(slot.storage.kind in compressed and not slot.pinned for slot in slots)
    if not lossy or not all(slot.bias_corrected for slot in slots):
        return state
    second, step = moment(state, 2), step_of(state)
    if second is None:
        return state

    def cut(held: SlotState) -> SlotState:
        most = LARGEST_UPDATE * bias_factor(held.slot, step)
        values = mapped(
            lambda m, v: m.clamp(-most * v.sqrt(), most * v.sqrt()), decoded(held), second
        )
        return SlotState(replace(held.slot, storage=FP32), {"": values})

    return replace(state, slots=state.slots | {name: cut(held) for name, held in firsts.items()})


def covers(slot: ResolvedSlot, shape: Shape) -> bool:
    """Whether each entry of a slot stands for a block of the parameter, all of one size."""
    return _grid(slot, shape) is not None or _flat_block(slot, shape) > 0


def _flat_block(slot: ResolvedSlot, shape: Shape) -> int:
    """The block length, if the slot is a column with one entry for each block of flat elements."""
    column = slot.axes == "opaque" and slot.storage.kind == "dense" and slot.shape[1:] == (1,)
    size = math.prod(shape)
    return size // slot.shape[0] if column and shape and size % (slot.shape[0] or -1) == 0 else 0


def _flat_block_indices(rows: range | None, shape: Shape, block: int) -> Tensor:
    rows, width = range(shape[0]) if rows is None else rows, math.prod(shape[1:])
    return (torch.arange(rows.start * width, rows.stop * width) // block).view(-1, *shape[1:])


def _grid(slot: ResolvedSlot, shape: Shape) -> Shape | None:
    """The number of blocks along each of the parameter's axes."""
    if slot.axes == "opaque":
        return None
    lengths = {a: n for a, n in zip(slot.axes, slot.shape, strict=True) if a is not None}
    grid = tuple(lengths.get(axis, 1) for axis in range(len(shape)))
    even = all(n == whole or (n and whole % n == 0) for n, whole in zip(grid, shape, strict=True))
    ordered = list(lengths) == sorted(lengths)
    return grid if even and ordered and math.prod(grid) == math.prod(slot.shape) else None


def spread(held: SlotState, shape: Shape) -> TensorRef:
    """A slot that `covers` the parameter, with each entry repeated over its block."""
    if held.slot.is_elementwise(shape):
        return decoded(held)
    if block := _flat_block(held.slot, shape):
        column = cache(lambda: floats(decoded(held)).float().flatten())
        return ComputedRef(
            shape, "float32", lambda rows: column()[_flat_block_indices(rows, shape, block)]
        )
    table = cache(lambda: _table(held, shape))
    return ComputedRef(shape, "float32", lambda rows: _repeated(table(), shape, rows))


def _table(held: SlotState, shape: Shape) -> Tensor:
    return floats(decoded(held)).float().reshape(_grid(held.slot, shape) or ())


def _repeated(table: Tensor, shape: Shape, rows: range | None) -> Tensor:
    if not shape:
        return table.clone()
    rows = range(shape[0]) if rows is None else rows
    values = table[torch.arange(rows.start, rows.stop) // max(1, shape[0] // len(table))]
    for axis in range(1, len(shape)):
        if 1 < values.shape[axis] < shape[axis]:
            values = values.repeat_interleave(shape[axis] // values.shape[axis], axis)
    return values.expand(len(rows), *shape[1:]).contiguous()


def _unfactored(first: SlotState, second: SlotState, *, shape: Shape) -> TensorRef:
    """Adafactor's estimate: the product of the row and column means, over the mean of all."""

    @cache
    def tables() -> tuple[Tensor, Tensor]:
        one, other = _table(first, shape), _table(second, shape)
        mean = one.mean([axis for axis, n in enumerate(other.shape) if n == 1] or None, True)
        return torch.where(mean == 0, 0.0, one / mean), other

    def compute(rows: range | None) -> Tensor:
        one, other = tables()
        return _repeated(one, shape, rows) * _repeated(other, shape, rows)

    return ComputedRef(shape, "float32", compute)


def pooled(values: TensorRef, slot: ResolvedSlot) -> TensorRef:
    """The reverse of `spread`: the mean of each block, in one pass over `values`."""
    if slot.is_elementwise(values.shape):
        return values

    def means() -> Tensor:
        size = math.prod(values.shape)
        if not (values.shape and size):
            return floats(values).sum().float().expand(slot.shape)
        sums = _block_sums(values, slot)
        return (sums * (sums.numel() / size)).float().reshape(slot.shape)

    return cached(slot.shape, "float32", means)


def _block_sums(values: TensorRef, slot: ResolvedSlot) -> Tensor:
    shape, grid = values.shape, _grid(slot, values.shape)
    sums = torch.zeros(grid or slot.shape[0], dtype=torch.float64)
    for rows in row_ranges(shape):
        chunk = floats(values, rows)
        if grid is None:
            places = _flat_block_indices(rows, shape, _flat_block(slot, shape)).flatten()
            chunk = chunk.flatten()
        else:
            places = torch.arange(rows.start, rows.stop) // (shape[0] // grid[0])
            # Each later axis becomes two: the blocks, and the entries of one, which are summed.
            axes = [n for a in range(1, len(shape)) for n in (grid[a], shape[a] // grid[a])]
            chunk = chunk.reshape(len(rows), *axes, 1).sum([*range(2, len(axes) + 1, 2), -1])
        sums.index_add_(0, places, chunk.double())
    return sums
