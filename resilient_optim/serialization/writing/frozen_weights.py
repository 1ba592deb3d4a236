"""Write a run's frozen weights once, and refer to them from then on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ...schema.errors import CorruptCheckpointError, StorageError, UnsupportedFormatError
from ...schema.snapshot import TensorRef
from ..format.document import FlatSnapshot
from ..format.filenames import FROZEN, SHARED
from ..format.finite import FiniteCheck
from ..format.index import Index
from ..format.reader import Checkpoint, StoredTensor
from ..format.shard_writer import Digest
from ..store import Store

if TYPE_CHECKING:
    from torch import Tensor

_LARGE_BUFFER = 1 << 20
_TURNS = 8
"""Each save reads back one part in this many of what it reuses."""
_ALL_AT_ONCE = 32 << 20
"""Up to this many bytes are read back by every save."""


def frozen_keys(document: Mapping[str, Any], tensors: Mapping[str, TensorRef]) -> list[str]:
    """The tensors to share: frozen weights, and large buffers such as quantised weights."""
    return [
        key
        for weight in document["weights"].values()
        for key in weight["parts"].values()
        if key in tensors
        and (tensors[key].nbytes >= _LARGE_BUFFER if weight["buffer"] else weight["frozen"])
    ]


class FrozenTensor(TensorRef):
    """A frozen tensor's values, for as many saves as they stay the same.

    They are a copy until a save has shared them. From then on the checksums stand for them, and
    the live tensor is read only to replace a damaged file.
    """

    staged = True

    def __init__(self, copy: TensorRef, mark: bytes) -> None:
        self.shape, self.dtype, self.mark = copy.shape, copy.dtype, mark
        self.values: TensorRef | None = copy
        self.checksums: str | None = None
        self.healthy, self.fingerprint = True, ""

    def read(self, rows: range | None = None) -> Tensor:
        assert self.values is not None
        return self.values.read(rows)


class FrozenWeights:
    """Finds the frozen weights that the previous checkpoint already has in shared files.

    They are compared by checksum, since a write through `tensor.data` changes no version counter.
    The files are read back too, in turns, and one that is damaged is used no more.
    """

    def __init__(self) -> None:
        self._verified: set[tuple[str, int]] = set()
        """The file and offset of each tensor that was written or verified here."""
        self._damaged: set[str] = set()
        self._turn = 0
        self._staged: dict[str, FrozenTensor] = {}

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
        model, index = dict(flat.sections["model"]), Index()
        keys = frozen_keys(flat.document, model) if keys is None else keys
        frozen = {key: model.pop(key) for key in keys}
        self._staged = {key: ref for key, ref in frozen.items() if isinstance(ref, FrozenTensor)}
        stored = _tensors_of(previous) if keys and previous else {}
        turns = _TURNS if sum(ref.nbytes for ref in frozen.values()) > _ALL_AT_ONCE else 1
        unchanged = []
        for key, ref in frozen.items():
            digest = Digest(ref, checks.get(key))
            there = _piece_of(stored.get(key), rows.get(key) if rows else None)
            if there and previous and _holds(there, ref, digest, previous):
                self._read_back(there, turns)
                unchanged.append((key, there, digest))
        self._turn += 1
        for key, there, digest in unchanged:
            if (name := there.pieces[0].file.name) not in self._damaged:
                del frozen[key]
                index.add_stored(key, there)
                if not digest.healthy:
                    index.nonfinite.append(key)
            elif name not in index.rewritten:
                index.rewritten.append(name)
        return flat.sections | {"model": model, FROZEN: frozen}, index

    def note(self, index: Index) -> None:
        """Remember the tensors of the save just written, which need only be read back in turns."""
        pieces = (piece for record in index.tensors.values() for piece in record["pieces"])
        self._verified = {(piece["file"], piece["offset"]) for piece in pieces}
        staged, self._staged, nonfinite = self._staged, {}, set(index.nonfinite)
        for key, ref in staged.items():
            checksums = index.tensors[key]["pieces"][0]["checksums"]
            if ref.checksums not in (None, checksums):
                raise StorageError(
                    f"The frozen {key} had to be written again, and was changed while that went "
                    "on, so nothing was committed. Save again."
                )
            ref.checksums, ref.healthy, ref.values = checksums, key not in nonfinite, None

    def _read_back(self, stored: StoredTensor, turns: int) -> None:
        piece = stored.pieces[0]
        if piece.file.name not in self._damaged:
            known = (piece.file.name, piece.offset) in self._verified
            try:
                piece.file.check()
                stored.verify(self._turn, turns if known else 1)
            except (CorruptCheckpointError, StorageError):  # a bad sector gives the latter
                self._damaged.add(piece.file.name)


def _holds(stored: StoredTensor, ref: TensorRef, digest: Digest, previous: Store) -> bool:
    """Whether the manifest says that a file in this run's shared directory has these values."""
    piece = stored.pieces[0]
    if (stored.shape, stored.dtype) != (ref.shape, ref.dtype):
        return False
    if piece.file.store.url != previous.parent().child(SHARED).url:
        return False
    if isinstance(ref, FrozenTensor) and ref.checksums is not None:
        digest.healthy = ref.healthy
        return ref.checksums == piece.checksums
    for _ in digest:
        pass
    return digest.checksums == piece.checksums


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
