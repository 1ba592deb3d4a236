"""Random bits for stochastic rounding, as a hash of (key, step, lane, element index).

With no generator there is no generator state to save, and the bits depend neither on the number of
threads nor on how a tensor is cut. Each rounded value of a rule has a lane.

An element's bits are the top of `stride * index + start`, in 32 bits. Both numbers are uniform and
new at every step, so rounding is unbiased. This is multiply-add-shift hashing (Dietzfelbinger,
1996): two elements are independent, so a sum of rounding errors has the variance that it would have
with a generator, and a kernel needs only an addition and a shift. The lanes of an element are
successive states of a congruential generator, with a multiplier of Steele and Vigna's (2021).
The seed is from SplitMix64's finaliser (Steele, Lea and Flood, 2014).
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

MIXERS = (0x7FEB352D, 0x2C1B3C6D)
SALTS = (0x1E3779B9, 0x3C6EF372)
"""Added to the seed, before it is scrambled into the stride and the start."""
NEAREST = 1 << 15
"""The noise that turns stochastic rounding into rounding to nearest."""
_MASK = (1 << 64) - 1


def step_seed(key: Any, step: Any) -> Any:
    """A 32-bit seed for one update of one parameter. Takes ints, or arrays of uint64."""
    x = (key + step * 0x9E3779B97F4A7C15) & _MASK
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK
    return (x ^ (x >> 31)) & 0xFFFFFFFF


def as_int32(value: int) -> int:
    return (value + (1 << 31)) % (1 << 32) - (1 << 31)


def multiplier(lane: int) -> int:
    """The odd number, as int32, by which a lane multiplies the stride and the start."""
    return as_int32(pow(0x915F77F5, lane, 1 << 32))


def _scrambled(x: int) -> int:
    for mixer in MIXERS:
        x &= 0xFFFFFFFF
        x = (x ^ (x >> 16)) * mixer
    x &= 0xFFFFFFFF
    return x ^ (x >> 16)


def noise(
    seed: int, lane: int, shape: tuple[int, ...], device: torch.device, offset: int = 0
) -> Tensor:
    """16 random bits, as int32, for each element from the global index `offset` on."""
    stride, start = (_scrambled(seed + salt) * multiplier(lane) for salt in SALTS)
    x = torch.arange(math.prod(shape), dtype=torch.int32, device=device).view(shape)
    x = x.mul_(as_int32(stride)).add_(as_int32(start + offset * stride))
    return x.bitwise_right_shift_(16).bitwise_and_(0xFFFF)  # shifts of int32 are arithmetic
