"""Explicit vectors for LLVM, with Python's operators.

Kernels spell their vectors out because Numba widens integers to 64 bits and LLVM vectorises the
block reductions only now and then: left to them, the 8-bit step is less than half as fast. LLVM
maps these vectors onto whatever the processor has. No fast-math flag is ever set.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
_BYTES = {I8: 1, I16: 2, I32: 4, I64: 8, F32: 4, F64: 8}
_SUFFIXES = {I8: "i8", I16: "i16", I32: "i32", I64: "i64", F32: "f32", F64: "f64"}


def _arithmetic(integer: str, real: str = "") -> tuple[Callable[..., Lanes], Callable[..., Lanes]]:
    def forward(a: Lanes, b: Any) -> Lanes:
        a, b = a.matched(b)
        return a.new(getattr(a.builder, real if a.is_float else integer)(a.value, b.value))

    return forward, lambda a, b: forward(*reversed(a.matched(b)))


def _comparison(op: str) -> Callable[..., Any]:
    def compare(a: Lanes, b: Any) -> Lanes:
        a, b = a.matched(b)
        real = a.builder.fcmp_unordered if op == "!=" else a.builder.fcmp_ordered
        return a.new((real if a.is_float else a.builder.icmp_signed)(op, a.value, b.value))

    return compare


class Lanes:
    """An LLVM vector, or a scalar that is broadcast when combined with one. Integers are signed."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value
        vector = isinstance(value.type, ir.VectorType)
        self.count: int = value.type.count if vector else 0
        self.element = value.type.element if vector else value.type
        self.is_float = self.element in (F32, F64)

    def new(self, value: Any) -> Lanes:
        return Lanes(self.builder, value)

    def _type(self, element: Any) -> Any:
        return ir.VectorType(element, self.count) if self.count else element

    def spread(self, count: int) -> Lanes:
        if self.count or not count:
            return self
        blank = ir.VectorType(self.element, count)(ir.Undefined)
        first = self.builder.insert_element(blank, self.value, I32(0))
        return self.new(self.builder.shuffle_vector(first, blank, ir.VectorType(I32, count)(None)))

    def matched(self, other: Any) -> tuple[Lanes, Lanes]:
        if not isinstance(other, Lanes):
            other = self.new(self.element(float(other) if self.is_float else other))
        return self.spread(other.count), other.spread(self.count)

    __add__, __radd__ = _arithmetic("add", "fadd")
    __sub__, __rsub__ = _arithmetic("sub", "fsub")
    __mul__, __rmul__ = _arithmetic("mul", "fmul")
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv")
    __floordiv__ = _arithmetic("sdiv")[0]
    __and__, __rand__ = _arithmetic("and_")
    __or__, __ror__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")[0]
    __lshift__ = _arithmetic("shl")[0]
    __rshift__ = _arithmetic("ashr")[0]
    shift_unsigned = _arithmetic("lshr")[0]
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__: Any = _comparison("==")
    __ne__: Any = _comparison("!=")

    def __neg__(self) -> Lanes:
        return self.new(self.builder.fneg(self.value)) if self.is_float else 0 - self

    def _suffix(self) -> str:
        return (f"v{self.count}" if self.count else "") + _SUFFIXES[self.element]

    def call(self, intrinsic: str, *others: Any) -> Lanes:
        """An elementwise LLVM intrinsic, such as "sqrt" or "smax"."""
        args = self.matched(*others) if others else (self,)
        name = f"llvm.{intrinsic}.{args[0]._suffix()}"
        return self.new(_call(self.builder, name, args[0].value.type, [a.value for a in args]))

    def reduce(self, how: str) -> Lanes:
        name = f"llvm.vector.reduce.{how}.{self._suffix()}"
        return self.new(_call(self.builder, name, self.element, [self.value]))

    def fold(self, join: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
        """Join the lanes pairwise, down to a scalar."""
        if self.count == 1:
            return self.new(self.builder.extract_element(self.value, I32(0)))
        return join(*self.pieces(2)).fold(join)

    def picked(self, lanes: Iterable[int]) -> Lanes:
        order = list(lanes)
        mask = ir.VectorType(I32, len(order))(order)
        return self.new(self.builder.shuffle_vector(self.value, self.value, mask))

    def joined(self, other: Lanes) -> Lanes:
        order = ir.VectorType(I32, 2 * self.count)(list(range(2 * self.count)))
        return self.new(self.builder.shuffle_vector(self.value, other.value, order))

    def regrouped(self, element: Any) -> Lanes:
        """The same bytes, as lanes of another type."""
        count = self.count * _BYTES[self.element] // _BYTES[element]
        return self.new(self.builder.bitcast(self.value, ir.VectorType(element, count)))

    def pieces(self, number: int) -> list[Lanes]:
        size = self.count // number
        return [self.picked(range(start, start + size)) for start in range(0, self.count, size)]

    def reaches(self, limit: int) -> Lanes:
        """Whether any lane, as an unsigned number, is at least `limit`."""
        flags = self.builder.icmp_unsigned(">=", self.value, self.matched(limit)[1].value)
        return self.new(self.builder.bitcast(flags, ir.IntType(self.count))) != 0

    def in_register(self, how: str) -> Lanes:
        """Lanes of 32 bits, joined by an intrinsic until they fit into one register."""
        if self.count <= (16 if has_feature("avx512f") else 8):
            return self
        first, second = self.pieces(2)
        return first.call(how, second).in_register(how)

    def looked_up(self, table: Lanes) -> Lanes:
        """For 16 lanes of int32, the entries of a table of 8 that their low three bits choose."""
        if has_feature("avx2"):
            halves = [
                _call(
                    self.builder, "llvm.x86.avx2.permd", half.value.type, [table.value, half.value]
                )
                for half in self.pieces(2)
            ]
            return Lanes.joined(*map(self.new, halves))
        result = table.picked([0] * self.count)
        for entry in range(1, 8):
            result = ((self & 7) == entry).select(table.picked([entry] * self.count), result)
        return result

    def saturated(self, signed: bool) -> Lanes:
        """32 lanes of int32 as bytes, clamped to their range, in an order that `ordered` mends."""
        if not has_feature("avx2"):
            low = -128 if signed else 0
            return self.call("smax", low).call("smin", low + 255).convert("trunc", I8)
        # These interleave their arguments. LLVM would undo that after each, and not only once.
        a, b, c, d = (piece.value for piece in self.pieces(4))
        words = [
            _call(self.builder, "llvm.x86.avx2.packssdw", ir.VectorType(I16, 16), pair)
            for pair in ([a, b], [c, d])
        ]
        name = "llvm.x86.avx2.packsswb" if signed else "llvm.x86.avx2.packuswb"
        return self.new(_call(self.builder, name, ir.VectorType(I8, 32), words))

    def ordered(self) -> Lanes:
        if not has_feature("avx2"):
            return self
        return self.picked(4 * four + k for four in (0, 4, 1, 5, 2, 6, 3, 7) for k in range(4))

    def select(self, yes: Any, no: Any) -> Lanes:
        """`yes` where this condition holds, else `no`. One of them may be a Python number."""
        yes, no = yes.matched(no) if isinstance(yes, Lanes) else reversed(no.matched(yes))
        choices = yes.spread(self.count).value, no.spread(self.count).value
        return self.new(self.builder.select(self.value, *choices))

    def convert(self, instruction: str, element: Any) -> Lanes:
        return self.new(getattr(self.builder, instruction)(self.value, self._type(element)))

    def bits(self) -> Lanes:
        return self.convert("bitcast", I32)

    def as_float(self) -> Lanes:
        return self.convert("bitcast", F32)

    def to_float(self) -> Lanes:
        return self.convert("sitofp", F32)

    def to_int(self) -> Lanes:
        return self.convert("fptosi", I32)


def has_feature(feature: str) -> bool:
    return f"+{feature}" in cpu_target.target_context.codegen().magic_tuple()[2]


def _call(builder: Any, name: str, result: Any, args: list[Any]) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


class Array:
    """Elements of one type in memory."""

    def __init__(self, builder: Any, pointer: Any, element: Any, alignment: int = 0) -> None:
        cast = builder.inttoptr if pointer.type == I64 else builder.bitcast
        self.builder, self.element, self.itemsize = builder, element, _BYTES[element]
        self.alignment = alignment or self.itemsize
        self.pointer = cast(pointer, element.as_pointer())

    @classmethod
    def on_stack(cls, builder: Any, element: Any, length: int) -> Array:
        with builder.goto_entry_block():
            memory = builder.alloca(element, length)
            memory.align = 64
        return cls(builder, memory, element)

    def at(self, index: Lanes | int) -> Array:
        offset = index.value if isinstance(index, Lanes) else I64(index)
        return Array(
            self.builder, self.builder.gep(self.pointer, [offset]), self.element, self.alignment
        )

    def load(self, index: Lanes | int = 0, count: int = 0) -> Lanes:
        kind = ir.VectorType(self.element, count) if count else self.element
        pointer = self.builder.bitcast(self.at(index).pointer, kind.as_pointer())
        return Lanes(self.builder, self.builder.load(pointer, align=self.alignment))

    def store(self, index: Lanes | int, lanes: Lanes) -> None:
        pointer = self.builder.bitcast(self.at(index).pointer, lanes.value.type.as_pointer())
        self.builder.store(lanes.value, pointer, align=self.alignment)

    def copy_from(self, source: Array, count: Lanes) -> None:
        cgutils.raw_memcpy(self.builder, self.pointer, source.pointer, count.value, self.itemsize)

    def prefetch(self, index: Lanes) -> None:
        """A hint, which may point past the end."""
        address = self.builder.bitcast(self.at(index).pointer, I8.as_pointer())
        _call(self.builder, "llvm.prefetch.p0", ir.VoidType(), [address, I32(0), I32(3), I32(1)])


class Variable:
    """A value that changes from one iteration or branch to the next."""

    def __init__(self, first: Lanes) -> None:
        self._builder = first.builder
        self._memory = cgutils.alloca_once(first.builder, first.value.type)
        self.set(first)

    def get(self) -> Lanes:
        return Lanes(self._builder, self._builder.load(self._memory))

    def set(self, lanes: Lanes) -> None:
        self._builder.store(lanes.value, self._memory)


def constant(builder: Any, element: Any, value: float | list[int], count: int = 0) -> Lanes:
    if isinstance(value, list):
        return Lanes(builder, ir.VectorType(element, len(value))(value))
    return Lanes(builder, element(value)).spread(count)


@contextmanager
def loop(stop: Lanes, step: Lanes | int = 1, start: Lanes | None = None) -> Iterator[Lanes]:
    first = I64(0) if start is None else start.value
    stride = step.value if isinstance(step, Lanes) else I64(step)
    with cgutils.for_range_slice(stop.builder, first, stop.value, stride) as (index, _):
        yield stop.new(index)


def branch(condition: Lanes, body: Callable[[bool], None]) -> None:
    """Write `body(True)` for where the condition holds, and `body(False)` for where not."""
    with condition.builder.if_else(condition.value) as arms:
        for arm, holds in zip(arms, (True, False), strict=True):
            with arm:
                body(holds)


class Extreme:
    """The running "umin" or "umax" of vectors like `first`."""

    def __init__(self, how: str, first: Lanes) -> None:
        start = constant(first.builder, first.element, -(how == "umin"), first.count)
        self._how, self._lanes = how, Variable(start)

    def add(self, lanes: Lanes) -> None:
        self._lanes.set(self.lanes().call(self._how, lanes))

    def lanes(self) -> Lanes:
        return self._lanes.get()

    def result(self) -> Lanes:
        return self.lanes().reduce(self._how)
