"""`copy` and `prune`, which rest on `verify`. Only other tools' files make them import torch."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ...schema.errors import (
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    InvalidArgumentError,
    UnsupportedFormatError,
    warn,
)
from ...schema.snapshot import TensorRef
from ...serialization.format.document import FlatSnapshot
from ...serialization.format.filenames import SECTIONS, STEP_NAME, step_name
from ...serialization.format.reader import Checkpoint
from ...serialization.opening import choose, locate, passing_over_damage
from ...serialization.runs import trainer_folders
from ...serialization.runs.holds import hold, is_held, release_hold
from ...serialization.runs.listing import (
    CheckpointInfo,
    latest_written,
    newest_first,
)
from ...serialization.runs.pruning import (
    Leftover,
    apply_verdicts,
    collect_garbage,
    leftovers_in,
    step_directories,
)
from ...serialization.runs.retention import Retention, Verdict
from ...serialization.runs.trainer_folders import folder_info, is_trainers, list_any_run
from ...serialization.store import (
    Location,
    StorageOptions,
    Store,
    open_store,
)
from ...serialization.writing.guards import check_apart
from ...serialization.writing.writer import write_as_it_is, write_checkpoint
from .verifying import verify, verify_alone, verify_step

__all__ = ["copy", "prune", "verify"]

_ORIGINAL = "copy_of"


@passing_over_damage
def copy(
    source: Location,
    destination: Location,
    *,
    all_steps: bool = False,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    destination_options: StorageOptions = None,
) -> list[dict[str, Any]]:
    """Copy a checkpoint, verifying it on the way. The copy stands alone, without its run.

    Args:
        source: a checkpoint, or a run, which means its newest one.
        destination: the new checkpoint's directory, or with `all_steps` the new run's.
        all_steps: copy each readable checkpoint of a run, with its history. Steps that an earlier
            call has copied are left as they are.
        overwrite: replace a checkpoint that is there.
        storage_options: passed to fsspec, for both locations.
        destination_options: for the destination, where it needs others.

    Returns the step, source, destination and bytes of each copy that was made.
    """
    options = storage_options if destination_options is None else destination_options
    target = open_store(destination, options)
    if not all_steps:
        checkpoint = choose(locate(source, storage_options))
        if not isinstance(checkpoint, Checkpoint):
            return [_copy_folder(checkpoint, verify_alone(checkpoint), target, overwrite)]
        write_checkpoint(target, _as_flat(checkpoint), overwrite=overwrite)
        if STEP_NAME.fullmatch(target.name) and len(step_directories(target.parent())) > 1:
            warn(
                f"{target.url} is now the checkpoint written last in its run, so resume() will "
                "take it unless given another step. `copy --all` keeps a run's history."
            )
        return [_copied(checkpoint, target)]
    copies, damaged = [], []
    for saved in reversed(latest_written(_run_at(source, storage_options))):
        if not saved.id:
            warn(f"Step {saved.step} was not copied. {saved.problem}")
        elif not _is_copied(saved, directory := target.child(saved.store.name)):
            try:
                copies.append(_copy_step(saved, directory, overwrite))
            except CorruptCheckpointError as error:
                damaged.append(f"Step {saved.step} was not copied: {error}")
                continue
            if saved.held:
                hold(directory, f"It was held in {saved.store.parent().url}.")
    run = open_store(source, storage_options)
    if (tag := trainer_folders.named_tag(run)) and target.child(tag).entries():
        target.commit(trainer_folders.TAGS[0], tag.encode(), overwrite=True)
    if damaged:
        raise CorruptCheckpointError(" ".join([*damaged, "The sound steps were copied."]))
    return copies


def _copy_step(saved: CheckpointInfo, target: Store, overwrite: bool) -> dict[str, Any]:
    if is_trainers(saved):
        check_apart(saved.store.parent(), target)
        return _copy_folder(saved.store, verify_step(saved), target, overwrite)
    checkpoint = Checkpoint(saved.store)
    flat = _as_flat(checkpoint)
    flat.document["metadata"] = flat.document["metadata"] | {_ORIGINAL: saved.id}
    write_as_it_is(target, flat, overwrite)
    return _copied(checkpoint, target)


def _copy_folder(
    store: Store, verified: dict[str, Any], target: Store, overwrite: bool
) -> dict[str, Any]:
    """Copy a trainer's or another tool's folder as it is, unless it failed its verification."""
    check_apart(store, target)
    if verified["status"] in ("damaged", "unfinished"):
        raise CorruptCheckpointError(f"{store.url} is not sound. {' '.join(verified['problems'])}")
    if not (files := folder_info(store, 0).files):
        raise UnsupportedFormatError(
            f"{store.url} is one file of another tool. Copy its folder, or use `roptim convert`."
        )
    there = folder_info(target, 0)
    if (others := there.files.keys() - files.keys()) or (there.id and not overwrite):
        way_out = "remove it first" if others else "pass --overwrite (overwrite=True)"
        raise CheckpointExistsError(
            f"{target.url} already exists, and was left as it is. Choose another location, or "
            f"{way_out}."
        )
    trainer_folders.copy_paths(store, target, files)
    size = sum(files.values())
    return {"step": verified["step"], "source": store.url, "destination": target.url, "bytes": size}


def _is_copied(saved: CheckpointInfo, directory: Store) -> bool:
    if is_trainers(saved):
        there, state = folder_info(directory, 0), trainer_folders.trainer_state
        same = (there.id, there.files) == (saved.id, saved.files)
        return same and there.created >= saved.created and state(directory) == state(saved.store)
    try:
        return Checkpoint(directory).snapshot.metadata.get(_ORIGINAL) == saved.id
    except (FileNotFoundError, CorruptCheckpointError):
        return False


def _as_flat(checkpoint: Checkpoint) -> FlatSnapshot:
    sections: dict[str, dict[str, TensorRef]] = {section: {} for section in SECTIONS}
    for key, tensor in checkpoint.tensors.items():
        sections[tensor.section][key] = tensor
    return FlatSnapshot(dict(checkpoint.document), sections)


def _copied(checkpoint: Checkpoint, target: Store) -> dict[str, Any]:
    return {
        "step": checkpoint.snapshot.step,
        "source": checkpoint.store.url,
        "destination": target.url,
        "bytes": checkpoint.nbytes,
    }


def _run_at(url: Location, storage_options: StorageOptions) -> list[CheckpointInfo]:
    if run := list_any_run(url, storage_options):
        return run
    raise CheckpointNotFoundError(
        f"{open_store(url, storage_options).url} is not a run: no checkpoint lies in a directory "
        "step-<N> or checkpoint-<N> below it."
    )


def prune(
    url: Location,
    *,
    keep_last: int | None = None,
    keep_every: int | None = None,
    keep_best: int | None = None,
    best_metric: str = "loss",
    best_mode: str = "min",
    keep_optimizer_last: int | None = None,
    release: int | Collection[int] = (),
    dry_run: bool = False,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """Apply a manager's retention rules to a run, and clear what dead saves left in it.

    The newest checkpoint is verified first, and one that is damaged displaces no other. `release`
    lets go of held steps, so that the rules apply to them. Returns JSON data: the action and reason
    for each step, and the leftovers.
    """
    rules = Retention(keep_last, keep_every, keep_best, keep_optimizer_last, best_metric, best_mode)
    run, store = _run_at(url, storage_options), open_store(url, storage_options)
    if keep_best and not any(best_metric in saved.metrics for saved in run):
        raise InvalidArgumentError(
            f"No checkpoint of {store.url} has the metric {best_metric!r}, so nothing was pruned. "
            "`roptim inspect` shows which there are."
        )
    released = list(release) if isinstance(release, Collection) else [release]
    for step in released:
        if type(step) is not int or not is_held(store.child(step_name(step))):
            held = ", ".join(str(saved.step) for saved in run if saved.held) or "none"
            raise InvalidArgumentError(
                f"Step {step!r} of {store.url} is not held, so nothing was changed. Held: {held}."
            )
    run = [replace(saved, held=False) if saved.step in released else saved for saved in run]
    if is_trainers(run[0]):
        verdicts, leftovers = _prune_folders(store, run, rules, dry_run)
    else:
        verdicts, leftovers = _prune_steps(store, run, rules, released, dry_run)
    return {
        "run": store.url,
        "dry_run": dry_run,
        "released": released,
        "steps": [{"step": s.step, "action": act, "reason": why} for s, act, why in verdicts],
        "leftovers": [{"file": f"{d.name}/{e.name}", "bytes": e.size} for d, e in leftovers],
    }


def _judge(run: list[CheckpointInfo], rules: Retention, healthy: str = "ok") -> list[Verdict]:
    damaged = {saved.id for saved in run if saved.id and saved.status == "damaged"}
    judged = [replace(saved, status="ok") if saved.status == healthy else saved for saved in run]
    verdicts = rules.judge(judged, damaged)
    if any(verdict.action != "keep" for verdict in verdicts):
        verdicts = rules.judge(judged, damaged | _damaged_newest(run, healthy))
    return verdicts


def _prune_folders(
    store: Store, run: list[CheckpointInfo], rules: Retention, dry_run: bool
) -> tuple[list[Verdict], list[Leftover]]:
    if {saved.status for saved in run if saved.id} == {"weights-only"}:  # save_only_model
        rules = replace(rules, keep_optimizer_last=None)
        verdicts = _judge(run, rules, healthy="weights-only")
    else:
        verdicts = _judge(run, rules)
    verdicts = trainer_folders.spared(verdicts)
    kept = [verdict.saved for verdict in verdicts if verdict.action != "remove"]
    leftovers = leftovers_in(store, [saved.store for saved in kept], kept)
    if not dry_run:
        trainer_folders.thin(verdicts)
        for directory, entry in leftovers:
            directory.remove(entry.name)
    return verdicts, leftovers


def _prune_steps(
    store: Store, run: list[CheckpointInfo], rules: Retention, released: list[int], dry_run: bool
) -> tuple[list[Verdict], list[Leftover]]:
    verdicts = _judge(run, rules)
    kept = [verdict.saved for verdict in verdicts if verdict.action != "remove"]
    if dry_run:
        return verdicts, leftovers_in(store, step_directories(store), kept)
    for step in released:
        release_hold(store.child(step_name(step)))
    return verdicts, collect_garbage(store, kept, apply_verdicts(verdicts), thorough=True)


def _damaged_newest(run: list[CheckpointInfo], healthy: str) -> set[str]:
    """The ids of the newest checkpoints that fail verification, up to the first that passes."""
    damaged = set()
    for saved in newest_first(run):
        if saved.status == "unsupported":
            raise UnsupportedFormatError(f"{saved.problem} Nothing was pruned.")
        if saved.status == healthy:
            if verify_step(saved)["status"] == healthy:
                break
            damaged.add(saved.id)
    return damaged
