"""Which rate is in force after a load, with and without a scheduler."""

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

import resilient_optim as ro
from tests.support import Net, train

SCHEDULES = {
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: min(1, step / 8)),
    "step": lambda o: schedulers.StepLR(o, 2, 0.5),
    "multistep": lambda o: schedulers.MultiStepLR(o, [2, 6]),
    "cosine": lambda o: schedulers.CosineAnnealingLR(o, 12, eta_min=1e-4),
    "restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 3),
    "sequential": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, total_iters=2), schedulers.CosineAnnealingLR(o, 9)], [2]
    ),
    "cyclic": lambda o: schedulers.CyclicLR(
        o, [g["lr"] for g in o.param_groups], [3 * g["lr"] for g in o.param_groups], 3
    ),
}


def build(rates, schedule=None, kind=ro.AdamW):
    """`rates` maps the layers of each group, such as "ab", to its rate."""
    model = Net()
    groups = [
        {"params": [p for layer in layers for p in getattr(model, layer).parameters()], "lr": lr}
        for layers, lr in rates.items()
    ]
    optimizer = kind(groups)
    return model, optimizer, schedule and SCHEDULES[schedule](optimizer)


def rates_ahead(model, optimizer, scheduler, steps=5):
    history = []
    for _ in range(steps):
        by_param = {p: g["lr"] for g in optimizer.param_groups for p in g["params"]}
        history += [by_param[layer.weight] for layer in (model.a, model.b, model.c)]
        train(model, optimizer, 1, scheduler)
    return history


def save_after_five(url, *arguments):
    model, optimizer, scheduler = build(*arguments)
    train(model, optimizer, 5, scheduler)
    ro.save(url, optimizer, model, extras={"scheduler": scheduler}, overwrite=True)
    return rates_ahead(model, optimizer, scheduler)


@pytest.mark.parametrize("schedule", [None, *SCHEDULES])
@pytest.mark.parametrize("policy", ["saved", "current"])
def test_the_policy_decides_a_differing_rate(schedule, policy, tmp_path):
    expected = {"current": save_after_five(tmp_path, {"abc": 0.004}, schedule)}
    expected["saved"] = save_after_five(tmp_path, {"abc": 0.01}, schedule)
    model, optimizer, scheduler = build({"abc": 0.004}, schedule)
    report = ro.load(
        tmp_path, optimizer, model, extras={"scheduler": scheduler}, hyperparameters=policy
    )
    changes = [(c.name, c.saved, c.current, c.used) for c in report.hyperparameters]
    assert ("initial_lr" if schedule else "lr", 0.01, 0.004, policy) in changes
    assert "0.004" in str(report)
    assert rates_ahead(model, optimizer, scheduler) == pytest.approx(expected[policy])


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("kind", [ro.AdamW, torch.optim.AdamW])
def test_a_scheduler_follows_the_groups_by_name(schedule, kind, tmp_path):
    expected = save_after_five(tmp_path, {"ab": 0.01, "c": 0.003}, schedule, kind)
    model, optimizer, scheduler = build({"c": 0.5, "b": 0.5, "a": 0.5}, schedule, kind)
    ro.load(tmp_path, optimizer, model, extras={"scheduler": scheduler})
    assert rates_ahead(model, optimizer, scheduler) == expected


@pytest.mark.parametrize("schedule", ["lambda", "step", "cosine"])
def test_a_new_group_joins_the_schedule_where_it_stands(schedule, tmp_path):
    expected = save_after_five(tmp_path, {"ab": 0.01, "c": 0.003}, schedule)
    model, optimizer, scheduler = build({"ab": 0.01}, schedule)
    train(model, optimizer, 5, scheduler)
    ro.save(tmp_path, optimizer, model, extras={"scheduler": scheduler}, overwrite=True)
    model, optimizer, scheduler = build({"c": 0.003, "ab": 0.01}, schedule)
    ro.load(tmp_path, optimizer, model, extras={"scheduler": scheduler}, migrate=True)
    assert rates_ahead(model, optimizer, scheduler) == pytest.approx(expected)


def test_current_with_the_same_settings_keeps_a_cycled_momentum(tmp_path):
    model, optimizer, scheduler = build({"abc": 0.01}, "cyclic")
    train(model, optimizer, 2, scheduler)
    ro.save(tmp_path, optimizer, model, extras={"scheduler": scheduler})
    model, second, scheduler = build({"abc": 0.01}, "cyclic")
    ro.load(tmp_path, second, model, extras={"scheduler": scheduler}, hyperparameters="current")
    assert second.param_groups[0]["betas"] == optimizer.param_groups[0]["betas"] != (0.9, 0.999)


def test_current_keeps_a_longer_schedule(tmp_path):
    save_after_five(tmp_path, {"abc": 0.01}, "cosine")
    model, optimizer, _ = build({"abc": 0.01})
    scheduler = schedulers.CosineAnnealingLR(optimizer, 10)
    report = ro.load(
        tmp_path, optimizer, model, extras={"scheduler": scheduler}, hyperparameters="current"
    )
    assert "T_max was 12" in str(report)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.005)


def test_a_group_that_mixes_different_settings_is_refused(tmp_path):
    save_after_five(tmp_path, {"ab": 0.01, "c": 0.003})
    model, optimizer, _ = build({"abc": 0.02})
    for migrate in (False, True):
        with pytest.raises(
            ro.MismatchError, match="lr 0.01 and 0.003(.|\n)*hyperparameters='current'"
        ):
            ro.load(tmp_path, optimizer, model, migrate=migrate)
    ro.load(tmp_path, optimizer, model, hyperparameters="current")
    assert optimizer.param_groups[0]["lr"] == 0.02


def test_a_scheduler_that_is_left_out_and_would_overrule_the_rate_is_a_warning(tmp_path):
    save_after_five(tmp_path, {"abc": 0.01}, "lambda")
    model, optimizer, _ = build({"abc": 0.004}, "lambda")
    with pytest.warns(ro.ResilientOptimWarning, match="[Pp]ass it in extras"):
        report = ro.load(tmp_path, optimizer, model)
    assert "has 0.004 and may put that back" in str(report)


def test_how_the_optimizer_runs_stays_the_live_ones(tmp_path):
    model = Net()
    ro.save(tmp_path, torch.optim.AdamW(model.parameters(), lr=0.25, fused=True), model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(1.0), foreach=False)
    ro.load(tmp_path, optimizer, model)
    (group,) = optimizer.param_groups
    assert (group["fused"], group["foreach"]) == (None, False)
    assert torch.equal(group["lr"], torch.tensor(0.25))
