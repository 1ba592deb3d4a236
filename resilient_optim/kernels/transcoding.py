"""Encode and decode large CPU tensors with fused kernels, bit for bit as in `codecs`."""

from __future__ import annotations

import torch
from torch import Tensor

from . import dispatch
from .batch import GRAD_CODECS, Job
from .codecs import Code
from .program import Signature
from .update import copy_rule

_FUSED_FROM = 1 << 18
"""CPU tensors above this size use a fused kernel. The torch path's own chunks stay below it."""


def _run(source: str, target: str, values: Tensor, tensors: list[Tensor]) -> None:
    signature = Signature(copy_rule, target, source, nearest=True)
    job = Job(dispatch.load("numba"), signature, values.device)
    job.add((len(values), values.shape[1]), [tensor.contiguous() for tensor in tensors])
    job.run()


def _is_worth_it(tensor: Tensor, elements: int) -> bool:
    large = tensor.is_cpu and elements > _FUSED_FROM
    return large and not isinstance(dispatch.load("numba"), ImportError)


def encode(code: Code, lines: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
    """As `Code.encode`."""
    if (
        noise is not None
        or lines.dtype not in GRAD_CODECS
        or not _is_worth_it(lines, lines.numel())
    ):
        return code.encode(lines, noise)
    codes = lines.new_empty(len(lines), code.bytes(lines.shape[1]), dtype=torch.uint8)
    scales = lines.new_empty(code.scales(*lines.shape), dtype=torch.float32)
    _run(GRAD_CODECS[lines.dtype], code.name, lines, [lines, codes, scales])
    return codes, scales


def decode(code: Code, codes: Tensor, scales: Tensor, length: int) -> Tensor:
    """As `Code.decode`. A kernel checks no bounds, so parts of another layout are left to that."""
    expected = torch.uint8, code.bytes(length), torch.float32, code.scales(len(codes), length)
    found = codes.dtype, codes.shape[1], scales.dtype, scales.shape
    if found != expected or not scales.is_cpu or not _is_worth_it(codes, len(codes) * length):
        return code.decode(codes, scales, length)
    lines = scales.new_empty(len(codes), length)
    _run(code.name, "float32", lines, [codes, scales, lines])
    return lines
