"""Fused weights, whose sections (q, k and v; the gates of an RNN) each grow at their own end."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping

import torch
from torch import Tensor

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
    if "lora_A" in name:
        return None
    if "lora_B" in name or _RECURRENT.search(name):
        axis = 0
    if _RECURRENT.search(name):
        square = saved.get(_RECURRENT.sub("weight_hh", source))
        rows, columns = square.shape if square and len(square.shape) == 2 else (1, 2)
        count, rest = divmod(rows, columns)
    elif _ATTENTION.search(name):
        # Under grouped queries the matrix is less than three times as long as it is wide.
        matrix = saved.get(re.sub(r"bias$", "weight", source), saved[source]).shape
        count, rest = 3, len(matrix) == 2 and "lora" not in name and max(matrix) != 3 * min(matrix)
    elif _MLP.search(name):
        count, rest = 2, 0
    else:
        return None
    if old[axis] == new[axis] or (count == 1 and not rest):
        return None
    if rest or old[axis] % count or new[axis] % count:
        return UNEQUAL
    return Sections(axis, (old[axis] // count,) * count, (new[axis] // count,) * count)
