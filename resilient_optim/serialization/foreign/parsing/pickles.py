"""Read the data in a pickle without importing or calling anything that it names.

A name in `_BUILDERS` stands for a function of ours that builds plain data. Any other name, and
whatever the pickle would make of it, becomes an inert `Opaque`, since training dictionaries often
carry objects that we do not need. `objects` finds them, and `calls` those that only code can build.
"""

from __future__ import annotations

import pickle
import re
import sys
from _compat_pickle import IMPORT_MAPPING
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....schema.slots import Shape
from ....schema.snapshot import DTYPES, TensorRef
from ....tensors.refs import dtype_name
from .file_tensors import Blob, FileTensor
from .files import ForeignFile


class Opaque:
    """A placeholder for an object of the class `kind`, with its pickled arguments and state."""

    kind: ClassVar[str]
    args: tuple[Any, ...] = ()
    state: Any = None
    is_code = False
    """It is what a function would return, not an instance of a class."""

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Opaque:
        self = super().__new__(cls)
        self.args, self.entries = args, {}
        return self

    entries: dict[Any, Any]

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, members: Any) -> None:
        """Ignore the members of a list of an unknown class."""

    def __call__(self, *args: Any) -> Opaque:
        return _placeholder(type(self).kind, code=True)(*args)


def _placeholder(kind: str, *, code: bool = False) -> type[Opaque]:
    def called(self: Opaque, /, *args: Any, **kwargs: Any) -> None:
        self.is_code = code

    return type("Opaque", (Opaque,), {"kind": kind, "__init__": called})


def _named(kind: str) -> type[Opaque]:
    package = kind.partition(".")[0]
    standard = package != "__main__" and package in sys.stdlib_module_names
    is_class = kind.rpartition(".")[2].lstrip("_")[:1].isupper()
    return _placeholder(kind, code=(standard or not is_class) and not kind.startswith(_HARMLESS))


def _attribute(owner: Any, name: str) -> type[Opaque] | Opaque:
    """`getattr`, which is how pickles name methods, nested classes and the members of enums."""
    kind = ".".join([getattr(owner, "kind", type(owner).__name__), name])[:200]
    return _named(kind) if isinstance(owner, type) else _placeholder(kind, code=True)()


def odd_tensor(dtype: str) -> Opaque:
    """Stands for a tensor of a dtype that we cannot store."""
    return _placeholder(f"{dtype} tensor")()


@dataclass
class TensorSubclass:
    """A tensor subclass that wraps other tensors, such as torchao's quantised state."""

    kind: str
    shape: Shape
    dtype: str
    attributes: dict[str, Any]


class TorchStorage(NamedTuple):
    blob: Blob
    dtype: str
    offset: int = 0


class _SignedView(TensorRef):
    """A tensor that torch had not yet conjugated or negated when it was saved."""

    def __init__(self, base: FileTensor, flags: dict[str, bool]) -> None:
        self.shape, self.dtype, self._base, self._flags = base.shape, base.dtype, base, flags

    def __setstate__(self, state: Any) -> None:
        raise ValueError("a tensor is altered after it was built")

    def read(self, rows: range | None = None) -> Tensor:
        values = self._base.read(rows)
        values = values.conj_physical() if self._flags.get("conj") else values
        return -values if self._flags.get("neg") else values


class _Builder:
    """Wraps a function, so that a pickle cannot set attributes on it."""

    __slots__ = ("_function",)

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    def __setstate__(self, state: Any) -> None:
        raise ValueError("a function is used as an object")


def _tensor(storage: TorchStorage, offset: int, shape: Any, stride: Any, *rest: Any) -> Any:
    if isinstance(storage, Opaque):
        return storage
    dtype = next((dtype_name(x) for x in rest if isinstance(x, torch.dtype)), storage.dtype)
    tensor = FileTensor(storage.blob, dtype, shape, stride, storage.offset + offset)
    if dtype not in DTYPES:
        return odd_tensor(dtype)
    flags = [x for x in rest if isinstance(x, dict) and (x.get("conj") or x.get("neg"))]
    return _SignedView(tensor, flags[0]) if flags else tensor


def _wrapper(kind: type[Opaque], dtype: torch.dtype, shape: Any, *rest: Any) -> TensorSubclass:
    return TensorSubclass(kind.kind, tuple(shape), dtype_name(dtype), {})


def _from_type(build: Callable[..., Any], kind: Any, args: Any, state: Any) -> Any:
    tensor = build(*args)
    if isinstance(tensor, TensorSubclass):
        for part in state if isinstance(state, tuple) else [state]:
            tensor.attributes |= part if isinstance(part, dict) else {}
    return tensor


