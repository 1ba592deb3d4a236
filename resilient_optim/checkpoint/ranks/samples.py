"""Fingerprints of sharded weights, from the same sample that one process would take."""

from __future__ import annotations

import base64
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ...migration.matching.fingerprint import fingerprint, real, sample_of_rows
from ...schema.snapshot import Weight
from ...tensors.refs import MemoryRef

Samples = dict[str, tuple[int, str]]
"""By weight, the first of this rank's rows, and the sampled values in those rows."""


def own_samples(weights: Mapping[str, Weight], rank: int) -> Samples:
    """The samples in this rank's rows, if it is in the first replica. `rank` is the global one."""
    samples = {}
    for name, weight in weights.items():
        ref = weight.live
        if isinstance(ref, MemoryRef) and ref.region and rank in ref.region.holders[0]:
            values = sample_of_rows(ref, ref.region.rows)
            if len(values):
                data = base64.b64encode(real(values).numpy().tobytes()).decode()
                samples[name] = ref.region.rows.start, data
    return samples


def pooled_fingerprints(of_all_ranks: Iterable[Samples]) -> dict[str, str]:
    runs = defaultdict(list)
    for samples in of_all_ranks:
        for name, (start, text) in samples.items():
            runs[name].append((start, text))
    return {name: fingerprint(_joined(sorted(found))) for name, found in runs.items()}


def _joined(runs: list[tuple[int, str]]) -> Tensor:
    data = bytearray().join(base64.b64decode(text) for _, text in runs)
    return torch.frombuffer(data, dtype=torch.float32)
