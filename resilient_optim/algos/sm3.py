"""SM3: Adagrad with one accumulator per index of each axis, instead of one per weight.

Without momentum the state is a few vectors: under 0.02 bytes per weight. Its rates are Adagrad's,
around 0.1, and it wants a warm-up. A sparse gradient is scaled by its rows' accumulator alone and
takes no momentum.

Anil et al., 2019, arXiv:1901.11150, SM3-II, with the `beta` of GPT-NeoX's version.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..kernels import dispatch
from ..kernels.ops import Value, maximum, sqrt, where
from ..kernels.reduction import Reduction
from ..kernels.update import Operand, Outer, Update, as_columns, widened
from ..schema.slots import FP32, Role, Shape, Slot
from .base import CommonOptions, Group, Params
from .cohorts import Cohort, CohortOptimizer
from .core.state import State
from .helpers.grad_statistics import square
from .helpers.sparse import TouchedRows, has_rows
from .limits import FRACTION, NOT_NEGATIVE, Limits
from .sharding import gradient


def _estimate(grad: Value, *, cover: Value, keep: float, gain: float) -> Value:
    return keep * cover + gain * square(grad)


def sm3_rule(
    weight: Value,
    grad: Value,
    momentum_buffer: Value = None,
    accumulator_0: Value = None,
    *,
    cover: Value = None,
    keep: float,
    gain: float,
    lr: float,
    momentum: float,
    eps: float,
) -> tuple[Value, ...]:
    """A matrix gets its accumulators as `cover`. A vector's has an entry per element."""
    estimate = _estimate(
        grad, cover=accumulator_0 if cover is None else cover, keep=keep, gain=gain
    )
    if cover is None:
        accumulator_0 = maximum(accumulator_0, estimate)
    direction = where(grad == 0, 0.0, grad / sqrt(estimate + eps))
    if momentum_buffer is not None:
        direction = momentum_buffer = momentum * momentum_buffer + (1 - momentum) * direction
    return weight - lr * direction, momentum_buffer, accumulator_0


class SM3(CohortOptimizer):
    """Square-root of minima of sums of maxima of squared gradients."""

    sparse_gradients = True
    steps_shards = applies_clipping = True
    limits: ClassVar[Limits] = {
        "lr": NOT_NEGATIVE,
        "momentum": FRACTION,
        "beta": FRACTION,
        "eps": NOT_NEGATIVE,
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.1,
        momentum: float = 0.0,
        beta: float = 0.0,
        eps: float = 1e-30,
        **common: Unpack[CommonOptions],
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "beta": beta, "eps": eps}
        super().__init__(params, defaults, **common)

    def slots(self, shape: Shape, group: Group) -> dict[str, Slot]:
        # A new index starts at zero, which still covers the squares that its entries have seen.
        slots = {
            f"accumulator_{axis}": Slot(
                Role.MAXIMUM,
                2,
                group["beta"] or None,
                axes=tuple(axis if other == axis else None for other in range(len(shape))),
                shape=tuple(n if other == axis else 1 for other, n in enumerate(shape)),
                storage=FP32,
            )
            for axis in range(max(len(shape), 1))
        }
        if group["momentum"]:
            slots["momentum_buffer"] = Slot(Role.AVERAGE, 1, group["momentum"])
        return slots

    def operands(self, group: Group, state: State) -> dict[str, Operand]:
        beta = float(group["beta"])
        scalars = {name: float(group[name]) for name in ("lr", "momentum", "eps")}
        return {**scalars, "keep": beta or 1.0, "gain": 1 - beta}

    def update_cohort(self, cohort: Cohort) -> Sequence[Update]:
        group, first = cohort.group, cohort.first
        grads, operands = cohort.gradients(), self.operands(group, first)
        if grads[0].is_sparse:
            operands["momentum_buffer"] = None
        if len(first.shape) < 2:
            updates = self.elementwise_cohort(sm3_rule, cohort, operands)
            if grads[0].is_sparse:
                return [u._replace(grad=widened(u.grad).to_dense()) for u in updates]
            return updates
        operands["accumulator_0"] = None
        names = [f"accumulator_{axis}" for axis in range(len(first.shape))]
        if grads[0].is_sparse:
            for state, param in cohort.members():
                accumulators = [state.tensor(name).view(-1) for name in names]
                self._update_rows(group, state, param, accumulators, operands)
            return []
        # The rule runs later, and sees these copies of the accumulators as they were.
        before = [cohort.stacked(name).flatten(1) for name in names]
        operands["cover"] = Outer(before[0], as_columns(before[1:], "min"), "min")
        rows, columns = cohort.reduce(_estimate, grads, _terms(operands), rows="max", columns="max")
        peaks = _by_axis(rows, first.shard.max(columns), grads[0].shape)
        for name, old, peak in zip(names, before, peaks, strict=True):
            cohort.store(name, torch.maximum(old, peak, out=peak))
        return self.elementwise_cohort(sm3_rule, cohort, operands)

    def _update_rows(
        self,
        group: Group,
        state: State,
        param: Tensor,
        accumulators: list[Tensor],
        operands: dict[str, Operand],
    ) -> None:
        grad = state.clipped(gradient(param))
        touched, weight, backend = TouchedRows(grad), self.weight(param), group["backend"]
        if not len(touched.rows):
            return
        first, *others = accumulators
        rows, ones = first[touched.rows], first.new_ones(touched.grad[0].numel())
        if has_rows(grad, weight):
            cover = Outer(rows, ones, "mul")
            touched.apply(sm3_rule, weight, {}, operands | {"cover": cover}, state.seed, backend)
        else:
            whole = operands | {"cover": Outer(first, ones, "mul")}
            dense = widened(grad).to_dense()
            dispatch.run([Update(sm3_rule, weight, dense, {}, whole, state.seed)], backend)
        # The other axes' accumulators are updated too, so that a dense gradient may follow.
        terms = _terms(operands | {"cover": Outer(rows, ones, "mul")})
        reduction = Reduction(_estimate, touched.grad, terms, "max", "max")
        by_row, by_column = dispatch.reduce_alike([reduction], backend)
        assert by_row is not None and by_column is not None
        peaks = _by_axis(by_row, by_column, touched.grad.shape)
        for accumulator, peak in zip([rows, *others], peaks, strict=True):
            torch.maximum(accumulator, peak[0], out=accumulator)
        first[touched.rows] = rows


def _terms(operands: dict[str, Operand]) -> dict[str, Operand]:
    return {name: operands[name] for name in ("cover", "keep", "gain")}


def _by_axis(rows: Tensor, columns: Tensor, shape: Shape) -> list[Tensor]:
    """From maxima by row and by column, those for each axis, as [gradients, indices]."""
    grid = columns.unflatten(1, shape[1:])
    if grid.ndim == 2:
        return [rows, grid]
    return [rows, *(grid.movedim(axis, 1).flatten(2).amax(2) for axis in range(1, grid.ndim))]
