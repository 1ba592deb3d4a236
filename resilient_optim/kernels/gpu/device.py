"""Triton functions that generated kernels call: table look-up, noise, and `kernels.codecs`.

The codecs match the torch ones bit for bit. Elements are tiles of [blocks, BLOCK], and per-block
values are [blocks, 1]. A tensor is always the left operand of a constant, because Triton's
interpreter treats the result of the other order as a constant.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ...schema import slots
from .. import codecs, noise, ops

# A Triton function can read no other kind of global.
BLOCK = tl.constexpr(slots.BLOCK)
SIGN = tl.constexpr(-(1 << 31))
MAGNITUDE = tl.constexpr(codecs.MAGNITUDE)
INFINITY = tl.constexpr(codecs.INFINITY)
NAN = tl.constexpr(codecs.NAN)
SHIFT = tl.constexpr(codecs.SHIFT)
LONGEST_STRIDE = tl.constexpr(1 << codecs.SHIFT)
SIGNED_LEVELS = tl.constexpr(codecs.SIGNED_LEVELS)
SIGNED_NAN = tl.constexpr(codecs.SIGNED_NAN)
POSITIVE_STEPS = tl.constexpr(codecs.POSITIVE_STEPS)
POSITIVE_NAN = tl.constexpr(codecs.POSITIVE_NAN)
INDEX_STRIDE = tl.constexpr(noise.as_int32(noise.INDEX_STRIDE))
MULTIPLIER = tl.constexpr(noise.MULTIPLIER)
RCBRT_BITS = tl.constexpr(ops.RCBRT_BITS)
VECTOR = tl.constexpr(4)
"""Neighbours that one thread takes. With more, floats and codes would get different layouts."""


@triton.jit
def locate(table: tl.tensor, tensors: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """The row of the table whose units include this program's."""
    unit = tl.program_id(0)
    low = unit * 0
    high = low + tensors - 1
    while low < high:
        middle = (low + high) >> 1
        beyond = tl.load(table + middle * width + 1) <= unit
        low = tl.where(beyond, middle + 1, low)
        high = tl.where(beyond, high, middle)
    return table + low * width


@triton.jit
def pointer(entry: tl.tensor, dtype: tl.constexpr, alignment: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(entry).to(tl.pointer_type(dtype)), alignment)


@triton.jit
def as_bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def high_half(word: tl.tensor) -> tl.tensor:
    return (word.to(tl.uint32, bitcast=True) >> 16).to(tl.int32, bitcast=True)


@triton.jit
def noise_word(seed: tl.tensor, index: tl.tensor) -> tl.tensor:
    x = index * INDEX_STRIDE + seed
    return (x ^ high_half(x)) * MULTIPLIER


@triton.jit
def rough_rcbrt(x: tl.tensor) -> tl.tensor:
    return as_float(-(as_bits(x).to(tl.float32) * (1 / 3)).to(tl.int32) + RCBRT_BITS)


@triton.jit
def ordered(bits: tl.tensor) -> tl.tensor:
    """Between float bit patterns and integers of the same order, either way."""
    return bits ^ ((bits >> 31) & MAGNITUDE)


@triton.jit
def decode_bfloat16(codes: tl.tensor) -> tl.tensor:
    return as_float(codes.to(tl.int32) << 16)


@triton.jit
def encode_bfloat16(values: tl.tensor, noise: tl.tensor) -> tl.tensor:
    bits = as_bits(values)
    size = bits & MAGNITUDE
    rounded = tl.minimum(size, 0x7F7F0000) + noise
    rounded = tl.where(size < INFINITY, rounded, tl.minimum(size, NAN) + 0xFFFF)  # NaN stays NaN
    return ((rounded | (bits & SIGN)) >> 16).to(tl.int16)


@triton.jit
def decode_float16(codes: tl.tensor) -> tl.tensor:
    return codes.to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def encode_float16(values: tl.tensor, noise: tl.tensor) -> tl.tensor:
    bits = as_bits(values)
    size = bits & MAGNITUDE
    normal = ((tl.minimum(size, 0x477FE000) + (noise >> 3)) >> 13) - (112 << 10)
    fixed = (as_float(tl.minimum(size, 113 << 23)) * 1099511627776.0).to(tl.int32)  # 2 ** 40
    code = tl.where(size < (113 << 23), (fixed + noise) >> 16, normal)
    code = tl.where(size > INFINITY, 0x7E00, tl.where(size == INFINITY, 0x7C00, code))
    return (code | ((bits >> 16) & 0x8000)).to(tl.int16)


