"""Find copies of a model's weights, such as averages, in the state of an extra.

Nothing is recorded for this when saving. Keys, order and shapes say which weights some tensors
could stand for, and the samples in the weights' fingerprints say whether they do.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from ..schema.slots import Shape
from ..schema.snapshot import Snapshot, TensorRef, Weight
from ..tensors.devices import is_ordinary
from ..tensors.refs import MemoryRef, torch_dtype
from .matching.fingerprint import recorded
from .matching.routes import Route
from .matching.similarity import SIGNIFICANT, Array
from .names import strip_wrappers

Path = tuple[Any, ...]
"""The keys and indices that lead from a state to a dict or a list in it."""

_DEPTH = 3
"""The most words that may stand before a weight's name in a key, as `ema_model.` does."""
_RIVALS = 16
"""Of more modules than this that have the same names, only those with near values are compared."""


class Values:
    """One tensor of an extra or of the model."""

    def __init__(self, weight: Weight, held: Any = None) -> None:
        self.weight, self.shape, self.held = weight, weight.shape, held

    @cached_property
    def sample(self) -> Array:
        """Empty if the values are unknown."""
        return np.nan_to_num(np.frombuffer(recorded(self.weight), "<f4")).astype(np.float64)

    @cached_property
    def direction(self) -> Array | None:
        """The sample about its mean, at length 1. None if it is too plain to be recognised."""
        if len(self.sample) < 3 or np.ptp(self.sample) == 0:
            return None
        centred = self.sample - self.sample.mean()
        return centred / np.linalg.norm(centred)

    def distance_from(self, other: Values) -> float:
        """0 if this tensor is the other one, cast to its own dtype."""
        rounded = torch.from_numpy(other.sample).to(torch_dtype(self.weight.dtype))
        return float(_distance(self.sample, rounded.real.double().numpy()))


Held = dict[Any, Values]
"""Tensors of one dict or list, by key or index."""


def held_in(state: Any, path: Path = ()) -> Iterator[tuple[Path, Held]]:
    """The plain tensors of each dict and list in a live or portable value."""
    if not isinstance(state, Mapping | list | tuple):
        return
    held = {}
    for key, value in state.items() if isinstance(state, Mapping) else enumerate(state):
        plain = is_ordinary(value) or type(value) is torch.nn.Parameter
        if plain and value.layout == torch.strided and not (value.is_meta or value.is_quantized):
            ref: Any = MemoryRef(value)
        else:
            ref = value
        if isinstance(ref, TensorRef):
            held[key] = Values(Weight(ref.shape, ref.dtype, live=ref), value)
        else:
            yield from held_in(value, (*path, key))
    if held:
        yield path, held


def _correlated(pairs: Iterable[tuple[Values, Values]], least: float = 0.5) -> bool:
    total, count = 0.0, 0
    for a, b in pairs:
        if a.direction is not None and b.direction is not None and a.sample.shape == b.sample.shape:
            total += float(a.direction @ b.direction) * (len(a.sample) - 2)
            count += len(a.sample) - 2
    r = total / max(count, 1)
    return r > least and -count / 2 * math.log2(max(1 - r * r, 1e-15)) > SIGNIFICANT


def _distance(a: Array, b: Array) -> Any:
    """Squared and relative to their size, between a sample and one or several others."""
    if a.shape != b.shape[-1:]:
        return 1.0
    return ((a - b) ** 2).sum(-1) / np.maximum((a**2).sum() + (b**2).sum(-1), 1e-300)


class Reading(NamedTuple):
    """One answer to which weight each tensor stands for."""

    names: dict[Any, str]
    related: bool
    """The values bear it out."""
    distance: float


@dataclass
class Copy:
    """Tensors that may be a copy of some weights, and the readings that nothing speaks against."""

    path: Path
    held: Held
    readings: list[Reading]
    positional: bool

    @property
    def related(self) -> bool:
        return any(reading.related for reading in self.readings)

    @property
    def layout(self) -> dict[Any, Shape]:
        return {key: values.shape for key, values in self.held.items()}


