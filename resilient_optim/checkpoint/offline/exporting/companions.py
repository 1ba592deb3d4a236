"""Find the small files that go with some weights: configs, the tokenizer and its chat template."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from ....schema.errors import InvalidArgumentError, MismatchError
from ....serialization.foreign.parsing.files import ForeignFile, ForeignFolder

TOKENIZER_FILE = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken|normalizer)\.json"
    r"|(vocab|merges)\.txt|chat_template\.(jinja|json)|\w*processor_config\.json"
    r"|(tokenizer|spiece|spm|sentencepiece[\w.]*)\.model|[\w.]+\.(tiktoken|spm)"
)
_TEMPLATES = "additional_chat_templates"


class Settings(NamedTuple):
    """A config, and where it is from, for messages."""

    values: dict[str, Any]
    source: str


def settings_in(places: Iterable[ForeignFile | ForeignFolder], name: str) -> Settings | None:
    """The first file of that name. A place that is a file is taken under any name."""
    for place in places:
        if file := place if isinstance(place, ForeignFile) else place.find(name):
            if not isinstance(values := file.json(), dict):
                raise InvalidArgumentError(f"{file.url} is no {name}: it holds no JSON object.")
            return Settings(values, file.url)
    return None


def folder_of(place: ForeignFile | ForeignFolder) -> ForeignFolder:
    return ForeignFolder(place.store)


def contents(folder: ForeignFolder, names: Iterable[str]) -> dict[str, bytes]:
    files = (file for name in names if (file := folder.find(name)))
    return {file.name: file.bytes(0, file.size) for file in files}


def has_tokenizer(folder: ForeignFolder) -> bool:
    return any(map(TOKENIZER_FILE.fullmatch, folder.names()))


def tokenizer_files(folder: ForeignFolder) -> dict[str, bytes]:
    files = contents(folder, filter(TOKENIZER_FILE.fullmatch, folder.names()))
    if _TEMPLATES in folder.names(folders=True):
        more = folder.child(_TEMPLATES)
        templates = contents(more, (name for name in more.names() if name.endswith(".jinja")))
        files |= {f"{_TEMPLATES}/{name}": text for name, text in templates.items()}
    return files


def token_count(folder: ForeignFolder) -> int:
    """One more than the tokenizer's highest id, or 0 if its files do not tell."""
    if not (file := folder.find("tokenizer.json")):
        return 0
    tokenizer = file.json()
    with file.parsing("JSON of a tokenizer"):
        vocabulary = tokenizer["model"]["vocab"]
        ids = vocabulary.values() if isinstance(vocabulary, dict) else [len(vocabulary) - 1]
        return 1 + max([*ids, *(token["id"] for token in tokenizer["added_tokens"]), -1])


def contradiction(
    settings: Settings | None, title: str, problems: list[str], *, recorded: bool
) -> MismatchError:
    more = [f"and {len(problems) - 8:,} more"] if len(problems) > 8 else []
    way = "Leave out --config to use the checkpoint's own, or pass" if recorded else "Pass"
    return MismatchError(
        f"The tensors of {title} contradict {settings.source if settings else 'each other'}.",
        problems[:8] + more,
        f"Nothing was written. {way} as --config the config of the model as it was trained.",
    )
