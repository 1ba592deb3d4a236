"""`TensorRef`s for tensors in memory, and for tensors that are computed when they are read."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor

from ..schema.errors import InvalidArgumentError
from ..schema.slots import Shape
from ..schema.snapshot import TensorRef
from .grids import below, paste, within
from .regions import Region, is_distributed, local_of, region_of

CHUNK_ELEMENTS = 1 << 20


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


class MemoryRef(TensorRef):
    """A tensor that is already in memory, on any device.

    With a `region`, `tensor` is only this rank's part of it. Only rows of its chunk can be read.
    """

    borrowed = True
    region: Region | None = None

    def __init__(self, tensor: Tensor, where: str = "A DTensor") -> None:
        self.shape = tuple(tensor.shape)
        self.dtype = dtype_name(tensor.dtype)
        if is_distributed(tensor):
            self.region, tensor = region_of(tensor, where), local_of(tensor)
        self.tensor = tensor.detach()

    @classmethod
    def part(cls, local: Tensor, shape: Shape, region: Region) -> MemoryRef:
        held = cls(local)
        held.shape, held.region = shape, region
        return held

    def read(self, rows: range | None = None) -> Tensor:
        if self.region is None:
            return self.tensor if rows is None else self.tensor[rows.start : rows.stop]
        here, rows = self.region.rows, range(self.shape[0]) if rows is None else rows
        if rows and not here.start <= rows.start < rows.stop <= here.stop:
            raise InvalidArgumentError(
                f"Rows {rows.start} to {rows.stop} of a tensor of shape {self.shape} are needed, "
                "and some lie on another rank. To edit a sharded model, save it on all ranks, "
                "and load that into the edited model with migrate=True."
            )
        return self.tensor[rows.start - here.start :][: len(rows)]


class ComputedRef(TensorRef):
    """A tensor that `compute(rows)` makes anew on each read; `rows` is None for all of it."""

    def __init__(self, shape: Shape, dtype: str, compute: Callable[[range | None], Tensor]) -> None:
        self.shape, self.dtype, self._compute = tuple(shape), dtype, compute

    def read(self, rows: range | None = None) -> Tensor:
        return self._compute(rows)


def row_chunks(
    shape: Shape, elements: int = CHUNK_ELEMENTS, multiple: int = 1
) -> Iterator[range | None]:
    """Split the first axis into ranges of about `elements`; a small tensor is one chunk, None."""
    if math.prod(shape) <= elements:
        yield None
        return
    step = max(1, elements // math.prod(shape[1:]) // multiple) * multiple
    for start in range(0, shape[0], step):
        yield range(start, min(start + step, shape[0]))


def region_in(ref: TensorRef) -> Region | None:
    return getattr(ref, "region", None)


def is_whole(ref: TensorRef) -> bool:
    """Whether every rank can read all the rows. All ranks get the same answer."""
    return region_in(ref) is None


def padded(ref: TensorRef) -> TensorRef:
    """A tile as whole rows, with zeros around it, for a reader that keeps that tile alone."""
    if not (isinstance(ref, MemoryRef) and ref.region and (tile := ref.region.tile)):
        return ref

    def compute(rows: range | None) -> Tensor:
        rows = range(ref.shape[0]) if rows is None else rows
        start, stop = below(tile[0], rows.start), below(tile[0], rows.stop)
        runs = within(tile[0], start, stop)
        span = tuple(range(run.start - rows.start, run.stop - rows.start) for run in runs)
        result = ref.tensor.new_zeros(len(rows), *ref.shape[1:])
        paste(result, (span, *tile[1:]), ref.tensor[start:stop])
        return result

    return ComputedRef(ref.shape, ref.dtype, compute)


def read_owned(ref: TensorRef) -> Tensor:
    """Read a tensor, and copy it if its memory belongs to something else."""
    tensor = ref.read()
    return tensor.clone() if ref.borrowed else tensor


def rows_of(ref: TensorRef, rows: range) -> TensorRef:
    """Some rows of a tensor, as a tensor of their own. Nothing is read or copied yet."""
    shape = (len(rows), *ref.shape[1:])
    if not rows:
        return MemoryRef(torch.empty(shape, dtype=torch_dtype(ref.dtype), device="cpu"))
    if isinstance(ref, MemoryRef):
        return MemoryRef(ref.read(rows))

    def compute(some: range | None) -> Tensor:
        return ref.read(rows if some is None else rows[some.start : some.stop])

    part = ComputedRef(shape, ref.dtype, compute)
    part.borrowed, part.byproduct = ref.borrowed, ref.byproduct
    return part


def flat(ref: TensorRef) -> TensorRef:
    return reshaped(ref, (math.prod(ref.shape),))


def reshaped(ref: TensorRef, shape: Shape) -> TensorRef:
    """The same elements in another shape. A read takes only the rows that it needs."""
    if ref.shape == shape:
        return ref
    if math.prod(ref.shape) != math.prod(shape):
        raise ValueError(f"a slot has the shape {ref.shape} instead of {shape}")
    old, new = math.prod(ref.shape[1:]), math.prod(shape[1:])

    def compute(rows: range | None) -> Tensor:
        if rows is None or not (ref.shape and old):
            return MemoryRef(read_owned(ref).reshape(shape)).read(rows)
        start, stop = rows.start * new, rows.stop * new
        values = ref.read(range(start // old, -(-stop // old))).reshape(-1)
        return values[start % old :][: stop - start].reshape(len(rows), *shape[1:]).clone()

    return ComputedRef(shape, ref.dtype, compute)


def row_ranges(shape: Shape) -> list[range]:
    """As `row_chunks`, for a tensor that has an axis: a small one is the range of all its rows."""
    return [range(shape[0]) if rows is None else rows for rows in row_chunks(shape)]


def cached(shape: Shape, dtype: str, compute: Callable[[], Tensor]) -> TensorRef:
    """A small tensor that is computed whole, once, when any of it is first read."""
    whole = cache(compute)
    return ComputedRef(shape, dtype, lambda rows: MemoryRef(whole()).read(rows).clone())
