"""Fingerprints of sharded weights, from the same sample that one process would take."""

from __future__ import annotations

import base64
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from ...migration.matching.fingerprint import fingerprint, real, sample_indices
from ...schema.snapshot import Weight
from ...tensors.grids import Tile, shape_of
from ...tensors.refs import MemoryRef

Samples = dict[str, tuple[str, str]]
"""By weight, the places in its sample that lie on this rank, and the values there, in base64."""


def sample_of_shard(ref: MemoryRef, tile: Tile) -> tuple[Tensor, Tensor]:
    """The places in `sample(ref)` that lie in this rank's tile, and their values."""
    indices = sample_indices(math.prod(ref.shape)).numpy()
    here, local = np.ones(len(indices), bool), np.zeros_like(indices)
    for span, size, along in zip(
        tile, shape_of(tile), np.unravel_index(indices, ref.shape), strict=True
    ):
        starts, stops = (
            np.array([getattr(r, end) for r in span], int) for end in ("start", "stop")
        )
        here &= ((starts <= along[:, None]) & (along[:, None] < stops)).any(1)
        local = local * size + (along[:, None].clip(starts, stops) - starts).sum(1)
    values = ref.tensor.take(torch.from_numpy(local[here]).to(ref.tensor.device))
    return torch.from_numpy(here.nonzero()[0]), values.cpu()


def own_samples(weights: Mapping[str, Weight], rank: int) -> Samples:
    """The samples in the shards of this global rank, if it is in the first replica."""
    samples = {}
    for name, weight in weights.items():
        ref = weight.live
        if not (isinstance(ref, MemoryRef) and ref.region and ref.region.grid):
            continue
        if ref.tensor.numel() and rank in ref.region.holders[0]:
            places, values = sample_of_shard(ref, ref.region.grid.own)
            if len(places):
                samples[name] = _text(places.short()), _text(real(values))
    return samples


def pooled_fingerprints(of_all_ranks: Iterable[Samples]) -> dict[str, str]:
    found: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for samples in of_all_ranks:
        for name, texts in samples.items():
            places, values = _tensor(texts[0], torch.int16), _tensor(texts[1], torch.float32)
            found[name].append((places, values.view(len(places), -1)))
    return {name: fingerprint(_in_order(parts)) for name, parts in found.items()}


def _in_order(parts: list[tuple[Tensor, Tensor]]) -> Tensor:
    """A place comes twice where two meshes each hold a copy."""
    places, values = map(torch.cat, zip(*parts, strict=True))
    return values[np.unique(places.numpy(), return_index=True)[1]].flatten()


def _text(values: Tensor) -> str:
    return base64.b64encode(values.numpy().tobytes()).decode()


def _tensor(text: str, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=dtype)
