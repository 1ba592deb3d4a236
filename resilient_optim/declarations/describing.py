"""Pair what a parameter's `state` holds with its declaration, wherever that state comes from."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from ..schema.plain import simplify
from ..schema.slots import PLAIN, STEP, Fill, ResolvedSlot, Role, Shape, Slot, Storage
from ..schema.snapshot import OptimizerState, SlotState, TensorRef
from ..tensors.portable import from_portable
from ..tensors.refs import ComputedRef, MemoryRef, reshaped
from .form import Coded
from .registry import Declaration, Options

_SCALAR = Slot(Role.OTHER, axes=())
_COUNT = Slot(Role.COUNTER, axes=(), storage=PLAIN).resolve(())


def describe(
    declaration: Declaration, shape: Shape, group: Options, state: Mapping[str, Any]
) -> dict[str, SlotState]:
    """`state` is portable, and was unpacked by the declaration's form. No tensor is read.

    An entry that is undeclared, or not of the declared shape, gets `Role.OTHER`.
    """
    declared, facts = declaration.slots(shape, group) if state else {}, declaration.facts
    slots = {}
    for name, value in state.items():
        slot = declared.get(name)
        if isinstance(value, Coded):
            resolved = _held(slot, shape, value.shape, "float32")
            slots[name] = SlotState(replace(resolved, storage=value.storage), value.parts)
        elif isinstance(value, TensorRef):
            if slot and name in facts.flat:
                value = _unflattened(value, slot.resolve(shape).shape)
            slots[name] = SlotState(_held(slot, shape, value.shape, value.dtype), {"": value})
        else:
            if slot is None or slot.axes != ():
                number = isinstance(value, int | float | str) or value is None
                slot = _SCALAR if number else Slot(Role.OTHER, axes="opaque", shape=())
            slots[name] = SlotState(replace(slot, storage=PLAIN).resolve(shape), value=value)
    if slots and facts.counter in group and STEP not in slots:
        slots[STEP] = SlotState(_COUNT, value=int(simplify(group[facts.counter])))
    return slots


def _unflattened(ref: TensorRef, shape: Shape) -> TensorRef:
    """A scalar stands for as many copies of itself."""
    if not ref.shape and shape:
        return ComputedRef(
            shape, ref.dtype, lambda rows: MemoryRef(ref.read().expand(shape)).read(rows).clone()
        )
    return reshaped(ref, shape) if math.prod(ref.shape) == math.prod(shape) else ref


@lru_cache(maxsize=4096)
def _held(slot: Slot | None, shape: Shape, own: Shape, dtype: str) -> ResolvedSlot:
    if slot is None or slot.resolve(shape).shape != own:
        slot = _undeclared(own, shape)
    pinned = slot.storage is not None or not getattr(torch, dtype).is_floating_point
    return replace(slot.resolve(shape), storage=Storage("dense", dtype), pinned=pinned)


def _undeclared(own: Shape, shape: Shape) -> Slot:
    if own == tuple(shape):
        return Slot(Role.OTHER, fill=Fill.RESET)
    if math.prod(own) == 1:
        return Slot(Role.OTHER, axes=(None,) * len(own), shape=own)
    return Slot(Role.OTHER, axes="opaque", shape=own, fill=Fill.RESET)


def shape_of(declaration: Declaration, group: Options, state: Mapping[str, Any]) -> Shape | None:
    """The shape of the parameter that unpacked state was made for, if its slots tell."""
    shapes = {n: v.shape for n, v in state.items() if isinstance(v, TensorRef | Coded)}
    most = max(map(len, shapes.values()), default=0)
    for rank in (most, most + 1) if most else ():
        lengths: dict[int | None, int] = {}
        for name, slot in declaration.slots((1,) * rank, group).items():
            axes = slot.resolve((1,) * rank).axes
            if name not in shapes or axes == "opaque" or len(axes) != len(shapes[name]):
                continue
            for axis, length in zip(axes, shapes[name], strict=True):
                if axis is not None and lengths.setdefault(axis, length) != length:
                    found = sorted(set(shapes.values()) - {()})
                    raise ValueError(f"the slots of one parameter have the shapes {found}")
        if len(lengths) == rank:
            return tuple(lengths[axis] for axis in range(rank))
    declared = declaration.slots((), group) if shapes and not most else {}
    return () if any(slot.axes == "all" and n in shapes for n, slot in declared.items()) else None


def redeclared(state: OptimizerState, declaration: Declaration) -> OptimizerState:
    """State that was saved before its class had a declaration, as it would be saved now."""
    groups = [replace(g, options=declaration.form.fixed | g.options) for g in state.groups]
    options = {name: own for g in groups for own in [from_portable(g.options)] for name in g.params}
    params = dict(state.params)
    for name, param in state.params.items():
        if param.slots and param.shape is not None and groups:
            held = {key: slot.parts.get("", slot.value) for key, slot in param.slots.items()}
            group = options.get(name) or from_portable(groups[0].options)
            slots = describe(declaration, param.shape, group, declaration.form.unpack(held))
            params[name] = replace(param, slots=slots)
    return replace(
        state, family=declaration.family, facts=declaration.facts, groups=groups, params=params
    )
