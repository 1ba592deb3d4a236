"""`Rules`: what the user knows about an edit that the names and weights do not show."""

from __future__ import annotations

import difflib
import json
import operator
import os
import re
import reprlib
import stat
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ..schema.errors import InvalidArgumentError

if sys.version_info >= (3, 11):
    from re import _parser as sre_parse  # type: ignore[attr-defined]
else:
    import sre_parse

MAX_NAME = 1000
"""Characters in a name or a pattern."""
MAX_RULES = 100_000
"""Rules of one kind, and names in one rule."""
MAX_AXES = 32
MAX_VOCABULARIES = 100
MAX_VOCABULARY_BYTES = 128 << 20
MAX_NUMBER = (1 << 31) - 1
MAX_LENGTH = 1 << 24
"""Entries in a list of numbers, and the sum of a rule's new sections."""
_MAX_WAYS = 1e7
_REGEX_MARKS = re.compile(r"[\\()^$\[\]|+?]")
_shown = reprlib.repr
"""A `repr` of bounded cost, whatever the value's size or nesting."""


class Pattern:
    """A parameter's name, a module's name, a glob with `*`, or a regular expression.

    It is a regular expression if it has any of `\\ ( ) ^ $ [ ] | + ?`, and is then searched for.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.is_regex = bool(_REGEX_MARKS.search(text))
        glob = "(.*?)".join(map(re.escape, text.removesuffix(".").split("*")))
        source = text if self.is_regex else f"^{glob}(?P<rest>\\..+)?$"
        try:
            self._regex = re.compile(source)
            slow = _ways(sre_parse.parse(source)) > _MAX_WAYS
        except (re.error, OverflowError, RecursionError) as error:
            raise InvalidArgumentError(f"The pattern {text!r} is malformed: {error}.") from None
        if slow:
            raise InvalidArgumentError(
                f"The pattern {text!r} could take for ever to match, since its repeats overlap. "
                r"Put a fixed character between them, as in (\w+\.)+."
            )

    def matches(self, name: str) -> bool:
        return name == self.text or bool(self._regex.search(name))

    def rewrite(self, name: str, replacement: str) -> str:
        """The name with the matched part replaced; each `*` repeats what the pattern's took."""
        if self.is_regex:
            try:
                return replacement if name == self.text else self._regex.sub(replacement, name, 1)
            except (re.error, IndexError) as error:
                raise InvalidArgumentError(f"Cannot apply {replacement!r}: {error}.") from None
        match = self._regex.search(name)
        assert match is not None
        *taken, rest = match.groups("")
        first, *texts = replacement.removesuffix(".").split("*")
        if len(texts) != len(taken):
            raise InvalidArgumentError(f"{self.text!r} and {replacement!r} need equally many *.")
        return first + "".join(a + b for a, b in zip(taken, texts, strict=True)) + rest


def _ungrouped(items: Any) -> list[tuple[str, Any]]:
    return [
        item
        for op, value in items
        for item in (_ungrouped(value[-1]) if op.name == "SUBPATTERN" else [(op.name, value)])
    ]


def _ways(parsed: Any, *, repeated: bool = False) -> float:
    """An estimate of the ways in which a parsed pattern can divide 30 characters among its parts.

    A repeat that a fixed character follows is taken to end in only one place.
    """
    items, ways = _ungrouped(parsed), 1.0
    following = [op for op, _ in items[1:] + items[:repeated]] + [""]
    for (op, value), after in zip(items, following, strict=False):
        if op == "BRANCH":
            firsts = [item for branch in value[1] for item in _ungrouped(branch)[:1]]
            distinct = {first for kind, first in firsts if kind == "LITERAL"}
            ways *= (max if len(distinct) == len(value[1]) else sum)(map(_ways, value[1]))
        elif op in ("MAX_REPEAT", "MIN_REPEAT"):
            least, most, body = value
            each = min(_ways(body, repeated=most > 1), 2 * _MAX_WAYS)
            ways *= each ** min(most, 30) * (1 if after == "LITERAL" else min(most - least + 1, 30))
        elif op.startswith("ASSERT"):
            ways *= _ways(value[1])
    return ways


class Sections(NamedTuple):
    """The sizes of a fused weight's sections along `axis`, before and after."""

    axis: int
    old: tuple[int, ...]
    new: tuple[int, ...]


