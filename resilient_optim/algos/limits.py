"""Range checks for hyperparameters, declared as data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..schema.errors import InvalidArgumentError

Limits = Mapping[str, str | tuple[Any, ...]]
"""Per option: its choices, or an interval such as "[0, 1)", "int [1, inf)" or "pair [0, 1)"."""

BOOLEAN = (True, False)
NOT_NEGATIVE = "[0, inf)"
POSITIVE = "(0, inf)"
FRACTION = "[0, 1)"
COUNT = "int [1, inf)"
BETAS = "pair [0, 1)"


def check_limits(owner: str, group: Mapping[str, Any], limits: Limits) -> None:
    for name, limit in limits.items():
        if name not in group:
            continue
        value = group[name]
        if isinstance(limit, tuple):
            fits, wanted = value in limit, "one of " + ", ".join(map(repr, limit))
        else:
            kind, _, interval = limit.partition(" ") if limit[0].isalpha() else ("", "", limit)
            fits = _fits(value, kind, interval)
            noun = {"": "a number", "int": "an integer", "pair": "two numbers"}[kind]
            wanted = f"{noun} in {interval}"
        if not fits:
            raise InvalidArgumentError(f"{owner}: {name} must be {wanted}, not {value!r}.")


def _fits(value: Any, kind: str, interval: str) -> bool:
    if kind == "pair":
        sized = isinstance(value, Sequence) or getattr(value, "ndim", 0) == 1
        return sized and len(value) == 2 and all(_fits(member, "", interval) for member in value)
    if isinstance(value, bool) or not hasattr(value, "__index__" if kind else "__float__"):
        return False
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        return False
    low, high = map(float, interval[1:-1].split(","))
    above = number >= low if interval[0] == "[" else number > low
    return above and (number <= high if interval[-1] == "]" else number < high)
