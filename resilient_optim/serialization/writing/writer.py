"""Write a checkpoint: the shards under new names first, then the manifest, which commits them."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, CancelledError, wait
from contextlib import contextmanager, suppress
from typing import Any

from ..._version import __version__
from ...schema.errors import CheckpointExistsError, InvalidArgumentError, StorageError
from ...schema.snapshot import TensorRef
from ..format.document import FlatSnapshot
from ..format.filenames import FROZEN, SHARED, STEP_NAME, shard_name
from ..format.finite import FiniteCheck, finite_checks
from ..format.index import Index
from ..format.manifest import MANIFEST, SPREAD, manifest_bytes, seal
from ..format.shard_writer import SMALL, ShardWriter
from ..progress import progress
from ..runs.garbage import abort_dead_uploads, remove_leftovers, running_save
from ..runs.holds import how_to_release, is_held
from ..runs.lineage import RUN
from ..runs.listing import read_info
from ..store import ListingUnsupportedError, Store
from ..store.threads import LastingExecutor

Sections = Mapping[str, Mapping[str, TensorRef]]
_SHARD_BYTES = 2 << 30
_SHARD_TENSORS = 100_000  # keeps a header far below the 100 MB that safetensors reads
_WORTH_THREADS = 8 << 20
_LOST_RACE = "Another writer committed it first. Give each job a location of its own."


def write_checkpoint(store: Store, flat: FlatSnapshot, *, overwrite: bool = False) -> None:
    """Write and commit. An earlier checkpoint stays whole until then; a failure leaves nothing."""
    # A copy or conversion of a run's checkpoint is not part of that run's history.
    metadata = {key: value for key, value in flat.document["metadata"].items() if key != RUN}
    write_as_it_is(store, flat._replace(document=flat.document | {"metadata": metadata}), overwrite)


def write_as_it_is(store: Store, flat: FlatSnapshot, overwrite: bool) -> None:
    """As `write_checkpoint`, but with the run's lineage left in the metadata."""
    check_destination(store, overwrite)
    with drafting(store) as draft:
        index = draft.write(flat.sections, finite_checks(flat.document), Index())
        draft.commit(flat.document, index, overwrite=overwrite)


def check_destination(store: Store, overwrite: bool) -> None:
    """Refuse a run or an existing checkpoint early. Only the commit decides a race."""
    with suppress(ListingUnsupportedError):
        if any(entry.is_dir and STEP_NAME.fullmatch(entry.name) for entry in store.entries()):
            raise InvalidArgumentError(
                f"{store.url} is a run, which a checkpoint in its place would hide. Choose a "
                "directory beside it or in it, such as final."
            )
    if overwrite:
        if STEP_NAME.fullmatch(store.name) and _seems_held(store):
            raise held_error(store)
        abort_dead_uploads(store, run=False)
    else:
        with suppress(FileNotFoundError):
            store.size(MANIFEST)
            raise exists_error(store)


def _seems_held(store: Store) -> bool:
    try:
        return is_held(store) and store.size(MANIFEST) >= 0
    except (FileNotFoundError, StorageError):  # the credentials may reach this directory only
        return False


def held_error(store: Store) -> CheckpointExistsError:
    return exists_error(
        store,
        "It is held, since a resume from it lost something, so save another step. "
        + how_to_release(store),
    )


def exists_error(store: Store, why: str = "") -> CheckpointExistsError:
    advice = why or "Choose another location, or pass overwrite=True."
    return CheckpointExistsError(
        f"{store.url} already holds a checkpoint, which was left as it is. {advice}"
    )


@contextmanager
def drafting(store: Store) -> Iterator[Draft]:
    """Begin a save. If the block fails before the commit, what it wrote is removed."""
    with suppress(StorageError):
        # First, since a job that is killed in every save would never reach a later clean-up.
        remove_leftovers(store)
    with running_save() as save:
        draft = Draft(store, save)
        try:
            yield draft
        except BaseException:
            draft.discard()
            raise


