"""Hash a tensor where it is, to tell whether it has changed without copying it to the host."""

from __future__ import annotations

from functools import cache

import torch
import xxhash
from torch import Tensor
from torch.nn.functional import pad

_WORDS = 4096
_CHUNK_BYTES = 16 << 20


@cache
def _multipliers(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randint(-(1 << 63), (1 << 63) - 1, (_WORDS,), generator=generator, device="cpu")
    return (drawn | 1).to(device)


def content_hash(tensor: Tensor) -> bytes:
    """On a device, each run of 32-bit words is summed with random odd 64-bit multipliers.

    That always shows a change of one word, and misses any other with a chance of 2 ** -32 at most.
    """
    data = tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    if not data.is_cpu:
        sums = []
        for chunk in data.split(_CHUNK_BYTES):
            if (lacking := -len(chunk) % (4 * _WORDS)) or chunk.storage_offset() % 4:
                chunk = pad(chunk, (0, lacking + 4 * _WORDS))
            words = chunk.view(torch.int32).view(-1, _WORDS)
            sums.append((words * _multipliers(data.device)).sum(1))
        data = torch.cat(sums).cpu()
    return xxhash.xxh3_128_digest(data.numpy().data)
