"""What matching works on, and what it finds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from ...schema.snapshot import Weight

Basis = Literal["name", "adapter", "weights", "neighbours", "rule", "untied", "same"]
"""Why two tensors were matched. `"same"` is one live object; `"name"` allows for wrappers."""


@dataclass
class Link:
    """The saved tensors that one of the model's tensors continues: several if it fuses them.

    `section` is (its position, all the parts' names) if it is one part of a split. `confirmed`
    says that the weights or the user vouch for the match. A `copy` is not the source's only heir.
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
    saved: Mapping[str, Weight]
    live: Mapping[str, Weight]
    trained: frozenset[str]
    """The saved names that have optimizer state."""
    links: dict[str, Link] = field(default_factory=dict)
    dropped: set[str] = field(default_factory=set)
    """Saved names that a rule lets go."""
    reserved: set[str] = field(default_factory=set)
    """Saved names that a rule has spoken for, which automatic matching leaves alone."""
    ambiguous: set[str] = field(default_factory=set)
    holds_weights: bool = False
    """Whether the model was seen to hold weights that the saved run had trained."""
    is_live: bool = False
    """The saved side is the optimizer as it is now, and no checkpoint."""

    def taken(self) -> set[str]:
        return {source for link in self.links.values() for source in link.sources}