class Originals:
    """The weights of a saved or a live model, indexed to find their copies."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.values = {name: Values(weight) for name, weight in snapshot.weights.items()}
        self._tables: dict[Shape, tuple[list[str], Array]] = {}
        self._nearest = cache(self._find_nearest)
        self._by_shape = defaultdict(list)
        self._by_ending = defaultdict(list)
        self._by_module: dict[str, dict[str, Weight]] = defaultdict(dict)
        for name, weight in snapshot.weights.items():
            self._by_shape[weight.shape].append(name)
            for words in (known.split(".") for known in (name, *weight.aliases)):
                for cut in range(len(words)):
                    module = ".".join(words[:cut])
                    self._by_ending[".".join(words[cut:])].append((module, name))
                    self._by_module[module][name] = weight

    def copies(self, path: Path, held: Held) -> dict[Path, Copy]:
        """By a place that is the same in the saved and in the live state of one object."""
        if list(held) == list(range(len(held))):
            if not all(values.shape in self._by_shape for values in held.values()):
                return {}
            orders = [*self._orders(len(held)), self._by_values(held)]
            answers = [dict(enumerate(order)) for order in dict.fromkeys(map(tuple, orders))]
            answers = [names for names in answers if len(names) == len(held)]
            return {path: Copy(path, held, self.readings(held, answers), True)}
        found: dict[Path, Copy] = {}
        words = {key: strip_wrappers(key).split(".") for key in held if isinstance(key, str)}
        for depth in range(_DEPTH + 1):
            endings: dict[Path, dict[str, str]] = defaultdict(dict)
            for key, parts in words.items():
                if len(parts) > depth:
                    endings[tuple(parts[:depth])][key] = ".".join(parts[depth:])
            for prefix, keys in endings.items():
                if answers := self._by_name(held, keys):
                    part = {key: held[key] for key in keys}
                    place = (*path, ".".join(word for word in prefix if word != "module"))
                    place = (*place, prefix) if place in found else place
                    found[place] = Copy(path, part, self.readings(part, answers), False)
                    words = {key: parts for key, parts in words.items() if key not in keys}
        return found

    def _by_name(self, held: Held, endings: dict[str, str]) -> list[dict[Any, str]]:
        """For each module that has most of these names, all in the same shapes."""
        modules: dict[str, dict[Any, str]] = defaultdict(dict)
        for key, ending in endings.items():
            for module, name in self._by_ending.get(ending, ()):
                modules[module][key] = name
        fitting = [names for names in modules.values() if self._fits(held, names)]
        if len(fitting) > _RIVALS:
            near = {self._nearest(held[key])[0] for key in endings}
            fitting = [names for names in fitting if not near.isdisjoint(names.values())]
        most = max(map(len, fitting), default=0)
        enough = 2 * most > sum(held[key].shape != () for key in endings)
        return [names for names in fitting if enough and len(names) == most]

    def _orders(self, length: int) -> Iterator[list[str]]:
        """The lists of parameters that a module or an optimizer gives."""
        for weights in self._by_module.values():
            if len(weights) >= length:
                yield [n for n, w in weights.items() if not (w.buffer or w.frozen)]
                yield [n for n, w in weights.items() if not w.buffer]
                yield list(weights)
        for optimizer in self.snapshot.optimizers.values():
            yield [name for group in optimizer.groups for name in group.params]
            yield from (group.params for group in optimizer.groups)

    def _by_values(self, held: Held) -> list[str]:
        """Each tensor's weight, if the values alone leave no doubt of any."""
        names = []
        for values in held.values():
            name, clear = self._nearest(values)
            if not clear:
                return []
            names.append(name)
        pairs = [(held[index], self.values[name]) for index, name in enumerate(names)]
        return names if len(set(names)) == len(names) and _correlated(pairs) else []

    def _find_nearest(self, values: Values) -> tuple[str, bool]:
        """The closest weight of the same shape, if any, and whether the next is much further."""
        if values.shape not in self._by_shape:
            return "", False
        if values.shape not in self._tables:
            size = len(values.sample)
            names = [n for n in self._by_shape[values.shape] if len(self.values[n].sample) == size]
            self._tables[values.shape] = names, np.array([self.values[n].sample for n in names])
        names, table = self._tables[values.shape]
        if not names or table.shape[1:] != values.sample.shape:
            return "", False
        distances = _distance(values.sample, table)
        first, *rest = np.argsort(distances)[:2]
        return names[first], not rest or 4 * distances[first] < distances[rest[0]]

    def resembled(self, values: Values, least: float = 0.5) -> str | None:
        """The weight that one tensor is recognisably a copy of."""
        name, _ = self._nearest(values)
        return name if name and _correlated([(values, self.values[name])], least) else None

    def _fits(self, held: Held, names: dict[Any, str]) -> bool:
        known = all(name in self.values for name in names.values())
        return known and all(held[k].shape == self.values[n].shape for k, n in names.items())

    def readings(self, held: Held, answers: Iterable[dict[Any, str]]) -> list[Reading]:
        """The answers that fit the shapes, unless a tensor is plainly another weight's copy."""
        readings = []
        for names in answers:
            if not self._fits(held, names):
                continue
            pairs = [(held[key], self.values[name]) for key, name in names.items()]
            if not any(not _correlated([p]) and self._is_of_another(*p) for p in pairs):
                apart = sum(a.distance_from(b) for a, b in pairs)
                readings.append(Reading(names, _correlated(pairs), apart))
        return readings

    def _is_of_another(self, values: Values, own: Values) -> bool:
        other = self.resembled(values, 0.9) if len(own.sample) else None
        return other is not None and self.values[other] is not own


class Edit:
    """What became of the saved weights, as far as their copies are concerned."""

    def __init__(self, saved: Snapshot, live: Snapshot, routes: Mapping[str, Route]) -> None:
        self.saved, self.live, self.routes = Originals(saved), Originals(live), routes
        same = {n for n, route in routes.items() if route.is_identity and route.link.source == n}
        self.touched = saved.weights.keys() - same
        """The saved weights that are no longer as they were, under their name."""
        before, after = (
            [(name, weight.frozen) for name, weight in side.weights.items() if not weight.buffer]
            for side in (saved, live)
        )
        self.shifts = bool(self.touched) or before != after
        """A position in a list of parameters may no longer mean what it did."""

    def outdates(self, path: Path, held: Held) -> bool:
        """Whether these saved tensors seem to be copies of weights, in places that changed."""
        if all(isinstance(key, str) for key in held):
            found = map(self.saved.resembled, held.values()) if self.touched else ()
            return any(name in self.touched for name in found)
        return self.shifts and (
            any(map(self.saved.resembled, held.values()))
            or any(c.readings and len(held) > 1 for c in self.saved.copies(path, held).values())
        )
