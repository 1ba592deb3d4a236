"""Read another tool's checkpoint as a snapshot."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from ...algos.state_dicts import identify
from ...algos.state_dicts.parsed import ParsedOptimizer, parse, well_formed
from ...containers.coding import decoded
from ...migration.names import without_wrappers
from ...schema.errors import warn
from ...schema.slots import STEP
from ...schema.snapshot import Extra, Snapshot, Weight
from ...schema.text import printable
from ...tensors.portable import to_portable
from . import discovery, naming, toolkit
from .discovery import Discovered
from .models import adapters, weights
from .models.model_info import ModelInfo, alignment, is_state_dict
from .parsing.file_tensors import loaded
from .parsing.files import locate
from .plain_state import as_plain


def read(
    url: Any,
    *,
    storage_options: dict[str, Any] | None = None,
    model: Any = None,
    live: Snapshot | None = None,
) -> Snapshot:
    """Another tool's checkpoint, from a file or a folder. Large tensors are not read yet.

    Args:
        model: a live module, or the location of weights, a config or a list of names.
        live: the optimizers that will load the state.

    Both only help to name positional state. Where names cannot be settled, the optimizer is not
    `named`, and `metadata["unnamed"]` says why and what to pass.
    """
    found = discovery.find(locate(url, storage_options))
    return _snapshot(found, naming.given_model_info(model, live, storage_options), live)


def _snapshot(found: Discovered, given: ModelInfo | None, live: Snapshot | None) -> Snapshot:
    optimizers = {}
    for key, (state_dict, source) in found.optimizers.items():
        with _well_formed(source):
            plain = as_plain(state_dict, source, found.notes)
            optimizers[key] = replace(parse(plain, source), step=found.step)
            identify.recognise(optimizers[key], live)
    if found.toolkit and found.info and given:
        found.info = toolkit.with_live_spelling(found.info, given)
    own = naming.combined(found.info, given)
    positional = not any(saved.named for saved in optimizers.values())
    unnamed = naming.give_names(optimizers, own, given, live, found.trainer)
    if live is not None:
        _with_live_prefix(list(optimizers.values()), live)
    snapshot = Snapshot({}, source=found.source, notes=[*found.notes, *(own.notes if own else ())])
    snapshot.metadata = {"unnamed": unnamed} if unnamed else {}
    snapshot.metadata |= {"masters": True} if found.masters else {}
    snapshot.notes += found.warnings
    warn(*found.warnings)
    if own is not None and found.owns_weights:
        snapshot.weights = weights.in_order(own)
        snapshot.adapter_configs, snapshot.published = own.adapter_configs, own.published
    infos = [info for info in (own, given, naming.of_optimizers(live)) if info]
    for key, saved in _with_live_keys(optimizers, live).items():
        with _well_formed(saved.source):
            _add_optimizer(snapshot, key, saved, infos)
    partial = found.masters or (adapters.is_adapted(own) if own else positional)
    if live and not unnamed and partial:
        _add_frozen(snapshot, live)
    _add_extras(snapshot, found)
    snapshot.step = _last_step(snapshot) if found.step is None else found.step
    snapshot.notes = list(dict.fromkeys(map(printable, snapshot.notes)))
    return snapshot


def _well_formed(source: str) -> AbstractContextManager[None]:
    return well_formed(f"{source} holds malformed optimizer state ({{}}).")


def _with_live_prefix(optimizers: list[ParsedOptimizer], live: Snapshot) -> None:
    """Add or remove a prefix, such as a LightningModule's `model.`, to match the live names."""
    entries = [entry for saved in optimizers for entry in saved.entries]
    names = [entry.name or "" for entry in entries]
    targets = {
        *live.weights,
        *(name for state in live.optimizers.values() for name in state.params),
    }
    renames = alignment(names, targets)
    if renames and targets.isdisjoint(names) and targets.issuperset(renames.values()):
        for entry, name in zip(entries, names, strict=True):
            entry.name = renames[name]
        optimizers[0].notes.append(f"Read {names[0]} as {entries[0].name}, and the rest likewise.")


def _with_live_keys(
    optimizers: dict[str, ParsedOptimizer], live: Snapshot | None
) -> dict[str, ParsedOptimizer]:
    """Replace keys from file names by those of the live optimizers with the same parameters."""
    if live is None or len(live.optimizers) < 2:
        return optimizers
    keyed = {}
    for key, saved in optimizers.items():
        names = [entry.name for entry in saved.entries if entry.name is not None]
        sharing = [k for k, state in live.optimizers.items() if _shared(names, list(state.params))]
        keyed[sharing[0] if len(sharing) == 1 else key] = saved
    return keyed if len(keyed) == len(optimizers) else optimizers


def _shared(names: list[str], others: list[str]) -> bool:
    return not set(map(without_wrappers, names)).isdisjoint(map(without_wrappers, others))


def _add_optimizer(
    snapshot: Snapshot, key: str, saved: ParsedOptimizer, infos: list[ModelInfo]
) -> None:
    named, names = saved.named, saved.names
    known: dict[str, Weight] = {}
    for info in reversed(infos) if named else ():
        known |= info.renamed(alignment(info.all_names(), names)).weights
    if named and (renames := alignment(list(snapshot.weights), names)):
        # One was saved from a wrapper, such as DDP, and the other from the model inside it.
        snapshot.weights = ModelInfo("", snapshot.weights).renamed(renames).weights
    snapshot.optimizers[key] = saved.as_state(known)
    snapshot.notes += saved.notes


def _add_frozen(snapshot: Snapshot, live: Snapshot) -> None:
    """Add the live frozen weights. An adapter or a bare optimizer omits them, which is no edit."""
    held = {name for state in snapshot.optimizers.values() for name in state.params}
    held |= set(ModelInfo("", snapshot.weights).all_names())
    for name, weight in live.weights.items():
        if (weight.frozen or weight.buffer) and held.isdisjoint((name, *weight.aliases)):
            snapshot.weights[name] = Weight(
                weight.shape, weight.dtype, {}, weight.aliases, weight.buffer, weight.frozen
            )


def _add_extras(snapshot: Snapshot, found: Discovered) -> None:
    def extra(kind: str, value: Any, stateful: bool, optimizer: str | None = None) -> Extra:
        return Extra(kind, lambda: to_portable(loaded(value), kind), stateful, optimizer)

    for key, value in found.others.items():
        stateful = is_state_dict(value) or (isinstance(value, dict) and "scaler" in key.lower())
        snapshot.extras[key] = extra(type(value).__name__, value, stateful)
    keys = list(snapshot.optimizers)
    for index, state in enumerate(found.schedulers):
        # Schedulers pair off with optimizers in order, where there are as many.
        paired = keys[index] if len(keys) == len(found.schedulers) else None
        name = f"scheduler_{index}" if index else "scheduler"
        snapshot.extras[name] = extra(
            "another kind of scheduler", state, True, keys[0] if len(keys) == 1 else paired
        )


def _last_step(snapshot: Snapshot) -> int | None:
    params = (param for state in snapshot.optimizers.values() for param in state.params.values())
    counters = [param.slots[STEP] for param in params if STEP in param.slots]
    # Each is a request of its own on a remote store.
    with ThreadPoolExecutor(8) as pool, _well_formed(snapshot.source):
        steps = pool.map(lambda counter: int(decoded(counter).read().max()), counters)
        return max(steps, default=None)
