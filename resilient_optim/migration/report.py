"""What a load or a migration did with every piece of state."""

from __future__ import annotations

import warnings
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from ..schema.errors import ResilientOptimWarning
from ..schema.text import fold_names, format_table, printable, split_indices

Action = Literal["kept", "renamed", "resized", "converted", "fresh", "parked", "dropped"]


@dataclass(frozen=True)
class Entry:
    """What became of one parameter.

    `source` is the saved name that it was matched with. `verified` is false where the match rests
    on a name or a position that the edit may have shifted.
    """

    action: Action
    source: str | None = None
    detail: str = ""
    verified: bool = True


@dataclass(frozen=True)
class Change:
    """A hyperparameter that differed, and which value is now in force."""

    where: str
    name: str
    saved: Any
    current: Any
    used: Literal["saved", "current"]


@dataclass(repr=False)
class Report:
    """`entries` covers optimizer state and `weights` the model's tensors, both by name.

    Something dropped is listed under its saved name, or as `name (saved)` if the model now has
    another tensor of that name. `extras` holds the plain data that was saved as extras.
    """

    step: int = 0
    source: str = ""
    entries: dict[str, Entry] = field(default_factory=dict)
    weights: dict[str, Entry] = field(default_factory=dict)
    hyperparameters: list[Change] = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def counts(self) -> dict[str, int]:
        return dict(Counter(entry.action for entry in self.entries.values()))

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON data. Extras are listed by name."""
        return {
            "step": self.step,
            "source": self.source,
            "entries": {name: asdict(entry) for name, entry in self.entries.items()},
            "weights": {name: asdict(entry) for name, entry in self.weights.items()},
            "hyperparameters": [asdict(change) for change in self.hyperparameters],
            "extras": list(self.extras),
            "notes": list(self.notes),
            "warnings": list(self.warnings),
        }

    def emit_warnings(self, stacklevel: int = 3) -> None:
        for text in self.warnings:
            warnings.warn(printable(text), ResilientOptimWarning, stacklevel=stacklevel)

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {action}" for action, count in self.counts().items())
        head = f"Step {self.step}{f' from {self.source}' if self.source else ''}"
        lines = [printable(f"{head}: {counts or 'no optimizer state'}.")]
        others = {name: entry for name, entry in self.weights.items() if name not in self.entries}
        lines += _table("parameter", self.entries) + _table("other weight", others)
        remarks = [
            f"{c.where}: {c.name} was {c.saved} when saved and {c.current} here; using {c.used}."
            for c in self.hyperparameters
        ]
        remarks += self.notes + [f"Warning: {text}" for text in self.warnings]
        return "\n".join(lines + [printable(remark) for remark in remarks])

    __repr__ = __str__


def _table(title: str, entries: dict[str, Entry]) -> list[str]:
    """Everything but what was simply kept, with repeated layers folded."""
    rows = [
        (name, (entry.action, _origin(name, entry), entry.detail, entry.verified))
        for name, entry in entries.items()
        if entry.action != "kept" or not entry.verified
    ]
    cells = [
        (name, action, "; ".join(filter(None, (origin, detail, "" if verified else "unverified"))))
        for name, _, (action, origin, detail, verified) in fold_names(rows)
    ]
    table = format_table((title, "action", "detail"), cells)
    return [f"  {line}" for line in table.split("\n")] if cells else []


def _origin(name: str, entry: Entry) -> str:
    """Where the state came from, in words that are the same for a whole shifted stack."""
    if entry.source in (None, name) or entry.action in ("kept", "dropped"):
        return ""
    (text, new), (saved_text, old) = split_indices(name), split_indices(entry.source)
    if text == saved_text and new[1:] == old[1:]:
        return f"from index {old[0] - new[0]:+d}"
    return f"from {entry.source}"
