"""Tell the weights that were changed on purpose from those that trained on, or never trained."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ..containers.coding import decoded
from ..schema.plain import simplify
from ..schema.slots import Role
from ..schema.snapshot import Snapshot, Weight
from ..tensors.refs import is_whole, row_chunks
from .matching.fingerprint import forms, is_distinctive, real, recorded
from .matching.links import Matching
from .matching.routes import Route
from .matching.similarity import Array, Likeness
from .names import module_of, role_of, without_wrappers


class Changes(NamedTuple):
    """The parameters whose values are not their saved ones. Each list is in the model's order."""

    deliberate: list[str]
    doubtful: list[str]
    """They stand out from the rest, but a rollback or a newly built head could explain that."""
    others: list[str]


def find_changes(saved: Snapshot, matching: Matching, routes: Mapping[str, Route]) -> Changes:
    seen = {
        name: likeness
        for name, weight in matching.live.items()
        if name in routes and (likeness := routes[name].likeness) and not weight.buffer
    }
    differing = [name for name, likeness in seen.items() if likeness.kind != "same"]
    if not differing:
        return Changes([], [], [])
    judge = _Judge(saved, matching, routes, seen)
    suspects = [name for name in differing if routes[name].link.basis != "rule"]
    deliberate, doubtful = judge.verdict(suspects)
    if flagged := set(map(_module, deliberate + doubtful)):
        unset = {_module(n) for n in differing if _module(n) in flagged and judge.is_unset(n)}
        deliberate, doubtful = (
            [name for name in names if _module(name) not in unset]
            for names in (deliberate, doubtful)
        )
    # A module is changed as a whole, and so is a base weight with the adapter merged into it.
    modules = [{_module(name) for name in names} for names in (deliberate, doubtful)]
    changes = Changes([], [], [])
    for name in differing:
        in_merged = judge.merged and not judge.merged.isdisjoint(_ancestors(name))
        if _module(name) in modules[0] or in_merged:
            changes.deliberate.append(name)
        else:
            (changes.doubtful if _module(name) in modules[1] else changes.others).append(name)
    return changes


def _has_stray_bits(weight: Weight) -> bool:
    """Pointers and counts, read as floats, are subnormal or NaN."""
    chunks: Iterable[Array] = [np.frombuffer(recorded(weight), "<f4")]
    if (ref := weight.values) and is_whole(ref):
        chunks = (real(ref.read(rows)).numpy(force=True) for rows in row_chunks(ref.shape))
    smallest = np.finfo(np.float32).smallest_normal
    return any(((values != 0) & ~(np.abs(values) >= smallest)).any() for values in chunks)


def _module(name: str) -> str:
    """A parameter of the root, or of a list of parameters, is a module of its own."""
    module, _, leaf = without_wrappers(name).rpartition(".")
    return name if leaf.isdecimal() else module or name


def _ancestors(name: str) -> list[str]:
    """The modules above a tensor's own."""
    words = module_of(without_wrappers(name)).split(".")
    return [".".join(words[:length]) for length in range(1, len(words))]


