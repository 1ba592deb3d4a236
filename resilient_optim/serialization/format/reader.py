"""Open a checkpoint from its manifest alone, and verify every byte as it is read."""

from __future__ import annotations

import json
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ...adapters import names as adapter_names
from ...schema.errors import CorruptCheckpointError
from ...schema.records import MALFORMED, count, expect, shape_from_json
from ...schema.snapshot import DTYPES, Snapshot, TensorRef
from ..progress import Advance, no_progress
from ..store import Store
from ..store.base import is_plain_name
from .document import unflatten
from .filenames import section_of
from .manifest import MANIFEST, SPREAD, checksum, read_manifest
from .shard_reader import ShardReader
from .shard_writer import CHECKSUM_BLOCK, RawTensor, bytes_of

if TYPE_CHECKING:
    from torch import Tensor

Result = TypeVar("Result")
_SPARE_BLOCKS = 8
_MAX_CONFIG_BYTES = 1 << 24


class StoredChunk(NamedTuple):
    """A range of a tensor's rows in one file, which the manifest calls a piece.

    `start` and `size` are bytes of the tensor, and `offset` is the position in the file.
    """

    file: ShardReader
    offset: int
    start: int
    size: int
    checksums: str


class _ChecksumBlock(NamedTuple):
    """What one checksum covers. `start` is its place in the tensor, and `offset` in the file."""

    file: ShardReader
    offset: int
    start: int
    size: int
    checksum: str


