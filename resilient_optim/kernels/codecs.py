"""Stochastic rounding and the 8-bit and 4-bit codes, in torch. `docs/format.md` specifies them.

Most codes count down from the block's largest value in the float32 bit pattern. That pattern is a
piecewise linear logarithm, so the levels are log-spaced with no table and no transcendental.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..schema.slots import BLOCK
from .expr import Expr
from .noise import NEAREST
from .ops import Value, where

MAGNITUDE = 0x7FFFFFFF
INFINITY = 0x7F800000
NAN = 0x7FC00000
SHIFT = 20
"""Levels are at most 2**20 bit patterns apart: eight to an octave."""
SIGNED_LEVELS = 127
SIGNED_NAN = 128
SIGNED4_LEVELS = 7
SIGNED4_NAN = 8
LEAST_TOP = 7 << 23
"""2**-120. The scale of signed 4-bit codes is no smaller, so that its reciprocal is finite."""
ONE = 0x3F800000
SPIKE, SPIKE_BITS = 2.0**60, ONE + (60 << 23)
"""A larger gradient counts as zero where its square would be encoded: no code holds infinity."""


def round_to(values: Tensor, dtype: torch.dtype, noise: Tensor | None = None) -> Tensor:
    """Round fp32 to a narrower float; given `noise`, to either neighbour in proportion.

    Finite values saturate instead of overflowing. NaN and infinity are left to torch's cast.
    """
    info = torch.finfo(dtype)
    if info.bits >= 32:
        return values.to(dtype)
    values = values.float()
    size = values.abs().clamp(max=info.max)
    if noise is not None:
        dropped = round(1 / torch.finfo(torch.float32).eps * info.eps).bit_length() - 1
        dither = noise << (dropped - 16) if dropped >= 16 else noise >> (16 - dropped)
        rounded = ((size.view(torch.int32) + dither) & -(1 << dropped)).view(torch.float32)
        if dtype != torch.bfloat16:
            # Below the smallest normal number the levels are evenly spaced.
            spacing = info.smallest_normal * info.eps
            fixed = (size.clamp(max=info.smallest_normal) * (65536 / spacing)).int()
            small = ((fixed + noise) >> 16) * spacing
            rounded = torch.where(size < info.smallest_normal, small, rounded)
        size = rounded
    return torch.where(values.isfinite(), size.copysign(values), values).to(dtype)


def without_spikes(grad: Value, codecs: Iterable[str]) -> Value:
    """The gradient for a rule with states of these codecs. NaN and infinity still give NaN."""
    if not any(codec.startswith("positive") for codec in codecs):
        return grad
    tamed = where(abs(grad) > SPIKE, grad * 0.0, grad)
    # "if_large" lets a backend skip the first where it sees that a block has no spike.
    return Expr.of("if_large", tamed, grad) if isinstance(grad, Expr) else tamed


class Levels(NamedTuple):
    """Of a positive code: 0 is zero, then come `steps + 1` levels, and the last code is NaN."""

    steps: int
    longest_stride: int

    @property
    def nan(self) -> int:
        return self.steps + 2


POSITIVE = Levels(253, 1 << SHIFT)
POSITIVE4 = Levels(13, 1 << 23)


def _encode_signed(values: Tensor, noise: Tensor | int) -> tuple[Tensor, Tensor]:
    """A sign and 127 levels over 16 octaves; anything smaller becomes zero."""
    bits, size, finite, top = _magnitudes(values)
    below = (top - size + (noise << (SHIFT - 16))) >> SHIFT
    deepest = ((top - 1) >> SHIFT).clamp(max=SIGNED_LEVELS - 1)
    codes = ((SIGNED_LEVELS - below) | ((bits >> 24) & 128)) * ((below <= deepest) & (size != 0))
    return torch.where(finite, codes, SIGNED_NAN), top


def _magnitudes(values: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    bits = values.view(torch.int32)
    size = bits & MAGNITUDE
    finite = size < INFINITY
    size = size * finite
    return bits, size, finite, size.amax(-1, keepdim=True)


def _decode_signed(codes: Tensor, top: Tensor) -> Tensor:
    level = codes & SIGNED_LEVELS
    bits = top - ((SIGNED_LEVELS - level) << SHIFT)
    return torch.where(level == 0, (codes >> 7) * NAN, bits | ((codes & 128) << 24))


def _encode_signed4(values: Tensor, noise: Tensor | int) -> tuple[Tensor, Tensor]:
    """A sign and the levels of the float E2M1, in sixths of the largest: 0.5, 1, 1.5, 2, 3, 4, 6.

    The bit pattern of `max(x + 1, 2 * x)` rises by 2**22 from each level x to the next.
    """
    bits, size, finite, top = _magnitudes(values)
    top = top.clamp(min=LEAST_TOP)
    sixths = size.view(torch.float32) * (top.view(torch.float32).reciprocal() * 6)
    place = torch.maximum(sixths + 1, sixths + sixths).view(torch.int32) - ONE
    level = ((place + (noise << 6)) >> 22).clamp(max=SIGNED4_LEVELS)
    return torch.where(finite, (level | ((bits >> 28) & 8)) * (level != 0), SIGNED4_NAN), top


def _decode_signed4(codes: Tensor, top: Tensor) -> Tensor:
    place = (((codes & SIGNED4_LEVELS) << 22) + ONE).view(torch.float32)
    size = torch.minimum(place - 1, place * 0.5) * (1 / 6) * top.view(torch.float32)
    return torch.where(codes == SIGNED4_NAN, NAN, size.view(torch.int32) | ((codes & 8) << 28))


def _encode_positive(levels: Levels, values: Tensor, noise: Tensor | int) -> tuple[Tensor, Tensor]:
    """Zero, and levels from the block's smallest nonzero value to its largest.

    Fitting the levels to the block keeps the noise of a slow average low. Their span is limited;
    smaller values rise to the lowest level, so that none becomes zero.
    """
    bits = (values + 0.0).view(torch.int32)  # adding zero clears the sign of -0
    valid = (bits >= 0) & (bits < INFINITY)
    bits = bits * valid
    top = bits.amax(-1, keepdim=True)
    least = torch.where(bits == 0, top, bits).amin(-1, keepdim=True)
    stride = ((top - least) // levels.steps).clamp(max=levels.longest_stride)
    inverse = torch.where(stride == 0, 0.0, stride.float().reciprocal())
    dither = (noise + 0.5) * 2.0**-16 + 1
    depth = ((top - bits).float() * inverse + dither).clamp(max=levels.steps + 1).int()
    codes = torch.where(valid, (levels.nan - depth) * (bits != 0), levels.nan)
    return codes, torch.cat([top, top - stride * levels.steps], -1)


def _decode_positive(levels: Levels, codes: Tensor, scales: Tensor) -> Tensor:
    top, bottom = scales.split(1, -1)
    bits = (bottom + (codes - 1) * ((top - bottom) // levels.steps)) * (codes != 0)
    return torch.where(codes == levels.nan, NAN, bits)


class Code(NamedTuple):
    """A way to encode a matrix, in blocks of `BLOCK` elements of each of its lines."""

    name: str
    per_byte: int
    scales_per_block: int
    encode_blocks: Callable[[Tensor, Tensor | int], tuple[Tensor, Tensor]]
    decode_blocks: Callable[[Tensor, Tensor], Tensor]
    """These two take and give codes, scales and decoded values as int32."""

    def bytes(self, length: int) -> int:
        return -(-length // self.per_byte)

    def scales(self, lines: int, length: int) -> tuple[int, ...]:
        """The shape of the scales."""
        each = self.scales_per_block
        return (lines, -(-length // BLOCK), *([each] if each > 1 else []))

    def encode(self, lines: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        dither = NEAREST if noise is None else _blocks(noise)
        blocks, scales = self.encode_blocks(_blocks(lines.float()), dither)
        codes = self.packed(blocks.flatten(1)[:, : lines.shape[1]].to(torch.uint8))
        return codes, scales.view(torch.float32).view(self.scales(*lines.shape))

    def packed(self, codes: Tensor) -> Tensor:
        if self.per_byte == 1:
            return codes.contiguous()
        codes = pad(codes, (0, codes.shape[1] % 2))
        return codes[:, ::2] | (codes[:, 1::2] << 4)

    def unpacked(self, codes: Tensor, length: int) -> Tensor:
        """A byte for each code."""
        if self.per_byte == 1:
            return codes
        return torch.stack([codes & 15, codes >> 4], -1).flatten(1)[:, :length]

    def decode(self, codes: Tensor, scales: Tensor, length: int) -> Tensor:
        by_block = scales.view(torch.int32).reshape(*scales.shape[:2], self.scales_per_block)
        bits = self.decode_blocks(_blocks(self.unpacked(codes, length)).int(), by_block)
        return bits.flatten(1)[:, :length].view(torch.float32)


def _blocks(lines: Tensor) -> Tensor:
    rows, columns = lines.shape
    if 0 < columns <= BLOCK:
        return lines.unsqueeze(1)
    if columns % BLOCK:
        lines = pad(lines, (0, -columns % BLOCK))
    return lines.reshape(rows, -(-columns // BLOCK), BLOCK)


def _positive(name: str, per_byte: int, levels: Levels) -> Code:
    return Code(
        name, per_byte, 2, partial(_encode_positive, levels), partial(_decode_positive, levels)
    )


CODES = {
    code.name: code
    for code in (
        Code("signed", 1, 1, _encode_signed, _decode_signed),
        Code("signed4", 2, 1, _encode_signed4, _decode_signed4),
        _positive("positive", 1, POSITIVE),
        _positive("positive4", 2, POSITIVE4),
    )
}
