"""MicroAdam against a plain, dense version of its equations."""

import math

import pytest
import torch

import resilient_optim as ro
from resilient_optim.kernels import compression
from tests.algos.zoo import holder
from tests.support import shake, state_of


def quantised(values, block):
    decoded = []
    for part in values.split(block):
        low, high = part.min().bfloat16().float(), part.max().bfloat16().float()
        unit = (high - low) / 15
        codes = ((part - low) / unit + 0.5).floor().clamp(0, 15) if unit else torch.zeros(len(part))
        decoded.append(low + unit * codes)
    return torch.cat(decoded)


def largest(values, block, density):
    kept = torch.zeros_like(values)
    for part, out in zip(values.split(block), kept.split(block), strict=True):
        chosen = part.abs().topk(math.ceil(density * len(part))).indices
        out[chosen] = part[chosen]
    return kept


@pytest.mark.parametrize("alpha", [0, 0.25, -2])
@pytest.mark.parametrize(
    ("shape", "selection", "quantisation"), [((23, 19), 50, 32), ((7, 5001), 32768, 100_000)]
)
def test_micro_adam(shape, selection, quantisation, alpha, monkeypatch):
    monkeypatch.setattr(compression, "_CPU_CHUNK", 128)  # so that a small tensor has many chunks
    model = holder(w=torch.randn(shape))
    blocks = {"selection_block_size": selection, "quant_block_size": quantisation}
    optimizer = ro.MicroAdam(model, 3, 0.1, k_init=0.125, alpha=alpha, weight_decay=0.2, **blocks)
    weight, error, window = model.w.detach().flatten().clone(), 0, []
    for t in range(1, 8):
        shake(model, optimizer, 1)
        total = model.w.grad.flatten() + error
        kept = largest(total, selection, 0.125)
        window, total = [kept.bfloat16().float(), *window[:2]], total - kept
        error = quantised(total, quantisation)
        m = sum(0.9**j * w for j, w in enumerate(window)) * 0.1 / (1 - 0.9**t)
        v = sum(0.999**j * w * w for j, w in enumerate(window)) * 0.001 / (1 - 0.999**t)
        weight = (1 - 0.1 * 0.2) * weight - 0.1 * m / (v.sqrt() + 1e-8)
        if alpha == -2:
            weight -= total - error
        elif alpha:
            weight, error = (
                weight - 0.1 * alpha * error,
                quantised((1 - alpha) * error, quantisation),
            )
    torch.testing.assert_close(model.w.detach().flatten(), weight)
    torch.testing.assert_close(state_of(optimizer)["w"]["error"].flatten(), error)


def test_constant_blocks_and_no_epsilon_divide_by_nothing():
    model = holder(w=torch.ones(200))
    model.w.grad = torch.zeros(200)
    ro.MicroAdam(model, eps=0.0).step()
    assert torch.equal(model.w, torch.ones(200))
