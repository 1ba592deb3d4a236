"""A rule, traced for one combination of codecs and operands: what a fused backend compiles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from .codecs import CODES, without_spikes
from .expr import Expr, in_order
from .reduction import How
from .update import COMBINE, apply_rule

DENSE_CODECS = ("float32", "bfloat16", "float16")
MASTER_CODECS = tuple(f"{dtype}+{bits}" for dtype in DENSE_CODECS[1:] for bits in (8, 16))
"""A 16-bit weight, with a remainder of so many bits as a second part."""
CODECS = frozenset((*DENSE_CODECS, *MASTER_CODECS, *CODES, "bits"))

HEADER = ("begin", "end", "rows", "columns", "seed", "offset", "band")
"""A kernel finds each tensor in a row of int64: these, then the address of each part of each input,
then those of a reduction's two outputs. `begin` and `end` number its units of work. `band` is the
elements in a block, where the program is `banded`."""

Kinds = tuple[tuple[str, str | bool | None], ...]
"""Each operand's name, and "scalar", "tensor", an `Outer`'s way of combining, or a constant."""


class Signature(NamedTuple):
    """Everything that a kernel is specialised for. Shapes and scalars are not part of it."""

    rule: Callable[..., Any]
    weight: str
    grad: str
    states: tuple[tuple[str, str], ...] = ()
    """Name and codec."""
    operands: Kinds = ()
    reduces: tuple[How, How] | None = None
    """Over each row and each column. The rule is then a reduction's expression."""
    nearest: bool = False
    """Round to nearest, not stochastically."""
    clips: bool = False
    """Multiply the gradient by a number that is read from the device."""
    banded: bool = False
    """A block is several whole rows, and not a part of one."""


class Input(NamedTuple):
    name: str
    codec: str = "float32"
    along: Literal["elements", "rows", "columns", "nothing"] = "elements"


class Program(NamedTuple):
    """A traced rule with its inputs and outputs."""

    inputs: list[Input]
    """The gradient, the states, the weight, the tensor operands, and the factor that clips."""
    scalars: list[str]
    written: list[Input]
    """The states and the weight. Each one's position is its lane of rounding noise."""
    results: list[Expr]
    """Their new values, or the one value to reduce."""
    reduces: tuple[How, How] | None
    nearest: bool
    banded: bool

    @property
    def width(self) -> int:
        """The length of a row of the table."""
        parts = sum(1 + (item.codec in (*CODES, *MASTER_CODECS)) for item in self.inputs)
        return len(HEADER) + parts + (2 if self.reduces else 0)

    def read(self, nodes: list[Expr] | None = None) -> list[Input]:
        """The inputs among these nodes. By default, those on which a result depends."""
        nodes = in_order(self.results) if nodes is None else nodes
        names = {node.args[0] for node in nodes if node.op == "input"}
        return [item for item in self.inputs if item.name in names]

    def text(self) -> str:
        """Equal for two programs exactly when they compute the same."""
        nodes = in_order(self.results)
        numbers = {id(node): number for number, node in enumerate(nodes)}
        steps = [
            (node.op, *(numbers[id(a)] if isinstance(a, Expr) else a for a in node.args))
            for node in nodes
        ]
        results = [numbers[id(result)] for result in self.results]
        variant = self.reduces, self.nearest, self.banded
        return repr((self.inputs, self.scalars, steps, results, variant))


def trace(signature: Signature) -> Program:
    inputs: list[Input] = []
    scalars: list[str] = []

    def take(item: Input) -> Expr:
        inputs.append(item)
        return Expr.input(item.name, uniform=False)

    grad = take(Input(".grad", signature.grad))
    states = {name: take(Input(name, codec)) for name, codec in signature.states}
    weight = None if signature.reduces else take(Input(".weight", signature.weight))
    written = inputs[1:]

    operands: dict[str, Expr | bool | None] = {}
    for name, kind in signature.operands:
        if not isinstance(kind, str):
            operands[name] = kind
        elif kind == "scalar":
            scalars.append(name)
            operands[name] = Expr.input(name, uniform=True)
        elif kind == "tensor":
            operands[name] = take(Input(name))
        else:
            rows = take(Input(f"{name}.rows", along="rows"))
            operands[name] = COMBINE[kind](rows, take(Input(f"{name}.columns", along="columns")))
    if signature.clips:
        grad = grad * take(Input(".clip", along="nothing"))

    if signature.reduces:
        values = [signature.rule(grad, **operands)]
    else:
        grad = without_spikes(grad, (codec for _, codec in signature.states))
        values = apply_rule(signature.rule, weight, grad, states, operands)
    results = [v.as_number() if isinstance(v, Expr) else Expr.of("+", v, 0.0) for v in values]
    variant = signature.reduces, signature.nearest, signature.banded
    return Program(inputs, scalars, written, results, *variant)
