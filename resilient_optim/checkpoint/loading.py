"""`load` and `rebind`: fill live objects from a checkpoint, or follow an edit to them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from ..live.model import Model, as_module
from ..live.rebind import follow_edit
from ..live.training_state import Optimizers, TrainingState
from ..migration.groups import Policy
from ..migration.report import Report
from ..migration.weights import WeightPolicy
from ..serialization.opening import (
    choose_checkpoint,
    locate,
    open_snapshot,
    passing_over_damage,
    tell,
)
from ..serialization.rules_file import Migrate, as_policy
from ..serialization.store import Location, StorageOptions
from ..tensors.memory import fewer_collections
from .mending import prepare_mended
from .ranks.coordinator import TIMEOUT, ProcessGroup, find_peers
from .ranks.loading import JointLoad


@passing_over_damage
def load(
    url: Location,
    optimizer: Optimizers,
    model: Model | None = None,
    *,
    extras: Mapping[str, Any] | None = None,
    weights: WeightPolicy = True,
    migrate: Migrate = False,
    hyperparameters: Policy = "saved",
    storage_options: StorageOptions = None,
    process_group: ProcessGroup = None,
    timeout: float = TIMEOUT,
    low_memory: bool | None = None,
) -> Report:
    """Load a checkpoint by parameter name. Any error but `PartialLoadError` has changed nothing.

    Args:
        url: a checkpoint, a run (its newest sound one), or another tool's, at any fsspec URL.
        optimizer: any torch optimizer, or a dict of several.
        model: a module or a dict of them. It supplies the names, and takes weights and buffers.
        extras: the objects to restore, by name. Plain data comes back in `report.extras`, and
            replaces what this dict holds under its name. Averages of the weights follow them.
        weights: False leaves the model's tensors alone. `"keep_changed"` does that only for those
            that were changed on purpose, such as a new head, and loads the rest.
        migrate: False accepts another order, other groups, wrappers and newly frozen parameters,
            and raises `MismatchError` for anything else. True follows the edit; `Rules`, or the
            path of a rules file, steer that.
        hyperparameters: `"current"` keeps the values that the optimizer and scheduler have now.
        storage_options: passed to fsspec.
        process_group: the ranks that all make this call. By default, those of `torch.distributed`'s
            default group if there is one. `"alone"` means this process only.
        timeout: the seconds to wait for another rank, at each stage.
        low_memory: True holds no copy in host memory: it verifies everything, and then reads it
            again, straight into place. None does so, with a warning, only if a copy would not fit.
    """
    store = locate(url, storage_options)

    def alone() -> Report:
        policy, training = as_policy(migrate), TrainingState(optimizer, model, extras)
        prepare = partial(
            prepare_mended,
            training,
            weights=weights,
            migrate=policy,
            hyperparameters=hyperparameters,
            low_memory=low_memory,
        )
        checkpoint, skipped = choose_checkpoint(store)
        tell(skipped)
        if checkpoint:
            with checkpoint.showing_progress("Reading"):
                restoration = prepare(checkpoint.snapshot)
        else:
            live = training.target().snapshot
            restoration = prepare(
                open_snapshot(url, storage_options, model=model, live=live, repair=True)
            )
        restoration.apply()
        restoration.report.warnings[:0] = skipped
        return restoration.report

    with fewer_collections(not store.remote):
        if peers := find_peers(process_group, timeout):
            coordinator = peers.coordinator_for(f"load {store.url}")
            build = partial(TrainingState, optimizer, model, extras)
            joint = JointLoad(coordinator, build, weights, migrate, hyperparameters, low_memory)
            return joint.from_url(url, storage_options)
        return alone()


def rebind(optimizer: Optimizers, model: Model, migrate: Migrate = True) -> Report:
    """Make the optimizer follow an edit to the live model. If this raises, nothing was changed.

    Afterwards it trains every parameter of `model` that needs a gradient, so pass all of a model's
    optimizers together. A new parameter joins the group of the ones most like it.
    """
    return follow_edit(optimizer, as_module(model), as_policy(migrate))
