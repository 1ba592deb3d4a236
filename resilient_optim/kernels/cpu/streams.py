"""Emit the code that reads and writes a CPU kernel's inputs, a block at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ...schema.slots import BLOCK
from ..codecs import CODES, SPIKE_BITS
from ..program import MASTER_CODECS, Input
from . import codecs
from .block_codes import BLOCK_CODES
from .lanes import F32, I8, I16, I32, I64, Array, Lanes, Variable, constant, loop

WIDE = 32
"""Lanes in the loops over codes: a whole register of bytes."""
NARROW = 16
"""Lanes in the rule's loop: one cache line of float32."""
PREFETCH = 2 * BLOCK
"""Elements to fetch ahead, so that memory is busy while a block is being encoded."""

_DENSE: dict[str, tuple[Any, Callable[..., Lanes], Callable[..., Lanes]]] = {
    "float32": (F32, lambda lanes: lanes, lambda lanes, noise: lanes),
    "bfloat16": (I16, codecs.load_bfloat16, codecs.store_bfloat16),
    "float16": (I16, codecs.load_float16, codecs.store_float16),
}


class BlockPlace(NamedTuple):
    """Where a block lies in a matrix of `columns` columns."""

    line: Lanes
    column: Lanes
    columns: Lanes
    size: Lanes
    length: Lanes
    """`size`, rounded up to whole vectors."""
    band: tuple[Lanes, Lanes] | None = None
    """Of a block that is several rows: its number, and the elements in a whole one."""

    @classmethod
    def of(cls, line: Lanes, column: Lanes, columns: Lanes) -> BlockPlace:
        count = (columns - column).call("smin", BLOCK)
        return cls(line, column, columns, count, (count + (WIDE - 1)) & -WIDE)

    @classmethod
    def of_band(cls, number: Lanes, height: Lanes, rows: Lanes, columns: Lanes) -> BlockPlace:
        line = number * height
        count = (rows - line).call("smin", height) * columns
        length = (count + (WIDE - 1)) & -WIDE
        return cls(line, line * 0, columns, count, length, (number, height * columns))

    @property
    def number(self) -> Lanes:
        if self.band:
            return self.band[0]
        shift = BLOCK.bit_length() - 1
        return self.line * ((self.columns + (BLOCK - 1)) >> shift) + (self.column >> shift)

    @contextmanager
    def rows(self) -> Iterator[tuple[Lanes, Lanes]]:
        """A loop over a band's rows, with the number of each and its index in the block."""
        line = Variable(self.line)
        with loop(self.size, self.columns) as i:
            yield line.get(), i
            line.set(line.get() + 1)

    @property
    def start(self) -> Lanes:
        return self.line * self.columns + self.column


class Stream:
    """An array of floats. A block that does not fill its last vector is worked on in a copy."""

    def __init__(self, builder: Any, codec: str, addresses: Iterator[Any]) -> None:
        self.codec, self.builder = codec, builder
        self.whole = Array(builder, next(addresses), _DENSE[codec][0] if codec in _DENSE else I8)
        self.spare = Array.on_stack(builder, self.whole.element, BLOCK)

    def begin_bands(self, columns: Lanes) -> None:
        """Called before the first block, if blocks are bands."""

    def open(self, place: BlockPlace) -> None:
        self._open(place.start, place.size, place.length)

    def _open(self, start: Lanes, count: Lanes, length: Lanes, lanes: int = WIDE) -> None:
        self.memory, self.count, self.ragged = self.whole.at(start), count, (count != length).value
        with self.builder.if_then(self.ragged, likely=False):
            self.spare.store(length - lanes, constant(self.builder, self.spare.element, 0, lanes))
            self.spare.copy_from(self.memory, count)
        pointer = self.builder.select(self.ragged, self.spare.pointer, self.memory.pointer)
        self.data = Array(self.builder, pointer, self.whole.element)

    def load(self, i: Lanes, special: bool) -> Lanes:
        self.memory.prefetch(i + PREFETCH)
        return _DENSE[self.codec][1](self.data.load(i, NARROW))

    def store(self, i: Lanes, values: Lanes, noise: Lanes) -> None:
        self.data.store(i, _DENSE[self.codec][2](values, noise))

    def rarity(self, i: Lanes) -> tuple[Lanes, int]:
        """Unsigned numbers for `WIDE` elements, and from which on they make the block special.

        For floats, that is where they may be spikes.
        """
        raw = self.data.load(i, WIDE)
        if self.codec == "float32":
            return (raw.bits() + raw.bits()).in_register("umax"), SPIKE_BITS << 1
        return raw + raw, SPIKE_BITS >> 15 if self.codec == "bfloat16" else 0x7C00 << 1

    def close(self) -> None:
        with self.builder.if_then(self.ragged, likely=False):
            self.memory.copy_from(self.spare, self.count)


