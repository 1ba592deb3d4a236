"""An optimum-quanto 8-bit weight, seen as values to decode and to store again."""

from __future__ import annotations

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
        changed = self._per_scale(values != self.decode())
        fitted = _fitted(scales, self._per_scale(values.abs()) / limit)
        levels = (values / fitted.float()).clamp(-limit, limit)
        if codes.is_floating_point():
            levels = round_to(levels, codes.dtype, noise).float()
        else:
            below = levels.floor()
            levels = below + ((levels - below) * 65536 > (NEAREST if noise is None else noise))
        # A row that did not move keeps its codes, even if it was scaled in another way.
        codes.copy_(torch.where(changed, levels, codes.float()))
        scales.copy_(torch.where(changed, fitted, scales))

    def _per_scale(self, values: Tensor) -> Tensor:
        """The maximum over the elements that share each scale."""
        shape = self.parts["scales"].shape
        padded = (1,) * (values.ndim - len(shape)) + tuple(shape)
        shared = [axis for axis, length in enumerate(padded) if length == 1]
        return (values.amax(shared, keepdim=True) if shared else values).reshape(shape)


def _fitted(scales: Tensor, needed: Tensor) -> Tensor:
    """Scales that cover `needed`. A non-finite weight shows in its scale, as int8 has no NaN."""
    fitted = needed.to(scales.dtype)
    fitted = torch.where(fitted < needed, fitted.nextafter(fitted + torch.inf), fitted)
    # A new scale rounds every code of its row again. A 16-bit scale that went back and forth
    # between two neighbours would drown the updates in that noise, so one that is near stays.
    near = (needed <= scales) & (needed >= scales.float() * (1 - 2 * torch.finfo(scales.dtype).eps))
    return torch.where(needed == 0, 1.0, torch.where(near, scales, fitted))
