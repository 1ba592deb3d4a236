"""Products of many small matrices in one call, where a library's overhead exceeds the arithmetic.

Each entry is summed in one fixed order, so its bits depend on neither the other matrices, nor the
threads, nor the processor.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from .compiler import claim, compile_module
from .lanes import (
    F32,
    F64,
    I32,
    I64,
    Array,
    Lanes,
    Variable,
    _call,
    branch,
    constant,
    has_feature,
    loop,
)
from .threads import run_parallel

_ELEMENTS = {torch.float32: F32, torch.float64: F64}
_SIDE = 128
"""A unit of work is a square of the result with this side."""
_TERMS = 256
"""The most that are summed in a row. Adding up such sums keeps the error of a long one low."""
_WORK_PER_CLAIM = 1 << 17
_SQUARE = 8
"""The side of the squares that are transposed in registers."""
_FIELDS = (
    *("next", "units", "claim", "rows", "columns", "depth", "alpha", "beta", "out", "base"),
    *("left", "left_matrix", "left_row", "left_column", "right", "right_matrix", "right_row"),
)
_MODULE = """\
@entry()
def kernel(job):
    while True:
        first = claim(job, job[2])
        if first >= job[1]:
            return
        for unit in range(first, min(first + job[2], job[1])):
            run_unit(job, unit)
