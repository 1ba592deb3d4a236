"""`Rules`: what the user knows about an edit that the names and weights do not show."""

from __future__ import annotations

import difflib
import json
import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from ..schema.errors import InvalidArgumentError

_REGEX_MARKS = re.compile(r"[\\()^$\[\]|+?]")


class Pattern:
    """A parameter's name, a module's name, a glob with `*`, or a regular expression.

    It is a regular expression if it has any of `\\ ( ) ^ $ [ ] | + ?`, and is then searched for.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.is_regex = bool(_REGEX_MARKS.search(text))
        glob = "(.*?)".join(map(re.escape, text.removesuffix(".").split("*")))
        try:
            self._regex = re.compile(text if self.is_regex else f"^{glob}(?P<rest>\\..+)?$")
        except re.error as error:
            raise InvalidArgumentError(f"The pattern {text!r} is malformed: {error}.") from None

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
                raise InvalidArgumentError(f"{kind} must map patterns to values, not be {given!r}.")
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
                close = difflib.get_close_matches(str(key).lower(), known, 1)
                hint = f"Did you mean {close[0]!r}?" if close else f"Known: {', '.join(known)}."
                raise InvalidArgumentError(f"There is no rule called {key!r}. {hint}")
        data = dict(data)
        if isinstance(data.get("vocabulary"), Mapping):
            data["vocabulary"] = {
                key: [base / side if isinstance(side, str) else side for side in _pair(pair, key)]
                for key, pair in data["vocabulary"].items()
            }
        return cls(**data)


def _name(value: Any, where: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InvalidArgumentError(f"{where}: {value!r} is not a name. In YAML, put it in quotes.")
    return value.strip()


def _names(value: Any, where: str) -> tuple[str, ...]:
    listed = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    return tuple(_name(v, where) for v in (value if listed else [] if value is None else [value]))


def _integers(values: Any, where: str) -> tuple[int, ...]:
    try:
        values = values.tolist() if hasattr(values, "tolist") else values
        if not any(isinstance(value, bool) for value in values):
            return tuple(-1 if value is None else operator.index(value) for value in values)
    except TypeError:
        pass
    raise InvalidArgumentError(f"{where} needs a list of whole numbers, not {values!r:.60}.")


def _axis(value: Any, where: str) -> int:
    if not re.fullmatch(r"-?\d+", str(value)):
        raise InvalidArgumentError(f"{where}: {value!r} is not the number of an axis.")
    return int(value)


def _index_maps(value: Any, where: str) -> dict[int, tuple[int, ...]]:
    if not isinstance(value, Mapping):
        raise InvalidArgumentError(
            f"{where} needs an axis and its indices, as in {{0: [2, 0, -1]}}."
        )
    return {_axis(axis, where): _integers(indices, where) for axis, indices in value.items()}


def _sections(value: Any, where: str) -> Sections:
    value = value._asdict() if isinstance(value, Sections) else value
    if isinstance(value, Mapping) and {"old", "new"} <= set(value) <= {"axis", "old", "new"}:
        old, new = _integers(value["old"], where), _integers(value["new"], where)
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
    if isinstance(source, list | tuple) and len(set(source)) == len(source):
        return {token: index for index, token in enumerate(source)}
    if isinstance(source, Mapping) and min(_integers(list(source.values()), where), default=0) >= 0:
        return dict(source)
    raise InvalidArgumentError(
        f"{where} needs tokenizers, mappings from token to id, or lists of distinct tokens."
    )


def _read_vocabulary(path: Path, where: str) -> Any:
    if path.is_dir():
        files = [path / name for name in ("tokenizer.json", "vocab.json")]
        path = next((file for file in files if file.exists()), files[0])
    try:
        data = json.loads(path.read_bytes())
        if not (isinstance(data, dict) and isinstance(data.get("model"), dict)):
            added = path.with_name("added_tokens.json")
            beside = path.name == "vocab.json" and added.exists()
            return data | json.loads(added.read_bytes()) if beside else data
        vocab = data["model"]["vocab"]
        if isinstance(vocab, list):  # Unigram: [token, score], in the order of the ids
            vocab = {token: index for index, (token, _) in enumerate(vocab)}
        return vocab | {token["content"]: token["id"] for token in data.get("added_tokens", ())}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InvalidArgumentError(
            f"{where}: {path} is not a readable tokenizer.json or vocab.json ({error})."
        ) from None
