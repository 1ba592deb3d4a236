"""Write a run's frozen weights once, and refer to them from then on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...schema.errors import CorruptCheckpointError, UnsupportedFormatError
from ...schema.snapshot import TensorRef
from ..format.document import FlatSnapshot
from ..format.filenames import FROZEN
from ..format.finite import FiniteCheck
from ..format.index import Index
from ..format.reader import Checkpoint, StoredTensor
from ..format.shard_writer import Digest
from ..store import Store

_LARGE_BUFFER = 1 << 20


def frozen_keys(document: Mapping[str, Any], tensors: Mapping[str, TensorRef]) -> list[str]:
    """The tensors to share: frozen weights, and large buffers such as quantised weights."""
    return [
        key
        for weight in document["weights"].values()
        for key in weight["parts"].values()
        if (tensors[key].nbytes >= _LARGE_BUFFER if weight["buffer"] else weight["frozen"])
    ]


class FrozenWeights:
    """Finds the frozen weights that the previous checkpoint already has in shared files.

    They are compared by checksum, since a write through `tensor.data` changes no version counter.
    """

    def __init__(self) -> None:
        self._verified: set[tuple[str, int]] = set()
        """The file and offset of each tensor that was written or verified here."""

    def divide(
        self,
        flat: FlatSnapshot,
        previous: Store | None,
        checks: Mapping[str, FiniteCheck],
        keys: list[str] | None = None,
        rows: Mapping[str, range] | None = None,
    ) -> tuple[dict[str, dict[str, TensorRef]], Index]:
        """The sections that have to be written, and an index of the tensors that can be reused.

        With several ranks, each gives its own frozen `keys`, and the `rows` of those that it has in
        part.
        """
        model, frozen, index = dict(flat.sections["model"]), {}, Index()
        keys = frozen_keys(flat.document, model) if keys is None else keys
        stored = _tensors_of(previous) if keys and previous else {}
        for key in keys:
            ref = model.pop(key)
            digest = Digest(ref, checks.get(key))
            there = _piece_of(stored.get(key), rows.get(key) if rows else None)
            if there and self._holds(there, ref, digest):
                index.add_stored(key, there)
                if not digest.healthy:
                    index.nonfinite.append(key)
            else:
                frozen[key] = ref
        return flat.sections | {"model": model, FROZEN: frozen}, index

    def note(self, index: Index) -> None:
        """Remember the tensors of the save just written, which need not be verified again."""
        pieces = (piece for record in index.tensors.values() for piece in record["pieces"])
        self._verified = {(piece["file"], piece["offset"]) for piece in pieces}

    def _holds(self, stored: StoredTensor, ref: TensorRef, digest: Digest) -> bool:
        try:
            alike = (stored.shape, stored.dtype) == (ref.shape, ref.dtype)
            if not alike or not stored.pieces[0].file.shared:
                return False
            piece = stored.pieces[0]
            for _ in digest:
                pass
            if digest.checksums != piece.checksums:
                return False
            piece.file.check()
            if (piece.file.name, piece.offset) not in self._verified:
                for _ in stored.blocks():  # a new checkpoint must not rest on a damaged file
                    pass
        except CorruptCheckpointError:
            return False
        return True


def _piece_of(stored: StoredTensor | None, rows: range | None) -> StoredTensor | None:
    try:
        return stored and stored.piece(rows)
    except CorruptCheckpointError:
        return None


def _tensors_of(store: Store) -> dict[str, StoredTensor]:
    try:
        return Checkpoint(store).tensors
    except (FileNotFoundError, CorruptCheckpointError, UnsupportedFormatError):
        return {}
