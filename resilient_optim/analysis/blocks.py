"""Lay out a model's modules as a grid of blocks against kinds, from the numbers in their names."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

MOST_BLOCKS, MOST_KINDS = 128, 40
_SHALLOW, _DEEP = 12, 64
"""A model with fewer blocks than the first is cut one level deeper, up to the second."""
WHOLE = "(no block)"

Path = tuple[str, ...]


class BlockGrid(NamedTuple):
    blocks: list[str]
    kinds: list[str]
    cells: dict[str, tuple[int, int]]
    """Each module's row and column. Several may share them, as a layer's experts do."""


def grid(modules: Iterable[str]) -> BlockGrid:
    """`layers.3.mlp.up` is the kind `mlp.up` in the block `layers.3`. The order is kept."""
    paths = {module: _path(module) for module in modules}
    stacks = _stacks(paths.values())
    shallow, deep = (_cut(paths, stacks, depth) for depth in (1, 2))
    counts = [len({block for block, kind in cut.values() if kind}) for cut in (shallow, deep)]
    places = deep if counts[0] < _SHALLOW and counts[1] <= _DEEP else shallow

    blocks = list(dict.fromkeys(block for block, _ in places.values()))
    size = -(-len(blocks) // MOST_BLOCKS) or 1
    rows = {block: number // size for number, block in enumerate(blocks)}
    levels = zip(*(block[:-2] for block in blocks), strict=False)
    shared = len(list(takewhile(lambda words: len(set(words)) == 1, levels)))
    names = [".".join(block[shared:]) for block in blocks]
    runs = (names[start : start + size] for start in range(0, len(names), size))
    titles = [run[0] if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs]

    members = Counter(kind for _, kind in places.values())
    commonest = dict(members.most_common(MOST_KINDS))
    kinds = sorted((kind for kind in members if kind in commonest), key=lambda kind: not kind)
    columns = {kind: number for number, kind in enumerate(kinds)}
    rest = [f"({len(members) - len(kinds):,} others)"] if len(members) > len(kinds) else []
    cells = {m: (rows[block], columns.get(kind, len(kinds))) for m, (block, kind) in places.items()}
    return BlockGrid(titles, [_title(kind, kinds) for kind in kinds] + rest, cells)


def _path(module: str) -> Path:
    """Some tools join a module's path with underscores: `blocks_3_attn_q`."""
    flattened = re.search(r"_[0-9]+_", module)
    return tuple((re.sub(r"_([0-9]+)(?:_|$)", r".\1.", module) if flattened else module).split("."))


def _stacks(paths: Iterable[Path]) -> set[str]:
    """The names of lists whose members are built alike, unlike the steps of a `Sequential`."""
    members: dict[tuple[Path, Path], set[str]] = {}
    for path in paths:
        for at in range(1, len(path) - 1):
            if path[at].isdigit():
                members.setdefault((path[:at], path[at + 1 :]), set()).add(path[at])
    return {before[-1] for (before, _), numbers in members.items() if len(numbers) > 1}


def _cut(paths: dict[str, Path], stacks: set[str], depth: int) -> dict[str, tuple[Path, Path]]:
    """Each module's block and kind. The block ends at the first number, or at a later stack's."""
    starred, ends = {}, {}
    for module, path in paths.items():
        numbers = [at for at, word in enumerate(path) if word.isdigit()]
        inner = [at for at in numbers[1:] if path[at - 1] in stacks and at + 1 < len(path)]
        levels = numbers[:1] + inner
        starred[module] = tuple("*" if at in levels else word for at, word in enumerate(path))
        ends[module] = levels[:depth][-1] + 1 if levels else len(path)
    kinds = {starred[module][end:] for module, end in ends.items()}
    places = {}
    for module, path in paths.items():
        # A block with no number of its own, as in the middle of a UNet, has the others' kinds.
        earlier = range(1, ends[module]) if "*" in starred[module] else ()
        end = next((at for at in earlier if starred[module][at:] in kinds), ends[module])
        places[module] = path[:end], starred[module][end:]
    return places


def _title(kind: Path, kinds: list[Path]) -> str:
    """The shortest end of a kind that has two words, and that no other kind ends in."""
    for size in range(1, len(kind)):
        end = kind[-size:]
        words = sum(word != "*" and not word.isdigit() for word in end)
        if words > 1 and sum(other[-size:] == end for other in kinds) == 1:
            return ".".join(end)
    return ".".join(kind).rstrip(".") or WHOLE