@dataclass
class Rules:
    """Steers a migration; whatever no rule covers is planned automatically.

    Args:
        rename: saved pattern -> new name. All renames apply at once, so they can swap.
        drop: saved patterns whose state and weights are let go.
        reset: new patterns whose optimizer state starts afresh. Their weights still load.
        copy_from: new pattern -> saved name, which also keeps its own place.
        index_map: new pattern -> {axis: for each new index the old one, or -1 if it is new}.
        vocabulary: new pattern -> (old, new): tokenizers, token-to-id mappings, token lists, or
            paths of tokenizer folders or JSON files.
        transpose: new patterns of matrices that are stored the other way round now.
        split: saved pattern -> the new names that it is cut into, in order.
        fuse: new pattern -> the saved names that it joins, in order.
        sections: new pattern -> {"axis": 0, "old": [sizes], "new": [sizes]}: each section of a
            fused weight grows or shrinks at its own end.
    """

    rename: Mapping[str, str] = field(default_factory=dict)
    drop: Sequence[str] = ()
    reset: Sequence[str] = ()
    copy_from: Mapping[str, str] = field(default_factory=dict)
    index_map: Mapping[str, Mapping[int, Any]] = field(default_factory=dict)
    vocabulary: Mapping[str, Any] = field(default_factory=dict)
    transpose: Sequence[str] = ()
    split: Mapping[str, Sequence[str]] = field(default_factory=dict)
    fuse: Mapping[str, Sequence[str]] = field(default_factory=dict)
    sections: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for kind in ("drop", "reset", "transpose"):
            setattr(self, kind, _names(getattr(self, kind), kind))
        readers = {
            **dict.fromkeys(("rename", "copy_from"), _name),
            **dict.fromkeys(("split", "fuse"), _names),
            "index_map": _index_maps,
            "vocabulary": _vocabularies,
            "sections": _sections,
        }
        for kind, read in readers.items():
            given = getattr(self, kind) or {}
            if not isinstance(given, Mapping):
                raise InvalidArgumentError(
                    f"{kind} must map patterns to values, not be {_shown(given)}."
                )
            _at_most(MAX_VOCABULARIES if kind == "vocabulary" else MAX_RULES, given, kind, "rules")
            setattr(
                self, kind, {_name(k, kind): read(v, f"{kind} {k!r}") for k, v in given.items()}
            )

    @classmethod
    def from_dict(cls, data: Any, base: Path = Path()) -> Rules:
        """Rules from parsed YAML or JSON. Paths of tokenizers are taken relative to `base`."""
        known = [item.name for item in fields(cls)]
        if not isinstance(data, Mapping):
            raise InvalidArgumentError(f"Rules are a mapping with keys among: {', '.join(known)}.")
        for key in data:
            if key not in known:
                close = difflib.get_close_matches(str(key)[:40].lower(), known, 1)
                hint = f"Did you mean {close[0]!r}?" if close else f"Known: {', '.join(known)}."
                raise InvalidArgumentError(f"There is no rule called {_shown(key)}. {hint}")
        data = dict(data)
        if isinstance(data.get("vocabulary"), Mapping):
            data["vocabulary"] = {
                key: [base / side if isinstance(side, str) else side for side in _pair(pair, key)]
                for key, pair in data["vocabulary"].items()
            }
        return cls(**data)


def _at_most(limit: int, values: Iterable[Any], where: str, what: str) -> list[Any]:
    if len(listed := list(islice(values, limit + 1))) > limit:
        raise InvalidArgumentError(f"{where} has more than the limit of {limit:,} {what}.")
    return listed


