"""Open the checkpoint, run or other tool's file at a location that a user gave.

A run stands for its newest usable checkpoint. Damage to tensors shows only when they are read, so
a function that reads them is wrapped in `passing_over_damage`, and starts again with an older one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

from ..schema.errors import CorruptCheckpointError, warn
from ..schema.snapshot import Snapshot
from .format.filenames import SHARD_NAME, STEP_NAME, numbered_folders
from .format.manifest import MANIFEST, NewerFormatError
from .format.reader import Checkpoint
from .store import ListingUnsupportedError, Location, StorageOptions, Store, open_store

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Findings(NamedTuple):
    """What one call has learnt, over all its attempts."""

    damaged: dict[str, str]
    """The problem of each checkpoint that failed, by URL."""
    told: set[str]


class Candidate(NamedTuple):
    """A checkpoint that a run might stand for, unless there is a `problem`."""

    title: str
    store: Store
    problem: str


_findings: ContextVar[Findings] = ContextVar("findings")


def findings() -> Findings:
    return _findings.get(Findings({}, set()))


def passing_over_damage(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Call `function` again whenever a run's stand-in proves damaged. It must fail cleanly."""

    @wraps(function)
    def repeating(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        damaged: dict[str, str] = {}
        token = _findings.set(Findings(damaged, set()))
        try:
            while True:
                try:
                    return function(*args, **kwargs)
                except CorruptCheckpointError as error:
                    if error._stand_in is None or error._stand_in in damaged:
                        raise
                    damaged[error._stand_in] = str(error)
        finally:
            _findings.reset(token)

    return repeating


def tell(skipped: list[str]) -> None:
    """Warn of what was skipped, but not again at each attempt."""
    told = findings().told
    warn(*(text for text in skipped if text not in told))
    told.update(skipped)


def locate(url: Location, storage_options: StorageOptions = None) -> Store:
    """The directory at a location. The path of a manifest means the directory that holds it."""
    store = open_store(url, storage_options)
    return store.parent() if store.name == MANIFEST else store


def open_checkpoint(url: Location, storage_options: StorageOptions = None) -> Checkpoint | None:
    """Our own checkpoint at a location, or the newest of the run there. None if it has neither."""
    checkpoint, skipped = choose_checkpoint(locate(url, storage_options))
    tell(skipped)
    return checkpoint


def choose_checkpoint(store: Store) -> tuple[Checkpoint | None, list[str]]:
    """As `open_checkpoint`, but the warnings are returned."""
    try:
        return Checkpoint(store), []
    except FileNotFoundError:
        pass
    try:
        names = [entry.name for entry in store.entries()]
    except ListingUnsupportedError:
        return None, []
    if any(map(STEP_NAME.fullmatch, names)):
        checkpoint, skipped = _first_usable(store, _steps(store))
        if checkpoint:
            return checkpoint, skipped
        if skipped:
            raise _none_usable(store, skipped)
    _refuse_uncommitted(store, names)
    checkpoint, skipped = _first_usable(store, numbered(store, names))
    if checkpoint is None and any(not folder.problem for folder in numbered(store, names)):
        raise _none_usable(store, skipped)
    return checkpoint, skipped if checkpoint else []


def _steps(store: Store) -> Iterator[Candidate]:
    from .runs.listing import newest_first, scan

    for saved in newest_first(scan(store)):
        if saved.status == "unsupported":
            raise NewerFormatError(saved.problem)
        yield Candidate(f"step {saved.step}", saved.store, saved.problem)


def numbered(store: Store, names: list[str]) -> Iterator[Candidate]:
    """A trainer's `checkpoint-N` folders from the newest, as far as one of a stock trainer."""
    for _, name in reversed(numbered_folders(names)):
        files = {entry.name for entry in store.child(name).entries()}
        if MANIFEST in files:
            yield Candidate(name, store.child(name), "")
        elif {"optimizer.pt", "optimizer.bin"}.isdisjoint(map(str.lower, files)):
            yield Candidate(name, store.child(name), f"It has no {MANIFEST}.")
        else:
            return


def _first_usable(
    run: Store, candidates: Iterator[Candidate]
) -> tuple[Checkpoint | None, list[str]]:
    skipped: list[str] = []
    damaged = findings().damaged
    for title, store, problem in candidates:
        if not (problem := problem or damaged.get(store.url, "")):
            try:
                checkpoint = Checkpoint(store, stand_in=True)
                checkpoint.check_sizes(shared=False)  # a load may do without a shared file
            except CorruptCheckpointError as error:
                problem = damaged[store.url] = str(error)
            except FileNotFoundError:
                problem = "It was removed while being opened."
            else:
                checkpoint.snapshot.notes.append(
                    f"{run.url} is a run, and {title} is its newest usable checkpoint."
                )
                return checkpoint, skipped
        skipped.append(f"Skipped {title}. {problem}")
    return None, skipped


def _none_usable(run: Store, skipped: list[str]) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"The run {run.url} has no usable checkpoint. {' '.join(skipped[:5])} "
        "To open one all the same, give its own directory."
    )


def _refuse_uncommitted(store: Store, names: list[str]) -> None:
    if any(map(SHARD_NAME.fullmatch, names)):
        raise CorruptCheckpointError(
            f"{store.url} has shards, but {MANIFEST} is missing: the save never finished, or the "
            "copy is incomplete. Use another checkpoint or copy."
        )


def open_snapshot(
    url: Location,
    storage_options: StorageOptions = None,
    *,
    model: Any = None,
    live: Snapshot | None = None,
    repair: bool = False,
) -> Snapshot:
    """The state at a location, ours or another tool's.

    `model` and `live` help to name state that was saved by position. `repair` mends the known
    faults of other tools' state, for callers that will train on it.
    """
    if checkpoint := open_checkpoint(url, storage_options):
        return checkpoint.snapshot
    from . import foreign

    snapshot = foreign.read(url, storage_options=storage_options, model=model, live=live)
    return foreign.repaired(snapshot) if repair else snapshot
