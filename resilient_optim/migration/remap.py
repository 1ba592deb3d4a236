"""Move one parameter's slots to their new indices, and fill new entries as each slot declares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import torch
from torch import Tensor

from ..containers import container_type
from ..containers.coding import decoded, encode, encoded, recoded
from ..schema.slots import (
    FP32,
    KEY,
    PLAIN,
    STEP,
    Fill,
    ResolvedSlot,
    Role,
    Shape,
    birth_name,
    birth_slot,
    holder_of,
)
from ..schema.snapshot import ParamState, SlotState, TensorRef
from ..tensors.refs import ComputedRef, MemoryRef, padded, row_chunks, torch_dtype
from .gather import Source, gather, times
from .matching.indices import NEW, IndexMap, simplified
from .matching.routes import Route, SourceMap, transposed

_FILLS = {
    Fill.NEWBORN: "get a step count of their own",
    Fill.MEAN: "take the mean {}",
    Fill.LARGEST: "take the largest {}",
    Fill.WEIGHTS: "take their weights as {}",
}


@dataclass
class Remapped:
    """A parameter's new slots, and what to report about them."""

    slots: dict[str, SlotState] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    converted: bool = False
    lost: list[str] = field(default_factory=list)
    """A phrase for each slot that was reset or dropped."""


def step_of(state: ParamState) -> int:
    return int(decoded(state.slots[STEP]).read().item()) if STEP in state.slots else 0


def redeclare(state: ParamState, shape: Shape) -> dict[str, ResolvedSlot]:
    """The saved declarations at a new shape, for state that no live optimizer declares."""
    declared = {}
    old = shape if state.shape is None else state.shape
    coded = (held.slot.storage for held in state.slots.values() if held.slot.storage.is_coded)
    state_format = min((storage.label for storage in coded), default="")  # the fewest bits
    for name, held in state.slots.items():
        slot = held.slot
        if slot.role is Role.BIRTH:
            continue
        if old != shape and slot.axes != "opaque" and len(old) == len(shape):
            own = tuple(
                length if axis is None else _regrouped(length, old[axis], shape[axis])
                for axis, length in zip(slot.axes, slot.shape, strict=True)
            )
            bands = not (slot.storage.is_coded and slot.lacks_bands(state_format, old))
            slot = replace(slot, shape=own)
            if slot.storage.is_coded:
                slot = slot.in_format(state_format, shape, bands)
        declared[name] = slot
    return declared


def _regrouped(length: int, old: int, new: int) -> int:
    """The new number of blocks (heads): keep their size if it still divides, else their number."""
    block = old // length if length else 1
    return new // block if block and new % block == 0 else length


def initial_state(slot: ResolvedSlot, weight: TensorRef | None) -> SlotState:
    if slot.storage == PLAIN:
        return SlotState(slot, value=int(slot.init) if slot.role is Role.COUNTER else slot.init)
    if slot.role is Role.WEIGHTS and weight is not None and weight.shape == slot.shape:
        return encoded(slot, padded(weight))

    if not slot.init:  # zeroed parts decode to zeros, in every container
        layout = container_type(slot.storage).layout(slot.storage, slot.shape)
        zero = {
            part: torch.zeros((), dtype=torch_dtype(dtype)) for part, (_, dtype) in layout.items()
        }
        return SlotState(
            slot, {part: MemoryRef(zero[part].expand(layout[part][0])) for part in layout}
        )

    def constant(rows: range | None) -> Tensor:
        return torch.full(slot.shape if rows is None else (len(rows), *slot.shape[1:]), slot.init)

    return encoded(slot, ComputedRef(slot.shape, "float32", constant))


