"""Newton-Schulz orthogonalisation, as in Muon (Jordan et al., 2024), of stacks of matrices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from .products import batch_size, product

Coefficients = Sequence[tuple[float, float, float]]
Product = Callable[..., Tensor]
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
    """Push the singular values of the matrices in the last two axes towards 1.

    There is one iteration per (a, b, c). The products, and the result, are in `dtype`. The input
    is left alone.
    """
    x = x.to(torch.promote_types(x.dtype, torch.float32)).contiguous()
    x = (x / (norms(x) + 1e-7)).to(dtype)
    return iterated(x, coefficients, backend, prefer_triton=prefer_triton)


def norms(x: Tensor) -> Tensor:
    """Each matrix's Frobenius norm, as it would be alone, in a shape that broadcasts."""
    matrices = x.reshape(-1, *x.shape[-2:]).unbind()
    each = torch.stack(torch._foreach_norm(matrices)) if matrices else x
    return each.view(*x.shape[:-2], 1, 1)


def iterated(
    x: Tensor, coefficients: Coefficients, backend: str, *, prefer_triton: bool = False
) -> Tensor:
    """The same for contiguous matrices whose singular values are at most 1, which it overwrites."""
    short, long = sorted(x.shape[-2:])
    times = partial(product, backend=backend, prefer_triton=prefer_triton)
    on_gram = x.is_cpu and backend != "triton" and x.dtype == torch.float32 and long >= 2 * short
    iterate, together = (_iterate_on_gram, _PER_GRAM) if on_gram else (_iterate, 1)
    for batch in x.view(-1, *x.shape[-2:]).split(batch_size(short * long, x.device)):
        result, spare = batch, torch.empty_like(batch)
        for start in range(0, len(coefficients), together):
            iterate(result, coefficients[start : start + together], times, spare)
            result, spare = spare, result
        batch.copy_(result)
    return x


def _gram(x: Tensor, times: Product) -> Tensor:
    return times(*((x.mT, x) if _is_tall(x) else (x, x.mT)), symmetric=True)


def _is_tall(x: Tensor) -> bool:
    return x.shape[1] > x.shape[2]


def _iterate(x: Tensor, coefficients: Coefficients, times: Product, out: Tensor) -> None:
    ((a, b, c),), gram = coefficients, _gram(x, times)
    factor = times(gram, gram, gram, beta=b, alpha=c, symmetric=True)
    times(*((x, factor) if _is_tall(x) else (factor, x)), x, beta=a, out=out)


def _iterate_on_gram(x: Tensor, coefficients: Coefficients, times: Product, out: Tensor) -> None:
    """Several iterations with only two products that involve the long side of `x`.

    Each iteration multiplies `x` by a polynomial in its Gram matrix, and the next Gram matrix
    follows from that polynomial alone. Polynomials in one matrix commute, so all are symmetric.
    """
    gram, total, commuting = _gram(x, times), None, partial(times, symmetric=True)
    for number, (a, b, c) in enumerate(coefficients, 1):
        factor = commuting(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(0, 1, 2).add_(a)
        total = factor if total is None else commuting(factor, total)
        if number < len(coefficients):
            gram = commuting(commuting(factor, gram), factor)
    assert total is not None
    times(*((x, total.mT) if _is_tall(x) else (total, x)), out=out)
