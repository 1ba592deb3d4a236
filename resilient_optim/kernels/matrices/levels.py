"""Round to the levels of the signed 8-bit code, with half the noise of stochastic rounding.

Orthogonalisation magnifies a momentum's weak directions, and the noise in them. Rounding to nearest
has half the variance, but is biased, and stalls a slow average. Rounding to the nearest of levels
that are shifted at random has that variance and no bias: subtractive dither (Roberts, 1962).
"""

from __future__ import annotations

from ..codecs import SHIFT
from ..ops import Value, sign, where

_PER_OCTAVE = 1 << (23 - SHIFT)
_DROPS_FRACTION = 1.5 * 2**23


def on_shifted_levels(old: Value, new: Value, *, shift: float) -> tuple[Value]:
    """A rule that stores `new`. `shift` is a fraction of a level, of at most 16 bits.

    The code counts its levels down from a block's largest value. That is on a shifted level too, so
    whatever the blocks are, the encoder has nothing left to round.
    """
    size = abs(new)
    scaled = size * (2**23 + 1)
    octave = scaled - (1 - 2**-24) * scaled  # the power of two below (Rump, 2009)
    level = (size / octave * _PER_OCTAVE - shift + _DROPS_FRACTION) - _DROPS_FRACTION
    ratio = (level + shift) * (1 / _PER_OCTAVE)
    # In the next octave down the levels are half as far apart, and in the next up twice.
    ratio = where(ratio < 1, 0.5 * ratio + 0.5, where(ratio > 2, 2 * ratio - 2, ratio))
    return (where((size > 1e-30) & (size < 1e30), sign(new) * octave * ratio, new),)
