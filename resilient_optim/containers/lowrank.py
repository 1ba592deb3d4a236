"""`LowRank`: a matrix, or a stack of them, as coefficients on a few vectors of a cosine basis."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import ClassVar

import torch
from torch import Tensor

from ..kernels import dispatch
from ..kernels.matrices.dct import dct_entries, dct_matrix, fast_dct
from ..kernels.matrices.products import batch_size, product
from ..kernels.ops import Value
from ..kernels.reduction import Reduction
from ..kernels.update import matrix_shape
from ..schema.slots import Shape, Storage
from ..schema.snapshot import TensorRef
from ..tensors.refs import ComputedRef, cached, row_ranges
from .base import Container, Layout

BASES = ("dct2", "dct3")
"""The columns of the DCT-II matrix's transpose, which are cosines, or of the matrix itself."""
_FFT_FROM = 384
"""The length from which an FFT beats the matrix product, as measured on a CPU."""
_FFT_ON = ("cpu", "cuda")
_BAND_ELEMENTS = 1 << 19
"""Transformed at a time on a CPU, so that the FFT's temporaries stay in the cache."""
_DEVICE_BAND_ELEMENTS = 1 << 24
_SLAB_ELEMENTS = 16 << 20
"""Of a wide matrix that is not in memory, this many are held at a time."""


def low_rank(rank: int, basis: str = "dct2", stack: bool = False) -> Storage:
    kind = LowRankStack.kind if stack else LowRank.kind
    return Storage(kind, options=(("rank", int(rank)), ("basis", basis)))


def matrix_sides(shape: Shape, stack: bool) -> tuple[int, int]:
    """The rows and columns of each matrix in a stack, or else of the tensor as one matrix."""
    return (shape[-2], shape[-1]) if stack else matrix_shape(shape)


def _magnitude(grad: Value) -> Value:
    return abs(grad)


def _column_norms(matrix: Tensor, backend: str) -> Tensor:
    _, norms = dispatch.reduce(Reduction(_magnitude, matrix, {}, columns="sum"), backend)
    assert norms is not None
    return norms


