"""Find from the values alone which old rows and columns an edited tensor kept, and where."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
import torch
import xxhash
from torch import Tensor

from ...schema.snapshot import TensorRef
from ...tensors.refs import row_chunks, row_ranges, torch_dtype

IndexMap = Tensor | None
"""For each new index along an axis the old one, or -1. None stands for no change."""

NEW = -1
_AMBIGUOUS = -2
_ANCHORS = 12
_MIN_BITS = 32
"""A slice with fewer bits than this would match another by chance."""
_SAFE_BITS = 30
"""A single match suffices if the probability of any chance match is below 2 ** -_SAFE_BITS."""
_ENOUGH = 4
"""The distinct matching slices that a map needs, or half of them on a short axis."""


def leading(old: int, new: int) -> IndexMap:
    """The index map of an axis that grew or shrank at its end."""
    indices = torch.arange(new, device="cpu")
    return None if old == new else indices.masked_fill(indices >= old, NEW)


def simplified(indices: Tensor, old: int) -> IndexMap:
    same = len(indices) == old and torch.equal(indices, torch.arange(old, device="cpu"))
    return None if same else indices


def take_rows(ref: TensorRef, indices: Tensor) -> Tensor:
    """`ref[indices]`, reading only the chunks that hold them."""
    if ref.borrowed or len(indices) == 0:
        values = ref.read(None if ref.borrowed else range(0))
        return values[indices.to(values.device)]
    result = None
    for chunk in row_ranges(ref.shape):
        where = ((indices >= chunk.start) & (indices < chunk.stop)).nonzero().flatten()
        if len(where):
            low, high = int(indices[where].min()), int(indices[where].max())
            values = ref.read(range(low, high + 1))
            if result is None:
                result = values.new_empty((len(indices), *ref.shape[1:]))
            result[where] = values[indices[where] - low]
    assert result is not None
    return result


class Comparison:
    """An old and a new tensor of as many axes, compared in the narrower of their dtypes."""

    def __init__(self, old: TensorRef, new: TensorRef) -> None:
        self.old, self.new = old, new
        self.dtype = min(map(torch_dtype, (new.dtype, old.dtype)), key=lambda d: d.itemsize)
        self.ambiguous = 0
        """How many slices count as new because several old ones are identical to them."""

    def _values(self, tensor: Tensor) -> Tensor:
        return tensor.cpu().to(self.dtype).float() + 0.0

    def _keys(self, ref: TensorRef, axis: int, picks: list[Tensor]) -> list[bytes]:
        """A hash of each slice along `axis`, over the picked indices of the other axes."""
        rows = torch.arange(ref.shape[0], device="cpu") if axis == 0 else picks[0]
        width = max(1, int(np.prod(ref.shape[1:])))
        keys: list[bytes] = []
        hashes = [xxhash.xxh3_128() for _ in range(ref.shape[axis] if axis else 0)]
        for chunk in rows.split(max(1, (1 << 22) // width)):
            values = self._values(take_rows(ref, chunk))
            for other in range(1, values.ndim):
                if other != axis:
                    values = values.index_select(other, picks[other])
            slices = values.movedim(axis, 0).contiguous().numpy()
            if axis == 0:
                keys += [xxhash.xxh3_128_digest(part.tobytes()) for part in slices]
            for running, part in zip(hashes, slices, strict=False):
                running.update(part.tobytes())
        return keys if axis == 0 else [running.digest() for running in hashes]

    def _picks(self, maps: list[IndexMap]) -> tuple[list[Tensor], list[Tensor]]:
        whole = [
            torch.arange(length, device="cpu") if indices is None else indices
            for indices, length in zip(maps, self.new.shape, strict=True)
        ]
        return [m[m >= 0] for m in whole], [(m >= 0).nonzero().flatten() for m in whole]

    def agrees(self, maps: list[IndexMap]) -> bool:
        """Whether every entry that the maps carry over has its old value."""
        old, new = self._picks(maps)
        if not all(map(len, new)):
            return False
        step = max(1, (1 << 22) // max(1, int(np.prod(self.old.shape[1:]))))
        for rows in zip(old[0].split(step), new[0].split(step), strict=True):
            pair = []
            for ref, chunk, picks in zip((self.old, self.new), rows, (old, new), strict=True):
                values = self._values(take_rows(ref, chunk))
                for axis in range(1, values.ndim):
                    values = values.index_select(axis, picks[axis])
                pair.append(values)
            if not torch.equal(*pair):
                return False
        return True

    def along(self, axis: int, maps: list[IndexMap]) -> Tensor | None:
        """The map of one axis, given those of the others; None if the values do not show one."""
        old, new = self._picks(maps)
        size = int(np.prod([len(picks) for other, picks in enumerate(new) if other != axis]))
        if size * self.dtype.itemsize * 8 < _MIN_BITS:
            return None
        old_keys, new_keys = self._keys(self.old, axis, old), self._keys(self.new, axis, new)
        table: dict[bytes, int] = {}
        for index, key in enumerate(old_keys):
            table[key] = _AMBIGUOUS if key in table else index
        found = [table.get(key, NEW) for key in new_keys]
        shorter = min(len(old_keys), len(new_keys))
        # Weights are of like size, so only their mantissas tell them apart.
        bits = -size * math.log2(torch.finfo(self.dtype).eps) if self.dtype.is_floating_point else 0
        weak = bits < math.log2(len(old_keys) * len(new_keys)) + _SAFE_BITS
        if weak and NEW in found and not set(old_keys) <= set(new_keys):
            found = _without_isolated_moves(found)
        known = len({index for index in found if index >= 0})
        if 2 * known < (shorter if weak else min(shorter, 2 * _ENOUGH)):
            return None
        _resolve_ambiguous(found, old_keys, new_keys)
        self.ambiguous = found.count(_AMBIGUOUS)
        return torch.tensor(found, device="cpu").clamp(min=NEW)

    def columns_by_content(self) -> Tensor | None:
        """A matrix's column map when its rows changed too, from a few rows found by content."""
        (old_rows, old_width), (new_rows, new_width) = self.old.shape, self.new.shape
        tries = torch.linspace(0, new_rows - 1, min(new_rows, _ANCHORS), device="cpu").long()
        samples = self._values(take_rows(self.new, tries)).numpy()
        scores = []
        for rows in row_chunks(self.old.shape):
            values = self._values(self.old.read(rows)).numpy()
            scores.append([np.isin(values, sample).sum(1) for sample in samples])
            if old_rows * old_width > 1 << 28:
                return None  # too slow: it takes a dozen passes over more than a gigabyte
        anchors = torch.full((new_rows,), NEW, device="cpu")
        for row, score in zip(tries, np.concatenate(scores, 1), strict=True):
            best = int(score.argmax())
            runner_up = np.delete(score, best).max(initial=0)
            if score[best] >= max(2, 1.25 * runner_up, min(old_width, new_width) / 2):
                anchors[row] = best
        return self.along(1, [anchors, None]) if bool((anchors >= 0).any()) else None


