"""Build a new tensor from indexed parts of old ones, lazily and by rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from ..schema.slots import Shape
from ..schema.snapshot import TensorRef
from ..tensors.refs import ComputedRef, MemoryRef, padded, torch_dtype
from .matching.indices import IndexMap, take_rows

Source = tuple[TensorRef, Sequence[IndexMap]]


def gather(
    shape: Shape, dtype: str, sources: Sequence[Source], fill: TensorRef | float, how: str = "mean"
) -> TensorRef:
    """Entries that no source covers come from `fill`; those that several do, by `how`."""

    def compute(rows: range | None) -> Tensor:
        span = range(shape[0]) if rows is None else rows
        size = (len(span), *shape[1:])
        if isinstance(fill, TensorRef):
            result = padded(fill).read(span).to("cpu", torch_dtype(dtype), copy=True)
        else:
            result = torch.full(size, fill, dtype=torch_dtype(dtype), device="cpu")
        shared = len(sources) > 1 and all(m is None for _, maps in sources for m in maps)
        if shared:
            values = [ref.read(span).cpu().float() for ref, _ in sources]
            joined = reduce(torch.maximum, values) if how == "max" else sum(values) / len(values)
            return result.copy_(torch.as_tensor(joined))
        for ref, maps in sources:
            _scatter(result, ref, maps, span)
        return result

    return ComputedRef(shape, dtype, compute)


def zeros(shape: Shape, dtype: str) -> TensorRef:
    return MemoryRef(torch.zeros((), dtype=torch_dtype(dtype), device="cpu").expand(shape))


def times(ref: TensorRef, factor: float, dtype: str | None = None) -> TensorRef:
    """Multiplied in fp32 or wider, and then rounded to `dtype`, or to its own."""
    kind = torch_dtype(dtype or ref.dtype)
    wide = torch.promote_types(kind, torch.float32)
    return ComputedRef(
        ref.shape, dtype or ref.dtype, lambda rows: (ref.read(rows).to(wide) * factor).to(kind)
    )


def _scatter(result: Tensor, ref: TensorRef, maps: Sequence[IndexMap], span: range) -> None:
    first = maps[0]
    first = torch.arange(span.start, span.stop) if first is None else first[span.start : span.stop]
    rows = (first >= 0).nonzero().flatten()
    if len(rows) == 0:
        return
    values = take_rows(ref, first[rows]).to("cpu", result.dtype)
    places = [rows]
    for axis, indices in enumerate(maps[1:], 1):
        if indices is None:
            places.append(torch.arange(result.shape[axis]))
        else:
            places.append((indices >= 0).nonzero().flatten())
            values = values.index_select(axis, indices[places[-1]])
    if all(indices is None for indices in maps[1:]):
        result[rows] = values
    else:
        result[torch.meshgrid(*places, indexing="ij")] = values
