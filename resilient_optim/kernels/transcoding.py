"""Encode and decode large CPU tensors with fused kernels, bit for bit as in `codecs`."""

from __future__ import annotations

import torch
from torch import Tensor

from . import dispatch
from .batch import GRAD_CODECS, Job
from .codecs import Code
from .ops import Value
from .program import Signature


def _copy(target: Value, source: Value) -> Value:
    return source


def _run(source: str, target: str, values: Tensor, tensors: list[Tensor]) -> None:
    job = Job(dispatch.load("numba"), Signature(_copy, target, source, nearest=True), values.device)
    job.add((len(values), values.shape[1]), [tensor.contiguous() for tensor in tensors])
    job.run()


def _available() -> bool:
    return not isinstance(dispatch.load("numba"), ImportError)


def encode(code: Code, lines: Tensor) -> tuple[Tensor, Tensor] | None:
    """Codes and scales, rounded to nearest, or None where no kernel can give them."""
    if lines.dtype not in GRAD_CODECS or not _available():
        return None
    codes = lines.new_empty(len(lines), code.bytes(lines.shape[1]), dtype=torch.uint8)
    scales = lines.new_empty(code.scales(*lines.shape), dtype=torch.float32)
    _run(GRAD_CODECS[lines.dtype], code.name, lines, [lines, codes, scales])
    return codes, scales


def decode(code: Code, codes: Tensor, scales: Tensor, length: int) -> Tensor | None:
    expected = torch.uint8, code.bytes(length), torch.float32, code.scales(len(codes), length)
    found = codes.dtype, codes.shape[1], scales.dtype, scales.shape
    if found != expected or not scales.is_cpu or not _available():
        return None
    lines = scales.new_empty(len(codes), length)
    _run(code.name, "float32", lines, [codes, scales, lines])
    return lines
