"""`Auto8bit` and `Auto4bit`: a code for each element, and scales for each block."""

from __future__ import annotations

import math
from typing import ClassVar

from torch import Tensor
from torch.nn.functional import pad

from ..kernels import transcoding
from ..kernels.codecs import CODES
from ..schema.slots import BLOCK, FP32, Shape, Storage
from .base import Container, Layout
from .dense import Dense


class Auto8bit(Container):
    """Log-spaced codes: `"signed"` for momenta, `"positive"` for second moments and rates.

    A block is a part of one row, or a band of `storage.height` short rows.
    A nonzero positive value never decodes to zero. A non-finite value decodes to NaN and leaves
    the rest of its block alone. Encoding decoded values gives the same codes again.
    The name and the idea of a self-scaling 8-bit tensor are from Ostris' AI Toolkit.
    """

    kind = "auto8bit"
    rowwise = True
    suffix: ClassVar[str] = ""
    """Follows the option `code` in the name of the codec."""

    @classmethod
    def layout(cls, storage: Storage, shape: Shape) -> Layout:
        height, code = storage.height, CODES[storage.option("code") + cls.suffix]
        length = height * math.prod(shape[1:])
        if not (shape and 0 < length <= BLOCK if height > 1 else height and len(shape) > 1):
            raise ValueError(f"a block of {height} rows does not suit the shape {shape}")
        lines = -(-shape[0] // height)
        codes = shape if height == code.per_byte == 1 else (lines, code.bytes(length))
        return {"codes": (tuple(codes), "uint8"), "scales": (code.scales(lines, length), "float32")}

    @property
    def codec(self) -> str:
        return f"{self.storage.options[0][1]}{self.suffix}"

    @property
    def rounds(self) -> bool:
        return True

    def _lines(self, values: Tensor) -> Tensor:
        """A row for each band. The last is filled with zeros, which do not affect its scales."""
        length, lines = self.height * math.prod(self.shape[1:]), len(self.parts["scales"])
        missing = lines * length - values.numel()
        return (pad(values.reshape(-1), (0, missing)) if missing else values).reshape(lines, length)

    def decode(self) -> Tensor:
        length = self.height * math.prod(self.shape[1:])
        lines = transcoding.decode(
            CODES[self.codec], self.parts["codes"].flatten(1), self.parts["scales"], length
        )
        return lines.reshape(-1)[: math.prod(self.shape)].view(self.shape)

    def store(self, values: Tensor, noise: Tensor | None = None) -> None:
        noise = None if noise is None else self._lines(noise)
        codes, scales = transcoding.encode(CODES[self.codec], self._lines(values), noise)
        self.parts["codes"].copy_(codes.view(self.parts["codes"].shape))
        self.parts["scales"].copy_(scales)

    def without_bands(self) -> Container:
        """Exactly the same values, in a container whose every row stands alone."""
        storage = self.storage.without_bands(self.shape)
        if storage == FP32:
            return Dense.of(self.decode().contiguous())
        code, rows, columns = CODES[self.codec], self.shape[0], math.prod(self.shape[1:])
        codes = code.unpacked(self.parts["codes"], self.height * columns).reshape(-1, columns)
        parts = {
            "codes": code.packed(codes[:rows]).view(self.layout(storage, self.shape)["codes"][0]),
            "scales": self.parts["scales"].repeat_interleave(self.height, 0)[:rows],
        }
        return type(self)(storage, self.shape, parts)


class Auto4bit(Auto8bit):
    """Two codes to a byte, the first in its low half. Every row, or band, starts a byte.

    4-bit moments are from Li, Chen and Zhu (2023, arXiv:2309.01507), and the second moment's
    log-spaced levels with stochastic rounding from SOLO (Xu et al., 2025, arXiv:2505.00347).
    """

    kind = "auto4bit"
    suffix = "4"
