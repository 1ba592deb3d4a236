"""What a load or a migration did with every piece of state."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from ..schema.errors import ResilientOptimWarning
from ..schema.text import fold_names, format_table, printable, split_indices
from .names import stack_position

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
    lost: list[str] = field(default_factory=list)
    """The saved names whose state or trained weights the load did not carry over in full."""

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
            "lost": list(self.lost),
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
    """A row for all that was not simply kept. A whole layer, or a range of them, takes one row."""
    rows, sources = [], defaultdict(list)
    for name, entry in _by_layer(entries).items():
        if entry.action != "kept" or not entry.verified:
            moved = entry.source not in (None, name) and entry.action not in ("kept", "dropped")
            key = (
                entry.action,
                entry.detail,
                entry.verified,
                _shift(name, entry.source) if moved else None,
            )
            rows.append((name, key))
            sources[split_indices(name)[0], key].append((entry.source or "", 0))
    cells = []
    for (name, _, key), names in zip(fold_names(rows), sources.values(), strict=True):
        action, detail, verified, shift = key
        origin = "" if shift is None else f"from {fold_names(names)[0][0]}"
        remarks = filter(None, (origin, detail, "" if verified else "unverified"))
        cells.append((name, action, "; ".join(remarks)))
    table = format_table((title, "action", "detail"), cells)
    return [f"  {line}" for line in table.split("\n")] if cells else []


def _shift(name: str, source: str | None) -> tuple[object, ...]:
    """How a name differs from its source, in a way that is equal across a shifted stack."""
    (_, new), (text, old) = split_indices(name), split_indices(source or "")
    return (
        (text, *(a - b for a, b in zip(new, old, strict=True)))
        if len(new) == len(old)
        else (source,)
    )


def _by_layer(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Put `layers.3.*` for the entries of a numbered layer, if one thing happened to them all."""

    def as_layer(name: str, entry: Entry) -> tuple[str, Entry]:
        position = stack_position(name.removesuffix(" (saved)"))
        if (
            position is None
            or not position[2]
            or not (entry.source or position[2]).endswith(position[2])
        ):
            return name, entry
        source = entry.source and entry.source.removesuffix(position[2]) + ".*"
        return name.replace(f"{position[1]}{position[2]}", f"{position[1]}.*"), replace(
            entry, source=source
        )

    layers = defaultdict(list)
    for name, entry in entries.items():
        layer, outcome = as_layer(name, entry)
        layers[layer].append(outcome)
    alike = {layer for layer, all_of in layers.items() if len(all_of) > 1 and len(set(all_of)) == 1}
    pairs = ((item, as_layer(*item)) for item in entries.items())
    return dict(layer if layer[0] in alike else item for item, layer in pairs)
