"""`kernels.codecs` for the fused CPU kernels, bit for bit.

Floats are compared as bit patterns. The codes work on one block at a time, a byte to each, with a
fast path, and a slow one for a `special` block: one that has zeros, tiny or non-finite values.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ..codecs import (
    INFINITY,
    LEAST_TOP,
    MAGNITUDE,
    NAN,
    ONE,
    SHIFT,
    SIGNED4_LEVELS,
    SIGNED4_NAN,
    SIGNED_LEVELS,
    SIGNED_NAN,
    Levels,
)
from .lanes import I8, I16, I32, Array, Lanes, Variable, branch, constant, loop

WIDE = 32
"""Lanes in the loops over codes: a whole register of bytes."""
_SIGN = -(1 << 31)


def load_bfloat16(codes: Lanes) -> Lanes:
    return (codes.convert("zext", I32) << 16).as_float()


def store_bfloat16(values: Lanes, noise: Lanes) -> Lanes:
    size = values.bits() & MAGNITUDE
    rounded = size.call("smin", 0x7F7F0000) + noise
    rounded = (size < INFINITY).select(rounded, size.call("smin", NAN) + 0xFFFF)  # NaN stays NaN
    return ((rounded | (values.bits() & _SIGN)) >> 16).convert("trunc", I16)


def load_float16(codes: Lanes) -> Lanes:
    # By arithmetic: LLVM's own conversion calls a library that some machines lack.
    wide = codes.convert("sext", I32)
    size = wide & 0x7FFF
    normal = (size << 13) + (112 << 23)
    normal = (size >= 0x7C00).select(normal | INFINITY, normal)
    small = (size.to_float() * 2.0**-24).bits()
    return ((size < 0x400).select(small, normal) | (wide & _SIGN)).as_float()


def store_float16(values: Lanes, noise: Lanes) -> Lanes:
    size = values.bits() & MAGNITUDE
    normal = ((size.call("smin", 0x477FE000) + (noise >> 3)) >> 13) - (112 << 10)
    fixed = (size.call("smin", 113 << 23).as_float() * 2.0**40).to_int()
    code = (size < (113 << 23)).select((fixed + noise) >> 16, normal)
    code = (size > INFINITY).select(0x7E00, (size == INFINITY).select(0x7C00, code))
    return (code | ((values.bits() >> 16) & 0x8000)).convert("trunc", I16)


def load_master(dtype: str, weight: Lanes, remainder: Lanes) -> Lanes:
    """As `kernels.masters.join`."""
    signed = weight.convert("sext", I32)
    code = signed & 0x7FFF
    finite = code < (0x7F80 if dtype == "bfloat16" else 0x7C00)
    fraction = remainder.convert("sext", I32) << (8 if remainder.element == I8 else 0)
    size = ((code << 16) + finite.select(fraction, 0)).call("smax", 0)
    if dtype == "float16":
        normal = (size >> 3) + (112 << 23)
        normal = finite.select(normal, normal | INFINITY)
        size = (size < 0x400 << 16).select((size.to_float() * 2.0**-40).bits(), normal)
    return (size | (signed & _SIGN)).as_float()


def store_master(dtype: str, narrow: Any, values: Lanes, noise: Lanes) -> tuple[Lanes, Lanes]:
    """As `kernels.masters.split`."""
    size = values.bits() & MAGNITUDE
    if dtype == "bfloat16":
        wide, unusual = size.call("smin", 0x7F7F0000), (size.call("smin", NAN) + 0xFFFF) >> 16
    else:
        normal = (size.call("smin", 0x477FE000) - (112 << 23)) << 3
        small = (size.call("smin", 113 << 23).as_float() * 2.0**40).to_int()
        wide = (size < (113 << 23)).select(small, normal)
        unusual = (size > INFINITY).select(0x7E00, size * 0 + 0x7C00)
    if narrow == I8:
        wide = wide + (noise >> 8)
    code = (size < INFINITY).select((wide + 0x8000) >> 16, unusual)
    weight = (code | ((values.bits() >> 16) & 0x8000)).convert("trunc", I16)
    # The low bits of `wide`, read with a sign, are what it exceeds the nearest code by.
    return weight, (wide >> 8 if narrow == I8 else wide).convert("trunc", narrow)


class CodeBlock(NamedTuple):
    """One block of an encoded slot. Its arrays reach to `length`, a multiple of `WIDE`."""

    codes: Array
    scales: Array
    values: Array
    """Float32 bit patterns."""
    length: Lanes


Noise = Callable[[Lanes], Lanes]
"""From an index in the block to the 16 bits for each of the `WIDE` elements there."""


def _extremes(length: Lanes, load: Callable[[Lanes], Lanes]) -> tuple[Lanes, Lanes]:
    """The least and the greatest, as unsigned numbers, of what `load` gives over a block."""
    first = load(constant(length.builder, length.element, 0))
    least, greatest = Variable(first), Variable(first)
    with loop(length, first.count) as i:
        lanes = load(i)
        least.set(least.get().call("umin", lanes))
        greatest.set(greatest.get().call("umax", lanes))
    return least.get().reduce("umin"), greatest.get().reduce("umax")


Decoder = Callable[[Lanes, bool], Lanes]
"""From codes, and whether their block is special, to float32 bit patterns."""


def decode_signed(block: CodeBlock) -> tuple[Lanes, Decoder]:
    """Whether the block holds a zero or a NaN, and its decoder."""
    base = block.scales.load() - (SIGNED_LEVELS << SHIFT)
    least, _ = _extremes(block.length, lambda i: block.codes.load(i, WIDE) & SIGNED_LEVELS)

    def decode(codes: Lanes, special: bool) -> Lanes:
        fields = (codes.convert("sext", I32) << SHIFT) & (_SIGN | SIGNED_LEVELS << SHIFT)
        bits = fields + base
        return (fields == _SIGN).select(NAN, (fields == 0).select(0, bits)) if special else bits

    return least == 0, decode


def _sizes(block: CodeBlock, i: Lanes, finite: bool = False) -> Lanes:
    size = block.values.load(i, WIDE) & MAGNITUDE
    return (size < INFINITY).select(size, 0) if finite else size


def encode_signed(block: CodeBlock, noise: Noise) -> Callable[[], None]:
    """Emit the search for the block's extremes, and return what emits the rest of the encoding."""
    sizes = partial(_sizes, block)
    _, largest = _extremes(block.length, sizes)

    def encode(special: bool) -> None:
        top = _extremes(block.length, lambda i: sizes(i, True))[1] if special else largest
        lowest = (SIGNED_LEVELS - ((top - 1) >> SHIFT)).call("smax", 1)
        origin = ((SIGNED_LEVELS + 1) << SHIFT) - 1 - top
        with loop(block.length, WIDE) as i:
            size = sizes(i)
            level = (size + origin - (noise(i) << (SHIFT - 16))) >> SHIFT
            if special:
                level = ((level >= lowest) & (size != 0) & (size < INFINITY)).select(level, 0)
            codes = level.saturated(signed=False)
            signs = block.values.load(i, WIDE).saturated(signed=True) & 128
            codes = codes | (codes == 0).select(0, signs)
            block.codes.store(i, (size < INFINITY).select(codes, SIGNED_NAN) if special else codes)
        block.scales.store(0, top)

    return lambda: branch((largest >= INFINITY) | (largest <= (SIGNED_LEVELS + 1) << SHIFT), encode)