class LowRank(Container):
    """`upright(values) = coefficients @ basis[:, indices].T`, the basis spanning the shorter side.

    The basis is fixed, so a subspace costs `rank` integers (Modoranu et al., 2025,
    arXiv:2505.17967). A rank above the shorter side is cut to it, and is then exact.
    """

    kind = "lowrank"
    stack: ClassVar[bool] = False

    @classmethod
    def layout(cls, storage: Storage, shape: Shape) -> Layout:
        short, long = sorted(matrix_sides(shape, cls.stack))
        rank, leading = min(storage.option("rank"), short), tuple(shape[:-2] if cls.stack else ())
        axes = 3 if cls.stack else 2
        if len(shape) < axes or storage.option("rank") < 1 or _basis_name(storage) not in BASES:
            raise ValueError(f"low-rank state needs {axes} axes, a rank and a basis among {BASES}")
        return {
            "coefficients": ((*leading, long, rank), "float32"),
            "indices": ((*leading, rank), "int64"),
        }

    @property
    def sides(self) -> tuple[int, int]:
        return matrix_sides(self.shape, self.stack)

    def upright(self, values: Tensor) -> Tensor:
        """The values with no more columns than rows; a view, if they are contiguous."""
        rows, columns = self.sides
        matrix = values if self.stack else values.reshape(rows, columns)
        return matrix.mT if rows < columns else matrix

    @property
    def coefficients(self) -> Tensor:
        return self.parts["coefficients"]

    @property
    def indices(self) -> Tensor:
        """The chosen basis vectors, clamped so that a corrupt file cannot index out of range."""
        return self.parts["indices"].clamp(0, min(self.sides) - 1)

    def vectors(self) -> Tensor:
        """The chosen basis vectors, one to a row."""
        size, device = min(self.sides), self.coefficients.device
        basis = _basis(self.storage, size, self.coefficients.dtype, device)
        return basis.T[self.indices].contiguous()

    def expand(self, coefficients: Tensor) -> Tensor:
        """The values that other coefficients on the same vectors stand for."""
        values = coefficients.new_empty(self.shape)
        self.upright(values).addmm_(coefficients, self.vectors(), beta=0)
        return values

    def decode(self) -> Tensor:
        if not self.coefficients.numel():
            return self.coefficients.new_zeros(self.shape)
        return self.expand(self.coefficients)

    def row_decoder(self) -> Callable[[slice], Tensor]:
        if not all(self.shape):
            return super().row_decoder()
        (height, width), coefficients = matrix_shape(self.shape), self.coefficients
        vectors = _some_vectors(self.storage, self.indices.cpu(), min(height, width))
        vectors = vectors.to(coefficients.device)
        left, right = (vectors.T, coefficients.T) if height < width else (coefficients, vectors)
        return lambda rows: (left[rows] @ right).unflatten(1, self.shape[1:])

    def store(self, values: Tensor, noise: Tensor | None = None) -> None:
        if values.numel():
            self.fit(values, backend="torch")

    def fit(self, values: Tensor, *, backend: str, by_fft: bool = False) -> None:
        """Keep the basis vectors whose coefficients have the largest L1 norm.

        On a CPU or CUDA, a long transform is an FFT in any case. That changes only the rounding.
        """
        size, device, rank = min(self.sides), values.device, self.parts["indices"].shape[-1]
        matrices, coefficients = _stack_of(self.upright(values)), _stack_of(self.coefficients)
        indices = self.parts["indices"].view(len(matrices), rank)
        if by_fft or (device.type in _FFT_ON and size >= _FFT_FROM):
            transform = _Projection(self.storage, size, device)
            for matrix, kept, chosen in zip(matrices, coefficients, indices, strict=True):
                bands = list(transform.bands(matrix.float()))
                columns = transform.places[chosen.copy_(transform.strongest(bands, rank, backend))]
                for band, rows in zip(bands, kept.split(len(bands[0])), strict=True):
                    torch.index_select(band, 1, columns, out=rows)
        elif rank == size:
            indices.copy_(torch.arange(size, device=device))
            self.project(values, backend)
        else:
            basis = _basis(self.storage, size, torch.float32, device).contiguous()
            count = batch_size(math.prod(self.sides), device)
            split = (tensor.split(count) for tensor in (matrices, coefficients, indices))
            for some, kept, chosen in zip(*split, strict=True):
                every = product(some.float(), basis.expand(len(some), -1, -1), backend=backend)
                ones = every.new_ones(1, 1, every.shape[1]).expand(len(some), -1, -1)
                chosen.copy_(_largest(product(ones, every.abs(), backend=backend)[:, 0], rank))
                torch.gather(every, 2, chosen[:, None].expand_as(kept), out=kept)

    def project(self, values: Tensor, backend: str) -> None:
        """Take the coefficients of these values on the vectors that are already chosen."""
        factors = _stack_of(self.upright(values.float())), _stack_of(self.vectors()).mT
        product(*factors, backend=backend, out=_stack_of(self.coefficients))

    @classmethod
    def encode_lazily(cls, storage: Storage, values: TensorRef) -> dict[str, TensorRef] | None:
        """As `fit`, on the CPU and in two passes: one chooses the vectors, and one projects."""
        if not all(values.shape):
            return None
        height, width = matrix_shape(values.shape)
        size, length = sorted((height, width))
        rank = min(storage.option("rank"), size)

        def choose() -> Tensor:
            transform = _Projection(storage, size, torch.device("cpu"))
            bands = chain.from_iterable(map(transform.bands, _upright_slabs(values)))
            return transform.strongest(bands, rank, "torch")

        indices = cached((rank,), "int64", choose)

        def project(wanted: range | None) -> Tensor:
            result = torch.zeros(length, rank, dtype=torch.float32, device="cpu")
            vectors = _some_vectors(storage, indices.read(), size)
            for rows in row_ranges(values.shape):
                if height < width:
                    result.addmm_(
                        _read_matrix(values, rows).T, vectors[:, rows.start : rows.stop].T
                    )
                elif wanted is None or (rows.start < wanted.stop and wanted.start < rows.stop):
                    result[rows.start : rows.stop] = _read_matrix(values, rows) @ vectors.T
            return result if wanted is None else result[wanted.start : wanted.stop].clone()

        return {"coefficients": ComputedRef((length, rank), "float32", project), "indices": indices}

    def rotate(self, indices: Tensor) -> None:
        """Project onto other vectors: those in common keep their coefficients, new ones get 0."""
        if indices.is_cpu and torch.equal(indices, self.parts["indices"]):
            return
        common, places = (indices[..., None] == self.indices[..., None, :]).max(-1)
        moved = self.coefficients.gather(-1, places[..., None, :].expand_as(self.coefficients))
        self.coefficients.copy_(moved.masked_fill_(~common[..., None, :], 0))
        self.parts["indices"].copy_(indices)


