"""Weights that do not grow at their end: fused ones (q, k and v; gates), and grids of positions."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from ...adapters.names import parse
from ...schema.slots import Shape
from ...schema.snapshot import Weight
from ..rules import Sections
from .indices import NEW

UNEQUAL = "unequal"
_ATTENTION = re.compile(
    r"(?:^|[._])(?:w?qkv|c_attn|in_proj_(?:weight|bias))(?:$|[._])", re.IGNORECASE
)
_MLP = re.compile(r"(?:^|\.)gate_up_proj(?:$|\.)")
_RECURRENT = re.compile(r"(?:weight|bias)_[ih]h(?=(?:_l\d+)?(?:_reverse)?$)")


def by_section(sections: Sections) -> Tensor:
    starts = itertools.accumulate(sections.old, initial=0)
    parts = []
    for start, old, new in zip(starts, sections.old, sections.new, strict=False):
        indices = torch.arange(new, device="cpu")
        parts.append((indices + start).masked_fill(indices >= old, NEW))
    return torch.cat(parts)


def fused_sections(
    name: str, old: Shape, new: Shape, saved: Mapping[str, Weight], source: str
) -> Sections | str | None:
    """The sections of a weight whose name says that it is fused; `UNEQUAL` if unknown."""
    axis = old.index(max(old))
    role = parts.role if (parts := parse(name)) else "copy"
    if role not in ("up", "magnitude", "copy"):  # these have an entry for each output
        return None
    if role == "up" or _RECURRENT.search(name):
        axis = 0
    if _RECURRENT.search(name):
        square = saved.get(_RECURRENT.sub("weight_hh", source))
        rows, columns = square.shape if square and len(square.shape) == 2 else (1, 2)
        count, rest = divmod(rows, columns)
    elif _ATTENTION.search(name):
        # Under grouped queries the matrix is less than three times as long as it is wide.
        matrix = saved.get(re.sub(r"bias$", "weight", source), saved[source]).shape
        count, rest = 3, len(matrix) == 2 and role == "copy" and max(matrix) != 3 * min(matrix)
    elif _MLP.search(name):
        count, rest = 2, 0
    else:
        return None
    if old[axis] == new[axis] or (count == 1 and not rest):
        return None
    if rest or old[axis] % count or new[axis] % count:
        return UNEQUAL
    return Sections(axis, (old[axis] // count,) * count, (new[axis] // count,) * count)


def is_grid(name: str, old: Shape, new: Shape) -> bool:
    """Whether a table that was resized looks like one entry for each patch of an image."""
    batched = len(old) > 2 and old[0] == 1
    axis = int(batched)
    # A few class or register tokens may stand beside a square of patches.
    square = old[axis] != new[axis] and any(
        all(
            n > extra + 1 and math.isqrt(n - extra) ** 2 == n - extra
            for n in (old[axis], new[axis])
        )
        for extra in (0, 1, 2, 5)
    )
    if re.search(r"(?<![a-z])pos", name.lower()):
        return len(old) > 1 and (square or (len(old) > 2 and old[:-1] != new[:-1]))
    return square and batched and len(old) == 3
