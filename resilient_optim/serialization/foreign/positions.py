"""Find the only assignment of names to positions that fits, or say why there is not just one.

The one assumption is that each group lists its parameters in the model's order. Whatever was
frozen, and however the rest was split, names are given only if one answer fits the shapes. If
several do, the live model's frozen flags, the customary decay groups and the live optimizer's own
groups are tried, in that order.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from ...algos.state_dicts.parsed import ParsedGroup
from ...schema.plain import simplify
from ...schema.slots import Shape
from ...schema.snapshot import OptimizerState
from .models.model_info import ModelInfo, alignment
from .models.ordering import Order, SearchLimitError, interleavings

Answer = list[list[str]]
"""The names, by group and position."""
Pool = dict[str, Shape]

_TRAINER_EXEMPT = re.compile(r"bias|layernorm|rmsnorm|(?:^|\.)norm(?:$|\.)|_norm(?:$|\.)")
_EXEMPTIONS: tuple[Callable[[str, Shape], bool], ...] = (
    lambda name, shape: len(shape) < 2,
    lambda name, shape: "bias" in name,
    lambda name, shape: "bias" in name or "LayerNorm.weight" in name,
    lambda name, shape: len(shape) < 2 or bool(re.search(r"embed|wte|wpe", name)),
)
"""The customary ways to exempt parameters from weight decay, beside the Trainer's."""


class AmbiguousNamesError(Exception):
    """No assignment fits, or several do. The message says which."""


@dataclass
class NamingEvidence:
    info: ModelInfo
    """The model as it was saved, or else as it was given."""
    given: ModelInfo | None
    """The model as it is now, with the names of `info`."""
    live: list[OptimizerState]
    trainer: bool


def could_hold(info: ModelInfo, groups: list[ParsedGroup]) -> bool:
    shapes = [entry.shape for group in groups for entry in group.entries]
    available = Counter(weight.shape for weight in info.parameters.values())
    return (
        len(shapes) <= available.total()
        and Counter(s for s in shapes if s is not None) <= available
    )


def resolve_names(groups: list[ParsedGroup], evidence: NamingEvidence) -> tuple[Answer, str]:
    """The names, and a phrase that says what they were inferred from."""
    info = evidence.info
    if info.listed is not None:
        return listed(groups, info), f"the list in {info.source}"
    order = Order(info.orders)
    for pool, proviso in _pools(evidence) if evidence.trainer and len(groups) == 2 else ():
        if len(answers := _split(groups, pool, order, _trainer_rule(info), 1)) == 1:
            return answers[0], f"the Trainer's groups over {info.source}{proviso}"
    answers, basis = _search(groups, evidence, order)
    lived = _as_live(groups, evidence)
    if lived and not answers and not _in_order(lived, groups, order):
        # Another order than the model's is accepted only if the model's does not fit.
        plain = [order.sort(names)[0] for names in lived]
        if _fits(plain, groups, {name: w.shape for name, w in info.weights.items()}):
            answers = [plain, lived]
    if lived and (not answers or (len(answers) > 1 and _in_order(lived, groups, order))):
        return lived, "the live optimizer, on the assumption that the saved one was built like it"
    if len(answers) == 1 and lived not in (None, answers[0]):
        assert lived is not None
        # If the model itself has been reordered since, the live optimizer just follows that.
        edited = evidence.given and _in_order(lived, groups, Order(evidence.given.orders))
        if not edited or _in_order(lived, groups, order):
            raise AmbiguousNamesError(
                f"{_difference(answers[0], lived)}, as in the live optimizer."
            )
    if len(answers) > 1:
        raise AmbiguousNamesError(f"{_difference(*answers[:2])}, for all that {info.source} shows.")
    if not answers:
        raise AmbiguousNamesError(f"Its shapes do not single out an order of {info.source}.")
    return answers[0], basis


