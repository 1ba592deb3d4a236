"""Between values, containers and a snapshot's `SlotState`, a few rows at a time."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ..schema.errors import CorruptCheckpointError
from ..schema.slots import PLAIN, ResolvedSlot, Role, Storage
from ..schema.snapshot import SlotState, TensorRef
from .base import Container, container_type
from .refs import Computed, Held, row_chunks, torch_dtype
from .values import from_portable


def encode(storage: Storage, values: Tensor) -> Container:
    """Put values into a new container, rounding to nearest."""
    container = container_type(storage).zeros(storage, tuple(values.shape), values.device)
    for rows in row_chunks(container.shape):
        view = None if rows is None else container.rows(rows)
        if rows is None or view is None:
            container.store(values)
            break
        view.store(values[rows.start : rows.stop])
    return container


def initial(slot: ResolvedSlot, device: torch.device | str, weight: Tensor | None) -> Container:
    """A slot at its first value. `weight` is needed only by a copy of the weights."""
    if slot.role is Role.WEIGHTS and weight is not None:
        return encode(slot.storage, weight.to(device))
    if slot.init:
        return encode(slot.storage, torch.tensor(slot.init, device=device).expand(slot.shape))
    return container_type(slot.storage).zeros(slot.storage, slot.shape, device)


def holding(slot: ResolvedSlot, container: Container) -> SlotState:
    return SlotState(slot, {name: Held(part) for name, part in container.parts.items()})


def check_layout(state: SlotState, where: str) -> None:
    """Refuse parts that are not what the declaration promises. Kernels trust their sizes."""
    slot = state.slot
    if slot.storage == PLAIN:
        return
    try:
        expected = container_type(slot.storage).layout(slot.storage, slot.shape)
    except (KeyError, ValueError, TypeError, IndexError, ZeroDivisionError) as error:
        raise CorruptCheckpointError(f"{where} declares an impossible container: {error}") from None
    found = {name: (part.shape, part.dtype) for name, part in state.parts.items()}
    if found != expected:
        raise CorruptCheckpointError(f"{where} holds {found}, but is declared as {expected}.")


def open_container(state: SlotState, rows: range | None = None) -> Container:
    """Read a slot's parts. `rows` needs a rowwise container."""
    slot = state.slot
    kind = container_type(slot.storage)
    shape = slot.shape if rows is None else (len(rows), *slot.shape[1:])
    parts = {name: state.parts[name].read(rows) for name in kind.layout(slot.storage, slot.shape)}
    return kind(slot.storage, shape, parts)


def decoded(state: SlotState) -> TensorRef:
    """A slot's values, in fp32 unless they are dense and of another dtype."""
    slot = state.slot
    if slot.storage == PLAIN:
        value = torch.as_tensor(from_portable(state.value))
        return Held(value.to_dense() if value.is_sparse else value)
    if slot.storage.kind == "dense":
        return state.parts[""]

    def compute(rows: range | None) -> Tensor:
        if container_type(slot.storage).rowwise:
            return open_container(state, rows).decode()
        values = open_container(state).decode()
        return values if rows is None else values[rows.start : rows.stop]

    return streamed(Computed(slot.shape, "float32", compute), container_type(slot.storage).rowwise)


def streamed(ref: TensorRef, rowwise: bool = True) -> TensorRef:
    """The same tensor, worked out in chunks when it is read whole, to bound the temporaries."""

    def compute(rows: range | None) -> Tensor:
        chunks = list(row_chunks(ref.shape)) if rows is None and rowwise else [rows]
        whole = None
        for chunk in chunks:
            values = ref.read(chunk)
            if len(chunks) == 1 or chunk is None:
                return values
            if whole is None:
                whole = values.new_empty(ref.shape)
            whole[chunk.start : chunk.stop] = values
        assert whole is not None
        return whole

    return Computed(ref.shape, ref.dtype, compute)


def encoded(slot: ResolvedSlot, values: TensorRef) -> SlotState:
    """A slot whose parts are encoded from `values` when they are read."""
    kind = container_type(slot.storage)
    if slot.storage == Storage("dense", values.dtype):
        return SlotState(slot, {"": values})
    layout = kind.layout(slot.storage, slot.shape)
    # The parts are read one after the other; each but the first comes out of the same encoding.
    first = next(iter(layout))
    spare: dict[tuple[str, range | None], Tensor] = {}

    def part(name: str) -> TensorRef:
        def compute(rows: range | None) -> Tensor:
            span = rows if kind.rowwise else None
            result = spare.pop((name, span), None)
            if result is None:
                parts = encode(slot.storage, values.read(span)).parts
                result = parts.pop(name)
                if name == first:
                    spare.update({(other, span): tensor for other, tensor in parts.items()})
            return result if rows == span or rows is None else result[rows.start : rows.stop]

        shape, dtype = layout[name]
        return Computed(shape, dtype, compute)

    return SlotState(slot, {name: part(name) for name in layout})


def recoded(state: SlotState, storage: Storage) -> SlotState:
    """The same slot in another container."""
    if state.slot.storage == storage:
        return state
    slot = replace(state.slot, storage=storage)
    if storage == PLAIN:
        return SlotState(slot, value=decoded(state).read().item())
    return encoded(slot, decoded(state))


def cast(ref: TensorRef, dtype: str) -> TensorRef:
    if ref.dtype == dtype:
        return ref
    return Computed(ref.shape, dtype, lambda rows: ref.read(rows).to(torch_dtype(dtype)))