def decode_signed4(block: CodeBlock) -> tuple[Lanes, Decoder]:
    top = block.scales.load().as_float()
    least, _ = _extremes(block.length, lambda i: block.codes.load(i, WIDE) ^ SIGNED4_NAN)

    def decode(codes: Lanes, special: bool) -> Lanes:
        codes = codes.convert("zext", I32)
        place = (((codes & SIGNED4_LEVELS) << 22) + ONE).as_float()
        sixths = (place - 1.0).bits().call("smin", (place * 0.5).bits()).as_float()
        bits = (sixths * (1 / 6) * top).bits() | ((codes << 28) & _SIGN)
        return (codes == SIGNED4_NAN).select(NAN, bits) if special else bits

    return least == 0, decode


def encode_signed4(block: CodeBlock, noise: Noise) -> Callable[[], None]:
    sizes = partial(_sizes, block)
    _, largest = _extremes(block.length, sizes)

    def encode(special: bool) -> None:
        top = _extremes(block.length, lambda i: sizes(i, True))[1] if special else largest
        top = top.call("smax", LEAST_TOP)
        inverse = 1.0 / top.as_float() * 6.0
        with loop(block.length, WIDE) as i:
            sixths = sizes(i, special).as_float() * inverse
            place = (sixths + 1.0).bits().call("smax", (sixths + sixths).bits()) - ONE
            level = ((place + (noise(i) << 6)) >> 22).saturated(signed=False)
            level = level.call("umin", SIGNED4_LEVELS)
            negative = block.values.load(i, WIDE).saturated(signed=True) < 0
            codes = (negative & (level != 0)).select(level | 8, level)
            block.codes.store(
                i, (sizes(i) < INFINITY).select(codes, SIGNED4_NAN) if special else codes
            )
        block.scales.store(0, top)

    return lambda: branch(largest >= INFINITY, encode)


