"""Encode and decode the slots of a snapshot lazily, a few rows at a time."""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..schema.errors import CorruptCheckpointError
from ..schema.slots import PLAIN, ResolvedSlot, Role, Storage
from ..schema.snapshot import SlotState, TensorRef
from ..tensors.portable import from_portable
from ..tensors.refs import ComputedRef, MemoryRef, row_chunks, torch_dtype
from .base import Container, container_type

_ENCODED_ELEMENTS = 4 << 20


def encode(storage: Storage, values: Tensor) -> Container:
    """Put values into a new container, rounding to nearest."""
    container = container_type(storage).zeros(storage, tuple(values.shape), values.device)
    for index, view in container.chunks():
        view.store(values[index])
    return container


def initial(slot: ResolvedSlot, device: torch.device | str, weight: Tensor | None) -> Container:
    """A slot at its first value. `weight` is needed only by a copy of the weights."""
    if slot.role is Role.WEIGHTS and weight is not None:
        return encode(slot.storage, weight.to(device))
    kind = container_type(slot.storage)
    if not slot.init:
        return kind.zeros(slot.storage, slot.shape, device)
    values = torch.full((), slot.init, device=device).expand(slot.shape)
    if not kind.rowwise or len(slot.shape) < 2 or slot.storage.height > 1:
        return encode(slot.storage, values)
    row = encode(slot.storage, values[:1]).parts  # all rows get the same codes
    parts = {name: p.expand(len(values), *p.shape[1:]).contiguous() for name, p in row.items()}
    return kind(slot.storage, slot.shape, parts)


def as_slot_state(slot: ResolvedSlot, container: Container) -> SlotState:
    return SlotState(slot, {name: MemoryRef(part) for name, part in container.parts.items()})


def check_layout(state: SlotState, where: str) -> None:
    """Raise unless the parts have the declared shapes and dtypes, which kernels do not check."""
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


def open_container(state: SlotState, bands: range | None = None) -> Container:
    """Read a slot's parts, or some rows of the parts of a rowwise container."""
    slot, shape = state.slot, state.slot.shape
    kind = container_type(slot.storage)
    parts = {name: state.parts[name].read(bands) for name in kind.layout(slot.storage, shape)}
    if bands is not None:
        shape = (len(slot.storage.rows_of(bands, shape[0])), *shape[1:])
    return kind(slot.storage, shape, parts)


def _decoded_rows(state: SlotState, rows: range | None) -> Tensor:
    if rows is None:
        return open_container(state).decode()
    storage = state.slot.storage
    return open_container(state, storage.bands(rows)).decode()[rows.start % storage.height :][
        : len(rows)
    ]


def decoded(state: SlotState) -> TensorRef:
    """A slot's values, in fp32 unless they are dense and of another dtype."""
    slot = state.slot
    if slot.storage == PLAIN:
        value = torch.as_tensor(from_portable(state.value))
        return MemoryRef(value.to_dense() if value.is_sparse else value)
    if slot.storage.kind == "dense":
        return state.parts[""]
    if container_type(slot.storage).rowwise:
        return streamed(ComputedRef(slot.shape, "float32", partial(_decoded_rows, state)))
    if lazy := container_type(slot.storage).decode_lazily(slot.storage, slot.shape, state.parts):
        return streamed(lazy)
    kept: list[Callable[[slice], Tensor]] = []  # the decoder, until the last rows are read

    def compute(rows: range | None) -> Tensor:
        if rows is None:
            return open_container(state).decode()
        decode = kept.pop() if kept else open_container(state).row_decoder()
        if rows.stop < slot.shape[0]:
            kept.append(decode)
        return decode(slice(rows.start, rows.stop))

    return ComputedRef(slot.shape, "float32", compute)


def streamed(ref: TensorRef) -> TensorRef:
    """The same tensor, but a whole read is computed in chunks, to bound the temporaries."""

    def compute(rows: range | None) -> Tensor:
        chunks = list(row_chunks(ref.shape)) if rows is None else [rows]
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

    return ComputedRef(ref.shape, ref.dtype, compute)