def _numpy_scalar(dtype: Opaque, data: bytes) -> Any:
    code = dtype.args[0]
    if code not in ("b1", "f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"):
        return dtype
    return np.frombuffer(data, (">" if dtype.state[1] == ">" else "<") + code).item()


_BUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "collections.defaultdict": lambda *factory: {},
    "collections.deque": lambda members=(), maxlen=None: list(members),
    "builtins.getattr": _attribute,
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.complex": complex,
    "builtins.bytes": lambda: b"",
    "_codecs.encode": lambda text, encoding: str.encode(text, "latin-1"),
    "copyreg._reconstructor": lambda kind, base, state: Opaque.__new__(kind),
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "torch.Size": tuple,
    "torch.device": lambda *parts: ":".join(map(str, parts)),
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda tensor, *rest: tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *rest: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *rest: tensor,
    "torch._utils._rebuild_wrapper_subclass": _wrapper,
    "torch._tensor._rebuild_from_type_v2": _from_type,
}
_STORAGE_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
    "QUInt4x2": "uint8",
    "QUInt2x4": "uint8",
    "Untyped": "uint8",
}
_HARMLESS = (
    *("argparse.", "collections.", "datetime.", "decimal.", "fractions.", "pathlib.", "uuid."),
    *("types.SimpleNamespace", "functools.partial", "random.Random", "re._compile"),
    *("builtins.range", "builtins.xrange", "builtins.slice", "builtins.bytearray"),
    *("numpy.dtype", "numpy.core.multiarray._reconstruct", "numpy.core.numeric._frombuffer"),
    *("numpy.random.", "torch._utils._rebuild_", "torch.serialization._get_layout"),
)
"""Calls that only build data, and so do not count as code. They are not run either."""


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, stream: IO[bytes], file: ForeignFile, blob: Callable[[str, int], Blob]
    ) -> None:
        super().__init__(stream, encoding="utf-8")
        self._file, self._blob = file, blob

    def find_class(self, module: str, name: str) -> Any:
        # torch.save writes protocol 2, which has Python 2's names for modules.
        module = IMPORT_MAPPING.get(module, module).replace("numpy._core", "numpy.core")
        kind = f"{module}.{name}"
        if kind in _BUILDERS:
            return _Builder(_BUILDERS[kind])
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        return _named(kind)

    def persistent_load(self, pid: Any) -> Any:
        if isinstance(pid, str):
            raise self._file.unsupported(
                "refers to its data by text, as pickle protocol 0 does. Save it with the default."
            )
        if pid[0] != "storage":
            return pid[1]  # The legacy format keeps the source of a module's class here.
        _, kind, key, _, count, *view = pid
        dtype = _STORAGE_DTYPES[kind.kind.rpartition(".")[2].removesuffix("Storage")]
        blob = self._blob(key, count * getattr(torch, dtype).itemsize)
        return TorchStorage(blob, dtype, view[0][1] if any(view) else 0)


def _no_blob(key: str, size: int) -> Blob:
    raise ValueError("it refers to tensor data that it does not hold")


def unpickle(
    stream: IO[bytes], file: ForeignFile, blob: Callable[[str, int], Blob] = _no_blob
) -> Any:
    """`blob(key, size)` finds the bytes of a storage."""
    with file.parsing("pickled data"):
        try:
            return _Unpickler(stream, file, blob).load()
        except (EOFError, pickle.UnpicklingError) as error:
            if isinstance(error, EOFError) or "truncated" in str(error):
                raise file.cut_short() from None
            if re.match(r"NEWOBJ(_EX)? class argument must be a type, not Opaque", str(error)):
                raise file.unsupported(
                    "is a pickle with code: it makes a class, and cannot be read without running "
                    "that. If you trust it, load it yourself and torch.save only the state_dicts."
                ) from None
            raise


def _within(value: Any) -> Iterator[Any]:
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        yield item
        if isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list | tuple | set | frozenset):
            pending += item


def calls(value: Any) -> Iterator[str]:
    """The functions that would have to run for the members of `value` to exist."""
    return (item.kind for item in _within(value) if isinstance(item, Opaque) and item.is_code)


def objects(value: Any) -> Iterator[str]:
    """The classes of everything in `value` that is not plain data."""
    for item in _within(value):
        if isinstance(item, Opaque | TensorSubclass) or (
            isinstance(item, type) and Opaque in item.mro()
        ):
            yield item.kind  # type: ignore[union-attr]
        elif isinstance(item, _Builder | TorchStorage):
            yield "function" if isinstance(item, _Builder) else "torch.Storage"