@triton.jit
def decode_signed(codes: tl.tensor, scales: tl.tensor, live: tl.tensor) -> tl.tensor:
    base = tl.load(scales, live, 0) - (SIGNED_LEVELS << SHIFT)
    fields = (codes.to(tl.int32) << SHIFT) & (SIGN | SIGNED_LEVELS << SHIFT)
    return as_float(tl.where(fields == SIGN, NAN, tl.where(fields == 0, 0, fields + base)))


@triton.jit
def encode_signed(
    values: tl.tensor, noise: tl.tensor, scales: tl.tensor, live: tl.tensor
) -> tl.tensor:
    bits = as_bits(values)
    finite = (bits & MAGNITUDE) < INFINITY
    size = tl.where(finite, bits & MAGNITUDE, 0)
    top = tl.max(size, 1)[:, None]
    tl.store(scales, top, live)
    lowest = tl.maximum(-((top - 1) >> SHIFT) + SIGNED_LEVELS, 1)
    origin = -top + (((SIGNED_LEVELS + 1) << SHIFT) - 1)
    level = (size + origin - (noise << (SHIFT - 16))) >> SHIFT
    codes = tl.where((level >= lowest) & (size != 0), level | ((bits >> 24) & 128), 0)
    return tl.where(finite, codes, SIGNED_NAN).to(tl.int8)


@triton.jit
def decode_positive(codes: tl.tensor, scales: tl.tensor, live: tl.tensor) -> tl.tensor:
    bottom = tl.load(scales + 1, live, 0)
    stride = (tl.load(scales, live, 0) - bottom) // POSITIVE_STEPS
    level = codes.to(tl.int32) & 255
    bits = level * stride + (bottom - stride)
    return as_float(tl.where(level == POSITIVE_NAN, NAN, tl.where(level == 0, 0, bits)))


@triton.jit
def encode_positive(
    values: tl.tensor, noise: tl.tensor, scales: tl.tensor, live: tl.tensor
) -> tl.tensor:
    raw = as_bits(values)
    usual = (raw > 0) & (raw < INFINITY)
    top = tl.max(tl.where(usual, raw, 0), 1)[:, None]
    least = tl.minimum(tl.min(tl.where(usual, raw, INFINITY), 1)[:, None], top)
    stride = tl.minimum((top - least) // POSITIVE_STEPS, LONGEST_STRIDE)
    tl.store(scales, top, live)
    tl.store(scales + 1, top - stride * POSITIVE_STEPS, live)
    inverse = tl.where(stride == 0, 0.0, tl.div_rn(1.0, tl.maximum(stride, 1).to(tl.float32)))
    dither = as_float((noise << 7) | 0x3F800040)  # in (1, 2)
    depth = (top - tl.where(usual, raw, 0)).to(tl.float32) * inverse + dither
    codes = -tl.minimum(depth, POSITIVE_STEPS + 1.0).to(tl.int32) + POSITIVE_NAN
    return tl.where(usual, codes, tl.where((raw & MAGNITUDE) == 0, 0, POSITIVE_NAN)).to(tl.int8)


@triton.jit
def load_bits(line: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    packed = tl.load(line + (column >> 3), mask, 0).to(tl.int32)
    return ((packed >> (column & 7).to(tl.int32)) & 1).to(tl.float32)


@triton.jit
def store_bits(first: tl.tensor, values: tl.tensor, count: tl.tensor, blocks: tl.constexpr) -> None:
    """`first` points at each block's first byte, and `count` is its number of elements."""
    bits = (values != 0).to(tl.int32) << (tl.arange(0, BLOCK)[None, :] & 7)
    packed = tl.sum(tl.reshape(bits, (blocks, BLOCK // 8, 8)), 2)
    byte = tl.arange(0, BLOCK // 8)[None, :]
    tl.store(first + byte, packed.to(tl.int8), byte * 8 < count)
