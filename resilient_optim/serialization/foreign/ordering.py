"""Which parameters can fill an optimizer's positions, given that it kept the model's order.

`named_parameters()` walks the tree of modules, so each module's parameters lie side by side.
The order of siblings is known from evidence or from convention, or it is open. Each search stops
at two answers, which is enough to know that there is no single one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cmp_to_key
from itertools import combinations

from ...schema.slots import Shape

Run = Sequence[Shape | None]
"""The shapes at some positions that are in model order. None where a position has no state."""
Tree = dict[str, "Tree"]

_CONVENTIONS = (
    ("weight", "bias"),
    ("in_proj_weight", "in_proj_bias"),
    (
        *("base_layer", "lora_A", "lora_B", "lora_E"),
        *("lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector"),
    ),
)
_MAX_STATES = 200_000


class UndecidedError(Exception):
    """There are too many possibilities to go through."""


class Order:
    def __init__(self, known: Iterable[Sequence[str]]) -> None:
        self._ranks: list[dict[str, int]] = []
        for names in known:
            ranks: dict[str, int] = {}
            for name in names:
                path = ""
                for word in name.split("."):
                    path += f".{word}"
                    ranks.setdefault(path, len(ranks))
            self._ranks.append(ranks)

    def compare(self, path: str, a: str, b: str) -> int:
        """Negative if the child `a` of the module at `path` comes before `b`; 0 if unknown."""
        for ranks in self._ranks:
            if f"{path}.{a}" in ranks and f"{path}.{b}" in ranks:
                return ranks[f"{path}.{a}"] - ranks[f"{path}.{b}"]
        if a.isdecimal() and b.isdecimal():
            return int(a) - int(b)
        return next((c.index(a) - c.index(b) for c in _CONVENTIONS if a in c and b in c), 0)

    def sort(self, names: Iterable[str]) -> tuple[list[str], bool]:
        """The names in order, and whether that order is the only one possible."""
        result: list[str] = []

        def walk(path: str, tree: Tree) -> bool:
            words = sorted(tree, key=cmp_to_key(lambda a, b: self.compare(path, a, b)))
            certain = all(
                self.compare(path, a, b) < 0 for a, b in zip(words, words[1:], strict=False)
            )
            for word in words:
                if word == _LEAF:
                    result.append(path[1:])
                else:
                    certain &= walk(f"{path}.{word}", tree[word])
            return certain

        return result, walk("", _tree(names))

    def allows(self, names: Sequence[str]) -> bool:
        """Whether no two neighbours are known to be the other way round in the model."""
        for first, second in zip(names, names[1:], strict=False):
            path = ""
            for a, b in zip(first.split("."), second.split("."), strict=False):
                if a != b:
                    if self.compare(path, a, b) > 0:
                        return False
                    break
                path += f".{a}"
        return True

    def arrange(self, shapes: Mapping[str, Shape], run: Run) -> list[list[str]]:
        """Up to two possible orders of all these parameters that give the shapes of `run`."""
        if len(shapes) != len(run):
            return []
        trees: dict[str, Tree] = {}
        sizes: dict[str, int] = {}
        before: dict[tuple[str, str], set[str]] = {}

        def index(path: str, tree: Tree) -> int:
            trees[path] = tree
            for a, b in combinations(tree, 2):
                if sign := self.compare(path, a, b):
                    before.setdefault((path, b if sign < 0 else a), set()).add(a if sign < 0 else b)
            sizes[path] = sum(index(f"{path}.{w}", t) for w, t in tree.items()) if tree else 1
            return sizes[path]

        @cache
        def fill(path: str, left: frozenset[str], start: int) -> list[list[str]]:
            if fill.cache_info().currsize > _MAX_STATES:
                raise UndecidedError
            found: list[list[str]] = [] if left else [[]]
            for word in sorted(left):
                if len(found) > 1 or before.get((path, word), set()) & left:
                    continue
                child = f"{path}.{word}"
                if word == _LEAF:
                    heads = [[path[1:]]] if run[start] in (None, shapes[path[1:]]) else []
                else:
                    heads = fill(child, frozenset(trees[child]), start)
                tails = fill(path, left - {word}, start + sizes[child]) if heads else []
                found += [head + tail for head in heads for tail in tails]
            return found[:2]

        index("", _tree(shapes))
        try:
            return fill("", frozenset(trees[""]), 0)
        except RecursionError:
            raise UndecidedError from None


_LEAF = "."
"""The child that stands for the parameter itself. No word of a name can be this."""


def _tree(names: Iterable[str]) -> Tree:
    root: Tree = {}
    for name in names:
        node = root
        for word in (*name.split("."), _LEAF):
            node = node.setdefault(word, {})
    return root


def deal(shapes: Mapping[str, Shape], runs: Sequence[Run]) -> list[list[list[str]]]:
    """Up to two ways to deal parameters, in their order, into the runs. Some may be left over."""
    spare = len(shapes) - sum(map(len, runs))
    left = Counter(shapes.values())
    # By how far each run is filled: up to two histories, as linked lists of (earlier, name, run).
    states: dict[tuple[int, ...], list[tuple | None]] = {(0,) * len(runs): [None]}
    wanted = [_still_wanted(run) for run in runs]
    work = 0
    for done, (name, shape) in enumerate(shapes.items(), 1):
        left[shape] -= 1
        following: dict[tuple[int, ...], list[tuple | None]] = {}
        for filled, histories in states.items():
            moves = [(filled, histories)] if done - sum(filled) <= spare else []
            for i, run in enumerate(runs):
                if filled[i] < len(run) and run[filled[i]] in (None, shape):
                    after = (*filled[:i], filled[i] + 1, *filled[i + 1 :])
                    moves.append((after, [(history, name, i) for history in histories]))
            for after, extended in moves:
                if sum(w[n][shape] for w, n in zip(wanted, after, strict=True)) <= left[shape]:
                    following[after] = [*following.get(after, ()), *extended][:2]
            work += len(moves)
            if work > _MAX_STATES + 2 * len(shapes):
                raise UndecidedError
        states = following
    return [_dealt(history, len(runs)) for history in states.get(tuple(map(len, runs)), ())]


def _still_wanted(run: Run) -> list[Counter[Shape | None]]:
    counts: list[Counter[Shape | None]] = [Counter()]
    for shape in reversed(run):
        counts.append(counts[-1] + Counter([shape]))
    return counts[::-1]


def _dealt(history: tuple | None, runs: int) -> list[list[str]]:
    names: list[list[str]] = [[] for _ in range(runs)]
    while history is not None:
        history, name, run = history
        names[run].append(name)
    return [run[::-1] for run in names]
