"""Find the nearest saved values for many live ones, in linear time where they moved in runs."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import torch

from .similarity import SUPPORTED, Array, distance, resemblance

NONE = -1
_PAIRS = 1 << 16
"""Up to this many pairs are all compared."""
_PROBES = 64


def nearest(live: Array, saved: Array, eps: float) -> tuple[Array, Array]:
    """For each live row the nearest saved row and the runner-up, or `NONE` for either.

    Equal rows are found by hashing. Of many others, a few probes are searched for, and the rest
    are tried at the probes' offsets. If no probe finds anything, the search ends.
    """
    found = np.full((len(live), 2), NONE)
    equals = defaultdict(list)
    for index, row in enumerate(saved):
        equals[row.tobytes()].append(index)
    for index, row in enumerate(live):
        if equal := equals.get(row.tobytes()):
            found[index] = [*equal[:2], NONE][:2]
    waiting = np.flatnonzero(found[:, 0] == NONE)
    while len(waiting) > _PROBES and len(waiting) * len(saved) > _PAIRS:
        probes = waiting[np.linspace(0, len(waiting) - 1, _PROBES).astype(int)]
        found[probes] = _search(live[probes], saved)
        needed = SUPPORTED + np.log2(len(saved))
        probes = probes[resemblance(live[probes], saved[found[probes, 0]], eps) >= needed]
        if len(probes) == 0:
            return found[:, 0], found[:, 1]
        noise = np.median(distance(live[probes], saved[found[probes, 0]]))
        for side in (-1, 0):
            beside = probes[(np.searchsorted(probes, waiting) + side).clip(0, len(probes) - 1)]
            tried = (waiting + found[beside, 0] - beside).clip(0, len(saved) - 1)
            fits = (found[waiting, 0] == NONE) & (
                distance(live[waiting], saved[tried]) <= 3 * noise
            )
            fits[fits] = resemblance(live[waiting[fits]], saved[tried[fits]], eps) >= needed
            found[waiting[fits], 0] = tried[fits]
        before, waiting = len(waiting), np.flatnonzero(found[:, 0] == NONE)
        if len(waiting) > 0.9 * before:
            break
    if len(waiting):
        found[waiting] = _search(live[waiting], saved)
    return found[:, 0], found[:, 1]


def _search(live: Array, saved: Array) -> Array:
    """Compare every pair. Centring keeps the precision where the rows are nearly equal."""
    centre = saved.mean(0, dtype=np.float64)
    dtype = np.float64 if len(live) * len(saved) <= _PAIRS else np.float32
    ours, theirs = (torch.from_numpy((rows - centre).astype(dtype)) for rows in (live, saved))
    norms = theirs.square().sum(1)
    found, count = np.full((len(live), 2), NONE), min(2, len(saved))
    chunks = ours.split(max(1, (1 << 22) // len(saved)))
    found[:, :count] = torch.cat(
        [norms.addmm(rows, theirs.T, alpha=-2).topk(count, largest=False)[1] for rows in chunks]
    ).numpy()
    return found
