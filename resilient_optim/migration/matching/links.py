"""The inputs and results of matching: which saved tensors each live tensor comes from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from ...schema.snapshot import Weight

Basis = Literal["name", "adapter", "weights", "neighbours", "rule", "untied", "identity"]
"""Why two tensors match. `"identity"` is the same live object; `"name"` ignores wrappers."""


@dataclass
class Link:
    """The saved tensors that one of the model's tensors comes from: several if it fuses them.

    `section` is (its position, all the parts' names) if it is one part of a split. `confirmed`
    means that the weights or a rule support the match. `copy` means that another tensor has the
    same source, and is the original.
    """

    sources: tuple[str, ...]
    basis: Basis
    confirmed: bool = False
    section: tuple[int, tuple[str, ...]] | None = None
    copy: bool = False

    @property
    def source(self) -> str:
        return self.sources[0]


@dataclass
class Matching:
    """Both sides' tensors by name, and the links found so far, by live name."""

    saved: Mapping[str, Weight]
    live: Mapping[str, Weight]
    trained: frozenset[str]
    """The saved names that have optimizer state."""
    links: dict[str, Link] = field(default_factory=dict)
    dropped: set[str] = field(default_factory=set)
    """Saved names that a rule drops."""
    reserved: set[str] = field(default_factory=set)
    """Saved names that a rule uses or drops, which automatic matching skips."""
    ambiguous: set[str] = field(default_factory=set)
    holds_weights: bool = False
    """Whether some live tensor has the values of a saved one that was trained."""
    is_live: bool = False
    """The saved side is the live optimizer, as in `rebind`, and not a checkpoint."""

    def taken(self) -> set[str]:
        return {source for link in self.links.values() for source in link.sources}
