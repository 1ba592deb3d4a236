"""Folders of `torch.distributed.checkpoint`, as the nested dictionary that was saved."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....schema.slots import Shape
from ....schema.snapshot import DTYPES, TensorRef
from ....tensors.refs import dtype_name, torch_dtype
from . import archives
from .files import ForeignFile, ForeignFolder
from .pickles import Opaque, TensorSubclass, odd_tensor, unpickle

METADATA = ".metadata"


class _Item(NamedTuple):
    """Where an item lies. `packed` is the rest of its file from there on, read as safetensors."""

    file: ForeignFile
    packed: Callable[[], archives.Safetensors]


class _Chunk:
    """A box within a tensor: a `torch.save` archive of its own, or an entry of safetensors."""

    def __init__(self, key: str, place: _Item, corner: Shape, shape: Shape, dtype: str) -> None:
        self.file, self.corner, self.shape = place.file, corner, shape
        self._key, self._place, self._dtype = key, place, dtype

    def _load(self) -> Any:
        # An archive is longer than its values.
        if self.file.size != math.prod(self.shape) * torch_dtype(self._dtype).itemsize:
            return archives.load(self.file)
        with self.file.parsing("safetensors"):
            tensors = self._place.packed()
            corner = json.loads(tensors.metadata["DCP_SHARDING_INFO"])[self._key]["saved_offsets"]
        if tuple(corner) != self.corner:  # of a rank's several chunks, torch keeps only the last
            raise self.file.corrupt(f"lacks a part of {self._key} that {METADATA} lists.")
        return tensors.get(self._key)

    @cached_property
    def tensor(self) -> TensorRef:
        tensor = self._load()
        if isinstance(tensor, Opaque | TensorSubclass):
            raise self.file.unsupported(f"holds shards of {tensor.kind}, which are not supported.")
        if not isinstance(tensor, TensorRef) or tensor.shape != self.shape:
            raise self.file.corrupt(f"does not hold what {METADATA} says: they are of two saves.")
        return tensor

    def overlaps(self, other: _Chunk) -> bool:
        sides = zip(self.corner, self.shape, other.corner, other.shape, strict=True)
        return all(a < b + m and b < a + n for a, n, b, m in sides)


class _Sharded(TensorRef):
    def __init__(self, shape: Shape, dtype: str, chunks: list[_Chunk]) -> None:
        self.shape, self.dtype, self._chunks = shape, dtype, chunks
        inside = all(
            0 <= start <= size - length
            for chunk in chunks
            for start, length, size in zip(chunk.corner, chunk.shape, shape, strict=True)
        )
        # In order of their corners, chunks that overlap mostly lie side by side.
        chunks.sort(key=lambda chunk: chunk.corner)
        apart = not any(map(_Chunk.overlaps, chunks, chunks[1:]))
        if not (inside and apart) or sum(math.prod(c.shape) for c in chunks) != math.prod(shape):
            raise ValueError("the chunks of a tensor do not add up to it")

    def read(self, rows: range | None = None) -> Tensor:
        if not self.shape:
            return self._chunks[0].tensor.read()
        rows = range(self.shape[0]) if rows is None else rows
        shape = (len(rows), *self.shape[1:])
        values = torch.zeros(shape, dtype=torch_dtype(self.dtype), device="cpu")
        for chunk in self._chunks:
            top = chunk.corner[0]
            first, last = max(rows.start, top), min(rows.stop, top + chunk.shape[0])
            if first < last:
                box = [slice(a, a + n) for a, n in zip(chunk.corner, chunk.shape, strict=True)]
                box[0] = slice(first - rows.start, last - rows.start)
                values[tuple(box)] = chunk.tensor.read(range(first - top, last - top))
        return values


def load(file: ForeignFile) -> dict[Any, Any]:
    """`file` is the folder's `.metadata`."""
    file.head()
    metadata = unpickle(file.stream(), file)
    if not isinstance(metadata, Opaque) or not metadata.kind.endswith(".Metadata"):
        raise file.unsupported("is not the metadata of a distributed checkpoint.")
    tree: dict[Any, Any] = {}
    with file.parsing("checkpoint metadata"):
        places = _places(metadata.state["storage_data"], file)
        paths = metadata.state.get("planner_data") or {}
        for key, entry in metadata.state["state_dict_metadata"].items():
            *parents, leaf = paths.get(key, (key,))
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[leaf] = _value(key, entry, places)
        return _with_lists(tree)


def _places(
    storage_data: dict[Opaque, Opaque], file: ForeignFile
) -> dict[tuple[str, Shape], _Item]:
    """Where each chunk lies, by its flat key and its corner."""
    shard = cache(lambda name: ForeignFolder(file.store).require(name, file))
    packed = cache(lambda name, at: archives.load(shard(name).window(at, shard(name).size - at)))
    places = {}
    for index, info in storage_data.items():
        if info.state.get("transform_descriptors"):
            raise file.unsupported("was saved with compression or another stream transform.")
        name, offset, length = (info.state[key] for key in ("relative_path", "offset", "length"))
        if (whole := shard(name)).size < offset + length:
            whole.head()  # Tells a Git LFS pointer from a file that is cut short.
        key = index.state["fqn"], tuple(index.state.get("offset") or ())
        places[key] = _Item(whole.window(offset, length), partial(packed, name, offset))
    return places


def _value(key: str, entry: Opaque, places: dict[tuple[str, Shape], _Item]) -> Any:
    if entry.kind.endswith(".BytesStorageMetadata"):
        return archives.load(places[key, ()].file)
    boxes = [(tuple(c.state["offsets"]), tuple(c.state["sizes"])) for c in entry.state["chunks"]]
    dtype = dtype_name(entry.state["properties"].state[0])
    chunks = [_Chunk(key, places[key, at], at, shape, dtype) for at, shape in boxes if all(shape)]
    tensor = _Sharded(tuple(entry.state["size"]), dtype, chunks)
    return tensor if dtype in DTYPES else odd_tensor(dtype)


def _with_lists(node: Any) -> Any:
    """A path spells a list's index as an int, and a dictionary's key as a str."""
    if type(node) is not dict:
        return node
    members = {key: _with_lists(member) for key, member in node.items()}
    if members and set(members) == set(range(len(members))):
        return [members[index] for index in range(len(members))]
    return _unflattened(members)


def _unflattened(node: dict[Any, Any]) -> dict[Any, Any]:
    """Undo `flatten_optimizer_state_dict`: `state.NAME.SLOT` and `param_groups.NAME.OPTION`."""
    sections: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for key, value in node.items():
        section, _, rest = str(key).partition(".")
        name, _, field = rest.rpartition(".")
        if section not in sections or not name:
            return node
        sections[section].setdefault(name, {})[field] = value
    groups: dict[str, dict[str, Any]] = {}
    for name, options in sections["param_groups"].items():
        groups.setdefault(repr(options), {**options, "params": []})["params"].append(name)
    return {"state": sections["state"], "param_groups": [*groups.values()]} if groups else node
