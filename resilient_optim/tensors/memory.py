"""Allocate host tensors that are about to be overwritten in full."""

from __future__ import annotations

import ctypes
import mmap
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..schema.slots import Shape

_HUGE_PAGE = 2 << 20


@cache
def _madvise() -> Any:
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return None
    function = ctypes.CDLL(None).madvise
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function


def host_tensor(shape: Shape, dtype: torch.dtype, *, pinned: bool = False) -> Tensor:
    """As `torch.empty`, on huge pages where Linux has them.

    With small pages, faulting them in takes longer than reading a cached file into them.
    """
    tensor = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pinned)
    skipped = -tensor.data_ptr() % _HUGE_PAGE
    length = (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
    if length > 0 and not pinned and _madvise():
        _madvise()(tensor.data_ptr() + skipped, length, mmap.MADV_HUGEPAGE)  # only a hint
    return tensor
