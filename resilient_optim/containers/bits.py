"""`Bits`: one bit per element."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..kernels.update import matrix_shape
from ..schema.slots import Shape, Storage
from .base import Container, Layout

BITS = Storage("bits", "uint8")


class Bits(Container):
    """Zeros and ones, eight to a byte with the least significant bit first. Rows start a byte."""

    kind = "bits"
    rowwise = True

    @classmethod
    def layout(cls, storage: Storage, shape: Shape) -> Layout:
        if len(shape) < 2:
            raise ValueError("packed bits need two axes or more")
        rows, columns = matrix_shape(shape)
        return {"bits": ((rows, -(-columns // 8)), "uint8")}

    def _places(self) -> Tensor:
        return torch.arange(8, dtype=torch.uint8, device=self.parts["bits"].device)

    def decode(self) -> Tensor:
        bits = (self.parts["bits"].unsqueeze(-1) >> self._places()) & 1
        return bits.flatten(1)[:, : matrix_shape(self.shape)[1]].float().reshape(self.shape)

    def store(self, values: Tensor, noise: Tensor | None = None) -> None:
        """Set the bits of the positive values."""
        packed = self.parts["bits"]
        rows, columns = matrix_shape(self.shape)
        bits = pad((values > 0).reshape(rows, columns).to(torch.uint8), (0, -columns % 8))
        packed.copy_((bits.reshape(*packed.shape, 8) << self._places()).sum(-1, dtype=torch.uint8))