class _Judge:
    def __init__(
        self,
        saved: Snapshot,
        matching: Matching,
        routes: Mapping[str, Route],
        seen: Mapping[str, Likeness],
    ) -> None:
        self.saved, self.matching, self.seen = saved, matching, seen
        self.sources = {name: routes[name].link.source for name in seen}
        self.resized = {name for name in seen if not routes[name].is_identity}
        self.trained = {
            name: None
            for name, source in self.sources.items()
            if source in matching.trained
            and not (matching.live[name].frozen or matching.saved[source].frozen)
        }
        self.frozen = {
            name: None
            for name, source in self.sources.items()
            if matching.saved[source].frozen
            and source not in matching.trained
            and is_distinctive(matching.live[name])
        }
        self.merged: set[str] = set()
        """The modules whose frozen weight changed beneath an adapter."""

    def verdict(self, suspects: list[str]) -> tuple[list[str], list[str]]:
        """The deliberate and the doubtful changes."""
        seen, matching = self.seen, self.matching
        if matching.is_live:
            return suspects, []
        merged = self._merged(suspects)
        self.merged = set(map(_module, merged))
        if matching.is_new:
            suspects = [name for name in suspects if is_distinctive(matching.live[name])]
        deliberate = merged + [n for n in suspects if seen[n].masked and not matching.is_new]
        replaced = [n for n in suspects if seen[n].kind == "unrelated" and n in self.trained]
        if changed := self._among_untouched(suspects):
            trained_on = [name for name in changed if seen[name].kind != "unrelated"]
            trained_on = [name for name in trained_on if name not in deliberate]
            if self._is_like_training(trained_on, changed):
                return deliberate + replaced, changed
            return deliberate + changed, []
        # Vectors mostly start from constants, and so are soon far from any earlier values. So is
        # a matrix that began at zero, though it has moved no further than the others.
        matrices = {n: seen[n] for n in self.trained if len(matching.live[n].shape) > 1}
        peers = [likeness for likeness in matrices.values() if likeness.is_found]
        doubtful = []
        if 2 * len(peers) > len(matrices) or 2 * sum(p.is_close for p in peers) > len(peers):
            drift = statistics.median(peer.drift for peer in peers)
            doubtful = [n for n in replaced if n in matrices and seen[n].drift > 1.5 * drift]
        if 2 * sum(seen[name].is_close for name in self.frozen) > len(self.frozen):
            doubtful += [n for n in suspects if n in self.frozen and seen[n].kind == "unrelated"]
        deliberate += [name for name in doubtful if name in self.resized]
        zeroed = [
            n for n in suspects if seen[n].zeroed and seen[n].is_found and not matching.is_new
        ]
        return deliberate, doubtful + zeroed

    def is_unset(self, name: str) -> bool:
        """Whether it holds what nobody writes, as uninitialised memory from `to_empty` does."""
        live, saved = self.matching.live[name], self.matching.saved[self.sources[name]]
        return _has_stray_bits(live) and not _has_stray_bits(saved)

    def _merged(self, suspects: list[str]) -> list[str]:
        """Frozen weights that differ under adapters, while most others are the same."""
        matching = self.matching
        adapted = {
            module
            for name in matching.trained
            if len(matching.saved[name].shape) > 1
            for module in _ancestors(name)
        }
        frozen = [name for name in self.frozen if _module(self.sources[name]) not in adapted]
        others = [self.seen[name].kind == "same" for name in frozen]
        if 2 * sum(others) < len(others):
            return []
        changed = [n for n in suspects if n in self.frozen and _module(self.sources[n]) in adapted]
        if others or (changed and self._holds_trained_values()):
            return changed
        return [name for name in changed if self.seen[name].kind == "related"]

    def _holds_trained_values(self) -> bool:
        """Whether a tensor that was training has exactly its saved values, as no new model has."""
        return any(
            self.seen[name].kind == "same"
            and is_distinctive(self.matching.live[name])
            and self._was_moving(self.sources[name])
            for name in self.trained
        )

    def _among_untouched(self, suspects: list[str]) -> list[str]:
        """The suspects, if at least as many trained tensors have exactly their saved values."""
        seen, matching = self.seen, self.matching
        same = [name for name in self.trained if seen[name].kind == "same"]
        same = [name for name in same if is_distinctive(matching.live[name])]
        if not same or matching.is_new:
            return []
        # Steps below the rounding of 16-bit weights show only in the smallest tensors.
        rounding = statistics.median(seen[name].rounding for name in same)
        copies = {forms(matching.live[name])[0] for name in same}
        changed = [
            name
            for name in suspects
            if not 0 < seen[name].drift <= max(rounding, seen[name].rounding) / 2
            and copies.isdisjoint(self._frozen_form(name))
        ]
        if not changed:
            return []
        count = sum(name in self.trained for name in suspects)
        moving = (name for name in same if self._was_moving(self.sources[name]))
        return changed if all(next(moving, None) for _ in range(max(count, 1))) else []

    def _frozen_form(self, name: str) -> list[str]:
        weight = self.matching.live[name]
        return forms(weight)[:1] if weight.frozen else []

    def _was_moving(self, source: str) -> bool:
        """False for a tensor that training leaves as it is: it has no gradients, or no rate."""
        for optimizer in self.saved.optimizers.values():
            if source not in optimizer.params:
                continue
            stopped = [g for g in optimizer.groups if simplify(g.options.get("lr")) == 0]
            if len(stopped) < len(optimizer.groups) and any(source in g.params for g in stopped):
                return False
            for held in optimizer.params[source].slots.values():
                if held.slot.role in (Role.AVERAGE, Role.SUM) and held.slot.power == 1:
                    values = decoded(held)
                    return any(values.read(rows).any() for rows in row_chunks(values.shape))
        return True

    def _is_like_training(self, names: Collection[str], changed: Collection[str]) -> bool:
        """Training moves whole modules, and every kind of tensor, though not every expert."""
        modules = defaultdict(list)
        for name in self.trained:
            modules[_module(name)].append(name)
        moved = set(names)
        if any(len(members) > 1 and moved.issuperset(members) for members in modules.values()):
            return True
        roles = {role_of(name) for name in self.trained}
        return len(moved) > 1 and 2 * len(roles & set(map(role_of, moved))) > len(roles)
