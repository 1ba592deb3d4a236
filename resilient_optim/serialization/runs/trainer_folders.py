"""Runs as trainers keep them: `checkpoint-N` folders, ours or stock, and DeepSpeed's steps.

Such a folder is told from the names of its files, and is pruned and copied as a whole.
"""

from __future__ import annotations

import json
import math
import re
import statistics
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..format.filenames import SHARD_NAME, STEP_NAME, numbered_folders
from ..format.manifest import MANIFEST
from ..store import DirEntry, ListingUnsupportedError, Location, StorageOptions, Store, open_store
from ..store.base import is_plain_name
from .listing import CheckpointInfo, History, Status, list_run, read_info
from .pruning import apply_verdicts
from .retention import Verdict

TRAINER_STATE = "trainer_state.json"
"""The last file that the stock Trainer writes."""
TAGS = ("latest", "latest_universal")
"""The files in which DeepSpeed names the folder of its newest step."""
SHARDED_OPTIMIZER = re.compile(r"optimizer_[0-9]+")

_FOREIGN = "foreign:"
_STEP = re.compile(r"global_step([0-9]+)")
_STATE = re.compile(
    r"(?i)optim(?:izer)?(?:[_-][^/]*)?\.(?:pt|pth|bin)|optimizer_[0-9]+/.*"
    r"|.*_(?:model|optim)_states\.pt"
)
_WITH_STATE = re.compile(r"(?i)scheduler[_0-9]*\.(?:pt|bin)|scaler\.pt|latest(?:_universal)?")
_MAYBE_STATE = re.compile(r"(?i).*\.(?:pt|pth|bin|ckpt|tar|metadata|distcp)")
_WEIGHTS = re.compile(r"(?i)(?:[^/]+/)?\w*model[-\w]*(?:\.safetensors|\.bin|/\.metadata)")
_CHUNK_BYTES = 16 << 20
_CLOCK_SECONDS = 2.0
"""File times that are closer than this say nothing of their order."""


def is_foreign(saved: CheckpointInfo) -> bool:
    return saved.id.startswith(_FOREIGN)


def is_trainers(saved: CheckpointInfo) -> bool:
    """Whether a run's checkpoint is one of these folders, and not a manager's `step-N`."""
    return not STEP_NAME.fullmatch(saved.store.name)


def named_tag(store: Store) -> str | None:
    """The folder that `latest` names, or `latest_universal` if only that one is there."""
    tags = []
    for name in TAGS:
        with suppress(FileNotFoundError):
            text = store.read(name, min(store.size(name), 256))
            tags.append(text.decode("utf-8-sig", "replace").strip())
    tags = list(filter(is_plain_name, tags))
    with suppress(ListingUnsupportedError):
        tags = [tag for tag in tags if len(tags) > 1 and store.child(tag).entries()] or tags
    return tags[0] if tags else None


def deepspeed_steps(names: Iterable[str]) -> list[tuple[int, str]]:
    return sorted((int(match[1]), match[0]) for match in map(_STEP.fullmatch, names) if match)


def files_below(store: Store) -> dict[str, DirEntry]:
    """The files at any depth, by path. A link to a folder is followed only at the top."""
    found: dict[str, DirEntry] = {}
    pending = [("", store)]
    while pending:
        prefix, folder = pending.pop()
        for entry in folder.entries():
            if not entry.is_dir:
                found[prefix + entry.name] = entry
            elif not (prefix and folder.child(entry.name).is_link()):
                pending.append((f"{prefix}{entry.name}/", folder.child(entry.name)))
    return dict(sorted(found.items()))


def folder_of(store: Store, path: str) -> Store:
    for name in path.split("/")[:-1]:
        store = store.child(name)
    return store


def list_any_run(url: Location, storage_options: StorageOptions = None) -> list[CheckpointInfo]:
    """As `list_run`, but a trainer's folder is a run too."""
    with suppress(ListingUnsupportedError):
        run = list_run(url, storage_options)
        return run or list(newest_folders(open_store(url, storage_options)))[::-1]
    return []


