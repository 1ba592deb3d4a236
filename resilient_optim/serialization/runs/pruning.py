"""Remove checkpoints, state and leftovers from a run, in an order that is safe to interrupt."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress

from ..format.filenames import SHARED, SHARED_NAME, STEP_NAME, section_of
from ..format.index import Index
from ..format.manifest import MANIFEST, SPREAD, seal
from ..format.reader import Checkpoint
from ..store import DirEntry, Store
from .catalog import WEIGHTS_ONLY, contents
from .garbage import abort_dead_uploads, find_leftovers, of_ended_saves, remove_leftovers
from .holds import is_held
from .listing import CheckpointInfo, read_info, read_infos
from .retention import Verdict

Leftover = tuple[Store, DirEntry]


def apply_verdicts(verdicts: Iterable[Verdict]) -> set[str]:
    """Remove what the verdicts say. Returns the shared files that removed checkpoints used."""
    released: set[str] = set()
    for saved, action, _ in verdicts:
        if action == "keep":
            continue
        now = read_info(saved.store, saved.step)
        if now is None or now.id != saved.id or is_held(saved.store):
            continue  # it was removed, replaced or held after the verdict
        if action == "remove":
            saved.store.remove(MANIFEST)  # first: half a checkpoint must not look like a whole one
            released.update(saved.shared)
        else:
            with suppress(FileNotFoundError):
                _remove_state(Checkpoint(saved.store))
        remove_leftovers(saved.store, saved.files)
        saved.store.remove_if_empty()
    return released


def _remove_state(checkpoint: Checkpoint) -> None:
    index, document = Index(), checkpoint.document
    for key, tensor in checkpoint.tensors.items():
        if tensor.section == "optimizer":
            continue
        if "split" in tensor.record:
            index.tensors[key] = tensor.record
        else:
            index.add_stored(key, tensor)
    if checkpoint.indexes:
        files = (file for file in checkpoint.files if section_of(file.name) != "optimizer")
        index.files |= {file.name: file.record for file in files}
        index.writers = document[SPREAD]["writers"]
        index.indexes = [index.named(each) if each else None for each in checkpoint.indexes]
    metadata = document["metadata"] | {WEIGHTS_ONLY: True}
    changes = {"optimizers": {}, "declarations": [], "metadata": metadata} | index.to_json()
    checkpoint.store.commit(MANIFEST, seal(document | changes), overwrite=True)


def step_directories(run: Store) -> list[Store]:
    return [run.child(e.name) for e in run.entries() if e.is_dir and STEP_NAME.fullmatch(e.name)]


def leftovers_in(
    run: Store,
    directories: Collection[Store],
    kept: Collection[CheckpointInfo],
    released: Collection[str] = (),
) -> list[Leftover]:
    """What stopped saves left in some directories, and the shared files that nothing uses."""
    tree = contents(run, [directory.name for directory in directories])
    clean = {
        s.store.name for s in kept if tree.get(s.store.name, {}).keys() == {MANIFEST, *s.files}
    }
    suspects = (d for d in directories if d.name not in clean and not d.is_link())
    found = [(directory, entry) for directory in suspects for entry in find_leftovers(directory)]
    shared = run.child(SHARED)
    entries = [entry for entry in shared.entries() if SHARED_NAME.fullmatch(entry.name)]
    unused = of_ended_saves(entries, SHARED_NAME) | set(released)
    unused -= {name for saved in kept for name in saved.shared}
    if unused and not shared.is_link():
        # Twice, since a checkpoint may be committed and its parent pruned during one listing.
        first, second = _references(run), _references(run)
        if first is not None and first == second:
            unused -= set().union(*first.values())
            found += [(shared, entry) for entry in entries if entry.name in unused]
    return found


def _references(run: Store) -> dict[str, set[str]] | None:
    """The shared files that each directory, of any name, uses. None if a manifest is unreadable."""
    found = read_infos(run, {entry.name: 0 for entry in run.entries() if entry.is_dir})
    if any(saved.status in ("damaged", "unsupported") for saved in found):
        return None
    return {f"{saved.store.name}/{saved.id}": set(saved.shared) for saved in found}


def collect_garbage(
    run: Store, kept: list[CheckpointInfo], released: Collection[str] = (), *, thorough: bool
) -> list[Leftover]:
    """Remove leftovers, and return them. Committed steps are searched only if `thorough`."""
    unfinished = [saved.store for saved in kept if saved.status == "unfinished"]
    directories = step_directories(run) if thorough else unfinished
    found = leftovers_in(run, directories, kept, released)
    for store, entry in found:
        store.remove(entry.name)
    for directory in directories:
        directory.remove_if_empty()
    if thorough:
        abort_dead_uploads(run, run=True)
    return found
