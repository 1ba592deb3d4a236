"""Which parameters can fill an optimizer's positions, given that it kept the model's order.

`named_parameters()` walks the tree of modules, so each module's parameters lie side by side.
The order of siblings is known from evidence or from convention, or it is open. Each search stops
at two answers, which is enough to know that there is no single one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cmp_to_key, partial
from itertools import combinations, pairwise

from ....adapters.names import KOHYA_MEMBERS, MEMBERS
from ....schema.slots import Shape

ShapeSequence = Sequence[Shape | None]
"""The shapes at some positions that are in model order. None where a position has no state."""
Tree = dict[str, "Tree"]

_CONVENTIONS = (
    ("weight", "bias"),
    ("in_proj_weight", "in_proj_bias"),
    MEMBERS,
    KOHYA_MEMBERS,
)
_MAX_STATES = 200_000


class SearchLimitError(Exception):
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
            words = sorted(tree, key=cmp_to_key(partial(self.compare, path)))
            certain = all(self.compare(path, a, b) < 0 for a, b in pairwise(words))
            for word in words:
                if word == _LEAF:
                    result.append(path[1:])
                else:
                    certain &= walk(f"{path}.{word}", tree[word])
            return certain

        return result, walk("", _tree(names))

    def allows(self, names: Sequence[str]) -> bool:
        """Whether no two neighbours are known to be the other way round in the model."""
        for first, second in pairwise(names):
            path = ""
            for a, b in zip(first.split("."), second.split("."), strict=False):
                if a != b:
                    if self.compare(path, a, b) > 0:
                        return False
                    break
                path += f".{a}"
        return True

    def arrange(self, shapes: Mapping[str, Shape], sequence: ShapeSequence) -> list[list[str]]:
        """Up to two possible orders of all these parameters that give the shapes of `sequence`."""
        if len(shapes) != len(sequence):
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
                raise SearchLimitError
            found: list[list[str]] = [] if left else [[]]
            for word in sorted(left):
                if len(found) > 1 or before.get((path, word), set()) & left:
                    continue
                child = f"{path}.{word}"
                if word == _LEAF:
                    heads = [[path[1:]]] if sequence[start] in (None, shapes[path[1:]]) else []
                else:
                    heads = fill(child, frozenset(trees[child]), start)
                tails = fill(path, left - {word}, start + sizes[child]) if heads else []
                found += [head + tail for head in heads for tail in tails]
            return found[:2]

        index("", _tree(shapes))
        try:
            return fill("", frozenset(trees[""]), 0)
        except RecursionError:
            raise SearchLimitError from None


_LEAF = "."
"""The child that stands for the parameter itself. No word of a name can be this."""


def _tree(names: Iterable[str]) -> Tree:
    root: Tree = {}
    for name in names:
        node = root
        for word in (*name.split("."), _LEAF):
            node = node.setdefault(word, {})
    return root


def interleavings(
    shapes: Mapping[str, Shape], sequences: Sequence[ShapeSequence]
) -> list[list[list[str]]]:
    """Up to two ways to assign parameters, in order, to the sequences. Some may be left over."""
    names = list(shapes)
    spare = len(names) - sum(map(len, sequences))
    surplus: Counter[Shape | None] = Counter(shapes.values())
    surplus.subtract(shape for sequence in sequences for shape in sequence)
    dealt: list[list[str]] = [[] for _ in sequences]

    def moves(name: str, skipped: int) -> Iterator[int]:
        """Put the parameter into each sequence that takes it, then into none, undoing each."""
        shape = shapes[name]
        for sequence, held in zip(sequences, dealt, strict=True):
            if len(held) < len(sequence) and sequence[len(held)] in (None, shape):
                used = int(sequence[len(held)] is None)
                if surplus[shape] >= used:
                    held.append(name)
                    surplus[shape] -= used
                    yield skipped
                    surplus[shape] += used
                    held.pop()
        if skipped < spare and surplus[shape] > 0:
            surplus[shape] -= 1
            yield skipped + 1
            surplus[shape] += 1

    if spare < 0 or not names:
        return [] if spare < 0 else [dealt]
    answers: list[list[list[str]]] = []
    dead: set[tuple[int, ...]] = set()
    # Depth first, on a stack of our own: a model has more parameters than Python has frames.
    stack: list[tuple[Iterator[int], tuple[int, ...], int]] = [(moves(names[0], 0), (0,), 0)]
    while stack and len(answers) < 2:
        choices, state, found = stack[-1]
        skipped = next(choices, None)
        if skipped is None:
            stack.pop()
            dead |= {state} if found == len(answers) else set()
            if len(dead) * len(sequences) > _MAX_STATES:
                raise SearchLimitError
        elif len(stack) == len(names):
            answers.append([list(held) for held in dealt])
        elif (state := (skipped, *map(len, dealt))) not in dead:
            stack.append((moves(names[len(stack)], skipped), state, len(answers)))
    return answers
