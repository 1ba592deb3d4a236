"""Detect infinities and NaNs in raw bytes as they are written."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from typing import Any

# Bytes per number, and the lowest magnitudes that are not finite and that are NaN.
_LIMITS = {
    "float64": (8, 0x7FF << 52, (0x7FF << 52) + 1),
    "float32": (4, 0x7F800000, 0x7F800001),
    "complex64": (4, 0x7F800000, 0x7F800001),
    "bfloat16": (2, 0x7F80, 0x7F81),
    "float16": (2, 0x7C00, 0x7C01),
    "float8_e5m2": (1, 0x7C, 0x7D),
    "float8_e4m3fn": (1, 0x7F, 0x7F),
}
_ONE_NAN = ("float8_e4m3fnuz", "float8_e5m2fnuz")  # in the place of negative zero


class FiniteCheck(Enum):
    """What a tensor must satisfy for its checkpoint to count as healthy."""

    FINITE = "finite"
    NO_NAN = "no NaN"


def finite_checks(document: Mapping[str, Any]) -> dict[str, FiniteCheck]:
    """The check for each tensor key. Buffers and frozen weights, such as masks, may be infinite."""
    found = {
        key: FiniteCheck.NO_NAN if weight["buffer"] or weight["frozen"] else FiniteCheck.FINITE
        for weight in document["weights"].values()
        for key in weight["parts"].values()
    }
    return found | {
        key: FiniteCheck.FINITE
        for optimizer in document["optimizers"].values()
        for param in optimizer["params"].values()
        for slot in param["slots"].values()
        for key in slot.get("parts", {}).values()
    }


def passes(data: memoryview, dtype: str, check: FiniteCheck) -> bool:
    """Floats order as their bit patterns do, so two integer maxima decide, with no copy or GIL."""
    import numpy as np

    if dtype in _ONE_NAN:
        return not (np.frombuffer(data, "u1") == 0x80).any()
    if dtype not in _LIMITS or not data:
        return True
    size, infinite, nan = _LIMITS[dtype]
    limit, sign = infinite if check is FiniteCheck.FINITE else nan, 1 << (8 * size - 1)
    positive, negative = (int(np.frombuffer(data, f"{kind}{size}").max()) for kind in "iu")
    return positive < limit and negative < sign + limit
