import copy
import warnings

import pytest
import torch
from torch import nn

import resilient_optim as ro
from tests.algos.zoo import Tiny, fit, holder, weights
from tests.support import actions, assert_same, shake, state_of


def test_small_bumps_add_up_in_eight_bits():
    """The original's flipping rates rise from here; these must fall by a bump a step."""
    model = holder(w=torch.zeros(16, 256))
    optimizer = ro.Automagic(model, lr=5e-4)
    for step in range(300):
        model.w.grad = -torch.ones(16, 256)
        model.w.grad[:, ::2] = (-1) ** step
        optimizer.step()
    rates = state_of(optimizer)["w"]["lr_mask"]
    assert float(rates[:, ::2].mean()) == pytest.approx(2e-4, rel=0.05)
    assert float(rates[:, 1::2].mean()) == pytest.approx(8e-4, rel=0.05)


def test_rates_are_reported_by_group_from_the_start():
    model = holder(a=torch.zeros(4, 64), b=torch.zeros(3), c=torch.zeros(2))
    groups = [{"params": [model.a, model.b]}, {"params": [model.c], "lr": 5e-4}]
    optimizer = ro.Automagic(groups, lr=1e-4, lr_bump=1e-5)
    assert optimizer.get_learning_rates() == [1e-4, 5e-4]
    for param, sign in zip(model.parameters(), (1, -1, -1), strict=True):
        param.grad = torch.full_like(param, sign)
    optimizer.step()
    assert optimizer.get_learning_rates() == pytest.approx([1e-4, 5.1e-4])
    assert optimizer.get_avg_learning_rate() == pytest.approx(3.05e-4)


def test_a_scheduler_changes_nothing_and_is_warned_of_once():
    plain, scheduled = Tiny(), Tiny()
    fit(plain, ro.Automagic(plain, lr=1e-4), 4)
    optimizer = ro.Automagic(scheduled, lr=1e-4)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(4):
            fit(scheduled, optimizer, 1)
            scheduler.step()
    assert ["scheduler" in str(warning.message) for warning in caught] == [True]
    assert_same(weights(scheduled), weights(plain))


def stack():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)), nn.Linear(4, 100))
    model[0].weight.requires_grad_(False)
    return model


def awake(model):
    return {name for name, param in model.named_parameters() if param.requires_grad}


def test_swaps_fill_the_budget_reach_every_tensor_and_spare_the_frozen():
    model = stack()
    trainable, sizes = awake(model), {n: p.numel() for n, p in model.named_parameters()}
    optimizer = ro.Automagic(model, do_paramiter_swapping=True, paramiter_swapping_factor=0.1)
    seen, budget = set(), int(0.1 * sum(sizes[name] for name in trainable))
    for _ in range(40):
        chosen = [sizes[name] for name in awake(model)]
        assert sum(chosen) - max(chosen) < budget <= sum(chosen)
        seen |= awake(model)
        shake(model, optimizer, 1)
        optimizer.swap_paramiters()
        assert all(param.grad is None for param in model.parameters())
    assert seen == trainable
    optimizer.enable_paramiter_swapping(1.0)
    assert awake(model) == trainable


@pytest.mark.parametrize("route", ["file", "state_dict", "same model", "deepcopy"])
def test_the_choice_survives_a_resume(route, tmp_path):
    model = stack()
    optimizer = ro.Automagic(model, seed=3)
    optimizer.enable_parameter_swapping(0.05)
    for _ in range(3):
        shake(model, optimizer, 1)
        optimizer.swap_parameters()
    ro.save(tmp_path / "saved", optimizer, model)
    saved, copied = copy.deepcopy(optimizer.state_dict()), copy.deepcopy((model, optimizer))

    def choices(model, optimizer):
        return [(awake(model), optimizer.swap_parameters()) for _ in range(5)]

    expected = choices(model, optimizer)
    if route == "deepcopy":
        model, optimizer = copied
    else:
        model = model if route == "same model" else stack()
        optimizer = ro.Automagic(model)
        if route == "state_dict":
            report = optimizer.load_state_dict(saved)
        else:
            report = ro.load(tmp_path / "saved", optimizer, model)
        assert not actions(report)
    assert choices(model, optimizer) == expected
