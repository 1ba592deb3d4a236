"""Newton-Schulz orthogonalisation, as in Muon (Jordan et al., 2024)."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from . import dispatch

Coefficients = Sequence[tuple[float, float, float]]
_PER_GRAM = 3
"""Iterations before the Gram matrix is recomputed. Each magnifies its error up to 17 times."""


def newton_schulz(
    x: Tensor,
    coefficients: Coefficients,
    dtype: torch.dtype,
    backend: str = "auto",
    *,
    prefer_triton: bool = False,
) -> Tensor:
    """Push the singular values of a matrix towards 1, with one iteration per (a, b, c).

    The products, and the result, are in `dtype`. The input is left alone. They are Triton's
    under `backend="triton"`, and with `prefer_triton` also wherever `"auto"` chooses Triton.
    """
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    x = (x / (torch.linalg.vector_norm(x) + 1e-7)).to(dtype)
    return iterated(x, coefficients, backend, prefer_triton=prefer_triton)


def iterated(
    x: Tensor, coefficients: Coefficients, backend: str, *, prefer_triton: bool = False
) -> Tensor:
    """The same in the matrix's own dtype, for one whose singular values are at most 1 already."""
    tall = x.shape[0] > x.shape[1]
    x = x.mT if tall else x
    iterate = _iteration(x, backend, prefer_triton)
    if iterate is _iterate and x.is_cpu and x.dtype == torch.float32 and x.shape[1] >= 8 * len(x):
        for start in range(0, len(coefficients), _PER_GRAM):
            x = _iterate_on_gram(x, coefficients[start : start + _PER_GRAM])
    else:
        for a, b, c in coefficients:
            x = iterate(x, a, b, c)
    return x.mT if tall else x


def _iterate(x: Tensor, a: float, b: float, c: float) -> Tensor:
    gram = x @ x.mT
    return torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)


def _iterate_on_gram(x: Tensor, coefficients: Coefficients) -> Tensor:
    """Several iterations with only two products that involve the long side of `x`.

    Each iteration multiplies `x` by a polynomial in its Gram matrix, and the next Gram matrix
    follows from that polynomial alone.
    """
    gram = (x @ x.mT).double()
    total = identity = torch.eye(len(x), dtype=gram.dtype, device=x.device)
    for a, b, c in coefficients:
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c).add_(identity, alpha=a)
        total, gram = factor @ total, factor @ gram @ factor
    return total.to(x.dtype) @ x


def _iteration(x: Tensor, backend: str, prefer_triton: bool) -> Callable[..., Tensor]:
    wanted = backend == "triton" or (backend == "auto" and prefer_triton and x.is_cuda)
    if not (wanted and x.numel() and dispatch.choose(backend, x.device)):
        return _iterate
    from .gpu import checking, products

    def agrees() -> bool:
        sample = torch.linspace(0, 999, 70 * 150, device=x.device).square().sin().view(70, 150) / 9
        arguments = sample.to(x.dtype), 3.4, -4.8, 2.0
        ours, theirs = products.iterate(*arguments).float(), _iterate(*arguments).float()
        return bool((ours - theirs).norm() < 0.03 * theirs.norm())

    usable = x.dtype in products.DTYPES and (
        backend == "triton" or checking.passes_check((x.dtype, x.device), "Newton-Schulz", agrees)
    )
    return products.iterate if usable else _iterate
