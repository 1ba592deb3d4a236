"""Tell quickly whether many tensors still have the dtypes, devices, shapes and strides they had."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_GUARDS: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)  # type: ignore[attr-defined]
"""What torch.compile checks its inputs with. It is ten times as fast as `_form`."""


def _form(tensor: Tensor | None) -> Hashable:
    if tensor is None:
        return None
    layout = tensor.stride() if tensor.layout is torch.strided else tensor.layout
    return type(tensor), tensor.dtype, tensor.device, tensor.shape, layout


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided


class Forms:
    """The forms of some tensors, which it does not keep alive."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._count, self._guards, self._forms = len(tensors), None, None
        if _GUARDS and all(map(_is_plain, tensors)):
            guards = _GUARDS(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            self._guards = guards if guards.check(*tensors) else None  # not if one comes twice
        if self._guards is None:
            self._forms = list(map(_form, tensors))

    def match(self, tensors: Sequence[Any]) -> bool:
        if self._guards is None:
            return list(map(_form, tensors)) == self._forms
        return len(tensors) == self._count and bool(self._guards.check(*tensors))
