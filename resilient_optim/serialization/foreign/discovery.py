"""Find the optimizers, weights and schedulers in another tool's file or folder."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ...algos.state_dicts.parsed import is_optimizer
from ...schema.errors import ResilientOptimError, UnsupportedFormatError
from ...schema.snapshot import SOLE, TensorRef
from ...schema.text import first_few
from ..format.filenames import numbered_folders
from .models import weights
from .models.model_info import ModelInfo
from .parsing import archives, dcp
from .parsing.files import ForeignFile, ForeignFolder, nothing_at
from .parsing.pickles import Opaque, calls, objects

_OPTIMIZER = re.compile(r"optim(?:izer)?(?P<tail>[_-].*)?\.(?:pt|pth|bin)", re.IGNORECASE)
_USUAL = ("optimizer.pt", "optimizer.bin", "optimizer.pth")
_WHOLE = re.compile(r".*\.(?:ckpt|pt|pth|tar|bin)", re.IGNORECASE)
_COMPANION = re.compile(
    r"(?:\w*pytorch|adapter)_model|training_args|scheduler|scaler|rng_state|random_states"
)
_UNFINISHED = (".part", ".partial", ".crdownload", ".incomplete", ".download", ".tmp")
_STEP_KEYS = ("global_step", "step", "steps", "iteration", "iter_num", "iter")
_MODEL_ONLY = "holds only a model's weights, and no optimizer state."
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
    notes: list[str] = field(default_factory=list)


def find(place: ForeignFile | ForeignFolder) -> Discovered:
    return (
        _in_folder(place, 0) if isinstance(place, ForeignFolder) else _in_files([place], place.url)
    )


def _in_folder(folder: ForeignFolder, depth: int) -> Discovered:
    run = numbered_folders(folder.names(folders=True))
    files = _checkpoint_files(folder, only_optimizers=bool(run))
    if files:
        return _in_files(files, folder.url)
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
    raise _no_optimizer(folder)


def _some(names: list[str]) -> str:
    return first_few(map(repr, names), 4)


def _holds_one(folder: ForeignFolder, name: str) -> bool:
    names = map(str.lower, folder.child(name).names())
    return any(n == dcp.METADATA or _OPTIMIZER.fullmatch(n) or n.endswith(".ckpt") for n in names)


def _checkpoint_files(folder: ForeignFolder, *, only_optimizers: bool) -> list[ForeignFile]:
    names = [name for name in folder.names() if _OPTIMIZER.fullmatch(name)]
    if names:
        return [file for name in names if (file := folder.find(name))]
    if file := folder.find(*_USUAL, dcp.METADATA, "last.ckpt"):
        return [file]
    names = [n for n in folder.names() if _WHOLE.fullmatch(n) and not _COMPANION.match(n)]
    if len(names) > 1 and not only_optimizers:
        raise UnsupportedFormatError(f"{folder.url} holds several files: {_some(names)}. Pass one.")
    return [] if only_optimizers else [file for name in names if (file := folder.find(name))]


def _no_optimizer(folder: ForeignFolder) -> ResilientOptimError:
    names = folder.names()
    if unfinished := [name for name in names if name.lower().endswith(_UNFINISHED)]:
        cause = f"holds an unfinished download or save, {_some(unfinished)}. Get it again."
    elif any(name.lower().endswith(".distcp") for name in names):
        cause = f"lacks {dcp.METADATA}: the save did not finish, or the copy skipped hidden files."
    elif any(re.fullmatch(r"global_step\d+", name) for name in folder.listing):
        cause = "is a DeepSpeed checkpoint, whose partitioned state is not supported."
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
            held = dict(_optimizers(tree, (), 0))
            if not held:
                raise _why_none(tree, file)
            for path, state_dict in held.items():
                _check_readable(state_dict, file)
                words = list(map(str, path))
                if len(files) > 1:
                    words.insert(0, file.name.rpartition(".")[0])
                alone = len(files) == len(held) == 1
                found.optimizers[SOLE if alone else ".".join(words)] = state_dict, file.url
            models = []
            if isinstance(tree, dict) and () not in held:
                models = _add_contents(found, tree, file, {path[0] for path in held})
            found.notes += _objects_beside(tree, (), [*held], models)
    folder, name = ForeignFolder(files[0].store), files[0].kind
    if name == dcp.METADATA:  # It saves tied weights as if they were two.
        found.info = found.info and weights.completed(found.info, folder)
        return found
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
    if isinstance(tree, dict) and any(key in tree for key in ("zero_stage", "ds_version")):
        return file.unsupported("is from DeepSpeed, whose partitioned state is not supported.")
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
        info = weights.in_folder(folder)
    except UnsupportedFormatError as error:
        found.notes.append(f"The weights are left behind: {error}")
    found.info = weights.completed(info or ModelInfo(folder.url, {}), folder)
    found.owns_weights = owned and info is not None
    if info is not None and not owned:
        found.notes.append(f"{info.source} may be of another step, so it gave only names.")
    if not (found.info.weights or found.info.gaps):
        found.info = None


def _add_companions(found: Discovered, folder: ForeignFolder) -> None:
    """Add what the Trainer and Accelerate write beside the optimizer."""
    if file := folder.find("trainer_state.json"):
        found.trainer = True
        with suppress(KeyError, TypeError, ValueError):
            found.step = int(file.json()["global_step"])
    file = folder.find("scheduler.pt", "scheduler.bin")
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