def remap(
    route: Route,
    sources: Sequence[ParamState],
    declared: Mapping[str, ResolvedSlot],
    shape: Shape,
    weight: TensorRef | None,
) -> Remapped:
    """The slots in `declared`, from one of `sources` per source map. `weight` is the new one."""
    result = Remapped()
    newborn = any(slot.fill is Fill.NEWBORN for slot in declared.values())
    has_births = any(birth_name(a) in s.slots for s in sources for a in range(len(shape)))
    if has_births and not newborn:
        sources = [without_births(source) for source in sources]
        result.converted = True
        result.remarks.append("young entries rescaled to the tensor's step count")

    missing = {}
    for name, slot in declared.items():
        if slot.role is Role.KEY and (route.link.copy or name not in sources[0].slots):
            continue  # the optimizer makes a key of its own
        state = _remap_slot(name, slot, route, sources, shape, weight, result)
        if state is None:
            missing[name] = slot
        else:
            result.slots[name] = state
    # Ours count steps for their rounding, even where nothing else depends on the count.
    for name, held in sources[0].slots.items():
        spare = name == STEP and KEY in sources[0].slots and not _is_corrected(sources[0])
        if name not in declared and held.slot.role not in (Role.BIRTH, Role.KEY) and not spare:
            result.lost.append(f"{name} dropped")

    if unknown := [name for name, slot in missing.items() if _is_unknown(slot)]:
        # An optimizer allocates all of a parameter's state at once, and so does each wrapper.
        holders = set(map(holder_of, unknown))
        result.slots = {n: s for n, s in result.slots.items() if holder_of(n) not in holders}
        missing = {n: s for n, s in missing.items() if holder_of(n) not in holders}
        declared = {n: s for n, s in declared.items() if holder_of(n) not in holders}
        reason = f"state reset, as nothing is known of {', '.join(unknown)}"
        if not declared:
            return Remapped(lost=[f"all {reason}"])
        result.lost.append(f"some {reason}")
    if any(slot.bias_corrected and slot.role is not Role.MAXIMUM for slot in missing.values()):
        # An empty average under an old step count would make the next steps far too large.
        again = [n for n, slot in declared.items() if slot.bias_corrected or n == STEP]
        missing |= {name: declared[name] for name in again}
        newborn = False
    for name, slot in missing.items():
        result.slots[name] = initial_state(slot, weight)
        result.lost.append(f"{name} reset")
    if newborn and (has_births or not route.is_identity):
        result.slots |= _births(route, sources, shape)
    if any(route.added(axis) is not None for axis in range(len(shape))):
        remapped = {n: s for n, s in declared.items() if n not in missing and s.axes != ()}
        fills = {_FILLS[s.fill].format(n): None for n, s in remapped.items() if s.fill in _FILLS}
        result.remarks.append("new entries " + (" and ".join(fills) or "start as in a new run"))
    return result


def _is_corrected(state: ParamState) -> bool:
    return any(held.slot.bias_corrected for held in state.slots.values())


def _is_unknown(slot: ResolvedSlot) -> bool:
    """Whether no first value is declared for it."""
    return slot.role is Role.OTHER and slot.axes != () and slot.storage.kind in ("dense", "plain")


def _remap_slot(
    name: str,
    slot: ResolvedSlot,
    route: Route,
    sources: Sequence[ParamState],
    shape: Shape,
    weight: TensorRef | None,
    result: Remapped,
) -> SlotState | None:
    held = sources[0].slots.get(name)
    if held is not None and in_other_coordinates(held.slot, slot):
        return None
    if route.is_identity or slot.axes == ():
        if name == STEP and len(sources) > 1:
            held = max(sources, key=step_of).slots.get(name)
        if held is not None and held.slot.shape == slot.shape:
            _note_conversion(held.slot, slot, result)
            return replace(recoded(held, slot.storage), slot=slot)
    grows = any(route.added(axis) is not None for axis in range(len(shape)))
    if slot.axes in ("opaque", ()) or slot.storage == PLAIN or (slot.fill is Fill.RESET and grows):
        return None
    found = [
        _source(name, slot, p, s, shape) for p, s in zip(route.source_maps, sources, strict=True)
    ]
    pieces = [source_map for source_map in found if source_map is not None]
    if len(pieces) < len(found) or (grows and slot.fill is Fill.WEIGHTS and weight is None):
        return None
    _note_conversion(pieces[0][0].slot, slot, result)

    fill: TensorRef | float = slot.init
    if grows and slot.fill is Fill.WEIGHTS and weight is not None:
        fill = weight
    elif grows and slot.fill in (Fill.MEAN, Fill.LARGEST):
        fill = _statistic([values for _, (values, _) in pieces], slot.fill)
    if not isinstance(fill, TensorRef) and (rows := _by_rows(slot, route, pieces, fill)):
        return rows
    dtype = slot.storage.dtype if slot.storage.kind == "dense" else "float32"
    how = "max" if slot.role is Role.MAXIMUM else "mean"
    return encoded(slot, gather(slot.shape, dtype, [source for _, source in pieces], fill, how))


