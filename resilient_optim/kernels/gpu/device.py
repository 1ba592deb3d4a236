"""Triton functions that generated kernels call: table look-up, noise, and `kernels.codecs`.

The codecs match the torch ones bit for bit. They take one block, of which `mask` marks the elements
that exist, and are written for few instructions: `tools/kernel_budget.py` counts them. A tensor is
always the left operand of a constant, because Triton's interpreter treats the result of the other
order as a constant. Adding `zero`, a 0 that the compiler cannot know, keeps it from narrowing the
arithmetic to bytes or rewriting it, either of which takes more instructions here.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch.torch_version import TorchVersion

from ...schema import slots
from .. import codecs, noise, ops

# A Triton function can read no other kind of global.
BLOCK = tl.constexpr(slots.BLOCK)
SIGN = tl.constexpr(-(1 << 31))
MAGNITUDE = tl.constexpr(codecs.MAGNITUDE)
INFINITY = tl.constexpr(codecs.INFINITY)
NAN = tl.constexpr(codecs.NAN)
OCTAVE = tl.constexpr(1 << 23)
LARGEST_BFLOAT16 = tl.constexpr(torch.finfo(torch.bfloat16).max)
SHIFT = tl.constexpr(codecs.SHIFT)
SIGNED_LEVELS = tl.constexpr(codecs.SIGNED_LEVELS)
SIGNED4_LEVELS = tl.constexpr(codecs.SIGNED4_LEVELS)
SIGNED4_NAN = tl.constexpr(codecs.SIGNED4_NAN)
LEAST_TOP = tl.constexpr(codecs.LEAST_TOP)
ONE = tl.constexpr(codecs.ONE)
STEPS8, STRIDE8 = map(tl.constexpr, codecs.POSITIVE)
STEPS4, STRIDE4 = map(tl.constexpr, codecs.POSITIVE4)
FIRST_MIXER, SECOND_MIXER = map(tl.constexpr, noise.MIXERS)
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


IN_PTX = tl.constexpr(
    isinstance(locate, triton.JITFunction)
    and not torch.version.hip
    and TorchVersion(triton.__version__) < "3.9"
)
"""Whether to name the instructions: in some older releases, Triton's flush denormals to zero."""


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    if IN_PTX:
        return tl.inline_asm_elementwise(
            "div.rn.f32 $0, $1, $2;", "=f,f,f", [x, y], tl.float32, True, 1
        )
    else:
        return tl.div_rn(x, y)


