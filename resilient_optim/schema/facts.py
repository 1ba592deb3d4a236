"""`Facts`: what an optimizer declares of itself as a whole. A checkpoint stores them."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from .records import count, expect

UNDECLARED = "undeclared:"
"""How the family of a class with no declaration begins."""
SCALINGS = ("sqrt", "cbrt", "sign", "norm")


@dataclass(frozen=True)
class Facts:
    """The defaults promise nothing. `declare` documents the fields that a user may set."""

    moments: tuple[int, ...] = ()
    scaling: str = "sqrt"
    derivable: bool = True
    progress: tuple[str, ...] = ()
    per_group: tuple[str, ...] = ()
    counter: str = ""
    flat: tuple[str, ...] = ()
    train_mode: str = ""
    joint: bool = False
    wrappers: tuple[str, ...] = ()
    """The classes of the optimizers that wrap this one, or that this one holds."""

    def to_json(self) -> dict[str, Any]:
        return {f.name: v for f in fields(self) if (v := getattr(self, f.name)) != f.default}

    @classmethod
    def from_json(cls, data: Any) -> Facts:
        known: dict[str, Any] = {}
        for f in (f for f in fields(cls) if f.name in expect(data, dict)):
            if isinstance(f.default, tuple):
                members = data[f.name]
                check = count if f.name == "moments" else lambda member: expect(member, str)
                known[f.name] = tuple(map(check, members))
            else:
                known[f.name] = expect(data[f.name], type(f.default))
        return cls(**known)
