"""Stochastic gradient accumulation: 16-bit `.grad`s that add up small terms without bias.

Autograd adds each backward pass to `.grad` in the gradient's own dtype, to nearest, and so loses
any term below 1/512 of a bf16 sum. Here the sum is made in fp32, rounded stochastically and written
over autograd's. It stays in `.grad`, where clipping, GradScaler and `zero_grad` expect it.

The idea is from Ostris' AI Toolkit.
"""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from ...containers import Dense
from ...kernels import dispatch
from ...kernels.noise import step_seed
from ...kernels.ops import Value
from ...kernels.update import Update
from .declared import DeclaredOptimizer


def _add(total: Value, grad: Value) -> tuple[Value]:
    return (total + grad,)


class _Accumulator:
    """The two hooks on one parameter."""

    def __init__(self, param: Tensor, key: int, backend: str) -> None:
        self.param, self.key, self.backend = weakref.ref(param), key, backend
        self.steps = self.passes = 0
        self.total: Tensor | None = None
        trainable = param.requires_grad
        param.requires_grad_(True)  # a frozen parameter refuses hooks, but may be thawed later
        self.handles = [
            param.register_hook(self.before),
            param.register_post_accumulate_grad_hook(self.after),
        ]
        param.requires_grad_(trainable)

    def before(self, grad: Tensor | None) -> None:
        """Compute the sum without writing it: `torch.autograd.grad` calls only this hook."""
        param = self.param()
        held = None if param is None else param.grad
        self.total = None
        self.passes = 1 if held is None else self.passes + 1
        if held is None or grad is None or held.itemsize != 2 or torch.is_grad_enabled():
            return
        if type(held) is Tensor and not (held.is_sparse or grad.is_sparse):
            self.total = held.clone()
            seed = step_seed(self.key + self.passes, self.steps)
            dispatch.run([Update(_add, Dense.of(self.total), grad, {}, {}, seed)], self.backend)

    def after(self, param: Tensor) -> None:
        if self.total is not None and param.grad is not None:
            param.grad.copy_(self.total)
        self.total = None

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()


def _remove_all(accumulators: dict[Tensor, _Accumulator]) -> None:
    for accumulator in accumulators.values():
        accumulator.remove()


class Accumulation:
    """One optimizer's hooks, which are removed when it is collected."""

    def __init__(self) -> None:
        self._accumulators: dict[Tensor, _Accumulator] = {}
        weakref.finalize(self, _remove_all, self._accumulators)

    def follow(self, optimizer: DeclaredOptimizer) -> None:
        """Hook the parameters whose groups ask for it, unhook the others, and reseed the noise."""
        groups = [g for g in optimizer.param_groups if g.get("stochastic_accumulation")]
        wanted = {p: group for group in groups for p in group["params"] if p.is_floating_point()}
        for param in self._accumulators.keys() - wanted.keys():
            self._accumulators.pop(param).remove()
        for param, group in wanted.items():
            key = optimizer.key_of(param, group)
            if param not in self._accumulators:
                self._accumulators[param] = _Accumulator(param, key, group["backend"])
            accumulator = self._accumulators[param]
            accumulator.key, accumulator.steps, accumulator.passes = key, group["optim_steps"], 0
