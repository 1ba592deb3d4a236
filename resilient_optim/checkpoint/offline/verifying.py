"""`verify`. Only other tools' files make it import torch."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ...schema.errors import CheckpointNotFoundError, CorruptCheckpointError, UnsupportedFormatError
from ...serialization.format.reader import Checkpoint
from ...serialization.opening import locate
from ...serialization.runs.listing import CheckpointInfo, describe, read_info
from ...serialization.runs.trainer_folders import (
    TRAINER_STATE,
    folder_info,
    is_foreign,
    is_trainers,
    list_any_run,
    trainer_state,
)
from ...serialization.store import ListingUnsupportedError, Location, StorageOptions, Store


def verify(url: Location, *, storage_options: StorageOptions = None) -> dict[str, Any]:
    """Check every byte of a checkpoint, or of each one in a run, in bounded memory.

    Returns JSON data: `"ok"`, and under `"checkpoints"` the status and problems of each. Damage
    and non-finite values are findings. A store that fails, or holds no checkpoint, raises. Another
    tool's files are checked as far as their format allows, which `"notes"` says.
    """
    if run := list_any_run(url, storage_options):
        results = [verify_step(saved) for saved in run]
    else:
        results = [verify_alone(locate(url, storage_options))]
    statuses = {result["status"] for result in results} - {"unfinished"}
    return {"ok": bool(statuses) and statuses <= {"ok", "weights-only"}, "checkpoints": results}


def verify_step(saved: CheckpointInfo) -> dict[str, Any]:
    """One checkpoint of a run, with all that a trainer wrote into its folder."""
    store, step = saved.store, saved.step
    if not saved.id:
        return _result(store, step, saved.status, [saved.problem])
    if not is_foreign(saved):
        result = _verify(store, step)
        return _with_files(result, saved) if is_trainers(saved) else result
    if saved.status != "ok":
        remarks = [saved.problem] if saved.status == "damaged" else []
        return _with_files(_result(store, step, saved.status, remarks), saved)
    try:
        return _verify_foreign(store) | {"step": step}
    except (UnsupportedFormatError, CheckpointNotFoundError) as error:
        return _result(store, step, "damaged", [str(error)])


def verify_alone(store: Store) -> dict[str, Any]:
    with suppress(ListingUnsupportedError):
        if any(entry.name == TRAINER_STATE for entry in store.entries()):
            step = (trainer_state(store) or {}).get("global_step")
            return verify_step(folder_info(store, step or 0)) | {"step": step}
    with suppress(CheckpointNotFoundError):
        return _verify(store, None)
    try:
        return _verify_foreign(store)
    except UnsupportedFormatError as error:
        raise CheckpointNotFoundError(f"There is no checkpoint to verify. {error}") from None


def _with_files(result: dict[str, Any], saved: CheckpointInfo) -> dict[str, Any]:
    from ...serialization.foreign.checking import examine_files

    found = examine_files(saved.store, saved.files)
    status = "damaged" if found.faults else result["status"]
    problems = result["problems"] + found.faults
    return _result(saved.store, saved.step, status, problems, found.size, found.notes)


def _verify_foreign(store: Store) -> dict[str, Any]:
    from ...serialization.foreign.checking import examine

    found = examine(store)
    status = "damaged" if found.faults else "non-finite" if found.nonfinite else "ok"
    problems = found.faults + found.nonfinite
    return _result(store, found.step, status, problems, found.size, found.notes)


def _result(
    store: Store,
    step: int | None,
    status: str,
    problems: list[str],
    size: int = 0,
    notes: Iterable[str] = (),
) -> dict[str, Any]:
    result = {"url": store.url, "step": step, "status": status, "problems": problems}
    return result | {"bytes": size, "notes": list(notes)}


def _verify(store: Store, step: int | None) -> dict[str, Any]:
    """`step` is None for a checkpoint that is not being verified as part of a run."""
    try:
        checkpoint = Checkpoint(store)
        with checkpoint.showing_progress("Verifying"):
            faults = [str(error) for error in checkpoint.problems()]
    except CorruptCheckpointError as error:
        return _result(store, step, "damaged", [str(error)])
    except FileNotFoundError:
        if step is not None:
            return _result(store, step, "unfinished", ["It was pruned meanwhile."])
        with suppress(ListingUnsupportedError):
            if saved := read_info(store, 0):
                return _result(store, step, saved.status, [saved.problem])
        raise CheckpointNotFoundError(f"There is no checkpoint at {store.url}.") from None
    saved = describe(store, 0, checkpoint.document)
    remarks = [saved.problem] if saved.status not in ("ok", "weights-only") else []
    step = checkpoint.snapshot.step if step is None else step
    status = "damaged" if faults else saved.status
    return _result(store, step, status, faults + remarks, checkpoint.nbytes)