def encoded(slot: ResolvedSlot, values: TensorRef) -> SlotState:
    """A slot whose parts are encoded from `values` when they are read."""
    if slot.storage == Storage("dense", values.dtype):
        return SlotState(slot, {"": values})
    parts = container_type(slot.storage).encode_lazily(slot.storage, values)
    return SlotState(slot, parts or _Encoding(slot, values).parts())


class _Encoding:
    """Encodes a chunk when its first part is read, and caches the other parts until they are.

    The others are scales or the like, a small fraction of the whole. If the parts are read in
    another order, they are still correct and memory stays bounded, but each is encoded separately.
    """

    def __init__(self, slot: ResolvedSlot, values: TensorRef) -> None:
        self._slot, self._values, self._kind = slot, values, container_type(slot.storage)
        self._layout = self._kind.layout(slot.storage, slot.shape)
        self._first = next(iter(self._layout))
        self._spare: dict[str, dict[int, Callable[[], Tensor]]] = {
            name: {} for name in self._layout
        }
        """By part, and by the row that each piece starts at."""

    def parts(self) -> dict[str, TensorRef]:
        parts: dict[str, TensorRef] = {}
        for name, (shape, dtype) in self._layout.items():
            parts[name] = ComputedRef(shape, dtype, partial(self._read, name))
            parts[name].byproduct = name != self._first
        return parts

    def _read(self, name: str, rows: range | None) -> Tensor:
        shape = self._slot.shape
        if not (self._kind.rowwise and shape and shape[0]):
            whole = self._piece(name, None)
            return whole if rows is None else whole[rows.start : rows.stop]
        rows = self._slot.storage.bands(range(shape[0])) if rows is None else rows
        step = max(1, _ENCODED_ELEMENTS // max(1, self._slot.storage.height * math.prod(shape[1:])))
        piece = self._piece(name, rows[:step])
        if len(piece) >= len(rows):
            return piece[: len(rows)]
        result, done = piece.new_empty((len(rows), *piece.shape[1:])), 0
        while True:
            piece = piece[: len(rows) - done]
            result[done : done + len(piece)] = piece
            done += len(piece)
            if done == len(rows):
                return result
            piece = self._piece(name, rows[done : done + step])

    def _piece(self, name: str, rows: range | None) -> Tensor:
        """The part from the first of its `rows` on. A cached piece may have another length."""
        start = 0 if rows is None else rows.start
        if (kept := self._spare[name].pop(start, None)) is not None:
            return kept()
        storage, shape = self._slot.storage, self._slot.shape
        some = None if rows is None else storage.rows_of(rows, shape[0])
        whole = some is None or len(some) == shape[0]
        parts = encode(storage, self._values.read(None if whole else some)).parts
        result = parts.pop(name)
        for other, tensor in parts.items() if name == self._first and rows != range(0) else ():
            self._spare[other][start] = _set_aside(tensor)
        return result


def _set_aside(tensor: Tensor) -> Callable[[], Tensor]:
    """Move a tensor to its own pages. On the heap, it would keep freed chunks from the system."""
    if not tensor.is_cpu or tensor.nbytes < mmap.PAGESIZE:
        return lambda: tensor
    pages, shape, dtype = mmap.mmap(-1, tensor.nbytes), tensor.shape, tensor.dtype
    torch.frombuffer(pages, dtype=dtype).copy_(tensor.flatten())
    return lambda: torch.frombuffer(pages, dtype=dtype).view(shape).clone()


def recoded(state: SlotState, storage: Storage) -> SlotState:
    """The same slot in another container."""
    if state.slot.storage == storage:
        return state
    slot = replace(state.slot, storage=storage)
    if storage == PLAIN:
        value = decoded(state).read().item()
        return SlotState(slot, value=int(value) if slot.role is Role.COUNTER else value)
    return encoded(slot, decoded(state))


def cast(ref: TensorRef, dtype: str) -> TensorRef:
    if ref.dtype == dtype:
        return ref
    return ComputedRef(ref.shape, dtype, lambda rows: ref.read(rows).to(torch_dtype(dtype)))
