"""Find an undeclared optimizer's state wherever it keeps it, and put it back there.

A *place* is the path from an optimizer to a value: an attribute, then keys. Where a key is a
parameter, its `id` or its address, the value is a slot of that parameter, named by its place.
"""

from __future__ import annotations

import ast
import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import suppress
from enum import Enum
from functools import partial
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote

import torch
from torch import Tensor, nn

from ...schema.errors import UnstorableValueError
from ...schema.plain import Tagged
from ...schema.slots import is_plain_name
from ...tensors.devices import is_ordinary
from ...tensors.portable import (
    MAX_DEPTH,
    STATE_OF,
    from_portable,
    state_to_portable,
    to_portable,
    with_refs,
)
from ...tensors.regions import local_of
from ..extras import accessor
from .code import arguments_of, writes_of


class By(Enum):
    """How a table names a parameter."""

    TENSOR = "*"
    ID = "*id"
    ADDRESS = "*data"


Place = tuple[Any, ...]
_MAIN = ("", "state", By.TENSOR)
"""Where the slots lie that go by their own key: in the `state` of the innermost optimizer."""
_SKIPPED = object()
_NOT_STATE = ("param_groups", "defaults")


def slot_name(place: Place) -> str:
    if place[:-1] == _MAIN and is_plain_name(place[-1]):
        return str(place[-1])

    def word(key: Any) -> str:
        if isinstance(key, By):
            return str(key.value)
        return quote(key, " ") if isinstance(key, str) else "=" + quote(repr(key), " (),'")

    return "/".join(map(word, place))


def named_by_key(state: dict[Any, Any]) -> dict[str, Any]:
    """The entries of a parameter's `state`, by the names of their slots."""
    return {slot_name((*_MAIN, key)): value for key, value in state.items()}


def place_of(name: str) -> Place:
    if is_plain_name(name):
        return (*_MAIN, name)

    def key(word: str) -> Any:
        if word.startswith("*"):
            return By(word)
        return ast.literal_eval(unquote(word[1:200])) if word.startswith("=") else unquote(word)

    return tuple(map(key, name.split("/")))


def is_entry(name: str) -> bool:
    """Whether a slot is an entry of a parameter's `state` in the innermost optimizer."""
    return place_of(name)[:-1] == _MAIN


def is_optimizer(value: Any) -> bool:
    """Not every wrapper derives from torch's class."""
    has = all(callable(getattr(type(value), name, None)) for name in ("step", "zero_grad"))
    return has and not isinstance(value, nn.Module) and hasattr(value, "param_groups")


def address(tensor: Tensor) -> int:
    """Where a tensor's storage begins, or 0 if it has none of its own."""
    with suppress(RuntimeError, NotImplementedError):
        return local_of(tensor).untyped_storage().data_ptr()
    return 0


def progress_in(holder: Any, until: type | None = None) -> dict[str, Any]:
    """The attributes that its methods assign, and the containers that were no argument."""
    writes, arguments = writes_of(type(holder), until), arguments_of(type(holder))
    return {
        name: value
        for name, value in vars(holder).items()
        if name not in _NOT_STATE
        and (until is None or name in writes.mentioned)
        and not name.startswith(("_optimizer_", "_resilient_optim", "_zero_grad", "_warned"))
        and (
            name in writes.attributes
            or name == "state"
            or (
                _may_change(value) and (name.lstrip("_") not in arguments or _acts_by_itself(value))
            )
        )
    }


def looks_constant(holder: Any, name: str, value: Any) -> bool:
    """Whether an attribute, given as a portable value, is plain data that no method changes."""
    writes = writes_of(type(holder))
    refs: list[Any] = []
    with_refs(value, refs.append)
    plain = not refs and isinstance(value, list | set | dict)
    return plain and name != "state" and name not in writes.attributes | writes.changed


def _is_code(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, type | partial | ModuleType)


