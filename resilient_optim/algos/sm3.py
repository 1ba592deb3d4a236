"""SM3: Adagrad with one accumulator per index of each axis, instead of one per weight.

Without momentum the state is a few vectors: under 0.02 bytes per weight. Its rates are Adagrad's,
around 0.1, and it wants a warm-up. A sparse gradient is scaled by its rows' accumulator alone and
takes no momentum.

Anil et al., 2019, arXiv:1901.11150, SM3-II, with the `beta` of GPT-NeoX's version.
"""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..containers import FACTORED_MAXIMA, Factored
from ..kernels import dispatch
from ..kernels.ops import Value, maximum, sqrt, where
from ..kernels.update import Operand, Outer, Update
from ..schema.slots import FP32, Role, Shape, Slot
from .base import CommonOptions, Group, Params, ResilientOptimizer
from .limits import FRACTION, NOT_NEGATIVE, Limits
from .sharding import WHOLE, Shard, gradient
from .sparse import TouchedRows, has_rows
from .state import State
from .statistics import by_row_and_column, square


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


class SM3(ResilientOptimizer):
    """Square-root of minima of sums of maxima of squared gradients."""

    sparse_gradients = True
    steps_shards = True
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

    def update(self, group: Group, state: State, param: Tensor) -> Update | None:
        grad, operands = gradient(param), self.operands(group, state)
        if grad.is_sparse:
            operands["momentum_buffer"] = None
        if param.ndim < 2:
            update = self.elementwise(sm3_rule, state, param, operands)
            return update._replace(grad=grad.float().to_dense()) if grad.is_sparse else update
        operands["accumulator_0"] = None
        accumulators = [state.tensor(f"accumulator_{axis}").view(-1) for axis in range(param.ndim)]
        if grad.is_sparse:
            self._update_rows(group, state, param, accumulators, operands)
            return None
        # The rule runs later, and must see the accumulators as they were.
        cover = Factored.of([vector.clone() for vector in accumulators], FACTORED_MAXIMA).outer()
        operands["cover"] = cover
        _raise(accumulators, grad, operands, group["backend"], state.shard)
        return self.elementwise(sm3_rule, state, param, operands)

    def _update_rows(
        self,
        group: Group,
        state: State,
        param: Tensor,
        accumulators: list[Tensor],
        operands: dict[str, Operand],
    ) -> None:
        assert param.grad is not None
        touched, weight, backend = TouchedRows(param.grad), self.weight(param), group["backend"]
        if not len(touched.rows):
            return
        first, *others = accumulators
        rows, ones = first[touched.rows], first.new_ones(touched.grad[0].numel())
        if has_rows(param.grad, weight):
            cover = Outer(rows, ones, "mul")
            touched.apply(sm3_rule, weight, {}, operands | {"cover": cover}, state.seed, backend)
        else:
            whole = operands | {"cover": Outer(first, ones, "mul")}
            dense = param.grad.float().to_dense()
            dispatch.run([Update(sm3_rule, weight, dense, {}, whole, state.seed)], backend)
        # The other axes are kept up too, so that a dense gradient may follow.
        _raise(
            [rows, *others], touched.grad, operands | {"cover": Outer(rows, ones, "mul")}, backend
        )
        first[touched.rows] = rows


def _raise(
    accumulators: list[Tensor],
    grad: Tensor,
    operands: dict[str, Operand],
    backend: str,
    shard: Shard = WHOLE,
) -> None:
    """Lift each accumulator to the largest new estimate at each of its indices."""
    terms = {name: operands[name] for name in ("cover", "keep", "gain")}
    rows, columns = by_row_and_column("max", _estimate, grad, backend, **terms)
    columns = shard.max(columns)
    peaks = [rows, columns]
    if grad.ndim > 2:
        grid = columns.view(grad.shape[1:])
        peaks[1:] = [grid.movedim(axis, 0).flatten(1).amax(1) for axis in range(grid.ndim)]
    for accumulator, peak in zip(accumulators, peaks, strict=True):
        torch.maximum(accumulator, peak, out=accumulator)
