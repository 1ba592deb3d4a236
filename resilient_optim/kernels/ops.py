"""What a rule may use besides arithmetic, comparisons and `abs`. All of them pass NaN on."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .expr import Expr

Value = Any
"""Inside a rule: a tensor, a number or a traced expression, depending on the backend."""


def _traced(*values: Value) -> bool:
    return any(isinstance(value, Expr) for value in values)


def sqrt(x: Value) -> Value:
    if _traced(x):
        return Expr.of("sqrt", x)
    return x.sqrt() if isinstance(x, Tensor) else math.sqrt(x)


def cbrt(x: Value) -> Value:
    """The cube root of a value that is not negative."""
    return Expr.of("cbrt", x) if _traced(x) else x ** (1 / 3)


def where(condition: Value, yes: Value, no: Value) -> Value:
    if isinstance(condition, bool):
        return yes if condition else no
    if _traced(condition):
        return Expr.of("where", condition, yes, no)
    return torch.where(condition, yes, no)


def sign(x: Value) -> Value:
    return where(x > 0, 1.0, where(x < 0, -1.0, x))


def maximum(a: Value, b: Value) -> Value:
    return where((a > b) | (a != a), a, b)


def minimum(a: Value, b: Value) -> Value:
    return where((a < b) | (a != a), a, b)
