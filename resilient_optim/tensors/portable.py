"""Convert live Python, torch and NumPy values to portable ones (`schema.plain`), and back."""

from __future__ import annotations

import numbers
import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence, Set
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..schema.errors import CorruptCheckpointError, ResilientOptimError, UnstorableValueError
from ..schema.plain import MAPPINGS, Scalar, Tagged
from ..schema.snapshot import DTYPES, TensorRef
from .devices import is_ordinary
from .objects import BUILDERS, taken_apart
from .refs import MemoryRef, dtype_name, read_owned, torch_dtype
from .regions import is_distributed, local_of

MAX_DEPTH = 32
STATE_OF = "state of"
"""The kind of a `Tagged` that holds the state of an object, to be put into a live one."""
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_ON_HOST = ("ndarray", "generator")


def storable_ref(tensor: Tensor, where: str) -> MemoryRef:
    """Refer to a tensor, after checking that a safetensors file can hold it."""
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        problem = "has no values yet (it is lazy, or on the meta device). Materialise it first"
    elif tensor.layout != torch.strided or hasattr(local_of(tensor), "__tensor_flatten__"):
        problem = f"is a {tensor.layout} {type(tensor).__name__}. Make it a plain dense tensor"
    elif dtype_name(tensor.dtype) not in DTYPES:
        problem = f"has dtype {tensor.dtype}, which safetensors cannot hold. Cast it"
    else:
        return MemoryRef(tensor, where)
    raise UnstorableValueError(f"{where} {problem}.")


def _is_dense(value: Tensor) -> bool:
    return (
        is_ordinary(value) or type(value) is torch.nn.Parameter
    ) and value.layout == torch.strided


def state_to_portable(state: Mapping[str, Any], where: str) -> dict[str, Any]:
    """A parameter's state. Its own tensors may be DTensors, and lose their strides."""
    return {
        key: storable_ref(value, f"{where}[{key!r}]")
        if isinstance(value, Tensor) and (is_distributed(value) or _is_dense(value))
        else to_portable(value, f"{where}[{key!r}]", objects=True)
        for key, value in state.items()
    }


def to_portable(
    value: Any, where: str, *, scalars: bool = False, objects: bool = False, depth: int = 0
) -> Any:
    """Copy `value` as a portable value; its tensors are referred to, not copied.

    With `scalars`, one-element tensors become `Scalar`s. With `objects`, those that `objects.py`
    can build again are taken too. `where` names the value in an error.
    """
    if type(value) in _ATOMS:
        return value
    if depth > MAX_DEPTH:
        raise UnstorableValueError(
            f"{where} holds itself or is nested over {MAX_DEPTH} deep. Flatten it."
        )

    def inner(member: Any, key: Any) -> Any:
        place = f"{where}[{key!r}]"
        return to_portable(member, place, scalars=scalars, objects=objects, depth=depth + 1)

    if isinstance(value, TensorRef | Tagged):
        return value
    if objects and (recipe := taken_apart(value)):
        return Tagged(recipe[0], inner(recipe[1], recipe[0]))
    if isinstance(value, Tensor):
        if is_distributed(value):
            raise UnstorableValueError(
                f"{where} is a DTensor, and only weights and optimizer state may be sharded. Make "
                "it part of the model, as in a dict of modules, or pass its full_tensor()."
            )
        if value.is_sparse:
            parts = [value._indices(), value._values(), list(value.shape), value.is_coalesced()]
            return Tagged("sparse", to_portable(parts, where))
        if scalars and value.numel() == 1 and not value.is_complex() and not value.is_meta:
            return Scalar(value.item(), dtype_name(value.dtype), value.ndim)
        return storable_ref(value, where)
    if isinstance(value, np.ndarray) and value.dtype.name in DTYPES:
        if scalars:
            return inner(value.tolist(), ...)
        return Tagged(
            "ndarray", MemoryRef(torch.from_numpy(value.astype(value.dtype.name, order="C")))
        )
    if isinstance(value, np.bool_ | np.number):
        return float(value) if isinstance(value, np.floating) else value.item()
    if isinstance(value, torch.dtype):
        return Tagged("dtype", dtype_name(value))
    if isinstance(value, torch.device):
        return Tagged("device", str(value))
    if isinstance(value, str):
        return str.__str__(value.value if isinstance(value, Enum) else value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, os.PathLike):
        return Tagged("path", os.fsdecode(value))
    if isinstance(value, Mapping) and not any(isinstance(key, Tensor) for key in value):
        items = {inner(key, key): inner(member, key) for key, member in value.items()}
        return type(value)(items) if type(value) in MAPPINGS.values() else items  # type: ignore[call-arg]
    if isinstance(value, Sequence | Set):
        members = [inner(member, i) for i, member in enumerate(value)]
        if isinstance(value, deque):
            return deque(members, value.maxlen)
        kinds = (kind for kind in (tuple, frozenset, set) if isinstance(value, kind))
        return next(kinds, list)(members)
    raise UnstorableValueError(
        f"{where} is a {type(value).__name__}, which cannot be stored without pickle. Replace it "
        "with tensors or plain data, or give it state_dict() and load_state_dict()."
    )


