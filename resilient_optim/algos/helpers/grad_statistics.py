"""What row and column statistics of gradients are made of.

Non-finite entries are left out. Such an entry then makes only its own weight non-finite, and not
the statistics that it shares with other weights.
"""

from __future__ import annotations

import math

from ...kernels.ops import Value, where


def finite(grad: Value) -> Value:
    return where(abs(grad) < math.inf, grad, 0.0)


def square(grad: Value) -> Value:
    grad = finite(grad)
    return grad * grad
