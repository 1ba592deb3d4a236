"""Make the averages of the weights among the extras follow the same plan as the weights."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import getitem
from typing import Any

import torch
from torch import Tensor

from ..migration.copies import Copy, Edit, Path, Reading, held_in
from ..migration.gather import gather
from ..migration.losses import listed
from ..migration.matching.routes import transposed
from ..migration.plan import Plan
from ..schema.errors import MismatchError
from ..schema.snapshot import Snapshot, TensorRef
from ..tensors.refs import MemoryRef, dtype_name, is_whole
from .extras import Accessor, accessor
from .model import memory_of


@dataclass
class Followed:
    """An extra's saved state, in which the averages are laid out as the live ones are."""

    state: Any
    places: list[tuple[Path, Any]] = field(default_factory=list)
    """The container and the key of each average."""

    def in_place(self, state: Any, live: Any) -> Any:
        """Copy the averages into the live tensors, and return `state` with those in it."""
        own: dict[Path, dict[Any, Tensor]] = defaultdict(dict)
        with torch.inference_mode():  # the only mode that can write to any tensor
            for path, key in self.places:
                own[path][key] = _at(live, path)[key]
                own[path][key].copy_(_at(state, path)[key])
        for path, tensors in own.items():
            state = _replaced(state, path, _members(_at(state, path)) | tensors)
        return state

    def through(self, access: Accessor) -> Accessor:
        """An object that takes the tensors it is given then keeps its device and its dtype."""
        if not self.places:
            return access
        return Accessor(access.get, lambda state: access.set(self.in_place(state, access.get())))