def _without_isolated_moves(found: list[int]) -> list[int]:
    """Treat a moved slice as new, unless a neighbour moved by the same offset."""
    shifts = [None, *(old - new if old >= 0 else None for new, old in enumerate(found)), None]
    return [
        old if shift in (None, 0, before, after) else NEW
        for old, before, shift, after in zip(found, shifts, shifts[1:], shifts[2:], strict=False)
    ]


def _resolve_ambiguous(found: list[int], old_keys: list[bytes], new_keys: list[bytes]) -> None:
    """Match a slice that equals several old ones by its neighbours' offset, if that is unique."""
    used = set(found)
    nearest: list[dict[int, int | None]] = [{}, {}]
    for shifts, order in zip(nearest, (range(len(found)), range(len(found))[::-1]), strict=True):
        shift = None
        for index in order:
            shift = shifts[index] = found[index] - index if found[index] >= 0 else shift
    for index in [index for index, old in enumerate(found) if old == _AMBIGUOUS]:
        options = {index + shift for side in nearest if (shift := side[index]) is not None}
        fits = [i for i in options if 0 <= i < len(old_keys) and old_keys[i] == new_keys[index]]
        if len(fits) == 1 and fits[0] not in used:
            found[index] = fits[0]
            used.add(fits[0])


def find_maps(comparison: Comparison, guesses: Iterable[list[IndexMap]]) -> list[IndexMap] | None:
    """The index maps that agree with the values, trying the given guesses first."""
    old, new = comparison.old.shape, comparison.new.shape
    guesses = list(guesses)
    for maps in guesses:
        if comparison.agrees(maps):
            return maps
    axes = sorted(range(len(old)), key=lambda axis: old[axis] == new[axis])
    best, most = None, 0.0
    for maps in guesses:
        for axis in axes:
            indices = comparison.along(axis, maps)
            share = (
                0.0 if indices is None else int((indices >= 0).sum()) / min(old[axis], new[axis])
            )
            if indices is not None and share > most:
                best, most = (
                    [*maps[:axis], simplified(indices, old[axis]), *maps[axis + 1 :]],
                    share,
                )
            if most >= 1:
                return best
    if len(old) == 2 and (columns := comparison.columns_by_content()) is not None:
        rows = comparison.along(0, [None, columns])
        # The rows by which the columns were found match in any case, so it takes more.
        if rows is not None and 2 * int((rows >= 0).sum()) >= min(old[0], new[0], 4 * _ANCHORS):
            return [simplified(rows, old[0]), simplified(columns, old[1])]
    return best
