"""Emit the code that reads and writes a CPU kernel's inputs by block, and evaluates a program."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

from ...schema.slots import BLOCK
from ..codecs import CODES, POSITIVE, POSITIVE4
from ..expr import ARITHMETIC, Expr, in_order
from ..ops import RCBRT_BITS
from ..program import HEADER, MASTER_CODECS, Program
from . import codecs
from .codecs import WIDE, CodeBlock
from .lanes import F32, F64, I8, I16, I32, I64, Array, Lanes, Variable, branch, constant, loop

NARROW = 16
"""Lanes in the rule's loop: one cache line of float32."""
PREFETCH = 2 * BLOCK
"""Elements to fetch ahead, so that memory is busy while a block is being encoded."""

_DENSE: dict[str, tuple[Any, Callable[..., Lanes], Callable[..., Lanes]]] = {
    "float32": (F32, lambda lanes: lanes, lambda lanes, noise: lanes),
    "bfloat16": (I16, codecs.load_bfloat16, codecs.store_bfloat16),
    "float16": (I16, codecs.load_float16, codecs.store_float16),
}
_BLOCKWISE: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "signed": (codecs.decode_signed, codecs.encode_signed),
    "signed4": (codecs.decode_signed4, codecs.encode_signed4),
    **{
        name: (partial(codecs.decode_positive, levels), partial(codecs.encode_positive, levels))
        for name, levels in (("positive", POSITIVE), ("positive4", POSITIVE4))
    },
}
_OPERATIONS: dict[str, Callable[..., Lanes]] = {
    **ARITHMETIC,
    "where": Lanes.select,
    "abs": lambda x: x.call("fabs"),
    "sqrt": lambda x: x.call("sqrt"),
    "rough_rcbrt": lambda x: (RCBRT_BITS - (x.bits().to_float() * (1 / 3)).to_int()).as_float(),
    "**": lambda x, y: x.call("pow", y),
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

    def prepare_close(self, noise: codecs.Noise) -> None:
        """Called for every stream before any `close`, so that their latencies overlap."""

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


class _CodeStream(Stream):
    """Codes and scales, which are encoded from a buffer once a block is complete."""

    def __init__(self, builder: Any, codec: str, addresses: Iterator[Any]) -> None:
        super().__init__(builder, codec, addresses)
        self.scales = Array(builder, next(addresses), I32)
        self.values = Array.on_stack(builder, I32, BLOCK + WIDE)

    def open(self, place: BlockPlace) -> None:
        self.elements, code = place.size, CODES[self.codec]
        self.codes = self._open_codes(place)
        scales = self.scales.at(place.number * code.scales_per_block)
        self.block = CodeBlock(self.codes, scales, self.values, place.length)
        self.special, self.decode = _BLOCKWISE[self.codec][0](self.block)
        for ahead in range(PREFETCH, PREFETCH + BLOCK // code.per_byte, 64):
            self.memory.prefetch(constant(self.builder, I64, ahead))

    def _open_codes(self, place: BlockPlace) -> Array:
        super().open(place)
        return self.data

    def load(self, i: Lanes, special: bool) -> Lanes:
        return self.decode(self.codes.load(i, NARROW), special).as_float()

    def store(self, i: Lanes, values: Lanes, noise: Lanes) -> None:
        self.values.store(i, values.bits())

    def prepare_close(self, noise: codecs.Noise) -> None:
        # Padding repeats a real value, so that it does not affect the scales.
        self.values.store(self.elements, self.values.load().spread(WIDE))
        self.encode = _BLOCKWISE[self.codec][1](self.block, noise)

    def close(self) -> None:
        self.encode()
        super().close()


class _NibbleStream(_CodeStream):
    """Two codes to a byte. They are worked on in a copy that has a byte for each."""

    def _open_codes(self, place: BlockPlace) -> Array:
        if place.band:
            start = place.band[0] * ((place.band[1] + 1) >> 1)
        else:
            start = place.line * ((place.columns + 1) >> 1) + (place.column >> 1)
        self.bytes = place.length >> 1
        self._open(start, (place.size + 1) >> 1, self.bytes, WIDE // 2)
        self.pairs = Array.on_stack(self.builder, I16, BLOCK)
        with loop(self.bytes, WIDE // 2) as i:
            pairs = self.data.load(i, WIDE // 2).convert("zext", I16)
            self.pairs.store(i, (pairs | (pairs << 4)) & 0x0F0F)
        return Array(self.builder, self.pairs.pointer, I8)

    def close(self) -> None:
        self.encode()
        with self.builder.if_then(((self.elements & 1) != 0).value, likely=False):
            self.codes.store(self.elements, constant(self.builder, I8, 0))
        with loop(self.bytes, WIDE // 2) as i:
            pairs = self.pairs.load(i, WIDE // 2)
            self.data.store(i, (pairs | (pairs >> 4)).convert("trunc", I8))
        Stream.close(self)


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
    **{name: _CodeStream if code.per_byte == 1 else _NibbleStream for name, code in CODES.items()},
}


class Walk:
    """Emits the loop over one tensor: its row of the table, its streams and the program."""

    def __init__(self, builder: Any, program: Program, row: Any, scalars: Any) -> None:
        table, numbers = Array(builder, row, I64), Array(builder, scalars, F64)
        self.header = {name: table.load(index) for index, name in enumerate(HEADER)}
        self.addresses = (table.load(index).value for index in range(len(HEADER), program.width))
        self.streams = {
            item: (_STREAMS.get(item.along) or _STREAMS.get(item.codec, Stream))(
                builder, item.codec, self.addresses
            )
            for item in program.inputs
        }
        self._builder, self._program, self._read = builder, program, program.read()
        self._known: dict[Any, Lanes] = {n: numbers.load(i) for i, n in enumerate(program.scalars)}
        self._nodes = in_order(program.results)
        self._evaluate([node for node in self._nodes if node.uniform])

    def visit(self, place: BlockPlace, body: Callable[[Lanes, list[Lanes]], None]) -> None:
        """Open a block, and give `body` each index with the `NARROW` results from there on."""

        def walk(special: bool) -> None:
            with loop(place.length, NARROW) as i:
                body(i, self._results(i, special))

        for stream in self.streams.values():
            stream.open(place)
        streams = (self.streams[item] for item in self._read)
        if flags := [stream.special for stream in streams if isinstance(stream, _CodeStream)]:
            branch(reduce(or_, flags), walk)
        else:
            walk(False)

    def _results(self, i: Lanes, special: bool) -> list[Lanes]:
        self._known.update({item.name: self.streams[item].load(i, special) for item in self._read})
        self._evaluate([node for node in self._nodes if not node.uniform])
        return [_narrowed(self._known[id(r)]).spread(NARROW) for r in self._program.results]

    def _evaluate(self, nodes: list[Expr]) -> None:
        for node in nodes:
            if node.op == "input":
                value = self._known[node.args[0]]
            elif node.op == "constant":
                value = constant(self._builder, F64, node.args[0])
            else:
                args = [self._known[id(arg)] for arg in node.args]
                value = _OPERATIONS[node.op](*(args if node.uniform else map(_narrowed, args)))
            self._known[id(node)] = value


def _narrowed(lanes: Lanes) -> Lanes:
    return lanes.convert("fptrunc", F32) if lanes.element == F64 else lanes
