"""DeepSpeed's ZeRO and universal checkpoints, as the state of whole parameters.

ZeRO (Rajbhandari et al., 2020) hands the optimizer flat partitions instead of parameters. Stages 1
and 2 lay a group's parameters end to end, and give each rank an equal stretch. Stage 3 gives each
rank an equal piece of every parameter. The model's file has the names and shapes, in that order.
"""

from __future__ import annotations

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ....containers.base import container_type
from ....containers.coding import check_layout, decoded
from ....declarations.form import Coded
from ....declarations.quantised import Bitsandbytes
from ....live.adapters.base import HEADER
from ....migration.groups import DECOUPLED, with_one_spelling
from ....schema.records import slot_from_json
from ....schema.slots import KEY, STEP, ResolvedSlot, Shape
from ....schema.snapshot import SlotState, TensorRef
from ....tensors.refs import reshaped, torch_dtype
from . import archives
from .file_tensors import FileTensor, identity
from .files import ForeignFile, ForeignFolder

_MODEL = "mp_rank_00_model_states.pt"
_RANK_MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_RANK_STATE = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
_ANY_FILE = re.compile(r".*mp_rank_\d+_(?:model|optim)_states\.pt")
_MODEL_PARALLEL = re.compile(r"(?:.*mp_rank_0*[1-9]|layer_\d|expp_rank_).*_states\.pt")
_MASTERS = ("single_partition_of_fp32_groups", "fp32_flat_groups")
_LAYOUT_KEYS = re.compile(
    r"module|optimizer|buffer_names|shared_params|(?:frozen_)?param_(?:shapes|fragments)"
    r"|ds_\w+|[dm]p_world_size|checkpoint_parallel_dimensions|universal_checkpoint_info"
    r"|(?:sparse|csr)_tensor_module_names"
)
_MASTER = "fp32"
"""Among a parameter's slots, as in a universal checkpoint, until it is taken out as the weight."""

Slots = dict[str, Any]


@dataclass
class ZeroCheckpoint:
    file: ForeignFile
    """The first rank's model file."""
    optimizer: dict[str, Any] = field(default_factory=dict)
    """A `state_dict` by name."""
    tensors: dict[str, Any] = field(default_factory=dict)
    """The model's `state_dict`, with the master weights."""
    buffers: set[str] = field(default_factory=set)
    rest: dict[str, Any] = field(default_factory=dict)
    """The scheduler, the counters, and whatever the training script added."""
    notes: list[str] = field(default_factory=list)


class _Cut(TensorRef):
    """A parameter's values in the ranks' flat partitions.

    Each rank has `share` elements from `offset` on. Joined, they hold the values from `start` on.
    """

    def __init__(
        self, shape: Shape, ranks: list[TensorRef], share: int, offset: int = 0, start: int = 0
    ) -> None:
        self.shape, self.dtype = shape, ranks[0].dtype
        self._ranks, self._share, self._offset, self._start = ranks, share, offset, start

    def read(self, rows: range | None = None) -> Tensor:
        shape = self.shape if rows is None else (len(rows), *self.shape[1:])
        values = torch.empty(math.prod(shape), dtype=torch_dtype(self.dtype), device="cpu")
        first = self._start + (rows.start * math.prod(shape[1:]) if rows else 0)
        done = 0
        while done < len(values):
            rank, at = divmod(first + done, self._share)
            count, at = min(self._share - at, len(values) - done), self._offset + at
            if isinstance(partition := self._ranks[rank], FileTensor):
                partition.blob.verify()  # no parameter reaches from its first byte to its last
            values[done : done + count] = partition.read(range(at, at + count))
            done += count
        return values.view(shape)


def model_file(folder: ForeignFolder) -> ForeignFile | None:
    """The first rank's model file, if DeepSpeed saved a step into this very folder."""
    if file := folder.find(_MODEL, _RANK_MODEL.format(0)):
        return file
    if other := next(filter(None, map(folder.file, filter(_ANY_FILE.match, folder.names()))), None):
        raise other.corrupt("lacks the first rank's model_states.pt. Copy the whole folder.")
    return None


def is_partition(node: Any) -> bool:
    """Whether this is what one rank's ZeRO optimizer saves, or the model's file beside it."""
    marks = (*_MASTERS, "zero_stage", "param_shapes")
    return isinstance(node, dict) and any(node.get(key) is not None for key in marks)


