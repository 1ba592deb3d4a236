"""Objects in an optimizer's state, as a class's name and plain data. No code of theirs is run.

Nothing is imported to build one. Its class must be loaded already, and be an enum, a tensor
subclass, or a plain class from a package that has optimizers.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from enum import Enum
from inspect import ismemberdescriptor
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..schema.errors import UnsupportedFormatError
from ..schema.text import printable
from .devices import is_ordinary
from .regions import is_distributed

_BEHAVIOUR = (
    *("__del__", "__call__", "__getattr__", "__getattribute__", "__new__"),
    *("__reduce__", "__reduce_ex__", "__setstate__"),
)
"""A class with one of these is more than its attributes, or acts when it is only looked at."""


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _loaded(name: str) -> Any:
    words = name.split(".")
    for length in range(len(words) - 1, 0, -1):
        found: Any = sys.modules.get(".".join(words[:length]))
        for word in words[length:]:
            found = getattr(found, "__dict__", {}).get(word)
        if isinstance(found, type):
            return found
    return None


def _descendants(kind: type) -> Iterator[type]:
    children: list[type] = kind.__subclasses__()
    for child in children:
        yield from (child, *_descendants(child))


def _is_plain(kind: type) -> bool:
    if kind is SimpleNamespace:
        return True
    own = (name for base in kind.__mro__[:-1] if base.__module__ != "abc" for name in vars(base))
    is_record = kind.__base__ is tuple and hasattr(kind, "_fields")
    if not is_record and not set(own).isdisjoint(_BEHAVIOUR):
        return False
    packages = {k.__module__.partition(".")[0] for k in _descendants(torch.optim.Optimizer)}
    return kind.__module__.partition(".")[0] in packages - {"torch", "resilient_optim"}


def _is_subclass(kind: type) -> bool:
    return issubclass(kind, Tensor) and kind.__module__.partition(".")[0] != "torch"


def taken_apart(value: Any) -> tuple[str, list[Any]] | None:
    """The key in `BUILDERS` and the arguments that build the value again, if any do."""
    kind = type(value)
    if is_ordinary(value) and value.layout == torch.strided and not value.is_contiguous():
        # A product of matrices rounds differently if one is laid out as its transpose.
        order = sorted(range(value.ndim), key=value.stride, reverse=True)
        return ("permuted", [value.permute(order), order]) if order != sorted(order) else None
    if is_ordinary(value) or kind.__module__ == "builtins":
        return None
    if isinstance(value, torch.Generator):
        return "generator", [value.device, value.get_state()]
    if _loaded(name := _name(kind)) is not kind:
        return None
    if isinstance(value, Enum):
        return "enum", [name, value.name]
    if _is_subclass(kind) and not is_distributed(value):
        wraps = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
        data = None if wraps else value.as_subclass(Tensor)
        return "subclass", [name, tuple(value.shape), value.dtype, vars(value), data]
    if not _is_plain(kind):
        return None
    slots = (n for base in kind.__mro__ for n, m in vars(base).items() if ismemberdescriptor(m))
    names = {*getattr(kind, "_fields", ()), *slots} - {"__dict__"}
    held = {field: getattr(value, field) for field in sorted(names) if hasattr(value, field)}
    return "object", [name, held | getattr(value, "__dict__", {})]


def _class(name: str, allowed: Callable[[type], bool]) -> Any:
    kind = _loaded(name)
    if kind is None or not allowed(kind):
        cause = "import it first" if kind is None else "that class is more than plain data"
        raise UnsupportedFormatError(
            printable(f"The state holds a {name[:200]}, which was not built: {cause}.")
        )
    return kind


def _object(name: str, attributes: dict[str, Any]) -> Any:
    kind = _class(name, _is_plain)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, [attributes[field] for field in kind._fields])
    made = kind.__new__(kind)
    for field, value in attributes.items():
        if ismemberdescriptor(slot := getattr(kind, field, None)):
            slot.__set__(made, value)
        else:
            vars(made)[field] = value
    return made


def _subclass(
    name: str, shape: Any, dtype: torch.dtype, attributes: dict[str, Any], data: Tensor | None
) -> Tensor:
    kind = _class(name, _is_subclass)
    if data is None:
        device = next((v.device for v in attributes.values() if isinstance(v, Tensor)), None)
        made = Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)
    else:
        made = data.as_subclass(kind)
    vars(made).update(attributes)
    return made


BUILDERS: dict[str, Callable[..., Any]] = {
    "object": _object,
    "subclass": _subclass,
    "permuted": lambda base, order: base.contiguous().permute(*map(order.index, sorted(order))),
    "enum": lambda name, member: _class(name, lambda kind: issubclass(kind, Enum))[member],
    "generator": lambda device, state: torch.Generator(device).set_state(state),
}
