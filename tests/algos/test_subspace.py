"""Trion and DCTAdamW against plain versions of their paper's equations."""

import math

import pytest
import torch
from torch import nn

import resilient_optim as ro
from tests.algos.zoo import Tiny, holder
from tests.support import Net, shake


def dct(size):
    k, n = torch.arange(size).double()[:, None], torch.arange(size).double()
    matrix = math.sqrt(2 / size) * torch.cos(math.pi * k * (2 * n + 1) / (2 * size))
    matrix[0] /= math.sqrt(2)
    return matrix


def tall(tensor):
    matrix = tensor.detach().double().flatten(1)
    return matrix.T if len(matrix) < matrix.shape[1] else matrix


@pytest.mark.parametrize("shape", [(14, 9), (6, 2, 5)])
@pytest.mark.parametrize(
    ("gap", "use_ef", "rank"), [(1, True, 3), (3, True, 3), (3, False, 3), (1, False, 99)]
)
def test_dct_adamw(shape, gap, use_ef, rank):
    model = holder(w=torch.randn(shape))
    options = {"rank": rank, "update_proj_gap": gap, "use_ef": use_ef}
    optimizer = ro.DCTAdamW(model, lr=0.05, weight_decay=0.1, **options)
    weight = tall(model.w)
    basis, rank = dct(weight.shape[1]), min(rank, weight.shape[1])
    m = v = torch.zeros(len(weight), rank).double()
    current, error = basis[:, :rank], 0
    for t in range(1, 9):
        shake(model, optimizer, 1)
        grad, previous = tall(model.w.grad) + error, current
        if t == 1 or t % gap == 0:
            current = basis[:, (grad @ basis).abs().sum(0).topk(rank).indices]
        low, rotation = grad @ current, previous.T @ current
        error = grad - low @ current.T if use_ef else 0
        m, v = 0.9 * m @ rotation + 0.1 * low, 0.999 * (v @ rotation).abs() + 0.001 * low**2
        step = m / (1 - 0.9**t) / (1e-8 + (v / (1 - 0.999**t)).sqrt())
        weight = (1 - 0.05 * 0.1) * weight - 0.05 * step @ current.T
    torch.testing.assert_close(tall(model.w), weight, atol=2e-5, rtol=0)
    state = optimizer.state_of(model.w, optimizer.param_groups[0])
    assert all(isinstance(state[name], ro.LowRank) for name in ("exp_avg", "exp_avg_sq"))


def test_dct_adamw_is_adamw_on_vectors_and_on_very_long_matrices():
    ours, theirs = (holder(v=torch.ones(5), table=torch.ones(50, 4)) for _ in range(2))
    for model, optimizer in [
        (ours, ro.DCTAdamW(ours, weight_decay=0.01, rank=2, max_shape=50)),
        (theirs, torch.optim.AdamW(theirs.parameters())),
    ]:
        torch.manual_seed(0)
        shake(model, optimizer, 4)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("use_makhoul", [False, True])
@pytest.mark.parametrize(("shape", "rank"), [((12, 2, 2, 2), 3), ((5, 3, 3), 3), ((9, 4), 99)])
def test_trion_with_the_tuned_coefficients_on_kernels_and_above_full_rank(shape, rank, use_makhoul):
    model = holder(w=torch.randn(shape))
    optimizer = ro.Trion(model, rank=rank, ns_type="triton", use_makhoul=use_makhoul)
    weight, momentum, aspect = tall(model.w), 0, shape[0] / math.prod(shape[1:])
    basis = dct(weight.shape[1]).T if use_makhoul or aspect < 1 else dct(weight.shape[1])
    for _ in range(4):
        shake(model, optimizer, 1)
        momentum = momentum + tall(model.w.grad)
        chosen = basis[:, (momentum @ basis).abs().sum(0).topk(min(rank, len(basis))).indices]
        low = momentum @ chosen
        momentum = momentum - 0.05 * low @ chosen.T
        u, s, vh = torch.linalg.svd(low / (low.norm() + 1e-7), full_matrices=False)
        for a, b, c in [
            (4.0848, -6.8946, 2.9270),
            (3.9505, -6.3029, 2.6377),
            (3.7418, -5.5913, 2.3037),
            (2.8769, -3.1427, 1.2046),
            (2.8366, -3.0525, 1.2012),
        ]:
            s = a * s + b * s**3 + c * s**5
        weight = weight - 0.02 * math.sqrt(max(1, aspect)) * (u * s) @ vh @ chosen.T
    torch.testing.assert_close(tall(model.w), weight, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("build", "hidden"),
    [
        (Tiny, ["q_proj.weight", "mix.weight"]),
        (Net, ["a.weight", "b.weight", "c.weight"]),
        (
            lambda: nn.Sequential(nn.Embedding(4, 4), nn.Conv2d(4, 4, 1), nn.Linear(4, 2)),
            ["1.weight"],
        ),
    ],
)
def test_trion_finds_the_hidden_matrices(build, hidden):
    model = build()
    first, second = ro.Trion(model).param_groups
    assert (first["param_names"], first["lr"], first["ns_dtype"]) == (hidden, 0.02, None)
    assert (second["use_muon"], second["lr"]) == (False, 3e-4)
    assert len(hidden) + len(second["params"]) == len(list(model.parameters()))


def test_trion_refuses_a_vector_among_its_matrices():
    with pytest.raises(ro.InvalidArgumentError, match=r"q_proj.bias has shape \(32,\)"):
        ro.Trion([{"params": Tiny(), "use_muon": True}])