def load(file: ForeignFile) -> ZeroCheckpoint | None:
    """`file` is the folder's `model_file`. None if it was not saved with ZeRO."""
    folder, model = ForeignFolder(file.store), archives.load(file)
    with file.parsing("DeepSpeed state"):
        if any(map(_MODEL_PARALLEL.match, folder.names())) or model.get("mp_world_size", 1) > 1:
            raise _unsupported(file, "tensor, pipeline or expert parallelism")
        if folder.listing.get("offloaded_tensors"):
            raise _unsupported(file, "the optimizer offloaded to NVMe")
        if model.get("optimizer") is not None and not model.get("param_shapes"):
            return None
        saved = ZeroCheckpoint(file, buffers=set(model["buffer_names"]))
        universal = folder.child("zero").find("optimizer_state.pt")
        groups, state = _universal(saved, model, universal) if universal else _ranks(saved, model)
        _add_model(saved, model, {name: slots.pop(_MASTER) for name, slots in state.items()})
        _add_optimizer(saved, model, groups, state)
        rest = ((key, value) for key, value in model.items() if not _LAYOUT_KEYS.fullmatch(key))
        saved.rest = {key: value for key, value in rest if value is not None}
        return saved


def _unsupported(file: ForeignFile, feature: str) -> Exception:
    return file.unsupported(
        f"was saved by DeepSpeed with {feature}, which is not supported. DeepSpeed's "
        "zero_to_fp32.py or save_16bit_model may still give you the weights."
    )


def _of_two_saves(file: ForeignFile, what: str) -> Exception:
    return file.corrupt(f"does not fit the files beside it in {what}: they are of two saves.")


def _ranks(saved: ZeroCheckpoint, model: dict[str, Any]) -> tuple[list[Any], dict[str, Slots]]:
    """The groups of partitions, and each parameter's slots."""
    folder = ForeignFolder(saved.file.store)
    in_bf16 = any(name.startswith("bf16_") for name in folder.names())
    in_bf16 = in_bf16 or folder.file("bf16_" + _RANK_STATE.format(0)) is not None
    name = ("bf16_" if in_bf16 else "") + _RANK_STATE

    def of_rank(rank: int) -> tuple[ForeignFile, dict[str, Any]]:
        file = folder.require(name.format(rank), saved.file)
        with file.parsing("DeepSpeed state"):
            held = dict(archives.load(file)["optimizer_state_dict"])
        held.pop("param_slice_mappings", None)  # large, and wrong under round_robin_gradients
        return file, held

    file, first = of_rank(0)
    counts = first["partition_count"]
    count, *others = set(counts) if isinstance(counts, list) else [counts]
    if others or first.get("ds_zero_partition_groups"):
        raise _unsupported(file, "expert parallelism")
    if isinstance(_inner(first), list):
        raise _unsupported(file, "elastic_checkpoint, which leaves out the optimizer's options")
    files, ranks = zip((file, first), *(of_rank(rank) for rank in range(1, count)), strict=True)
    groups = _inner(first)["param_groups"]
    if any(group.get("use_muon") for group in groups):
        raise _unsupported(file, "Muon")
    for file, held in zip(files, ranks, strict=True):
        if held["partition_count"] != counts:
            raise _of_two_saves(file, "the number of ranks")
    _note_loss_scale(saved, first)
    state: dict[str, Slots] = {}
    for index, shapes in enumerate(model["param_shapes"]):
        state |= {name: {} for name in shapes}
        partitions = [_partition(held, index) for held in ranks]
        paddings = first.get("param_alignment_paddings")
        for slot in partitions[0] if shapes else ():
            values = [partition[slot] for partition in partitions]
            if not isinstance(values[0], TensorRef) or not values[0].shape:
                cuts = dict.fromkeys(shapes, _common(slot, values, files))
            elif "fp32_flat_groups" in first:
                cuts = _side_by_side(shapes, values)
            else:
                cuts = _end_to_end(shapes, values, paddings[index] if paddings else None)
            if shapes and not cuts:
                fault = _of_two_saves(files[0], "the sizes of the parameters")
                raise fault if slot == _MASTER else _not_elementwise(files[0], slot)
            for name, cut in cuts.items():
                state[name][slot] = cut
    return groups, state


