"""The loop behind every fused reduction on the CPU.

Tiles depend on the shape alone and each has its own outputs, so threads cannot change a sum. No
float32 accumulator takes more than 256 terms; the tiles are added up in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from ...schema.slots import BLOCK
from ..program import Program
from .lanes import F32, I32, I64, Array, Lanes, Variable, branch, constant, loop
from .streams import NARROW, WIDE, BlockPlace
from .walk import Walk

TILE = (128, 4096)
_ROWS_AT_ONCE = 4
"""A core reads memory faster in several long streams than in one."""
# A maximum sets every bit where it meets a NaN, which gives a NaN that no later term exceeds.
_HOW: dict[str | None, tuple[float, Callable[[Lanes, Lanes], Lanes]]] = {
    "sum": (0.0, lambda a, b: a + b),
    "max": (
        -math.inf,
        lambda a, b: ((b > a).select(b, a).bits() | (b != b).convert("sext", I32)).as_float(),
    ),
    None: (0.0, lambda a, b: a),
}


def write_tiles(builder: Any, program: Program, args: list[Any]) -> None:
    """Emit the code for `(table row, scalars row, first tile, last tile)` of one tensor."""
    assert program.reduces
    walk = Walk(builder, program, *args[:2])
    rows, columns = walk.header["rows"], walk.header["columns"]
    row_results, column_results = (Array(builder, address, F32) for address in walk.addresses)
    by_row, by_column = program.reduces
    (row_start, row_join), (column_start, column_join) = _HOW[by_row], _HOW[by_column]
    totals = Array.on_stack(builder, F32, TILE[1] + WIDE)
    row_totals = Array.on_stack(builder, F32, _ROWS_AT_ONCE * NARROW)
    lanes = constant(builder, I32, list(range(NARROW)))

    def add(
        total: Variable, inset: Lanes, count: Lanes | None, i: Lanes, results: list[Lanes]
    ) -> None:
        terms = results[0]
        if count is not None:  # the block ends in padding
            terms = (lanes < (count - i).convert("trunc", I32)).select(terms, row_start)
        total.set(row_join(total.get(), terms))
        if by_column:
            totals.store(inset + i, column_join(totals.load(inset + i, NARROW), results[0]))

    def visit(place: BlockPlace, total: Variable, inset: Lanes, ragged: bool) -> None:
        walk.visit(place, partial(add, total, inset, place.size if ragged else None))

    def add_rows(
        top: Lanes, gap: Lanes, count: Lanes, stripe: Lanes, left: Lanes, width: Lanes
    ) -> None:
        """Rows that lie `gap` apart, a block of each in turn."""
        with loop(count) as row:
            row_totals.store(row * NARROW, constant(builder, F32, row_start, NARROW))
        with loop(width, BLOCK) as inset, loop(count) as row:
            total = Variable(row_totals.load(row * NARROW, NARROW))
            place = BlockPlace.of(top + row * gap, left + inset, columns)
            branch(place.size != place.length, partial(visit, place, total, inset))
            row_totals.store(row * NARROW, total.get())
        if by_row:
            with loop(count) as row:
                result = row_totals.load(row * NARROW, NARROW).fold(row_join)
                row_results.store(stripe * rows + top + row * gap, result)

    def add_narrow_rows(top: Lanes, stop: Lanes) -> None:
        """Rows of one vector at most, each read with its successors' elements as its padding."""
        zero, size = constant(builder, I64, 0), constant(builder, I64, NARROW)
        moving = [stream for item, stream in walk.streams.items() if item.along != "columns"]
        for stream in walk.streams.values():
            if stream not in moving:
                stream.open(BlockPlace.of(top, zero, columns))
        real, by_lane = lanes < columns.convert("trunc", I32), Variable(totals.load(0, NARROW))
        with loop(stop, start=top) as line:
            for stream in moving:
                stream.open(BlockPlace(line, zero, columns, size, size))
            (terms,) = walk.results(zero, special=False)
            by_lane.set(column_join(by_lane.get(), terms))
            if by_row:
                start = constant(builder, F32, row_start, NARROW)
                row_results.store(line, row_join(start, real.select(terms, start)).fold(row_join))
        totals.store(0, by_lane.get())

    stripes = (columns + (TILE[1] - 1)) // TILE[1]
    # The rows before this one are narrow, and a whole vector of the tensor begins with each.
    narrow = (columns <= NARROW).select(rows - constant(builder, I64, NARROW - 1) // columns, 0)
    with loop(Lanes(builder, args[3]), start=Lanes(builder, args[2])) as tile:
        band = tile // stripes
        stripe = tile - band * stripes
        top, left = band * TILE[0], stripe * TILE[1]
        width, bottom = (columns - left).call("smin", TILE[1]), rows.call("smin", top + TILE[0])
        if by_column:
            with loop(width + NARROW, NARROW) as i:
                totals.store(i, constant(builder, F32, column_start, NARROW))
        middle = narrow.call("smax", top).call("smin", bottom)
        with builder.if_then((top < middle).value):
            add_narrow_rows(top, middle)
        gap = (bottom - middle + (_ROWS_AT_ONCE - 1)) // _ROWS_AT_ONCE
        with loop(middle + gap, start=middle) as line:
            add_rows(line, gap, (bottom - line + gap - 1) // gap, stripe, left, width)
        if by_column:
            column_results.at(band * columns + left).copy_from(totals, width)
