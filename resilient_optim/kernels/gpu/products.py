"""Products of stacks of matrices. A symmetric one, as two in three of Newton-Schulz, costs half.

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
    left_matrix: tl.tensor,
    left_row: tl.tensor,
    left_column: tl.tensor,
    right_matrix: tl.tensor,
    right_row: tl.tensor,
    right_column: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    symmetric: tl.constexpr,
    widen: tl.constexpr,
) -> None:
    """`alpha * left @ right + beta * base`. The factors come with their strides."""
    stripes = tl.cdiv(columns, SIDE)
    bands = tl.cdiv(rows, SIDE)
    across, down = tl.program_id(0) % stripes, tl.program_id(0) // stripes % bands
    matrix = (tl.program_id(0) // stripes // bands).to(tl.int64)
    if symmetric:  # noqa: SIM102 (a constant and a run-time condition)
        if across > down:
            return
    i = (down.to(tl.int64) * SIDE + tl.arange(0, SIDE))[:, None]
    j = (across.to(tl.int64) * SIDE + tl.arange(0, SIDE))[None, :]
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, depth, SIDE):
        k = start + tl.arange(0, SIDE).to(tl.int64)
        at = matrix * left_matrix + i * left_row + k[None, :] * left_column
        a = tl.load(left + at, (i < rows) & (k[None, :] < depth), 0.0)
        at = matrix * right_matrix + k[:, None] * right_row + j * right_column
        b = tl.load(right + at, (k[:, None] < depth) & (j < columns), 0.0)
        if widen:
            a, b = a.to(tl.float32), b.to(tl.float32)
        total = tl.dot(a, b, total, input_precision="ieee")
    inside = (i < rows) & (j < columns)
    first = matrix * rows * columns
    total *= alpha
    if base is not None:
        total += tl.load(base + first + i * columns + j, inside, 0.0).to(tl.float32) * beta
    result = total.to(out.dtype.element_ty)
    tl.store(out + first + i * columns + j, result, inside)
    if symmetric:  # noqa: SIM102
        if across != down:
            tl.store(out + first + j * columns + i, result, inside)


def multiply(
    out: Tensor,
    left: Tensor,
    right: Tensor,
    base: Tensor | None,
    alpha: float,
    beta: float,
    symmetric: bool,
) -> None:
    """As `matrices.products.product`, which checks the shapes."""
    count, rows, columns = out.shape
    # The interpreter cannot multiply bfloat16, nor, in Triton 3.6, count up to an argument.
    depth = tl.constexpr(left.shape[2]) if INTERPRETED else left.shape[2]
    tiles = count * triton.cdiv(rows, SIDE.value) * triton.cdiv(columns, SIDE.value)
    numbers = rows, columns, depth, *left.stride(), *right.stride(), float(alpha), float(beta)
    with on(out.device):
        product_kernel[(tiles,)](
            out, left, right, base, *numbers, symmetric, INTERPRETED, enable_fp_fusion=True
        )
