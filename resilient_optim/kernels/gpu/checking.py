"""Under `backend="auto"`, a kernel must agree with the torch path before it touches a weight.

There are too many drivers, cards and Triton releases to test them all. The check runs once for each
kernel and device, on synthetic tensors, and is the only time that a step synchronises with the GPU.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor

from ...schema.errors import ResilientOptimWarning
from .. import dispatch
from ..probe import sample
from ..program import Signature

_SHAPES = ((131, 300), (3, 301))  # with vectors and without, each with a short last block
_BANDED_SHAPES = ((131, 16), (131, 13))
_TENSORS = 3
"""In each launch, so that a program has to search the table for its own."""
_verdicts: dict[Hashable, bool] = {}


def trusts(signature: Signature, scalars: list[float], device: torch.device) -> bool:
    name = getattr(signature.rule, "__name__", repr(signature.rule))
    return passes_check((signature, device), name, partial(_agrees, signature, scalars, device))


def passes_check(key: Hashable, name: str, agrees: Callable[[], bool]) -> bool:
    """Whether `agrees()` is true, remembered by `key`. A failure draws one warning."""
    if key not in _verdicts:
        try:
            problem = None if agrees() else "disagrees with the torch path"
        except torch.OutOfMemoryError:  # says nothing about the kernel
            raise
        except Exception as error:  # Triton's compilers fail in many ways
            problem = f"failed ({type(error).__name__}: {error})"
        _verdicts[key] = problem is None
        if problem:
            warnings.warn(
                f"The Triton kernel for {name} {problem}, so the slower torch path takes its "
                "place. Pass backend='torch' to silence this.",
                ResilientOptimWarning,
                stacklevel=2,
            )
    return _verdicts[key]


def _agrees(signature: Signature, scalars: list[float], device: torch.device) -> bool:
    """Only the first tensor takes the step's own numbers, of which a rate may be 0."""
    made_up = [[0.3 + (7 * i + n) % 11 / 22 for i in range(len(scalars))] for n in range(_TENSORS)]

    def outcome(shape: tuple[int, int], backend: str) -> list[Tensor]:
        works = [
            sample(signature, numbers, shape if seed < 2 else (2, shape[1]), device, seed)
            for seed, numbers in enumerate([scalars, *made_up[1:]])
        ]
        if signature.reduces:
            sides = dispatch.reduce_alike(works[:2], backend)
            return [result for side in sides if side is not None for result in side]
        dispatch.run(works, backend)
        return [stored.decode() for w in works for stored in (w.weight, *w.states.values())]

    # A difference in the last bit can make a few values round the other way.
    return all(
        torch.isclose(ours, theirs, rtol=1e-4, atol=1e-10, equal_nan=True).float().mean() >= 0.99
        for shape in (_BANDED_SHAPES if signature.banded else _SHAPES)
        for ours, theirs in zip(outcome(shape, "triton"), outcome(shape, "torch"), strict=True)
    )
