"""Trace a rule into a graph of operations, from which a backend generates its kernel."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Iterable
from typing import Any, NoReturn

from ..schema.errors import InvalidArgumentError

ARITHMETIC: dict[str, Callable[..., Any]] = {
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
}
"""The operations that are Python's operators, on whatever a backend takes for a value."""


def _binary(op: str) -> tuple[Callable[[Expr, Any], Expr], Callable[[Expr, Any], Expr]]:
    return (lambda a, b: Expr.of(op, a, b)), (lambda a, b: Expr.of(op, b, a))


class Expr:
    """A value inside a traced rule.

    A `uniform` value is the same for every element. Backends compute those in float64, as Python
    does on the torch path, and round to float32 only to combine them with an element: `1 - 0.999`
    in float32 would be off by 1e-5.
    """

    def __init__(self, op: str, args: tuple[Any, ...], uniform: bool) -> None:
        self.op, self.args, self.uniform = op, args, uniform

    @classmethod
    def input(cls, name: str, *, uniform: bool) -> Expr:
        return cls("input", (name,), uniform)

    @classmethod
    def of(cls, op: str, *args: Any) -> Expr:
        nodes = tuple(
            a if isinstance(a, Expr) else cls("constant", (float(a),), True) for a in args
        )
        conditions = {"&": 2, "|": 2, "where": 1}.get(op, 0)
        nodes = tuple(
            n.as_condition() if i < conditions else n.as_number() for i, n in enumerate(nodes)
        )
        return cls(op, nodes, all(node.uniform for node in nodes))

    def as_number(self) -> Expr:
        return Expr.of("where", self, 1.0, 0.0) if self.is_condition else self

    def as_condition(self) -> Expr:
        return self if self.is_condition else self != 0

    @property
    def is_condition(self) -> bool:
        return self.op in ("<", "<=", "==", "!=", "&", "|")

    __add__, __radd__ = _binary("+")
    __sub__, __rsub__ = _binary("-")
    __mul__, __rmul__ = _binary("*")
    __truediv__, __rtruediv__ = _binary("/")
    __lt__, __gt__ = _binary("<")
    __le__, __ge__ = _binary("<=")
    __and__, __rand__ = _binary("&")
    __or__, __ror__ = _binary("|")
    __eq__: Any = _binary("==")[0]
    __ne__: Any = _binary("!=")[0]
    __hash__ = object.__hash__

    def __neg__(self) -> Expr:
        return Expr.of("neg", self)

    def __abs__(self) -> Expr:
        return Expr.of("abs", self)

    def __pow__(self, exponent: Any) -> Expr:
        power = Expr.of("**", self, exponent)
        if power.uniform:
            return power
        if type(exponent) is int and exponent == 2:
            return self * self
        raise InvalidArgumentError("A rule can only square an element; use sqrt() or multiply.")

    def __rpow__(self, base: float) -> Expr:
        return Expr.of("+", base, 0.0) ** self

    def __bool__(self) -> NoReturn:
        raise InvalidArgumentError(
            "A rule cannot branch on a number. Use where(), or pass the condition in as a bool."
        )


def in_order(outputs: Iterable[Expr], given: Container[int] = ()) -> list[Expr]:
    """The nodes that the outputs depend on, in topological order, but for the `given` ids."""
    ordered: dict[int, Expr] = {}

    def visit(node: Expr) -> None:
        if id(node) not in ordered and id(node) not in given:
            for argument in node.args:
                if isinstance(argument, Expr):
                    visit(argument)
            ordered[id(node)] = node

    for output in outputs:
        visit(output)
    return list(ordered.values())
