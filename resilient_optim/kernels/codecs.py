"""Stochastic rounding and the 8-bit codes, in torch. `docs/format.md` specifies the codes.

The codes count down from the block's largest value in the float32 bit pattern. That pattern is a
piecewise linear logarithm, so the levels are log-spaced with no table and no transcendental.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..schema.slots import BLOCK
from .noise import NEAREST
from .update import matrix_shape

MAGNITUDE = 0x7FFFFFFF
INFINITY = 0x7F800000
NAN = 0x7FC00000
SHIFT = 20
"""Levels are at most 2**20 bit patterns apart: eight to an octave."""
SIGNED_LEVELS = 127
SIGNED_NAN = 128
POSITIVE_STEPS = 253
POSITIVE_NAN = 255
_FUSED_FROM = 1 << 18
"""CPU tensors above this size use a fused kernel. The torch path's own chunks stay below it."""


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


def _blocks(tensor: Tensor) -> Tensor:
    rows, columns = matrix_shape(tensor.shape)
    matrix = tensor.reshape(rows, columns)
    if 0 < columns <= BLOCK:
        return matrix.unsqueeze(1)
    if columns % BLOCK:
        matrix = pad(matrix, (0, -columns % BLOCK))
    return matrix.reshape(rows, -(-columns // BLOCK), BLOCK)


def _unblock(blocks: Tensor, shape: tuple[int, ...]) -> Tensor:
    return blocks.flatten(1)[:, : matrix_shape(shape)[1]].reshape(shape)


def _fused(action: str, codec: str, tensor: Tensor, *rest: Tensor) -> Any:
    if not tensor.is_cpu or tensor.numel() <= _FUSED_FROM:
        return None
    from . import transcoding  # here, since the kernels that it loads import this module

    return getattr(transcoding, action)(codec, tensor, *rest)


def encode_signed(values: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
    """A sign and 127 levels over 16 octaves; anything smaller becomes zero."""
    if noise is None and (parts := _fused("encode", "signed", values)):
        return parts
    bits = _blocks(values.float()).view(torch.int32)
    size = bits & MAGNITUDE
    finite = size < INFINITY
    size = size * finite
    top = size.amax(-1, keepdim=True)
    dither = NEAREST if noise is None else _blocks(noise)
    below = (top - size + (dither << (SHIFT - 16))) >> SHIFT
    deepest = ((top - 1) >> SHIFT).clamp(max=SIGNED_LEVELS - 1)
    codes = ((SIGNED_LEVELS - below) | ((bits >> 24) & 128)) * ((below <= deepest) & (size != 0))
    codes = torch.where(finite, codes, SIGNED_NAN).to(torch.uint8)
    return _unblock(codes, values.shape), top.squeeze(-1).view(torch.float32)


def decode_signed(codes: Tensor, scales: Tensor) -> Tensor:
    if (values := _fused("decode", "signed", codes, scales)) is not None:
        return values
    blocks = _blocks(codes).int()
    level = blocks & SIGNED_LEVELS
    bits = scales.view(torch.int32).unsqueeze(-1) - ((SIGNED_LEVELS - level) << SHIFT)
    special = (blocks >> 7) * NAN
    bits = torch.where(level == 0, special, bits | ((blocks & 128) << 24))
    return _unblock(bits, codes.shape).view(torch.float32)


def encode_positive(values: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
    """Zero, and 254 levels from the block's smallest nonzero value to its largest.

    Fitting the levels to the block keeps the noise of a slow average low. They span at most 32
    octaves; smaller values rise to the lowest level, so that none becomes zero.
    """
    if noise is None and (parts := _fused("encode", "positive", values)):
        return parts
    bits = _blocks(values.float() + 0.0).view(torch.int32)  # adding zero clears the sign of -0
    valid = (bits >= 0) & (bits < INFINITY)
    bits = bits * valid
    top = bits.amax(-1, keepdim=True)
    least = torch.where(bits == 0, top, bits).amin(-1, keepdim=True)
    stride = ((top - least) // POSITIVE_STEPS).clamp(max=1 << SHIFT)
    inverse = torch.where(stride == 0, 0.0, stride.float().reciprocal())
    dither = ((NEAREST if noise is None else _blocks(noise)) + 0.5) * 2.0**-16 + 1
    depth = ((top - bits).float() * inverse + dither).clamp(max=POSITIVE_STEPS + 1).int()
    codes = torch.where(valid, (POSITIVE_NAN - depth) * (bits != 0), POSITIVE_NAN)
    scales = torch.cat([top, top - stride * POSITIVE_STEPS], -1).view(torch.float32)
    return _unblock(codes.to(torch.uint8), values.shape), scales


def decode_positive(codes: Tensor, scales: Tensor) -> Tensor:
    if (values := _fused("decode", "positive", codes, scales)) is not None:
        return values
    blocks = _blocks(codes).int()
    top, bottom = scales.view(torch.int32).split(1, -1)
    bits = (bottom + (blocks - 1) * ((top - bottom) // POSITIVE_STEPS)) * (blocks != 0)
    bits = torch.where(blocks == POSITIVE_NAN, NAN, bits)
    return _unblock(bits, codes.shape).view(torch.float32)