def _inner(held: dict[str, Any]) -> Any:
    """The wrapped optimizer's `state_dict`."""
    return held.get("base_optimizer_state", held.get("optimizer_state_dict"))


def _partition(held: dict[str, Any], index: int) -> Slots:
    """One rank's slots for one flat partition. Codes in blocks are decoded, to be cut anywhere."""
    masters = next(held[key] for key in _MASTERS if key in held)
    slots = Bitsandbytes("state1", "state2").unpack(_inner(held)["state"].get(index, {}))
    slots.pop(KEY, None)  # it seeds the rounding of the partition, and says nothing of training
    for slot, value in slots.items():
        if isinstance(value, Coded):
            slots[slot] = container_type(value.storage).decode_lazily(*value)
    for name, slot in _declared(_inner(held), index).items():
        parts = {
            key.partition("::")[2]: slots.pop(key)
            for key in list(slots)
            if key.startswith(f"{name}::")
        }
        if parts:
            check_layout(state := SlotState(slot, parts), f"The {name} of a partition")
            slots[name] = decoded(state)
    return {_MASTER: masters[index]} | slots


def _declared(optimizer: dict[str, Any], index: int) -> dict[str, ResolvedSlot]:
    """A partition's slots, if one of our own optimizers has described them in its header."""
    for group in optimizer["param_groups"]:
        if index in group["params"] and group.get(HEADER):
            header = json.loads(group[HEADER])
            numbers = header["params"][group["params"].index(index)]["slots"]
            return {name: slot_from_json(header["declarations"][n]) for name, n in numbers.items()}
    return {}


def _common(slot: str, values: list[Any], files: tuple[ForeignFile, ...]) -> Any:
    """A number such as the step count, on which the ranks must agree."""
    numbers = [value.read().item() if isinstance(value, TensorRef) else value for value in values]
    for file, number in zip(files, numbers, strict=True):
        if not isinstance(number, int | float | None) or number != numbers[0]:
            fault = _of_two_saves(file, "the step count")
            raise fault if slot == STEP else _not_elementwise(file, slot)
    return values[0]


def _not_elementwise(file: ForeignFile, slot: str) -> Exception:
    return _unsupported(file, f"an optimizer whose {slot!r} cannot be divided among the parameters")


def _end_to_end(
    shapes: dict[str, Shape], ranks: list[TensorRef], paddings: list[int] | None
) -> dict[str, TensorRef]:
    """Stages 1 and 2. Empty if the sizes do not fit. A slot may keep the padding at its end."""
    cuts: dict[str, TensorRef] = {}
    share, total = ranks[0].shape[0], 0
    for (name, shape), padding in zip(shapes.items(), paddings or [0] * len(shapes), strict=True):
        cuts[name] = _Cut(tuple(shape), ranks, share, start=total)
        total += math.prod(shape) + padding
    needed = (min(share, total - rank * share) for rank in range(len(ranks)))
    enough = all(len(r.shape) == 1 and r.shape[0] >= n for r, n in zip(ranks, needed, strict=True))
    spare = sum(rank.shape[0] for rank in ranks) - total
    return cuts if enough and 0 <= spare < 2 * len(ranks) and total <= share * len(ranks) else {}


