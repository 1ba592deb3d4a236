"""Choose the adapter for a live optimizer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...declarations.registry import by_class
from .base import Adapter
from .code import writes_of
from .declared import DeclaredAdapter
from .inspected import InspectedAdapter
from .own import OwnAdapter, is_own
from .partitioned import PartitionedAdapter
from .places import is_optimizer

_FRAMEWORKS = ("AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer")
"""Wrappers whose attributes are a trainer's, and no part of the optimizer's state."""


def _is_partitioned(optimizer: Any) -> bool:
    return hasattr(optimizer, "consolidate_state_dict") and hasattr(optimizer, "world_size")


def unwrap(optimizer: Any) -> Any:
    while any(kind.__name__ in _FRAMEWORKS for kind in type(optimizer).__mro__):
        optimizer = optimizer.optimizer
    return optimizer


def _inside(optimizer: Any) -> Iterator[Any]:
    """The optimizers among its attributes that step some of its parameters."""
    if is_own(type(optimizer)) or _is_partitioned(optimizer):
        return
    params = {id(param) for group in optimizer.param_groups for param in group["params"]}
    for value in vars(optimizer).values():
        members = value.values() if isinstance(value, dict) else value
        for held in members if isinstance(value, dict | list | tuple) else [value]:
            if is_optimizer(held) and held is not optimizer:
                theirs = {id(param) for group in held.param_groups for param in group["params"]}
                if theirs and theirs <= params:
                    yield unwrap(held)


def adapt(optimizer: Any) -> Adapter:
    if _is_partitioned(optimizer):
        return PartitionedAdapter(optimizer, adapt)
    layers, leaves = [optimizer], []
    for layer in layers:
        inner = {id(held): held for held in _inside(layer) if not any(held is k for k in layers)}
        layers += inner.values()
        leaves += [] if inner else [layer]
    main = leaves[0] if len(leaves) == 1 else optimizer
    kind = type(main)
    core: Adapter | None = None
    until = None
    if _is_partitioned(main):
        core, until = adapt(main), kind
    elif is_own(kind):
        until = next(
            base for base in kind.__mro__ if base.__module__.startswith("resilient_optim.")
        )
        writes = writes_of(kind, until)
        core, until = OwnAdapter(main), until if writes.attributes | writes.changed else kind
    elif declaration := by_class(kind):
        core = DeclaredAdapter(main, declaration)
        until = next(base for base in reversed(kind.__mro__) if by_class(base) is declaration)
    if core and len(layers) == 1 and until is kind:
        return core
    return InspectedAdapter(layers, main, core, until)