class Averages:
    """Plans the extras of one load, and adds to its report. It changes no live object."""

    def __init__(self, saved: Snapshot, live: Snapshot, plan: Plan, *, keeps: bool) -> None:
        """`keeps` says that the model keeps the weights that were changed on purpose."""
        self.saved, self.live, self.plan, self.keeps = saved, live, plan, keeps
        self.report, self.routes = plan.report, plan.routes

    @cached_property
    def edit(self) -> Edit:
        return Edit(self.saved, self.live, self.routes)

    @cached_property
    def _own(self) -> set[Any]:
        refs = (weight.values for weight in self.live.weights.values())
        return {memory_of(ref.tensor) for ref in refs if isinstance(ref, MemoryRef)} - {None}

    def _is_own(self, tensor: Tensor) -> bool:
        """Whether this is one of the model's own tensors."""
        return memory_of(tensor) in self._own

    def follow(self, title: str, state: Any, item: Any) -> Followed:
        """`item` is the live extra, or None if the saved one was not asked for."""
        result, loose = Followed(state), dict(held_in(state))
        optimizers = [*self.saved.optimizers.values(), *self.live.optimizers.values()]
        shapes = {values.shape for held in loose.values() for values in held.values()} - {()}
        # Others are not even asked for their state, which can start a data loader.
        alike = any(weight.shape in shapes for weight in self.saved.weights.values())
        if not alike or not all(optimizer.named for optimizer in optimizers):
            return result
        live = access.get() if (access := accessor(item)) else item
        present = dict(held_in(live))
        # A part of the model is no average of it.
        if all(self._is_own(v.held) for held in present.values() for v in held.values()):
            present = {}
        news = {k: c for at in present.items() for k, c in self.edit.live.copies(*at).items()}
        olds = {
            place: old
            for at in (loose.items() if news else ())
            for place, old in self.edit.saved.copies(*at).items()
        }
        doubtful = False
        for place, new in news.items():
            old = olds.get(place)
            if old and (readings := self._settled(old, new)):
                tensors = self._carry(title, old, new, *readings)
                gone = readings[0].names
                rest = _members(_at(result.state, new.path))
                rest = {key: value for key, value in rest.items() if key not in gone}
                order = _members(_at(live, new.path))
                members = {key: None for key in order if key in rest or key in tensors}
                result.state = _replaced(result.state, new.path, members | rest | tensors)
                result.places += [(new.path, key) for key in tensors]
                loose[old.path] = {k: v for k, v in loose[old.path].items() if k not in gone}
                for twin in (olds[at] for at in olds.keys() - news.keys()):
                    if loose[twin.path] and (was := self._as_twin(twin, old, new, gone)):
                        carried = self._carry(title, twin, new, was, readings[1])
                        result.state = _replaced(result.state, twin.path, carried)
                        loose[twin.path] = {}
            elif new.related and (held := loose.get(new.path)):
                fits = all(k in held and held[k].shape == v for k, v in new.layout.items())
                if new.positional and not (fits and len(held) == len(new.held)):
                    raise MismatchError(
                        f"{title} holds a list of averages of the weights, and the saved list "
                        "does not fit it.",
                        ["Which parameter each saved average belongs to cannot be told."],
                        "Nothing was changed. Leave it out of extras, and build it after the load.",
                    )
                doubtful |= not fits or (new.positional and self.edit.shifts)
        for said in self.report.notes, self.report.warnings:  # a twin repeats its average's
            said[:] = dict.fromkeys(said)
        if doubtful or any(self.edit.outdates(*at) for at in loose.items()):
            self.report.warnings.append(
                f"{title} seems to hold a copy of the weights, and is loaded as it was saved: it "
                "does not follow the changes to the model. That is right for a teacher. An average "
                "follows if you build it from the edited model before the load, and pass it in "
                "extras."
            )
        return result

    def _as_twin(self, twin: Copy, old: Copy, new: Copy, names: dict[Any, str]) -> Reading | None:
        """Read a saved list that the live object lacks as a second copy of `old`'s weights.

        Such are the weights that an average puts aside while the model runs with its own.
        """
        alike = twin.positional and new.positional and twin.layout == old.layout
        if not (alike and self.edit.shifts):
            return None
        reading = next((each for each in twin.readings if each.names == names), None)
        return reading if reading and reading.related else None

    def _sources(self, name: str) -> list[str]:
        return [m.source for m in self.routes[name].source_maps] if name in self.routes else []

    def _settled(self, old: Copy, new: Copy) -> tuple[Reading, Reading] | None:
        """The weights that the saved and the live tensors stand for, if that can be told."""
        lives = [reading for reading in new.readings if reading.related] or new.readings
        saveds = list(old.readings)
        if old.positional and len(old.held) == len(new.held):  # an order of the caller's own
            same = ({k: "".join(self._sources(n)) for k, n in r.names.items()} for r in lives)
            saveds += [r for r in self.edit.saved.readings(old.held, same) if r.related]
        saveds = [reading for reading in saveds if reading.related] or saveds
        pairs = []
        for now in lives:
            sources = {source for name in now.names.values() for source in self._sources(name)}
            pairs += [(was, now) for was in saveds if not sources.isdisjoint(was.names.values())]
        if not pairs:
            return None

        def rank(pair: tuple[Reading, Reading]) -> tuple[float, ...]:
            """An average may be nearer to a frozen twin of its module than to the module."""
            was, now = pair
            frozen = all(self.live.weights[name].frozen for name in now.names.values())
            unused = set(was.names.values()).difference(*map(self._sources, now.names.values()))
            moves = not self.edit.shifts and was.names != now.names
            return now.distance, frozen, moves, len(unused), was.distance

        was, now = best = min(pairs, key=rank)
        for side, chosen in enumerate(best):
            if not chosen.related and any(pair[side] is not chosen for pair in pairs):
                return None
        return best if (was.related or now.related) and self._was_edited(old, new, *best) else None

    def _moved(self, was: Reading, now: Reading) -> list[Any]:
        """The live keys for which the saved tensor of the same key is not the right one."""
        return [
            key
            for key, name in now.names.items()
            if self._sources(name) != [was.names.get(key)] or not self.routes[name].is_identity
        ]

    def _was_edited(self, old: Copy, new: Copy, was: Reading, now: Reading) -> bool:
        """Whether the live copy has the model's new layout. A teacher's is still the saved one."""
        moved = self._moved(was, now)
        if not moved or old.layout != new.layout:
            return True
        weights = self.edit.live.values
        from_model = sum(new.held[k].distance_from(weights[now.names[k]]) for k in moved)
        from_saved = sum(new.held[k].distance_from(old.held[k]) for k in moved)
        unchanged = (torch.equal(new.held[k].held.cpu(), old.held[k].held) for k in moved)
        return 4 * from_model <= from_saved and (new.positional or not all(unchanged))

    def _carry(
        self, title: str, old: Copy, new: Copy, was: Reading, now: Reading
    ) -> dict[Any, Tensor]:
        """The averages by their live keys."""
        keys = {name: key for key, name in was.names.items()}
        tensors, used, fresh, casts = {}, set(), [], set()
        for key, name in now.names.items():
            live, sources = new.held[key].held, self._sources(name)
            if self._is_own(live) and all(self._is_saved(source) for source in sources):
                tensors[key] = live  # the model's own tensor, which is loaded with the weights
                used.update(sources)
            elif not sources or not keys.keys() >= set(sources) or self._is_kept(name):
                tensors[key] = self._weight(name, live).read().to("cpu", live.dtype, copy=True)
                fresh.append(name)
            else:
                held = [old.held[key if was.names.get(key) == s else keys[s]].held for s in sources]
                tensors[key] = self._routed(name, held, live)
                used.update(sources)
                casts |= {(each.dtype, live.dtype) for each in held if each.dtype != live.dtype}
        notes, warnings = self.report.notes, self.report.warnings
        if all(self._is_own(new.held[key].held) for key in tensors):
            return tensors
        if dropped := [name for name in keys if name not in used]:
            warnings.append(f"{title}: the saved averages of {listed(dropped)} are dropped.")
            self.report.lost += [] if title in self.report.lost else [title]
        if fresh:
            unsaved = any(self._sources(name) and not self._is_kept(name) for name in fresh)
            (warnings if unsaved else notes).append(
                f"{title}: the averages of {listed(fresh)} start from the model's weights."
            )
        for before, after in sorted(casts, key=str):
            (notes if torch.promote_types(before, after) == after else warnings).append(
                f"{title}: averages are cast from {dtype_name(before)} to {dtype_name(after)}."
            )
        if (moved := self._moved(was, now)) and new.positional and not was.related:
            warnings.append(
                f"{title}: the saved averages do not resemble the saved weights, so they are taken "
                "to be in the order of the saved parameters, unverified."
            )
        elif moved:
            notes.append(f"{title}: the averages follow their weights.")
        return tensors

    def _is_saved(self, source: str) -> bool:
        return source in self.saved.weights and bool(self.saved.weights[source].parts)

    def _is_kept(self, name: str) -> bool:
        """Whether the model keeps a changed weight, of which the saved average is no average."""
        unused = self.keeps and name not in self.plan.snapshot.weights
        return unused and any(map(self._is_saved, self._sources(name)))

    def _weight(self, name: str, average: Tensor) -> TensorRef:
        """The weight as it is after the load. Of a sharded one only the average is whole."""
        ref = self.plan.snapshot.weights.get(name, self.live.weights[name]).values
        ref = ref or self.live.weights[name].values
        return ref if ref is not None and is_whole(ref) else MemoryRef(average)

    def _routed(self, name: str, saved: list[Tensor], live: Tensor) -> Tensor:
        route = self.routes[name]
        saved = saved if route.factor == 1 else [each * route.factor for each in saved]
        if route.is_identity:
            return saved[0].to(live.dtype)
        pieces = [
            (transposed(MemoryRef(each)) if source.transposed else MemoryRef(each), source.maps)
            for each, source in zip(saved, route.source_maps, strict=True)
        ]
        shape, dtype = tuple(live.shape), dtype_name(live.dtype)
        return gather(shape, dtype, pieces, self._weight(name, live)).read()


def _at(state: Any, path: Path) -> Any:
    return reduce(getitem, path, state)


def _members(container: Any) -> dict[Any, Any]:
    return dict(container if isinstance(container, Mapping) else enumerate(container))


def _replaced(state: Any, path: Path, members: dict[Any, Any]) -> Any:
    """A copy of `state` in which the dict or list at `path` has other members."""
    if path:
        members = _members(state) | {path[0]: _replaced(state[path[0]], path[1:], members)}
    if isinstance(state, dict):
        result = copy.copy(state)
        result.clear()
        for key, member in members.items():
            result[key] = member
        return result
    if isinstance(state, Mapping):
        return members
    return (list if isinstance(state, list) else tuple)(members[i] for i in sorted(members))
