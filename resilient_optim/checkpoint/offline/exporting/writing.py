"""Write an export's files: the weights, in shards if they are large, and the small files last."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ....schema.errors import InvalidArgumentError, StorageError
from ....schema.snapshot import TensorRef
from ....serialization.format.shard_writer import ShardWriter
from ....serialization.progress import Advance, progress
from ....serialization.store import Store
from .companions import TOKENIZER_FILE

_OF_AN_EXPORT = re.compile(
    r"(model|adapter_model|diffusion_pytorch_model|pytorch_lora_weights|lora)"
    r"(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|(adapter_|generation_)?config\.json"
)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


@dataclass
class Release:
    """What goes into one folder. The first of `texts` is the one that loaders look for."""

    stem: str
    tensors: dict[str, TensorRef]
    texts: dict[str, bytes] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    shardable: bool = False


def json_bytes(data: Any) -> bytes:
    return json.dumps(data, indent=2, sort_keys=True).encode() + b"\n"


def parse_size(size: int | str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *([kmgt]i?|)b?", str(size).strip().lower())
    if not match or float(match[1]) * _UNITS[match[2]] < 1:
        raise InvalidArgumentError(f"The size of a shard is written as in '5GB', not {size!r}.")
    return int(float(match[1]) * _UNITS[match[2]])


def _files(release: Release, limit: int) -> tuple[list[ShardWriter], dict[str, bytes]]:
    groups: list[dict[str, TensorRef]] = [{}]
    room = limit
    for key, ref in release.tensors.items():
        if release.shardable and groups[-1] and ref.nbytes > room:
            groups.append({})
            room = limit
        groups[-1][key] = ref
        room -= ref.nbytes
    whole = f"{release.stem}.safetensors"
    if len(groups) == 1:
        return [ShardWriter(whole, groups[0], metadata=release.metadata)], release.texts
    shards = [
        ShardWriter(f"{release.stem}-{number:05}-of-{len(groups):05}.safetensors", group)
        for number, group in enumerate(groups, 1)
    ]
    refs = release.tensors.values()
    index = {
        "metadata": {
            "total_parameters": sum(math.prod(ref.shape) for ref in refs),
            "total_size": sum(ref.nbytes for ref in refs),
        },
        "weight_map": {key: shard.name for shard in shards for key in shard.tensors},
    }
    return shards, release.texts | {f"{whole}.index.json": json_bytes(index)}


def write(root: Store, releases: dict[str, Release], limit: int) -> dict[str, Any]:
    """Write each release into its subfolder, or leave nothing of any."""
    shards: dict[str, ShardWriter] = {}
    texts: dict[str, bytes] = {}
    for folder, release in releases.items():
        own, small = _files(release, limit)
        shards |= {f"{folder}/{shard.name}".lstrip("/"): shard for shard in own}
        texts |= {f"{folder}/{name}".lstrip("/"): text for name, text in small.items()}
    paths, total = [*shards, *texts], sum(shard.size for shard in shards.values())
    if root.entries():
        # A damaged input must not cost the earlier export, and a store cannot rename.
        with progress("Verifying", total) as advance:
            for shard in shards.values():
                for _ in _counted(shard, advance):
                    pass
        _remove_earlier(root, paths)
    try:
        with progress("Exporting", total) as advance:
            for path, shard in shards.items():
                _folder_of(root, path).write(shard.name, _counted(shard, advance), shard.size)
        for path, text in reversed(texts.items()):
            _folder_of(root, path).commit(path.rpartition("/")[2], text, overwrite=True)
    except BaseException:
        with suppress(StorageError):
            for path in paths:
                _folder_of(root, path).remove(path.rpartition("/")[2])
                _folder_of(root, path).remove_if_empty()
            root.remove_if_empty()
        raise
    count = sum(len(shard.tensors) for shard in shards.values())
    return {"files": paths, "tensors": count, "bytes": total}


def _counted(shard: ShardWriter, advance: Advance) -> Iterator[bytes | memoryview]:
    for chunk in shard.chunks({}):
        yield chunk
        advance(len(chunk))


def _folder_of(root: Store, path: str) -> Store:
    for name in path.split("/")[:-1]:
        root = root.child(name)
    return root


def _remove_earlier(root: Store, paths: list[str]) -> None:
    """A loader would mix an old adapter, shard or chat template with the new files."""
    tokenizer = any(TOKENIZER_FILE.fullmatch(path.rpartition("/")[2]) for path in paths)
    for folder in {"", *(path[: path.rfind("/") + 1] for path in paths)}:
        store = _folder_of(root, folder)
        files = (entry.name for entry in store.entries() if not entry.is_dir)
        for name in sorted(files, key=lambda name: not name.endswith("config.json")):
            stale = _OF_AN_EXPORT.fullmatch(name) or (tokenizer and TOKENIZER_FILE.fullmatch(name))
            if stale or folder + name in paths:
                store.remove(name)
