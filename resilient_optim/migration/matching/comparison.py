"""Compare a live tensor with a saved one, to find which indices of each axis an edit kept."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...schema.snapshot import TensorRef
from ...tensors.refs import MemoryRef, is_whole, row_chunks, row_ranges, torch_dtype
from .alignment import align
from .fingerprint import sample_indices
from .indices import NEW, IndexMap, same_map, simplified, take_rows
from .nearest import nearest
from .similarity import (
    SIGNIFICANT,
    SUPPORTED,
    Array,
    Likeness,
    evidence,
    likenesses,
    resolution,
)

Maps = list[IndexMap]

_CHUNK = 1 << 22
"""Elements to hold at once."""
_PER_SLICE = 256
"""The values that stand for a slice; a quarter as many along a very long axis."""
_ANCHORS = 12
_STRIP = 32


class Comparison:
    """An old and a new tensor of as many axes, compared in the narrower of their dtypes."""

    def __init__(self, old: TensorRef, new: TensorRef) -> None:
        self.old, self.new = _held(old), _held(new)
        self.dtype = min(map(torch_dtype, (new.dtype, old.dtype)), key=lambda d: d.itemsize)
        self.eps = resolution(old.dtype, new.dtype)
        self.ambiguous = 0
        """How many slices count as new because several old ones fit them equally."""

    def find_maps(self, guesses: Sequence[Maps]) -> tuple[Maps, Likeness]:
        """The maps that the values show, or else the best guess. The first guess is the usual."""
        best = guesses[0]
        for guess in guesses[1:]:
            best = guess if self.evidence(guess, best) >= SUPPORTED else best
        likeness = self.likeness(best)
        if likeness.kind == "same":
            return best, likeness
        for start in (
            [best] if likeness.is_close else [best, *(g for g in guesses if g is not best)]
        ):
            if (maps := self._refine(start)) is not start:
                return maps, self.likeness(maps)
        if not likeness.is_found and (columns := self._columns_by_content()) is not None:
            maps = self._refine([best[0], columns])
            if (found := self.likeness(maps)).kind == "same":
                return maps, found
        self.ambiguous = 0
        return best, likeness

    def likeness(self, maps: Maps) -> Likeness:
        """Of the entries that the maps carry over."""
        places = self._carried(maps)
        if not all(map(len, places)):
            return Likeness("unclear")
        few = _thinned(places, _PER_SLICE * 16)
        live, saved = self._block(self.new, few), self._block(self.old, _sources(maps, few))
        (likeness,) = likenesses(live.reshape(1, -1), saved.reshape(1, -1), self.eps)
        chunks = np.array_split(places[0], 1 + math.prod(map(len, places)) // _CHUNK)
        same = likeness.drift == 0 and all(
            np.array_equal(self._block(self.new, at), self._block(self.old, _sources(maps, at)))
            for at in ([rows, *places[1:]] for rows in chunks if len(rows))
        )
        return likeness._replace(kind="same") if same else likeness

    def evidence(self, maps: Maps, rival: Maps) -> float:
        """The bits for some maps against others, from the slices where they differ."""
        places = self._carried(maps)
        axis = next((a for a in range(len(maps)) if not same_map(maps[a], rival[a])), 0)
        differs = _sources(maps, places)[axis] != _sources(rival, places)[axis]
        places[axis] = places[axis][differs]
        if not all(map(len, places)):
            return 0.0
        places = _thinned(places, _PER_SLICE * 16)
        live, ours = self._block(self.new, places), self._block(self.old, _sources(maps, places))
        others = _sources(rival, places)
        theirs = self._block(self.old, [indices.clip(0) for indices in others])
        absent = sum(np.meshgrid(*(indices < 0 for indices in others), indexing="ij", sparse=True))
        theirs = np.where(absent, 2 * live.mean() - ours, theirs)
        return float(evidence(live.ravel(), ours.ravel(), theirs.ravel(), self.eps))

    def fits_to_the_end(self, maps: Maps) -> bool:
        """Whether the last old slices are in place, which a change further in would have moved."""
        for axis, indices in enumerate(maps):
            if indices is not None:
                without = indices.masked_fill(indices == indices.max(), NEW)
                if self.evidence(maps, [*maps[:axis], without, *maps[axis + 1 :]]) < SUPPORTED:
                    return False
        return True

    def _refine(self, maps: Maps) -> Maps:
        """Align one axis at a time, given the others. Returns `maps` itself if none improves."""
        old, new = self.old.shape, self.new.shape
        axes = sorted((a for a in range(len(old)) if old[a] > 1), key=lambda a: old[a] == new[a])
        settled = 0
        for axis in axes * 3:
            indices = self._along(axis, maps)
            if indices is not None:
                maps, settled = [*maps[:axis], simplified(indices, old[axis]), *maps[axis + 1 :]], 0
            settled += 1
            if settled == len(axes):
                break
        return maps

    def _along(self, axis: int, maps: Maps) -> Tensor | None:
        lengths = self.new.shape[axis], self.old.shape[axis]
        places = self._carried(maps)
        places[axis] = np.zeros(1, int)
        if not all(map(len, places)):
            return None
        places = _thinned(places, _PER_SLICE // (4 if max(lengths) > 1 << 14 else 1))
        sides = []
        for ref, at in ((self.new, places), (self.old, _sources(maps, places))):
            at[axis] = np.arange(ref.shape[axis])
            sides.append(np.moveaxis(self._block(ref, at), axis, 0).reshape(ref.shape[axis], -1))
        found = align(sides[0], sides[1], _whole(maps[axis], lengths[0]), self.eps)
        if found is None:
            return None
        self.ambiguous = found.ambiguous
        return torch.from_numpy(found.indices)

    def _columns_by_content(self) -> Tensor | None:
        """A matrix's column map when its rows changed too, from a few rows with equal values."""
        if len(self.old.shape) != 2 or math.prod(self.old.shape) > 1 << 28:
            return None
        (_, old_width), (new_rows, new_width) = self.old.shape, self.new.shape
        tries = sample_indices(new_rows, _ANCHORS)
        samples = self._values(take_rows(self.new, tries))
        scores = []
        for rows in row_chunks(self.old.shape):
            values = self._values(self.old.read(rows))[:, :_PER_SLICE]
            if not np.isin(values, samples).any():
                scores.append(np.zeros((len(samples), len(values))))
                continue
            scores.append(np.array([np.isin(values, sample).sum(1) for sample in samples]))
        anchors = torch.full((new_rows,), NEW, device="cpu")
        enough = max(2, min(old_width, _PER_SLICE) * min(1, new_width / old_width) / 2)
        for row, score in zip(tries, np.concatenate(scores, 1), strict=True):
            best = int(score.argmax())
            if score[best] >= max(enough, 1.25 * np.delete(score, best).max(initial=0)):
                anchors[row] = best
        if not bool((anchors >= 0).any()):
            return None
        return self._along(1, [anchors, torch.full((new_width,), NEW, device="cpu")])

    def _carried(self, maps: Maps) -> list[Array]:
        return [
            np.flatnonzero(_whole(*pair) >= 0) for pair in zip(maps, self.new.shape, strict=True)
        ]

    def _values(self, tensor: Tensor) -> Array:
        values = tensor.cpu().to(self.dtype).float()
        return (values.nan_to_num(0.0, 0.0, 0.0) + 0.0).numpy()

    def _block(self, ref: TensorRef, places: list[Array]) -> Array:
        """The entries at every combination of some indices along each axis."""
        step = max(1, _CHUNK // math.prod(ref.shape[1:]))
        order = np.argsort(places[0], kind="stable")  # so that a file is read once
        block = np.empty([len(indices) for indices in places], np.float32)
        for start in range(0, len(order), step):
            rows = order[start : start + step]
            values = take_rows(ref, torch.from_numpy(places[0][rows]))
            for axis, indices in enumerate(places[1:], 1):
                values = values.index_select(axis, torch.from_numpy(indices).to(values.device))
            block[rows] = self._values(values)
        return block


def is_comparable(old: TensorRef, new: TensorRef) -> bool:
    real = not (old.dtype.startswith("complex") or new.dtype.startswith("complex"))
    fits = len(old.shape) == len(new.shape) > 0 and 0 not in old.shape + new.shape
    return real and fits and is_whole(old) and is_whole(new)


def has_moved_slices(old: TensorRef, new: TensorRef, eps: float) -> bool:
    """A quick look at a strip along each axis of two tensors of one shape."""
    for axis in (0, 1):
        across = old.shape[1 - axis]
        width = min(across, _STRIP, max(1, _CHUNK * across // math.prod(old.shape)))
        strips = _strip(old, axis, width), _strip(new, axis, width)
        if torch.equal(*strips):
            continue
        saved, live = (
            each.float().numpy(force=True).swapaxes(0, axis).reshape(old.shape[axis], -1)
            for each in strips
        )
        apart, size = (np.einsum("ij,ij->i", each, each) for each in (live - saved, saved))
        far = np.flatnonzero((4 * apart > size) & np.isfinite(apart))
        if 2 <= len(far) <= len(live) // 2:
            some = far[:_PER_SLICE]
            best, _ = nearest(live[some], saved[far], eps)
            if (evidence(live[some], saved[far[best]], saved[some], eps) >= SIGNIFICANT).any():
                return True
    return False


def _strip(ref: TensorRef, axis: int, width: int) -> Tensor:
    if axis:
        return ref.read(range(width)).cpu()
    if ref.borrowed:
        return ref.read()[:, :width].cpu()
    # Made first: small pieces between the chunks would keep those from being used again.
    shape = ref.shape[0], width, *ref.shape[2:]
    strip = torch.empty(shape, dtype=torch_dtype(ref.dtype), device="cpu")
    for rows in row_ranges(ref.shape):
        strip[rows.start : rows.stop] = ref.read(rows)[:, :width]
    return strip


def _held(ref: TensorRef) -> TensorRef:
    small = not isinstance(ref, MemoryRef) and math.prod(ref.shape) <= _CHUNK
    return MemoryRef(ref.read()) if small else ref


def _whole(indices: IndexMap, length: int) -> Array:
    return np.arange(length) if indices is None else indices.numpy()


def _sources(maps: Maps, places: list[Array]) -> list[Array]:
    return [at if m is None else m.numpy()[at] for m, at in zip(maps, places, strict=True)]


def _thinned(places: list[Array], count: int) -> list[Array]:
    """Spread-out indices along each axis, with at most `count` combinations in all."""
    thinned = list(places)
    for done, axis in enumerate(sorted(range(len(places)), key=lambda a: len(places[a]))):
        share = max(1, round(count ** (1 / (len(places) - done))))
        thinned[axis] = places[axis][sample_indices(len(places[axis]), share).numpy()]
        count = max(1, count // len(thinned[axis]))
    return thinned
