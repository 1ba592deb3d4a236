"""Emit the code that evaluates a program on one tensor's blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from operator import or_
from typing import Any

from ..expr import ARITHMETIC, Expr, in_order
from ..ops import RCBRT_BITS
from ..program import HEADER, Program
from .lanes import F32, F64, I64, Array, Extreme, Lanes, constant, loop
from .streams import NARROW, WIDE, BlockPlace, CodeStream, stream_for

_OPERATIONS: dict[str, Callable[..., Lanes]] = {
    **ARITHMETIC,
    "where": Lanes.select,
    "abs": lambda x: x.call("fabs"),
    "sqrt": lambda x: x.call("sqrt"),
    "rough_rcbrt": lambda x: (RCBRT_BITS - (x.bits().to_float() * (1 / 3)).to_int()).as_float(),
    "**": lambda x, y: x.call("pow", y),
}


class Walk:
    """Emits the loop over one tensor: its row of the table, its streams and the program."""

    def __init__(self, builder: Any, program: Program, row: Any, scalars: Any) -> None:
        table, numbers = Array(builder, row, I64), Array(builder, scalars, F64)
        self.header = {name: table.load(index) for index, name in enumerate(HEADER)}
        self.addresses = (table.load(index).value for index in range(len(HEADER), program.width))
        self.streams = {item: stream_for(builder, item, self.addresses) for item in program.inputs}
        self._builder, self._program, self._read = builder, program, program.read()
        self._known: dict[Any, Lanes] = {n: numbers.load(i) for i, n in enumerate(program.scalars)}
        self._nodes = in_order(program.results)
        self._evaluate([node for node in self._nodes if node.uniform], self._known)

    def open(self, place: BlockPlace) -> Lanes | None:
        """Open a block. Returns whether it is special, unless no block can be."""
        for stream in self.streams.values():
            stream.open(place)
        guarded = any(node.op == "if_large" for node in self._nodes)
        watched = [
            stream
            for item, stream in self.streams.items()
            if item in self._read
            and (isinstance(stream, CodeStream) or (guarded and item.name == ".grad"))
        ]
        if not watched:
            return None
        firsts = [stream.rarity(constant(self._builder, I64, 0)) for stream in watched]
        peaks = [(Extreme("umax", lanes), limit) for lanes, limit in firsts]
        with loop(place.length, WIDE) as i:
            for stream, (peak, _) in zip(watched, peaks, strict=True):
                peak.add(stream.rarity(i)[0])
        return reduce(or_, (peak.lanes().reaches(limit) for peak, limit in peaks))

    def visit(self, place: BlockPlace, body: Callable[[Lanes, list[Lanes]], None]) -> None:
        """Open a block, and give `body` each index with its `results`."""
        special = self.open(place) is not None
        with loop(place.length, NARROW) as i:
            body(i, self.results(i, special))

    def results(
        self,
        i: Lanes,
        special: bool,
        wanted: Iterable[Expr] | None = None,
        given: Mapping[int, Lanes] | None = None,
    ) -> list[Lanes]:
        """For the `NARROW` elements of the open block from `i` on. By default, the program's.

        `given` has values, by their nodes' ids, that are not to be computed again.
        """
        wanted = list(self._program.results if wanted is None else wanted)
        known = {**self._known, **(given or {})}
        nodes = in_order(wanted, known)
        for item in self._program.read(nodes):
            known[item.name] = self.streams[item].load(i, special)
        self._evaluate(nodes, known, special)
        return [_narrowed(known[id(result)]).spread(NARROW) for result in wanted]

    def _evaluate(self, nodes: list[Expr], known: dict[Any, Lanes], special: bool = False) -> None:
        for node in nodes:
            if node.op == "input":
                value = known[node.args[0]]
            elif node.op == "constant":
                value = constant(self._builder, F64, node.args[0])
            elif node.op == "if_large":
                value = known[id(node.args[0 if special else 1])]
            else:
                args = [known[id(arg)] for arg in node.args]
                value = _OPERATIONS[node.op](*(args if node.uniform else map(_narrowed, args)))
            known[id(node)] = value


def _narrowed(lanes: Lanes) -> Lanes:
    return lanes.convert("fptrunc", F32) if lanes.element == F64 else lanes
