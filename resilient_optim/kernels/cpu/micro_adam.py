"""`kernels.micro_adam` in three threaded passes over the temporaries, each a block at a time.

Among entries of equal size the earliest are selected, where torch makes no promise.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import carray, njit, types
from numba.extending import intrinsic
from torch import Tensor

from ..codecs import INFINITY, MAGNITUDE, NAN
from ..compression import LEVELS, MicroAdamScalars, MicroAdamState, kept
from .compiler import claim, compile_module
from .threads import run_parallel

_SELECT, _ENCODE, _DESCEND = range(3)
_ELEMENTS_PER_CLAIM = 1 << 15
# One for each tensor. The threads claim the blocks of all of them from the first one's `next`.
_JOB = np.dtype(
    [(name, np.int64) for name in ("next", "stage", "tensors", "size", "block", "kept")]
    + [(name, np.int64) for name in ("last_kept", "width", "rows", "newest", "ages")]
    + [(name, np.int64) for name in ("error_block", "error_blocks")]
    + [(name, np.int64) for name in ("work", "indices", "values", "codes", "low", "high", "gains")]
    + [(name, np.float32) for name in ("lr", "eps", "applied", "retained", "loss_applied")],
    align=True,
)
_MODULE = """\
@entry(error_model="numpy")
def kernel(job):
    serve(job)
