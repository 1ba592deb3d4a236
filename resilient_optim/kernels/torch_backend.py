"""Run a rule with torch operations: any device, dtype, layout and container."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .codecs import without_spikes
from .noise import noise
from .reduction import Reduction
from .update import COMBINE, Operand, Outer, Update, apply_rule, clipped, matrix_shape, widened

# Temporaries are bounded by working on a few rows at a time: few enough for a CPU's cache, and
# enough to pay for a launch on an accelerator.
_CPU_CHUNK = 1 << 18
_ACCELERATOR_CHUNK = 1 << 24


def run(update: Update) -> None:
    for chunk in _chunks(update):
        _run_whole(chunk)


def _run_whole(update: Update) -> None:
    weight = update.weight.decode()
    states = {name: state.decode().to(weight.dtype) for name, state in update.states.items()}
    operands = {name: _expand(operand, weight) for name, operand in update.operands.items()}
    grad = clipped(update.grad, update.clip).to(weight.dtype)
    grad = without_spikes(grad, (state.codec for state in update.states.values()))
    results = apply_rule(update.rule, weight, grad, states, operands)
    # A result that is one of the inputs may share memory with a container about to be written.
    inputs = [weight, *states.values()]
    results = [r.clone() if any(r is i for i in inputs) else r for r in results]
    targets = [*update.states.values(), update.weight]
    for lane, (target, result) in enumerate(zip(targets, results, strict=True)):
        bits = None
        if target.rounds:
            bits = noise(update.seed, lane, weight.shape, weight.device, update.offset)
        target.store(torch.as_tensor(result, device=weight.device).expand(weight.shape), bits)


def _expand(operand: Operand, like: Tensor) -> Operand:
    if not isinstance(operand, Outer):
        return operand
    matrix = COMBINE[operand.combine](operand.rows[:, None], operand.columns[None, :])
    return matrix.reshape(like.shape).to(like)


def _chunks(update: Update) -> Iterator[Update]:
    shape = update.weight.shape
    limit = _CPU_CHUNK if update.grad.is_cpu else _ACCELERATOR_CHUNK
    stored = [update.weight, *update.states.values()]
    band = math.lcm(*(s.height for s in stored))
    if math.prod(shape) <= limit or any(s.rows(range(band)) is None for s in stored):
        yield update
        return
    columns = math.prod(shape[1:])
    height = max(1, limit // columns // band) * band
    for start in range(0, shape[0], height):
        rows = range(start, min(start + height, shape[0]))
        weight, *states = (view for s in stored if (view := s.rows(rows)) is not None)
        yield update._replace(
            weight=weight,
            grad=update.grad[rows.start : rows.stop],
            states=dict(zip(update.states, states, strict=True)),
            operands={name: _cut(o, rows, len(shape)) for name, o in update.operands.items()},
            offset=update.offset + start * columns,
        )


def _cut(operand: Operand, rows: range, axes: int) -> Operand:
    if isinstance(operand, Outer) and axes == 1:
        return operand._replace(columns=operand.columns[rows.start : rows.stop])
    if isinstance(operand, Outer):
        return operand._replace(rows=operand.rows[rows.start : rows.stop])
    return operand[rows.start : rows.stop] if isinstance(operand, Tensor) else operand


def reduce(reduction: Reduction) -> tuple[Tensor | None, Tensor | None]:
    grad = widened(clipped(reduction.grad, reduction.clip))
    operands = {name: _expand(operand, grad) for name, operand in reduction.operands.items()}
    values = reduction.expression(grad, **operands).reshape(matrix_shape(grad.shape))
    rows, columns = (
        None if how is None else (values.sum(axis) if how == "sum" else values.amax(axis)).to(grad)
        for axis, how in ((1, reduction.rows), (0, reduction.columns))
    )
    return rows, columns
