"""A rule, traced for one combination of codecs and operands: what a fused backend compiles."""

from __future__ import annotations

from typing import Literal, NamedTuple

from .expr import Expr, in_order
from .update import COMBINE, Rule, apply_rule


class Signature(NamedTuple):
    """All that a kernel is specialised for. Shapes and numbers are not among it."""

    rule: Rule
    weight: str
    grad: str
    states: tuple[tuple[str, str], ...]
    """Name and codec."""
    operands: tuple[tuple[str, str | bool | None], ...]
    """Name, and "scalar", "tensor", an `Outer`'s way of combining, or a constant value."""


class Input(NamedTuple):
    name: str
    codec: str = "float32"
    along: Literal["elements", "rows", "columns"] = "elements"


class Program(NamedTuple):
    inputs: list[Input]
    """The gradient, the states, the weight, and the tensor operands."""
    scalars: list[str]
    written: list[Input]
    """The states and the weight. A position here is a lane of noise."""
    results: list[Expr]
    """Their new values."""

    def text(self) -> str:
        """Equal for two programs exactly when they compute the same."""
        nodes = in_order(self.results)
        numbers = {id(node): number for number, node in enumerate(nodes)}
        steps = [
            (node.op, *(numbers[id(a)] if isinstance(a, Expr) else a for a in node.args))
            for node in nodes
        ]
        return repr((self.inputs, self.scalars, steps, [numbers[id(r)] for r in self.results]))


def trace(signature: Signature) -> Program:
    inputs: list[Input] = []
    scalars: list[str] = []

    def take(item: Input) -> Expr:
        inputs.append(item)
        return Expr.input(item.name, uniform=False)

    grad = take(Input(".grad", signature.grad))
    states = {name: take(Input(name, codec)) for name, codec in signature.states}
    weight = take(Input(".weight", signature.weight))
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

    results = apply_rule(signature.rule, weight, grad, states, operands)
    results = [r if isinstance(r, Expr) else Expr.of("+", r, 0.0) for r in results]
    return Program(inputs, scalars, written, results)
