"""Distribute work that needs a whole matrix over ranks: each rank takes one batch in a round."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count, cycle, zip_longest
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from ...containers import container_type
from ...kernels.update import matrix_shape
from ...schema.errors import InvalidArgumentError, MismatchError, ResilientOptimWarning
from ...schema.slots import Shape, part_key
from ...tensors.regions import is_distributed, local_of
from ..base import Group, Params
from ..core.param_names import locations
from ..core.state import State
from ..sharding import WHOLE, RankGroup, Shard
from .batches import MatrixBatch, batches
from .stacks import MatrixOptimizer


class MatrixTask(NamedTuple):
    """Like matrices or stacks, and the member of `ranks` that works on them. If None, all do."""

    batch: MatrixBatch
    ranks: RankGroup | None
    worker: int
    stack: bool

    def gathered(self, stack: Tensor) -> Tensor:
        """On the worker, the whole matrices of which this has the rank's rows."""
        if self.shard is WHOLE:
            return stack
        whole = self.shard.gather(stack.transpose(0, 1), to=self.worker)
        return whole.transpose(0, 1).contiguous()

    @property
    def shard(self) -> Shard:
        """How a matrix is cut. A shard of a stack holds whole matrices, and needs no others."""
        return WHOLE if self.stack else self.batch.states[0].shard

    @property
    def shape(self) -> Shape:
        """The batch as matrices in the last two axes."""
        params = self.batch.params
        own = local_of(params[0]).shape if self.stack else matrix_shape(params[0].shape)
        return len(params), *own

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
        """The matrices that have gradients, in rounds that hold at most one batch for each rank."""
        turns: dict[Any, Iterator[int]] = defaultdict(count)

        def ranks_of(state: State, param: Tensor, stack: bool) -> RankGroup | None:
            if self.owner_of(param) is not None:
                return self._replicas
            return None if stack else state.shard.ranks

        def kinship(group: Group, state: State, param: Tensor) -> tuple[int, bool]:
            stack = self.is_stack(param, group)
            if (ranks := ranks_of(state, param, stack)) is None:
                return 0, stack
            if (owner := self.owner_of(param)) is not None:
                return ranks.members.index(owner), stack
            return next(turns[ranks.group]) % len(ranks.members), stack

        matrices = [item for item in self.loop_params() if self.divides(item[0]) and item[1].size]
        matrices.sort(key=lambda item: item[1].shape, reverse=True)
        queues_by_group: dict[Any, dict[int, list[MatrixTask]]] = {}
        for (worker, stack), batch in batches(matrices, kinship):
            ranks = ranks_of(batch.states[0], batch.params[0], stack)
            queues = queues_by_group.setdefault(ranks and ranks.group, {})
            queues.setdefault(worker, []).append(MatrixTask(batch, ranks, worker, stack))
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
