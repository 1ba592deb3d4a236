"""Find the optimizers, weights and schedulers in another tool's file or folder."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ...algos.state_dicts.parsed import is_optimizer
from ...migration.names import strip_wrappers
from ...schema.errors import CorruptCheckpointError, ResilientOptimError, UnsupportedFormatError
from ...schema.snapshot import SOLE, TensorRef
from ...schema.text import first_few, printable
from ..format.filenames import numbered_folders
from ..runs.trainer_folders import (
    SHARDED_OPTIMIZER,
    TAGS,
    TRAINER_STATE,
    deepspeed_steps,
    named_tag,
)
from . import toolkit
from .models import weights
from .models.model_info import ModelInfo, joined
from .parsing import archives, dcp, zero
from .parsing.files import ForeignFile, ForeignFolder, nothing_at
from .parsing.pickles import Opaque, calls, objects

_OPTIMIZER = re.compile(r"optim(?:izer)?(?P<tail>[_-].*)?\.(?:pt|pth|bin)", re.IGNORECASE)
_USUAL = ("optimizer.pt", "optimizer.bin", "optimizer.pth")
_WHOLE = re.compile(r".*\.(?:ckpt|pt|pth|tar|bin)", re.IGNORECASE)
_COMPANION = re.compile(
    r"(?:\w*pytorch|adapter)_model|training_args|scheduler|scaler|rng_state|random_states"
)
_UNFINISHED = (".part", ".partial", ".crdownload", ".incomplete", ".download", ".tmp")
_STEP_KEYS = ("global_step", "global_steps", "step", "steps", "iteration", "iter_num", "iter")
_MODEL_ONLY = "holds only a model's weights, and no optimizer state."
_NO_METADATA = f"lacks {dcp.METADATA}: the save did not finish, or the copy skipped hidden files."
_MAX_DEPTH = 3


@dataclass
class Discovered:
    """What a location holds. `optimizers` has each `state_dict` with the URL of its file."""

    source: str
    optimizers: dict[str, tuple[dict[Any, Any], str]] = field(default_factory=dict)
    info: ModelInfo | None = None
    owns_weights: bool = True
    """False if the weights lie beside the file, but may be of another step."""
    schedulers: list[dict[str, Any]] = field(default_factory=list)
    others: dict[str, Any] = field(default_factory=dict)
    step: int | None = None
    trainer: bool = False
    toolkit: bool = False
    masters: bool = False
    """The trained weights are DeepSpeed's master copies. Frozen ones may have been left out."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def find(place: ForeignFile | ForeignFolder) -> Discovered:
    return (
        _in_folder(place, 0) if isinstance(place, ForeignFolder) else _in_files([place], place.url)
    )


def _in_folder(folder: ForeignFolder, depth: int) -> Discovered:
    run = numbered_folders(folder.names(folders=True))
    if files := _optimizer_files(folder):
        return _in_files(files, folder.url)
    if found := _in_deepspeed(folder):
        return found
    if not run and (file := _only_file(folder)):
        return _in_files([file], folder.url)
    if run:
        _, newest = max(run, key=lambda folder: folder[0])
        found = _in_folder(folder.child(newest), depth)
        found.notes.insert(0, f"Took {newest}, the newest in {folder.url}.")
        return found
    inner = [name for name in folder.names(folders=True) if depth == 0 and _holds_one(folder, name)]
    if len(inner) == 1:
        found = _in_folder(folder.child(inner[0]), depth + 1)
        if found.info is None:
            _add_neighbours(found, folder, owned=True)
        return found
    if inner:
        raise UnsupportedFormatError(
            f"{folder.url} holds several checkpoints: {_some(inner)}. Pass one."
        )
    saves_only_model = folder.find(TRAINER_STATE) and not folder.find("scheduler.pt", *TAGS)
    if saves_only_model and (info := weights.in_folder(folder)):
        found = Discovered(folder.url, info=weights.completed(info, folder))
        _add_companions(found, folder)
        return found
    raise _no_optimizer(folder)


def _some(names: list[str]) -> str:
    return first_few(map(repr, names), 4)


