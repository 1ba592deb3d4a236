"""The loop of every fused update on the CPU: decode a block, apply the rule, encode it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ...schema.slots import BLOCK
from ..codecs import CODES
from ..noise import INDEX_STRIDE, NEAREST, multiplier
from ..program import Program
from .codecs import WIDE
from .lanes import I32, Array, Lanes, Variable, constant, loop
from .streams import NARROW, BlockPlace, Walk


def _hash(start: Lanes, i: Lanes, word: int) -> Lanes:
    """As `kernels.noise`, for `NARROW` elements from the index `i` of a block on."""
    steps = [k * INDEX_STRIDE % 2**32 for k in range(NARROW)]
    x = (start + i.convert("trunc", I32) * INDEX_STRIDE) + constant(i.builder, I32, steps)
    return (x ^ x.shift_unsigned(16)) * multiplier(2 * word)


def write_blocks(builder: Any, program: Program, args: list[Any]) -> None:
    """Emit the code for `(table row, scalars row, first block, last block)` of one tensor."""
    walk = Walk(builder, program, *args[:2])
    first, last = Lanes(builder, args[2]), Lanes(builder, args[3])
    seed, offset = walk.header["seed"], walk.header["offset"]
    written = [walk.streams[item] for item in program.written]
    words = [Array.on_stack(builder, I32, BLOCK) for _ in written[::2]]

    def noise(lane: int, word: Lanes) -> Lanes:
        if program.nearest:
            return constant(builder, I32, NEAREST, word.count)
        return word & 0xFFFF if lane % 2 else word.shift_unsigned(16)

    def kept_noise(lane: int, i: Lanes) -> Lanes:
        return noise(lane, words[lane // 2].load(i, WIDE))

    def store(start: Lanes, i: Lanes, results: list[Lanes]) -> None:
        hashes = [_hash(start, i, word) for word in range(len(words))]
        for lane, (stream, values) in enumerate(zip(written, results, strict=True)):
            stream.store(i, values, noise(lane, hashes[lane // 2]))
            if stream.codec in CODES and not program.nearest:
                words[lane // 2].store(i, hashes[lane // 2])

    with (_bands if program.banded else _parts_of_rows)(walk, first, last) as place:
        start = (seed + (offset + place.start) * INDEX_STRIDE).convert("trunc", I32)
        walk.visit(place, partial(store, start))
        for lane, stream in enumerate(written):
            stream.prepare_close(partial(kept_noise, lane))
        for stream in written:
            stream.close()


@contextmanager
def _parts_of_rows(walk: Walk, first: Lanes, last: Lanes) -> Iterator[BlockPlace]:
    columns = walk.header["columns"]
    per_row = (columns + (BLOCK - 1)) // BLOCK
    line = Variable(first // per_row)
    column = Variable((first - line.get() * per_row) * BLOCK)
    with loop(last, start=first):
        yield (place := BlockPlace.of(line.get(), column.get(), columns))
        wraps = place.column + BLOCK >= columns
        line.set(wraps.select(place.line + 1, place.line))
        column.set(wraps.select(0, place.column + BLOCK))


@contextmanager
def _bands(walk: Walk, first: Lanes, last: Lanes) -> Iterator[BlockPlace]:
    rows, columns, band = (walk.header[name] for name in ("rows", "columns", "band"))
    for stream in walk.streams.values():
        stream.begin_bands(columns)
    height = band // columns
    with loop(last, start=first) as number:
        yield BlockPlace.of_band(number, height, rows, columns)
