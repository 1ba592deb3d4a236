"""Random bits for stochastic rounding, as a hash of (key, step, lane, element index).

With no generator there is no generator state to save, and the bits depend neither on the number of
threads nor on how a tensor is cut. Each rounded value of a rule has a lane; two lanes share one
32-bit word, and the words of an element differ in their last multiplier.

Rounding is unbiased because the seed is uniform and new at every step, by SplitMix64's finaliser
(Steele, Lea and Flood, 2014), and each element's word is a bijection of it. The work per element
only has to keep neighbours apart, so one multiplication does.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

INDEX_STRIDE = 0x9E3779B9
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
    """The odd number, as int32, that makes a lane's word from an element's mixed index."""
    return as_int32(pow(0x7FEB352D, 1 + lane // 2, 1 << 32))


def noise(
    seed: int, lane: int, shape: tuple[int, ...], device: torch.device, offset: int = 0
) -> Tensor:
    """16 random bits, as int32, for each element from the global index `offset` on."""
    indices = torch.arange(math.prod(shape), dtype=torch.int32, device=device)
    start = seed + offset * INDEX_STRIDE
    x = indices.view(shape) * as_int32(INDEX_STRIDE) + as_int32(start)
    x ^= (x >> 16) & 0xFFFF  # shifts of int32 are arithmetic, hence the masks
    x *= multiplier(lane)
    return (x if lane % 2 else x >> 16) & 0xFFFF