def _holds_one(folder: ForeignFolder, name: str) -> bool:
    names = map(str.lower, folder.child(name).names())
    marks = (dcp.METADATA, *TAGS)
    endings = (".ckpt", "_model_states.pt")
    return any(n in marks or _OPTIMIZER.fullmatch(n) or n.endswith(endings) for n in names)


def _optimizer_files(folder: ForeignFolder) -> list[ForeignFile]:
    names = [name for name in folder.names() if _OPTIMIZER.fullmatch(name)]
    if names:
        return [file for name in names if (file := folder.find(name))]
    if file := folder.find(*_USUAL, dcp.METADATA, "last.ckpt"):
        return [file]
    return _distributed(folder, "optimizer")


def _distributed(folder: ForeignFolder, stem: str) -> list[ForeignFile]:
    """The `.metadata` of each folder that Accelerate's sharded FSDP writes, as `optimizer_0`."""
    files: list[ForeignFile] = []
    while (name := f"{stem}_{len(files)}") in folder.listing or not folder.listing:
        inner = folder.child(name)
        if file := inner.find(dcp.METADATA):
            files.append(file)
        elif any(other.endswith(".distcp") for other in inner.names()):
            raise CorruptCheckpointError(f"{inner.url} {_NO_METADATA}")
        else:
            break
    return files


def _only_file(folder: ForeignFolder) -> ForeignFile | None:
    names = [n for n in folder.names() if _WHOLE.fullmatch(n) and not _COMPANION.match(n)]
    if len(names) > 1:
        raise UnsupportedFormatError(f"{folder.url} holds several files: {_some(names)}. Pass one.")
    return folder.find(*names)


def _in_deepspeed(folder: ForeignFolder) -> Discovered | None:
    """A step's own folder, or the one above it, which may be a Trainer's checkpoint."""
    file, outer, notes = zero.model_file(folder), folder.parent(), []
    if file is None:
        tag, outer = named_tag(folder.store), folder
        if tag is None and (steps := deepspeed_steps(folder.names(folders=True))):
            _, tag = steps[-1]
            notes.append(f"Took {tag}, the newest in {folder.url}.")
        if not (tag and (file := zero.model_file(folder.child(tag)))):
            return None
    if (saved := zero.load(file)) is None:
        found = _in_files([file], folder.url)
        found.notes.append("DeepSpeed saved it without ZeRO: any master weights are left behind.")
        return found
    found = Discovered(folder.url, masters=True, notes=notes + saved.notes)
    tree = saved.rest | {"state_dict": saved.tensors}
    _check_readable(saved.optimizer, file)
    found.optimizers[SOLE] = saved.optimizer, ForeignFolder(file.store).url
    with file.parsing("DeepSpeed state"):
        found.notes += _objects_beside(tree, (), [("optimizer",)], [saved.tensors])
        _add_contents(found, tree, file, set())
    assert found.info is not None
    buffers = set(map(strip_wrappers, saved.buffers))
    trained = set(map(strip_wrappers, saved.optimizer["state"]))
    for name, weight in found.info.weights.items():
        frozen = name not in buffers and trained.isdisjoint((name, *weight.aliases))
        found.info.weights[name] = replace(weight, buffer=name in buffers, frozen=frozen)
    # A Trainer's or Accelerate's files lie above the step's folder, and a run's do not.
    if outer is folder or outer.find(TRAINER_STATE, "random_states_0.pkl"):
        folder = outer
        _add_companions(found, folder)
    found.info = weights.completed(found.info, folder)
    return found


def _no_optimizer(folder: ForeignFolder) -> ResilientOptimError:
    names = folder.names()
    if unfinished := [name for name in names if name.lower().endswith(_UNFINISHED)]:
        cause = f"holds an unfinished download or save, {_some(unfinished)}. Get it again."
    elif any(name.lower().endswith(".distcp") for name in names):
        cause = _NO_METADATA
    elif tag := named_tag(folder.store):
        cause = (
            f"lacks {printable(tag)!r}, DeepSpeed's step that `latest` names. Pass another step."
        )
    elif folder.find(*weights.FILES):
        cause = _MODEL_ONLY
    elif folder.listing:
        cause = f"holds no optimizer checkpoint, only {_some(sorted(folder.listing))}."
    else:
        return nothing_at(folder)
    return UnsupportedFormatError(f"{folder.url} {cause}")


