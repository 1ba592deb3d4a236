"""The 8-bit and 4-bit codes of `kernels.codecs` for the fused CPU kernels, bit for bit.

Values are float32 bit patterns. Each code has a fast path, and a slow one for a `special` block:
one that has zeros, tiny or non-finite values. The slow one is right for any block.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from ..codecs import (
    INFINITY,
    LEAST_TOP,
    MAGNITUDE,
    NAN,
    ONE,
    POSITIVE,
    POSITIVE4,
    SHIFT,
    SIGNED4_LEVELS,
    SIGNED4_NAN,
    SIGNED_LEVELS,
    SIGNED_NAN,
    Levels,
)
from .codecs import SIGN
from .lanes import I32, Array, Lanes, constant

Decoder = Callable[[Lanes, bool], Lanes]
"""From codes as int32, and whether their block is special, to values."""


class BlockCode(ABC):
    widening = "zext"
    """How the decoder wants a byte turned into int32."""
    rare_from: int
    """A block is decoded as special if the `rarity` of a code is at least this."""

    @abstractmethod
    def rarity(self, codes: Lanes) -> Lanes: ...

    @abstractmethod
    def decoder(self, scales: Array) -> Decoder: ...

    @abstractmethod
    def measures(self, bits: Lanes, special: bool) -> dict[str, Lanes]:
        """What a block's scales are fitted to, by the intrinsic that reduces it."""

    @abstractmethod
    def is_special(self, extremes: list[Lanes]) -> Lanes:
        """From the reduced `measures` of the fast path."""

    @abstractmethod
    def fit(self, scales: Array, extremes: list[Lanes], special: bool) -> list[Lanes]:
        """Store the scales, and return the numbers that `encode` needs."""

    @abstractmethod
    def encode(self, bits: Lanes, noise: Lanes, numbers: list[Lanes], special: bool) -> Lanes:
        """A byte for each value."""


class _Signed(BlockCode):
    widening, rare_from = "sext", SIGNED_LEVELS

    def rarity(self, codes: Lanes) -> Lanes:
        return (codes ^ -1) & SIGNED_LEVELS

    def decoder(self, scales: Array) -> Decoder:
        base = scales.load() - (SIGNED_LEVELS << SHIFT)

        def decode(codes: Lanes, special: bool) -> Lanes:
            bits = ((codes << SHIFT) & (SIGN | SIGNED_LEVELS << SHIFT)) + base
            # The two codes of level 0, with their signs extended, are the patterns of 0 and a NaN.
            return ((codes & SIGNED_LEVELS) == 0).select(codes, bits) if special else bits

        return decode

    def measures(self, bits: Lanes, special: bool) -> dict[str, Lanes]:
        size = bits & MAGNITUDE
        return {"umax": (size < INFINITY).select(size, 0) if special else size}

    def is_special(self, extremes: list[Lanes]) -> Lanes:
        return (extremes[0] >= INFINITY) | (extremes[0] <= (SIGNED_LEVELS + 1) << SHIFT)

    def fit(self, scales: Array, extremes: list[Lanes], special: bool) -> list[Lanes]:
        scales.store(0, top := extremes[0])
        lowest = (SIGNED_LEVELS - ((top - 1) >> SHIFT)).call("smax", 1)
        return [((SIGNED_LEVELS + 1) << SHIFT) - 1 - top, lowest]

    def encode(self, bits: Lanes, noise: Lanes, numbers: list[Lanes], special: bool) -> Lanes:
        (origin, lowest), size = numbers, bits & MAGNITUDE
        level = (size + origin - (noise << (SHIFT - 16))) >> SHIFT
        if special:
            level = ((level >= lowest) & (size != 0) & (size < INFINITY)).select(level, 0)
        codes = _with_sign(level.saturated(signed=False), bits, 128)
        return (size < INFINITY).select(codes, SIGNED_NAN) if special else codes


def _with_sign(levels: Lanes, bits: Lanes, sign: int) -> Lanes:
    negative = bits.saturated(signed=True) < 0
    signs = negative.convert("sext", levels.element) & sign
    return (levels | (levels == 0).select(0, signs)).ordered()


