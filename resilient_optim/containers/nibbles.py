"""`Nibbles`: four bits per element."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..kernels.compression import FourBit, spans
from ..schema.slots import Shape, Storage
from .base import Container, Layout


def four_bit(block: int) -> Storage:
    return Storage("4bit", "uint8", (("block", int(block)),))


class Nibbles(Container):
    """Sixteen even levels between the extremes of each block of the flattened values.

    Rounds to nearest. A non-finite value turns its whole block to NaN.
    """

    kind = "4bit"

    @classmethod
    def layout(cls, storage: Storage, shape: Shape) -> Layout:
        size, block = math.prod(shape), storage.option("block")
        if block < 2 or block % 2:
            raise ValueError("4-bit codes need blocks of an even length")
        extremes = ((-(-size // block),), "bfloat16")
        return {"codes": ((-(-size // 2),), "uint8"), "min_vals": extremes, "max_vals": extremes}

    @property
    def packed(self) -> FourBit:
        return FourBit(**self.parts, block=self.storage.option("block"))

    def decode(self) -> Tensor:
        packed = self.packed
        flat = packed.codes.new_empty(math.prod(self.shape), dtype=torch.float32)
        for span in spans(flat, packed.block):
            span.of(flat).copy_(packed.decode(span))
        return flat.view(self.shape)

    def store(self, values: Tensor, noise: Tensor | None = None) -> None:
        packed, flat = self.packed, values.float().flatten()
        for span in spans(flat, packed.block):
            packed.encode(span, span.of(flat))