def listed(groups: list[ParsedGroup], info: ModelInfo) -> Answer:
    """The names from a user's list, by group or flat, after checking them against the shapes."""
    names = info.listed if isinstance(info.listed, list) else []
    sizes = [len(group.entries) for group in groups]
    if all(isinstance(name, str) for name in names) and len(names) == sum(sizes):
        rest = iter(names)
        names = [[next(rest) for _ in range(size)] for size in sizes]
    if [len(part) if isinstance(part, list) else None for part in names] != sizes:
        raise AmbiguousNamesError(f"The list in {info.source} is not of groups of {sizes} names.")
    flat = [name for part in names for name in part]
    if not all(isinstance(name, str) for name in flat) or len(set(flat)) < len(flat):
        raise AmbiguousNamesError(f"The list in {info.source} is not of distinct names.")
    shapes = {name: weight.shape for name, weight in info.weights.items()}
    if shapes and not _fits(names, groups, shapes):
        raise AmbiguousNamesError(f"The list in {info.source} does not fit the weights and shapes.")
    return names


def _pools(evidence: NamingEvidence) -> Iterator[tuple[Pool, str]]:
    """The sets of parameters that may have been trained: all, then those the given model trains."""
    given = evidence.given
    weights = evidence.info.parameters
    # A live model's flags may have changed since the save, but an adapter's file is reliable.
    pool = {n: w.shape for n, w in weights.items() if not (w.frozen and w.parts)}
    yield pool, ""
    frozen = {name for name, weight in given.weights.items() if weight.frozen} if given else set()
    if not frozen.isdisjoint(pool):
        thawed = {name: shape for name, shape in pool.items() if name not in frozen}
        yield thawed, ", taking the same parameters to have been frozen as are now"


def _search(
    groups: list[ParsedGroup], evidence: NamingEvidence, order: Order
) -> tuple[list[Answer], str]:
    info = evidence.info
    open_: list[Answer] = []
    for pool, proviso in _pools(evidence):
        answers = _possible(groups, pool, order)
        for prefix in info.parts:
            part = {name: shape for name, shape in pool.items() if name.startswith(prefix)}
            answers += [a for a in _possible(groups, part, order) if a not in answers]
        if len(answers) == 1:
            return answers, f"the shapes and the order of {info.source}{proviso}"
        customary = _customary(groups, pool, order, info)
        if len(customary) == 1:
            return customary, f"the customary decay groups over {info.source}{proviso}"
        open_ = customary or answers or open_
    return open_, ""


def _possible(groups: list[ParsedGroup], pool: Pool, order: Order) -> list[Answer]:
    """Up to two answers in which each group is in model order."""
    shapes = [[entry.shape for entry in group.entries] for group in groups]
    wanted = Counter(shape for sequence in shapes for shape in sequence)
    if None not in wanted:
        pool = {name: shape for name, shape in pool.items() if shape in wanted}
        owners = {shape: name for name, shape in pool.items()}
        if len(pool) == len(owners) == len(wanted) == wanted.total():  # No order is needed.
            return [
                [[owners[shape] for shape in sequence if shape is not None] for sequence in shapes]
            ]
    places = list(_sequences(groups))
    sequences = [[shapes[g][i] for g, i in sequence] for sequence in places]
    names, certain = order.sort(pool)
    try:
        if certain:
            found = interleavings({name: pool[name] for name in names}, sequences)
        else:
            found = _arranged(sequences, pool, order)
    except SearchLimitError:
        return []
    answers = []
    for dealt in found:
        at = {
            p: n
            for sequence, part in zip(places, dealt, strict=True)
            for p, n in zip(sequence, part, strict=True)
        }
        answers.append(
            [[at[g, i] for i in range(len(sequence))] for g, sequence in enumerate(shapes)]
        )
    return answers


def _sequences(groups: list[ParsedGroup]) -> Iterator[list[tuple[int, int]]]:
    """The (group, index) of positions that are in model order among themselves."""
    for g, group in enumerate(groups):
        sequences: dict[Any, list[tuple[int, int]]] = {}
        for i, entry in enumerate(group.entries):
            key = (entry.shape or i) if group.sorted_by_shape else None
            sequences.setdefault(key, []).append((g, i))
        yield from sequences.values()


