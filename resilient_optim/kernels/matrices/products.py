"""Products of stacks of matrices, in which a matrix's bits do not depend on the others.

That is what lets a parameter step alone, in backward or on another rank, and end where it would in
a batch. `torch.bmm` makes no such promise, since a library may choose its method by the count.
"""

from __future__ import annotations

import platform
from functools import cache, partial

import torch
from torch import Tensor

from .. import dispatch

_BATCH_ELEMENTS = {"cpu": 1 << 19, "accelerator": 1 << 24}
_SMALL = 1 << 24
"""Up to this many multiplications in a product, our kernels take a stack in one launch."""
_SMALL_IN_BF16 = 1 << 20
"""The same on a CPU with instructions for bf16, which torch uses and our kernel does not."""
_BAND = 128
"""Rows of a large symmetric product that a CPU computes at a time, as far as the diagonal."""


def batch_size(elements: int, device: torch.device) -> int:
    """How many matrices of this size to work on at a time, so that temporaries stay bounded."""
    limit = _BATCH_ELEMENTS["cpu" if device.type == "cpu" else "accelerator"]
    return max(1, limit // max(1, elements))


def product(
    left: Tensor,
    right: Tensor,
    base: Tensor | None = None,
    *,
    backend: str,
    alpha: float = 1.0,
    beta: float = 1.0,
    out: Tensor | None = None,
    symmetric: bool = False,
    prefer_triton: bool = False,
) -> Tensor:
    """`alpha * left @ right + beta * base` for tensors of three axes, rounded once to their dtype.

    `out` is contiguous, and may be `base`. `symmetric` vouches for the result, which then costs
    about half. A large product is Triton's only under `backend="triton"` or with `prefer_triton`.
    """
    (count, rows, depth), columns = left.shape, right.shape[2]
    out = left.new_empty(count, rows, columns) if out is None else out
    base = None if base is None else base.contiguous()
    shape, form = (count, rows, columns), (left.dtype, left.device)
    if not (  # a kernel checks no bounds
        (right.shape, right.dtype, right.device) == ((count, depth, columns), *form)
        and (out.shape, out.dtype, out.device, out.is_contiguous()) == (shape, *form, True)
        and (base is None or (base.shape, base.dtype, base.device) == (shape, *form))
    ):
        raise ValueError("The factors, the base and the result of a product do not fit together.")
    arguments, work = (out, left, right, base, alpha, beta), rows * columns * depth
    if not (count and work and dispatch.choose(backend, left.device)):
        _by_torch(*arguments, symmetric)
    elif backend == "triton" or not left.is_cpu:
        if (work <= _SMALL or prefer_triton or backend == "triton") and _in_triton(left, backend):
            from ..gpu.products import multiply as by_triton

            by_triton(*arguments, symmetric)
        else:
            _by_torch(*arguments, symmetric)
    elif left.dtype == torch.bfloat16 and (work <= _SMALL_IN_BF16 or not _has_native_bf16()):
        # Products of bf16 are exact in fp32, which is also what a library sums them in.
        wide = left.float(), right.float(), None if base is None else base.float()
        out.copy_(product(*wide, backend=backend, alpha=alpha, beta=beta, symmetric=symmetric))
    elif left.itemsize >= 4 and work <= _SMALL:
        from ..cpu.products import multiply

        multiply(*arguments)
    else:
        _by_torch(*arguments, symmetric)
    torch.autograd.graph.increment_version(out)
    return out


@cache
def _has_native_bf16() -> bool:
    """Without AVX-512's or AMX's instructions for bf16, an x86 is far quicker in fp32."""
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    x86 = platform.machine().lower() in ("x86_64", "amd64")
    return not x86 or torch.cpu._is_avx512_bf16_supported()


def _by_torch(
    out: Tensor,
    left: Tensor,
    right: Tensor,
    base: Tensor | None,
    alpha: float,
    beta: float,
    symmetric: bool,
) -> None:
    bases = out if base is None else base
    addmm = partial(torch.addmm, alpha=alpha, beta=0 if base is None else beta)
    for result, *given in zip(out, bases, left, right, strict=True):
        own, start, a, b = map(_aligned, (result, *given))
        if symmetric and own.is_cpu and len(own) >= 2 * _BAND:
            for top in range(0, len(own), _BAND):
                end = top + _BAND
                band = addmm(start[:end, top:end], a[:end], b[:, top:end])
                own[top:end, :top], own[:end, top:end] = band[:top].mT, band
        else:
            addmm(own if base is None else start, a, b, out=own)
        if own is not result:
            result.copy_(own)


def _aligned(matrix: Tensor) -> Tensor:
    """A library may choose its method by a matrix's address, too."""
    return matrix.clone() if matrix.storage_offset() * matrix.itemsize % 64 else matrix


def _in_triton(like: Tensor, backend: str) -> bool:
    from ..gpu import checking, products

    def agrees() -> bool:
        x = torch.linspace(0, 999, 2 * 70 * 150, device=like.device).square().sin()
        x = x.view(2, 70, 150).to(like.dtype)
        errors = []
        for right, symmetric in (x.mT, True), (x.flip(0).mT.contiguous(), False):
            base = x @ right
            ours, theirs = torch.empty_like(base), torch.baddbmm(base, x, right, alpha=2, beta=-0.5)
            products.multiply(ours, x, right, base, 2, -0.5, symmetric)
            errors.append((ours - theirs).float().norm() / theirs.float().norm())
        return bool(torch.stack(errors).max() < 0.03)

    return like.dtype in products.DTYPES and (
        backend == "triton"
        or checking.passes_check((like.dtype, like.device), "matrix products", agrees)
    )