def _name(value: Any, where: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InvalidArgumentError(
            f"{where}: {_shown(value)} is not a name. In YAML, put it in quotes."
        )
    _at_most(MAX_NAME, value, f"{where}: {_shown(value)}", "characters")
    return value.strip()


def _names(value: Any, where: str) -> tuple[str, ...]:
    listed = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    values = value if listed else [] if value is None else [value]
    return tuple(_name(v, where) for v in _at_most(MAX_RULES, values, where, "names"))


def _integers(values: Any, where: str) -> tuple[int, ...]:
    try:
        values = values[: MAX_LENGTH + 1].tolist() if hasattr(values, "tolist") else values
        listed = _at_most(MAX_LENGTH, values, where, "numbers")
        if not any(isinstance(value, bool) for value in listed):
            numbers = tuple(-1 if value is None else operator.index(value) for value in listed)
            if max(map(abs, numbers), default=0) > MAX_NUMBER:
                raise InvalidArgumentError(
                    f"{where} has a number beyond the limit of {MAX_NUMBER:,}."
                )
            return numbers
    except (TypeError, IndexError):
        pass
    raise InvalidArgumentError(f"{where} needs a list of whole numbers, not {_shown(values)}.")


def _axis(value: Any, where: str) -> int:
    if isinstance(value, str) and re.fullmatch(r"-?\d{1,9}", value):
        return int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InvalidArgumentError(f"{where}: {_shown(value)} is not the number of an axis.")
    return _integers([value], where)[0]


def _index_maps(value: Any, where: str) -> dict[int, tuple[int, ...]]:
    if not isinstance(value, Mapping):
        raise InvalidArgumentError(
            f"{where} needs an axis and its indices, as in {{0: [2, 0, -1]}}."
        )
    axes = _at_most(MAX_AXES, value, where, "axes")
    return {_axis(axis, where): _integers(value[axis], where) for axis in axes}


def _sections(value: Any, where: str) -> Sections:
    value = value._asdict() if isinstance(value, Sections) else value
    if isinstance(value, Mapping) and {"old", "new"} <= set(value) <= {"axis", "old", "new"}:
        old, new = _integers(value["old"], where), _integers(value["new"], where)
        if sum(new) > MAX_LENGTH:
            raise InvalidArgumentError(
                f"{where}: the new sizes add up to more than the limit of {MAX_LENGTH:,}."
            )
        if len(old) == len(new) and min(old + new, default=-1) >= 0:
            return Sections(_axis(value.get("axis", 0), where), old, new)
    raise InvalidArgumentError(f"{where} needs `axis`, and as many sizes in `old` as in `new`.")


def _pair(value: Any, where: str) -> tuple[Any, Any]:
    if isinstance(value, Mapping) and set(value) == {"old", "new"}:
        return value["old"], value["new"]
    if isinstance(value, list | tuple) and len(value) == 2:
        return value[0], value[1]
    raise InvalidArgumentError(f"{where} needs two tokenizers: the old one and the new one.")


def _vocabularies(value: Any, where: str) -> tuple[dict[Any, int], ...]:
    return tuple(_vocabulary(side, where) for side in _pair(value, where))


def _vocabulary(source: Any, where: str) -> dict[Any, int]:
    if isinstance(source, str | os.PathLike):
        source = _read_vocabulary(Path(source), where)
    elif hasattr(source, "get_vocab"):
        source = source.get_vocab()
    if isinstance(source, list | tuple):
        with suppress(TypeError):  # a token that is a list
            if len(ids := {token: index for index, token in enumerate(source)}) == len(source):
                return ids
    if isinstance(source, Mapping) and min(_integers(list(source.values()), where), default=0) >= 0:
        return dict(source)
    raise InvalidArgumentError(
        f"{where} needs tokenizers, mappings from token to id, or lists of distinct tokens."
    )


def _find(folder: Path, name: str) -> Path:
    """The file of that name, with its suffix in any case."""
    others = folder.glob(name.replace(".json", ".[jJ][sS][oO][nN]"))
    return max(others, default=folder / name)


def _read_json(path: Path) -> Any:
    if not stat.S_ISREG((status := path.stat()).st_mode):
        raise ValueError("it is no ordinary file")
    if status.st_size > MAX_VOCABULARY_BYTES:
        raise ValueError(f"{path.name} is larger than the limit of {MAX_VOCABULARY_BYTES:,} bytes")
    return json.loads(path.read_bytes())


def _read_vocabulary(path: Path, where: str) -> Any:
    try:
        if path.is_dir():
            files = [_find(path, name) for name in ("tokenizer.json", "vocab.json")]
            path = next((file for file in files if file.exists()), files[0])
        data = _read_json(path)
        if not (isinstance(data, dict) and isinstance(data.get("model"), dict)):
            added = _find(path.parent, "added_tokens.json")
            beside = path.name.lower() == "vocab.json" and added.exists()
            return data | _read_json(added) if beside else data
        vocab = data["model"]["vocab"]
        if isinstance(vocab, list):  # Unigram: [token, score], in the order of the ids
            vocab = {token: index for index, (token, _) in enumerate(vocab)}
        return vocab | {token["content"]: token["id"] for token in data.get("added_tokens", ())}
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InvalidArgumentError(
            f"{where}: {path} is not a readable tokenizer.json or vocab.json ({error})."
        ) from None