"""
_jit = njit(error_model="numpy")
_F32, _I32 = np.float32, np.int32


@intrinsic
def _pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cast = builder.inttoptr if isinstance(address, types.Integer) else builder.bitcast
        return cast(args[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), generate


@_jit
def _widened(bfloat16: Any) -> Any:
    return _I32(bfloat16 << 16).view(_F32)


@_jit
def _narrowed(bits: Any) -> Any:
    """To the nearest bfloat16, ties to even."""
    return (NAN if bits & MAGNITUDE > INFINITY else bits + 0x7FFF + (bits >> 16 & 1)) >> 16


@_jit
def _ordered(bits: Any) -> Any:
    """Between float bit patterns and integers of the same order, either way."""
    return _I32(bits ^ (bits >> 31 & MAGNITUDE))


@_jit
def _grid(job: Any, number: int) -> Any:
    low = _widened(carray(_pointer(job.low), job.error_blocks, np.int16)[number])
    high = _widened(carray(_pointer(job.high), job.error_blocks, np.int16)[number])
    return low, (high - low) / _F32(LEVELS)


@_jit
def _add_error(job: Any, work: Any, start: int, stop: int) -> None:
    codes = carray(_pointer(job.codes), (job.size + 1) // 2, np.uint8)
    while start < stop:
        number = start // job.error_block
        end, (low, unit) = min(stop, (number + 1) * job.error_block), _grid(job, number)
        if start % 2:
            work[start] += _F32(codes[start // 2] & LEVELS) * unit + low
            start += 1
        pairs, packed = work[start:end], codes[start // 2 : end // 2]
        for i in range(len(packed)):
            pairs[2 * i] += _F32(_I32(packed[i] >> 4)) * unit + low
            pairs[2 * i + 1] += _F32(_I32(packed[i] & LEVELS)) * unit + low
        if len(pairs) % 2:
            work[end - 1] += _F32(codes[end // 2] >> 4) * unit + low
        start = end


@_jit
def _count(sizes: Any, least: Any) -> Any:
    count = _I32(0)
    for i in range(len(sizes)):
        count = _I32(count + (sizes[i] >= least))
    return count


@_jit
def _kth_largest(sizes: Any, k: int) -> Any:
    """Found bit by bit, since counting is vectorised and has no branch to mispredict."""
    found = _I32(0)
    for bit in range(30, -1, -1):
        if _count(sizes, _I32(found | 1 << bit)) >= k:
            found = _I32(found | 1 << bit)
    return found


@_jit
def _select(bits: Any, indices: Any, values: Any, sizes: Any, places: Any) -> None:
    # The k-th largest of some groups' maxima leaves few more than k candidates.
    k = len(indices)
    peaks = sizes[: min(len(bits), max(4 * k, 64))]
    peaks[:] = 0
    for start in range(0, len(bits), len(peaks)):
        part = bits[start : start + len(peaks)]
        for i in range(len(part)):
            peaks[i] = max(peaks[i], _I32(part[i] & MAGNITUDE))
    bound, count = _kth_largest(peaks, k), 0
    for i in range(len(bits)):
        if bits[i] & MAGNITUDE >= bound:
            sizes[count], places[count] = bits[i] & MAGNITUDE, i
            count += 1
    least = _kth_largest(sizes[:count], k)
    ties, taken = k - (_count(sizes[:count], _I32(least + 1)) if least < MAGNITUDE else 0), 0
    for i in range(count):
        if sizes[i] > least or (sizes[i] == least and ties > 0):
            ties -= sizes[i] == least
            indices[taken], values[taken] = places[i], _narrowed(bits[places[i]])
            bits[places[i]] = 0
            taken += 1


@_jit
def _level(value: Any, low: Any, unit: Any) -> Any:
    level = (value - low) / (_F32(np.inf) if unit == 0 else unit) + _F32(0.5)
    return _I32(min(level if level > 0 else _F32(0), _F32(LEVELS)))


@_jit
def _encode(job: Any, number: int, block: Any) -> Any:
    bits, least, most = block.view(_I32), _I32(MAGNITUDE), _I32(-MAGNITUDE - 1)
    for i in range(len(bits)):
        least, most = min(least, _ordered(bits[i])), max(most, _ordered(bits[i]))
    if most > INFINITY or least < -INFINITY - 1:
        least = most = _I32(NAN)
    carray(_pointer(job.low), job.error_blocks, np.int16)[number] = _narrowed(_ordered(least))
    carray(_pointer(job.high), job.error_blocks, np.int16)[number] = _narrowed(_ordered(most))
    low, unit = _grid(job, number)
    codes = carray(_pointer(job.codes + number * job.error_block // 2), len(block), np.uint8)
    for i in range(len(block) // 2):
        codes[i] = _level(block[2 * i], low, unit) << 4 | _level(block[2 * i + 1], low, unit)
    if len(block) % 2:
        codes[len(block) // 2] = _level(block[-1], low, unit) << 4
    return low, unit


@_jit
def _keep_error(job: Any, number: int, block: Any) -> None:
    low, unit = _encode(job, number, block)
    if job.loss_applied:
        for i in range(len(block)):
            block[i] -= _F32(_level(block[i], low, unit)) * unit + low
    elif job.retained < 1:
        rest = np.empty(len(block), _F32)
        for i in range(len(block)):
            decoded = _F32(_level(block[i], low, unit)) * unit + low
            block[i], rest[i] = decoded * job.applied, decoded * job.retained
        _encode(job, number, rest)
    else:
        block[:] = 0


@_jit
def _descend(job: Any, block: Any, indices: Any, values: Any, moments: Any) -> None:
    """`moments` is all zeros before and after."""
    gains = carray(_pointer(job.gains), (job.ages, 2), _F32)
    for applying in (False, True):
        for age in range(job.ages):
            row = (job.newest - age) % job.rows
            for i in range(indices.shape[1]):
                place = min(max(indices[row, i], 0), len(block) - 1)  # in case a file was corrupt
                mean, square = moments[place, 0], moments[place, 1]
                if not applying:
                    value = _widened(values[row, i])
                    moments[place, 0] = mean + value * gains[age, 0]
                    moments[place, 1] = square + value * value * gains[age, 1]
                    continue
                if mean != 0:
                    block[place] += job.lr * (mean / (np.sqrt(square) + job.eps))
                moments[place, 0] = moments[place, 1] = 0


@_jit
def _serve(address: Any) -> None:
    job = carray(_pointer(address), 1, _JOB)[0]
    jobs = carray(_pointer(address), job.tensors, _JOB)
    length = job.error_block if job.stage == _ENCODE else job.block
    room = 0 if job.stage == _ENCODE else min(length, job.size)
    scratch = np.zeros(2 * room, _I32)
    blocks, share = -(-job.size // length), max(1, _ELEMENTS_PER_CLAIM // min(length, job.size))
    while True:
        first = claim(address, share)
        if first >= blocks * len(jobs):
            return
        for unit in range(first, min(first + share, blocks * len(jobs))):
            job, number = jobs[unit // blocks], unit % blocks
            work = carray(_pointer(job.work), job.size, _F32)
            indices = carray(_pointer(job.indices), (job.rows, job.width), np.int16)
            values = carray(_pointer(job.values), (job.rows, job.width), np.int16)
            start, left = number * length, number * job.kept
            block = work[start : start + length]
            right = left + (job.kept if len(block) == length else job.last_kept)
            if job.stage == _SELECT:
                _add_error(job, work, start, start + len(block))
                places, chosen = indices[job.newest, left:right], values[job.newest, left:right]
                _select(block.view(_I32), places, chosen, scratch[:room], scratch[room:])
            elif job.stage == _ENCODE:
                _keep_error(job, number, block)
            else:
                moments = carray(_pointer(scratch.ctypes.data), (room, 2), _F32)
                _descend(job, block, indices[:, left:right], values[:, left:right], moments)


@cache
def _kernel() -> int:
    return compile_module(_MODULE, {"serve": _serve}, f"micro_adam {LEVELS}").address


def run_micro_adam(work: Tensor, states: list[MicroAdamState], scalars: MicroAdamScalars) -> None:
    """Turn each row of `work` from a gradient into the change."""
    (window, error), (newest, gains, lr, eps, alpha) = states[0], scalars
    size, by_age = work.shape[1], np.array(gains, _F32)
    shares = (kept(n, window.block, window.density) for n in (window.block, size % window.block))
    selection = window.block, *shares, *reversed(window.values.shape), newest, len(gains)
    head = 0, 0, len(work), size, *selection, error.block, len(error.min_vals)
    tail = by_age.ctypes.data, lr, eps, lr * alpha, 1 - alpha, alpha < 0
    pairs = zip(work, states, strict=True)
    jobs = np.array([(*head, row.data_ptr(), *s.addresses(), *tail) for row, s in pairs], _JOB)
    threads = torch.get_num_threads() if work.numel() > _ELEMENTS_PER_CLAIM else 1
    for stage in _SELECT, _ENCODE, _DESCEND:
        jobs["next"], jobs["stage"] = 0, stage
        run_parallel(_kernel(), jobs.ctypes.data, threads)
