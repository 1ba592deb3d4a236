"""List a run, which is a directory of checkpoints called `step-<N>`. See `docs/manager.md`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ...schema.errors import CorruptCheckpointError, UnsupportedFormatError
from ...schema.records import MALFORMED, count, expect
from ...schema.text import first_few
from ..format.filenames import SHARD_NAME, STEP_NAME
from ..format.manifest import MANIFEST, NewerFormatError, read_manifest
from ..store import ListingUnsupportedError, Location, StorageOptions, Store, open_store
from .catalog import METRICS, WEIGHTS_ONLY, abridged_manifests
from .holds import hold_name
from .lineage import RUN, UNMANAGED, Lineage

Status = Literal["ok", "non-finite", "weights-only", "damaged", "unsupported", "unfinished"]
History = Literal["current", "abandoned", "other", "unknown"]


@dataclass(frozen=True)
class CheckpointInfo:
    """What the manifest says of one step of a run. No shard has been read."""

    step: int
    store: Store
    status: Status
    problem: str = ""
    """Why the status is not "ok", as a sentence."""
    history: History = "unknown"
    """"current" leads to the newest; "abandoned" was rolled back; "other" is another start's."""
    id: str = ""
    """Empty unless the manifest could be read."""
    created: float = 0.0
    lineage: Lineage = UNMANAGED
    metrics: dict[str, float | None] = field(default_factory=dict)
    files: dict[str, int] = field(default_factory=dict)
    shared: dict[str, int] = field(default_factory=dict)
    """Like `files`, the sizes by name, of those in the run's shared directory."""
    held: bool = False
    """It is neither pruned nor replaced, since a resume from it lost something."""

    @property
    def url(self) -> str:
        return self.store.url

    @property
    def managed(self) -> bool:
        return self.lineage != UNMANAGED


def list_run(url: Location, storage_options: StorageOptions = None) -> list[CheckpointInfo]:
    """A run's checkpoints by step. Empty if the location is no run, or cannot be listed."""
    store = open_store(url, storage_options)
    try:
        if any(entry.name == MANIFEST for entry in store.entries()) and _is_checkpoint(store):
            return []
        return scan(store)
    except ListingUnsupportedError:
        return []


def _is_checkpoint(store: Store) -> bool:
    saved = read_info(store, 0)
    return saved is not None and bool(saved.id)


def scan(
    run: Store, known: Iterable[CheckpointInfo] = (), *, record: bool = False
) -> list[CheckpointInfo]:
    """List a run by step. The readable manifests among `known` are not fetched again.

    Only with `record` is anything written: the run's catalog.
    """
    entries = run.entries()
    names = (STEP_NAME.fullmatch(entry.name) for entry in entries if entry.is_dir)
    stores = {int(name[1]): run.child(name[0]) for name in names if name}
    found = {saved.step: saved for saved in known if saved.id and saved.step in stores}
    steps = {store.name: step for step, store in stores.items() if step not in found}
    found |= {saved.step: saved for saved in read_infos(run, steps, record=record)}
    files = {entry.name for entry in entries if not entry.is_dir}
    return with_history(
        [replace(found[step], held=hold_name(stores[step]) in files) for step in sorted(found)]
    )


def read_infos(
    run: Store, steps: Mapping[str, int], *, record: bool = False
) -> list[CheckpointInfo]:
    """`read_info` for directories of a run, given by name, in as few requests as can be."""
    abridged = abridged_manifests(run, steps, record=record)

    def info(name: str) -> CheckpointInfo | None:
        store, step = run.child(name), steps[name]
        saved = describe(store, step, abridged[name]) if name in abridged else None
        return saved if saved and saved.id else read_info(store, step)

    if len(steps) > 1 and run.remote:
        from ..store.threads import in_order

        return list(filter(None, in_order(info, steps)))
    return list(filter(None, map(info, steps)))


