"""Clipping by the global norm, inside the step.

The gradients are read once for their norm, and never written. The factor that clips them stays on
the device, and each backend multiplies by it as it reads a gradient.
"""

from __future__ import annotations

import math
import traceback
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import filterfalse
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...kernels import batch, dispatch
from ...kernels.ops import Value
from ...kernels.reduction import Reduction
from ...kernels.update import widened, working_dtype
from ...tensors.regions import is_distributed
from ..sharding import RankGroup
from .cohort import gradients
from .param_names import Group

MAX_NORM = "max_grad_norm"
_EPS = 1e-6
"""Added to the norm, as in `torch.nn.utils.clip_grad_norm_`."""
_LARGE = 1 << 16
"""On the CPU, torch's norm of more elements loses digits, and copies a 16-bit tensor."""

_KIND = attrgetter("__class__", "device", "dtype", "grad.dtype", "grad.layout")

Factors = dict[Hashable, Tensor]
Bucket = tuple[Group, list[Any]]
"""Parameters of one group, device, dtype and sharding, with gradients of one dtype and layout."""


def clips(group: Group) -> bool:
    return group.get(MAX_NORM) is not None


def _square(grad: Value) -> Value:
    return grad * grad


def buckets_of(group: Group, params: Iterable[Tensor]) -> list[Bucket]:
    """Those of these parameters that have gradients."""
    stepping = [param for param in params if param.grad is not None]
    alike: dict[Hashable, list[Tensor]] = defaultdict(list)
    for param, kind in zip(stepping, map(_KIND, stepping), strict=True):
        alike[kind if kind[0] is nn.Parameter else (kind, _sharding(param))].append(param)
    return [(group, some) for some in alike.values()]


def sums_of_squares(buckets: Iterable[Bucket]) -> list[Tensor]:
    """Numbers that add up to the squared norm of these gradients. Collective on DTensors."""
    alike: dict[Hashable, list[Bucket]] = defaultdict(list)
    for group, params in buckets:
        param = params[0]
        alike[_sharding(param), param.device, param.dtype].append((group, params))
    sums = []
    for some in alike.values():
        total, param = _local_sum(some), some[0][1][0]
        for axis in _sharded_axes(param):
            ranks = RankGroup(param.device_mesh.get_group(axis), param.device_mesh.device_type)
            total = ranks.reduce(total, dist.ReduceOp.SUM)
        sums.append(total)
    return sums


def _sharding(param: Any) -> Hashable:
    return (param.device_mesh, _sharded_axes(param)) if is_distributed(param) else None


def _sharded_axes(param: Any) -> tuple[int, ...]:
    placements = param.placements if is_distributed(param) else ()
    return tuple(axis for axis, place in enumerate(placements) if not place.is_replicate())


def _local_sum(buckets: Sequence[Bucket]) -> Tensor:
    alike: dict[tuple[str, torch.dtype], list[Tensor]] = defaultdict(list)
    for group, params in buckets:
        grads = gradients(params)
        if grads[0].is_sparse:
            grads = [widened(grad).coalesce().values() for grad in grads]
        alike[group["backend"], grads[0].dtype] += grads
    sums = [part for (backend, _), grads in alike.items() for part in _sums(grads, backend)]
    return torch.cat(sums).sum()


def _sums(grads: list[Tensor], backend: str) -> Iterator[Tensor]:
    """Vectors that add up to the squares of gradients of one dtype and device."""
    first = grads[0]
    fused = dispatch.choose(backend, first.device) if first.is_cpu else None
    if fused and first.dtype in batch.GRAD_CODECS:
        plain = list(filter(Tensor.is_contiguous, grads))
        total = batch.total(fused, _square, plain, backend == "auto") if plain else None
        if total is not None:
            yield total
            grads = list(filterfalse(Tensor.is_contiguous, grads))
    small = []
    for grad in grads:
        if first.is_cpu and grad.numel() > _LARGE:
            yield dispatch.reduce(Reduction(_square, grad.reshape(-1), {}, "sum"), backend)[0]  # type: ignore[misc]
        else:
            small.append(grad)
    if small:
        yield torch.stack(torch._foreach_norm(small, 2, working_dtype(first))).square_()


def _key(group: Group, param: Tensor) -> Hashable:
    return id(group), param.device, working_dtype(param)


def _zero_group() -> dist.ProcessGroup | None:
    """The ranks of a `ZeroRedundancyOptimizer` that is building this optimizer, if one is.

    It hands over this rank's share of the parameters, and leaves no mark on them or their groups.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "torch.distributed.optim.zero_redundancy_optimizer":
            return getattr(frame.f_locals.get("self"), "process_group", None)
    return None


class Clipping:
    """One optimizer's last norm, and the factors of the update under way."""

    def __init__(self) -> None:
        self.norm: Tensor | None = None
        self.stages: dist.ProcessGroup | None = None
        """The ranks whose optimizers hold the model's other parameters."""
        self._partitions = _zero_group()
        self.kept: Factors = {}
        """Factors that keep their addresses from step to step, for the cached launches."""
        self._current: Factors = {}

    def measure(self, sums: Sequence[Tensor], device: torch.device) -> Tensor:
        """Set `norm` from `sums_of_squares`, and those of the other stages and partitions."""
        zero = torch.zeros((), dtype=torch.float32, device=device)
        total = torch.stack([zero, *(part.to(device) for part in sums)]).sum()
        counted: set[int] = set()
        for group in filter(None, (self.stages, self._partitions)):
            ranks = RankGroup(group, "cuda" if dist.get_backend(group) == "nccl" else None)
            if not counted.issuperset(ranks.members):
                total, counted = ranks.reduce(total.float(), dist.ReduceOp.SUM), set(ranks.members)
        self.norm = total.sqrt()
        return self.norm

    def factor(self, group: Group, param: Tensor) -> Tensor | None:
        return self._current.get(_key(group, param)) if self._current else None

    @contextmanager
    def applied(
        self, buckets: Sequence[Bucket], norm: Tensor, factors: Factors, *, by_copies: bool
    ) -> Iterator[None]:
        """Clip these gradients as if their norm were `norm`, writing the numbers into `factors`.

        `by_copies` puts clipped copies into `.grad` instead, for a step that ignores `factor`.
        """
        current = {}
        for key, (group, param) in {_key(g, some[0]): (g, some[0]) for g, some in buckets}.items():
            if key not in factors:
                factors[key] = torch.empty((), dtype=working_dtype(param), device=param.device)
            limit = float(group[MAX_NORM])
            factor = torch.ones_like(norm) if limit == math.inf else limit / (norm + _EPS)
            current[key] = factors[key].copy_(factor.clamp_(max=1))
        members = [(g, param) for g, some in buckets for param in some] if by_copies else []
        originals = [param.grad for _, param in members]
        try:
            self._current = {} if by_copies else current
            for (group, param), grad in zip(members, originals, strict=True):
                param.grad = (widened(grad) * current[_key(group, param)]).to(grad.dtype)
            yield
        finally:
            self._current = {}
            for (_, param), grad in zip(members, originals, strict=True):
                param.grad = grad