class Draft:
    """A checkpoint that is not committed yet. `write` and `commit` share nothing but the index."""

    def __init__(self, store: Store, save: str, rank: int = 0) -> None:
        self.store, self.save, self._rank = store, save, rank
        self._shards: list[ShardWriter] = []
        self.maybe_committed = False
        """The commit has taken effect, or may yet, so no file must be removed."""

    def _directory(self, shared: bool) -> Store:
        return self.store.parent().child(SHARED) if shared else self.store

    def write(self, sections: Sections, checks: Mapping[str, FiniteCheck], index: Index) -> Index:
        """Write tensors, and add them to the index. The section "frozen" is shared by the run."""
        shards = [
            ShardWriter(
                shard_name(kind, self.save, number, self._rank), tensors, shared=kind == FROZEN
            )
            for kind, everything in sections.items()
            for number, tensors in enumerate(_split(everything))
        ]
        self._shards += shards
        size, failed = sum(shard.size for shard in shards), threading.Event()

        def chunks(shard: ShardWriter) -> Iterator[bytes | memoryview]:
            for chunk in shard.chunks(checks):
                if failed.is_set():
                    raise CancelledError
                yield chunk
                advance(len(chunk))

        def send(shard: ShardWriter) -> None:
            self._directory(shard.shared).write(shard.name, chunks(shard), shard.size)

        with progress(f"Writing {self.store.name}", size) as advance:
            if size < _WORTH_THREADS or not all(map(_is_in_memory, shards)):
                for shard in shards:
                    send(shard)
            else:
                with LastingExecutor(self.store.concurrency, "roptim-write") as pool:
                    try:
                        jobs = [pool.submit(send, shard) for shard in shards]
                        for job in wait(jobs, return_when=FIRST_EXCEPTION).done:
                            job.result()
                    finally:
                        failed.set()
        for shard in shards:
            index.add_written(shard)
        return index

    def commit(
        self,
        document: Mapping[str, Any],
        index: Index,
        *,
        overwrite: bool = False,
        only_over: bytes | None = None,
    ) -> dict[str, Any]:
        """Publish the manifest, and return it. `only_over` is the one that it may replace."""
        stamp = {"id": self.save, "created": time.time(), "writer": __version__}
        kept = {key: value for key, value in document.items() if key not in (*stamp, SPREAD)}
        whole = stamp | kept | index.to_json()
        manifest = seal(whole)
        self._check_present(index)
        replaced = read_info(self.store, 0) if overwrite else None
        if only_over is not None and manifest_bytes(self.store) not in (only_over, None):
            raise exists_error(self.store, _LOST_RACE)
        self.maybe_committed = True
        try:
            self.store.commit(MANIFEST, manifest, overwrite=overwrite)
        except FileExistsError:
            self.maybe_committed = False
            raise exists_error(self.store, _LOST_RACE) from None
        except StorageError:
            # A commit can fail after taking effect, and a server may yet carry it out later.
            with suppress(StorageError):
                self.maybe_committed = self.store.remote or manifest_bytes(self.store) == manifest
            raise
        if overwrite:
            with suppress(StorageError):  # a file that no manifest names costs only space
                remove_leftovers(self.store, replaced.files if replaced else ())
        return whole

    def _check_present(self, index: Index) -> None:
        """Raise if a file is gone: a long stall makes a save look dead to garbage collection."""
        for shared in {file.get("shared", False) for file in index.files.values()}:
            directory = self._directory(shared)
            names = {entry.name for entry in directory.entries()}
            for name, file in index.files.items():
                if file.get("shared", False) == shared and name not in names:
                    raise StorageError(
                        f"{name} was removed from {directory.url} during the save, so "
                        "nothing was committed. Save again. If several ranks save, they must all "
                        "see the same storage."
                    )

    def discard(self) -> None:
        """Remove what was written, unless the commit may have taken effect."""
        if self.maybe_committed:
            return
        with suppress(StorageError):
            for shard in self._shards:
                self._directory(shard.shared).remove(shard.name)
            if self._shards:
                self.store.remove_if_empty()


def _is_in_memory(shard: ShardWriter) -> bool:
    """Other tensors are computed or fetched as they are read, which is best done one by one."""
    refs = shard.tensors.values()
    return all(r.borrowed or getattr(r, "staged", False) or r.nbytes <= SMALL for r in refs)


def _split(tensors: Mapping[str, TensorRef]) -> Iterator[dict[str, TensorRef]]:
    batch: dict[str, TensorRef] = {}
    size = 0
    for key, ref in tensors.items():
        own = ref.nbytes
        if batch and (size + own > _SHARD_BYTES or len(batch) == _SHARD_TENSORS):
            yield batch
            batch, size = {}, 0
        batch[key] = ref
        size += own
    if batch:
        yield batch
