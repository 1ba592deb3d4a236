"""The orthonormal discrete cosine transform, as a matrix and by FFT."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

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


class Transform(NamedTuple):
    """`rows @ D.T`, or `rows @ D` for the inverse, by one real FFT of each row (Makhoul, 1980).

    The columns come out shuffled, since most callers want only their norms and a few of them.
    """

    inverse: bool
    order: Tensor
    """The entries of a row that the FFT takes."""
    twiddles: Tensor
    places: Tensor
    """Where each column of the product is in what `shuffled` returns."""

    def shuffled(self, rows: Tensor) -> Tensor:
        taken = rows.gather(1, self.order.expand(len(rows), -1))
        if not self.inverse:
            return torch.view_as_real(torch.fft.rfft(taken).mul_(self.twiddles)).flatten(1)
        spectrum = torch.view_as_complex(taken.unflatten(1, (-1, 2))).mul_(self.twiddles)
        return torch.fft.irfft(spectrum, rows.shape[1], norm="forward")


@lru_cache(maxsize=32)
def fast_dct(size: int, inverse: bool, dtype: torch.dtype, device: torch.device) -> Transform:
    with torch.inference_mode(False), torch.device("cpu"):
        every, k = torch.arange(size), torch.arange(size // 2 + 1)
        # Makhoul's order, run backwards from its first entry. That conjugates the spectrum, so
        # frequency k is the real part of entry k, and frequency N - k its imaginary part as it is.
        positions = torch.cat([every[::2], every[1::2].flip(0)])[-every]
        frequencies = torch.stack([k, -k % size], 1).flatten()
        angles = k.double() * (math.pi / (2 * size))
        twiddles = torch.polar(torch.full_like(angles, math.sqrt(2 / size)), angles)
        if inverse:
            twiddles = twiddles.conj() / 2
            twiddles[0] *= math.sqrt(2) / (1 + 1j)  # frequency 0 was taken for both parts
            order, places = frequencies, positions.argsort()
        else:
            twiddles[0] = math.sqrt(1 / size)
            order = positions
            places = torch.where(every < len(k), 2 * every, 2 * (size - every) + 1)
        twiddles = twiddles.to(device, dtype.to_complex())
        return Transform(inverse, order.to(device), twiddles, places.to(device))
