"""Read `Rules` from a hand-written YAML or JSON file."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from ..migration.rules import Rules
from ..schema.errors import InvalidArgumentError
from .store import open_store

_MAX_BYTES = 64 << 20

Migrate = bool | Rules | str | os.PathLike[str]


def _without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """Refuse a repeated key. Both parsers would keep the last one, and silently lose a rule."""
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} appears twice")
        mapping[key] = value
    return mapping


class _Loader(yaml.BaseLoader):
    """Reads every scalar as text: a module may be called `0.1`, `on` or `null`."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        return _without_repeats(self.construct_pairs(node, deep=True))


def _numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _numbers(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_numbers(member) for member in value]
    if isinstance(value, str) and value.removeprefix("-").isdecimal():
        return int(value)
    return None if value in ("null", "~") else value


def _parse(data: bytes) -> Any:
    text = data.decode(json.detect_encoding(data))
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError:
        parsed = yaml.load(text, _Loader)
    if not isinstance(parsed, dict):
        return parsed
    numeric = ("index_map", "sections")
    return {key: _numbers(v) if key in numeric else v or None for key, v in parsed.items()}


def read_rules(url: str | os.PathLike[str]) -> Rules:
    file = open_store(url)
    try:
        parsed = _parse(file.parent().read(file.name, _MAX_BYTES))
        return Rules.from_dict(parsed, Path(file.parent().url))
    except FileNotFoundError:
        raise InvalidArgumentError(f"There is no rules file at {file.url}.") from None
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{file.url}: {error}") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        problem = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise InvalidArgumentError(
            f"{file.url} is not valid YAML or JSON: {problem}. In YAML, indent with spaces and "
            "put a pattern that starts with * in quotes."
        ) from None


def as_policy(migrate: Migrate) -> bool | Rules:
    """What a `migrate` argument means, reading the rules file that it may name."""
    if isinstance(migrate, bool | Rules):
        return migrate
    if isinstance(migrate, str | os.PathLike):
        return read_rules(migrate)
    raise InvalidArgumentError(
        f"migrate must be True, False, Rules(...) or the path of a rules file, not {migrate!r:.60}."
    )
