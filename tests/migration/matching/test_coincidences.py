"""Values that meet by chance must not be taken for an edit: the load would lose trained weights."""

import pytest
import torch

import resilient_optim as ro
from tests.algos.zoo import holder


def assert_loads_in_place(folder, saved, fresh):
    model = holder(w=saved.clone())
    optimizer = torch.optim.Adam(model.parameters(), lr=0, eps=1e-3)
    model.w.grad = torch.randn_like(saved)
    optimizer.step()
    ro.save(folder, optimizer, model, overwrite=True)
    kept = tuple(map(slice, saved.shape))
    for migrate in (False, True) if saved.shape == fresh.shape else (True,):
        anew = holder(w=fresh.clone())
        resumed = torch.optim.Adam(anew.parameters())
        ro.load(folder, resumed, anew, migrate=migrate)
        assert torch.equal(anew.w[kept], saved)
        assert torch.equal(
            resumed.state[anew.w]["exp_avg"][kept], optimizer.state[model.w]["exp_avg"]
        )


@pytest.mark.parametrize("growth", [0, 3])
@pytest.mark.parametrize("shape", [(2,), (4,), (384,), (2, 8), (40, 8)])
def test_one_slice_that_is_still_at_its_constant_start(tmp_path, shape, growth):
    saved = 1 + torch.randn(shape) / 10
    saved[1] = 1
    assert_loads_in_place(tmp_path / "c", saved, torch.ones(shape[0] + growth, *shape[1:]))


def test_a_start_of_two_values(tmp_path):
    fresh = (torch.arange(64) < 16).float()
    saved = fresh + torch.randn(64) / 10
    saved[[3, 40]] = fresh[[3, 40]]
    assert_loads_in_place(tmp_path / "c", saved, fresh)


def test_one_of_two_rows_of_zeros_was_trained(tmp_path):
    fresh = torch.randn(30, 8)
    fresh[-2:] = 0
    saved = fresh.clone()
    saved[[2, 9, 28]] += 0.1
    assert_loads_in_place(tmp_path / "c", saved, fresh)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(3000, 2), (2, 3000), (3000, 3), (385, 385)])
@pytest.mark.parametrize("trained", [0.002, 0.2, 0.5, 0.8, 1.0])
def test_the_same_seed_while_some_weights_have_not_moved(tmp_path, dtype, shape, trained):
    for growth in (0, 0, 5):
        fresh = (torch.rand(shape[0] + growth, shape[1]) / 10 - 0.05).to(dtype)
        change = torch.randn(shape) / 1000 * (torch.rand(shape) < trained)
        assert_loads_in_place(tmp_path / "c", (fresh[: shape[0]] + change).to(dtype), fresh)


@pytest.mark.parametrize("shape", [(3000, 2), (300, 4)])
def test_narrow_rows_that_did_move_are_still_found(tmp_path, shape):
    model = holder(w=torch.randn(shape).bfloat16())
    optimizer = torch.optim.Adam(model.parameters(), lr=0, eps=1e-3)
    model.w.grad = torch.randn_like(model.w)
    optimizer.step()
    ro.save(tmp_path / "c", optimizer, model)
    kept = torch.arange(shape[0])[torch.arange(shape[0]) % 50 >= 10]
    pruned = holder(w=model.w.detach()[kept])
    resumed = torch.optim.Adam(pruned.parameters())
    ro.load(tmp_path / "c", resumed, pruned, migrate=True)
    assert torch.equal(
        resumed.state[pruned.w]["exp_avg"], optimizer.state[model.w]["exp_avg"][kept]
    )
