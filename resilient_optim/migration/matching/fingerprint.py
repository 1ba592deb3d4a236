"""A weight's fingerprint: hashes that show equal values, and a sample that shows similar ones."""

from __future__ import annotations

import base64
import math
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch
import xxhash
from torch import Tensor

from ...schema.snapshot import TensorRef, Weight
from ...tensors.refs import MemoryRef, is_whole, row_chunks

SAMPLE = 1024
"""The values that are hashed."""
RECORDED = 128
"""Those of them that are kept as they are."""
CONSTANT = "="
"""Starts the fingerprint of a tensor whose values are all equal, which identifies nothing."""
_BATCH = 32
"""Samples that are hashed together. For more, torch would wake its threads."""


@lru_cache(maxsize=256)
def sample_indices(size: int, count: int = SAMPLE) -> Tensor:
    """Up to `count` flat indices, one from each equal interval, jittered to reach all columns."""
    if size <= count:
        return torch.arange(size, device="cpu")
    k = torch.arange(count, device="cpu")
    return k * size // count + (k * k * 2654435761) % (size // count)


def sample(ref: TensorRef, count: int = SAMPLE) -> Tensor:
    indices = sample_indices(math.prod(ref.shape), count)
    samples, done = None, 0
    for rows in [None] if ref.borrowed else row_chunks(ref.shape):
        values = ref.read(rows)
        start = 0 if rows is None else rows.start * math.prod(ref.shape[1:])
        here = indices if rows is None else indices[indices >= start] - start
        here = (here if rows is None else here[here < values.numel()]).to(values.device)
        # One buffer: small tensors that outlive their chunks keep the heap from being reused.
        samples = values.new_empty(len(indices)) if samples is None else samples
        if values.is_contiguous():
            samples[done : done + len(here)] = values.view(-1)[here]
        else:
            samples[done : done + len(here)] = values[torch.unravel_index(here, values.shape)]
        done += len(here)
    assert samples is not None
    return samples.cpu()


def real(values: Tensor) -> Tensor:
    return (torch.view_as_real(values).flatten() if values.is_complex() else values).float()


def fingerprint(values: Tensor) -> str:
    """Hash a sample as it is, and rounded to bf16 and to fp16, so that a cast still matches."""
    return _fingerprints(values[None])[0]


def _fingerprints(samples: Tensor) -> list[str]:
    """One for each row."""
    if samples.numel() == 0:
        return [CONSTANT] * len(samples)
    values = real(samples).reshape(len(samples), -1).contiguous()
    array, digest = values.numpy(), xxhash.xxh3_64_hexdigest
    rounded = values.bfloat16().float().numpy(), values.half().float().numpy()
    kept = array.take(sample_indices(array.shape[1], RECORDED).numpy(), 1).astype("<f4", copy=False)
    marks = [CONSTANT * flat for flat in (array == array[:, :1]).all(1).tolist()]
    return [
        f"{mark}{digest(exact)}:{digest(bf16)}:{digest(fp16)}:{base64.b64encode(some).decode()}"
        for mark, exact, bf16, fp16, some in zip(marks, array, *rounded, kept, strict=True)
    ]


def fingerprint_of(weight: Weight) -> str:
    """The weight's fingerprint, computed on first use. Empty if the values are unknown."""
    if not weight.fingerprint and weight.values is not None and is_whole(weight.values):
        weight.fingerprint = fingerprint(sample(weight.values))
    return weight.fingerprint


def take_fingerprints(weights: Iterable[Weight]) -> None:
    """As `fingerprint_of` for those in memory, waiting for a device once and not for each."""
    alike: dict[Any, list[tuple[Weight, Tensor]]] = {}
    for weight in weights:
        ref = weight.values
        if not weight.fingerprint and isinstance(ref, MemoryRef) and is_whole(ref):
            values = ref.tensor
            if values.is_contiguous():
                alike.setdefault((values.device, values.dtype), []).append((weight, values))
    for (device, _), members in alike.items():
        members.sort(key=lambda member: member[1].numel())
        step = _BATCH if device.type == "cpu" else len(members)
        for batch in (members[start : start + step] for start in range(0, len(members), step)):
            samples = [v.view(-1)[_indices_on(device, v.numel())] for _, v in batch]
            counts = Counter(some.numel() for some in samples)
            runs = torch.cat(samples).cpu().split([size * n for size, n in counts.items()])
            texts = (
                text
                for run, (size, n) in zip(runs, counts.items(), strict=True)
                for text in _fingerprints(run.view(n, size))
            )
            for (weight, _), text in zip(batch, texts, strict=True):
                weight.fingerprint = text


@lru_cache(maxsize=256)
def _indices_on(device: torch.device, size: int) -> Tensor:
    return sample_indices(size).to(device)


def forms(weight: Weight) -> list[str]:
    """The hashes in a weight's fingerprint. The first is of the values as they are."""
    text = fingerprint_of(weight)
    return text.removeprefix(CONSTANT).split(":", 3)[:3] if text else []


def recorded(weight: Weight) -> bytes:
    """The sample as float32. Where a fingerprint has none, it is taken from the values."""
    fields = fingerprint_of(weight).split(":")
    if len(fields) == 3 and weight.values is not None and is_whole(weight.values):
        fields = fingerprint(sample(weight.values)).split(":")
    try:
        data = base64.b64decode(fields[3])
    except (IndexError, ValueError):
        return b""
    return b"" if len(data) % 4 else data


def is_distinctive(weight: Weight) -> bool:
    """Whether the values are known and not all equal, and so can identify the tensor."""
    return fingerprint_of(weight)[:1] not in ("", CONSTANT)


def has_values_of(live: Weight, saved: Weight) -> bool:
    """Whether `live` has the values of `saved`, perhaps cast to a narrower type."""
    # A norm that has hardly trained rounds to its constant start, which is not its value.
    cast = is_distinctive(live) or live.dtype.endswith("float16")
    wanted = forms(saved)[: 3 if cast else 1]
    return live.shape == saved.shape and any(form in wanted for form in forms(live)[:1])
