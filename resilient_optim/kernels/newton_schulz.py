"""Newton-Schulz orthogonalisation, as in Muon (Jordan et al., 2024)."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from . import dispatch

Coefficients = Sequence[tuple[float, float, float]]


def newton_schulz(
    x: Tensor, coefficients: Coefficients, dtype: torch.dtype, backend: str = "auto"
) -> Tensor:
    """Push the singular values of a matrix towards 1, with one iteration per (a, b, c).

    The products, and the result, are in `dtype`. The input is left alone.
    """
    tall = x.shape[0] > x.shape[1]
    x = x.mT if tall else x
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    x = (x / (torch.linalg.vector_norm(x) + 1e-7)).to(dtype)
    iterate = _iterate
    if backend == "triton":
        dispatch.check_backend(backend, x.device)
        from .gpu import products

        iterate = products.iterate if dtype in products.DTYPES and x.numel() else iterate
    for a, b, c in coefficients:
        x = iterate(x, a, b, c)
    return x.mT if tall else x


def _iterate(x: Tensor, a: float, b: float, c: float) -> Tensor:
    gram = x @ x.mT
    return torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
