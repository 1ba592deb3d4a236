"""`SparseWindow`: the largest entries of each of a few gradients."""

from __future__ import annotations

import torch
from torch import Tensor

from ..kernels.compression import MAX_SELECTION_BLOCK, Selection, kept, spans
from ..schema.slots import Shape, Storage
from .base import Container, Layout


def sparse_window(block: int, density: float) -> Storage:
    return Storage("window", "bfloat16", (("block", int(block)), ("density", repr(float(density)))))


def _geometry(storage: Storage) -> tuple[int, float]:
    return storage.option("block"), float(storage.option("density"))


class SparseWindow(Container):
    """A matrix with one flattened gradient to a row, of which each block keeps a fixed share."""

    kind = "window"
    rowwise = True

    @classmethod
    def layout(cls, storage: Storage, shape: Shape) -> Layout:
        (rows, length), (block, density) = shape, _geometry(storage)
        if not (0 < block <= MAX_SELECTION_BLOCK and 0 < density <= 1):
            raise ValueError("a sparse window's block or density is out of range")
        size = (rows, kept(length, block, density))
        return {"indices": (size, "int16"), "values": (size, "bfloat16")}

    @property
    def packed(self) -> Selection:
        return Selection(self.parts["indices"], self.parts["values"], *_geometry(self.storage))

    def decode(self) -> Tensor:
        packed = self.packed
        values = packed.values.new_zeros(self.shape, dtype=torch.float32)
        for row, flat in enumerate(values):
            for span in spans(flat, packed.block):
                span.of(flat).scatter_add_(1, *packed.read(row, span))
        return values

    def store(self, values: Tensor, noise: Tensor | None = None) -> None:
        packed = self.packed
        for row, flat in enumerate(values):
            for span in spans(flat, packed.block):
                packed.select(row, span, span.of(flat))