def decode_positive(levels: Levels, block: CodeBlock) -> tuple[Lanes, Decoder]:
    top, bottom = block.scales.load(0), block.scales.load(1)
    stride = (top - bottom) // levels.steps
    # Adding one turns the codes for NaN and zero into 0 and 1.
    least, _ = _extremes(block.length, lambda i: (block.codes.load(i, WIDE) + 1) & levels.nan)

    def decode(codes: Lanes, special: bool) -> Lanes:
        codes = codes.convert("zext", I32)
        bits = codes * stride + (bottom - stride)
        return (codes == levels.nan).select(NAN, (codes == 0).select(0, bits)) if special else bits

    return least.convert("zext", I32) <= 1, decode


def encode_positive(levels: Levels, block: CodeBlock, noise: Noise) -> Callable[[], None]:
    def cleaned(i: Lanes) -> tuple[Lanes, Lanes]:
        bits = (block.values.load(i, WIDE).as_float() + 0.0).bits()  # clears the sign of -0
        valid = (bits >= 0) & (bits < INFINITY)
        return valid.select(bits, 0), valid

    smallest, largest = _extremes(block.length, lambda i: block.values.load(i, WIDE))

    def encode(special: bool) -> None:
        least, top = smallest, largest
        if special:
            top = _extremes(block.length, lambda i: cleaned(i)[0])[1]
            # Subtracting one makes zero the largest unsigned value, so the minimum skips it.
            least = _extremes(block.length, lambda i: cleaned(i)[0] - 1)[0] + 1
        stride = ((top - least) // levels.steps).call("smin", levels.longest_stride)
        inverse = (stride == 0).select(0.0, 1.0 / stride.to_float())
        with loop(block.length, WIDE) as i:
            bits, valid = cleaned(i) if special else (block.values.load(i, WIDE), None)
            dither = ((noise(i) << 7) | 0x3F800040).as_float()  # in (1, 2)
            depth = (top - bits).to_float() * inverse + dither
            if special:
                depth = (depth < 255.0).select(depth, 255.0)
            steps = depth.to_int().saturated(signed=False)
            codes = levels.nan - steps.call("umin", levels.steps + 1)
            if valid is not None:
                codes = valid.select((bits == 0).select(0, codes), levels.nan)
            block.codes.store(i, codes)
        block.scales.store(0, top)
        block.scales.store(1, top - stride * levels.steps)

    return lambda: branch((smallest == 0) | (largest < 0) | (largest >= INFINITY), encode)
