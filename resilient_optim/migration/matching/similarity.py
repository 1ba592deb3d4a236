"""The one test of significance by which values are matched, for whole tensors and for slices.

Some live values have a *candidate* and a *rival* for their source, at the squared distances `a`
and `b`. If neither were the better source, the chance of a ratio as uneven over `n` values would be
at most `(4ab / (a + b)^2) ^ (n / 2)`: Chernoff's bound on an F test. The *evidence* for the
candidate is that chance in bits.

The rival is what the candidate would displace: the saved tensor of the same name, the slice at the
same index, or the runner-up. To ask whether values are related at all, the rival is the candidate's
mirror image, and the bound becomes that of a correlation, `(1 - r^2) ^ (n / 2)`.

Whoever picks the best of `k` candidates subtracts `log2(k)` bits.
"""

from __future__ import annotations

from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...tensors.refs import torch_dtype

Array = NDArray[Any]

SIGNIFICANT = 24.0
"""The bits that it takes to conclude that something moved: one chance in 16 million."""
SUPPORTED = 8.0
"""The bits for one detail of a move that is significant as a whole, such as one of its rows."""
_ENOUGH = 16
"""Fewer values than this cannot show that two tensors are unrelated."""


@cache
def resolution(*dtypes: str) -> float:
    """The relative spacing of the coarsest of some dtypes. Integers count as bfloat16."""
    kinds = (torch_dtype(name) for name in dtypes)
    return max(torch.finfo(k if k.is_floating_point else torch.bfloat16).eps for k in kinds)


def distance(a: Array, b: Array) -> Array:
    """The squared distance along the last axis."""
    difference = np.subtract(a, b, dtype=np.float64)
    return np.asarray(np.einsum("...i,...i->...", difference, difference))


def evidence(values: Array, candidate: Array, rival: Array, eps: float) -> Array:
    """The bits for the candidate against the rival, along the last axis; 0 if it is no nearer.

    No distance counts as less than one rounding error, and `n` shrinks where a few values carry
    the rival's distance (Satterthwaite), so neither equality nor an outlier proves too much.
    """
    rounding = distance(values, np.zeros(1)) * eps**2 / (4 * values.shape[-1]) + 1e-60
    errors = np.square(np.subtract(values, rival, dtype=np.float64))
    total = errors.sum(-1)
    n = np.minimum(3 * total**2 / (np.square(errors).sum(-1) + 1e-300), (errors > 0).sum(-1))
    a, b = distance(values, candidate) + rounding, total + rounding
    return np.where(a < b, n / 2 * np.log2((a + b) ** 2 / (4 * a * b)), 0.0)


def resemblance(values: Array, candidate: Array, eps: float, centre: Array | None = None) -> Array:
    """The bits against chance. The mirror is at `centre`, by default the mean of the values."""
    centre = values.mean(-1, keepdims=True, dtype=np.float64) if centre is None else centre
    return evidence(values, candidate, 2 * centre - candidate, eps)


class Likeness(NamedTuple):
    """How live values relate to saved ones. `drift` and `spread` are root mean squares."""

    kind: Literal["same", "related", "unrelated", "unclear"]
    drift: float = 0.0
    """Of the difference."""
    spread: float = 0.0
    """Of the saved values, about their mean."""
    rounding: float = 0.0
    """The spacing of the dtype at the size of the saved values."""
    zeroed: bool = False
    """Several values, but not all, are now zero."""
    masked: bool = False
    """They were of ordinary size, and the rest hardly moved."""
    uneven: bool = False
    """Some values differ as unrelated ones would, while many hardly moved."""

    @property
    def is_found(self) -> bool:
        return self.kind in ("same", "related")

    @property
    def is_close(self) -> bool:
        return self.is_found and 2 * self.drift <= self.spread


def likenesses(live: Array, saved: Array, eps: float) -> list[Likeness]:
    """The likeness of each row of `live` to that of `saved`. The caller decides on "same"."""
    live, saved = live.astype(np.float64), saved.astype(np.float64)
    bits, errors, count = resemblance(live, saved, eps), np.square(live - saved), live.shape[1]
    spread = saved.std(1)
    zeroed = (live == 0) & (saved != 0)
    zeros = zeroed.sum(1)
    lost = (errors * zeroed).sum(1) / np.maximum(zeros, 1)
    rest = (errors * ~zeroed).sum(1) / np.maximum(count - zeros, 1)
    several = (zeros >= 4) & live.any(1)
    masked = several & (lost > 6 * rest) & (4 * lost > spread**2)
    uneven = errors.max(1) > np.maximum(spread**2 / 4, 300 * np.quantile(errors, 0.25, 1))
    unrelated = (bits < SUPPORTED) & (count >= _ENOUGH)
    kinds = np.where(bits >= SIGNIFICANT, "related", np.where(unrelated, "unrelated", "unclear"))
    rounding = eps * np.hypot(spread, saved.mean(1))
    columns = (kinds, np.sqrt(errors.mean(1)), spread, rounding, several, masked, uneven)
    return [Likeness(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]