class _MasterStream(Stream):
    def __init__(self, builder: Any, codec: str, addresses: Iterator[Any]) -> None:
        self.dtype, _, bits = codec.partition("+")
        super().__init__(builder, self.dtype, addresses)
        self.codec = codec
        self.rest = Stream(builder, "bfloat16" if bits == "16" else "", addresses)

    def open(self, place: BlockPlace) -> None:
        super().open(place)
        self.rest.open(place)

    def load(self, i: Lanes, special: bool) -> Lanes:
        for stream in self, self.rest:
            stream.memory.prefetch(i + PREFETCH)
        parts = self.data.load(i, NARROW), self.rest.data.load(i, NARROW)
        return codecs.load_master(self.dtype, *parts)

    def store(self, i: Lanes, values: Lanes, noise: Lanes) -> None:
        weight, rest = codecs.store_master(self.dtype, self.rest.whole.element, values, noise)
        self.data.store(i, weight)
        self.rest.data.store(i, rest)

    def close(self) -> None:
        super().close()
        self.rest.close()


class _ColumnStream(Stream):
    def begin_bands(self, columns: Lanes) -> None:
        with loop(constant(self.builder, I64, BLOCK)) as i:
            self.spare.store(i, self.whole.load(i - i // columns * columns))

    def open(self, place: BlockPlace) -> None:
        if place.band:
            self.data = self.spare
        else:
            self._open(place.column, place.size, place.length)

    def load(self, i: Lanes, special: bool) -> Lanes:
        return self.data.load(i, NARROW)


class _RowStream(Stream):
    def open(self, place: BlockPlace) -> None:
        self.value = None if place.band else self.whole.load(place.line)
        if place.band:
            self.data = Array.on_stack(self.builder, F32, BLOCK + WIDE)
            self.data.store(place.length - WIDE, constant(self.builder, F32, 1.0, WIDE))
            with place.rows() as (line, first), loop(place.columns, NARROW) as i:
                self.data.store(first + i, self.whole.load(line).spread(NARROW))

    def load(self, i: Lanes, special: bool) -> Lanes:
        return self.data.load(i, NARROW) if self.value is None else self.value


class _NumberStream(_RowStream):
    def open(self, place: BlockPlace) -> None:
        self.value = self.whole.load()


class CodeStream(Stream):
    """Codes and scales. New values wait in a buffer, to be encoded once their block is complete."""

    def __init__(self, builder: Any, codec: str, addresses: Iterator[Any]) -> None:
        super().__init__(builder, codec, addresses)
        self.code, self.all_scales = BLOCK_CODES[codec], Array(builder, next(addresses), I32)
        self.values = Array.on_stack(builder, I32, BLOCK + WIDE)

    def open(self, place: BlockPlace) -> None:
        self.place, code = place, CODES[self.codec]
        self._open_codes(place)
        self.scales = self.all_scales.at(place.number * code.scales_per_block)
        self.decode = self.code.decoder(self.scales)
        for ahead in range(PREFETCH, PREFETCH + BLOCK // code.per_byte, 64):
            self.memory.prefetch(constant(self.builder, I64, ahead))

    def _open_codes(self, place: BlockPlace) -> None:
        super().open(place)

    def rarity(self, i: Lanes) -> tuple[Lanes, int]:
        return self.code.rarity(self.data.load(i, WIDE)), self.code.rare_from

    def load(self, i: Lanes, special: bool) -> Lanes:
        codes = self.data.load(i, NARROW).convert(self.code.widening, I32)
        return self.decode(codes, special).as_float()

    def store(self, i: Lanes, values: Lanes, noise: Lanes) -> None:
        self.values.store(i, values.bits())

    def put(self, i: Lanes, codes: Lanes) -> None:
        """Write `WIDE` codes."""
        self.data.store(i, codes)


class _NibbleStream(CodeStream):
    """Two codes to a byte."""

    def _open_codes(self, place: BlockPlace) -> None:
        if place.band:
            start = place.band[0] * ((place.band[1] + 1) >> 1)
        else:
            start = place.line * ((place.columns + 1) >> 1) + (place.column >> 1)
        self._open(start, (place.size + 1) >> 1, place.length >> 1, WIDE // 2)

    def rarity(self, i: Lanes) -> tuple[Lanes, int]:
        pairs = self.data.load(i >> 1, WIDE // 2)
        low, high = map(self.code.rarity, (pairs & 15, pairs.shift_unsigned(4)))
        return low.call("umax", high), self.code.rare_from

    def load(self, i: Lanes, special: bool) -> Lanes:
        words = Array(self.builder, self.data.at(i >> 1).pointer, I32, alignment=1)
        halves = (words.load(half).spread(NARROW // 2) for half in range(2))
        shifts = constant(self.builder, I32, [4 * (k % 8) for k in range(NARROW)])
        return self.decode(Lanes.joined(*halves).shift_unsigned(shifts) & 15, special).as_float()

    def put(self, i: Lanes, codes: Lanes) -> None:
        pairs = codes.regrouped(I16)
        self.data.store(i >> 1, (pairs | pairs.shift_unsigned(4)).convert("trunc", I8))

    def close(self) -> None:
        with self.builder.if_then(((self.place.size & 1) != 0).value, likely=False):
            self.data.store(self.count - 1, self.data.load(self.count - 1) & 15)
        super().close()


class _BitStream(Stream):
    """One bit for each element, least significant first. Every row starts on a new byte."""

    def open(self, place: BlockPlace) -> None:
        self.place = place
        start = place.line * ((place.columns + 7) >> 3) + (place.column >> 3)
        count = (place.size + 7) >> 3
        if place.band:
            count = self._has_gaps().select(0, count)
        self._open(start, count, constant(self.builder, I64, BLOCK // 8))
        for byte, word, shift, _ in self._loose_bytes():
            bits = byte.load().convert("zext", I16) << shift
            word.store(0, word.load() | bits)

    def _has_gaps(self) -> Lanes:
        return (self.place.columns & 7) != 0

    def _loose_bytes(self) -> Iterator[tuple[Array, Array, Lanes, Lanes]]:
        """Where a band's rows leave bytes part empty, a loop over its bytes.

        With each come the word of the copy that has its bits, their position, and their number.
        """
        place = self.place
        if not place.band:
            return
        with (
            self.builder.if_then(self._has_gaps().value),
            place.rows() as (line, first),
            loop(place.columns, 8) as i,
        ):
            byte = self.whole.at(line * ((place.columns + 7) >> 3) + (i >> 3))
            shift, count = (first + i) & 7, (place.columns - i).call("smin", 8)
            word = self._word(first + i)
            yield byte, word, shift.convert("trunc", I16), count.convert("trunc", I16)

    def _word(self, i: Lanes) -> Array:
        pair = self.data.at(i >> 3)
        return Array(self.builder, pair.pointer, I16, alignment=1)

    def load(self, i: Lanes, special: bool) -> Lanes:
        masks = constant(self.builder, I32, [1 << k for k in range(NARROW)])
        chosen = (self._word(i).load().convert("zext", I32) & masks) != 0
        return chosen.select(constant(self.builder, F32, 1.0), 0.0)

    def store(self, i: Lanes, values: Lanes, noise: Lanes) -> None:
        self._word(i).store(0, i.new(self.builder.bitcast((values != 0).value, I16)))

    def close(self) -> None:
        for byte, word, shift, count in self._loose_bytes():
            mask = (constant(self.builder, I16, 1) << count) - 1
            byte.store(0, (word.load().shift_unsigned(shift) & mask).convert("trunc", I8))
        unused = (-self.place.size & 7).convert("trunc", I8)
        last = self.data.at((self.place.size - 1) >> 3)
        last.store(0, (last.load() << unused).shift_unsigned(unused))
        super().close()


_STREAMS = {
    "rows": _RowStream,
    "columns": _ColumnStream,
    "nothing": _NumberStream,
    "bits": _BitStream,
    **dict.fromkeys(MASTER_CODECS, _MasterStream),
    **{name: CodeStream if code.per_byte == 1 else _NibbleStream for name, code in CODES.items()},
}


def stream_for(builder: Any, item: Input, addresses: Iterator[Any]) -> Stream:
    kind = _STREAMS.get(item.along) or _STREAMS.get(item.codec, Stream)
    return kind(builder, item.codec, addresses)