"""


def _load(source: Array, mask: Lanes | None, width: int) -> Lanes:
    if mask is None:
        return source.load(0, width)
    zeros = constant(mask.builder, source.element, 0, width).value
    args = [_vector_pointer(source, zeros), I32(1), mask.value, zeros]
    name = f"llvm.masked.load.v{width}f{8 * source.itemsize}.p0"
    return mask.new(_call(mask.builder, name, zeros.type, args))


def _store(target: Array, mask: Lanes | None, values: Lanes) -> None:
    if mask is None:
        return target.store(0, values)
    args = [values.value, _vector_pointer(target, values.value), I32(1), mask.value]
    name = f"llvm.masked.store.v{values.count}f{8 * target.itemsize}.p0"
    _call(mask.builder, name, ir.VoidType(), args)


def _vector_pointer(memory: Array, like: Any) -> Any:
    return memory.builder.bitcast(memory.pointer, like.type.as_pointer())


def _write_product(builder: Any, element: Any, args: list[Any]) -> None:
    """Emit the code for `(job, unit)`. It fills tiles of a few rows, each row one vector."""
    fields, unit = Array(builder, args[0], I64), Lanes(builder, args[1])
    job = {name: fields.load(index) for index, name in enumerate(_FIELDS)}
    rows, columns, depth = job["rows"], job["columns"], job["depth"]
    alpha, beta = (job[name].convert("bitcast", F64) for name in ("alpha", "beta"))
    alpha, beta = (x.convert("fptrunc", element) for x in (alpha, beta))
    out, base, left, right = (
        Array(builder, job[name].value, element) for name in ("out", "base", "left", "right")
    )
    # Eight registers of sums hide the latency of a multiply-add.
    height = 8 if has_feature("avx512f") else 4
    width = 64 // out.itemsize
    zeros = constant(builder, element, 0, width)

    bands, stripes = ((side + (_SIDE - 1)) // _SIDE for side in (rows, columns))
    band = unit // stripes
    matrix = band // bands
    top, start = (band - matrix * bands) * _SIDE, (unit - band * stripes) * _SIDE
    left, right = left.at(matrix * job["left_matrix"]), right.at(matrix * job["right_matrix"])

    def tile(row: Lanes, column: Lanes, ragged: bool) -> None:
        lanes = constant(builder, I64, list(range(width)))
        mask = lanes < columns - column if ragged else None
        lines = [left.at((row + i).call("smin", rows - 1) * job["left_row"]) for i in range(height)]
        totals = [Variable(zeros) for _ in lines]
        with loop(depth, _TERMS) as first:
            sums = [Variable(zeros) for _ in lines]
            with loop(depth.call("smin", first + _TERMS), start=first) as k:
                vector = _load(right.at(k * job["right_row"] + column), mask, width)
                for line, part in zip(lines, sums, strict=True):
                    factor = line.load(k * job["left_column"]).spread(width)
                    terms = [factor.value, vector.value, part.get().value]
                    name = f"llvm.fma.v{width}f{8 * out.itemsize}"
                    part.set(zeros.new(_call(builder, name, zeros.value.type, terms)))
            for total, part in zip(totals, sums, strict=True):
                total.set(total.get() + part.get())
        for i, total in enumerate(totals):
            with builder.if_then((row + i < rows).value):
                at, result = (matrix * rows + row + i) * columns + column, total.get() * alpha
                total.set(result)
                with builder.if_then((job["base"] != 0).value):
                    total.set(result + _load(base.at(at), mask, width) * beta)
                _store(out.at(at), mask, total.get())

    with (
        loop(rows.call("smin", top + _SIDE), height, top) as row,
        loop(columns.call("smin", start + _SIDE), width, start) as column,
    ):
        branch(column + width > columns, partial(tile, row, column))


def _write_transpose(builder: Any, element: Any, args: list[Any]) -> None:
    """Emit the code for `(job, matrix)`."""
    fields, matrix = Array(builder, args[0], I64), Lanes(builder, args[1])
    rows, columns, *addresses = map(fields.load, range(3, 7))
    source, out = (Array(builder, a.value, element).at(matrix * rows * columns) for a in addresses)
    half, lanes = _SQUARE // 2, ir.VectorType(I32, _SQUARE)
    zips = [lanes([k + i // 2 + i % 2 * _SQUARE for i in range(_SQUARE)]) for k in (0, half)]
    with loop(rows, _SQUARE) as row, loop(columns, _SQUARE) as column:
        lines = [source.load((row + i) * columns + column, _SQUARE).value for i in range(_SQUARE)]
        for _ in range(half.bit_length()):
            pairs = zip(lines[:half], lines[half:], strict=True)
            lines = [builder.shuffle_vector(a, b, order) for a, b in pairs for order in zips]
        for i, line in enumerate(lines):
            out.store((column + i) * rows + row, row.new(line))


@cache
def _kernel(write: Callable[..., None], dtype: torch.dtype) -> int:
    def run_unit(typing_context: Any, job: Any, unit: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            write(builder, _ELEMENTS[dtype], args)
            return context.get_dummy_value()

        return types.void(job, types.int64), generate

    names = {"claim": claim, "run_unit": intrinsic(run_unit)}
    return compile_module(_MODULE, names, f"{write.__name__} {dtype}").address


def _run(write: Callable[..., None], out: Tensor, units: int, work: int, *fields: int) -> None:
    share = max(1, _WORK_PER_CLAIM * units // work)
    job = array("q", (0, units, share, *fields))
    threads = torch.get_num_threads() if units > share else 1
    run_parallel(_kernel(write, out.dtype), job.buffer_info()[0], threads)


def _with_contiguous_rows(stack: Tensor) -> Tensor:
    """Torch transposes an element at a time, which takes longer than a narrow product."""
    if stack.stride(2) == 1:
        return stack
    count, columns, rows = stack.shape
    if rows % _SQUARE or columns % _SQUARE or not stack.mT.is_contiguous():
        return stack.contiguous()
    out = stack.new_empty(stack.shape)
    _run(_write_transpose, out, count, out.numel(), rows, columns, stack.data_ptr(), out.data_ptr())
    return out


def multiply(
    out: Tensor, left: Tensor, right: Tensor, base: Tensor | None, alpha: float, beta: float
) -> None:
    """As `matrices.products.product`, which checks the shapes, in fp32 or fp64."""
    (count, rows, columns), depth = out.shape, left.shape[2]
    right = _with_contiguous_rows(right)
    units = count * -(-rows // _SIDE) * -(-columns // _SIDE)
    scalars = struct.unpack("qq", struct.pack("dd", alpha, beta))
    results = out.data_ptr(), 0 if base is None else base.data_ptr()
    factors = left.data_ptr(), *left.stride(), right.data_ptr(), *right.stride()[:2]
    fields = rows, columns, depth, *scalars, *results, *factors
    _run(_write_product, out, units, out.numel() * depth, *fields)
