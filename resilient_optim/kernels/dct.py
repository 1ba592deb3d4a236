"""The orthonormal discrete cosine transform, as a matrix and by FFT."""

from __future__ import annotations

import math
from functools import lru_cache

import torch
from torch import Tensor


def dct_entries(frequencies: Tensor, positions: Tensor, size: int) -> Tensor:
    """The entries `D[k, n]` of the DCT-II matrix in float64 on the CPU, k down and n across."""
    # Reduced as integers, so that the angle stays exact for any size.
    phase = frequencies[:, None] * (2 * positions + 1) % (4 * size)
    entries = phase.double().mul_(math.pi / (2 * size)).cos_().mul_(math.sqrt(2 / size))
    entries[frequencies == 0] = math.sqrt(1 / size)
    return entries


@lru_cache(maxsize=16)
def dct_matrix(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The DCT-II matrix D, one frequency to a row. It is shared: do not write to it."""
    with torch.inference_mode(False):
        every = torch.arange(size, device="cpu")
        bands = [dct_entries(band, every, size).to(dtype) for band in every.split(256)]
        return torch.cat(bands).to(device)


def makhoul(rows: Tensor) -> Tensor:
    """`rows @ D.T` by one real FFT of each row (Makhoul, 1980)."""
    size = rows.shape[1]
    spectrum = torch.fft.rfft(torch.cat([rows[:, ::2], rows[:, 1::2].flip(1)], 1))
    k = torch.arange(spectrum.shape[1], dtype=rows.dtype, device=rows.device)
    gain = torch.full_like(k, math.sqrt(2 / size))
    gain[:1] = math.sqrt(1 / size)
    spectrum *= torch.polar(gain, k * (-math.pi / (2 * size)))
    # The input is real, so frequency N - k is in the imaginary part of frequency k.
    upper = spectrum.imag[:, 1 : size - len(k) + 1]
    return torch.cat([spectrum.real, upper.flip(1).neg_()], 1)
