"""`verify`, `copy` and `prune`. None of them imports torch."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...schema.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    InvalidArgumentError,
    UnsupportedFormatError,
    warn,
)
from ...schema.snapshot import TensorRef
from ...serialization.format.document import FlatSnapshot
from ...serialization.format.filenames import SECTIONS, STEP_NAME, step_name
from ...serialization.format.manifest import MANIFEST
from ...serialization.format.reader import Checkpoint
from ...serialization.opening import locate, numbered, open_checkpoint, passing_over_damage
from ...serialization.progress import progress
from ...serialization.runs.holds import hold, is_held, release_hold
from ...serialization.runs.listing import (
    CheckpointInfo,
    describe,
    latest_written,
    list_run,
    newest_first,
    read_info,
)
from ...serialization.runs.pruning import (
    apply_verdicts,
    collect_garbage,
    leftovers_in,
    step_directories,
)
from ...serialization.runs.retention import Retention
from ...serialization.store import (
    ListingUnsupportedError,
    Location,
    StorageOptions,
    Store,
    open_store,
)
from ...serialization.writing.writer import write_as_it_is, write_checkpoint

_ORIGINAL = "copy_of"


def verify(url: Location, *, storage_options: StorageOptions = None) -> dict[str, Any]:
    """Check every byte of a checkpoint, or of each one in a run, in bounded memory.

    Returns JSON data: `"ok"`, and under `"checkpoints"` the status and problems of each. Damage
    and non-finite values are findings. A store that fails, or holds no checkpoint, raises.
    """
    store = locate(url, storage_options)
    if run := list_run(url, storage_options):
        results = [_verify(s.store, s.step) if s.id else _unreadable(s) for s in run]
    else:
        results = [_verify(_newest_numbered(store) or store, None)]
    statuses = {result["status"] for result in results} - {"unfinished"}
    return {"ok": bool(statuses) and statuses <= {"ok", "weights-only"}, "checkpoints": results}


def _newest_numbered(store: Store) -> Store | None:
    """The last checkpoint that was committed in a Trainer's `output_dir`, damaged or not."""
    with suppress(ListingUnsupportedError):
        names = [entry.name for entry in store.entries()]
        for folder in numbered(store, names) if MANIFEST not in names else ():
            if not folder.problem:
                return folder.store
            warn(f"Skipped {folder.title}. {folder.problem}")
    return None


def _result(
    store: Store, step: int | None, status: str, problems: list[str], size: int = 0
) -> dict[str, Any]:
    return {"url": store.url, "step": step, "status": status, "problems": problems, "bytes": size}


def _unreadable(saved: CheckpointInfo) -> dict[str, Any]:
    return _result(saved.store, saved.step, saved.status, [saved.problem])


def _verify(store: Store, step: int | None) -> dict[str, Any]:
    """`step` is None for a checkpoint that is not being verified as part of a run."""
    try:
        checkpoint = Checkpoint(store)
        with progress(f"Verifying {store.name}", checkpoint.nbytes) as checkpoint.advance:
            faults = [str(error) for error in checkpoint.problems()]
    except CorruptCheckpointError as error:
        return _result(store, step, "damaged", [str(error)])
    except FileNotFoundError:
        if step is not None:
            return _result(store, step, "unfinished", ["It was pruned meanwhile."])
        with suppress(ListingUnsupportedError):
            if saved := read_info(store, 0):
                return _result(store, step, saved.status, [saved.problem])
        raise _not_found(store) from None
    saved = describe(store, 0, checkpoint.document)
    remarks = [saved.problem] if saved.status not in ("ok", "weights-only") else []
    step = checkpoint.snapshot.step if step is None else step
    status = "damaged" if faults else saved.status
    return _result(store, step, status, faults + remarks, checkpoint.nbytes)


def _not_found(store: Store) -> CheckpointNotFoundError:
    return CheckpointNotFoundError(
        f"{store.url} holds no checkpoint or run of this package. Other tools' files have no "
        "checksums; `roptim convert` makes a checkpoint of them."
    )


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
        checkpoint = open_checkpoint(source, storage_options)
        if checkpoint is None:
            raise _not_found(locate(source, storage_options))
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
            checkpoint = Checkpoint(saved.store)
            flat = _as_flat(checkpoint)
            flat.document["metadata"] = flat.document["metadata"] | {_ORIGINAL: saved.id}
            try:
                write_as_it_is(directory, flat, overwrite)
                copies.append(_copied(checkpoint, directory))
            except CorruptCheckpointError as error:
                damaged.append(f"Step {saved.step} was not copied: {error}")
                continue
            if saved.held:
                hold(directory, f"It was held in {saved.store.parent().url}.")
    if damaged:
        raise CorruptCheckpointError(" ".join([*damaged, "The sound steps were copied."]))
    return copies


def _is_copied(saved: CheckpointInfo, directory: Store) -> bool:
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
    if run := list_run(url, storage_options):
        return run
    raise CheckpointNotFoundError(
        f"{open_store(url, storage_options).url} is not a run: no checkpoint lies in a directory "
        "step-<N> below it."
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
    verdicts = rules.judge(run)
    if any(verdict.action != "keep" for verdict in verdicts):
        verdicts = rules.judge(run, _damaged_newest(run))
    kept = [verdict.saved for verdict in verdicts if verdict.action != "remove"]
    if dry_run:
        leftovers = leftovers_in(store, step_directories(store), kept)
    else:
        for step in released:
            release_hold(store.child(step_name(step)))
        leftovers = collect_garbage(store, kept, apply_verdicts(verdicts), thorough=True)
    return {
        "run": store.url,
        "dry_run": dry_run,
        "released": released,
        "steps": [{"step": s.step, "action": act, "reason": why} for s, act, why in verdicts],
        "leftovers": [{"file": f"{d.name}/{e.name}", "bytes": e.size} for d, e in leftovers],
    }


def _damaged_newest(run: list[CheckpointInfo]) -> set[str]:
    """The ids of the newest checkpoints that fail verification, up to the first that passes."""
    damaged = set()
    for saved in newest_first(run):
        if saved.status == "unsupported":
            raise UnsupportedFormatError(f"{saved.problem} Nothing was pruned.")
        if saved.status == "ok":
            if _verify(saved.store, saved.step)["status"] == "ok":
                break
            damaged.add(saved.id)
    return damaged