def _in_files(files: list[ForeignFile], source: str) -> Discovered:
    found = Discovered(source)
    for file in files:
        tree = dcp.load(file) if file.kind == dcp.METADATA else archives.load(file)
        with file.parsing("optimizer state"):
            _refuse_partitions(tree, file)
            held = dict(_optimizers(tree, (), 0))
            if not held:
                raise _why_none(tree, file)
            for path, state_dict in held.items():
                _check_readable(state_dict, file)
                words = list(map(str, path))
                if len(files) > 1:
                    stem = file.name.rpartition(".")[0]
                    words = [stem, *words] if stem else [file.store.name]
                alone = len(files) == len(held) == 1
                found.optimizers[SOLE if alone else ".".join(words)] = state_dict, file.url
            models = []
            if isinstance(tree, dict) and () not in held:
                models = _add_contents(found, tree, file, {path[0] for path in held})
            found.notes += _objects_beside(tree, (), [*held], models)
    folder, name = ForeignFolder(files[0].store), files[0].kind
    if name == dcp.METADATA:
        if found.info or not SHARDED_OPTIMIZER.fullmatch(folder.store.name):
            found.info = found.info and weights.completed(found.info, folder)  # to find the ties
            return found
        folder, name = folder.parent(), _USUAL[0]
    try:
        if found.info is None:
            _add_neighbours(found, folder, owned=name in _USUAL)
        if name in _USUAL:
            _add_companions(found, folder)
    except ResilientOptimError as error:
        if source == folder.url:
            raise
        # Only the one file was asked for, and may be all that its URL gives access to.
        found.notes.append(f"Not all that lies beside the file could be read: {error}")
    return found


def _refuse_partitions(tree: Any, file: ForeignFile) -> None:
    """Inside is a `state_dict` of flat partitions, which looks like a whole optimizer's."""
    for node in (tree, *(tree.values() if isinstance(tree, dict) else ())):
        if zero.is_partition(node):
            raise file.unsupported(
                "is only a part of a DeepSpeed checkpoint. Pass the folder that has all its ranks' "
                "files and the model_states.pt, such as global_step100, or the folder above that."
            )
        if isinstance(node, dict) and "fp32_groups_flat" in node:
            raise file.unsupported(
                "is from DeepSpeed's mixed precision without ZeRO, which saves flat state and not "
                "its layout. Save it with ZeRO stage 1, 2 or 3."
            )


def _optimizers(node: Any, path: tuple[Any, ...], depth: int) -> Iterator[tuple[Any, Any]]:
    if is_optimizer(node):
        yield path, node
    elif depth < _MAX_DEPTH and isinstance(node, dict | list | tuple):
        for key, member in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _optimizers(member, (*path, key), depth + 1)


def _check_readable(state_dict: dict[Any, Any], file: ForeignFile) -> None:
    state, groups = state_dict.get("state"), state_dict["param_groups"]
    if function := next(calls([state, groups]), None):
        raise file.unsupported(
            f"is a pickle with code: it calls {function[:100]}, which was not run, to build the "
            "optimizer's state. If you trust it, load it yourself and torch.save only plain data."
        )
    keys = (key for group in groups if isinstance(group, dict) for key in group.get("params", ()))
    held = [state.get(key) for key in keys] if isinstance(state, dict) else []
    for part in (state, *groups, *held):
        if isinstance(part, Opaque):
            raise file.unsupported(
                f"keeps optimizer state in a pickled {part.kind}, which was not built. "
                "Save it as plain dictionaries."
            )


def _objects_beside(
    node: Any, path: tuple[Any, ...], held: list[Any], models: list[Any]
) -> Iterator[str]:
    """A note for each member of `node` that is no optimizer, no model and not plain data."""
    if path in held or any(node is model for model in models):
        return
    if any(other[: len(path)] == path for other in held):
        for key, member in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _objects_beside(member, (*path, key), held, models)
    elif kind := next(objects(node), None):
        yield f"{'.'.join(map(str, path))!r} is left behind: it holds a pickled {kind}."


