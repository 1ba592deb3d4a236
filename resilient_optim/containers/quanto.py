"""An optimum-quanto 8-bit weight, with the `decode` and `store` of a container."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.codecs import round_to
from ..kernels.noise import NEAREST


def is_quanto(param: Tensor) -> bool:
    """Whether this is a `QBytesTensor` with plain codes, not repacked for one GPU's kernel."""
    codes = getattr(param, "_data", None)
    plain = type(codes) is Tensor and codes.shape == param.shape
    return plain and any(kind.__name__ == "QBytesTensor" for kind in type(param).__mro__)


class QuantoWeight:
    """int8 or float8 codes times scales, which keep their granularity and their dtype."""

    codec = "quanto"
    rounds = True
    height = 1

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        self.parts = {"codes": codes, "scales": scales}
        self.shape = tuple(codes.shape)

    def rows(self, rows: range) -> QuantoWeight | None:
        codes, scales = self.parts.values()
        if scales.ndim != codes.ndim or len(scales) != len(codes):
            return None
        return QuantoWeight(codes[rows.start : rows.stop], scales[rows.start : rows.stop])

    def decode(self) -> Tensor:
        return self.parts["codes"].float() * self.parts["scales"].float()

    def store(self, values: Tensor, noise: Tensor | None = None) -> None:
        codes, scales = self.parts.values()
        limit = torch.finfo(codes.dtype).max if codes.is_floating_point() else 127
        changed = self._per_scale(torch.amax, values != self.decode())
        peak = self._per_scale(torch.amax, values.abs())
        bits = None if noise is None else self._per_scale(torch.sum, noise).int() & 0xFFFF
        # A new scale rounds its whole row again, so it must change no more often than the largest
        # weight calls for: that weight keeps the top code, and is rounded through the scale.
        fitted = round_to(peak / limit, scales.dtype, bits)
        usable = fitted != 0  # a non-finite weight shows in its scale, as int8 has no NaN
        fitted = torch.where(usable, fitted, 1.0)
        levels = (values / fitted.float()).clamp(-limit, limit)
        levels = torch.where(usable & (values.abs() == peak), limit * values.sign(), levels)
        if codes.is_floating_point():
            levels = round_to(levels, codes.dtype, noise).float()
        else:
            below = levels.floor()
            levels = below + ((levels - below) * 65536 > (NEAREST if noise is None else noise))
        # A row that did not move keeps its codes, even if it was scaled in another way.
        codes.copy_(torch.where(changed, levels, codes.float()))
        scales.copy_(torch.where(changed, fitted, scales))

    def _per_scale(self, summary: Callable[..., Tensor], values: Tensor) -> Tensor:
        """Reduce over the elements that share each scale."""
        shape = self.parts["scales"].shape
        padded = (1,) * (values.ndim - len(shape)) + tuple(shape)
        shared = [axis for axis, length in enumerate(padded) if length == 1]
        return (summary(values, shared, keepdim=True) if shared else values).reshape(shape)
