"""Step like matrices together, as one tensor with a first axis over them.

A matrix must get the same bits alone as in any batch. So a batch meets only `product`, rules, and
operations that round once: in a `lerp` or a sum, the last bit could depend on the neighbours.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ...containers import Dense, LowRank
from ...kernels import dispatch
from ...kernels.matrices.levels import on_shifted_levels
from ...kernels.matrices.products import batch_size, product
from ...kernels.ops import Value
from ...kernels.update import Encoded, Update, copy_rule
from ...tensors.refs import dtype_name
from ..base import Group, Stepping
from ..core.state import State
from ..sharding import gradient

Kin = TypeVar("Kin", bound=Hashable)


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    """A contiguous stack, which may share the memory of a single tensor."""
    return (tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))).contiguous()


def _unstack(tensors: list[Tensor], stack: Tensor) -> None:
    """Give the tensors the values of their `stacked`, which has changed."""
    if len(tensors) > 1 or not tensors[0].is_contiguous():
        torch._foreach_copy_(tensors, stack.unbind())


@contextmanager
def edited(tensors: list[Tensor]) -> Iterator[Tensor]:
    yield (stack := stacked(tensors))
    _unstack(tensors, stack)


def _decode(unset: Value, unused: Value, slot: Value) -> tuple[Value, Value]:
    return slot, slot


def _descend(weight: Value, direction: Value, *, shrink: float, rate: float) -> tuple[Value]:
    return (shrink * weight - rate * direction,)


class MatrixBatch(NamedTuple):
    """Parameters of one group, shape, dtype, device and sharding."""

    group: Group
    states: list[State]
    params: list[Tensor]

    def gradients(self) -> list[Tensor]:
        """This rank's part of each, clipped and in the working dtype. Do not change them."""
        dtype = self.states[0].dtype
        grads = map(State.clipped, self.states, map(gradient, self.params))
        return [grad if grad.dtype == dtype else grad.to(dtype) for grad in grads]

    def _exact(self, name: str) -> list[Tensor]:
        """A slot's tensors if all are in the working dtype, and else none."""
        slots, dtype = [state[name] for state in self.states], dtype_name(self.states[0].dtype)
        return [s.parts[""] for s in slots] if all(s.codec == dtype for s in slots) else []

    def opened(self, name: str) -> Tensor:
        """A slot, stacked in the working dtype, to be changed and given to `write_back`."""
        if tensors := self._exact(name):
            return stacked(tensors)
        first, backend = self.states[0], self.group["backend"]
        slots = [state[name] for state in self.states]
        stack = torch.empty(len(slots), *slots[0].shape, dtype=first.dtype, device=first.device)
        if not stack.numel():
            return stack
        pairs = zip(stack, slots, strict=True)
        if first.dtype == torch.float32 and dispatch.choose(backend, first.device):
            updates = (Update(_decode, Dense.of(v), v, {"slot": s}, {}, 0) for v, s in pairs)
            dispatch.run(updates, backend)
        else:
            for values, slot in pairs:
                values.copy_(slot.decode())
        return stack

    def accumulated(self, name: str) -> Tensor:
        """As `opened`, plus the gradients."""
        stack = self.opened(name)
        torch._foreach_add_(stack.unbind(), self.gradients())
        return stack

    def write_back(self, name: str, opened: Tensor, *, decayed: bool = False) -> None:
        """Store what came from `opened`, and say whether all its values have `decayed` since.

        If so, 8-bit codes are rounded with less noise, in a way that moves unchanged values too.
        """
        if tensors := self._exact(name):
            return _unstack(tensors, opened)

        def update(state: State, values: Tensor) -> Update:
            seed = ~state.seed & 0xFFFFFFFF  # other bits than those that round the weights
            shifts = decayed and state[name].codec == "signed"
            operands = {"shift": (seed >> 16) / 65536} if shifts else {}
            rule = on_shifted_levels if shifts else copy_rule
            return Update(rule, state[name], values, {}, operands, seed, state.offset)

        if opened.numel():
            dispatch.run(map(update, self.states, opened), self.group["backend"])

    def add_in_subspace(
        self,
        target: Tensor,
        subspace: LowRank,
        coefficients: Tensor,
        alpha: float,
        beta: float = 1.0,
    ) -> None:
        """`beta * target + alpha * subspace.expand(coefficients)` in place, in this rank's rows."""

        def cut(whole: Tensor) -> Tensor:
            return self.states[0].shard.cut(whole.transpose(0, 1)).transpose(0, 1)

        rows, columns = subspace.sides
        left, right = coefficients.to(target.dtype), subspace.vectors().to(target.dtype)
        if rows < columns:
            left, right = right.mT, left.mT
        if left.shape[1] != target.shape[1]:  # the subspace is that of all the ranks' rows
            left, right = cut(left), cut(right) if right.ndim > 3 else right
        left, right = left.flatten(0, -3), right.flatten(0, -3)
        out = target.view(*left.shape[:2], columns)
        base, backend = out if beta else None, self.group["backend"]
        product(left, right, base, out=out, alpha=alpha, beta=beta, backend=backend)

    @property
    def _shrinkage(self) -> float:
        return 1 - float(self.group["lr"]) * float(self.group["weight_decay"])

    def descend(self, weights: list[Encoded], directions: Iterable[Tensor], rate: float) -> None:
        """Decay the weights, and subtract `rate` times their directions."""
        operands = {"shrink": self._shrinkage, "rate": rate}
        updates = (
            Update(_descend, weight, direction, {}, operands, state.seed, state.offset)
            for weight, direction, state in zip(weights, directions, self.states, strict=True)
            if direction.numel()
        )
        dispatch.run(updates, self.group["backend"])

    def descend_in_subspace(
        self, weights: list[Encoded], subspace: LowRank, coefficients: Tensor, rate: float
    ) -> None:
        """Decay the weights, and step along a direction on the vectors of `subspace`."""
        if weights[0].codec == "float32":
            with edited([weight.parts[""] for weight in weights]) as stack:
                self.add_in_subspace(stack, subspace, coefficients, -rate, self._shrinkage)
            return
        shape = len(weights), *weights[0].shape
        directions = coefficients.new_empty(shape, dtype=self.states[0].dtype)
        self.add_in_subspace(directions, subspace, coefficients, alpha=1, beta=0)
        self.descend(weights, directions, rate)


def batches(
    members: Iterable[Stepping], kinship: Callable[[Group, State, Tensor], Kin]
) -> Iterator[tuple[Kin, MatrixBatch]]:
    """Batches of a bounded size, each with the `kinship` that its members share.

    Nothing here depends on a rank's own rows, so all ranks call the same collectives.
    """
    alike: dict[tuple[Kin, Hashable], MatrixBatch] = {}
    for group, state, param in members:
        ranks = state.shard.ranks
        form = id(group), state.shape, state.device, param.dtype, type(param), ranks and ranks.group
        key = kinship(group, state, param), form
        batch = alike.get(key) or alike.setdefault(key, MatrixBatch(group, [], []))
        batch.states.append(state)
        batch.params.append(param)
    for (kin, _), (group, states, params) in alike.items():
        size = batch_size(states[0].size, states[0].device)
        for start in range(0, len(states), size):
            some = slice(start, start + size)
            yield kin, MatrixBatch(group, states[some], params[some])
