"""Get and set the state of extras: schedulers, random generators and plain data."""

from __future__ import annotations

import copy
import inspect
import random
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ..schema.errors import MismatchError, warn

_TRAINED = (torch.nn.Module, Optimizer)


class Accessor(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def accessor(item: Any) -> Accessor | None:
    """How to get and set an object's state; None for plain data."""
    if hasattr(item, "state_dict") and hasattr(item, "load_state_dict"):
        if _is_scheduler(item):
            return scheduler_accessor(item)
        return Accessor(item.state_dict, item.load_state_dict)
    if isinstance(item, torch.Generator | np.random.RandomState):
        return Accessor(item.get_state, item.set_state)
    if isinstance(item, random.Random):
        return Accessor(item.getstate, item.setstate)
    if isinstance(item, np.random.Generator):
        bits = item.bit_generator
        return Accessor(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return None


def optimizer_of(item: Any) -> Any:
    """The optimizer that an object, or the scheduler that it wraps, holds under any name."""
    holder = getattr(item, "scheduler", item)
    held = (v for v in getattr(holder, "__dict__", {}).values() if isinstance(v, Optimizer))
    named = getattr(holder, "optimizer", None)
    return next(held, None) if named is None and hasattr(holder, "step") else named


def _is_scheduler(item: Any) -> bool:
    stateful = hasattr(item, "state_dict") and not isinstance(item, _TRAINED)
    return stateful and optimizer_of(item) is not None


def scheduler_accessor(item: Any) -> Accessor:
    """Torch's base class puts every attribute in the state, functions and other schedulers too.

    Here a scheduler in there is replaced by its state, and a function by None: it stays the live
    one, as a `LambdaLR`'s do.
    """
    optimizer = optimizer_of(item)

    def is_code(value: Any) -> bool:
        is_optimizer = value is not None and value is optimizer
        return is_optimizer or inspect.isroutine(value) or isinstance(value, partial)

    def stored(value: Any) -> Any:
        if type(value) is dict:
            return {key: stored(member) for key, member in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(stored, value))
        if is_code(value):
            return None
        return scheduler_accessor(value).get() if _is_scheduler(value) else value

    def revived(value: Any, live: Any) -> Any:
        if type(value) is type(live) is dict:
            return {key: revived(member, live.get(key)) for key, member in value.items()}
        if type(value) is type(live) and type(live) in (list, tuple) and len(value) == len(live):
            return type(value)(map(revived, value, live))
        if is_code(live):
            return live
        if _is_scheduler(live):
            scheduler_accessor(live).set(value)
            return live
        return value

    return Accessor(
        lambda: stored(item.state_dict()),
        lambda state: item.load_state_dict(revived(state, item.state_dict())),
    )


def members_of(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list | deque) or type(value) is tuple else ()


def with_tensors(
    value: Any, change: Callable[[tuple[Any, ...], Tensor], Tensor], path: tuple[Any, ...] = ()
) -> Any:
    """A copy of the collections in a value, with `change(path, tensor)` for each tensor."""
    if isinstance(value, Tensor):
        return change(path, value)
    if type(value) is tuple:
        return tuple(with_tensors(m, change, (*path, key)) for key, m in members_of(value))
    if isinstance(value, dict | list | deque):
        result = copy.copy(value)
        for key, member in members_of(value):
            if type(member) not in (int, float, str):
                result[key] = with_tensors(member, change, (*path, key))
        return result
    return value.copy() if isinstance(value, np.ndarray | set) else value


def copied(value: Any) -> Any:
    """A copy of the collections and tensors in a value. Any other object in it is shared."""
    return with_tensors(value, lambda _, tensor: tensor.detach().clone())


def _undoer(access: Accessor) -> Callable[[], None]:
    """What puts an object back as it is now. The copy is on the host, which has more memory."""
    homes: dict[tuple[Any, ...], torch.device] = {}

    def to_host(path: tuple[Any, ...], tensor: Tensor) -> Tensor:
        if tensor.is_meta or hasattr(tensor, "__tensor_flatten__"):
            return tensor.detach().clone()
        homes[path] = tensor.device
        return tensor.detach().to("cpu", copy=True)

    def undo() -> None:
        state = before
        with suppress(torch.OutOfMemoryError):  # one that copies what it is given can do without
            state = with_tensors(before, lambda path, tensor: tensor.to(homes.get(path)))
        access.set(state)

    before = with_tensors(access.get(), to_host)
    return undo


def fill_in_place(item: Any, value: Any) -> bool:
    """Copy saved plain data into the caller's object. Returns False if that is not possible."""
    if type(item) is type(value) and isinstance(item, dict | set):
        item.clear()
        item.update(value)
    elif isinstance(item, list) and isinstance(value, list):
        item[:] = value
    elif isinstance(item, torch.Tensor | np.ndarray) and isinstance(
        value, torch.Tensor | np.ndarray
    ):
        if item.shape != value.shape or item.dtype != value.dtype:
            return False
        with torch.no_grad():
            item[...] = value  # type: ignore[assignment]
    else:
        return False
    return True


class Generators:
    """The global generators: Python's, NumPy's, and torch's on the CPU and the given devices.

    A model that is offloaded to the CPU still draws on the GPU, so one that is in use counts.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._devices = sorted({d for d in devices if d.type not in ("cpu", "meta")}, key=str)
        if not self._devices and torch.cuda.is_initialized():
            self._devices = [torch.device("cuda", torch.cuda.current_device())]

    def state_dict(self) -> dict[str, Any]:
        return {
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
            "devices": [
                (d.type, torch.get_device_module(d).get_rng_state(d)) for d in self._devices
            ],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if not self._devices and state["devices"] and torch.cuda.is_available():
            self._devices = [torch.device("cuda")]  # not in use yet; torch sets it once it is
        for device, (kind, saved) in zip(self._devices, state["devices"], strict=False):
            if device.type == kind:
                torch.get_device_module(device).set_rng_state(saved, device)

    def fits(self, state: dict[str, Any]) -> bool:
        kinds = [kind for kind, _ in state["devices"]]
        unused = not self._devices and kinds == ["cuda"] and torch.cuda.is_available()
        return unused or [device.type for device in self._devices] == kinds


@contextmanager
def preserved(dicts: Iterable[dict[str, Any]], *, unless_done: bool = False) -> Iterator[None]:
    """After the block, or only after it fails, each dict holds the very objects that it held."""
    before = [(live, dict(live)) for live in dicts]
    try:
        yield
        before = [] if unless_done else before
    finally:
        for live, held in before:
            for key in live.keys() - held.keys():
                del live[key]
            live.update(held)


@contextmanager
def all_or_none() -> Iterator[Callable[[str, Accessor, Any], None]]:
    """Yield `load(title, accessor, state)`. If the block fails, every load so far is undone."""
    undo: list[tuple[str, Callable[[], None]]] = []

    def load(title: str, access: Accessor, state: Any) -> None:
        undo.append((title, _undoer(access)))
        try:
            access.set(state)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise MismatchError(
                f"{title} does not accept its saved state.",
                [f"{type(error).__name__}: {error}"],
                "Nothing was changed. Build it as it was when saved, or leave it out.",
            ) from error

    try:
        yield load
    except BaseException as failure:
        if isinstance(failure, torch.OutOfMemoryError):
            traceback.clear_frames(failure.__traceback__)  # they hold the device's memory
        for title, put_back in reversed(undo):
            try:
                put_back()
            except torch.OutOfMemoryError:
                warn(f"{title} may not be as it was before the load: the device is out of memory.")
            except Exception:  # one that refuses its own state must not stop the others
                continue
        raise
