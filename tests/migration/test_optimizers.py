"""Optimizers are matched by their parameters, and groups that they made themselves may change."""

import pytest
import torch
from torch import nn

import resilient_optim as ro
from tests.others import assert_go_on_alike, fit, library, needs_muon, net, strict
from tests.support import assert_same, shake, state_of

pytestmark = strict


def one(model, kind):
    return kind(model.named_parameters())


def each(model, kind):
    return {name: kind([(name, param)]) for name, param in model.named_parameters()}


def halves(model, kind, keys="ab"):
    layers = (layer.named_parameters(name) for name, layer in model.named_children())
    return dict(zip(keys, map(kind, layers), strict=True))


def swapped(model, kind):
    return halves(model, kind, "ba")


@pytest.mark.parametrize("kind", [ro.Adam8bit, torch.optim.AdamW])
@pytest.mark.parametrize(
    ("old", "new"), [(each, one), (one, each), (each, halves), (halves, swapped)]
)
def test_any_division_into_optimizers_loads_into_any_other(kind, old, new, tmp_path):
    fit(first := net(), optimizer := old(first, kind))
    ro.save(tmp_path, optimizer, first)
    other = new(second := net(1), kind)
    assert ro.load(tmp_path, other, second).counts() == {"kept": 4}
    assert_go_on_alike((first, optimizer), (second, other))


def test_a_scheduler_follows_into_one_optimizer(tmp_path):
    optimizers = halves(first := net(), ro.AdamW)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in optimizers.values()]
    fit(first, optimizers)
    for scheduler in schedulers:
        scheduler.step()
    ro.save(tmp_path, optimizers, first, extras={"scheduler": schedulers[0]})
    model = net(1)
    optimizer = ro.AdamW([{"params": layer.parameters()} for layer in model])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    ro.load(tmp_path, optimizer, model, extras={"scheduler": scheduler})
    assert [group["lr"] for group in optimizer.param_groups] == [5e-4, 5e-4]


L = torch.optim.lr_scheduler
SCHEDULES = {
    "lambda": lambda optimizer: L.LambdaLR(optimizer, lambda step: 1 - step / 10),
    "cosine": lambda optimizer: L.CosineAnnealingLR(optimizer, 10),
    "warm-up": lambda o: L.SequentialLR(o, [L.LinearLR(o, 0.1), L.ExponentialLR(o, 0.5)], [4]),
}


def muon_pair(url, **schedules):
    """Saved after three steps. Returns its rates from there on."""
    model = net()
    rest = [model[0].bias, *model[1].parameters()]
    pair = {
        "muon": torch.optim.Muon([model[0].weight], 0.02),
        "adam": torch.optim.AdamW(rest, 3e-3),
    }
    schedulers = {key: build(pair[key]) for key, build in schedules.items()}
    advance(model, pair, schedulers, 3)
    ro.save(url, pair, model, extras=schedulers)
    return advance(model, pair, schedulers, 4)


def advance(model, optimizers, schedulers, steps):
    rates = []
    for _ in range(steps):
        rates += [group["lr"] for each in optimizers.values() for group in each.param_groups]
        fit(model, optimizers, [0])
        for scheduler in schedulers.values():
            scheduler.step()
    return rates


@needs_muon
@pytest.mark.parametrize("given", ["muon", "adam"])
@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_each_joined_optimizer_keeps_its_base_rate_under_one_scheduler(schedule, given, tmp_path):
    expected = muon_pair(tmp_path, muon=schedule, adam=schedule)
    extras = {given: schedule(optimizer := ro.Muon(model := net(1)))}
    with pytest.warns(ro.ResilientOptimWarning, match="was not asked for"):
        report = ro.load(tmp_path, optimizer, model, extras=extras)
    assert {change.used for change in report.hyperparameters} == {"saved"}
    assert advance(model, {"": optimizer}, extras, 4) == pytest.approx(expected)


@needs_muon
def test_a_joined_optimizer_that_had_another_schedule_draws_a_warning(tmp_path):
    muon_pair(tmp_path, muon=SCHEDULES["lambda"])
    extras = {"muon": SCHEDULES["lambda"](optimizer := ro.Muon(model := net(1)))}
    with pytest.warns(ro.ResilientOptimWarning, match="rate was 0.003. .* gives it 0.0021"):
        report = ro.load(tmp_path, optimizer, model, extras=extras)
    used = {change.where: change.used for change in report.hyperparameters if change.name == "lr"}
    assert used == {"group 0": "saved", "group 1": "current"}
    assert advance(model, {"": optimizer}, extras, 2)[1::2] == pytest.approx([2.1e-3, 1.8e-3])


def test_trion_follows_a_new_head(tmp_path):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3)))
    shake(model, optimizer := ro.Trion(model, rank=4))
    ro.save(tmp_path, optimizer, model)
    before = state_of(optimizer)
    assert "exp_avg" in before["2.weight"]
    longer = ro.Trion(model.append(nn.Linear(32, 8)), rank=4)
    with pytest.warns(ro.ResilientOptimWarning) as caught:
        ro.load(tmp_path, longer, model, migrate=True)
    assert "2.weight now has the options of a group with another use_muon" in str(caught[0].message)
    assert [(g["use_muon"], g["lr"]) for g in longer.param_groups] == [(True, 0.02), (False, 3e-4)]
    assert_same(state_of(longer)["1.weight"], before["1.weight"])
    assert "momentum_buffer" in state_of(longer)["2.weight"]


@pytest.mark.parametrize(("old", "new"), [(each, one), (one, each)])
def test_a_step_size_that_is_split_or_joined_draws_a_warning(old, new, tmp_path):
    kind = library("prodigyopt.Prodigy", d0=1e-3)
    fit(model := net(), optimizer := old(model, kind), range(10))
    ro.save(tmp_path, optimizer, model)
    with pytest.warns(ro.ResilientOptimWarning, match="parameters together|progress differs"):
        ro.load(tmp_path, new(model, kind), model)


def test_a_whole_group_that_was_sorted_otherwise_becomes_what_it_was(tmp_path):
    shake(model := nn.Sequential(nn.Linear(32, 32)), optimizer := ro.Trion(model, rank=4))
    ro.save(tmp_path, optimizer, model)
    other = ro.Trion(model.named_parameters(), rank=4)
    assert [group["use_muon"] for group in other.param_groups] == [True, False]
    ro.load(tmp_path, other, model)
    assert_same(state_of(other), state_of(optimizer))
