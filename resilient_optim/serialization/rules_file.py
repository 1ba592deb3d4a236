"""Read `Rules` from a hand-written YAML or JSON file."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from ..migration.rules import Rules
from ..schema.errors import InvalidArgumentError
from .store import open_store

_MAX_BYTES = 16 << 20
_MAX_VALUES = 2_000_000
"""Keys, scalars, lists and mappings."""
_MAX_YAML_VALUES = 500_000
"""Fewer, since YAML is slow to parse. An alias counts as all that it stands for."""
_MAX_DEPTH = 16
_TOO_DEEP = f"It is nested deeper than the limit of {_MAX_DEPTH} levels."
_NUMBER = re.compile(r"-?[0-9]{1,20}")
_BaseLoader: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)

Migrate = bool | Rules | str | os.PathLike[str]


def _without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """Refuse a repeated key. Both parsers would keep the last one, and silently lose a rule."""
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise InvalidArgumentError(f"The key {key!r:.200} appears twice. Keep one of them.")
        mapping[key] = value
    return mapping


class _Loader(_BaseLoader):
    """Reads every scalar as text: a module may be called `0.1`, `on` or `null`."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        return _without_repeats(self.construct_pairs(node, deep=True))


def _check_limits(values: int, most: int, depth: int) -> None:
    if values > most:
        raise InvalidArgumentError(
            f"It has more than the limit of {most:,} values, with any aliases written out. "
            "Build so large a Rules(...) in Python."
        )
    if depth > _MAX_DEPTH:
        raise InvalidArgumentError(_TOO_DEEP)


def _check_yaml(text: str) -> None:
    """Measure a document from the parser's events, before anything is built from them."""
    values = 0
    starts: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, start = starts.pop()
            sizes[anchor] = values - start
        elif isinstance(event, yaml.NodeEvent):
            if isinstance(event, yaml.CollectionStartEvent):
                starts.append((event.anchor, values))
            values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            _check_limits(values, _MAX_YAML_VALUES, len(starts))


def _check_parsed(parsed: Any) -> None:
    level, values, depth = [parsed], 1, 0
    while nodes := [node for node in level if isinstance(node, dict | list)]:
        values += sum(len(node) * (2 if isinstance(node, dict) else 1) for node in nodes)
        _check_limits(values, _MAX_VALUES, depth := depth + 1)
        level = [v for node in nodes for v in (node.values() if isinstance(node, dict) else node)]


def _number(text: str) -> int | str:
    """Longer runs of digits stay text, which `Rules` refuses, since converting them is slow."""
    return int(text) if _NUMBER.fullmatch(text) else text


def _numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _numbers(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_numbers(member) for member in value]
    if isinstance(value, str):
        return None if value in ("null", "~") else _number(value)
    return value


def _parse(data: bytes) -> Any:
    if len(data) > _MAX_BYTES:
        raise InvalidArgumentError(
            f"It is larger than the limit of {_MAX_BYTES:,} bytes. Build so large a Rules(...) in "
            "Python."
        )
    text = data.decode(json.detect_encoding(data))
    try:
        parsed = json.loads(text, object_pairs_hook=_without_repeats, parse_int=_number)
    except RecursionError:
        raise InvalidArgumentError(_TOO_DEEP) from None
    except json.JSONDecodeError:
        _check_yaml(text)
        parsed = yaml.load(text, _Loader)
    _check_parsed(parsed)
    if not isinstance(parsed, dict):
        return parsed
    numeric = ("index_map", "sections")
    return {key: _numbers(v) if key in numeric else v or None for key, v in parsed.items()}


def read_rules(url: str | os.PathLike[str]) -> Rules:
    file = open_store(url)
    try:
        parsed = _parse(file.parent().read(file.name, _MAX_BYTES + 1))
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
