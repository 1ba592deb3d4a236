"""Link whole tensors by the similarity of their samples.

A name holds until the evidence for another saved tensor is significant against it, and that tensor
is not accounted for: no live tensor that stays where it is resembles it.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping

import numpy as np
import torch

from ...schema.snapshot import Weight
from ...tensors.refs import is_whole
from ..names import role_of
from .fingerprint import (
    RECORDED,
    forms,
    has_values_of,
    is_distinctive,
    real,
    recorded,
    sample,
    take_fingerprints,
)
from .links import Link, Matching
from .nearest import NONE, nearest
from .similarity import SIGNIFICANT, Array, Likeness, evidence, likenesses, resemblance, resolution

_MORE = 4096
_BUDGET = 1 << 26
"""The saved elements that may be read to settle ties."""


class SampleMatcher:
    def __init__(self, matching: Matching) -> None:
        self.matching = matching
        self._budget = _BUDGET
        self._tied: set[str] = set()
        """Live tensors that another saved tensor of their kind fits as well as their source."""
        take_fingerprints([*matching.live.values(), *matching.saved.values()])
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
                    likeness = Likeness("same", 0.0, likeness.spread, likeness.rounding)
                matching.likeness[name, source] = likeness

    def link(self, by_name: Mapping[str, Link]) -> None:
        """Link the tensors that the values identify, under their own name or another."""
        matching = self.matching
        own = {n: link.source for n, link in by_name.items() if n not in matching.links}
        self.compare(own.items())
        self._judge_model()
        taken = self._taken()
        held = {n: s for n, s in own.items() if s not in taken and self.shows(n, s)}
        for key in (_role_and_shape, lambda name, weight: weight.shape):
            wanted = self._challengers(key, held, own)
            held = self._settle(wanted, held, own)
            if key is _role_and_shape:
                self._tied.update(name for name in wanted if held.get(name) != wanted[name])
        held = self._without_relatives(held, own)
        moves = {name: source for name, source in held.items() if source != own.get(name)}
        self.compare(moves.items())
        twins = Counter((_role_and_shape(n, w), self.saved[n]) for n, w in matching.saved.items())
        for name, source in held.items():
            kind = _role_and_shape(source, matching.saved[source])
            tied = name in self._tied or twins[kind, self.saved[source]] > 1
            if tied and name not in moves:
                continue  # its neighbours decide, or else its name
            basis = "weights" if name in moves else by_name[name].basis
            matching.links[name] = Link((source,), basis, confirmed=True)
        close = any(matching.likeness[pair].is_close for pair in held.items())
        matching.is_related = matching.holds_weights or close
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
        frozen = {name for name, weight in matching.saved.items() if weight.frozen}
        live = [
            weight
            for name, weight in matching.live.items()
            if is_distinctive(weight) and not (weight.buffer or (weight.frozen and name in frozen))
        ]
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
            role: weights
            for role, weights in roles.items()
            if all(forms(w) and not is_distinctive(w) for w in weights)
        }
        reset = []
        for name in trained:
            weights = constant.get((role_of(name), len(matching.saved[name].shape)))
            if weights and self.saved[name]:
                (values,) = _rows(self.saved, [name])
                if np.ptp(values) > resolution(weights[0].dtype) * np.abs(values).max():
                    reset.append(len(weights))
        vectors = sum(len(matching.saved[name].shape) == 1 for name in trained)
        matching.is_new = max(reset, default=0) > 1 or len(reset) > max(1, vectors / 2)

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

        def is_settled(name: str, sources: list[str]) -> bool:
            """Whether the only candidate is its source, or is known to be none."""
            likeness = matching.likeness.get((name, sources[0]))
            refuted = likeness is not None and not likeness.is_found
            return len(sources) == 1 and (refuted or held.get(name) == sources[0])

        wanted = {}
        for names, sources in groups.values():
            if not sources or all(is_settled(name, sources) for name in names):
                continue
            dtypes = {matching.live[n].dtype for n in names}
            eps = resolution(*dtypes | {matching.saved[s].dtype for s in sources})
            ours, theirs = _rows(self.live, names), _rows(self.saved, sources)
            own_rows = {source: index for index, source in enumerate(sources)}
            incumbents = np.array([own_rows.get(held.get(name, ""), NONE) for name in names])
            best, margins = _best(ours, theirs, incumbents, eps)
            if (margins < SIGNIFICANT).any() and (more := self._more_values(names, sources)):
                best, margins = _best(*more, incumbents, eps)
            for index in np.flatnonzero(best >= 0):
                name, source, margin = names[index], sources[best[index]], margins[index]
                if name in held and incumbents[index] == NONE:
                    (incumbent,) = _rows(self.saved, [held[name]])
                    margin = min(margin, evidence(ours[index], theirs[best[index]], incumbent, eps))
                if margin < SIGNIFICANT and key is _role_and_shape:
                    self._tied.add(name)
                elif margin >= SIGNIFICANT and source != held.get(name):
                    wanted[name] = source
        self.compare(wanted.items())
        return self._without_other_causes(wanted, held, own)

    def _more_values(self, names: list[str], sources: list[str]) -> tuple[Array, Array] | None:
        """Larger samples, to settle ties between copies that have drifted apart."""
        ours = [self.matching.live[name] for name in names]
        theirs = [self.matching.saved[source] for source in sources]
        refs = [w.values for w in ours + theirs if w.values is not None and is_whole(w.values)]
        size = math.prod(ours[0].shape)
        # Copies that are still equal on one side stay tied, whatever is read.
        distinct = [len({forms(weight)[0] for weight in side}) for side in (ours, theirs)]
        if distinct[1] < 2 or (distinct[0] == 1 < len(ours)) or size <= RECORDED:
            return None
        if len(refs) < len(ours + theirs) or size * len(theirs) > self._budget:
            return None
        self._budget -= size * len(theirs)
        values = torch.stack([real(sample(ref, _MORE)) for ref in refs]).nan_to_num(0.0, 0.0, 0.0)
        return values[: len(ours)].numpy(), values[len(ours) :].numpy()

    def _without_other_causes(
        self, wanted: dict[str, str], held: dict[str, str], own: dict[str, str]
    ) -> dict[str, str]:
        """Leave out the likenesses that a seed, or a frozen copy of a trained part, explains."""
        matching, named = self.matching, set(own.values())
        places = self._places() if wanted else ({}, {})
        same_names = len(own) == len(matching.live) == len(matching.saved)

        def counts(name: str, source: str) -> bool:
            live, saved = matching.live[name], matching.saved[source]
            if name in own and live.frozen == matching.saved[own[name]].frozen:
                # Layers can move across a fixed number of frozen ones. All else stays on its side.
                shifted = role_of(name) == role_of(source) and not (same_names or name in held)
                if (own[name] in matching.trained) != (source in matching.trained) and not shifted:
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
        accounted += self._taken()
        for source in accounted:
            for name in challengers.pop(source, ()):
                del moves[name]
                accounted += [held[name]] if name in held else []
        # A tensor whose own name went to another is a copy of its challenger after all.
        gone = set(moves.values()) | self._taken()
        copies = {n: s for n, s in wanted.items() if n not in held and own.get(n) in gone}
        return held | copies | moves

    def _without_relatives(self, held: dict[str, str], own: dict[str, str]) -> dict[str, str]:
        """A new part that merely resembles one still in place, as a teacher does, is no copy."""
        matching = self.matching

        def is_alike(name: str, source: str) -> bool:
            live, saved = matching.live[name], matching.saved[source]
            same_kind = role_of(name) == role_of(source) and live.frozen == saved.frozen
            return same_kind or own.get(name) == source or has_values_of(live, saved)

        claimed = {source for name, source in held.items() if is_alike(name, source)}
        claimed |= self._taken()
        for name, source in own.items():
            likeness = matching.likeness.get((name, source))
            if name not in held and not (likeness and likeness.kind == "unrelated"):
                claimed.add(source)
        return {n: s for n, s in held.items() if s not in claimed or is_alike(n, s)}

    def _taken(self) -> set[str]:
        """The saved tensors that a rule has placed, or that are the same live objects."""
        return {s for link in self.matching.links.values() if not link.copy for s in link.sources}

    def _places(self) -> tuple[dict[str, int], dict[str, int]]:
        """For each live and each saved tensor, the number of matrix entries declared before it."""

        def places(weights: Mapping[str, Weight]) -> dict[str, int]:
            sizes = (math.prod(w.shape) * (len(w.shape) > 1) for w in weights.values())
            return dict(zip(weights, itertools.accumulate(sizes, initial=0), strict=False))

        return places(self.matching.live), places(self.matching.saved)


def _best(ours: Array, theirs: Array, incumbents: Array, eps: float) -> tuple[Array, Array]:
    """Each row's nearest source if it is related, and its lead on the runner-up and incumbent."""
    best, second = nearest(ours, theirs, eps)
    bits = resemblance(ours, theirs[best], eps) - math.log2(len(ours) * len(theirs))
    best = np.where(bits >= SIGNIFICANT, best, NONE)
    leads = np.full(len(ours), np.inf)
    for rivals in (second, incumbents):
        if len(at := np.flatnonzero((best >= 0) & (rivals >= 0) & (rivals != best))):
            lead = evidence(ours[at], theirs[best[at]], theirs[rivals[at]], eps)
            leads[at] = np.minimum(leads[at], lead)
    return best, leads


def _role_and_shape(name: str, weight: Weight) -> Hashable:
    return role_of(name), weight.frozen, weight.shape


def _rows(samples: Mapping[str, bytes], names: Iterable[str]) -> Array:
    chosen = [samples[name] for name in names]
    values = np.frombuffer(b"".join(chosen), "<f4").reshape(len(chosen), -1)
    return np.where(np.isfinite(values), values, np.float32(0))
