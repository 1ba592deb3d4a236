"""`Index`: the part of the manifest that says where in which file each tensor is."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .manifest import SPREAD
from .reader import StoredTensor
from .shard_writer import ShardWriter


@dataclass
class Index:
    """Plain data. A piece refers to its file by name, until `to_json` numbers the files."""

    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    tensors: dict[str, dict[str, Any]] = field(default_factory=dict)
    nonfinite: list[str] = field(default_factory=list)
    writers: list[tuple[int, ...]] = field(default_factory=list)
    """The distinct orders of ranks that wrote sharded tensors. A tensor's `split` names one."""
    indexes: list[dict[str, Any] | None] = field(default_factory=list)
    """For each rank, the record of its list of the pieces of sharded tensors (`rank_index`)."""
    rewritten: list[str] = field(default_factory=list)
    """The shared files that were found damaged, and written again. Not part of the manifest."""

    def add_written(self, shard: ShardWriter) -> None:
        self.files[shard.name] = shard.record()
        for key, ref in shard.tensors.items():
            piece = {
                "file": shard.name,
                "offset": shard.offsets[key],
                "rows": (0, ref.shape[0] if ref.shape else 1),
                "checksums": shard.digests[key].checksums,
            }
            self.tensors[key] = {"dtype": ref.dtype, "shape": ref.shape, "pieces": [piece]}
            if not shard.digests[key].healthy:
                self.nonfinite.append(key)

    def add_stored(self, key: str, tensor: StoredTensor) -> None:
        """Refer to a tensor in an existing file, instead of writing it again."""
        self.tensors[key] = self.named(tensor)

    def named(self, tensor: StoredTensor) -> dict[str, Any]:
        """A stored tensor's record, with file names for numbers. Its files join the index."""
        pieces = []
        for piece, record in zip(tensor.pieces, tensor.record["pieces"], strict=True):
            self.files[piece.file.name] = piece.file.record
            pieces.append(record | {"file": piece.file.name})
        return tensor.record | {"pieces": pieces}

    def to_json(self) -> dict[str, Any]:
        numbers = {name: number for number, name in enumerate(self.files)}

        def numbered(record: dict[str, Any]) -> dict[str, Any]:
            if "split" in record:
                return record
            return record | {"pieces": [p | {"file": numbers[p["file"]]} for p in record["pieces"]]}

        tensors = {key: numbered(record) for key, record in self.tensors.items()}
        result = {"nonfinite": self.nonfinite, "files": [*self.files.values()], "tensors": tensors}
        indexes = [record and numbered(record) for record in self.indexes]
        return result | ({SPREAD: {"writers": self.writers, "indexes": indexes}} if indexes else {})
