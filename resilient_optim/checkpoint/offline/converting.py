"""`convert`: to another precision, another optimizer, or stock PyTorch's formats."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ...algos.base import ResilientOptimizer
from ...analysis.outcome import outcome
from ...analysis.reading import open_input
from ...analysis.updates import conversion_error
from ...migration.precision import choice, compressed, trainable
from ...schema.errors import CheckpointExistsError, InvalidArgumentError, NamingError
from ...schema.slots import STATE_FORMATS
from ...schema.snapshot import SOLE, Snapshot
from ...serialization.exports import state_dicts, torch_file
from ...serialization.format.manifest import MANIFEST
from ...serialization.opening import passing_over_damage
from ...serialization.progress import progress
from ...serialization.store import Location, StorageOptions, Store
from ...serialization.writing.guards import output_file, output_folder
from ...tensors.devices import host_by_default
from .geometry import model_geometry
from .outputs import write_output
from .retargeting import optimizer_class, retargeted

FORMATS = ("roptim", "torch", "dcp")
_DTYPES = {None: None, "fp32": "float32", "bf16": "bfloat16"}


@passing_over_damage
@host_by_default()
def convert(
    source: Location,
    destination: Location,
    *,
    state: str | None = None,
    optimizer: str | type[ResilientOptimizer] | None = None,
    options: Mapping[str, Any] | None = None,
    to: str = "roptim",
    full: bool = False,
    model: Any = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """Write any tool's checkpoint anew, and return the sizes, errors and remarks as JSON data.

    Args:
        state: an optimizer's `state_format`, or the lossy `"factored"` and `"lowrank:R"`.
        optimizer: one of our optimizers, or its name, to convert the state for.
        options: hyperparameters of that optimizer, such as `{"lr": 1e-4}`.
        to: `"roptim"`, `"torch"` (one file with the `state_dict`) or `"dcp"`.
        full: with `"torch"`, write a training dictionary with the model and the schedulers too.
        model: a module, or the location of weights or a config, to name positional state.
        overwrite: replace the destination. An input is never changed.
    """
    _check_usage(state, optimizer, options, to, full)
    kind = None if optimizer is None else optimizer_class(optimizer)
    inputs = [source, *([model] if isinstance(model, str | os.PathLike) else [])]
    guards: dict[str, Any] = {
        "inputs": inputs,
        "overwrite": overwrite,
        "storage_options": storage_options,
    }
    store = (output_file if to == "torch" else output_folder)(destination, **guards)
    before = after = open_input(source, storage_options, model)

    remarks: dict[str, int] = {}
    if kind is not None:
        # Going through the class's own 8 bits on the way to something else would round twice.
        exact = state if state in STATE_FORMATS else "fp32" if state or to != "roptim" else None
        chosen = ({"state_format": exact} if exact else {}) | dict(options or {})
        geometry = partial(model_geometry, model, source, storage_options)
        after, remarks = retargeted(trainable(after), kind, chosen, geometry)
    if to != "roptim":
        after = state_dicts.as_stock(trainable(after), _DTYPES[state])
    elif state is not None:
        after = compressed(after, state)
    after = replace(after, notes=[*after.notes, *_unnamed(before, to)])

    error = conversion_error(before, after)
    if to == "roptim":
        write_output(after, destination, **guards)
    else:
        _export(after, store, to, full, overwrite)
    return outcome([before], after, store.url) | {"format": to, "error": error, "slots": remarks}


def _check_usage(state: str | None, optimizer: Any, options: Any, to: str, full: bool) -> None:
    if state is not None:
        choice(state)
    if to not in FORMATS:
        raise InvalidArgumentError(f"The format must be one of {', '.join(FORMATS)}, not {to!r}.")
    if to != "roptim" and state not in _DTYPES:
        raise InvalidArgumentError(
            f"Stock PyTorch keeps dense state, so --to {to} takes --state fp32 or bf16 only."
        )
    if options and optimizer is None:
        raise InvalidArgumentError("--set gives options to the new optimizer: add --optimizer.")
    if full and to != "torch":
        raise InvalidArgumentError("--full goes with --to torch. The others hold the model anyway.")


def _unnamed(snapshot: Snapshot, to: str) -> list[str]:
    if all(state.named for state in snapshot.optimizers.values()):
        return []
    why = snapshot.metadata.get("unnamed") or f"{snapshot.source} has no parameter names."
    if to == "dcp":
        raise NamingError(f"A distributed checkpoint goes by name. {why}")
    return [f"The state was converted by position. {why}"]


def _export(snapshot: Snapshot, store: Store, to: str, full: bool, overwrite: bool) -> None:
    params = (p for optimizer in snapshot.optimizers.values() for p in optimizer.params.values())
    size = sum(held.nbytes for param in params for held in param.slots.values())
    if to == "dcp" or full:
        tree = state_dicts.training_tree(snapshot, snapshot.notes, by_name=to == "dcp")
        size += sum(ref.nbytes for ref in tree.get("model", {}).values())
    else:
        tree = state_dicts.optimizer_tree(snapshot)
        tree = tree[SOLE] if len(tree) == 1 else tree
        if snapshot.extras or any(weight.parts for weight in snapshot.weights.values()):
            snapshot.notes.append(
                "The file holds the optimizer alone. --full adds the weights and the schedulers."
            )
    with progress(f"Writing {store.name}", size) as advance:
        if to == "torch":
            torch_file.write_file(tree, store, advance, overwrite=overwrite)
            return
        if any(entry.name == MANIFEST for entry in store.entries()):
            raise CheckpointExistsError(
                f"{store.url} holds a checkpoint in our own format, which would hide the export. "
                "Remove it, or choose another location."
            )
        from ...serialization.exports import dcp  # torch.distributed takes a second to import

        dcp.write_folder(tree, store, advance, overwrite=overwrite)