class LowRankStack(LowRank):
    """Matrices in the last two axes, each a `LowRank` with vectors of its own."""

    kind = "lowrank_stack"
    stack = rowwise = True

    def expand(self, coefficients: Tensor) -> Tensor:
        values = coefficients.new_empty(self.shape)
        self.upright(values).copy_(coefficients @ self.vectors())
        return values

    def row_decoder(self) -> Callable[[slice], Tensor]:
        return Container.row_decoder(self)

    @classmethod
    def encode_lazily(cls, storage: Storage, values: TensorRef) -> None:
        return None


def _basis_name(storage: Storage) -> int | str:
    return dict(storage.options).get("basis", "dct2")


def _basis(storage: Storage, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The whole basis, one vector to a column. It is cached, since every step needs it."""
    matrix = dct_matrix(size, dtype, device)
    return matrix.T if _basis_name(storage) == "dct2" else matrix


def _some_vectors(storage: Storage, indices: Tensor, size: int) -> Tensor:
    """Basis vectors as rows, on the CPU, without the `size ** 2` elements of the whole basis."""
    every = torch.arange(size, device="cpu")
    if _basis_name(storage) == "dct2":
        return dct_entries(indices, every, size).float()
    return dct_entries(every, indices, size).T.float()


def _stack_of(matrices: Tensor) -> Tensor:
    return matrices[None] if matrices.ndim == 2 else matrices.flatten(0, -3)


def _largest(norms: Tensor, rank: int) -> Tensor:
    """The places of the largest along the last axis, in ascending order. The earlier win ties."""
    return norms.sort(descending=True, stable=True).indices[..., :rank].sort().values


class _Projection:
    """Projects the rows of an upright matrix onto the whole basis, by FFT."""

    def __init__(self, storage: Storage, size: int, device: torch.device) -> None:
        self._fft = fast_dct(size, _basis_name(storage) == "dct3", torch.float32, device)
        self.places = self._fft.places

    def bands(self, matrix: Tensor) -> Iterable[Tensor]:
        """The coefficients, some rows at a time. `places` has each vector's column among them."""
        elements = _BAND_ELEMENTS if matrix.is_cpu else _DEVICE_BAND_ELEMENTS
        return map(self._fft.shuffled, matrix.split(max(1, elements // matrix.shape[1])))

    def strongest(self, bands: Iterable[Tensor], rank: int, backend: str) -> Tensor:
        """The `rank` vectors whose coefficients have the largest L1 norm."""
        norms = torch.stack([_column_norms(band, backend) for band in bands]).sum(0)
        return _largest(norms[self.places], rank)


def _read_matrix(values: TensorRef, rows: range) -> Tensor:
    return values.read(rows).cpu().float().reshape(len(rows), -1)


def _upright_slabs(values: TensorRef) -> Iterator[Tensor]:
    """The rows of `upright(values)`, some at a time."""
    height, width = matrix_shape(values.shape)
    if height >= width:
        yield from (_read_matrix(values, rows) for rows in row_ranges(values.shape))
        return
    # They are columns here, and only whole rows can be read, so each slab takes a pass.
    step = max(1, _SLAB_ELEMENTS // height)
    for start in range(0, width, step):
        slab = torch.empty(height, min(step, width - start), dtype=torch.float32, device="cpu")
        for rows in row_ranges(values.shape):
            slab[rows.start : rows.stop] = _read_matrix(values, rows)[:, start : start + step]
        yield slab.T