class StoredTensor(RawTensor):
    """A tensor of a checkpoint. Every read verifies the checksums of the blocks that it touches."""

    def __init__(self, key: str, record: dict[str, Any], checkpoint: Checkpoint) -> None:
        self.key, self.record, self._checkpoint = key, record, checkpoint
        self.shape, self.dtype = shape_from_json(record["shape"]), record["dtype"]
        self._row_bytes = math.prod(self.shape[1:]) * DTYPES[self.dtype][1]

    @cached_property
    def pieces(self) -> list[StoredChunk]:
        """Validated on first use, so that `inspect` does not pay for it."""
        pieces, done = [], 0
        try:
            for record in self.record["pieces"]:
                file = self._checkpoint.files[count(record["file"])]
                start, stop = (count(row) * self._row_bytes for row in record["rows"])
                if start != done:
                    raise ValueError(f"a piece of {self.key!r} is out of place")
                pieces.append(self._piece(file, record["offset"], start, stop, record["checksums"]))
                done = stop
            if done != self.nbytes:
                raise ValueError(f"the pieces of {self.key!r} do not add up")
        except MALFORMED as error:
            raise self._checkpoint.malformed(error) from None
        return pieces

    def _piece(
        self, file: ShardReader, offset: Any, start: int, stop: int, checksums: Any
    ) -> StoredChunk:
        piece = StoredChunk(file, count(offset), start, stop - start, expect(checksums, str))
        if stop < start or not file.header_size <= piece.offset <= file.size - piece.size:
            raise ValueError(f"a piece of {self.key!r} is out of place")
        if len(checksums) != 16 * -(-piece.size // CHECKSUM_BLOCK):
            raise ValueError(f"{self.key!r} lacks checksums")
        return piece

    def pieces_over(self, start: int, stop: int) -> list[StoredChunk]:
        """The pieces that hold the given bytes, and perhaps others."""
        return self.pieces

    @property
    def section(self) -> str:
        pieces = self.pieces_over(0, 1)
        return section_of(pieces[0].file.name) if pieces else "extras"

    @property
    def shared(self) -> bool:
        """Whether it may lie in the run's shared directory. No rank's index is fetched to tell."""
        if "split" in self.record:
            return any(file.shared for file in self._checkpoint.files)
        return any(piece.file.shared for piece in self.pieces)

    def piece(self, rows: range | None) -> StoredTensor | None:
        """Some rows, or all, as a tensor of their own; None unless they are exactly one piece."""
        start, size, shape = 0, self.nbytes, self.shape
        if rows is not None:
            start, size = rows.start * self._row_bytes, len(rows) * self._row_bytes
            shape = (len(rows), *shape[1:])
        for piece in self.pieces_over(start, start + 1):
            if (piece.start, piece.size) == (start, size):
                found = {
                    "file": self._checkpoint.numbers[piece.file.name],
                    "offset": piece.offset,
                    "rows": (0, shape[0] if shape else 1),
                    "checksums": piece.checksums,
                }
                record = {"dtype": self.dtype, "shape": list(shape), "pieces": [found]}
                return StoredTensor(self.key, record, self._checkpoint)
        return None

    def read(self, rows: range | None = None) -> Tensor:
        import torch

        from ...tensors.memory import host_tensor

        start, stop, shape = 0, self.nbytes, self.shape
        if rows is not None:
            start, stop = rows.start * self._row_bytes, rows.stop * self._row_bytes
            shape = (len(rows), *shape[1:])
        blocks = self._checked(self._blocks(start, stop))
        tensor = host_tensor(shape, getattr(torch, self.dtype))
        buffer, spare = bytes_of(tensor), self._checkpoint.spare

        def fill(block: _ChecksumBlock) -> None:
            wanted = buffer[max(block.start - start, 0) : block.start + block.size - start]
            if len(wanted) == block.size:
                self._fetch(block, wanted)
                return
            data = spare.pop(block, None) or self._fetch(block)
            wanted[:] = data[max(start - block.start, 0) :][: len(wanted)]
            if stop < block.start + block.size:  # the next rows are likely to be read next
                spare[block] = data
                for oldest in list(spare)[:-_SPARE_BLOCKS]:
                    spare.pop(oldest, None)

        for _ in self._each(fill, blocks):
            pass
        return tensor

    def is_known_equal(self, other: TensorRef) -> bool:
        if not other.borrowed or (other.shape, other.dtype) != (self.shape, self.dtype):
            return False
        values, size = other.read().reshape(-1), DTYPES[self.dtype][1]
        return all(  # a block at a time, since it may have to leave a device
            checksum(bytes_of(values[b.start // size : (b.start + b.size) // size])) == b.checksum
            for b in self._blocks(0, self.nbytes)
        )

    def blocks(self) -> Iterator[memoryview]:
        return iter(self._each(self._fetch, self._checked(self._blocks(0, self.nbytes))))

    def verify(self, turn: int = 0, turns: int = 1) -> None:
        """Read it all in bounded memory, or the part that one of several turns covers."""
        blocks = self._checked(self._blocks(0, self.nbytes))
        due = [b for b in blocks if b.offset // CHECKSUM_BLOCK % turns == turn % turns]
        for _ in self._each(self._fetch, due):
            pass

    @staticmethod
    def _checked(blocks: list[_ChecksumBlock]) -> list[_ChecksumBlock]:
        """Call it before allocating memory for sizes from the manifest."""
        for block in blocks:
            block.file.check()
        return blocks

    def _blocks(self, start: int, stop: int) -> list[_ChecksumBlock]:
        blocks = []
        for piece in self.pieces_over(start, stop):
            low, high = max(start - piece.start, 0), min(stop - piece.start, piece.size)
            if low >= high:
                continue
            for number in range(low // CHECKSUM_BLOCK, -(-high // CHECKSUM_BLOCK)):
                at, expected = (
                    number * CHECKSUM_BLOCK,
                    piece.checksums[16 * number : 16 * number + 16],
                )
                size = min(CHECKSUM_BLOCK, piece.size - at)
                blocks.append(
                    _ChecksumBlock(piece.file, piece.offset + at, piece.start + at, size, expected)
                )
        return blocks

    def _each(
        self, task: Callable[[_ChecksumBlock], Result], blocks: list[_ChecksumBlock]
    ) -> Iterable[Result]:
        if len(blocks) < 2 or not self._checkpoint.store.remote:
            return map(task, blocks)
        from ..store.threads import in_order

        return in_order(task, blocks)

    def _fetch(self, block: _ChecksumBlock, buffer: memoryview | None = None) -> memoryview:
        buffer = memoryview(bytearray(block.size)) if buffer is None else buffer
        block.file.read_into(block.offset, buffer)
        if checksum(buffer) != block.checksum:
            raise block.file.corrupt(f"is damaged: {self.key!r} fails its checksum")
        self._checkpoint.advance(block.size)
        return buffer


class SplitTensor(StoredTensor):
    """A sharded tensor. Its pieces are in the ranks' index files, which are read on demand."""

    @property
    def pieces(self) -> list[StoredChunk]:  # type: ignore[override]
        return self.pieces_over(0, self.nbytes)

    def pieces_over(self, start: int, stop: int) -> list[StoredChunk]:
        checkpoint, pieces = self._checkpoint, []
        try:
            split, size = self.record["split"], self.nbytes
            writers = checkpoint.document[SPREAD]["writers"][count(split["writers"])]
            stride = count(split["rows"]) * self._row_bytes
            for number in range(start // stride, -(-min(stop, size) // stride)):
                name, offset, checksums = checkpoint.listing(count(writers[number]))[self.key]
                file, at = checkpoint.files[checkpoint.numbers[name]], number * stride
                pieces.append(self._piece(file, offset, at, min(at + stride, size), checksums))
        except MALFORMED as error:
            raise checkpoint.malformed(error) from None
        return pieces


class Checkpoint:
    """A committed checkpoint. Opening it fetches the manifest, and no tensor.

    Raises `FileNotFoundError` if there is no manifest. The errors of a `stand_in` for a run are
    marked as such.
    """

    def __init__(self, store: Store, *, stand_in: bool = False) -> None:
        self.store = store
        self._where = f"{MANIFEST} in {store.url}"
        self.document = read_manifest(store)
        self.advance: Advance = no_progress
        """Called with the number of bytes after each read."""
        self.spare: dict[_ChecksumBlock, memoryview] = {}
        """Verified blocks whose last rows have not been asked for yet."""
        self._listings: dict[int, dict[str, Any]] = {}
        self._lock = threading.Lock()
        try:
            self.files = [ShardReader(store, record, stand_in) for record in self.document["files"]]
            records = self.document["tensors"].items()
            self.numbers = {file.name: number for number, file in enumerate(self.files)}
            self.tensors = {
                key: (SplitTensor if "split" in record else StoredTensor)(key, record, self)
                for key, record in records
            }
            self.indexes = [
                record and StoredTensor(f"the index of rank {rank}", record, self)
                for rank, record in enumerate(self.document.get(SPREAD, {}).get("indexes", ()))
            ]
            self.nbytes = sum(tensor.nbytes for tensor in self.tensors.values())
            if self.nbytes > sum({file.name: file.size for file in self.files}.values()):
                raise ValueError("its tensors are larger than its files")
            self.snapshot: Snapshot = unflatten(self.document, self.tensors.__getitem__, store.url)
        except MALFORMED as error:
            raise self.malformed(error) from None
        if not (self.snapshot.adapters or self.snapshot.adapter_configs):
            self._add_adapter_configs()

    def _add_adapter_configs(self) -> None:
        """Where no adapters are recorded, PEFT's configs in the same folder can tell of them."""
        parts = filter(None, map(adapter_names.parse, self.snapshot.weights))
        for name in filter(is_plain_name, {part.adapter for part in parts}):
            with suppress(OSError, *MALFORMED):
                folder = self.store if name == "default" else self.store.child(name)
                config = json.loads(folder.read(adapter_names.CONFIG, _MAX_CONFIG_BYTES))
                self.snapshot.adapter_configs.setdefault("", {})[name] = expect(config, dict)

    def listing(self, rank: int) -> dict[str, Any]:
        """The pieces that one rank wrote, by tensor. A bad index raises one of `MALFORMED`."""
        with self._lock:
            if rank not in self._listings:
                self._listings[rank] = json.loads(b"".join(self.indexes[rank].blocks()))
            return self._listings[rank]

    def check_sizes(self, *, shared: bool) -> None:
        """Raise if a listing shows one of its own files, or of its shared ones, to be damaged."""
        if files := [file for file in self.files if file.shared == shared]:
            sizes = {entry.name: entry.size for entry in files[0].store.entries()}
            for file in files:
                if sizes.get(file.name) != file.size:
                    file.check()

    def problems(self) -> Iterator[CorruptCheckpointError]:
        """Read everything in bounded memory, and yield the first fault of each file."""
        broken: set[ShardReader] = set()
        for file in self.files:
            try:
                file.check()
            except CorruptCheckpointError as error:
                broken.add(file)
                yield error
        indexes = [index for index in self.indexes if index]
        yield from self._faults(indexes, broken)
        listed = not any(piece.file in broken for index in indexes for piece in index.pieces)
        tensors = self.tensors.values()
        yield from self._faults([t for t in tensors if listed or "split" not in t.record], broken)

    def _faults(
        self, tensors: list[StoredTensor], broken: set[ShardReader]
    ) -> Iterator[CorruptCheckpointError]:
        for tensor in tensors:
            files = {piece.file for piece in tensor.pieces}
            try:
                if broken.isdisjoint(files):
                    tensor.verify()
            except CorruptCheckpointError as error:
                broken |= files
                yield error

    def malformed(self, error: Exception) -> CorruptCheckpointError:
        return CorruptCheckpointError(
            f"{self._where} is malformed ({type(error).__name__}: {error!s:.200}). "
            "Use another checkpoint or copy."
        )