def in_other_coordinates(old: ResolvedSlot, new: ResolvedSlot) -> bool:
    """Squares in one basis, as in a low-rank container, say nothing of the squares in another."""
    own_basis = any(slot.fill is Fill.RESET and slot.pinned for slot in (old, new))
    return own_basis and new.power == 2 and old.storage.kind != new.storage.kind


def _note_conversion(old: ResolvedSlot, new: ResolvedSlot, result: Remapped) -> None:
    if old.storage != new.storage and new.role is not Role.COUNTER:
        result.converted = True
        before, after = old.storage.label, new.storage.label
        remark = f"{before} in other blocks" if before == after else f"{before} to {after}"
        if remark not in result.remarks:
            result.remarks.append(remark)


def _source(
    name: str, slot: ResolvedSlot, source_map: SourceMap, state: ParamState, shape: Shape
) -> tuple[SlotState, Source] | None:
    """The saved slot that follows the same axes, and the index maps for that slot's own shape."""
    assert slot.axes != "opaque"
    if state.shape is None:
        return None
    old_shape = state.shape[::-1] if source_map.transposed else state.shape

    def axes_of(held: ResolvedSlot) -> list[int | None]:
        axes = [] if held.axes == "opaque" else held.axes
        return [1 - a if source_map.transposed and a is not None else a for a in axes]

    # After a transpose, the statistics of the rows are those that were kept for the columns.
    similar = [
        s for s in state.slots.values() if (s.slot.role, s.slot.power) == (slot.role, slot.power)
    ]
    for held in [
        *filter(None, [state.slots.get(name)]),
        *(similar if source_map.transposed else ()),
    ]:
        axes = axes_of(held.slot)
        if held.slot.storage == PLAIN or list(slot.axes) not in (axes, axes[::-1]):
            continue
        values = decoded(held) if axes == list(slot.axes) else transposed(decoded(held))
        maps: list[IndexMap] = []
        for axis, old, new in zip(slot.axes, values.shape, slot.shape, strict=True):
            if axis is not None:
                maps.append(
                    _per_block(source_map.maps[axis], old_shape[axis], shape[axis], old, new)
                )
            elif old == new:
                maps.append(None)
            else:
                return None
        return held, (values, maps)
    return None


