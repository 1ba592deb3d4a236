"""Read all of another tool's files, for what they can show of damage and of non-finite values."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...containers.coding import decoded
from ...schema.errors import CorruptCheckpointError, UnsupportedFormatError
from ...schema.snapshot import Snapshot, TensorRef
from ...schema.text import first_few
from ...tensors.refs import row_chunks
from ..format.filenames import SHARD_NAME
from ..format.finite import FiniteCheck, passes
from ..format.manifest import MANIFEST
from ..progress import progress
from ..runs.trainer_folders import TRAINER_STATE, files_below, folder_of
from ..store import Store
from .parsing import archives, dcp
from .parsing.file_tensors import FileTensor
from .parsing.files import ForeignFile, ForeignFolder, locate
from .parsing.pickles import Opaque, TensorSubclass
from .reader import read

_TENSORS = re.compile(
    r"(?i).*\.(?:safetensors|pt|pth|ckpt|metadata)"
    r"|(?:\w*model|optim|scheduler|training_args|random_states).*\.(?:bin|pkl)"
)


@dataclass
class Examination:
    size: int
    faults: list[str] = field(default_factory=list)
    nonfinite: list[str] = field(default_factory=list)
    """A sentence, if the weights or the state are not finite."""
    notes: list[str] = field(default_factory=list)
    step: int | None = None
    suspect: bool = False
    """Some file has a non-finite value, which may lie in padding, a mask or a metric."""


def examine_files(store: Store, sizes: dict[str, int]) -> Examination:
    """Check files below a folder, by path. Those of our own format and of unknown kinds are not."""
    found, unchecked = Examination(sum(sizes.values())), []
    with progress(f"Verifying {store.name}", found.size) as advance:
        for path, size in sizes.items():
            file = ForeignFile(folder_of(store, path), path.rpartition("/")[2], size)
            if file.name == MANIFEST or SHARD_NAME.fullmatch(file.name):
                continue
            try:
                if file.kind.endswith(".json"):
                    _check_json(file)
                elif _TENSORS.fullmatch(file.name) or len(sizes) == 1:
                    tree = dcp.load(file) if file.kind == dcp.METADATA else archives.load(file)
                    unchecked += [path] if isinstance(tree, archives.Safetensors) else []
                    found.suspect |= not _read_all(tree)
            except (CorruptCheckpointError, UnsupportedFormatError) as error:
                found.faults.append(str(error))
            advance(size)
    if unchecked:
        found.notes.append(
            f"A changed value would go unseen in {first_few(unchecked)}: safetensors files have no "
            "checksums."
        )
    return found


def examine(store: Store) -> Examination:
    """Check a checkpoint's file or folder, and that what it holds fits together."""
    snapshot, faults = None, []
    try:
        snapshot = read(store)
    except CorruptCheckpointError as error:
        faults.append(str(error))
    if isinstance(place := locate(store, None), ForeignFile):
        sizes = {place.name: place.size}
    else:
        entries = files_below(store) if place.listing else {}
        sizes = {path: entry.size for path, entry in entries.items()}
    found = examine_files(place.store, sizes)
    found.faults = list(dict.fromkeys(found.faults + faults))
    if snapshot is None:
        return found
    found.step = snapshot.step
    found.suspect |= not sizes  # without a listing, only the snapshot leads to the tensors
    if TRAINER_STATE in sizes and not found.faults:
        if not any(weight.parts for weight in snapshot.weights.values()):
            found.faults.append("Its weights are missing.")
        if "optimizer.pt" in sizes and "scheduler.pt" not in sizes:
            found.faults.append("Its scheduler.pt is missing.")
    try:
        if found.suspect and not found.faults and (names := list(_nonfinite(snapshot))):
            found.nonfinite.append(f"It has non-finite values in {first_few(names)}.")
    except CorruptCheckpointError as error:
        found.faults.append(str(error))
    return found


def _check_json(file: ForeignFile) -> None:
    content = file.json()
    if file.kind.endswith(".index.json"):
        with file.parsing("JSON"):
            for name in sorted(set(content["weight_map"].values())):
                ForeignFolder(file.store).require(name, file)


def _read_all(tree: Any) -> bool:
    """Read each record from end to end, which checks its CRC. Returns whether all is finite."""
    pending, seen, finite = [tree], set(), True
    while pending:
        node = pending.pop()
        key = id(node.blob if isinstance(node, FileTensor) else node)
        if key in seen:
            continue
        seen.add(key)
        if isinstance(node, TensorRef):
            chunks = node.blob.chunks() if isinstance(node, FileTensor) else _rows(node)
            for chunk in chunks:
                finite &= _passes([chunk], node.dtype, FiniteCheck.FINITE)
        elif isinstance(node, dict | list | tuple):
            pending += node.values() if isinstance(node, dict) else node
        elif isinstance(node, Opaque | TensorSubclass):
            pending += vars(node).values()
    return finite


def _rows(ref: TensorRef) -> Iterator[Tensor]:
    return map(ref.read, row_chunks(ref.shape))


def _passes(chunks: Iterable[Tensor], dtype: str, check: FiniteCheck) -> bool:
    flat = (chunk.contiguous().view(-1).view(torch.uint8) for chunk in chunks if chunk.numel())
    return all(passes(data.numpy().data, dtype, check) for data in flat)


def _nonfinite(snapshot: Snapshot) -> Iterator[str]:
    """By the rule for our own checkpoints: buffers and frozen weights may be infinite."""
    for name, weight in snapshot.weights.items():
        check = FiniteCheck.NO_NAN if weight.buffer or weight.frozen else FiniteCheck.FINITE
        if not all(_passes(_rows(ref), ref.dtype, check) for ref in weight.parts.values()):
            yield name
    for optimizer in snapshot.optimizers.values():
        for name, param in optimizer.params.items():
            for slot, held in param.slots.items():
                ref = decoded(held) if held.parts else None
                if ref and not _passes(_rows(ref), ref.dtype, FiniteCheck.FINITE):
                    yield f"{name}/{slot}"
