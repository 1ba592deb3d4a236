"""`save`: capture the live objects, and write them as one checkpoint."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch.distributed as dist

from ..live.model import Model
from ..live.training_state import Optimizers, TrainingState
from ..live.transfer.extras import record_devices
from ..migration.precision import in_format
from ..migration.schedule_free import IN_TRAIN_MODE, in_train_mode
from ..schema.errors import InvalidArgumentError, MismatchError, ResilientOptimWarning
from ..schema.snapshot import Snapshot
from ..serialization.format.document import flatten
from ..serialization.format.index import Index
from ..serialization.store import Location, StorageOptions, Store, open_store
from ..serialization.writing.writer import Draft, check_destination, write_checkpoint
from ..tensors.devices import wait_for
from ..tensors.memory import fewer_collections
from .background import Job
from .ranks.coordinator import TIMEOUT, Peers, ProcessGroup, find_peers
from .ranks.saving import JointSave
from .ranks.write_plan import refuse_partial
from .staging import Staging, finish


def save(
    url: Location,
    optimizer: Optimizers,
    model: Model | None = None,
    *,
    step: int | None = None,
    extras: Mapping[str, Any] | None = None,
    weights: bool | Collection[str] = True,
    state_format: str | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    process_group: ProcessGroup = None,
    timeout: float = TIMEOUT,
) -> None:
    """Write a checkpoint: all of it, or nothing.

    Args:
        url: a directory, on disk or at any fsspec URL.
        optimizer: any torch optimizer, or a dict of several.
        model: a module, or a dict of several. It supplies the names, and the weights and buffers.
        step: comes back as `report.step`. By default, the optimizer's own count.
        extras: by name, objects with `state_dict` and `load_state_dict`, generators, or plain data.
        weights: False leaves the model's values out, and a set of names keeps only those.
        state_format: as for an optimizer, to store the state in another precision than
            the optimizer has. A narrower one gives up bit-exact resuming.
        overwrite: replace a checkpoint that is there. It stays whole until the new one is.
        storage_options: passed to fsspec.
        process_group: the ranks that all make this call. By default, those of `torch.distributed`'s
            default group if there is one. `"alone"` means this process only.
        timeout: the seconds to wait for another rank, at each stage.
    """
    store = open_store(url, storage_options)
    with fewer_collections(not store.remote):
        start_save(
            store,
            lambda: capture(TrainingState(optimizer, model, extras), step, weights),
            find_peers(process_group, timeout),
            state_format=state_format,
            overwrite=overwrite,
        )()


def start_save(
    store: Store,
    take: Callable[[], Snapshot],
    peers: Peers | None,
    *,
    state_format: str | None = None,
    overwrite: bool = False,
    staging: Staging | None = None,
    begin: Callable[[], None] = lambda: None,
) -> Job:
    """Capture now, and return the job that writes. With `staging`, training may go on meanwhile.

    The job starts with `begin`, on the first rank.
    """
    if peers is None:
        snapshot = for_single_process(take(), state_format)
        flat = staging.copy(snapshot) if staging else flatten(snapshot)

        def job() -> list[str]:
            begin()
            write_checkpoint(store, finish(flat), overwrite=overwrite)
            return []

        return job

    def commit(draft: Draft, document: dict[str, Any], index: Index) -> list[str]:
        draft.commit(document, index, overwrite=overwrite)
        return []

    joint = JointSave(
        peers.coordinator_for(f"save to {store.url}"),
        take,
        state_format,
        check=lambda: check_destination(store, overwrite),
        staging=staging,
    )
    return partial(joint.write, store, commit, begin=begin)


def checked_step(step: Any) -> int:
    if (
        isinstance(step, bool)
        or not hasattr(step, "__index__")
        or not 0 <= operator.index(step) < 1 << 62
    ):
        raise InvalidArgumentError(f"step must be a whole number, 0 or more, not {step!r}.")
    return operator.index(step)


def capture(training: TrainingState, step: int | None, weights: bool | Collection[str]) -> Snapshot:
    """The snapshot that a save writes. Its tensors are still the live ones."""
    snapshot = training.capture(
        step=None if step is None else checked_step(step), weights=bool(weights)
    )
    record_devices(snapshot)
    wait_for(tensor.device for tensor in training.tensors().values())  # threads read them
    if in_train_mode(snapshot):
        snapshot.metadata[IN_TRAIN_MODE] = True
    if isinstance(weights, Collection):
        _keep_values(snapshot, set(weights))
    for optimizer in snapshot.optimizers.values():
        for name, state in optimizer.params.items():
            weight = snapshot.weights.get(name)
            if weight is not None and state.shape != weight.shape:
                raise MismatchError(
                    f"{name} has shape {weight.shape}, but its state was made for {state.shape}.",
                    advice="Nothing was saved. Call resilient_optim.rebind(optimizer, model).",
                )
    if not all(state.named for state in snapshot.optimizers.values()):
        warnings.warn(
            "The optimizer does not know its parameters' names, so its state is saved by position "
            "and cannot follow an edit. Pass the model too.",
            ResilientOptimWarning,
            stacklevel=3,
        )
    return snapshot


def for_single_process(snapshot: Snapshot, state_format: str | None) -> Snapshot:
    """Refuse sharded tensors, which one process cannot write, and apply `state_format`."""
    if dist.is_available() and dist.is_initialized():
        refuse_partial(snapshot)
    return snapshot if state_format is None else in_format(snapshot, state_format)


def _keep_values(snapshot: Snapshot, names: set[str]) -> None:
    """The other weights keep their shapes and fingerprints, by which a load checks them."""
    known = {name for first, held in snapshot.weights.items() for name in (first, *held.aliases)}
    if unknown := names - known:
        raise InvalidArgumentError(
            f"weights must be True, False or a set of the model's names, and {min(unknown)!r} is "
            "not one of those. Nothing was saved."
        )
    for name, weight in snapshot.weights.items():
        if names.isdisjoint((name, *weight.aliases)):
            weight.parts = {}
