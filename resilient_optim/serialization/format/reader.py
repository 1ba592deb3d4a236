"""Open a checkpoint from its manifest alone, and verify every byte as it is read."""

from __future__ import annotations

import json
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ...adapters import names as adapter_names
from ...schema.errors import CorruptCheckpointError
from ...schema.records import MALFORMED, count, expect, shape_from_json
from ...schema.slots import Shape
from ...schema.snapshot import DTYPES, Snapshot, TensorRef
from ..progress import Advance, no_progress, progress
from ..store import Store
from ..store.base import is_plain_name
from .document import unflatten
from .filenames import section_of
from .manifest import MANIFEST, SPREAD, checksum, read_manifest
from .shard_reader import ShardReader
from .shard_writer import CHECKSUM_BLOCK, RawTensor, bytes_of

if TYPE_CHECKING:
    from torch import Tensor

Item = TypeVar("Item")
Result = TypeVar("Result")
_READERS = 8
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
    key: str


_Request = list[tuple[_ChecksumBlock, memoryview]]
"""Blocks that follow one another in a file, each with the memory that it is read into."""


class StoredTensor(RawTensor):
    """A tensor of a checkpoint. Every read verifies the checksums of the blocks that it touches."""

    reader: ShardSet

    def __init__(self, key: str, record: dict[str, Any], reader: ShardSet) -> None:
        self.key, self.record, self.reader = key, record, reader
        self.shape, self.dtype = shape_from_json(record["shape"]), record["dtype"]
        self._row_bytes = math.prod(self.shape[1:]) * DTYPES[self.dtype][1]
        self._pieces: list[StoredChunk] | None = None

    @property
    def pieces(self) -> list[StoredChunk]:
        """Validated on first use, so that `inspect` does not pay for it."""
        if self._pieces is not None:
            return self._pieces
        pieces, done = [], 0
        try:
            for record in self.record["pieces"]:
                file, (first, last) = self.reader.files[count(record["file"])], record["rows"]
                start, stop = count(first) * self._row_bytes, count(last) * self._row_bytes
                if start != done:
                    raise ValueError(f"a piece of {self.key!r} is out of place")
                pieces.append(self._piece(file, record["offset"], start, stop, record["checksums"]))
                done = stop
            if done != self.nbytes:
                raise ValueError(f"the pieces of {self.key!r} do not add up")
        except MALFORMED as error:
            raise self.reader.malformed(error) from None
        self._pieces = pieces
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
            return any(file.shared for file in self.reader.files)
        return any(piece.file.shared for piece in self.pieces)

    def piece(self, rows: range | None) -> StoredTensor | None:
        """Some rows, or all, as a tensor of their own; None unless they are exactly one piece."""
        start, stop, shape = self.span(rows)
        for piece in self.pieces_over(start, start + 1):
            if (piece.start, piece.size) == (start, stop - start):
                found = {
                    "file": self.reader.numbers[piece.file.name],
                    "offset": piece.offset,
                    "rows": (0, shape[0] if shape else 1),
                    "checksums": piece.checksums,
                }
                record = {"dtype": self.dtype, "shape": list(shape), "pieces": [found]}
                return StoredTensor(self.key, record, self.reader)
        return None

    def span(self, rows: range | None) -> tuple[int, int, Shape]:
        """The first byte of some rows, the one after their last, and their shape."""
        if rows is None:
            return 0, self.nbytes, self.shape
        return (
            rows.start * self._row_bytes,
            rows.stop * self._row_bytes,
            (len(rows), *self.shape[1:]),
        )

    def read(self, rows: range | None = None) -> Tensor:
        return self.reader.read_many([(self, rows)], threads=1)[0]

    def is_known_equal(self, other: TensorRef) -> bool:
        if not other.borrowed or (other.shape, other.dtype) != (self.shape, self.dtype):
            return False
        values, size = other.read(), DTYPES[self.dtype][1]
        blocks = self.blocks_over(0, self.nbytes)
        # A block at a time, since it may have to leave a device.
        runs = (
            values.reshape(-1).split([b.size // size for b in blocks]) if blocks[1:] else [values]
        )
        return all(checksum(bytes_of(r)) == b.checksum for r, b in zip(runs, blocks, strict=False))

    def blocks(self) -> Iterator[memoryview]:
        return self.reader.fetch_each(self.blocks_over(0, self.nbytes))

    def verify(self, turn: int = 0, turns: int = 1) -> None:
        """Read it all in bounded memory, or the part that one of several turns covers."""
        blocks = self.blocks_over(0, self.nbytes)
        for block in blocks:
            block.file.check()
        due = [b for b in blocks if b.offset // CHECKSUM_BLOCK % turns == turn % turns]
        for _ in self.reader.fetch_each(due):
            pass

    def blocks_over(self, start: int, stop: int) -> list[_ChecksumBlock]:
        blocks = []
        for file, offset, first, length, checksums in self.pieces_over(start, stop):
            low, high = max(start - first, 0), min(stop - first, length)
            for at in range(low - low % CHECKSUM_BLOCK, high, CHECKSUM_BLOCK) if low < high else ():
                size, digit = min(CHECKSUM_BLOCK, length - at), at // CHECKSUM_BLOCK * 16
                expected = checksums[digit : digit + 16]
                blocks.append(
                    _ChecksumBlock(file, offset + at, first + at, size, expected, self.key)
                )
        return blocks


class SplitTensor(StoredTensor):
    """A sharded tensor. Its pieces are in the ranks' index files, which are read on demand."""

    @property
    def pieces(self) -> list[StoredChunk]:
        return self.pieces_over(0, self.nbytes)

    def pieces_over(self, start: int, stop: int) -> list[StoredChunk]:
        shards, pieces = self.reader, []
        try:
            split, size = self.record["split"], self.nbytes
            writers = shards.spread["writers"][count(split["writers"])]
            stride = count(split["rows"]) * self._row_bytes
            for number in range(start // stride, -(-min(stop, size) // stride)):
                name, offset, checksums = shards.listing(count(writers[number]))[self.key]
                file, at = shards.files[shards.numbers[name]], number * stride
                pieces.append(self._piece(file, offset, at, min(at + stride, size), checksums))
        except MALFORMED as error:
            raise shards.malformed(error) from None
        return pieces


class ShardSet:
    """Reads and verifies the blocks in a checkpoint's files."""

    def __init__(self, store: Store, document: dict[str, Any], stand_in: bool) -> None:
        self.store, self.spread = store, document.get(SPREAD, {})
        self.files = [ShardReader(store, record, stand_in) for record in document["files"]]
        self.numbers = {file.name: number for number, file in enumerate(self.files)}
        self.advance: Advance = no_progress
        """Called with the number of bytes after each read."""
        self.indexes = [
            record and StoredTensor(f"the index of rank {rank}", record, self)
            for rank, record in enumerate(self.spread.get("indexes", ()))
        ]
        self._spare: dict[_ChecksumBlock, memoryview] = {}
        """Verified blocks whose last rows have not been asked for yet."""
        self._listings: dict[int, dict[str, Any]] = {}
        self._lock = threading.Lock()

    def malformed(self, error: Exception) -> CorruptCheckpointError:
        return _malformed(self.store, error)

    def listing(self, rank: int) -> dict[str, Any]:
        """The pieces that one rank wrote, by tensor. A bad index raises one of `MALFORMED`."""
        with self._lock:
            if rank not in self._listings:
                self._listings[rank] = json.loads(b"".join(self.indexes[rank].blocks()))
            return self._listings[rank]

    def read_many(
        self, wanted: Sequence[tuple[StoredTensor, range | None]], threads: int = _READERS
    ) -> list[Tensor]:
        """Neighbours in a file share a request. `threads` are for a disk; a server has a pool.

        All memory is allocated here, since the heap of a new thread has to be faulted in anew.
        """
        import torch

        from ...tensors.memory import host_tensor

        tensors: list[Tensor] = []
        whole: _Request = []
        jobs: list[Callable[[], None]] = []
        for ref, rows in wanted:
            start, stop, shape = ref.span(rows)
            blocks = ref.blocks_over(start, stop)
            for block in blocks:  # before allocating memory for sizes from the manifest
                block.file.check()
            tensors.append(host_tensor(shape, getattr(torch, ref.dtype)))
            buffer = bytes_of(tensors[-1])
            for block in blocks:
                at = block.start - start
                room = buffer[max(at, 0) : at + block.size]
                if len(room) == block.size:
                    whole.append((block, room))
                else:
                    jobs.append(partial(self._fill_from_part, block, max(-at, 0), room))
        jobs += (partial(self._fetch, request) for request in _requests(whole))
        if self.store.remote or threads == 1 or len(jobs) < 2:
            deque(self._each(lambda job: job(), jobs), 0)
        else:
            with ThreadPoolExecutor(threads, "roptim-read") as pool:
                deque(pool.map(lambda job: job(), jobs), 0)
        return tensors

    def fetch_each(self, blocks: list[_ChecksumBlock]) -> Iterator[memoryview]:
        for block in blocks:
            block.file.check()
        return self._each(self._fetched, blocks)

    def _each(self, task: Callable[[Item], Result], items: list[Item]) -> Iterator[Result]:
        if len(items) < 2 or not self.store.remote:
            return map(task, items)
        from ..store.threads import in_order

        return in_order(task, items)

    def _fill_from_part(self, block: _ChecksumBlock, skip: int, room: memoryview) -> None:
        data = self._spare.pop(block, None) or self._fetched(block)
        room[:] = data[skip : skip + len(room)]
        if skip + len(room) < block.size:  # the next rows are likely to be read next
            self._spare[block] = data
            for oldest in list(self._spare)[:-_SPARE_BLOCKS]:
                self._spare.pop(oldest, None)

    def _fetched(self, block: _ChecksumBlock) -> memoryview:
        buffer = memoryview(bytearray(block.size))
        self._fetch([(block, buffer)])
        return buffer

    def _fetch(self, request: _Request) -> None:
        first, last = request[0][0], request[-1][0]
        first.file.read_into(first.offset, *[buffer for _, buffer in request])
        for block, buffer in request:
            if checksum(buffer) != block.checksum:
                raise block.file.corrupt(f"is damaged: {block.key!r} fails its checksum")
        self.advance(last.offset + last.size - first.offset)


def _requests(blocks: _Request) -> list[_Request]:
    requests: list[_Request] = []
    file, start, end = None, 0, 0
    for pair in sorted(blocks, key=lambda pair: (pair[0].file.name, pair[0].offset)):
        block = pair[0]
        follows = block.file is file and block.offset == end
        file, end = block.file, block.offset + block.size
        if not follows or end - start > CHECKSUM_BLOCK:
            requests.append([])
            start = block.offset
        requests[-1].append(pair)
    return requests


def _malformed(store: Store, error: Exception) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{MANIFEST} in {store.url} is malformed ({type(error).__name__}: {error!s:.200}). "
        "Use another checkpoint or copy."
    )


class Checkpoint:
    """A committed checkpoint. Opening it fetches the manifest, and no tensor.

    Raises `FileNotFoundError` if there is no manifest. The errors of a `stand_in` for a run are
    marked as such.
    """

    def __init__(self, store: Store, *, stand_in: bool = False) -> None:
        self.store = store
        self.document = read_manifest(store)
        try:
            self.shards = ShardSet(store, self.document, stand_in)
            self.files, self.indexes = self.shards.files, self.shards.indexes
            self.tensors = {
                key: (SplitTensor if "split" in record else StoredTensor)(key, record, self.shards)
                for key, record in self.document["tensors"].items()
            }
            self.nbytes = sum(tensor.nbytes for tensor in self.tensors.values())
            if self.nbytes > sum({file.name: file.size for file in self.files}.values()):
                raise ValueError("its tensors are larger than its files")
            self.snapshot: Snapshot = unflatten(self.document, self.tensors.__getitem__, store.url)
        except MALFORMED as error:
            raise _malformed(store, error) from None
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

    @contextmanager
    def showing_progress(self, verb: str) -> Iterator[None]:
        with progress(f"{verb} {self.store.name}", self.nbytes) as self.shards.advance:
            yield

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
