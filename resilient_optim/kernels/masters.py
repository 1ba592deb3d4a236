"""Master weights as a 16-bit weight and an integer remainder. `docs/format.md` specifies them.

The idea is that of FlashOptim's weight splitting. Here a magnitude is a fixed-point number, `wide`:
the code of the 16-bit float, followed by 16 bits of fraction. For bfloat16 that is the fp32 bit
pattern. The weight is the nearest code and the remainder is what is left, so a master is within
half a spacing of its weight, whatever is done to the weight.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .codecs import INFINITY, MAGNITUDE

_INFINITE_CODE = {torch.bfloat16: 0x7F80, torch.float16: 0x7C00}
_HALF = 1 << 15
_BIAS = 112 << 23
"""The difference of fp32's and fp16's exponent biases, as an fp32 bit pattern."""
_NORMAL = 113 << 23
"""The smallest normal fp16 number, as an fp32 bit pattern."""


def _wide(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The magnitudes of fp32 values, which saturate at the dtype's largest finite number."""
    largest = (_INFINITE_CODE[dtype] - 1) << 16
    size = values.view(torch.int32) & MAGNITUDE
    if dtype == torch.bfloat16:
        return size.clamp_(max=largest)
    normal = (size.clamp(_NORMAL, (largest >> 3) + _BIAS) - _BIAS) << 3
    small = (size.clamp(max=_NORMAL).view(torch.float32) * 2.0**40).int()
    return torch.where(size < _NORMAL, small, normal)


def _code(weight: Tensor) -> Tensor:
    return weight.view(torch.int16).int() & 0x7FFF


def _shift(remainder: torch.dtype) -> int:
    return 16 - 8 * remainder.itemsize


def join(weight: Tensor, remainder: Tensor) -> Tensor:
    """The master in fp32. A weight that is not finite ignores its remainder."""
    code = _code(weight)
    finite = code < _INFINITE_CODE[weight.dtype]
    size = ((code << 16) + (remainder.int() << _shift(remainder.dtype)) * finite).clamp_(min=0)
    if weight.dtype == torch.float16:
        small = (size.float() * 2.0**-40).view(torch.int32)
        normal = ((size >> 3) + _BIAS) | (~finite * INFINITY).int()
        size = torch.where(size < 0x400 << 16, small, normal)
    return (size | (weight.view(torch.int16).int() & ~MAGNITUDE)).view(torch.float32)


def split(
    values: Tensor, dtype: torch.dtype, narrow: torch.dtype, noise: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """A weight of `dtype` and a remainder of `narrow`. Given `noise`, int8 rounds at random."""
    values = values.float()
    wide, shift = _wide(values, dtype), _shift(narrow)
    if shift:
        wide = (wide + ((_HALF if noise is None else noise) >> 8)) & -256
    code = (wide + _HALF) >> 16
    remainder = (wide - (code << 16)) >> shift  # zero where the magnitude saturated
    weight = (code | ((values.view(torch.int32) >> 16) & -_HALF)).short().view(dtype)
    return torch.where(values.isfinite(), weight, values.to(dtype)), remainder.to(narrow)


def resized(remainder: Tensor, narrow: torch.dtype) -> Tensor:
    """A remainder of another width, to nearest, beside the same weight."""
    rest, shift = remainder.int() << _shift(remainder.dtype), _shift(narrow)
    return ((rest + (1 << shift >> 1)) >> shift).clamp_(max=torch.iinfo(narrow).max).to(narrow)


def remainder_to(values: Tensor, weight: Tensor, narrow: torch.dtype) -> Tensor:
    """What takes a given weight nearest to `values`. Zero where it is no rounding of them."""
    values = values.float()
    rest = _wide(values, weight.dtype) - (_code(weight) << 16)
    rounds = (rest.abs() <= _HALF) & (values.signbit() == weight.signbit()) & values.isfinite()
    return resized((rest * rounds).clamp_(max=_HALF - 1).short(), narrow)


def completed(weight: Tensor, remainder: Tensor, dtype: torch.dtype) -> Tensor:
    """As `join`, for a weight that may have been cast from `dtype`. Other values stay."""
    if weight.dtype == dtype:
        return join(weight, remainder)
    before = weight.to(dtype)
    return torch.where(before == weight, join(before, remainder), weight)


class Master:
    """A weight with its remainder, as an `Encoded`."""

    height = 1

    def __init__(self, weight: Tensor, remainder: Tensor) -> None:
        self.shape: tuple[int, ...] = weight.shape
        self.parts = {"": weight, "remainder": remainder}

    @property
    def codec(self) -> str:
        """Such as `"bfloat16+8"`."""
        weight, remainder = self.parts.values()
        return f"{str(weight.dtype).removeprefix('torch.')}+{8 * remainder.itemsize}"

    @property
    def rounds(self) -> bool:
        return self.parts["remainder"].itemsize == 1

    def rows(self, rows: range) -> Master | None:
        if not self.shape:
            return None
        return Master(*(part[rows.start : rows.stop] for part in self.parts.values()))

    def decode(self) -> Tensor:
        return join(*self.parts.values())

    def store(self, values: Tensor, noise: Tensor | None = None) -> None:
        weight, remainder = self.parts.values()
        code, rest = split(values, weight.dtype, remainder.dtype, noise)
        weight.copy_(code)
        remainder.copy_(rest)
