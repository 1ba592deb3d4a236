"""What a rule may use besides arithmetic, comparisons and `abs`. All of them propagate NaN."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .expr import Expr

Value = Any
"""Inside a rule: a tensor, a number or a traced expression, depending on the backend."""

RCBRT_BITS = 0x54A21D2A
"""This minus a third of x's bit pattern is x ** (-1/3) to 4%: the operation "rough_rcbrt"."""


def _traced(*values: Value) -> bool:
    return any(isinstance(value, Expr) for value in values)


def sqrt(x: Value) -> Value:
    if _traced(x):
        return Expr.of("sqrt", x)
    return x.sqrt() if isinstance(x, Tensor) else math.sqrt(x)


def cbrt(x: Value) -> Value:
    """The cube root of a value that is not negative."""
    if not _traced(x) or x.uniform:
        return x ** (1 / 3)
    # Newton's method on x ** (-1/3) needs no division, and no library call to break up a vector.
    tiny = x < 2.0**-126
    scaled = abs(x) * where(tiny, 2.0**24, 1.0)
    third = scaled * (1 / 3)
    inverse = Expr.of("rough_rcbrt", scaled)
    for _ in range(2):
        inverse = inverse * (4 / 3 - (third * inverse) * (inverse * inverse))
    root = scaled * inverse * inverse
    root = (root + root * (1 - root * inverse) * (2 / 3)) * where(tiny, 2.0**-8, 1.0)
    return where(x < 0, math.nan, where(x == math.inf, x, root))


def where(condition: Value, yes: Value, no: Value) -> Value:
    if isinstance(condition, bool):
        return yes if condition else no
    if _traced(condition):
        return Expr.of("where", condition, yes, no)
    return torch.where(condition, yes, no)


def sign(x: Value) -> Value:
    return where(x > 0, 1.0, where(x < 0, -1.0, x))


def maximum(a: Value, b: Value) -> Value:
    # Two choices, not one on two conditions: the inner one is a single instruction on x86.
    return where(a != a, a, where(a > b, a, b))


def minimum(a: Value, b: Value) -> Value:
    return where(a != a, a, where(a < b, a, b))
