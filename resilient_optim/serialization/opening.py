"""Open the checkpoint, run or other tool's file at a location that a user gave.

A run stands for its newest usable checkpoint. Damage to tensors shows only when they are read, so
a function that reads them is wrapped in `passing_over_damage`, and starts again with an older one.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import wraps
from itertools import chain
from typing import Any, NamedTuple, ParamSpec, TypeVar

from ..schema.errors import CorruptCheckpointError, UnsupportedFormatError, warn
from ..schema.snapshot import Snapshot
from .format.filenames import SHARD_NAME, STEP_NAME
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
    foreign: set[str]
    """The URLs of other tools' checkpoints that stand for a run. Their errors name only a file."""


class Candidate(NamedTuple):
    """A checkpoint that a run might stand for, unless there is a `problem`."""

    title: str
    store: Store
    problem: str
    foreign: bool = False


_findings: ContextVar[Findings] = ContextVar("findings")


def findings() -> Findings:
    return _findings.get(Findings({}, set(), set()))


def passing_over_damage(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Call `function` again whenever a run's stand-in proves damaged. It must fail cleanly."""

    @wraps(function)
    def repeating(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        damaged, _, foreign = learnt = Findings({}, set(), set())
        token = _findings.set(learnt)
        try:
            while True:
                try:
                    return function(*args, **kwargs)
                except CorruptCheckpointError as error:
                    named = (u for u in foreign if re.search(re.escape(u) + "[/ ]", str(error)))
                    at = error._stand_in or next(named, None)
                    if at is None or at in damaged:
                        raise
                    damaged[at] = str(error)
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
    chosen, skipped = _choose(store)
    return (chosen, skipped) if isinstance(chosen, Checkpoint) else (None, [])


def choose(store: Store) -> Checkpoint | Store:
    """Our checkpoint at a location or in the run there, or else where another tool's may be."""
    chosen, skipped = _choose(store)
    tell(skipped)
    return chosen or store


def _choose(store: Store) -> tuple[Checkpoint | Store | None, list[str]]:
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
    checkpoint, skipped = _first_usable(store, _folders(store))
    if checkpoint is None and skipped:
        raise _none_usable(store, skipped)
    return checkpoint, skipped


def _steps(store: Store) -> Iterator[Candidate]:
    from .runs.listing import newest_first, scan

    for saved in newest_first(scan(store)):
        if saved.status == "unsupported":
            raise NewerFormatError(saved.problem)
        yield Candidate(f"step {saved.step}", saved.store, saved.problem)


def _folders(store: Store) -> Iterator[Candidate]:
    """A trainer's folders. In a run that saves only the model, the newest serves all the same."""
    from .runs.trainer_folders import is_foreign, newest_folders

    run = newest_folders(store)
    passed = []
    for saved in run:
        passed.append(saved)
        if saved.status not in ("weights-only", "unfinished"):
            break
    stateless = all(saved.status in ("weights-only", "unfinished") for saved in passed)
    for saved in chain(passed, run):
        if saved.status == "unsupported":
            raise NewerFormatError(saved.problem)
        if saved.history != "abandoned":
            problem = "" if stateless and saved.id else saved.problem
            yield Candidate(saved.store.name, saved.store, problem, is_foreign(saved))


def _first_usable(
    run: Store, candidates: Iterator[Candidate]
) -> tuple[Checkpoint | Store | None, list[str]]:
    skipped: list[str] = []
    damaged = findings().damaged
    for title, store, problem, foreign in candidates:
        if not (problem := problem or damaged.get(store.url, "")):
            if foreign:
                findings().foreign.add(store.url)
                return store, skipped
            try:
                checkpoint = Checkpoint(store, stand_in=True)
                checkpoint.check_sizes(shared=False)  # a load may do without a shared file
            except CorruptCheckpointError as error:
                problem = damaged[store.url] = str(error)
            except FileNotFoundError:
                problem = "It was removed while being opened."
            else:
                checkpoint.snapshot.notes.append(_standing_in(run, title))
                return checkpoint, skipped
        skipped.append(f"Skipped {title}. {problem}")
    return None, skipped


def _standing_in(run: Store, title: str) -> str:
    return f"{run.url} is a run, and {title} is its newest usable checkpoint."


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


def require_state(snapshot: Snapshot) -> None:
    if not snapshot.optimizers:
        raise UnsupportedFormatError(
            f"{snapshot.source} holds only a model's weights, and no optimizer state."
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
    store = locate(url, storage_options)
    if isinstance(chosen := choose(store), Checkpoint):
        return chosen.snapshot
    from . import foreign

    snapshot = foreign.read(chosen, storage_options=storage_options, model=model, live=live)
    if repair or live:
        require_state(snapshot)
    if chosen is not store:
        snapshot.notes.insert(0, _standing_in(store, chosen.name))
    return foreign.repaired(snapshot) if repair else snapshot
