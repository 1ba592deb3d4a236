"""`Auto8bit`: one byte per element, and scales for each block of a row."""

from __future__ import annotations

from torch import Tensor

from ..kernels import codecs
from ..kernels.update import matrix_shape
from ..schema.slots import BLOCK, Shape, Storage
from .base import Container, Layout

_CODES = {
    "signed": (codecs.encode_signed, codecs.decode_signed, ()),
    "positive": (codecs.encode_positive, codecs.decode_positive, (2,)),
}


class Auto8bit(Container):
    """Log-spaced codes: `"signed"` for momenta, `"positive"` for second moments and rates.

    A nonzero positive value never decodes to zero. A non-finite value decodes to NaN and leaves
    the rest of its block alone. Encoding decoded values gives the same codes again.
    The name and the idea of a self-scaling 8-bit tensor are from Ostris' AI Toolkit.
    """

    kind = "auto8bit"
    rowwise = True

    @classmethod
    def layout(cls, storage: Storage, shape: Shape) -> Layout:
        if len(shape) < 2:
            raise ValueError("8-bit state needs two axes or more")
        rows, columns = matrix_shape(shape)
        scales = (rows, -(-columns // BLOCK), *_CODES[storage.option("code")][2])
        return {"codes": (tuple(shape), "uint8"), "scales": (scales, "float32")}

    @property
    def codec(self) -> str:
        return str(self.storage.options[0][1])

    @property
    def rounds(self) -> bool:
        return True

    def decode(self) -> Tensor:
        return _CODES[self.codec][1](self.parts["codes"], self.parts["scales"])

    def store(self, values: Tensor, noise: Tensor | None = None) -> None:
        codes, scales = _CODES[self.codec][0](values, noise)
        self.parts["codes"].copy_(codes)
        self.parts["scales"].copy_(scales)
