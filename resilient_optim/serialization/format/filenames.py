"""The names of checkpoints' files and folders.

Garbage collection deletes only files that match `SHARD_NAME`, `SHARED_NAME` or `TEMPORARY_NAME`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

SHARED = "shared"
"""The directory, beside a checkpoint's own, of files that several checkpoints refer to."""
FROZEN = "frozen"
"""The kind of shard in that directory. It holds frozen weights."""
SECTIONS = ("model", "optimizer", "extras")
INDEX = "index"
"""The kind of shard in which a rank lists its pieces of sharded tensors."""

_REST = r"-(?P<save>[0-9a-f]{12,32})-[0-9]{5,}\.safetensors"
SHARD_NAME = re.compile(f"(?:{'|'.join((*SECTIONS, INDEX))}){_REST}")
SHARED_NAME = re.compile(FROZEN + _REST)
TEMPORARY_NAME = re.compile(r"manifest\.json\.[0-9a-f]{16}\.tmp")
STEP_NAME = re.compile(r"step-(0|[1-9][0-9]{0,18})")
_NUMBERED = re.compile(r"checkpoint[-_]([0-9]+)")


def shard_name(section: str, save: str, number: int, rank: int = 0) -> str:
    return f"{section}-{save}-{rank or ''}{number:05d}.safetensors"


def section_of(name: str) -> str:
    """The section that a shard's name starts with. Frozen weights count as the model's."""
    kind = name.partition("-")[0]
    return kind if kind in SECTIONS else "extras" if kind == INDEX else "model"


def step_name(step: int) -> str:
    return f"step-{step}"


def numbered_folders(names: Iterable[str]) -> list[tuple[int, str]]:
    """The number and name of each that looks like a trainer's checkpoint, in ascending order.

    The Transformers Trainer writes `checkpoint-N`, and Accelerate `checkpoint_N`. Several names
    may have one number, as `checkpoint-5` and `checkpoint-05` do.
    """
    return sorted((int(match[1]), match[0]) for match in map(_NUMBERED.fullmatch, names) if match)