def with_refs(value: Any, change: Callable[[TensorRef], Any]) -> Any:
    """A copy of a portable value, with `change` applied to each tensor."""
    return _mapped(
        value, change, lambda v: Tagged(v.kind, with_refs(v.payload, change)), lambda v: v
    )


def in_memory(value: Any) -> Any:
    """A portable value whose tensors have been read, and that is known to build."""

    def checked(tagged: Tagged) -> Tagged:
        tagged = Tagged(tagged.kind, in_memory(tagged.payload))
        if tagged.kind != STATE_OF:
            from_portable(tagged)
        return tagged

    return _mapped(value, lambda ref: MemoryRef(read_owned(ref)), checked, lambda v: v)


def from_portable(value: Any, device: torch.device | None = None) -> Any:
    """Undo `to_portable`, reading every tensor into memory of its own."""

    def rebuild(value: Scalar | Tagged) -> Any:
        try:
            return _rebuild(value, device)
        except ResilientOptimError:
            raise
        except (ValueError, TypeError, RuntimeError, AttributeError, LookupError) as error:
            raise CorruptCheckpointError(f"A stored value is malformed: {error}") from error

    return _mapped(value, lambda ref: read_owned(ref).to(device), rebuild, rebuild)


def _mapped(value: Any, *changes: Callable[[Any], Any]) -> Any:
    if type(value) in _ATOMS:
        return value
    for kind, change in zip((TensorRef, Tagged, Scalar), changes, strict=True):
        if isinstance(value, kind):
            return change(value)
    if isinstance(value, dict):
        return type(value)({_mapped(k, *changes): _mapped(v, *changes) for k, v in value.items()})
    if isinstance(value, deque):
        return deque((_mapped(member, *changes) for member in value), value.maxlen)
    if isinstance(value, list | tuple | set | frozenset):
        return type(value)(_mapped(member, *changes) for member in value)
    return value


def _rebuild(value: Scalar | Tagged, device: torch.device | None) -> Any:
    if isinstance(value, Scalar):
        scalar = torch.tensor(value.value, dtype=torch_dtype(value.dtype))
        return scalar.reshape([1] * min(value.ndim, MAX_DEPTH))
    payload = from_portable(value.payload, None if value.kind in _ON_HOST else device)
    if value.kind in BUILDERS:
        return BUILDERS[value.kind](*payload)
    if value.kind == "sparse":
        indices, values, shape, coalesced = payload
        return torch.sparse_coo_tensor(
            indices, values, shape, is_coalesced=coalesced, check_invariants=True
        )
    if value.kind == "ndarray":
        return payload.numpy()
    if value.kind == "dtype":
        return torch_dtype(payload)
    if value.kind == "device":
        return torch.device(payload)
    if value.kind == "path":
        return Path(payload)
    raise ValueError(f"unknown kind {value.kind!r}")
