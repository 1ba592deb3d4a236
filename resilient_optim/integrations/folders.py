"""A trainer's numbered checkpoint folders on any store: which to resume, rotation and copying."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..schema.errors import CorruptCheckpointError, ResilientOptimWarning
from ..schema.text import printable
from ..serialization.format.filenames import SHARD_NAME, numbered_folders
from ..serialization.format.manifest import MANIFEST
from ..serialization.runs.listing import CheckpointInfo, read_info
from ..serialization.runs.trainer_folders import (
    TRAINER_STATE,
    copy_paths,
    files_below,
    remove_folder,
)
from ..serialization.store import StorageOptions, Store, open_store
from ..serialization.store.syscalls import when_free

UNFINISHED = "unfinished"
"""Marks a folder whose background save is not committed, though the Trainer's files are there."""


@dataclass
class TrainerFolder:
    """A trainer's output folder, or a checkpoint in it. `url` may hold credentials."""

    url: str
    options: StorageOptions = None

    @cached_property
    def store(self) -> Store:
        return open_store(self.url, self.options)

    @cached_property
    def saved(self) -> CheckpointInfo | None:
        """Our checkpoint in it, if a manifest was committed."""
        saved = read_info(self.store, 0)
        return saved if saved and saved.status != "unfinished" else None

    def child(self, name: str) -> TrainerFolder:
        return TrainerFolder(f"{self.url.rstrip('/')}/{name}", self.options)

    def parent(self) -> TrainerFolder:
        return TrainerFolder(os.path.dirname(self.url.rstrip("/")) or os.curdir, self.options)

    def checkpoint(self, step: int) -> TrainerFolder:
        return self.child(f"checkpoint-{step}")

    def numbered(self) -> list[tuple[int, str]]:
        return numbered_folders(entry.name for entry in self.store.entries() if entry.is_dir)

    def checkpoints(self) -> dict[int, TrainerFolder]:
        """By step, those named as the Trainer names them. Rotation must not delete any other."""
        return {n: self.checkpoint(n) for n, name in self.numbered() if name == f"checkpoint-{n}"}

    def has(self, name: str) -> bool:
        try:
            return self.store.size(name) >= 0
        except FileNotFoundError:
            return False

    def trainer_state(self) -> str | None:
        """The text of the stock file, if it was written to its end."""
        try:
            text = self.store.read(TRAINER_STATE, self.store.size(TRAINER_STATE)).decode()
            json.loads(text)
        except (FileNotFoundError, ValueError):
            return None
        return text

    def why_skipped(self) -> str | None:
        """Why a resume skips it, or None. A finished one that lost a file is an error instead."""
        if self.saved:
            return self.saved.problem if self.saved.status == "non-finite" else None
        finished = self.trainer_state() and not self.has(UNFINISHED)
        return None if finished else "Its save was cut short."


def merged(local: TrainerFolder, remote: TrainerFolder | None) -> dict[int, TrainerFolder]:
    """The checkpoints of both. Of a step that is committed remotely, the remote one."""
    here, there = local.checkpoints(), remote.checkpoints() if remote else {}
    return there | {s: f for s, f in here.items() if s not in there or not there[s].saved}


def newest(checkpoints: dict[int, TrainerFolder]) -> TrainerFolder | None:
    """None if no save was ever finished."""
    nonfinite = None
    for _, folder in sorted(checkpoints.items(), reverse=True):
        if (problem := folder.why_skipped()) is None:
            return folder
        nonfinite = nonfinite or (folder if folder.saved else None)
        text = f"Skipped {folder.store.url}. {problem}"
        warnings.warn(printable(text), ResilientOptimWarning, stacklevel=3)
    if nonfinite:
        raise CorruptCheckpointError(
            f"Every finished checkpoint has non-finite values, {nonfinite.store.url} too. Name "
            "one to resume it all the same, or start again in another location."
        )
    return None


def set_aside(run: TrainerFolder, after: int) -> list[str]:
    """Rename the local folders that a resume passed over, and return their new paths.

    The Trainer's rotation would take one for the newest, and delete a sound one in its place.
    """
    moved = []
    for step, folder in run.checkpoints().items():
        if step > after and folder.why_skipped():
            aside = TrainerFolder(os.path.join(run.url, f"skipped-{folder.store.name}"))
            remove(aside.store)
            when_free(os.rename, folder.url, aside.url)
            moved.append(aside.url)
    return moved


def rotate(
    run: TrainerFolder, limit: int | None, protected: Collection[int], *, local: bool = False
) -> None:
    """Apply `save_total_limit`: remove the oldest, and unfinished ones before them.

    In the `local` output folder every checkpoint counts, ours or not, as for the Trainer.
    """
    if not limit or limit < 0:
        return
    folders = run.checkpoints()
    ages: dict[int, Any] = (
        {step: os.path.getmtime(f.url) for step, f in folders.items()}
        if local
        else {step: f.saved.created for step, f in folders.items() if f.saved and f.saved.id}
    )
    spare = sorted(ages.keys() - set(protected), key=lambda step: (ages[step], step))
    expired = spare[: max(0, len(ages) - limit)]
    for step, folder in folders.items():
        outlived = step < max(expired, default=0) and step not in protected
        if step in expired or (outlived and not folder.saved and not folder.has(TRAINER_STATE)):
            remove(folder.store)


def remove(store: Store) -> None:
    """Remove a folder so that an interruption leaves no broken checkpoint. Of a link, only that."""
    if store.is_link():
        when_free(os.unlink, store.url)
    else:
        remove_folder(store)


def copy_model_files(source: Store, target: Store) -> None:
    """Copy what `save_pretrained` wrote: everything but the state of the run."""
    paths = files_below(source).keys() - {MANIFEST, TRAINER_STATE, UNFINISHED}
    copy_paths(source, target, (path for path in paths if not SHARD_NAME.fullmatch(path)))
