"""Index maps, which say for each index along a new axis the old one that it continues."""

from __future__ import annotations

import torch
from torch import Tensor

from ...schema.snapshot import TensorRef
from ...tensors.refs import row_ranges

IndexMap = Tensor | None
"""For each new index along an axis the old one, or -1. None stands for no change."""

NEW = -1


def leading(old: int, new: int) -> IndexMap:
    """The index map of an axis that grew or shrank at its end."""
    if old == new:
        return None
    indices = torch.arange(new, device="cpu")
    return indices.masked_fill(indices >= old, NEW)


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


def same_map(a: IndexMap, b: IndexMap) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b)
