"""The one loop behind every fused CPU kernel: decode a block, apply the rule, encode it.

A tensor is described by a row of int64: `HEADER`, then the addresses of the gradient, the states'
parts, the weight and the tensor operands, in that order. Its scalars are a row of float64.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from ...schema.slots import BLOCK
from ..expr import Expr, in_order
from ..noise import INDEX_STRIDE, MULTIPLIER, WORD_STRIDE
from ..program import Program
from . import codecs
from .codecs import WIDE, Block
from .lanes import F32, F64, I8, I16, I32, I64, Array, Lanes, Variable, constant, loop

HEADER = ("begin", "end", "columns", "seed", "offset")
NARROW = 16
"""Lanes in the rule's loop: one cache line of float32."""
PREFETCH = 2 * BLOCK
"""Elements to fetch ahead, so that memory is busy while a block is being encoded."""

DENSE_CODECS: dict[str, tuple[Any, Callable[..., Lanes], Callable[..., Lanes]]] = {
    "float32": (F32, lambda lanes: lanes, lambda lanes, noise: lanes),
    "bfloat16": (I16, codecs.load_bfloat16, codecs.store_bfloat16),
    "float16": (I16, codecs.load_float16, codecs.store_float16),
}
BLOCK_CODECS: dict[str, tuple[int, Callable[..., None], Callable[..., None]]] = {
    "signed": (1, codecs.decode_signed, codecs.encode_signed),
    "positive": (2, codecs.decode_positive, codecs.encode_positive),
}

_OPERATIONS: dict[str, Callable[..., Lanes]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    "&": operator.and_,
    "|": operator.or_,
    "neg": operator.neg,
    "where": Lanes.select,
    "abs": lambda x: x.call("fabs"),
    "sqrt": lambda x: x.call("sqrt"),
    "cbrt": lambda x: x.call("pow", 1 / 3),
    "**": lambda x, y: x.call("pow", y),
}


class _Stream:
    """One array that the loop walks through, with its scales if it is in 8 bits."""

    def __init__(self, builder: Any, codec: str, address: Callable[[], Any]) -> None:
        self.codec, self.builder = codec, builder
        self.blockwise = codec in BLOCK_CODECS
        self.whole = Array(builder, address(), I8 if self.blockwise else DENSE_CODECS[codec][0])
        self.spare = Array.on_stack(builder, self.whole.element, BLOCK)
        if self.blockwise:
            self.scales = Array(builder, address(), I32)
            self.values = Array.on_stack(builder, I32, BLOCK + WIDE)

    def open(self, at: Lanes, number: Lanes, count: Lanes, length: Lanes) -> None:
        """Start on a block. One that does not fill its last vector is worked on in a copy."""
        self.home, self.ragged = self.whole.at(at), (count != length).value
        with self.builder.if_then(self.ragged, likely=False):
            self.spare.store(length - WIDE, constant(self.builder, self.spare.element, 0, WIDE))
            self.spare.copy_from(self.home, count)
        pointer = self.builder.select(self.ragged, self.spare.pointer, self.home.pointer)
        self.data = Array(self.builder, pointer, self.whole.element)
        if self.blockwise:
            scales, decode, _ = BLOCK_CODECS[self.codec]
            self.block = Block(self.data, self.scales.at(number * scales), self.values, length)
            decode(self.block)

    def load(self, i: Lanes) -> Lanes:
        self.home.prefetch(i + PREFETCH)
        if self.blockwise:
            return self.values.load(i, NARROW).as_float()
        return DENSE_CODECS[self.codec][1](self.data.load(i, NARROW))

    def store(self, i: Lanes, values: Lanes, noise: Lanes) -> None:
        if self.blockwise:
            self.values.store(i, values.bits())
        else:
            self.data.store(i, DENSE_CODECS[self.codec][2](values, noise))

    def close(self, count: Lanes, noise: codecs.Noise) -> None:
        if self.blockwise:
            # Padding repeats a real value, so that it has no say in the scales.
            self.values.store(count, self.values.load().spread(WIDE))
            BLOCK_CODECS[self.codec][2](self.block, noise)
        with self.builder.if_then(self.ragged, likely=False):
            self.home.copy_from(self.spare, count)


