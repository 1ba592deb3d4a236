"""Format text for terminals. Control characters in names from a checkpoint are escaped."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

Row = TypeVar("Row", bound=Hashable)
_INDEX = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,8})(?![^.])")


def printable(text: str) -> str:
    """Escape control characters, so that a terminal shows them instead of acting on them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.0f} B" if unit == "B" else f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(items: Iterable[object], most: int = 3) -> str:
    """The first items, and a count of the rest: `a, b, c and 7 more`."""
    listed = list(map(str, items))
    more = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]], right: str = "") -> str:
    """Align columns. `right` lists, space-separated, the headings to align on the right."""
    cells = [list(header), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(len(row[i]) for row in cells) for i in range(len(header))]
    aligns = [str.rjust if title in right.split() else str.ljust for title in header]
    return "\n".join(
        "  ".join(
            align(cell, width) for align, cell, width in zip(aligns, row, widths, strict=True)
        ).rstrip()
        for row in cells
    )


def split_indices(name: str) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """Split `layers.3.weight` into its text, `("layers.", ".weight")`, and its indices, `(3,)`."""
    pieces = _INDEX.split(name)
    return tuple(pieces[::2]), tuple(map(int, pieces[1::2]))


def fold_names(rows: Iterable[tuple[str, Row]]) -> list[tuple[str, int, Row]]:
    """Fold equal rows whose names differ only in their indices: `layers.{0-11}.weight`.

    Returns (folded name, number of names, row), in order of first appearance.
    """
    folds: dict[tuple[tuple[str, ...], Row], list[tuple[int, ...]]] = {}
    for name, row in rows:
        text, indices = split_indices(name)
        folds.setdefault((text, row), []).append(indices)
    folded = []
    for (text, row), members in folds.items():
        spans = [_spans(sorted(set(column))) for column in zip(*members, strict=True)]
        name = "".join(a + b for a, b in zip(text, [*spans, ""], strict=True))
        folded.append((name, len(members), row))
    return folded


def _spans(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return str(numbers[0])
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    words = [str(low) if low == high else f"{low}-{high}" for low, high in runs]
    return "{" + ",".join(words if len(words) <= 6 else [*words[:3], "...", words[-1]]) + "}"