def _why_none(tree: Any, file: ForeignFile) -> ResilientOptimError:
    for kind in objects(tree):
        if "optim" in kind.lower() or isinstance(tree, Opaque):
            return file.unsupported(
                f"is a pickle with code: it holds a whole {kind}, which was not built. "
                "Save the optimizer's state_dict() instead."
            )
    if weights.in_tree(tree, file.url):
        return file.unsupported(_MODEL_ONLY)
    return file.unsupported("holds no optimizer state: nothing in it has param_groups.")


def _add_contents(
    found: Discovered, tree: dict[Any, Any], file: ForeignFile, taken: set[Any]
) -> list[Any]:
    """Add a training dictionary's models, schedulers, step and extras. Returns the models."""
    rest = {key: value for key, value in tree.items() if key not in taken}
    if not (models := weights.model_keys(rest)) and len(taken) == 1:
        # A distributed checkpoint often has it all under one key, such as "app".
        inner = tree[next(iter(taken))]
        if isinstance(inner, dict) and not is_optimizer(inner):
            rest |= {k: v for k, v in inner.items() if not any(_optimizers(v, (), 1))}
            models = weights.model_keys(rest)
    if models:
        found.info = weights.in_tree(rest, file.url)
    for key, value in rest.items():
        members = value if isinstance(value, list | tuple) and value else [value]
        if key in models or any(objects(value)):
            continue
        if all(isinstance(member, dict) and "last_epoch" in member for member in members):
            found.schedulers += members
        else:
            found.others[str(key)] = value
    for key in _STEP_KEYS:
        step = rest.get(key)
        step = step.read().item() if isinstance(step, TensorRef) and not step.shape else step
        if found.step is None and type(step) is int and step >= 0:
            found.step = step
    return [rest[key] for key in models]


def _add_neighbours(found: Discovered, folder: ForeignFolder, *, owned: bool) -> None:
    """Add the weights and config beside the optimizer. `owned` if they are surely of its step."""
    info = None
    try:
        info = _sharded_weights(folder) or weights.in_folder(folder)
        first, _ = next(iter(found.optimizers.values()))
        if info is None and owned and (save := toolkit.weights_for(folder, first)):
            info, found.step, found.toolkit = save.info, save.step, True
            found.warnings += save.warnings
    except UnsupportedFormatError as error:
        found.notes.append(f"The weights are left behind: {error}")
    found.info = weights.completed(info or ModelInfo(folder.url, {}), folder)
    found.owns_weights = owned and info is not None
    if info is not None and not owned:
        found.notes.append(f"{info.source} may be of another step, so it gave only names.")
    if not (found.info.weights or found.info.gaps):
        found.info = None


def _sharded_weights(folder: ForeignFolder) -> ModelInfo | None:
    files = _distributed(folder, "pytorch_model_fsdp")
    keys = (f"model_{index}" if index else "model" for index in range(len(files)))
    return joined(dict(zip(keys, map(weights.of_file, files), strict=True))) if files else None


def _add_companions(found: Discovered, folder: ForeignFolder) -> None:
    """Add what the Trainer and Accelerate write beside the optimizer."""
    if file := folder.find(TRAINER_STATE):
        found.trainer = True
        with suppress(KeyError, TypeError, ValueError):
            found.step = int(file.json()["global_step"])
    if file := folder.find("scheduler.pt", "scheduler.bin"):
        found.schedulers = []  # DeepSpeed may hold the same one
    while file:
        state = archives.load(file)
        if not isinstance(state, dict) or any(objects(state)):
            found.notes.append(f"{file.name} is left behind: it is not plain data.")
            break
        found.schedulers.append(state)
        file = folder.find(f"scheduler_{len(found.schedulers)}.bin")
    if file := folder.find("scaler.pt"):
        state = archives.load(file)
        if any(objects(state)):
            found.notes.append(f"{file.name} is left behind: it is not plain data.")
        else:
            found.others["scaler"] = state
    left = [n for n in folder.names() if re.match("rng_state|random_states|custom_checkpoint", n)]
    if left:
        found.notes.append(f"Left behind: {_some(left)}. Random generators are not restored.")