def _is_helper(value: Any) -> bool:
    plain = isinstance(value, Tensor | Enum | dict | nn.Module) or _is_code(value)
    return hasattr(value, "__dict__") and not plain


def _acts_by_itself(value: Any) -> bool:
    """Whether it may change though it was an argument, as a generator does."""
    return _is_helper(value) or (accessor(value) is not None and not isinstance(value, nn.Module))


def _may_change(value: Any) -> bool:
    containers = isinstance(value, Tensor | Iterable) and not isinstance(value, str | bytes | tuple)
    return containers or _is_helper(value) or accessor(value) is not None


class Survey:
    """One pass over an optimizer and those inside it."""

    def __init__(self, layers: Iterable[Any]) -> None:
        self.layers = layers = list(layers)
        groups = [group for layer in layers for group in layer.param_groups]
        self.params = {id(param): param for group in groups for param in group["params"]}
        self.slots: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        self.tensors: list[Tensor] = []
        self.left_out: list[str] = []
        self._structure = {id(item) for item in (*layers, *groups)} | self.params.keys()
        self._weights = set(map(address, self.params.values())) - {0}
        self._numbers = {_key(by, p): (p, by) for p in self.params.values() for by in list(By)[1:]}
        self._numbers.pop(0, None)
        self._open: set[int] = set()
        self._filled: dict[int, Tensor] = {}

    def is_link(self, value: Any) -> bool:
        """Whether it is code, or points at what is saved elsewhere. It stays as it is."""
        if isinstance(value, Tensor):
            return id(value) in self._structure or address(value) in self._weights
        if isinstance(value, list | tuple | set):
            return any(callable(member) or self.is_link(member) for member in value)
        if isinstance(value, nn.Module):
            return any(map(self.is_link, value.parameters()))
        return id(value) in self._structure or _is_code(value)

    def _owner(self, key: Any) -> tuple[Tensor, By] | None:
        if isinstance(key, Tensor):
            return (key, By.TENSOR) if id(key) in self.params else None
        return self._numbers.get(key) if type(key) is int else None

    def split(self, value: Any, place: Place, *, whole: bool) -> Any:
        """Take the slots out of a value, and return the rest as a portable one.

        With `whole`, as in `state`, an object is taken with all its attributes and nothing may be
        left out. Otherwise an object exists in a new optimizer too, and gives only its progress.
        """
        if self.is_link(value) or id(value) in self._open or len(place) > MAX_DEPTH:
            return _SKIPPED
        self._open.add(id(value))
        try:
            if isinstance(value, dict):
                return self._table(value, place, whole)
            is_torchs = type(value).__module__.partition(".")[0] in ("torch", "logging")
            access = None if whole else accessor(value)
            if not (whole or access or is_torchs) and _is_helper(value):
                return Tagged(STATE_OF, self._table(progress_in(value), place, whole))
            try:
                leaf = self._leaf(access.get() if access else value, place)
            except UnstorableValueError:
                if whole and not callable(value):
                    raise
                if access or not is_torchs:
                    self.left_out.append(".".join(map(str, place)).lstrip("."))
                return _SKIPPED
            return Tagged(STATE_OF, leaf) if access else leaf
        finally:
            self._open.discard(id(value))

    def _table(self, table: dict[Any, Any], place: Place, whole: bool) -> dict[Any, Any]:
        rest = {}
        for key, member in table.items():
            if owner := self._owner(key):
                self.add(owner[0], member, (*place, owner[1]))
            elif not isinstance(key, Tensor):
                kept = self.split(member, (*place, key), whole=whole or key == "state")
                if kept is not _SKIPPED:
                    rest[to_portable(key, "A key")] = kept
        return rest

    def add(self, param: Tensor, value: Any, place: Place) -> None:
        """Make slots of a parameter's value, one for each entry if it is a dict."""
        if self.is_link(value) or callable(value):
            return
        is_table = isinstance(value, dict) and (value or isinstance(place[-1], By))
        if is_table and len(place) < MAX_DEPTH and all(map(_is_literal, value)):
            for key, member in value.items():
                self.add(param, member, (*place, key))
        else:
            self.slots[param][slot_name(place)] = self._leaf(value, place, param)

    def _leaf(self, value: Any, place: Place, param: Tensor | None = None) -> Any:
        self.tensors += tensors_in(value)
        name, where = slot_name(place).lstrip("/"), "The optimizer's state"
        if param is not None and isinstance(value, Tensor) and _is_laid_out_as(value, param):
            return state_to_portable({name: value}, where)[name]
        return to_portable(value, f"{where}[{name!r}]", objects=True)

    def merge(self, live: Any, saved: Any, device: torch.device) -> Any:
        """The value that takes the place of `live`: itself, refilled, if others may point at it."""
        if isinstance(saved, Tagged) and saved.kind == STATE_OF:
            if access := accessor(live):
                access.set(from_portable(saved.payload))
            elif live is not None:
                self.set_attributes(live, saved.payload, device)
            return live
        if isinstance(saved, dict):
            table = live if isinstance(live, MutableMapping) else type(saved)()
            for key in [key for key in table if key not in saved]:
                if not self._keep_links(table, key):
                    del table[key]
            for key, member in saved.items():
                table[key] = self.merge(table.get(key), member, device)
            return table
        if type(live) is type(saved) is list and len(live) == len(saved):
            live[:] = (self.merge(*pair, device) for pair in zip(live, saved, strict=True))
            return live
        if isinstance(live, Tensor):
            value = from_portable(saved, live.device)
            alike = is_ordinary(value) and (value.shape, value.dtype) == (live.shape, live.dtype)
            if not alike or self.is_link(live) or 0 in live.stride() or id(live) in self._filled:
                return value
            self._filled[id(live)] = live
            live.detach().copy_(value)
            return live
        return from_portable(saved, device if getattr(saved, "shape", True) else None)

    def _keep_links(self, table: Any, key: Any) -> bool:
        """Empty an entry of all but its links. Returns whether any remain."""
        if self.is_link(value := table[key]) or not isinstance(value, dict):
            return self.is_link(value)
        for inner in [inner for inner in value if not self._keep_links(value, inner)]:
            del value[inner]
        return bool(value)

    def set_attributes(self, holder: Any, saved: dict[str, Any], device: torch.device) -> None:
        for name, value in saved.items():
            if name not in _NOT_STATE and not _is_code(getattr(holder, name, None)):
                vars(holder)[name] = self.merge(vars(holder).get(name), value, device)