def _evaluate(builder: Any, nodes: list[Expr], known: dict[Any, Lanes]) -> None:
    """Add each node's value to `known`, which starts with the inputs, by name."""
    for node in nodes:
        if node.op == "input":
            value = known[node.args[0]]
        elif node.op == "constant":
            value = constant(builder, F64, node.args[0])
        else:
            args = [known[id(arg)] for arg in node.args]
            value = _OPERATIONS[node.op](*(args if node.uniform else map(_narrowed, args)))
        known[id(node)] = value


def _narrowed(lanes: Lanes) -> Lanes:
    return lanes.convert("fptrunc", F32) if lanes.element == F64 else lanes


def _hash(start: Lanes, i: Lanes, word: int) -> Lanes:
    """As `kernels.noise`, for `NARROW` elements from the index `i` of a block on."""
    steps = [(k * INDEX_STRIDE + word * WORD_STRIDE) % 2**32 for k in range(NARROW)]
    x = (start + i.convert("trunc", I32) * INDEX_STRIDE) + constant(i.builder, I32, steps)
    return (x ^ x.shift_unsigned(16)) * MULTIPLIER


def _half(word: Lanes, lane: int) -> Lanes:
    return word & 0xFFFF if lane % 2 else word.shift_unsigned(16)


def table_width(program: Program) -> int:
    return len(HEADER) + sum(1 + (i.codec in BLOCK_CODECS) for i in program.inputs)


def write_blocks(builder: Any, program: Program, args: list[Any]) -> None:
    """Write the code for `(table row, scalars row, first block, last block)` of one tensor."""
    row, scalars = Array(builder, args[0], I64), Array(builder, args[1], F64)
    first, last = Lanes(builder, args[2]), Lanes(builder, args[3])
    columns, seed, offset = (row.load(HEADER.index(name)) for name in HEADER[2:])
    addresses = iter(range(len(HEADER), table_width(program)))
    streams = {
        item: _Stream(builder, item.codec, lambda: row.load(next(addresses)).value)
        for item in program.inputs
    }
    written = [streams[item] for item in program.written]
    words = [Array.on_stack(builder, I32, BLOCK) for _ in written[::2]]

    nodes = in_order(program.results)
    known: dict[Any, Lanes] = {name: scalars.load(i) for i, name in enumerate(program.scalars)}
    _evaluate(builder, [node for node in nodes if node.uniform], known)

    per_row = (columns + (BLOCK - 1)) // BLOCK
    line = Variable(first // per_row)
    column = Variable((first - line.get() * per_row) * BLOCK)
    with loop(last, start=first) as number:
        count = (columns - column.get()).call("smin", BLOCK)
        length = (count + (WIDE - 1)) & -WIDE
        at = line.get() * columns + column.get()
        start = (seed + (offset + at) * INDEX_STRIDE).convert("trunc", I32)
        for item, stream in streams.items():
            if item.along == "rows":
                known[item.name] = stream.whole.load(line.get())
            else:
                stream.open(column.get() if item.along == "columns" else at, number, count, length)

        with loop(length, NARROW) as i:
            known.update({k.name: s.load(i) for k, s in streams.items() if k.along != "rows"})
            _evaluate(builder, [node for node in nodes if not node.uniform], known)
            hashes = [_hash(start, i, word) for word in range(len(words))]
            for lane, (stream, result) in enumerate(zip(written, program.results, strict=True)):
                values = _narrowed(known[id(result)]).spread(NARROW)
                stream.store(i, values, _half(hashes[lane // 2], lane))
                if stream.blockwise:
                    words[lane // 2].store(i, hashes[lane // 2])

        for lane, stream in enumerate(written):
            stream.close(count, lambda i, lane=lane: _half(words[lane // 2].load(i, WIDE), lane))  # type: ignore[misc]
        wraps = column.get() + BLOCK >= columns
        line.set(wraps.select(line.get() + 1, line.get()))
        column.set(wraps.select(0, column.get() + BLOCK))
