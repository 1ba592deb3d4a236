"""Find the index map of one axis, from a sample of each live and each saved slice along it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .nearest import NONE, nearest
from .similarity import SIGNIFICANT, SUPPORTED, Array, distance, evidence, resemblance


class Alignment(NamedTuple):
    indices: Array
    """For each live slice the saved one, or -1."""
    ambiguous: int
    """How many slices count as new because several saved ones fit them equally."""


def align(live: Array, saved: Array, usual: Array, eps: float) -> Alignment | None:
    """The map that the values show, if the evidence for it against `usual` is significant."""
    if len(live) == len(saved) and not _may_be_reordered(live, saved, eps):
        return None
    slices = _Slices(live, saved, eps)
    carried = np.flatnonzero(usual >= 0)
    apart = distance(live[carried], saved[usual[carried]])
    explained = (apart == 0) | (slices.resemblance(carried, usual[carried]) >= SUPPORTED)
    if len(carried) and explained.all() and apart.max() <= 16 * np.median(apart):
        return None
    found, tied = slices.match()
    if (found < 0).all():
        return None
    slices.follow_neighbours(found)
    if not slices.is_significant(found, usual, 2 * explained.sum() > len(carried)):
        return None
    return Alignment(found, int((tied & (found < 0)).sum()))


def _may_be_reordered(live: Array, saved: Array, eps: float) -> bool:
    """A quick look that spares a newly built model the search: reordering keeps the sum."""
    if live.shape[1] < 8 or len(np.intersect1d(live.sum(1), saved.sum(1))) > 1:
        return True
    return bool(resemblance(live.sum(0), saved.sum(0), eps) >= 1)


class _Slices:
    def __init__(self, live: Array, saved: Array, eps: float) -> None:
        self.live, self.saved, self.eps = live, saved, eps
        self.centre = saved.mean(0, dtype=np.float64)

    def resemblance(self, rows: Array, sources: Array) -> Array:
        """Beyond what all the saved slices have in common."""
        return resemblance(self.live[rows], self.saved[sources], self.eps, self.centre)

    def match(self) -> tuple[Array, Array]:
        """Each slice's clearly nearest source, and which slices had a tie for it."""
        live, saved = self.live, self.saved
        found, tied = np.full(len(live), NONE), np.zeros(len(live), bool)
        # Any edit may add constant slices, so they identify nothing.
        telling = (live != live[:, :1]).any(1) | (live.shape[1] == 1)
        for attempt in range(6):  # each source that is taken makes the other choices easier
            rows = np.flatnonzero((found < 0) & telling)
            free = np.setdiff1d(np.arange(len(saved)), found)
            if not (len(rows) and len(free)):
                break
            best, second = nearest(live[rows], saved[free], self.eps)
            rows, best, second = rows[best >= 0], free[best[best >= 0]], second[best >= 0]
            bits, alone, second = self.resemblance(rows, best), second < 0, free[second]
            lead = evidence(live[rows], saved[best], saved[second], self.eps)
            clear = alone | (np.maximum(lead, bits - self.resemblance(rows, second)) >= SUPPORTED)
            strong = bits >= SUPPORTED + math.log2(len(free))
            apart = distance(live[rows], saved[best])
            tied[rows] = ~clear & (strong | (apart == 0))
            chosen = clear & strong
            if attempt == 0:  # equal slices too short to be sure of count in runs, or if all are
                equal = clear & (apart == 0)
                chosen |= equal & (_in_runs(rows, best, equal) | (apart == 0).all())
            if not chosen.any():
                break
            rows, best, apart = rows[chosen], best[chosen], apart[chosen]
            # Slices share a source only if they are equally near it, as copies are.
            least = np.full(len(saved), np.inf)
            np.minimum.at(least, best, apart)
            copies = apart <= 2 * least[best]
            found[rows[copies]] = best[copies]
        return found, tied | (~telling & self._has_twins())

    def _has_twins(self) -> Array:
        constants = self.saved[(self.saved == self.saved[:, :1]).all(1), 0]
        return np.isin(self.live[:, 0], constants)

    def follow_neighbours(self, found: Array) -> None:
        """Give an open slice the source at its neighbours' offset, if just one such fits it."""
        known, used = np.flatnonzero(found >= 0), set(found.tolist())
        noise = 2 * np.quantile(distance(self.live[known], self.saved[found[known]]), 0.95)
        rows = np.flatnonzero(found < 0)
        options, bits = [], []
        for side in (-1, 0):
            beside = known[(np.searchsorted(known, rows) + side).clip(0, len(known) - 1)]
            tried = rows + found[beside] - beside
            inside = tried.clip(0, len(self.saved) - 1)
            bits.append(self.resemblance(rows, inside))
            fits = (bits[-1] >= SUPPORTED) | (
                distance(self.live[rows], self.saved[inside]) <= noise
            )
            options.append(np.where(fits & (tried == inside), tried, NONE))
        for side in (0, 1):
            options[side][bits[1 - side] - bits[side] >= SUPPORTED] = NONE
        for at in np.argsort(-np.maximum(*bits), kind="stable"):
            if len(unused := {int(tried[at]) for tried in options} - used - {NONE}) == 1:
                found[rows[at]] = source = unused.pop()
                used.add(source)

    def _lie_on_a_line(self) -> bool:
        some = self.saved[:: 1 + len(self.saved) // 64] - self.centre
        some /= np.linalg.norm(some, axis=1, keepdims=True) + 1e-300
        return len(some) >= 8 and bool(np.square(some @ some.T).mean() > 0.5)

    def is_significant(self, found: Array, usual: Array, usual_fits: bool) -> bool:
        live, saved, known = self.live, self.saved, np.flatnonzero(found >= 0)
        # A saved slice that is still in its usual place is no evidence that anything moved.
        moved = known[~np.isin(found[known], found[found == usual])]
        shorter = min(len(live), len(saved))
        # Slices of low rank come near each other by chance, but seldom one to one.
        if distance(live[known], saved[found[known]]).any():
            needed = math.inf if self._lie_on_a_line() else shorter * (0.9 if usual_fits else 0.5)
        else:
            needed = min(shorter / 2, 4)
        if len(moved) == 0 or len(np.unique(found[known])) < needed:
            return False
        ours, theirs = live[moved], saved[found[moved]]
        mirror, incumbent = 2 * self.centre - theirs, saved[usual[moved]]
        stays = (usual[moved] >= 0) & (distance(ours, incumbent) < distance(ours, mirror))
        rival = np.where(stays[:, None], incumbent, mirror)
        # Each run of slices was a choice of where it starts, and of where it comes from.
        runs = 1 + np.count_nonzero((np.diff(moved) != 1) | (np.diff(found[moved]) != 1))
        choices = runs * math.log2(len(saved) * math.e * len(live) / runs)
        bits = evidence(ours.ravel(), theirs.ravel(), rival.ravel(), self.eps)
        return bool(bits >= SIGNIFICANT + choices)


def _in_runs(rows: Array, sources: Array, usable: Array) -> Array:
    """Which matches have a neighbour that moved by the same offset."""
    joined = (np.diff(rows) == 1) & (np.diff(sources) == 1) & usable[1:] & usable[:-1]
    return np.append(joined, False)[: len(rows)] | np.append(False, joined)[: len(rows)]