@triton.jit
def root(x: tl.tensor) -> tl.tensor:
    if IN_PTX:
        return tl.inline_asm_elementwise("sqrt.rn.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return tl.sqrt_rn(x)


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
def unsigned(word: tl.tensor) -> tl.tensor:
    return word.to(tl.uint32, bitcast=True)


@triton.jit
def high_half(word: tl.tensor) -> tl.tensor:
    return (unsigned(word) >> 16).to(tl.int32, bitcast=True)


@triton.jit
def scrambled(x: tl.tensor) -> tl.tensor:
    x = (x ^ high_half(x)) * FIRST_MIXER
    x = (x ^ high_half(x)) * SECOND_MIXER
    return x ^ high_half(x)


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
    # Cutting the low half off saturates the largest values. The sum only moves a NaN to the top.
    usual = tl.abs(values) < LARGEST_BFLOAT16
    return (tl.where(usual, as_bits(values) + noise, as_bits(values + 1.0)) >> 16).to(tl.int16)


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
def decode_master(weight: tl.tensor, rest: tl.tensor, half: tl.constexpr) -> tl.tensor:
    """As `kernels.masters.join`. `rest` is in 65,536ths of the spacing, and `half` means fp16."""
    code = weight.to(tl.int32) & 0x7FFF
    finite = code < (0x7C00 if half else 0x7F80)
    size = tl.maximum((code << 16) + tl.where(finite, rest, 0), 0)
    if half:
        normal = ((size >> 3) + (112 << 23)) | tl.where(finite, 0, INFINITY)
        small = as_bits(size.to(tl.float32) * 9.094947017729282e-13)  # 2 ** -40
        size = tl.where(size < (0x400 << 16), small, normal)
    return as_float(size | (weight.to(tl.int32) & SIGN))


@triton.jit
def encode_master(
    values: tl.tensor, noise: tl.tensor, half: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """As `kernels.masters.split`: the weight, and a number whose low 16 bits are the rest."""
    bits = as_bits(values)
    size = bits & MAGNITUDE
    if half:
        normal = (tl.minimum(size, 0x477FE000) - (112 << 23)) << 3
        small = (as_float(tl.minimum(size, 113 << 23)) * 1099511627776.0).to(tl.int32)
        wide = tl.where(size < (113 << 23), small, normal) + noise
        unusual = tl.where(size > INFINITY, 0x7E00, 0x7C00)
    else:
        wide = tl.minimum(size, 0x7F7F0000) + noise
        unusual = tl.where(size > INFINITY, 0x7FC0, 0x7F80)
    code = tl.where(size < INFINITY, (wide + 0x8000) >> 16, unusual)
    return (code | ((bits >> 16) & 0x8000)).to(tl.int16), wide


@triton.jit
def largest_finite(raised: tl.tensor) -> tl.tensor:
    """Of float patterns plus `OCTAVE`, at which infinity and NaN wrap round. At least 0."""
    return tl.maximum(tl.max(raised), OCTAVE) - OCTAVE


@triton.jit
def decode_signed(codes: tl.tensor, scales: tl.tensor, zero: tl.tensor) -> tl.tensor:
    code = codes.to(tl.int32)
    fields = (code << SHIFT) & (SIGN | SIGNED_LEVELS << SHIFT)
    bits = fields + (tl.load(scales) - (SIGNED_LEVELS << SHIFT))
    # The two codes of level 0, with their signs extended, are the patterns of 0 and of a NaN.
    return as_float(tl.where((code & (zero + SIGNED_LEVELS)) == 0, code, bits))


@triton.jit
def encode_signed(
    values: tl.tensor, noise: tl.tensor, scales: tl.tensor, mask: tl.tensor, zero: tl.tensor
) -> tl.tensor:
    bits = as_bits(values)
    raised = (bits & MAGNITUDE) + tl.where(mask, zero + OCTAVE, SIGN)
    top = largest_finite(raised)
    tl.store(scales, top)
    lowest = tl.maximum(-((top - 1) >> SHIFT) + SIGNED_LEVELS, 1)
    origin = -top + (((SIGNED_LEVELS + 1) << SHIFT) - 1 - OCTAVE)
    level = (raised + origin - (noise << (SHIFT - 16))) >> SHIFT
    codes = tl.where(level >= lowest, level | ((bits >> 24) & 128), 0)
    # Of zero and of what is not finite, the top byte is the code already.
    return tl.where(raised > OCTAVE, codes, raised >> 24).to(tl.int8)


@triton.jit
def decode_signed4(codes: tl.tensor, scales: tl.tensor, zero: tl.tensor) -> tl.tensor:
    place = as_float(((codes & SIGNED4_LEVELS) << 22) + ONE)
    size = tl.minimum(place - 1.0, place * 0.5) * (1 / 6) * as_float(tl.load(scales))
    return as_float(tl.where(codes == SIGNED4_NAN, NAN, as_bits(size) | ((codes << 28) & SIGN)))


@triton.jit
def encode_signed4(
    values: tl.tensor, noise: tl.tensor, scales: tl.tensor, mask: tl.tensor, zero: tl.tensor
) -> tl.tensor:
    bits = as_bits(values)
    size = bits & MAGNITUDE
    top = tl.maximum(largest_finite(size + tl.where(mask, zero + OCTAVE, SIGN)), LEAST_TOP)
    tl.store(scales, top)
    sixths = as_float(size) * (divide(1.0, as_float(top)) * 6.0)
    place = as_bits(tl.maximum(sixths + 1.0, sixths + sixths)) - ONE
    level = tl.minimum((place + (noise << 6)) >> 22, SIGNED4_LEVELS)
    codes = tl.where(level == 0, 0, level | ((bits >> 28) & 8))
    return tl.where(size < INFINITY, codes, SIGNED4_NAN)


@triton.jit
def decode_positive(
    codes: tl.tensor, scales: tl.tensor, zero: tl.tensor, last: tl.constexpr = STEPS8
) -> tl.tensor:
    bottom = tl.load(scales + 1)
    stride = (unsigned(tl.load(scales) - bottom) // last).to(tl.int32)
    steps = (codes.to(tl.int32) & 255) + (zero - 1)
    # The first and the last code, with their signs extended, are the patterns of 0 and of a NaN.
    return as_float(tl.where(unsigned(steps) <= last, steps * stride + bottom, codes.to(tl.int32)))


@triton.jit
def decode_positive4(codes: tl.tensor, scales: tl.tensor, zero: tl.tensor) -> tl.tensor:
    return decode_positive(tl.where(codes == 15, -1, codes), scales, zero, STEPS4)


@triton.jit
def encode_positive(
    values: tl.tensor,
    noise: tl.tensor,
    scales: tl.tensor,
    mask: tl.tensor,
    zero: tl.tensor,
    last: tl.constexpr = STEPS8,
    longest: tl.constexpr = STRIDE8,
) -> tl.tensor:
    raw = tl.where(mask, as_bits(values), 0)
    top = largest_finite(raw + OCTAVE)
    below_least = tl.minimum(tl.min(unsigned(raw - 1)), unsigned(top))  # zero wraps round
    least = tl.minimum(below_least.to(tl.int32, bitcast=True) + 1, top)
    stride = tl.minimum((top - least) // last, longest)
    tl.store(scales, top)
    tl.store(scales + 1, top - stride * last)
    inverse = tl.where(stride == 0, 0.0, divide(1.0, tl.maximum(stride, 1).to(tl.float32)))
    dither = as_float(noise * (zero + 128) + 0x3F800040)  # in (1, 2)
    depth = unsigned(top - raw).to(tl.float32) * inverse + dither
    depth = tl.minimum(depth, tl.where(unsigned(raw) < INFINITY, last + 1.0, 0.0))
    depth = tl.where(as_float(raw) == 0, as_float(zero) + (last + 2), depth)
    return (depth.to(tl.int32) ^ (last + 2)).to(tl.int8)


@triton.jit
def encode_positive4(
    values: tl.tensor, noise: tl.tensor, scales: tl.tensor, mask: tl.tensor, zero: tl.tensor
) -> tl.tensor:
    return encode_positive(values, noise, scales, mask, zero, STEPS4, STRIDE4).to(tl.int32)


@triton.jit
def load_nibbles(first: tl.tensor, mask: tl.tensor) -> tl.tensor:
    within = tl.arange(0, BLOCK)
    return (tl.load(first + (within >> 1), mask, 0).to(tl.int32) >> ((within & 1) << 2)) & 15


@triton.jit
def store_nibbles(first: tl.tensor, codes: tl.tensor, count: tl.tensor) -> None:
    within, byte = tl.arange(0, BLOCK), tl.arange(0, BLOCK // 2)
    halves = tl.where(within < count, codes << ((within & 1) << 2), 0)
    packed = tl.sum(tl.reshape(halves, (BLOCK // 2, 2)), 1)
    tl.store(first + byte, packed.to(tl.int8), byte * 2 < count)


@triton.jit
def load_bits(line: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    packed = tl.load(line + (column >> 3), mask, 0).to(tl.int32)
    return ((packed >> (column & 7).to(tl.int32)) & 1).to(tl.float32)


@triton.jit
def store_bits(first: tl.tensor, values: tl.tensor, count: tl.tensor) -> None:
    """`first` points at the block's first byte, and `count` is its number of elements."""
    within, byte = tl.arange(0, BLOCK), tl.arange(0, BLOCK // 8)
    bits = ((values != 0) & (within < count)).to(tl.int32) << (within & 7)
    packed = tl.sum(tl.reshape(bits, (BLOCK // 8, 8)), 1)
    tl.store(first + byte, packed.to(tl.int8), byte * 8 < count)


@triton.jit
def _join_bits(before: tl.tensor, after: tl.tensor) -> tl.tensor:
    return tl.where(after > 255, after, before | after)  # 256 marks the first bit of a byte


@triton.jit
def store_band_bits(
    line: tl.tensor, column: tl.tensor, width: tl.tensor, values: tl.tensor, mask: tl.tensor
) -> None:
    """`line` points at the row of each element. The last element of each byte stores it."""
    place = column & 7
    marked = ((values != 0).to(tl.int32) << place) | tl.where(place == 0, 256, 0)
    packed = tl.associative_scan(marked, 0, _join_bits)
    last = (place == 7) | (column == width - 1)
    tl.store(line + (column >> 3), packed.to(tl.int8), mask & last)
