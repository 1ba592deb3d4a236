"""The inputs and results of matching: which saved tensors each live tensor comes from."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ...schema.adapters import AdaptedWeight
from ...schema.snapshot import Weight
from .similarity import Likeness

Basis = Literal["name", "adapter", "weights", "neighbours", "rule", "untied", "identity", "hook"]
"""Why two tensors match. `"identity"` is the same live object; `"name"` ignores wrappers;
`"hook"` is a rename that the model's own `load_state_dict` makes."""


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
    saved_adapters: list[AdaptedWeight] = field(default_factory=list)
    live_adapters: list[AdaptedWeight] = field(default_factory=list)
    named: dict[str, Link] = field(default_factory=dict)
    """What the adapters say of their tensors, which counts as a match by name."""
    unnamed: set[str] = field(default_factory=set)
    """Saved tensors that the adapters show nothing to continue, unless a rule says so."""
    links: dict[str, Link] = field(default_factory=dict)
    dropped: set[str] = field(default_factory=set)
    """Saved names that a rule drops."""
    reserved: set[str] = field(default_factory=set)
    """Saved names that a rule uses or drops, which automatic matching skips."""
    ambiguous: set[str] = field(default_factory=set)
    hooked: Mapping[str, str] = field(default_factory=dict)
    """The saved name that the model's `load_state_dict` would put under each other name."""
    likeness: dict[tuple[str, str], Likeness] = field(default_factory=dict)
    """Of the samples of a live and a saved tensor, for the pairs that were compared."""
    holds_weights: bool = False
    """Most trained tensors are in the model with exactly their saved values."""
    is_related: bool = False
    """Some tensor is in the model with nearly its saved values."""
    is_new: bool = False
    """Some kind of tensor that was trained is constant in every layer, as it is at the start."""
    kept_places: bool = False
    """All that was recognised has its old place in the order of declaration, as with one seed."""
    is_live: bool = False
    """The saved side is the live optimizer, as in `rebind`, and not a checkpoint."""
    suspects: Collection[str] = ()
    """Saved tensors to compare whole, whatever their samples show."""

    def taken(self) -> set[str]:
        return {source for link in self.links.values() for source in link.sources}
