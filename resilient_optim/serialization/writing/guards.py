"""Check an offline command's output: it never overlaps an input, or replaces anything unasked."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ...schema.errors import CheckpointExistsError, InvalidArgumentError
from ..format.filenames import SHARD_NAME, TEMPORARY_NAME
from ..format.manifest import MANIFEST
from ..store import Location, StorageOptions, Store, open_store
from ..store.local import LocalStore


def output_folder(
    url: Location, *, inputs: Iterable[Location], overwrite: bool, storage_options: StorageOptions
) -> Store:
    """The folder to write into, or an error. Cheap: call it before any long work."""
    store = _apart_from(inputs, url, storage_options)
    if _is_file(store):
        raise CheckpointExistsError(
            f"{store.url} is a file, and the output is a folder. Choose another location."
        )
    # Shards with no manifest are what a killed run leaves, and must not stand in its way.
    names = (entry.name for entry in store.entries())
    if not (
        overwrite or all(SHARD_NAME.fullmatch(n) or TEMPORARY_NAME.fullmatch(n) for n in names)
    ):
        raise _taken(store)
    return store


def output_file(
    url: Location, *, inputs: Iterable[Location], overwrite: bool, storage_options: StorageOptions
) -> Store:
    """The same for an output that is one file: `store.name` in `store.parent()`."""
    store = _apart_from(inputs, url, storage_options)
    if store.entries() or (isinstance(store, LocalStore) and os.path.isdir(store.path)):
        raise CheckpointExistsError(
            f"{store.url} is a folder, and the output is one file. Add the file's name."
        )
    if not overwrite and _is_file(store):
        raise _taken(store)
    return store


def _apart_from(
    inputs: Iterable[Location], url: Location, storage_options: StorageOptions
) -> Store:
    store = open_store(url, storage_options)
    for location in inputs:
        source = open_store(location, storage_options)
        check_apart(source.parent() if source.name in (MANIFEST, ".metadata") else source, store)
    return store


def check_apart(source: Store, output: Store) -> None:
    here, there = _canonical(output), _canonical(source)
    if here.startswith(there) or there.startswith(here):
        relation = "is" if here == there else "lies in" if len(here) > len(there) else "holds"
        raise InvalidArgumentError(
            f"The output {output.url} {relation} the input {source.url}, and an input is never "
            "changed. Choose another location."
        )


def _canonical(store: Store) -> str:
    """A location as a canonical string that ends in a separator, for tests of prefixes."""
    if isinstance(store, LocalStore):
        return os.path.join(os.path.normcase(os.path.realpath(store.path)), "")
    return store.url.replace("s3a://", "s3://").replace("gcs://", "gs://").rstrip("/") + "/"


def _is_file(store: Store) -> bool:
    parent = store.parent() if store.name else store
    try:
        return parent.url != store.url and parent.size(store.name) >= 0
    except FileNotFoundError:
        return False


def _taken(store: Store) -> CheckpointExistsError:
    return CheckpointExistsError(
        f"{store.url} already exists, and was left as it is. Choose another location, or pass "
        "--overwrite (overwrite=True)."
    )
