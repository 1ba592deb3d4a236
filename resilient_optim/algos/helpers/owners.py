"""Distribute work that needs a whole matrix over ranks: each rank takes one matrix in a round."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from itertools import cycle, zip_longest
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from ...containers import container_type
from ...schema.errors import InvalidArgumentError, MismatchError, ResilientOptimWarning
from ...schema.slots import part_key
from ...tensors.regions import is_distributed
from ..base import Group, Params
from ..core.param_names import locations
from ..core.state import State
from ..sharding import WHOLE, RankGroup, Shard
from .stacks import MatrixOptimizer


class MatrixTask(NamedTuple):
    """A matrix or a stack, and the member of `ranks` that works on it. If that is None, all do."""

    group: Group
    state: State
    param: Tensor
    ranks: RankGroup | None
    worker: int
    stack: bool

    @property
    def shard(self) -> Shard:
        """How the matrix is cut. A shard of a stack holds whole matrices, and needs no others."""
        return WHOLE if self.stack else self.state.shard

    @property
    def mine(self) -> bool:
        return self.ranks is None or self.ranks.index == self.worker


class OwnerOptimizer(MatrixOptimizer):
    """Among replicas, each matrix in a group that it `divides` has its state on one rank only."""

    _replicas: RankGroup | None = None
    _owners: dict[Tensor, tuple[int, Group]]

    def divides(self, group: Group) -> bool:
        raise NotImplementedError

    def find_replicas(self, params: Params, process_group: dist.ProcessGroup | None) -> None:
        """Take the replicas from DDP or `process_group`, which imply equal gradients."""
        model = getattr(params, "_orig_mod", params)  # under torch.compile
        if process_group is None and isinstance(model, nn.parallel.DistributedDataParallel):
            process_group = model.process_group
        if process_group is None:
            return
        if not isinstance(process_group, dist.ProcessGroup):
            raise InvalidArgumentError(
                f"{type(self).__name__}: process_group must be a torch.distributed group that "
                f"holds this rank, such as dist.group.WORLD, not {process_group!r}."
            )
        self._replicas = RankGroup(process_group) if process_group.size() > 1 else None

    def owner_of(self, param: Tensor) -> int | None:
        if self._replicas is None or is_distributed(param):
            return None
        if param not in self._owners:
            self._owners = self._assign_owners(self._replicas)
        rank, group = self._owners[param]
        return rank if self.divides(group) else None

    def _assign_owners(self, ranks: RankGroup) -> dict[Tensor, tuple[int, Group]]:
        """Round robin: by group, so a new group moves nothing; by shape, so rounds are even."""
        groups, turns = self.param_groups, cycle(ranks.members)
        members = [(p, g) for g in groups for p in sorted(g["params"], key=_size, reverse=True)]
        return {param: (next(turns), group) for param, group in members}

    def rounds(self) -> Iterator[list[MatrixTask]]:
        """The matrices that have gradients, in rounds that hold at most one for each rank."""
        matrices = [item for item in self.loop_params() if self.divides(item[0]) and item[1].size]
        queues_by_group: dict[Any, dict[int, list[MatrixTask]]] = {}
        for group, state, param in sorted(matrices, key=lambda m: _size(m[2]), reverse=True):
            owner, stack = self.owner_of(param), self.is_stack(param, group)
            ranks = (None if stack else state.shard.ranks) if owner is None else self._replicas
            queues, worker = queues_by_group.setdefault(ranks and ranks.group, {}), 0
            if ranks is not None:
                assigned = sum(map(len, queues.values()))
                worker = (
                    assigned % len(ranks.members) if owner is None else ranks.members.index(owner)
                )
            task = MatrixTask(group, state, param, ranks, worker, stack)
            queues.setdefault(worker, []).append(task)
        for queues in queues_by_group.values():
            for tasks in zip_longest(*queues.values()):
                yield list(filter(None, tasks))

    def _owned(self) -> Iterable[tuple[Group, Tensor, int]]:
        """The parameters that have state and an owner."""
        members = ((g, p) for g in self.param_groups for p in g["params"] if self.state.get(p))
        return [(g, p, owner) for g, p in members if (owner := self.owner_of(p)) is not None]

    def state_dict(self) -> dict[str, Any]:
        if self._owned():
            warnings.warn(
                f"{type(self).__name__} shares its matrices among ranks, and state_dict() holds "
                "only this rank's. That suits torch.distributed.checkpoint.save, or a file per "
                "rank. For one file, call full_state_dict() or resilient_optim.save on every rank.",
                ResilientOptimWarning,
                stacklevel=2,
            )
        return super().state_dict()

    def full_state_dict(self) -> dict[str, Any]:
        """`state_dict()` with the other ranks' matrices too, on the CPU. Call it on every rank."""
        packed, places = super().state_dict(), locations(self.param_groups)
        for group, param, owner in self._owned():
            assert self._replicas is not None
            state, flat = self.state_of(param, group), packed["state"][places[param][0]]
            for name, slot in state.slots.items():
                if slot.shape:
                    kind = container_type(slot.storage)
                    held = state.get(name) or kind.zeros(slot.storage, slot.shape, param.device)
                    source = self._replicas.members.index(owner)
                    self._replicas.broadcast(list(held.parts.values()), source)
                    flat.update({part_key(name, k): part.cpu() for k, part in held.parts.items()})
        return packed

    def forget_names(self) -> None:
        super().forget_names()
        if self._replicas is None:
            return
        owners = self._assign_owners(self._replicas)
        for param, (rank, group) in self._owners.items():
            held = self.divides(group) and self.state.get(param) and not is_distributed(param)
            if held and (param not in owners or owners[param][0] != rank):
                raise MismatchError(
                    f"This edit could move {type(self).__name__}'s state to other ranks.",
                    advice="Nothing was changed. Save it, build a new optimizer, and load with "
                    "migrate=True.",
                )
        self._owners = owners

    def _reset_caches(self) -> None:
        super()._reset_caches()
        self._owners = {}

    def __getstate__(self) -> dict[str, Any]:
        if self._replicas is not None:
            raise InvalidArgumentError(
                f"{type(self).__name__} shares its matrices among ranks, so a copy would lack the "
                "others' state. Use full_state_dict() or resilient_optim.save."
            )
        return super().__getstate__()


def _size(param: Tensor) -> tuple[int, ...]:
    return tuple(param.shape)
