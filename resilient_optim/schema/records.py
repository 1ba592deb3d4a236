"""Slot declarations as JSON, and validation of JSON that was read from a file."""

from __future__ import annotations

import math
from typing import Any, TypeVar

from .slots import Fill, ResolvedSlot, Role, Shape, Storage

T = TypeVar("T")

MAX_AXES = 32
MAX_ELEMENTS = 1 << 48
MALFORMED = (
    ValueError,
    TypeError,
    KeyError,
    IndexError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)
"""What reading a document of the wrong structure raises."""


def expect(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def count(value: Any, limit: int = 1 << 62) -> int:
    if type(value) is not int or not 0 <= value <= limit:
        raise ValueError(f"expected a whole number up to {limit}, found {value!r:.40}")
    return value


def shape_from_json(data: Any) -> Shape:
    shape = tuple(map(count, expect(data, list)))
    if len(shape) > MAX_AXES or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ValueError(f"the shape {shape!r:.60} is absurd")
    return shape


def slot_to_json(slot: ResolvedSlot) -> dict[str, Any]:
    storage = slot.storage
    return {
        "role": slot.role.value,
        "power": slot.power,
        "decay": slot.decay,
        "bias_corrected": slot.bias_corrected,
        "axes": slot.axes,
        "shape": slot.shape,
        "init": slot.init,
        "fill": slot.fill.value,
        # As text, since a bound may be infinite.
        "bounds": slot.bounds and [repr(float(bound)) for bound in slot.bounds],
        "container": {
            "kind": storage.kind,
            "dtype": storage.dtype,
            "options": dict(storage.options),
        },
        "pinned": slot.pinned,
    } | ({} if slot.scale == 1 else {"scale": slot.scale})


def slot_from_json(data: Any) -> ResolvedSlot:
    shape, axes, container = shape_from_json(data["shape"]), data["axes"], data["container"]
    if axes != "opaque":
        axes = tuple(a if a is None else count(a, MAX_AXES) for a in expect(axes, list))
        if len(axes) != len(shape):
            raise ValueError("a slot's axes do not match its shape")
    options = tuple(
        (name, value if type(value) is str else count(value))
        for name, value in container["options"].items()
    )
    low, high = data["bounds"] or (0, 0)
    return ResolvedSlot(
        role=Role(data["role"]),
        power=count(data["power"], 16),
        decay=None if data["decay"] is None else float(data["decay"]),
        bias_corrected=expect(data["bias_corrected"], bool),
        axes=axes,
        shape=shape,
        init=float(data["init"]),
        fill=Fill(data["fill"]),
        bounds=(float(low), float(high)) if data["bounds"] else None,
        storage=Storage(expect(container["kind"], str), expect(container["dtype"], str), options),
        pinned=expect(data["pinned"], bool),
        scale=float(data.get("scale", 1)) or 1.0,
    )


class Declarations:
    """A table of the distinct declarations, so that repeated layers store theirs once."""

    def __init__(self) -> None:
        self._numbers: dict[ResolvedSlot, int] = {}

    def number(self, slot: ResolvedSlot) -> int:
        return self._numbers.setdefault(slot, len(self._numbers))

    def to_json(self) -> list[dict[str, Any]]:
        return [slot_to_json(slot) for slot in self._numbers]