def _per_block(indices: IndexMap, before: int, after: int, old: int, new: int) -> IndexMap:
    """An index map for a slot with one entry per block: each follows its first surviving index."""
    if (old, new) == (before, after) or 0 in (old, new, before, after):
        return indices
    indices = torch.arange(after) if indices is None else indices
    blocks = indices[: after // new * new].view(new, -1)
    first = blocks.gather(1, (blocks >= 0).int().argmax(1, keepdim=True)).flatten()
    return simplified(torch.where(first >= 0, first * old // before, NEW), old)


def _statistic(refs: list[TensorRef], fill: Fill) -> float:
    total, count, largest = 0.0, 0, 0.0
    for ref in refs:
        for rows in row_chunks(ref.shape):
            values = ref.read(rows).float()
            values = values[values.isfinite()]
            if len(values):
                total, count = total + float(values.sum()), count + len(values)
                largest = max(largest, float(values.max()))
    return largest if fill is Fill.LARGEST else total / max(count, 1)


def _by_rows(
    slot: ResolvedSlot, route: Route, pieces: list[tuple[SlotState, Source]], fill: float
) -> SlotState | None:
    """Move whole rows of codes and scales without decoding them, if the route changes only rows."""
    kind = container_type(slot.storage)
    alone = kind.rowwise and slot.storage.height == 1
    if not alone or slot.storage.kind == "dense" or route.source_maps[0].transposed:
        return None
    for held, (_, maps) in pieces:
        if held.slot.storage != slot.storage or any(m is not None for m in maps[1:]):
            return None
    blank = encode(slot.storage, torch.full((1, *slot.shape[1:]), fill)).parts
    parts = {}
    for part, (size, dtype) in kind.layout(slot.storage, slot.shape).items():
        others = [None] * (len(size) - 1)
        sources = [(held.parts[part], [maps[0], *others]) for held, (_, maps) in pieces]
        parts[part] = gather(size, dtype, sources, MemoryRef(blank[part].expand(size)))
    return SlotState(slot, parts)


def _births(route: Route, sources: Sequence[ParamState], shape: Shape) -> dict[str, SlotState]:
    """The birth slots. A new index is born at the current step.

    Where tensors are fused, one that had n steps fewer than the others is born n steps later.
    """
    steps = [step_of(source) for source in sources]
    births = {}
    for axis, length in enumerate(shape):
        born = torch.full((length,), max(steps), dtype=torch.int64)
        for source_map, source, step in zip(route.source_maps, sources, steps, strict=True):
            held = source.slots.get(birth_name(1 - axis if source_map.transposed else axis))
            indices = source_map.maps[axis]
            delay = max(steps) - step if indices is not None else 0
            indices = torch.arange(length) if indices is None else indices
            old = decoded(held).read().cpu().long()[indices.clamp(min=0)] if held else 0
            born = torch.where(indices >= 0, born.clamp(max=old + delay), born)
        if born.any():
            births[birth_name(axis)] = SlotState(birth_slot(axis, shape), {"": MemoryRef(born)})
    return births


def without_births(state: ParamState) -> ParamState:
    """Rescale the moments to one step count, for an optimizer that keeps no births.

    Their bias-corrected values stay the same.
    """
    shape, step = state.shape or (), step_of(state)
    births = {a: state.slots[n] for a in range(len(shape)) if (n := birth_name(a)) in state.slots}
    if not births:
        return state
    born = [
        decoded(held).read().cpu().view([-1 if a == axis else 1 for a in range(len(shape))])
        for axis, held in births.items()
    ]

    def rescaled(held: SlotState) -> SlotState:
        slot, values = held.slot, decoded(held)
        if not (slot.bias_corrected and slot.decay and slot.is_elementwise(shape)):
            return held
        decay = slot.decay
        # An entry with no step yet has no estimate at all: the largest is the safe one.
        unstepped = _statistic([values], Fill.LARGEST) if slot.power == 2 else 0.0

        def compute(rows: range | None) -> Tensor:
            latest = reduce(torch.maximum, born).expand(shape)
            age = step - (latest if rows is None else latest[rows.start : rows.stop])
            factor = (1 - decay**step) / (1 - decay ** age.clamp(min=1).double())
            kind = torch_dtype(dtype)
            return torch.where(
                age > 0, values.read(rows).cpu().to(kind) * factor.to(kind), unstepped
            )

        storage = slot.storage if slot.storage.kind == "dense" else FP32
        dtype = "float64" if storage.dtype == "float64" else "float32"
        return encoded(replace(slot, storage=storage), ComputedRef(shape, dtype, compute))

    kept = {n: rescaled(s) for n, s in state.slots.items() if s.slot.role is not Role.BIRTH}
    return replace(state, slots=kept)


def for_scaled_weight(state: ParamState, factor: float) -> tuple[ParamState, list[str]]:
    """The state of a weight times `factor`, whose gradient is divided by it; and the slots that
    are left as they are because nothing is known of them.
    """
    slots, unknown = dict(state.slots), []
    for name, held in state.slots.items():
        slot = held.slot
        change = factor if slot.role is Role.WEIGHTS else factor**-slot.power
        if slot.storage == PLAIN and isinstance(held.value, float):
            slots[name] = replace(held, value=held.value * change)
        elif slot.storage != PLAIN and change != 1:
            slots[name] = encoded(slot, times(decoded(held), change))
        elif change != 1 or (_is_unknown(slot) and "float" in slot.storage.dtype):
            unknown.append(name)
    return replace(state, slots=slots), unknown