def _arranged(sequences: list[list[Shape | None]], pool: Pool, order: Order) -> list[Answer]:
    """With an order that is partly open, the shapes alone must say a parameter's sequence."""
    if len(sequences) > 1 and any(None in sequence for sequence in sequences):
        return []
    if any(set(a) & set(b) for a, b in combinations(sequences, 2)):
        return []
    answers: list[Answer] = [[]]
    for sequence in sequences:
        members = {
            name: shape for name, shape in pool.items() if shape in sequence or None in sequence
        }
        orders = order.arrange(members, sequence)
        answers = [[*answer, names] for answer in answers for names in orders][:2]
    return answers


def _trainer_rule(info: ModelInfo) -> Callable[[str, Shape], bool]:
    norms = info.layer_norms or ()
    return lambda name, shape: name in norms or bool(_TRAINER_EXEMPT.search(name.lower()))


def _customary(
    groups: list[ParsedGroup], pool: Pool, order: Order, info: ModelInfo
) -> list[Answer]:
    decays = [bool(group.options.get("weight_decay")) for group in groups]
    if sorted(decays) != [False, True]:
        return []
    answers: list[Answer] = []
    for rule in (_trainer_rule(info), *_EXEMPTIONS):
        split = _split(groups, pool, order, rule, decays.index(False))
        answers += [answer for answer in split if answer not in answers]
    return answers


def _split(
    groups: list[ParsedGroup],
    pool: Pool,
    order: Order,
    exempt: Callable[[str, Shape], bool],
    exempt_group: int,
) -> list[Answer]:
    """The answers if the whole pool was split in two by a rule."""
    answers: list[Answer] = [[]]
    for index, group in enumerate(groups):
        members = {n: s for n, s in pool.items() if exempt(n, s) == (index == exempt_group)}
        found = _possible([group], members, order) if len(members) == len(group.entries) else []
        answers = [answer + more for answer in answers for more in found][:2]
    return answers


def _as_live(groups: list[ParsedGroup], evidence: NamingEvidence) -> Answer | None:
    """The live optimizer's names, if its groups match the saved ones in sizes, shapes and rates."""
    shapes = {name: weight.shape for name, weight in evidence.info.parameters.items()}
    filled = [group for group in groups if group.entries]
    answers = []
    for optimizer in evidence.live:
        theirs = [group for group in optimizer.groups if group.params]
        if len(theirs) != len(filled):
            continue
        names = alignment(optimizer.params, shapes)
        parts = iter([names.get(name, name) for name in group.params] for group in theirs)
        answer = [next(parts) if group.entries else [] for group in groups]
        for part, group in zip(answer, groups, strict=True):
            if group.sorted_by_shape:
                part.sort(key=lambda name: shapes.get(name, ()), reverse=True)
        options = [group.options for group in filled], [g.options for g in theirs]
        if _fits(answer, groups, shapes) and not _swapped(*options):
            answers.append(answer)
    return answers[0] if len(answers) == 1 else None


def _swapped(saved: list[dict[str, Any]], live: list[dict[str, Any]]) -> bool:
    """Whether the group with the higher rate or decay was first, and now is second."""
    for keys in (("initial_lr", "lr"), ("weight_decay",)):
        was, now = (
            [simplify(next((group[k] for k in keys if k in group), None)) for group in side]
            for side in (saved, live)
        )
        if all(isinstance(value, int | float) for value in was + now):
            pairs = combinations(set(zip(was, now, strict=True)), 2)
            if any((a - b) * (x - y) < 0 for (a, x), (b, y) in pairs):
                return True
    return False


def _fits(answer: Answer, groups: list[ParsedGroup], shapes: Pool) -> bool:
    return all(
        len(names) == len(group.entries)
        and all(
            name in shapes and entry.shape in (None, shapes[name])
            for name, entry in zip(names, group.entries, strict=True)
        )
        for names, group in zip(answer, groups, strict=True)
    )


def _in_order(answer: Answer, groups: list[ParsedGroup], order: Order) -> bool:
    return all(order.allows([answer[g][i] for g, i in sequence]) for sequence in _sequences(groups))


def _difference(one: Answer, other: Answer) -> str:
    pairs = zip((n for part in one for n in part), (n for part in other for n in part), strict=True)
    position, (a, b) = next((i, pair) for i, pair in enumerate(pairs) if pair[0] != pair[1])
    return f"Position {position} may be {a} or {b}"
