"""The loop of every fused update on the CPU: decode a block, apply the rule, encode it.

A block can be encoded only once its extremes are known. So its encoding is left *pending*. With
AVX-512 it is done in one loop with the next block's rule, which would otherwise wait for its roots
and divisions. AVX2 has too few registers for that, and takes them in turn. The bits are the same.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from operator import or_
from typing import Any

from ...schema.slots import BLOCK
from ..noise import MIXERS, NEAREST, SALTS, multiplier
from ..program import Program
from .lanes import (
    I8,
    I32,
    I64,
    Array,
    Extreme,
    Lanes,
    Variable,
    branch,
    constant,
    has_feature,
    loop,
)
from .streams import NARROW, WIDE, BlockPlace, CodeStream
from .walk import Walk


class _Noise:
    """One lane of `kernels.noise`, for one tensor."""

    def __init__(self, seed: Lanes, lane: int, nearest: bool) -> None:
        self._nearest, builder = nearest, seed.builder
        numbers = (_scrambled(seed.convert("trunc", I32) + salt) for salt in SALTS)
        self._stride, self._start = (number * multiplier(lane) for number in numbers)
        self._steps = Array.on_stack(builder, I32, BLOCK)
        with loop(constant(builder, I64, BLOCK), NARROW) as i:
            indices = constant(builder, I32, list(range(NARROW))) + i.convert("trunc", I32)
            self._steps.store(i, indices * self._stride)

    def at(self, first: Lanes, i: Lanes, count: int) -> Lanes:
        """For `count` elements from `i` on, in the block whose global index starts at `first`."""
        if self._nearest:
            return constant(i.builder, I32, NEAREST, count)
        start = first.convert("trunc", I32) * self._stride + self._start
        return (self._steps.load(i, count) + start).shift_unsigned(16)


def _scrambled(x: Lanes) -> Lanes:
    for mixer in MIXERS:
        x = (x ^ x.shift_unsigned(16)) * mixer
    return x ^ x.shift_unsigned(16)


class _Encoder:
    """Encodes one stream's blocks, and remembers the pending one."""

    def __init__(self, stream: CodeStream, noise: _Noise) -> None:
        self.stream, self._noise, zero = stream, noise, constant(stream.builder, I64, 0)
        self._address, self._first = Variable(zero), Variable(zero)
        unused, ones = Array.on_stack(stream.builder, I32, 2), constant(stream.builder, I32, 1)
        self._numbers = list(map(Variable, stream.code.fit(unused, [ones, ones], False)))

    def begin(self, special: bool) -> None:
        blank = constant(self.stream.builder, I32, 0, NARROW).in_register("umax")
        self._extremes = [Extreme(how, blank) for how in self.stream.code.measures(blank, special)]

    def measure(self, bits: Lanes, special: bool) -> None:
        measures = self.stream.code.measures(bits, special).items()
        for extreme, (how, lanes) in zip(self._extremes, measures, strict=True):
            extreme.add(lanes.in_register(how))

    def extremes(self) -> list[Lanes]:
        return [extreme.result() for extreme in self._extremes]

    def postpone(self, first: Lanes, extremes: list[Lanes], special: bool) -> None:
        """Make the open block the pending one."""
        stream = self.stream
        numbers = stream.code.fit(stream.scales, extremes, special)
        for variable, number in zip(self._numbers, numbers, strict=True):
            variable.set(number)
        self._address.set(first.new(stream.builder.ptrtoint(stream.data.pointer, I64)))
        self._first.set(first)

    def encode(self, i: Lanes, special: bool) -> None:
        """`WIDE` elements of the pending block."""
        stream, numbers = self.stream, [number.get() for number in self._numbers]
        noise = self._noise.at(self._first.get(), i, WIDE)
        codes = stream.code.encode(stream.values.load(i, WIDE), noise, numbers, special)
        stream.put(Array(stream.builder, self._address.get().value, I8), i, codes)

    def encode_specially(self, first: Lanes, place: BlockPlace) -> None:
        """The open block, at once."""
        values = self.stream.values
        # Padding repeats a real value, so that it does not affect the scales.
        values.store(place.size, values.load().spread(WIDE))
        self.begin(True)
        with loop(place.length, WIDE) as i:
            self.measure(values.load(i, WIDE), True)
        self.postpone(first, self.extremes(), True)
        with loop(place.length, WIDE) as i:
            self.encode(i, True)


class _BlockUpdates:
    """Emits the work on each block of one tensor."""

    def __init__(self, builder: Any, program: Program, walk: Walk) -> None:
        self._walk, seed = walk, walk.header["seed"]
        self._written = {
            walk.streams[item]: _Noise(seed, lane, program.nearest)
            for lane, item in enumerate(program.written)
        }
        self._encoders = {
            stream: _Encoder(stream, noise)
            for stream, noise in self._written.items()
            if isinstance(stream, CodeStream)
        }
        self._pending = Variable(constant(builder, I64, 0))
        """The length of the pending block, or 0."""

    def update(self, place: BlockPlace) -> None:
        first, special = self._walk.header["offset"] + place.start, self._walk.open(place)
        for encoder in self._encoders.values():
            encoder.begin(False)

        def apart(special: bool) -> None:
            with loop(place.length, NARROW) as i:
                self._apply(first, i, special)

        def run(together: bool) -> None:
            if together:
                with loop(place.length, WIDE) as i:
                    for encoder in self._encoders.values():
                        encoder.encode(i, False)
                    for half in range(0, WIDE, NARROW):
                        self._apply(first, i + half, False)
            else:
                self.finish()
                apart(False) if special is None else branch(special, apart)

        if self._encoders and has_feature("avx512f"):
            fits = self._pending.get() == place.length
            branch(fits if special is None else fits & (special == 0), run)
        else:
            run(False)
        if self._encoders:
            self._postpone(first, place)
        for stream in self._written:
            stream.close()

    def _apply(self, first: Lanes, i: Lanes, special: bool) -> None:
        results = self._walk.results(i, special)
        for (stream, noise), values in zip(self._written.items(), results, strict=True):
            stream.store(i, values, noise.at(first, i, NARROW))
            if isinstance(stream, CodeStream):
                self._encoders[stream].measure(values.bits(), False)

    def _postpone(self, first: Lanes, place: BlockPlace) -> None:
        found = {encoder: encoder.extremes() for encoder in self._encoders.values()}
        flags = (encoder.stream.code.is_special(extremes) for encoder, extremes in found.items())

        def close(at_once: bool) -> None:
            for encoder, extremes in found.items():
                if at_once:
                    encoder.encode_specially(first, place)
                else:
                    encoder.postpone(first, extremes, False)
            self._pending.set(place.length * int(not at_once))

        # A ragged block is worked on in a copy, and its padding has been measured too.
        branch(reduce(or_, flags, place.size != place.length), close)

    def finish(self) -> None:
        """Encode the pending block."""
        for encoder in self._encoders.values():
            with loop(self._pending.get(), WIDE) as i:
                encoder.encode(i, False)


def write_blocks(builder: Any, program: Program, args: list[Any]) -> None:
    """Emit the code for `(table row, scalars row, first block, last block)` of one tensor."""
    walk = Walk(builder, program, *args[:2])
    blocks, places = (
        _BlockUpdates(builder, program, walk),
        _bands if program.banded else _parts_of_rows,
    )
    with places(walk, Lanes(builder, args[2]), Lanes(builder, args[3])) as place:
        blocks.update(place)
    blocks.finish()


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
