"""`kernels.micro_adam` in three launches for any number of tensors, a block to a program.

A row of `table` holds one tensor's five addresses, and `work` has a row for each. The codes, and
the choice among entries of equal size, are those of the CPU's kernel.
"""

from __future__ import annotations

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import compression
from ..compression import MicroAdamScalars, MicroAdamState, kept
from .device import (
    INFINITY,
    MAGNITUDE,
    NAN,
    SIGN,
    as_bits,
    as_float,
    decode_bfloat16,
    divide,
    ordered,
    root,
)
from .launching import on, upload

INDICES, VALUES, CODES, LOW, HIGH, PARTS = map(tl.constexpr, range(6))
LEVELS = tl.constexpr(compression.LEVELS)
CHUNK = tl.constexpr(2048)
ENTRIES = tl.constexpr(512)
_DESCENDING_PROGRAMS = 256
"""Each has scratch space for the moments of one block."""


@triton.jit
def _part(
    table: tl.tensor, tensor: tl.tensor, part: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    return tl.load(table + tensor * PARTS + part).to(tl.pointer_type(dtype))


@triton.jit
def _place(unit: tl.tensor, size: tl.tensor, block: tl.tensor) -> tuple[tl.tensor, ...]:
    """The tensor, the block's number in it, its first element, and its length."""
    blocks = (size.to(tl.int64) + block - 1) // block
    tensor, number = unit.to(tl.int64) // blocks, unit.to(tl.int64) % blocks
    return tensor, number, number * block, tl.minimum(size - number * block, block)


@triton.jit
def _narrowed(bits: tl.tensor) -> tl.tensor:
    """To the nearest bfloat16, ties to even."""
    is_nan = (bits & MAGNITUDE) > INFINITY
    rounded = tl.where(is_nan, 0, bits) + 0x7FFF + ((bits >> 16) & 1)
    return (tl.where(is_nan, NAN, rounded) >> 16).to(tl.int16)


@triton.jit
def _grid(low: tl.tensor, high: tl.tensor) -> tuple[tl.tensor, ...]:
    bottom = decode_bfloat16(low)
    return bottom, divide(decode_bfloat16(high) - bottom, LEVELS * 1.0)


@triton.jit
def _level(values: tl.tensor, bottom: tl.tensor, unit: tl.tensor) -> tl.tensor:
    level = tl.where(unit == 0, 0.0, divide(values - bottom, unit) + 0.5)
    return tl.minimum(tl.where(level > 0, level, 0.0), LEVELS * 1.0).to(tl.int32)


@triton.jit
def _rounded(values: tl.tensor, bottom: tl.tensor, unit: tl.tensor) -> tl.tensor:
    return _level(values, bottom, unit).to(tl.float32) * unit + bottom


@triton.jit(do_not_specialize=["size", "block", "error_block", "count", "last_count", "row"])
def select_kernel(
    work: tl.tensor,
    table: tl.tensor,
    size: tl.tensor,
    block: tl.tensor,
    error_block: tl.tensor,
    count: tl.tensor,
    last_count: tl.tensor,
    row: tl.tensor,
    room: tl.constexpr,
) -> None:
    """Add the error, and move the largest entries to the window, from its element `row` on."""
    tensor, number, start, length = _place(tl.program_id(0), size, block)
    length = length.to(tl.int32)
    here = work + tensor * size + start
    codes = _part(table, tensor, CODES, tl.int8)
    lows, highs = _part(table, tensor, LOW, tl.int16), _part(table, tensor, HIGH, tl.int16)
    first_grid = start // error_block
    # Division in 64 bits is slow, so elements count from the start of their first grid.
    inset = (start - first_grid * error_block).to(error_block.dtype)
    done = length * 0
    while done < length:
        i = done + tl.arange(0, CHUNK)
        live, grid = i < length, first_grid + (inset + i) // error_block
        bottom, unit = _grid(tl.load(lows + grid, live, 0), tl.load(highs + grid, live, 0))
        packed = tl.load(codes + ((start + i) >> 1), live, 0).to(tl.int32)
        level = tl.where(((start + i) & 1) == 0, packed >> 4, packed) & LEVELS
        tl.store(
            here + i, tl.load(here + i, live, 0.0) + (level.to(tl.float32) * unit + bottom), live
        )
        done += CHUNK
    tl.debug_barrier()

    # The size of the last entry that is taken, bit by bit, with the block in registers.
    wanted = tl.where(length == block, count, last_count)
    everywhere = tl.arange(0, room)
    sizes = as_bits(tl.load(here + everywhere, everywhere < length, 0.0)) & MAGNITUDE
    least, bit = length * 0, length * 0 + (1 << 30)
    while bit > 0:
        least = tl.where(
            tl.sum((sizes >= (least | bit)).to(tl.int32)) >= wanted, least | bit, least
        )
        bit = bit >> 1
    ties = wanted - tl.sum((sizes > least).to(tl.int32))
    tl.debug_barrier()

    entry, done = row + number * count, length * 0
    indices, values = (
        _part(table, tensor, INDICES, tl.int16),
        _part(table, tensor, VALUES, tl.int16),
    )
    while done < length:
        i = done + tl.arange(0, CHUNK)
        bits = as_bits(tl.load(here + i, i < length, 0.0))
        tied = (i < length) & ((bits & MAGNITUDE) == least)
        taken = ((bits & MAGNITUDE) > least) | (tied & (tl.cumsum(tied.to(tl.int32), 0) <= ties))
        at = entry + (tl.cumsum(taken.to(tl.int32), 0) - 1)
        tl.store(indices + at, i.to(tl.int16), taken)
        tl.store(values + at, _narrowed(bits), taken)
        tl.store(here + i, 0.0, taken)
        ties -= tl.sum(tied.to(tl.int32))
        entry += tl.sum(taken.to(tl.int32))
        done += CHUNK


@triton.jit(do_not_specialize=["size", "block"])
def encode_kernel(
    work: tl.tensor,
    table: tl.tensor,
    size: tl.tensor,
    block: tl.tensor,
    applied: tl.tensor,
    retained: tl.tensor,
    sign_of_alpha: tl.constexpr,
) -> None:
    """Encode `work` as the error, and leave in it what goes to the weights at once."""
    tensor, number, start, length = _place(tl.program_id(0), size, block)
    here = work + tensor * size + start
    bottoms, tops = tl.full((CHUNK,), MAGNITUDE, tl.int32), tl.full((CHUNK,), SIGN, tl.int32)
    done = length * 0
    while done < length:
        i = done + tl.arange(0, CHUNK)
        keys = ordered(as_bits(tl.load(here + i, i < length, 0.0)))
        bottoms = tl.minimum(bottoms, tl.where(i < length, keys, MAGNITUDE))
        tops = tl.maximum(tops, tl.where(i < length, keys, SIGN))
        done += CHUNK
    least, most = tl.min(bottoms), tl.max(tops)
    has_nan = (most > INFINITY) | (least < -INFINITY - 1)
    least, most = tl.where(has_nan, NAN, ordered(least)), tl.where(has_nan, NAN, ordered(most))
    low, high = _narrowed(least), _narrowed(most)
    bottom, unit = _grid(low, high)
    # The rest is encoded again. Rounding keeps the order, and so the extremes.
    if sign_of_alpha > 0:
        low = _narrowed(as_bits(_rounded(as_float(least), bottom, unit) * retained))
        high = _narrowed(as_bits(_rounded(as_float(most), bottom, unit) * retained))
    tl.store(_part(table, tensor, LOW, tl.int16) + number, low)
    tl.store(_part(table, tensor, HIGH, tl.int16) + number, high)
    kept_bottom, kept_unit = _grid(low, high)
    tl.debug_barrier()

    codes, done = _part(table, tensor, CODES, tl.int8) + (start >> 1), length * 0
    while done < length:
        j = done + tl.arange(0, CHUNK)
        values = tl.load(here + j, j < length, 0.0)
        change = tl.zeros((CHUNK,), tl.float32)
        if sign_of_alpha < 0:
            change = values - _rounded(values, bottom, unit)
        if sign_of_alpha > 0:
            decoded = _rounded(values, bottom, unit)
            change, values = decoded * applied, decoded * retained
        levels = tl.where(j < length, _level(values, kept_bottom, kept_unit), 0)
        earlier, later = tl.split(tl.reshape(levels, (CHUNK // 2, 2)))
        byte = (done >> 1) + tl.arange(0, CHUNK // 2)
        tl.debug_barrier()  # one thread may write what another has to read first
        tl.store(codes + byte, ((earlier << 4) | later).to(tl.int8), byte * 2 < length)
        tl.store(here + j, change, j < length)
        done += CHUNK


@triton.jit(
    do_not_specialize=[
        "units",
        "size",
        "block",
        "count",
        "last_count",
        "width",
        "rows",
        "newest",
        "ages",
    ]
)
def descend_kernel(
    work: tl.tensor,
    table: tl.tensor,
    scratch: tl.tensor,
    gains: tl.tensor,
    units: tl.tensor,
    size: tl.tensor,
    block: tl.tensor,
    count: tl.tensor,
    last_count: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    newest: tl.tensor,
    ages: tl.tensor,
    lr: tl.tensor,
    eps: tl.tensor,
) -> None:
    """Add the window up in `scratch`, which is all zeros before and after, and add Adam's step."""
    unit = tl.program_id(0)
    moments = scratch + unit * 2 * tl.minimum(size, block)
    while unit < units:
        tensor, number, start, length = _place(unit, size, block)
        here = work + tensor * size + start
        indices = _part(table, tensor, INDICES, tl.int16) + number * count
        values = _part(table, tensor, VALUES, tl.int16) + number * count
        entries = tl.where(length == block, count, last_count)
        turn = ages * 0
        while turn < ages * 2:  # once to add up, once to apply
            age, done = turn % ages, entries * 0
            row = ((newest + rows - age) % rows).to(tl.int64) * width
            while done < entries:
                i = done + tl.arange(0, ENTRIES)
                value = decode_bfloat16(tl.load(values + row + i, i < entries, 0))
                place = tl.load(indices + row + i, i < entries, 0).to(tl.int32)
                place = tl.minimum(tl.maximum(place, 0), length - 1)  # in case a file was corrupt
                live = value != 0  # the places of one row differ, but for those of an empty one
                mean = tl.load(moments + place * 2, live, 0.0)
                square = tl.load(moments + place * 2 + 1, live, 0.0)
                if turn < ages:
                    mean += value * tl.load(gains + age * 2)
                    square += value * value * tl.load(gains + age * 2 + 1)
                else:
                    step = divide(mean, root(square) + eps) * lr
                    tl.store(here + place, tl.load(here + place, mean != 0, 0.0) + step, mean != 0)
                    mean, square = tl.zeros_like(mean), tl.zeros_like(square)
                tl.store(moments + place * 2, mean, live)
                tl.store(moments + place * 2 + 1, square, live)
                done += ENTRIES
            tl.debug_barrier()
            turn += 1
        unit += tl.num_programs(0)


def run_micro_adam(work: Tensor, states: list[MicroAdamState], scalars: MicroAdamScalars) -> None:
    """Turn each row of `work` from a gradient into the change."""
    (window, error), (tensors, size), device = states[0], work.shape, work.device
    block, (rows, width), alpha = window.block, window.values.shape, scalars.alpha
    counts = [kept(n, block, window.density) for n in (block, size % block)]
    units = tensors * triton.cdiv(size, block)
    programs, room = min(units, _DESCENDING_PROGRAMS), triton.next_power_of_2(block)
    warps, exact = 16 if room > 8192 else 4, {"enable_fp_fusion": False}
    with on(device), np.errstate(all="ignore"):  # the interpreter computes in NumPy
        table = upload(torch.tensor([state.addresses() for state in states], device="cpu"), device)
        gains = upload(torch.tensor(scalars.gains, dtype=torch.float32, device="cpu"), device)
        selection = size, block, error.block, *counts, scalars.newest * width, room
        select_kernel[(units,)](work, table, *selection, num_warps=warps, **exact)
        encoding = size, error.block, scalars.lr * alpha, 1 - alpha, (alpha > 0) - (alpha < 0)
        encode_kernel[(tensors * len(error.min_vals),)](work, table, *encoding, **exact)
        scratch = work.new_zeros(programs, min(size, block), 2)
        layout = units, size, block, *counts, width, rows, scalars.newest, len(gains)
        descend_kernel[(programs,)](
            work, table, scratch, gains, *layout, scalars.lr, scalars.eps, **exact
        )
