"""`TensorRef`s over tensors in memory and over computations."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..schema.slots import Shape
from ..schema.snapshot import TensorRef

CHUNK_ELEMENTS = 1 << 20


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


class Held(TensorRef):
    """A tensor that is already in memory, on any device."""

    borrowed = True

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()
        self.shape = tuple(tensor.shape)
        self.dtype = dtype_name(tensor.dtype)

    def read(self, rows: range | None = None) -> Tensor:
        return self.tensor if rows is None else self.tensor[rows.start : rows.stop]


class Computed(TensorRef):
    """A tensor that `compute(rows)` makes anew on each read; `rows` is None for all of it."""

    def __init__(self, shape: Shape, dtype: str, compute: Callable[[range | None], Tensor]) -> None:
        self.shape, self.dtype, self._compute = tuple(shape), dtype, compute

    def read(self, rows: range | None = None) -> Tensor:
        return self._compute(rows)


def row_chunks(shape: Shape, elements: int = CHUNK_ELEMENTS) -> Iterator[range | None]:
    """Cut the first axis into runs of about `elements`; a small tensor is one chunk, None."""
    if math.prod(shape) <= elements:
        yield None
        return
    step = max(1, elements // math.prod(shape[1:]))
    for start in range(0, shape[0], step):
        yield range(start, min(start + step, shape[0]))


def own(ref: TensorRef) -> Tensor:
    """Read a tensor into memory that nobody else holds."""
    tensor = ref.read()
    return tensor.clone() if ref.borrowed else tensor
