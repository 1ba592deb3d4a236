"""`AdaptedWeight`: what one adapter does to one weight of a model."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

from .records import count, expect, shape_from_json
from .slots import Shape

FACTORS = (("up", "down", "mid"), ("w1_a", "w1_b", "t1"), ("w2_a", "w2_b", "t2"))
"""The roles that multiply to a matrix of low rank: left, right, and a Tucker core if any."""
UNEQUAL_RANKS = "factors of unequal ranks"
"""The `variant` of a grouped convolution's adapter, among others."""


@dataclass(frozen=True)
class AdaptedWeight:
    """By `kind`, the weight W becomes:

    - `"lora"`: W + scale * up @ down; with a `magnitude` (DoRA), that at the given norms
    - `"loha"`, `"lokr"`: W + scale * the elementwise or Kronecker product of w1 and w2
    - `"bias"`: W + scale * up, for the bias of an up factor
    - `"tokens"`: W with `rows` in place of its rows at `indices`
    - `"copy"`: `copy`
    - `"other"`: unknown
    """

    kind: str
    module: str
    """The module that holds the adapter's tensors."""
    tensors: dict[str, str]
    """Their names in the snapshot, by role."""
    name: str = ""
    """PEFT's name for the adapter. The layout of kohya has none."""
    target: str | None = None
    """The weight's name in the model without adapters. None if that is not known."""
    base: str | None = None
    """The weight's name in the snapshot. None if it is not there."""
    shape: Shape | None = None
    fingerprint: str = ""
    """Of a weight that is not in the snapshot."""
    rank: int | None = None
    alpha: float | None = None
    scale: float | None = None
    """None if it is not known."""
    transposed: bool = False
    """The weight's inputs come before its outputs, as in an embedding."""
    experts: int = 0
    """The length of a stack of matrices, each with factors of its own. Along the rank axis, `down`
    has them one after another, and `up` has them interleaved."""
    indices: tuple[int, ...] = ()
    variant: str = ""
    """Names a method that uses these tensors in some other way than the formula above."""
    active: bool = True
    merged: bool = False
    """The base weight contains the adapter already."""

    def rank_axes(self) -> dict[str, tuple[int, ...]]:
        """By role, the axes whose length is the rank."""
        axes: dict[str, tuple[int, ...]] = {}
        for left, right, core in FACTORS if self.kind != "bias" else ():
            flipped = core in self.tensors and core != "mid"
            axes |= {left: (0 if flipped else 1,), right: (0,), core: (0, 1)}
        return {role: held for role, held in axes.items() if role in self.tensors}

    @property
    def scaled(self) -> str | None:
        """The role of the tensor that can make up for another scale."""
        return next((role for role in ("up", "w2_a", "w2") if role in self.tensors), None)

    def renamed(self, new: Callable[[str], str]) -> AdaptedWeight:
        return replace(
            self,
            module=new(self.module),
            tensors={role: new(name) for role, name in self.tensors.items()},
            target=self.target and new(self.target),
            base=self.base and new(self.base),
        )

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value != _DEFAULTS[key]}

    @classmethod
    def from_json(cls, data: Any) -> AdaptedWeight:
        """Raises one of `MALFORMED`. Keys that it does not know are ignored."""
        return cls(**{key: read(data[key]) for key, read in _READERS.items() if key in data})


_DEFAULTS = {field.name: field.default for field in fields(AdaptedWeight)}


def _number(value: Any) -> float:
    if type(value) not in (int, float) or not math.isfinite(value):
        raise ValueError(f"expected a number, found {value!r:.40}")
    return float(value)


def _text(value: Any) -> str:
    return expect(value, str)


_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("kind", "module", "name", "target", "base", "fingerprint", "variant"), _text),
    **dict.fromkeys(("transposed", "active", "merged"), lambda value: expect(value, bool)),
    **dict.fromkeys(("rank", "experts"), count),
    **dict.fromkeys(("alpha", "scale"), _number),
    "tensors": lambda names: {role: _text(name) for role, name in names.items()},
    "shape": shape_from_json,
    "indices": lambda indices: tuple(map(count, expect(indices, list))),
}
