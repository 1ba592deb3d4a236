"""The matrix products of Newton-Schulz. Two of the three are symmetric, and cost half.

The Triton kernels of Dion (Ahn et al., arXiv:2504.05295) make the same saving.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import INTERPRETED, on

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
SIDE = tl.constexpr(64)


@triton.jit(do_not_specialize=["rows"])
def product_kernel(
    out: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    base: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    symmetric: tl.constexpr,
    widen: tl.constexpr,
) -> None:
    """`left @ right`, or `alpha` of it and `beta` of `base`. Symmetric transposes `right`."""
    across, down = tl.program_id(0), tl.program_id(1)
    if symmetric:  # noqa: SIM102 (a constant and a run-time condition)
        if across > down:
            return
    i = (down.to(tl.int64) * SIDE + tl.arange(0, SIDE))[:, None]
    j = (across.to(tl.int64) * SIDE + tl.arange(0, SIDE))[None, :]
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, depth, SIDE):
        k = start + tl.arange(0, SIDE).to(tl.int64)
        a = tl.load(left + i * depth + k[None, :], (i < rows) & (k[None, :] < depth), 0.0)
        at = j * depth + k[:, None] if symmetric else k[:, None] * columns + j
        b = tl.load(right + at, (k[:, None] < depth) & (j < columns), 0.0)
        if widen:
            a, b = a.to(tl.float32), b.to(tl.float32)
        total = tl.dot(a, b, total, input_precision="ieee")
    inside = (i < rows) & (j < columns)
    if base is not None:
        total = total * alpha + tl.load(base + i * columns + j, inside, 0.0).to(tl.float32) * beta
    result = total.to(out.dtype.element_ty)
    tl.store(out + i * columns + j, result, inside)
    if symmetric:  # noqa: SIM102
        if across != down:
            tl.store(out + j * columns + i, result, inside)


def _product(
    left: Tensor, right: Tensor, base: Tensor | None, alpha: float, beta: float, symmetric: bool
) -> Tensor:
    rows, columns = len(left), len(left) if symmetric else right.shape[1]
    out = left.new_empty(rows, columns)
    # The interpreter cannot multiply bfloat16, nor, in Triton 3.6, count up to an argument.
    depth = tl.constexpr(left.shape[1]) if INTERPRETED else left.shape[1]
    grid = triton.cdiv(columns, SIDE.value), triton.cdiv(rows, SIDE.value)
    numbers = rows, columns, depth, float(alpha), float(beta)
    product_kernel[grid](
        out, left, right, base, *numbers, symmetric, INTERPRETED, enable_fp_fusion=True
    )
    return out


def iterate(x: Tensor, a: float, b: float, c: float) -> Tensor:
    with on(x.device):
        x = x.contiguous()
        gram = _product(x, x, None, 1, 0, symmetric=True)
        polynomial = _product(gram, gram, gram, c, b, symmetric=True)
        return _product(polynomial, x, x, 1, a, symmetric=False)
