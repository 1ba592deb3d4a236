"""The loop of every fused update on the CPU: decode a block, apply the rule, encode it.

A block can be encoded only once its extremes are known, so it takes two passes. Where it can, the
first computes only the values to encode. The rule's roots and divisions then run in the second,
while the encoders keep the rest of the core busy. The bits are the same either way.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from operator import or_
from typing import Any

from ...schema.slots import BLOCK
from ..expr import Expr, in_order
from ..noise import MIXERS, NEAREST, SALTS, multiplier
from ..program import Program
from .lanes import I32, I64, Array, Extreme, Lanes, Variable, branch, constant, loop
from .streams import NARROW, WIDE, BlockPlace, CodeStream, Stream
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
    """Measures and encodes one stream's open block."""

    def __init__(self, stream: CodeStream, noise: _Noise) -> None:
        self.stream, self._noise = stream, noise

    def begin(self, special: bool) -> None:
        blank = constant(self.stream.builder, I32, 0, NARROW).in_register("umax")
        self._extremes = [Extreme(how, blank) for how in self.stream.code.measures(blank, special)]

    def measure(self, bits: Lanes, special: bool) -> None:
        measures = self.stream.code.measures(bits, special).items()
        for extreme, (how, lanes) in zip(self._extremes, measures, strict=True):
            extreme.add(lanes.in_register(how))

    def extremes(self) -> list[Lanes]:
        return [extreme.result() for extreme in self._extremes]

    def fit(self, extremes: list[Lanes], special: bool) -> None:
        self._numbers = self.stream.code.fit(self.stream.scales, extremes, special)

    def encode(self, first: Lanes, i: Lanes, special: bool) -> None:
        """`WIDE` elements, after `fit`."""
        stream, noise = self.stream, self._noise.at(first, i, WIDE)
        stream.put(
            i, stream.code.encode(stream.values.load(i, WIDE), noise, self._numbers, special)
        )

    def encode_specially(self, first: Lanes, place: BlockPlace) -> None:
        values = self.stream.values
        # Padding repeats a real value, so that it does not affect the scales.
        values.store(place.size, values.load().spread(WIDE))
        self.begin(True)
        with loop(place.length, WIDE) as i:
            self.measure(values.load(i, WIDE), True)
        self.fit(self.extremes(), True)
        with loop(place.length, WIDE) as i:
            self.encode(first, i, True)


class _BlockUpdates:
    """Emits the work on each block of one tensor."""

    def __init__(self, program: Program, walk: Walk) -> None:
        self._walk, seed = walk, walk.header["seed"]
        streams = [walk.streams[item] for item in program.written]
        self._noises = {s: _Noise(seed, lane, program.nearest) for lane, s in enumerate(streams)}
        self._encoders = {
            stream: _Encoder(stream, noise)
            for stream, noise in self._noises.items()
            if isinstance(stream, CodeStream)
        }
        results = dict(zip(streams, program.results, strict=True))
        self._coded = {stream: results[stream] for stream in self._encoders}
        rest = {stream: result for stream, result in results.items() if stream not in self._coded}
        self._late = rest if self._waits(program, rest.values()) else {}
        self._early = {s: result for s, result in results.items() if s not in self._late}

    def _waits(self, program: Program, results: Iterable[Expr]) -> bool:
        """Whether these are slow, and need neither the old codes nor a block's being special."""
        nodes = in_order(results, set(map(id, self._coded.values())))
        operations = {node.op for node in nodes if not node.uniform}
        read = (self._walk.streams[item] for item in program.read(nodes))
        free = "if_large" not in operations and not any(isinstance(s, CodeStream) for s in read)
        return bool(self._coded and free and operations & {"sqrt", "/"})

    def update(self, place: BlockPlace) -> None:
        first, special = self._walk.header["offset"] + place.start, self._walk.open(place)
        for encoder in self._encoders.values():
            encoder.begin(False)

        def first_pass(special: bool) -> None:
            with loop(place.length, NARROW) as i:
                self._store(first, i, self._early, special)

        first_pass(False) if special is None else branch(special, first_pass)
        if self._encoders:
            self._second_pass(first, place)
        for stream in self._noises:
            stream.close()

    def _store(
        self,
        first: Lanes,
        i: Lanes,
        results: dict[Stream, Expr],
        special: bool,
        given: dict[int, Lanes] | None = None,
    ) -> None:
        computed = self._walk.results(i, special, results.values(), given)
        for stream, values in zip(results, computed, strict=True):
            stream.store(i, values, self._noises[stream].at(first, i, NARROW))
            if isinstance(stream, CodeStream):
                self._encoders[stream].measure(values.bits(), False)

    def _store_late(self, first: Lanes, i: Lanes) -> None:
        given = {id(r): s.values.load(i, NARROW).as_float() for s, r in self._coded.items()}
        self._store(first, i, self._late, False, given)

    def _second_pass(self, first: Lanes, place: BlockPlace) -> None:
        found = {encoder: encoder.extremes() for encoder in self._encoders.values()}
        flags = (encoder.stream.code.is_special(extremes) for encoder, extremes in found.items())

        def encode(special: bool) -> None:
            if special:
                with loop(place.length, NARROW) as i:
                    self._store_late(first, i)
                for encoder in found:
                    encoder.encode_specially(first, place)
                return
            for encoder, extremes in found.items():
                encoder.fit(extremes, False)
            # AVX2 has too few registers for two encoders in one loop. They share out the rest.
            for number, encoder in enumerate(found):
                with loop(place.length, WIDE) as i:
                    for inset in range(0, WIDE, NARROW)[number :: len(found)]:
                        self._store_late(first, i + inset)
                    encoder.encode(first, i, False)

        # A ragged block is worked on in a copy, and its padding has been measured too.
        branch(reduce(or_, flags, place.size != place.length), encode)


def write_blocks(builder: Any, program: Program, args: list[Any]) -> None:
    """Emit the code for `(table row, scalars row, first block, last block)` of one tensor."""
    walk = Walk(builder, program, *args[:2])
    blocks, places = _BlockUpdates(program, walk), _bands if program.banded else _parts_of_rows
    with places(walk, Lanes(builder, args[2]), Lanes(builder, args[3])) as place:
        blocks.update(place)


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
