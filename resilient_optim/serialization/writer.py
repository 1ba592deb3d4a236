"""Write a checkpoint: the shards under new names first, then the manifest, which commits them."""

from __future__ import annotations

import re
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from .._version import __version__
from ..schema.errors import CheckpointExistsError, ResilientOptimError
from ..schema.snapshot import TensorRef
from .document import Flat
from .manifest import MANIFEST, MAX_BYTES, seal
from .reader import Checkpoint
from .shards import Shard
from .store import Store

SHARD_NAME = re.compile(r"(model|optimizer|extras)-(?P<save>[0-9a-f]{12})-\d{5,}\.safetensors")
_SHARD_BYTES = 2 << 30
_SHARD_TENSORS = 100_000  # keeps a header far below the 100 MB that safetensors reads


def write_checkpoint(store: Store, flat: Flat, *, overwrite: bool = False) -> None:
    """Until the commit, whatever checkpoint was there stays whole; on failure nothing is left."""
    replaced = _files_to_replace(store, overwrite)
    save = uuid.uuid4().hex[:12]
    shards = [
        Shard(f"{section}-{save}-{number:05d}.safetensors", tensors)
        for section, everything in flat.sections.items()
        for number, tensors in enumerate(_split(everything))
    ]
    manifest = None
    try:
        for shard in shards:
            store.write(shard.name, shard.chunks(), shard.size)
        stamp = {"id": save, "created": time.time(), "writer": __version__}
        manifest = seal(stamp | flat.document | _index(shards))
        store.commit(MANIFEST, manifest, overwrite=overwrite)
    except BaseException as error:
        if manifest is None or not _may_have_committed(store, manifest):
            _remove(store, [shard.name for shard in shards])
        if isinstance(error, FileExistsError):
            raise _exists(store) from None
        raise
    _remove(store, replaced)


def _split(tensors: Mapping[str, TensorRef]) -> Iterator[dict[str, TensorRef]]:
    batch: dict[str, TensorRef] = {}
    size = 0
    for key, ref in tensors.items():
        if batch and (size + ref.nbytes > _SHARD_BYTES or len(batch) == _SHARD_TENSORS):
            yield batch
            batch, size = {}, 0
        batch[key] = ref
        size += ref.nbytes
    if batch:
        yield batch


def _index(shards: list[Shard]) -> dict[str, Any]:
    tensors = {
        key: {
            "dtype": ref.dtype,
            "shape": ref.shape,
            "pieces": [
                {
                    "file": number,
                    "offset": shard.offsets[key],
                    "rows": (0, ref.shape[0] if ref.shape else 1),
                    "checksums": shard.checksums[key],
                }
            ],
        }
        for number, shard in enumerate(shards)
        for key, ref in shard.tensors.items()
    }
    return {"files": [shard.record() for shard in shards], "tensors": tensors}


def _exists(store: Store) -> CheckpointExistsError:
    return CheckpointExistsError(
        f"{store.url} already holds a checkpoint, which was left as it is. Choose another "
        "location, or pass overwrite=True."
    )


def _files_to_replace(store: Store, overwrite: bool) -> list[str]:
    try:
        store.size(MANIFEST)
    except FileNotFoundError:
        return []
    if not overwrite:
        raise _exists(store)
    try:
        return [file.name for file in Checkpoint(store).files if not file.shared]
    except ResilientOptimError:
        return []  # a damaged manifest is no list to delete by


def _may_have_committed(store: Store, manifest: bytes) -> bool:
    """A commit can fail after taking effect, as when its reply is lost."""
    try:
        return store.read(MANIFEST, MAX_BYTES) == manifest
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


def _remove(store: Store, names: list[str]) -> None:
    """Best effort: a file that no manifest names costs only space."""
    with suppress(OSError):
        for name in filter(SHARD_NAME.fullmatch, names):
            store.remove(name)
        if names:
            store.remove_if_empty()
