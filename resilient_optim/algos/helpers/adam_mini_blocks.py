"""Which elements of a parameter share a second moment under Adam-mini."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from functools import cache
from typing import Any, Literal, NamedTuple

from torch import nn

from ...schema.errors import InvalidArgumentError
from ...schema.slots import Shape
from ..core.param_names import Group

KINDS = ("element", "row", "column", "head", "qkv", "pieces", "tensor")
"""What a rule can ask for, besides a number of consecutive elements."""

OFFICIAL = {
    # The official class's attribute, the blocks that it stands for, and its substrings.
    "adam_block_names": ("element", ("bias",)),
    "fused_qkv_names": ("qkv", ("c_attn",)),
    "wqk_names": ("head", ("q_proj", "k_proj", "wq", "wk", "query", "key")),
    "embd_names": ("row", ("embed", "embd", "wte")),
    "output_names": ("row", ("lm_head", "output", "final_layer")),
    "wv_names": ("row", ("v_proj", "wv", "value")),
    "attn_proj_names": ("row", ("o_proj", "wo", "attn.proj")),
    "mlp_names": ("row", ("feed_forward", "linear", "mlp")),
}
GIST: tuple[tuple[str, str | int], ...] = (
    *((text, "element") for text in ("embed_tokens", "wte", "lm_head")),
    ("self_attn", 128),
    *((text, "pieces") for text in ("attn.attn.weight", "attn.qkv.weight")),
)
_UNDECAYED = {
    "official": re.compile(r"norm|bias|(?<![a-z])lnf?(?![a-z])", re.IGNORECASE),
    "gist": re.compile("norm|ln_f"),
}


class Blocks(NamedTuple):
    """`number` equal blocks: runs of whole rows, of whole columns, or of flattened elements."""

    along: Literal["element", "rows", "columns", "flat", "tensor"]
    number: int

    def describe(self, shape: Shape) -> str:
        if self.along in ("element", "tensor"):
            return {"element": "each element", "tensor": "whole tensor"}[self.along]
        length = {"rows": shape[0], "columns": shape[-1]}.get(self.along, math.prod(shape))
        unit, block_size = self.along.replace("flat", "elements"), length // self.number
        return f"each {unit[:-1]}" if block_size == 1 else f"{self.number} x {block_size} {unit}"


def is_decayed(name: str, group: Group) -> bool:
    return _is_decayed(name, group["partition"])


@cache
def _is_decayed(name: str, partition: str) -> bool:
    return not _UNDECAYED[partition].search(name)


def choose_blocks(name: str, shape: Shape, group: Group) -> Blocks:
    """By the first rule that matches. What does not divide falls back to rows, a vector to one."""
    kind, size = next(_matches(name, group), "tensor"), math.prod(shape)
    if kind == "element":
        return Blocks("element", size)
    if kind == "tensor" or not shape or not size:
        return Blocks("tensor", 1)
    if kind == "column" and len(shape) == 2:
        return Blocks("columns", shape[1])
    dim, heads, head_dim = group["dim"], group["n_heads"], group["head_dim"]
    transposed = kind == "qkv" and shape in ((dim, 2 * dim), (dim, 3 * dim))  # as in GPT-2
    if transposed and head_dim and shape[1] % head_dim == 0:
        return Blocks("columns", shape[1] // head_dim)
    block_size = kind if isinstance(kind, int) else 0
    if kind in ("head", "qkv"):
        block_size = head_dim * dim if head_dim else dim * dim // heads
    elif kind == "pieces":  # the query heads, and a key and a value for each group of them
        pieces = heads + 2 * (group["n_kv_heads"] or heads)
        block_size = 0 if size % pieces else size // pieces
    if block_size and size % block_size == 0:
        whole_rows = len(shape) > 1 and shape[0] % (size // block_size) == 0
        return Blocks("rows" if whole_rows else "flat", size // block_size)
    return Blocks("rows", shape[0]) if len(shape) > 1 else Blocks("tensor", 1)


def _matches(name: str, group: Group) -> Iterator[str | int]:
    lower = name.lower()
    yield from (kind for text, kind in group["overrides"] if text in name or text in lower)
    if group["partition"] == "gist":
        yield from (kind for text, kind in GIST if text in name)
    else:
        for key, (kind, _) in OFFICIAL.items():
            yield from (kind for text in group[key] if text in lower)


def check_overrides(overrides: Any) -> None:
    for rule in overrides if isinstance(overrides, tuple | list) else [None]:
        text, kind = rule if isinstance(rule, tuple | list) and len(rule) == 2 else (None, None)
        if not isinstance(text, str) or not (kind in KINDS or (type(kind) is int and kind > 0)):
            raise InvalidArgumentError(
                f"AdamMini: overrides must map parts of names to one of {KINDS} or to a number of "
                f"elements, not {rule or overrides!r}."
            )


def geometry_of(model: nn.Module) -> dict[str, int]:
    """The width and the head counts in a Transformers-style `config`, as far as it has them."""
    config: Any = next((m.config for m in model.modules() if hasattr(m, "config")), None)
    if config is not None and hasattr(config, "get_text_config"):
        config = config.get_text_config()
    spellings = {
        "dim": ("hidden_size", "n_embd", "d_model", "dim"),
        "n_heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
        "n_kv_heads": ("num_key_value_heads", "n_kv_heads", "n_query_groups"),
        "head_dim": ("head_dim", "d_kv"),
    }
    found = {}
    for key, names in spellings.items():
        values = (getattr(config, name, None) for name in names)
        if value := next((value for value in values if type(value) is int), None):
            found[key] = value
    return found
