"""What a class's code writes, read from its bytecode. Nothing is run.

This tells the progress that `step` keeps in groups and attributes from the options beside it.
"""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, groupby
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar, cast

from torch.optim import Optimizer

_NOT_STEPPING = ("__init__", "__setstate__", "add_param_group", "load_state_dict", "state_dict")
_CHANGES = {
    *(
        "STORE_SUBSCR",
        "DELETE_SUBSCR",
        "append",
        "appendleft",
        "extend",
        "insert",
        "pop",
        "popleft",
    ),
    *("remove", "clear", "update", "setdefault", "add", "discard", "sort", "rotate"),
}
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _remembered(function: _Function) -> _Function:
    return cast(_Function, lru_cache(maxsize=256)(function))


class Writes(NamedTuple):
    keys: frozenset[str]
    """Those that are assigned, as in `group["k"] += 1`, in anything not named as state."""
    attributes: frozenset[str]
    changed: frozenset[str]
    """The attributes that are named in a line that may change a list or a dict in place."""
    mentioned: frozenset[str]
    """Every string in the code, and every attribute that it reads."""


@_remembered
def arguments_of(kind: type) -> frozenset[str]:
    """The names of the arguments of its constructor and of its parents'."""
    constructors = (inspect.unwrap(vars(base).get("__init__", len)) for base in kind.__mro__)
    codes = (made.__code__ for made in constructors if isinstance(made, FunctionType))
    return frozenset(n for c in codes for n in c.co_varnames[: c.co_argcount + c.co_kwonlyargcount])


def _methods(kind: type, until: type | None) -> Iterator[tuple[str, FunctionType]]:
    known = (until or Optimizer).__mro__
    for base in (base for base in kind.__mro__ if base not in known):
        for name, member in vars(base).items():
            member = getattr(member, "__func__", member)
            if isinstance(member, FunctionType):
                yield name, inspect.unwrap(member)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _reached(roots: list[FunctionType], methods: list[tuple[str, FunctionType]]) -> list[CodeType]:
    """The code of some functions, and of the methods and package functions that they name."""
    found: dict[FunctionType, list[CodeType]] = {}
    pending: list[Any] = list(roots)
    while pending:
        if not isinstance(function := pending.pop(), FunctionType) or function in found:
            continue
        found[function] = list(_nested(function.__code__))
        names = {name for code in found[function] for name in code.co_names} - {*_NOT_STEPPING}
        package = str(function.__module__).partition(".")[0]
        near = [function.__globals__.get(name) for name in names]
        modules = [vars(module) for module in near if isinstance(module, ModuleType)]
        near += [members.get(name) for members in modules for name in names]
        pending += [method for name, method in methods if name in names] + [
            inspect.unwrap(other)
            for other in near
            if isinstance(other, FunctionType)
            and package != "torch"
            and str(other.__module__).partition(".")[0] == package
        ]
    return [code for codes in found.values() for code in codes]


def _assigned(code: CodeType) -> Iterator[str]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for holder, key, then in zip(steps, steps[1:], steps[2:], strict=False):
        # An augmented assignment copies the holder and the key before it reads them.
        copies = then.opname == "DUP_TOP_TWO" or (then.opname, then.arg) == ("COPY", 2)
        constant = key.opname == "LOAD_CONST" and isinstance(key.argval, str)
        name = str(holder.argval).rpartition(",")[2]  # one instruction may load two names
        if constant and (copies or then.opname == "STORE_SUBSCR") and "state" not in name:
            yield key.argval


def _changed(code: CodeType) -> Iterator[str]:
    steps = list(dis.get_instructions(code))
    starts = {offset for offset, _ in dis.findlinestarts(code)}
    lines = accumulate(step.offset in starts for step in steps)
    for _, pairs in groupby(zip(lines, steps, strict=True), lambda pair: pair[0]):
        line = [step for _, step in pairs]
        names = [step.argval for step in line if step.opname in ("LOAD_ATTR", "LOAD_METHOD")]
        operations = [step.opname for step in line]
        aliased = operations[-2:] == ["LOAD_ATTR", "STORE_FAST"]
        if aliased or not _CHANGES.isdisjoint((*names, *operations)):
            yield from names


@_remembered
def writes_of(kind: type, until: type | None = None) -> Writes:
    """What the methods that `kind` adds to `until` write once it is built."""
    methods = list(_methods(kind, until))
    roots = [method for name, method in methods if name not in _NOT_STEPPING]
    # A helper that only the constructor calls is a part of it.
    stepping = [m for name, m in methods if "step" in name] or roots
    built = set(_reached([m for name, m in methods if name in _NOT_STEPPING], methods))
    codes = _reached(stepping + [m for m in roots if m.__code__ not in built], methods)
    steps = (step for code in codes for step in dis.get_instructions(code))
    return Writes(
        frozenset(key for code in codes for key in _assigned(code)),
        frozenset(step.argval for step in steps if step.opname == "STORE_ATTR"),
        frozenset(name for code in codes for name in _changed(code)),
        frozenset(v for c in codes for v in (*c.co_consts, *c.co_names) if isinstance(v, str)),
    )


@_remembered
def written_nearby(kind: type, until: type | None = None) -> frozenset[str]:
    """The keys that anything assigns in the modules of its methods, for a step made of parts."""
    keys: set[str] = set()
    for name in {method.__module__ for _, method in _methods(kind, until)}:
        with suppress(AttributeError, ImportError, OSError, KeyError):  # no file, as in a notebook
            loader: Any = sys.modules[name].__loader__
            keys.update(key for code in _nested(loader.get_code(name)) for key in _assigned(code))
    return frozenset(keys)


@_remembered
def allocates_when_built(kind: type) -> bool:
    """Whether its constructor touches `state`, so that its `step` may expect some to be there."""
    methods = [item for item in _methods(kind, None) if "step" not in item[0]]
    roots = [method for name, method in methods if name in ("__init__", "add_param_group")]
    steps = (step for code in _reached(roots, methods) for step in dis.get_instructions(code))
    return any(step.opname == "LOAD_ATTR" and step.argval == "state" for step in steps)