class _Signed4(_Signed):
    rare_from = 15

    def rarity(self, codes: Lanes) -> Lanes:
        return codes ^ (SIGNED4_NAN ^ 15)

    def decoder(self, scales: Array) -> Decoder:
        place = constant(
            scales.builder, I32, [ONE + (level << 22) for level in range(8)]
        ).as_float()
        sixths = (place - 1.0).bits().call("smin", (place * 0.5).bits()).as_float()
        table = (sixths * (1 / 6) * scales.load().as_float()).bits()

        def decode(codes: Lanes, special: bool) -> Lanes:
            bits = codes.looked_up(table) | ((codes << 28) & SIGN)
            return (codes == SIGNED4_NAN).select(NAN, bits) if special else bits

        return decode

    def is_special(self, extremes: list[Lanes]) -> Lanes:
        return extremes[0] >= INFINITY

    def fit(self, scales: Array, extremes: list[Lanes], special: bool) -> list[Lanes]:
        scales.store(0, top := extremes[0].call("smax", LEAST_TOP))
        return [1.0 / top.as_float() * 6.0]

    def encode(self, bits: Lanes, noise: Lanes, numbers: list[Lanes], special: bool) -> Lanes:
        sixths = self.measures(bits, special)["umax"].as_float() * numbers[0]
        place = (sixths + 1.0).bits().call("smax", (sixths + sixths).bits()) - ONE
        level = ((place + (noise << 6)) >> 22).saturated(signed=False)
        codes = _with_sign(level.call("umin", SIGNED4_LEVELS), bits, 8)
        return ((bits & MAGNITUDE) < INFINITY).select(codes, SIGNED4_NAN) if special else codes


class _Positive(BlockCode):
    def __init__(self, levels: Levels) -> None:
        self.levels, self.rare_from = levels, levels.nan - 1

    def rarity(self, codes: Lanes) -> Lanes:
        return codes - 1  # zero wraps round

    def decoder(self, scales: Array) -> Decoder:
        top, bottom = scales.load(0), scales.load(1)
        stride = (top - bottom) // self.levels.steps

        def decode(codes: Lanes, special: bool) -> Lanes:
            bits = codes * stride + (bottom - stride)
            if special:
                bits = (codes == self.levels.nan).select(NAN, (codes == 0).select(0, bits))
            return bits

        return decode

    def measures(self, bits: Lanes, special: bool) -> dict[str, Lanes]:
        if not special:
            return {"umax": bits, "umin": bits}
        bits, _ = _valid(bits)
        # Subtracting one makes zero the largest unsigned value, so the minimum skips it.
        return {"umax": bits, "umin": bits - 1}

    def is_special(self, extremes: list[Lanes]) -> Lanes:
        largest, least = extremes
        return (least == 0) | (largest < 0) | (largest >= INFINITY)

    def fit(self, scales: Array, extremes: list[Lanes], special: bool) -> list[Lanes]:
        top, least, steps = extremes[0], extremes[1] + int(special), self.levels.steps
        stride = ((top - least) // steps).call("smin", self.levels.longest_stride)
        scales.store(0, top)
        scales.store(1, top - stride * steps)
        return [top, (stride == 0).select(0.0, 1.0 / stride.to_float())]

    def encode(self, bits: Lanes, noise: Lanes, numbers: list[Lanes], special: bool) -> Lanes:
        (top, inverse), nan = numbers, self.levels.nan
        bits, valid = _valid(bits) if special else (bits, None)
        dither = ((noise << 7) | 0x3F800040).as_float()  # in (1, 2)
        depth = (top - bits).to_float() * inverse + dither
        if special:
            depth = (depth < 255.0).select(depth, 255.0)
        codes = nan - depth.to_int().saturated(signed=False).ordered().call("umin", nan - 1)
        return codes if valid is None else valid.select((bits == 0).select(0, codes), nan)


def _valid(bits: Lanes) -> tuple[Lanes, Lanes]:
    """The values with zero for what has no level, and where they have one."""
    bits = (bits.as_float() + 0.0).bits()  # clears the sign of -0
    valid = (bits >= 0) & (bits < INFINITY)
    return valid.select(bits, 0), valid


BLOCK_CODES: dict[str, BlockCode] = {
    "signed": _Signed(),
    "signed4": _Signed4(),
    "positive": _Positive(POSITIVE),
    "positive4": _Positive(POSITIVE4),
}
