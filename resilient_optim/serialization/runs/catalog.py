"""A cache of a run's manifests, abridged, so that listing 1,000 steps takes a few requests.

It decides nothing. An entry is used only while a fresh listing of the store shows its manifest in
the version that was read, so a catalog that is stale, damaged or another writer's costs only time.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from ...schema.errors import CorruptCheckpointError, ResilientOptimError, UnsupportedFormatError
from ...schema.records import MALFORMED
from ..format.manifest import MANIFEST, MAX_BYTES, read_manifest, seal, unseal
from ..store import Store
from .lineage import RUN

CATALOG = "roptim-catalog.json"
METRICS = "metrics"
WEIGHTS_ONLY = "weights_only"
FEW = 8
"""Up to this many directories are cheaper to ask one by one."""


def contents(run: Store, names: Collection[str]) -> dict[str, dict[str, str]]:
    """`Store.tree`, if that is cheaper than asking these directories."""
    return run.tree(len(names) // 2) if len(names) > FEW else {}


def abridged_manifests(run: Store, names: Collection[str], *, record: bool) -> dict[str, Any]:
    """What `describe` needs, by directory. One that is left out has to be read on its own.

    With `record`, the catalog is brought up to date, if the store allows it.
    """
    tree = contents(run, names)
    versions = {name: version for name in names if (version := tree.get(name, {}).get(MANIFEST))}
    if not versions:
        return {}
    from ..store.threads import in_order

    stored: dict[str, Any] = {}
    with suppress(FileNotFoundError, ResilientOptimError, *MALFORMED):
        entries = unseal(run.read(CATALOG, MAX_BYTES + 1), CATALOG)["manifests"]
        stored = {name: (version, document) for name, (version, document) in entries.items()}

    def entry(name: str) -> tuple[str, Any]:
        if name in stored and stored[name][0] == versions[name]:
            return stored[name]
        return versions[name], _abridged(run.child(name))

    found = {n: e for n, e in zip(versions, in_order(entry, versions), strict=True) if e[1]}
    if record and found != stored:
        with suppress(ResilientOptimError, ValueError):
            run.commit(CATALOG, seal({"manifests": found}), overwrite=True)
    return {name: document for name, (_, document) in found.items()}


def _abridged(store: Store) -> dict[str, Any] | None:
    def only(source: dict[str, Any], *keys: str) -> dict[str, Any]:
        return {key: source[key] for key in keys if key in source}

    with suppress(FileNotFoundError, CorruptCheckpointError, UnsupportedFormatError, *MALFORMED):
        document = read_manifest(store)
        return only(document, "id", "created", "step", "nonfinite") | {
            "metadata": only(document["metadata"], RUN, METRICS, WEIGHTS_ONLY),
            "files": [only(file, "name", "size", "shared") for file in document["files"]],
        }
    return None
