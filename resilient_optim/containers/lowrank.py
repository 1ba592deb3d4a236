"""`LowRank`: a matrix as its coefficients on a few vectors of a fixed cosine basis."""

from __future__ import annotations

import torch
from torch import Tensor

from ..kernels import dispatch
from ..kernels.dct import dct_matrix, fast_dct
from ..kernels.ops import Value
from ..kernels.reduction import Reduction
from ..kernels.update import matrix_shape
from ..schema.slots import Shape, Storage
from .base import Container, Layout

BASES = ("dct2", "dct3")
"""The columns of the DCT-II matrix's transpose, which are cosines, or of the matrix itself."""
_FFT_FROM = 384
"""The length from which an FFT beats the matrix product on a CPU."""
_BAND_ELEMENTS = 1 << 19
"""Transformed at a time on a CPU, so that the FFT's temporaries stay in the cache."""


def low_rank(rank: int, basis: str = "dct2") -> Storage:
    return Storage("lowrank", options=(("rank", int(rank)), ("basis", basis)))


def upright(tensor: Tensor) -> Tensor:
    """The tensor as a matrix with no more columns than rows; a view, if it is contiguous."""
    matrix = tensor.reshape(matrix_shape(tensor.shape))
    return matrix.T if matrix.shape[0] < matrix.shape[1] else matrix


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

    @classmethod
    def layout(cls, storage: Storage, shape: Shape) -> Layout:
        short, long = sorted(matrix_shape(shape))
        rank = min(storage.option("rank"), short)
        if len(shape) < 2 or storage.option("rank") < 1 or _basis_name(storage) not in BASES:
            raise ValueError(f"low-rank state needs two axes, a rank and a basis among {BASES}")
        return {"coefficients": ((long, rank), "float32"), "indices": ((rank,), "int64")}

    @property
    def coefficients(self) -> Tensor:
        return self.parts["coefficients"]

    @property
    def indices(self) -> Tensor:
        """Within the basis, whatever a file has held."""
        return self.parts["indices"].clamp(0, min(matrix_shape(self.shape)) - 1)

    def _basis(self, like: Tensor) -> Tensor:
        matrix = dct_matrix(min(matrix_shape(self.shape)), like.dtype, like.device)
        return matrix.T if _basis_name(self.storage) == "dct2" else matrix

    def vectors(self) -> Tensor:
        """The chosen basis vectors, one to a row."""
        return self._basis(self.coefficients).T.index_select(0, self.indices)

    def expand(self, coefficients: Tensor) -> Tensor:
        """The values that other coefficients on the same vectors stand for."""
        values = coefficients.new_empty(self.shape)
        upright(values).addmm_(coefficients, self.vectors(), beta=0)
        return values

    def decode(self) -> Tensor:
        if not self.coefficients.numel():
            return self.coefficients.new_zeros(self.shape)
        return self.expand(self.coefficients)

    def store(self, values: Tensor, noise: Tensor | None = None) -> None:
        if values.numel():
            self.fit(values, backend="torch")

    def fit(self, values: Tensor, *, backend: str, by_fft: bool = False) -> None:
        """Keep the basis vectors whose coefficients have the largest L1 norm.

        On a CPU, a long transform is an FFT in any case. That changes nothing but the rounding.
        """
        matrix = upright(values.float())
        size, places = matrix.shape[1], None
        if by_fft or (matrix.is_cpu and size >= _FFT_FROM):
            inverse = _basis_name(self.storage) == "dct3"
            transform = fast_dct(size, inverse, matrix.dtype, matrix.device)
            height = max(1, _BAND_ELEMENTS // size) if matrix.is_cpu else len(matrix)
            bands, places = list(map(transform.shuffled, matrix.split(height))), transform.places
        else:
            bands = [matrix @ self._basis(matrix)]
        norms = torch.stack([_column_norms(band, backend) for band in bands]).sum(0)
        norms = norms if places is None else norms[places]
        indices = self.parts["indices"]
        indices.copy_(norms.topk(len(indices), sorted=False).indices.sort().values)
        columns = indices if places is None else places[indices]
        for band, kept in zip(bands, self.coefficients.split(len(bands[0])), strict=True):
            torch.index_select(band, 1, columns, out=kept)

    def rotate(self, indices: Tensor) -> None:
        """Project onto other vectors: those in common keep their coefficients, new ones get 0."""
        common, places = (indices[:, None] == self.indices).max(1)
        self.coefficients.copy_(self.coefficients.index_select(1, places).masked_fill_(~common, 0))
        self.parts["indices"].copy_(indices)


def _basis_name(storage: Storage) -> int | str:
    return dict(storage.options).get("basis", "dct2")
