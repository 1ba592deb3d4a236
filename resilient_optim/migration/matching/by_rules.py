"""Match tensors as the user's `Rules` say."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator, Mapping

from ...schema.errors import MismatchError
from ...schema.snapshot import Weight
from ..rules import Pattern, Rules
from .links import Link, Matching


def spellings(weights: Mapping[str, Weight]) -> dict[str, str]:
    """Map every name, tied ones too, to the name that its tensor is listed under."""
    aliases = {alias: name for name, weight in weights.items() for alias in weight.aliases}
    return aliases | {name: name for name in weights}


def closest(name: str, names: Iterable[str]) -> str:
    found = difflib.get_close_matches(name, list(names), 1)
    return f"; the closest is {found[0]}" if found else ""


def refuse_rules(problems: list[str]) -> None:
    if problems:
        raise MismatchError("The rules do not fit.", problems, "Nothing was changed.")


class Side:
    """The saved or the live names, for rules to select from. Errors are added to `problems`."""

    def __init__(self, weights: Mapping[str, Weight], title: str, problems: list[str]) -> None:
        self._names, self._title, self._problems = spellings(weights), title, problems

    def select(self, kind: str, pattern: Pattern) -> Iterator[tuple[str, str]]:
        """Each tensor that the pattern matches: the name that matched, and its listed name."""
        found = {name: text for text, name in self._names.items() if pattern.matches(text)}
        if not found:
            hint = closest(pattern.text, self._names)
            self._problems.append(f"{kind} {pattern.text!r} matches no {self._title}{hint}")
        return ((text, name) for name, text in found.items())

    def names(self, kind: str, patterns: Iterable[str]) -> set[str]:
        return {name for text in patterns for _, name in self.select(kind, Pattern(text))}

    def find(self, kind: str, texts: Iterable[str]) -> tuple[str, ...]:
        """The listed names for exact spellings, or nothing if one is missing."""
        texts = list(texts)
        for text in texts:
            if text not in self._names:
                hint = closest(text, self._names) if len(self._problems) < 10 else ""
                self._problems.append(f"{kind} leads to {text}, which is no {self._title}{hint}")
                return ()
        return tuple(self._names[text] for text in texts)


def sides(matching: Matching, problems: list[str]) -> tuple[Side, Side]:
    return (
        Side(matching.saved, "saved name", problems),
        Side(matching.live, "name in the model", problems),
    )


def follow_rules(matching: Matching, rules: Rules) -> None:
    problems: list[str] = []
    saved, live = sides(matching, problems)
    ruled: dict[str, Link] = {}

    def link(target: str, new: Link) -> None:
        old = ruled.setdefault(target, new)
        if old.sources != new.sources:
            problems.append(f"{target} has two sources: {old.source} and {new.source}")
        if clash := matching.dropped.intersection(new.sources):
            problems.append(f"{min(clash)} is dropped by one rule and used by another")
        if not new.copy:
            matching.reserved.update(new.sources)

    matching.dropped = saved.names("drop", rules.drop)
    matching.reserved |= matching.dropped
    outgoing = [("rename", text, [new]) for text, new in rules.rename.items()]
    outgoing += [("split", text, list(new)) for text, new in rules.split.items()]
    for kind, text, replacements in outgoing:
        pattern = Pattern(text)
        for spelling, source in saved.select(kind, pattern):
            if source in matching.dropped:
                continue
            targets = live.find(kind, (pattern.rewrite(spelling, new) for new in replacements))
            for position, target in enumerate(targets):
                section = (position, targets) if kind == "split" else None
                link(target, Link((source,), "rule", True, section))

    incoming = [("copy_from", text, [old]) for text, old in rules.copy_from.items()]
    incoming += [("fuse", text, list(old)) for text, old in rules.fuse.items()]
    for kind, text, replacements in incoming:
        pattern = Pattern(text)
        for spelling, target in live.select(kind, pattern):
            if sources := saved.find(
                kind, (pattern.rewrite(spelling, old) for old in replacements)
            ):
                link(target, Link(sources, "rule", True, copy=kind == "copy_from"))
    refuse_rules(problems)
    matching.links = {
        target: link
        for target, link in matching.links.items()
        if link.source not in matching.reserved
    } | ruled


def check_displaced(matching: Matching) -> None:
    """Refuse a rename onto a name whose own saved tensor is neither used nor dropped."""
    claimed = matching.taken() | matching.dropped
    refuse_rules(
        [
            f"{target} has two sources: {link.source} and its own saved state. Drop or rename that"
            for target, link in matching.links.items()
            if link.basis == "rule" and not link.copy
            if target in matching.saved and target not in claimed
        ]
    )