def newest_folders(run: Store) -> Iterator[CheckpointInfo]:
    """Each numbered folder, from the highest. Nothing if `run` is a checkpoint itself."""
    entries = run.entries()
    files = [entry.name for entry in entries if not entry.is_dir]
    folders = [entry.name for entry in entries if entry.is_dir]
    if MANIFEST in files or any(map(_STATE.fullmatch, files)):
        return
    steps, last = numbered_folders(folders), math.inf
    if not steps and not _is_finished(files):
        steps = deepspeed_steps(folders)
        if steps and TAGS[0] in files:
            if (tag := named_tag(run)) not in (numbers := {name: step for step, name in steps}):
                return  # the newest has a name of the user's own
            last = numbers[tag]
    for step, name in reversed(steps):
        saved = folder_info(run.child(name), step)
        history: History = "abandoned" if step > last else "current"
        yield replace(saved, history=history if saved.id else "unknown")


def folder_info(store: Store, step: int) -> CheckpointInfo:
    """`files` has all that lies in the folder, by path."""
    files = files_below(store)
    state = trainer_state(store) if TRAINER_STATE in files else {}
    if MANIFEST not in files or not (saved := read_info(store, step)):
        status, problem = _health(files, state)
        mark = "" if status == "unfinished" else _FOREIGN + store.name
        # Not the latest time: people add files to a checkpoint.
        created = statistics.median([entry.modified or 0.0 for entry in files.values()] or [0.0])
        saved = CheckpointInfo(step, store, status, problem, id=mark, created=created)
    sizes = {path: entry.size for path, entry in files.items()}
    return replace(saved, files=sizes, metrics=_logged(state or {}, step) | saved.metrics)


def trainer_state(store: Store) -> dict[str, Any] | None:
    with suppress(FileNotFoundError, ValueError, RecursionError):
        state = json.loads(store.read(TRAINER_STATE, store.size(TRAINER_STATE)))
        return state if isinstance(state, dict) else None
    return None


def _is_finished(files: Collection[str]) -> bool:
    """Whether it has the file that the Trainer, or Accelerate, writes last."""
    return TRAINER_STATE in files or "random_states_0.pkl" in files


def _health(files: dict[str, DirEntry], state: dict[str, Any] | None) -> tuple[Status, str]:
    """Of a folder without a manifest."""
    finished = _is_finished(files)
    has_state = any(map(_STATE.fullmatch, files))
    others = (path for path in files if not _WEIGHTS.fullmatch(path))
    if "unfinished" in files or (any(map(SHARD_NAME.fullmatch, files)) and not finished):
        return "unfinished", f"It has no {MANIFEST}: its save was cut short, or is still running."
    if state is None:
        return "damaged", f"Its {TRAINER_STATE} is cut short or malformed."
    if "training_args.bin" in files and not finished:
        return "unfinished", f"It has no {TRAINER_STATE}: its save was cut short, or still runs."
    if has_state or (not finished and any(map(_MAYBE_STATE.fullmatch, others))):
        return "ok", ""
    if not finished:
        return "unfinished", f"It has no {MANIFEST}, and no optimizer's file."
    if any(map(SHARD_NAME.fullmatch, files)):
        return "damaged", f"Its {MANIFEST} is missing."
    if any(map(_WITH_STATE.fullmatch, files)) or not any(map(_WEIGHTS.fullmatch, files)):
        return "damaged", "Its optimizer's files are missing."
    return "weights-only", "It has the weights, but no optimizer state."


def _logged(state: dict[str, Any], step: int) -> dict[str, float | None]:
    """The numbers that the Trainer logged at a step, such as `loss` and `eval_loss`."""
    history = state.get("log_history")
    return {
        name: float(value) if abs(value) < 1e308 else None
        for entry in (history if isinstance(history, list) else ())
        if isinstance(entry, dict) and entry.get("step") == step
        for name, value in entry.items()
        if type(value) in (int, float) and name != "step"
    }


