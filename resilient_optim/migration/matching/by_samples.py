"""Link whole tensors by the similarity of their samples.

A name holds until the evidence for another saved tensor is significant against it, and that tensor
is not accounted for: no live tensor that stays where it is resembles it.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping

import numpy as np

from ...schema.snapshot import Weight
from ..names import role_of
from .fingerprint import forms, has_values_of, is_distinctive, recorded
from .links import Link, Matching
from .nearest import nearest
from .similarity import SIGNIFICANT, Array, Likeness, evidence, likenesses, resemblance, resolution


class SampleMatcher:
    def __init__(self, matching: Matching) -> None:
        self.matching = matching
        self.live = {name: recorded(weight) for name, weight in matching.live.items()}
        # A saved tensor with hashes alone has the sample of a live one with the same hash.
        equal = {(w.shape, *forms(w)[:1]): self.live[name] for name, w in matching.live.items()}
        self.saved = {
            name: next(filter(None, (equal.get((w.shape, f)) for f in forms(w)[:1])), b"")
            or recorded(w)
            or next(filter(None, (equal.get((w.shape, f)) for f in forms(w))), b"")
            for name, w in matching.saved.items()
        }

    def compare(self, pairs: Iterable[tuple[str, str]]) -> None:
        """Add the likeness of each live tensor to a saved one, where it can be known."""
        matching, batches = self.matching, defaultdict(list)
        for name, source in pairs:
            live, saved = matching.live[name], matching.saved[source]
            if (name, source) in matching.likeness or live.shape != saved.shape:
                continue
            if len(self.live[name]) == len(self.saved[source]) > 0:
                batches[len(self.live[name]), live.dtype, saved.dtype].append((name, source))
            elif forms(live) and forms(saved):
                same = has_values_of(live, saved)
                matching.likeness[name, source] = Likeness("same" if same else "unclear", math.inf)
        for (_, *dtypes), batch in batches.items():
            ours = _rows(self.live, (name for name, _ in batch))
            theirs = _rows(self.saved, (source for _, source in batch))
            for (name, source), likeness in zip(
                batch, likenesses(ours, theirs, resolution(*dtypes)), strict=True
            ):
                if has_values_of(matching.live[name], matching.saved[source]):
                    likeness = Likeness("same", 0.0, likeness.spread)
                matching.likeness[name, source] = likeness

    def link(self, by_name: Mapping[str, Link]) -> None:
        """Link the tensors that the values identify, under their own name or another."""
        matching = self.matching
        own = {n: link.source for n, link in by_name.items() if n not in matching.links}
        self.compare(own.items())
        self._judge_model()
        held = {name: source for name, source in own.items() if self.shows(name, source)}
        for key in (_role_and_shape, lambda name, weight: weight.shape):
            wanted = self._challengers(key, held, own)
            held = self._settle(wanted, held, own)
        moves = {name: source for name, source in held.items() if source != own.get(name)}
        self.compare(moves.items())
        for name, source in held.items():
            basis = "weights" if name in moves else by_name[name].basis
            matching.links[name] = Link((source,), basis, confirmed=True)
        found = [matching.likeness[pair] for pair in held.items() if pair[1] in matching.trained]
        matching.is_related = matching.holds_weights or any(each.is_close for each in found)
        places = self._places()
        matching.kept_places = not matching.holds_weights and all(
            places[0][name] == places[1][source] for name, source in held.items()
        )

    def shows(self, name: str, source: str) -> bool:
        """Whether the values of a live tensor are evidence that it comes from a saved one."""
        matching = self.matching
        self.compare([(name, source)])
        likeness = matching.likeness.get((name, source))
        if likeness is None or not is_distinctive(matching.live[name]):
            return False
        seeded = matching.is_new and not matching.holds_weights and source in matching.trained
        return likeness.kind == "same" or (likeness.kind == "related" and not seeded)

    def _judge_model(self) -> None:
        matching = self.matching
        if matching.is_live:
            return
        trained = [n for n, w in matching.saved.items() if n in matching.trained]
        trained = [name for name in trained if is_distinctive(matching.saved[name])]
        live = [w for w in matching.live.values() if is_distinctive(w) and not w.buffer]
        present = {(weight.shape, forms(weight)[0]) for weight in live}
        equal = sum(
            any((matching.saved[name].shape, f) in present for f in forms(matching.saved[name]))
            for name in trained
        )
        matching.holds_weights = 2 * equal > min(len(trained), len(live))
        # Norms, biases and adapters start from constants, which a trained model has left.
        roles: dict[Hashable, list[Weight]] = defaultdict(list)
        for name, weight in matching.live.items():
            roles[role_of(name), len(weight.shape)].append(weight)
        constant = {
            role: resolution(weights[0].dtype)
            for role, weights in roles.items()
            if len(weights) > 1 and all(forms(w) and not is_distinctive(w) for w in weights)
        }
        for name in trained:
            eps = constant.get((role_of(name), len(matching.saved[name].shape)))
            if eps and self.saved[name]:
                (values,) = _rows(self.saved, [name])
                matching.is_new |= bool(np.ptp(values) > eps * np.abs(values).max())

    def _challengers(
        self, key: Callable[[str, Weight], Hashable], held: dict[str, str], own: dict[str, str]
    ) -> dict[str, str]:
        """The saved tensor with the same key that beats a live one's source and the runner-up."""
        matching = self.matching
        groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for name, weight in matching.live.items():
            exact = name in held and self.live[name] == self.saved[held[name]]
            if name not in matching.links and not exact and is_distinctive(weight):
                groups[key(name, weight), len(self.live[name])][0].append(name)
        for name, weight in matching.saved.items() if groups else ():
            if name not in matching.reserved and self.saved[name] and is_distinctive(weight):
                groups[key(name, weight), len(self.saved[name])][1].append(name)
        wanted = {}
        for names, sources in groups.values():
            if not sources or all(sources == [held.get(name)] for name in names):
                continue
            dtypes = {matching.live[n].dtype for n in names}
            eps = resolution(*dtypes | {matching.saved[s].dtype for s in sources})
            ours, theirs = _rows(self.live, names), _rows(self.saved, sources)
            best, second = nearest(ours, theirs, eps)
            bits = resemblance(ours, theirs[best], eps) - math.log2(len(names) * len(sources))
            bits = np.where(
                second < 0,
                bits,
                np.minimum(bits, evidence(ours, theirs[best], theirs[second], eps)),
            )
            for index in np.flatnonzero((best >= 0) & (bits >= SIGNIFICANT)):
                name, source = names[index], sources[best[index]]
                if source == held.get(name):
                    continue
                if name in held:
                    (incumbent,) = _rows(self.saved, [held[name]])
                    if evidence(ours[index], theirs[best[index]], incumbent, eps) < SIGNIFICANT:
                        continue
                wanted[name] = source
        self.compare(wanted.items())
        return self._without_other_causes(wanted, held, own)

    def _without_other_causes(
        self, wanted: dict[str, str], held: dict[str, str], own: dict[str, str]
    ) -> dict[str, str]:
        """Leave out the likenesses that a seed, or a frozen copy of a trained part, explains."""
        matching, named = self.matching, set(own.values())
        places = self._places() if wanted else ({}, {})
        same_names = len(own) == len(matching.live) == len(matching.saved)

        def counts(name: str, source: str) -> bool:
            live, saved = matching.live[name], matching.saved[source]
            incumbent = held.get(name) or (own[name] if same_names else None)
            if (
                incumbent
                and (incumbent in matching.trained) != (source in matching.trained)
                and live.frozen == matching.saved[incumbent].frozen
                and (same_names or role_of(name) != role_of(source))
            ):
                return False
            # One seed gives the same values at the same place, whatever is declared there now.
            seeded = places[0][name] == places[1][source] and not matching.holds_weights
            contested = role_of(name) != role_of(source) and (name in own or source in named)
            return self.shows(name, source) and not (seeded and contested and not saved.buffer)

        return {name: source for name, source in wanted.items() if counts(name, source)}

    def _settle(
        self, wanted: dict[str, str], held: dict[str, str], own: dict[str, str]
    ) -> dict[str, str]:
        """Move the tensors whose challenger is not accounted for, and those that must leave."""
        holders = defaultdict(list)
        for name, source in held.items():
            holders[source].append(name)
        # A tensor with a new name has no other source, and so displaces one that has a challenger.
        forced = [name for name in wanted if name not in own and name not in held]
        leaving = set(forced)
        for name in forced:
            displaced = [n for n in holders[wanted[name]] if n in wanted and n not in leaving]
            leaving.update(displaced)
            forced += displaced
        challengers = defaultdict(list)
        for name in wanted.keys() - leaving:
            challengers[wanted[name]].append(name)
        moves = dict(wanted)
        accounted = [source for name, source in held.items() if name not in wanted]
        accounted += self.matching.taken()
        for source in accounted:
            for name in challengers.pop(source, ()):
                del moves[name]
                accounted += [held[name]] if name in held else []
        # A tensor whose own name went to another is a copy of its challenger after all.
        gone = set(moves.values()) | self.matching.taken()
        copies = {n: s for n, s in wanted.items() if n not in held and own.get(n) in gone}
        return held | copies | moves

    def _places(self) -> tuple[dict[str, int], dict[str, int]]:
        """For each live and each saved tensor, the number of matrix entries declared before it."""

        def places(weights: Mapping[str, Weight]) -> dict[str, int]:
            sizes = (math.prod(w.shape) * (len(w.shape) > 1) for w in weights.values())
            return dict(zip(weights, itertools.accumulate(sizes, initial=0), strict=False))

        return places(self.matching.live), places(self.matching.saved)


def _role_and_shape(name: str, weight: Weight) -> Hashable:
    return role_of(name), weight.frozen, weight.shape


def _rows(samples: Mapping[str, bytes], names: Iterable[str]) -> Array:
    chosen = [samples[name] for name in names]
    values = np.frombuffer(b"".join(chosen), "<f4").reshape(len(chosen), -1)
    return np.where(np.isfinite(values), values, np.float32(0))
