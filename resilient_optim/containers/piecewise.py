"""`Factored` and `LowRank` for a tensor that is never whole in memory.

Their rows are not encoded independently, so encoding takes passes over the values.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ..kernels.dct import dct_entries, makhoul
from ..kernels.update import COMBINE, matrix_shape
from ..schema.slots import Storage
from ..schema.snapshot import TensorRef
from ..tensors.refs import CHUNK_ELEMENTS, Computed, row_chunks
from .base import Container
from .factored import FACTORED, Factored
from .lowrank import LowRank, low_rank

_SLAB_ELEMENTS = 16 << 20


def row_decoder(container: Container) -> Callable[[slice], Tensor]:
    """Decodes some rows of a container that is not rowwise."""
    rest = container.shape[1:]
    if isinstance(container, Factored) and rest:
        left, right, combine = container.outer()
        return lambda rows: COMBINE[combine](left[rows, None], right).unflatten(1, rest)
    if isinstance(container, LowRank) and _is_cosine(container.storage) and all(container.shape):
        height, width = matrix_shape(container.shape)
        coefficients = container.coefficients
        vectors = _cosines(container.indices.cpu(), min(height, width)).to(coefficients.device)
        left, right = (vectors.T, coefficients.T) if height < width else (coefficients, vectors)
        return lambda rows: (left[rows] @ right).unflatten(1, rest)
    values = container.decode()
    return lambda rows: values[rows].clone()


def encode_parts(storage: Storage, values: TensorRef) -> dict[str, TensorRef] | None:
    """The parts, worked out when they are read. None for a container that has no such way."""
    if len(values.shape) < 2 or not all(values.shape):
        return None
    if storage == FACTORED:
        return _factors(values)
    if storage.kind == LowRank.kind and _is_cosine(storage):
        return _low_rank(values, min(storage.option("rank"), *matrix_shape(values.shape)))
    return None


def _is_cosine(storage: Storage) -> bool:
    return storage == low_rank(storage.option("rank"))


def _cosines(indices: Tensor, size: int) -> Tensor:
    """The chosen basis vectors, without the whole basis that `LowRank.vectors` takes them from."""
    return dct_entries(indices, torch.arange(size), size).float()


def _spans(values: TensorRef) -> list[range]:
    return [rows or range(values.shape[0]) for rows in row_chunks(values.shape)]


def _matrix(values: TensorRef, rows: range) -> Tensor:
    return values.read(rows).cpu().float().reshape(len(rows), -1)


def _slice(tensor: Tensor, rows: range | None) -> Tensor:
    return (tensor if rows is None else tensor[rows.start : rows.stop]).clone()


def _factors(values: TensorRef) -> dict[str, TensorRef]:
    shape = values.shape

    @cache
    def means() -> list[Tensor]:
        sums = [torch.zeros(length, dtype=torch.float64) for length in shape]
        for rows in _spans(values):
            chunk = values.read(rows).cpu().float()
            for axis, total in enumerate([sums[0][rows.start : rows.stop], *sums[1:]]):
                total += chunk.sum([other for other in range(len(shape)) if other != axis])
        return [(total * (len(total) / math.prod(shape))).float() for total in sums]

    def part(axis: int) -> TensorRef:
        return Computed((shape[axis],), "float32", lambda rows: _slice(means()[axis], rows))

    return {f"axis_{axis}": part(axis) for axis in range(len(shape))}


def _low_rank(values: TensorRef, rank: int) -> dict[str, TensorRef]:
    height, width = matrix_shape(values.shape)

    @cache
    def indices() -> Tensor:
        norms = torch.zeros(min(height, width), dtype=torch.float64)
        for rows in _spans(values) if height >= width else ():
            norms += makhoul(_matrix(values, rows)).abs().sum(0)
        # Here the transform runs down the columns, and only whole rows can be read.
        step = max(1, _SLAB_ELEMENTS // height)
        for start in range(0, width, step) if height < width else ():
            slab = torch.empty(height, min(step, width - start))
            for rows in _spans(values):
                slab[rows.start : rows.stop] = _matrix(values, rows)[:, start : start + step]
            for columns in slab.T.split(max(1, CHUNK_ELEMENTS // height)):
                norms += makhoul(columns).abs().sum(0)
        return norms.topk(rank).indices.sort().values

    def coefficients(wanted: range | None) -> Tensor:
        result = torch.zeros(max(height, width), rank)
        vectors = _cosines(indices(), min(height, width))
        for rows in _spans(values):
            if height < width:
                result.addmm_(_matrix(values, rows).T, vectors[:, rows.start : rows.stop].T)
            elif wanted is None or (rows.start < wanted.stop and wanted.start < rows.stop):
                result[rows.start : rows.stop] = _matrix(values, rows) @ vectors.T
        return result if wanted is None else _slice(result, wanted)

    return {
        "coefficients": Computed((max(height, width), rank), "float32", coefficients),
        "indices": Computed((rank,), "int64", lambda rows: _slice(indices(), rows)),
    }