def read_info(store: Store, step: int) -> CheckpointInfo | None:
    """Read the manifest in a directory. None if it has neither that nor any shard."""
    try:
        return describe(store, step, read_manifest(store))
    except FileNotFoundError:
        if not any(SHARD_NAME.fullmatch(entry.name) for entry in store.entries()):
            return None
        problem = f"It has no {MANIFEST}: its save was cut short, or is still running."
        return CheckpointInfo(step, store, "unfinished", problem)
    except NewerFormatError as error:
        return CheckpointInfo(step, store, "unsupported", str(error))
    except (CorruptCheckpointError, UnsupportedFormatError) as error:
        return CheckpointInfo(step, store, "damaged", str(error))


def describe(store: Store, step: int, document: Mapping[str, Any]) -> CheckpointInfo:
    """A key that is read here must be among those that the catalog keeps."""
    try:
        metadata = document["metadata"]
        files: dict[bool, dict[str, int]] = {False: {}, True: {}}
        for file in document["files"]:
            files[file.get("shared", False)][expect(file["name"], str)] = count(file["size"])
        # A directory that was renamed or copied by hand is no longer where its manager put it.
        managed = RUN in metadata and document["step"] == step
        return CheckpointInfo(
            step,
            store,
            *_health(document),
            id=expect(document["id"], str) or "?",
            created=min(max(0.0, float(document["created"])), 1e11),
            lineage=Lineage.from_json(metadata[RUN]) if managed else UNMANAGED,
            metrics={name: _finite(value) for name, value in metadata.get(METRICS, {}).items()},
            files=files[False],
            shared=files[True],
        )
    except MALFORMED as error:
        problem = f"{MANIFEST} in {store.url} is malformed ({error!r:.200})."
        return CheckpointInfo(step, store, "damaged", problem)


def _finite(value: Any) -> float | None:
    return float(value) if value is not None and abs(value) < float("inf") else None


def _health(document: Mapping[str, Any]) -> tuple[Status, str]:
    if keys := document.get("nonfinite"):
        return "non-finite", f"It has non-finite values in {first_few(keys)}."
    if document["metadata"].get(WEIGHTS_ONLY):
        return "weights-only", "Its optimizer state was pruned, and only its weights are left."
    return "ok", ""


def _head(run: list[CheckpointInfo]) -> CheckpointInfo | None:
    """The checkpoint that was written last. Timestamps decide only against unmanaged ones."""
    managed = max((s for s in run if s.managed), key=_age, default=None)
    plain = max((s for s in run if s.id and not s.managed), key=_age, default=None)
    if not managed or not plain:
        return managed or plain
    later = plain.created > managed.created and not managed.lineage.includes(UNMANAGED, plain.step)
    return plain if later else managed


def _age(saved: CheckpointInfo) -> tuple[int, float, int]:
    return saved.lineage.sequence, saved.created if saved.managed else 0.0, saved.step


def with_history(run: list[CheckpointInfo], lineage: Lineage | None = None) -> list[CheckpointInfo]:
    """The run with `history` set relative to a lineage: by default, the newest checkpoint's."""
    if lineage is None:
        head = _head(run)
        lineage = head.lineage if head else UNMANAGED

    def history(saved: CheckpointInfo) -> History:
        if not saved.id:
            return "unknown"
        if lineage.includes(saved.lineage, saved.step):
            return "current"
        return "abandoned" if saved.lineage.root == lineage.root else "other"

    return [replace(saved, history=history(saved)) for saved in run]


def latest_written(run: Iterable[CheckpointInfo]) -> list[CheckpointInfo]:
    return sorted(run, key=_age, reverse=True)


def newest_first(run: list[CheckpointInfo]) -> list[CheckpointInfo]:
    """The order in which to try checkpoints: the current history backwards, then the rest.

    One whose manifest cannot be read may be of the current history, and goes there by its step.
    """
    current = [saved for saved in run if saved.history in ("current", "unknown")]
    return [
        *sorted(current, key=lambda saved: -saved.step),
        *latest_written(saved for saved in run if saved.history == "abandoned"),
        *latest_written(saved for saved in run if saved.history == "other"),
    ]


def newest(run: list[CheckpointInfo]) -> CheckpointInfo | None:
    """The checkpoint that is opened when a run's location is given."""
    return next((saved for saved in newest_first(run) if saved.status == "ok"), None)
