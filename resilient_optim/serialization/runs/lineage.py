"""A checkpoint's place in its run's history. The step is not enough, since a run may roll back."""

from __future__ import annotations

import os
from collections.abc import Container
from typing import Any, NamedTuple

from ...schema.records import count, expect

RUN = "run"
"""The key of a `Lineage` in a checkpoint's metadata."""


class Lineage(NamedTuple):
    """A branch is what one manager saved, at rising steps, after it started or resumed."""

    root: str
    """The first branch of this history: the one that did not resume from a checkpoint."""
    branch: str
    forks: dict[str, int]
    """For each branch that this one descends from, the last step that it inherits."""
    sequence: int = 0
    """The order of writing: higher than that of every checkpoint that the run had then."""

    @classmethod
    def from_json(cls, data: Any) -> Lineage:
        forks = {branch: count(step) for branch, step in data["forks"].items()}
        root, branch = expect(data["root"], str), expect(data["branch"], str)
        return cls(root, branch, forks, count(data["sequence"]))

    @classmethod
    def start(cls) -> Lineage:
        branch = os.urandom(6).hex()
        return cls(branch, branch, {})

    def fork(self, step: int) -> Lineage:
        """A new branch that inherits this history up to `step`."""
        forks = {b: min(last, step) for b, last in (self.forks | {self.branch: step}).items()}
        return Lineage(self.root, os.urandom(6).hex(), forks if step >= 0 else {})

    def includes(self, other: Lineage, step: int) -> bool:
        """Whether the checkpoint that `other` saved at `step` is part of this history."""
        return other.branch == self.branch or step <= self.forks.get(other.branch, -1)

    def at(self, sequence: int, branches: Container[str]) -> Lineage:
        """The lineage of the next checkpoint. Deleted branches are dropped, to bound its size."""
        forks = {branch: last for branch, last in self.forks.items() if branch in branches}
        return self._replace(forks=forks, sequence=sequence)


UNMANAGED = Lineage("", "", {})
"""The lineage of checkpoints that no manager wrote. They are ordered by step."""