def _side_by_side(shapes: dict[str, Shape], ranks: list[TensorRef]) -> dict[str, TensorRef]:
    """Stage 3. Empty if the sizes do not fit."""
    cuts: dict[str, TensorRef] = {}
    offset = 0
    for name, shape in shapes.items():
        share = -(-math.prod(shape) // len(ranks))
        cuts[name] = _Cut(tuple(shape), ranks, share, offset)
        offset += share
    return cuts if all(rank.shape == (offset,) for rank in ranks) else {}


def _universal(
    saved: ZeroCheckpoint, model: dict[str, Any], file: ForeignFile
) -> tuple[list[Any], dict[str, Slots]]:
    """As `_ranks`, from a folder for each parameter. It keeps Adam's slots only."""
    common, folder = archives.load(file), ForeignFolder(file.store)
    _note_loss_scale(saved, common)
    flat = (_inner(common) or {}).get("state", {})  # from stage 3: the first rank's partitions

    def slots_of(index: int, name: str, shape: Shape) -> Slots:
        own = folder.child(name)
        wanted = [_MASTER, "exp_avg", "exp_avg_sq"] if "eps" in options else [_MASTER, "exp_avg"]
        slots: Slots = {}
        for slot in wanted:
            if not (part := own.file(f"{slot}.pt")):
                raise file.corrupt(f"needs {name}/{slot}.pt, which is missing. Copy it all again.")
            with part.parsing("DeepSpeed state"):
                held = archives.load(part)
                slots[slot] = reshaped(held["param"] if isinstance(held, dict) else held, shape)
        if part := own.file("step.pt"):
            slots[STEP] = archives.load(part)
        elif STEP in flat.get(index, ()):
            slots[STEP] = flat[index][STEP]
        elif "eps" in options and not options.get(STEP):
            raise file.corrupt(f"needs {name}/step.pt, which is missing. Copy it all again.")
        return slots

    options = common["param_groups"][0]
    listed = enumerate(model["param_shapes"])
    params = [(index, name, tuple(shape)) for index, part in listed for name, shape in part.items()]
    with ThreadPoolExecutor(8) as pool:  # each file takes several requests on a remote store
        found = list(pool.map(lambda param: slots_of(*param), params))
    names = (name for _, name, _ in params)
    return common["param_groups"], dict(zip(names, found, strict=True))


def _note_loss_scale(saved: ZeroCheckpoint, held: dict[str, Any]) -> None:
    if held.get("dynamic_loss_scale"):
        saved.notes.append("DeepSpeed's dynamic loss scale is left behind.")


def _add_optimizer(
    saved: ZeroCheckpoint, model: dict[str, Any], groups: list[Any], state: dict[str, Slots]
) -> None:
    """Put names in the place of partitions, and spell FusedAdam's options as torch does."""
    config = (model.get("ds_config") or {}).get("optimizer") or {}
    kind, settings = str(config.get("type")).lower(), config.get("params") or {}
    order = {name: index for index, name in enumerate(saved.tensors)}
    named = []
    for group in map(dict, groups):
        names = [name for index in group["params"] for name in model["param_shapes"][index]]
        if group.pop(HEADER, None):  # one of our own optimizers has described the partitions
            group = with_one_spelling(group)
        if steps := group.pop(STEP, None):  # earlier releases of FusedAdam count by group
            state |= {name: {STEP: steps} | state[name] for name in names}
        if (corrected := group.pop("bias_correction", None)) is False:
            saved.notes.append("DeepSpeed ran Adam without bias correction. Others apply it.")
        if corrected is not None and kind in ("adam", "adamw"):
            group[DECOUPLED] = kind == "adamw" or bool(settings.get("adam_w_mode", True))
        named.append(group | {"params": sorted(names, key=order.__getitem__)})
        named[-1].pop("param_names", None)
    if sum(len(group["params"]) for group in named) != len(state):
        raise _of_two_saves(saved.file, "the parameter groups")
    saved.optimizer = {"state": state, "param_groups": named}


def _add_model(saved: ZeroCheckpoint, model: dict[str, Any], whole: dict[str, TensorRef]) -> None:
    """Put the masters, and at stage 3 the joined frozen weights, into the model's `state_dict`."""
    module, owners = model["module"], dict(model.get("shared_params") or {})
    if saved.file.kind != _MODEL and model.get("frozen_param_shapes"):
        whole = whole | _frozen(saved.file, model)
    by_storage = {identity(module[name]): name for name in whole if name in module}
    for name, value in module.items():
        owner = name if name in whole else owners.get(name) or by_storage.get(identity(value), name)
        held = whole.get(owner) or module.get(owner)
        # Of a frozen weight that was left out, a tied name or an empty placeholder may remain.
        if held is not None and (getattr(held, "shape", ()) != (0,) or name in saved.buffers):
            saved.tensors[name] = held
    saved.tensors |= whole


def _frozen(file: ForeignFile, model: dict[str, Any]) -> dict[str, TensorRef]:
    folder, key = ForeignFolder(file.store), "frozen_param_fragments"
    others = range(1, model["dp_world_size"])
    files = (folder.require(_RANK_MODEL.format(rank), file) for rank in others)
    ranks = [model[key], *(archives.load(other)[key] for other in files)]
    cuts: dict[str, TensorRef] = {}
    for name, shape in model["frozen_param_shapes"].items():
        cuts |= _side_by_side({name: shape}, [fragments[name] for fragments in ranks])
        if name not in cuts:
            raise _of_two_saves(file, f"the size of {name}")
    return cuts
