"""`Dense`: the values as one ordinary tensor."""

from __future__ import annotations

import torch
from torch import Tensor

from ..kernels.codecs import round_to
from ..schema.slots import Shape, Storage
from ..schema.snapshot import DTYPES
from ..tensors.refs import dtype_name
from .base import Container, Layout

_STORAGES = {getattr(torch, name): Storage("dense", name) for name in DTYPES}


class Dense(Container):
    """Exact in fp32 and fp64. Narrower floats are written by stochastic rounding."""

    kind = "dense"
    rowwise = True

    @classmethod
    def of(cls, tensor: Tensor) -> Dense:
        storage = _STORAGES.get(tensor.dtype) or Storage("dense", dtype_name(tensor.dtype))
        return cls(storage, tensor.shape, {"": tensor})

    @classmethod
    def layout(cls, storage: Storage, shape: Shape) -> Layout:
        return {"": (tuple(shape), storage.dtype)}

    @property
    def tensor(self) -> Tensor:
        return self.parts[""]

    @property
    def codec(self) -> str:
        return self.storage.dtype

    @property
    def rounds(self) -> bool:
        return self.tensor.is_floating_point() and self.tensor.itemsize < 4

    def decode(self) -> Tensor:
        wide = self.tensor.dtype == torch.float64 or self.tensor.is_complex()
        return self.tensor if wide else self.tensor.float()

    def store(self, values: Tensor, noise: Tensor | None = None) -> None:
        self.tensor.copy_(round_to(values, self.tensor.dtype, noise) if self.rounds else values)
