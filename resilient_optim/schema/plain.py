"""Portable values, and their lossless encoding as JSON.

A portable value is built from None, bool, int, float, complex, str, bytes, the standard
collections, `TensorRef`, `Scalar` and `Tagged`. `tensors.portable` converts to and from them.
"""

from __future__ import annotations

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from .snapshot import TensorRef


@dataclass(frozen=True)
class Scalar:
    """A hyperparameter that was a one-element tensor, readable without torch."""

    value: float
    dtype: str
    ndim: int = 0


@dataclass(frozen=True)
class Tagged:
    """A torch or NumPy object, such as a dtype or an array, represented by portable values."""

    kind: str
    payload: Any


SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
MAPPINGS: dict[str, type] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_TAGS = {kind: tag for tag, kind in (SEQUENCES | MAPPINGS).items()}


def to_json(value: Any, put: Callable[[TensorRef], str]) -> Any:
    """Encode a portable value as strict JSON. `put` stores a tensor and returns its key."""
    spell = partial(to_json, put=put)  # a closure that called itself would keep `put` alive
    kind = type(value)
    if kind is float and not math.isfinite(value):
        return {"$": "float", "v": repr(value)}
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return [spell(member) for member in value]
    if kind is dict and all(type(key) is str and key != "$" for key in value):
        return {key: spell(member) for key, member in value.items()}
    if kind in MAPPINGS.values():
        return {"$": _TAGS[kind], "v": [[spell(k), spell(v)] for k, v in value.items()]}
    if kind in _TAGS:
        return {"$": _TAGS[kind], "v": [spell(member) for member in value]}
    if kind is deque:
        return {"$": "deque", "v": [spell(list(value)), value.maxlen]}
    if kind is bytes:
        return {"$": "bytes", "v": value.hex()}
    if kind is complex:
        return {"$": "complex", "v": spell([value.real, value.imag])}
    if kind is Scalar:
        return {"$": "scalar", "v": spell([value.value, value.dtype, value.ndim])}
    if kind is Tagged:
        return {"$": "tagged", "v": [value.kind, spell(value.payload)]}
    if isinstance(value, TensorRef):
        return {"$": "tensor", "v": put(value)}
    raise TypeError(f"{kind.__name__} is not a portable value")


def from_json(data: Any, get: Callable[[str], TensorRef]) -> Any:
    """Undo `to_json`. Malformed input raises ValueError, TypeError or KeyError."""
    builders: dict[str, Callable[[Any], Any]] = {
        **SEQUENCES,
        "dict": dict,
        "ordered": OrderedDict,
        "counter": lambda pairs: Counter(dict(pairs)),
        "float": float,
        "deque": lambda v: deque(*v),
        "bytes": bytes.fromhex,
        "complex": lambda v: complex(*v),
        "scalar": lambda v: Scalar(*v),
        "tagged": lambda v: Tagged(*v),
        "tensor": get,
    }

    def read(item: Any) -> Any:
        if isinstance(item, list):
            return [read(member) for member in item]
        if not isinstance(item, dict):
            return item
        if "$" in item:
            return builders[item["$"]](read(item["v"]))
        return {key: read(member) for key, member in item.items()}

    return read(data)


def simplify(value: Any) -> Any:
    """A portable value as untagged JSON, to show or to compare. Tuples become lists."""
    if isinstance(value, Scalar):
        return simplify(value.value)
    if isinstance(value, Tagged):
        return simplify(value.payload)
    if isinstance(value, TensorRef):
        return f"tensor{list(value.shape)}"
    if isinstance(value, dict):
        return {str(key): simplify(member) for key, member in value.items()}
    if isinstance(value, list | tuple | deque):
        return [simplify(member) for member in value]
    if isinstance(value, set | frozenset):
        return sorted((simplify(member) for member in value), key=repr)
    if isinstance(value, bytes | complex) or (
        isinstance(value, float) and not math.isfinite(value)
    ):
        return repr(value)
    return value