def spared(verdicts: list[Verdict]) -> list[Verdict]:
    """The verdicts, but keeping what the trainer itself would go back to."""
    finished = [saved for saved, _, _ in verdicts if saved.id]
    states = (trainer_state(saved.store) for saved in reversed(finished))
    state = next(filter(None, states), {})
    best = re.split(r"[/\\]", str(state.get("best_model_checkpoint")).rstrip("/\\"))[-1]
    latest = max(finished, key=lambda saved: saved.created, default=None)

    def revised(saved: CheckpointInfo, action: Any, reason: str) -> Verdict:
        if action == "remove" and (
            saved.store.name == best or saved.step == state.get("best_global_step")
        ):
            action, reason = "keep", "the Trainer's best"
        # A run that was started again or rolled back has not yet reached the highest step.
        rewritten = saved is latest and saved.created > finished[-1].created + _CLOCK_SECONDS
        if action != "keep" and rewritten:
            action, reason = "keep", "written after the highest step"
        if action == "remove state" and is_foreign(saved) and not _has_own_weights(saved.files):
            action, reason = "keep", "its weights cannot be parted from its state"
        return Verdict(saved, action, reason)

    return [revised(*verdict) for verdict in verdicts]


def _has_own_weights(files: Collection[str]) -> bool:
    """Under ZeRO-3, the Trainer may write an adapter's file with empty tensors in it."""
    partitioned = any(path.endswith("zero_pp_rank_0_mp_rank_00_model_states.pt") for path in files)
    weights = filter(_WEIGHTS.fullmatch, files)
    return _is_finished(files) and any(not (partitioned and "adapter_" in path) for path in weights)


def thin(verdicts: Iterable[Verdict]) -> None:
    """As `apply_verdicts`, with the trainer's own files."""
    for verdict in verdicts:
        saved, action, _ = verdict
        if action == "remove":
            remove_folder(saved.store)
        elif action == "remove state" and not is_foreign(saved):
            apply_verdicts([verdict])
        elif action == "remove state":
            state = {path.partition("/")[0] for path in saved.files if _STATE.fullmatch(path)}
            _remove(saved.store, [*filter(_WITH_STATE.fullmatch, saved.files), *state])


def _commit_order(path: str) -> int:
    """The files that make a folder count as finished are written last, and removed first."""
    return {MANIFEST: 1, TRAINER_STATE: 2}.get(path, int(path.endswith((".metadata", *TAGS))))


def remove_folder(store: Store) -> None:
    names = (entry.name for entry in store.entries())
    _remove(store, sorted(names, key=_commit_order, reverse=True))
    store.remove_if_empty()


def _remove(store: Store, names: list[str]) -> None:
    """A link is removed, and not what it leads to."""
    folders = {entry.name for entry in store.entries() if entry.is_dir}
    for name in names:
        if name in folders and not store.child(name).is_link():
            remove_folder(store.child(name))
        else:
            store.remove(name)


def copy_paths(source: Store, target: Store, paths: Iterable[str]) -> None:
    """Copy files below a folder byte for byte, replacing those of the same paths."""
    target.remove(TRAINER_STATE)
    for path in sorted(paths, key=_commit_order):
        here, there = folder_of(source, path), folder_of(target, path)
        name = path.rpartition("/")[2]
        size = here.size(name)
        there.remove(name)
        there.write(name, _chunks(here, name, size), size)


def _chunks(store: Store, name: str, size: int) -> Iterator[memoryview]:
    buffer = memoryview(bytearray(min(size, _CHUNK_BYTES)))
    for offset in range(0, size, _CHUNK_BYTES):
        chunk = buffer[: size - offset]
        store.read_into(name, offset, chunk)
        yield chunk