def _key(by: By, param: Tensor) -> Any:
    if by is By.ADDRESS:
        return address(param) and local_of(param).data_ptr()
    return param if by is By.TENSOR else id(param)


def assign(holder: Any, place: Place, param: Tensor, value: Any) -> None:
    """Set the value at a place in an object or a dict."""
    *path, last = (_key(key, param) if isinstance(key, By) else key for key in place)
    for key in path:
        table = holder if isinstance(holder, dict) else vars(holder)
        if table.get(key) is None:
            table[key] = table[key] if isinstance(table, defaultdict) and key not in table else {}
        holder = table[key]
    (holder if isinstance(holder, dict) else vars(holder))[last] = value


def _is_laid_out_as(value: Tensor, param: Tensor) -> bool:
    strided = value.layout == torch.strided
    return strided and (value.is_contiguous() or value.stride() == param.stride())


def _is_literal(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_literal, key))
    return key is None or type(key) in (str, int, bool, bytes)


def tensors_in(value: Any, depth: int = 0) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth < MAX_DEPTH and (isinstance(value, dict | list | tuple) or _is_helper(value)):
        if callable(value):
            return
        members = vars(value) if _is_helper(value) else value
        for member in members.values() if isinstance(members, dict) else members:
            yield from tensors_in(member, depth + 1)
