"""As in `ZeroRedundancyOptimizer`, each rank's inner optimizer has some of the parameters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...migration.optimizer_plan import BY_RANK, Arrival
from ...schema.errors import UnstorableValueError
from ...schema.slots import ResolvedSlot, Shape
from ...schema.snapshot import Group, OptimizerState, ParamState
from .base import Adapter, Contents, Held, Labels, ParamGroup

ELSEWHERE = -1
"""The owner of a parameter whose state some other rank keeps."""


class PartitionedAdapter(Adapter):
    """It reads and installs this rank's state. A save pools what the ranks have read."""

    def __init__(self, optimizer: Any, adapt: Callable[[Any], Adapter]) -> None:
        super().__init__(optimizer)
        if not isinstance(getattr(optimizer, "optim", None), torch.optim.Optimizer):
            raise UnstorableValueError(
                "With overlap_with_ddp=True, a ZeroRedundancyOptimizer has no optimizer whose "
                "state can be read. Build it without that."
            )
        self.inner = inner = adapt(optimizer.optim)
        self.name, self.family, self.facts = inner.name, inner.family, inner.facts
        self.kinds, self.ndim = inner.kinds, inner.ndim
        self._local = dict(inner.members())
        self.is_partial = optimizer.world_size > 1

    def options(self, group: ParamGroup) -> dict[str, Any]:
        return self.inner.options(group)

    def set_options(self, updates: list[dict[str, Any]]) -> None:
        self.inner.set_options(updates)
        super().set_options(updates)

    def read_params(self, labels: Labels) -> dict[Tensor, Held]:
        return self.read(labels).params

    def read(self, labels: Labels) -> Contents:
        params, shared = self.inner.read(labels)
        return Contents({p: params.get(p, (tuple(p.shape), {})) for p, _ in self.members()}, shared)

    def attributes(self) -> dict[str, Any]:
        return self.inner.attributes()

    def accept(self, arrival: Arrival) -> OptimizerState:
        saved, ranks = arrival.saved, arrival.saved.shared.get(BY_RANK, ())
        if arrival.in_order and len(ranks) == self.optimizer.world_size:
            options, shared = ranks[self.optimizer.rank]
            groups = [Group(g.params, own) for g, own in zip(saved.groups, options, strict=True)]
            saved = replace(saved, groups=groups, shared=shared)
        return self.inner.accept(replace(arrival, saved=saved))

    def declare(
        self, param: Tensor, group: ParamGroup, options: ParamGroup, saved: ParamState, shape: Shape
    ) -> dict[str, ResolvedSlot]:
        return self.inner.declare(param, self._local.get(param, group), options, saved, shape)

    def owner_of(self, param: Tensor) -> int | None:
        if not self.is_partial:
            return None
        return dist.get_rank() if param in self._local else ELSEWHERE

    def may_refuse(self) -> bool:
        return self.inner.may_refuse()

    def clear(self, shared: dict[Any, Any]) -> None:
        self.inner.clear(shared)

    def put(self, param: Tensor, group: ParamGroup, state: dict[str, Any]) -> None:
        if param in self._local:
            self.inner.put(param, self._local[param], state)

    def finish(self) -> None:
        self.inner.finish()

    def follow_weights(self) -> None:
        self.inner.follow_weights()

    def can_regroup(self) -> bool:
        return False
