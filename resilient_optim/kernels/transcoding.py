"""Encode and decode large 8-bit CPU tensors with fused kernels, bit for bit as in `codecs`."""

from __future__ import annotations

import torch
from torch import Tensor

from ..schema.slots import BLOCK
from . import dispatch
from .batch import GRAD_CODECS, Job
from .ops import Value
from .program import SCALES, Signature
from .update import matrix_shape


def _copy(target: Value, source: Value) -> Value:
    return source


def _run(source: str, target: str, tensors: list[Tensor]) -> None:
    job = Job(
        dispatch.load("numba"), Signature(_copy, target, source, nearest=True), tensors[0].device
    )
    job.add(matrix_shape(tensors[0].shape), [tensor.contiguous() for tensor in tensors])
    job.run()


def _scales_shape(codec: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    rows, columns = matrix_shape(shape)
    return (rows, -(-columns // BLOCK), *([SCALES[codec]] if SCALES[codec] > 1 else []))


def _available() -> bool:
    return not isinstance(dispatch.load("numba"), ImportError)


def encode(codec: str, values: Tensor) -> tuple[Tensor, Tensor] | None:
    """Codes and scales, rounded to nearest, or None where no kernel can give them."""
    if values.dtype not in GRAD_CODECS or not _available():
        return None
    codes = values.new_empty(values.shape, dtype=torch.uint8)
    scales = values.new_empty(_scales_shape(codec, values.shape), dtype=torch.float32)
    _run(GRAD_CODECS[values.dtype], codec, [values, codes, scales])
    return codes, scales


def decode(codec: str, codes: Tensor, scales: Tensor) -> Tensor | None:
    expected = torch.uint8, torch.float32, _scales_shape(codec, codes.shape), codes.device
    if (codes.dtype, scales.dtype, scales.shape, scales.device) != expected or not _available():
        return None
    values = scales.new_empty(codes.shape)
    _run(codec, "float32", [codes, scales, values])
    return values
