"""Put the tensors of extras back on their devices."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ...schema.snapshot import Extra, Snapshot
from ...tensors.portable import MAX_DEPTH, from_portable
from ...tensors.refs import MemoryRef
from ..extras import members_of, with_tensors

DEVICES = "devices"
"""In `Snapshot.runtime`: by extra, the path and the kind of device of each tensor off the host."""
Path = tuple[Any, ...]


def _devices(value: Any, path: Path = ()) -> Iterator[tuple[Path, torch.device]]:
    value = value.tensor if isinstance(value, MemoryRef) else value
    if isinstance(value, Tensor):
        yield path, value.device
    elif len(path) <= MAX_DEPTH:
        for key, member in members_of(value):
            if type(member) not in (int, float, str):
                yield from _devices(member, (*path, key))


def has_tensors(state: Any) -> bool:
    return next(_devices(state), None) is not None


def record_devices(snapshot: Snapshot) -> None:
    found = {
        name: [(path, d.type) for path, d in _devices(extra.load()) if d.type != "cpu"]
        for name, extra in snapshot.extras.items()
    }
    if found := {name: paths for name, paths in found.items() if paths}:
        snapshot.runtime[DEVICES] = Extra("dict", lambda: found, False, None)


class Placer:
    """A tensor goes where the live one of the same path is. If there is none, it goes to the kind
    of device that it was saved from, provided that the model is on one.
    """

    def __init__(self, saved: Snapshot, devices: Iterable[torch.device]) -> None:
        extra = saved.runtime.get(DEVICES)
        self._saved: Mapping[str, Any] = from_portable(extra.load()) if extra else {}
        self._kinds = {device.type: device for device in reversed([*devices])} if extra else {}

    def __call__(self, name: str, state: Any, live: Any, skip: Collection[Path] = ()) -> Any:
        saved = self._saved.get(name, ())
        places = {path: self._kinds[kind] for path, kind in saved if kind in self._kinds}
        places |= {path: device for path, device in _devices(live) if device.type != "meta"}
        moves = {
            path
            for path, device in (_devices(state) if places else ())
            if places.get(path, device) != device and path not in skip
        }
        if not moves:
            return state
        return with_tensors(state, lambda path, t: t.to(places[path]) if path in moves else t)
