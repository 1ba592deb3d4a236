"""Ordinary habits and slips, none of which may cost state."""

import pytest
import torch
from torch import nn

import resilient_optim as ro
from tests.support import Net, assert_same, state_of, train


@pytest.fixture
def run():
    model = Net()
    optimizer = ro.AdamW(model, lr=1e-3)
    train(model, optimizer)
    return optimizer, model


def save_steps(url, run, steps, **options):
    with ro.CheckpointManager(url, *run, **options) as manager:
        manager.resume()
        for step in steps:
            manager.save(step)
        return manager.steps()


def test_another_optimizer_keeps_its_rate_under_a_scheduler(run, tmp_path):
    def halved(optimizer):
        return {"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5)}

    ro.save(tmp_path, *run, extras=halved(run[0]))
    lion = ro.Lion(run[1], lr=1e-5)
    with pytest.warns(ro.ResilientOptimWarning, match="learning rate needs a new look"):
        ro.load(tmp_path, lion, run[1], extras=(extras := halved(lion)), migrate=True)
    train(run[1], lion, 1, extras["scheduler"])
    assert lion.param_groups[0]["lr"] == 5e-6


def test_converting_a_one_cycle_run_takes_its_peak_for_the_rate(run, tmp_path):
    scheduler = torch.optim.lr_scheduler.OneCycleLR(run[0], 1e-3, total_steps=50)
    ro.save(tmp_path / "adam", *run, extras={"scheduler": scheduler})
    ro.convert(tmp_path / "adam", tmp_path / "lion", optimizer="Lion", options={"lr": 1e-5})
    (group,) = ro.inspect(tmp_path / "lion")["optimizers"]["optimizer"]["groups"]
    assert group["options"]["max_lr"] == pytest.approx(1e-5)


@pytest.mark.parametrize("state", ["8bit", "bf16", "factored"])
def test_centered_rmsprop_is_never_narrowed(state, tmp_path):
    model = Net()
    optimizer = torch.optim.RMSprop(model.parameters(), centered=True)
    train(model, optimizer)
    ro.save(tmp_path / "exact", optimizer, model)
    ro.convert(tmp_path / "exact", tmp_path / "small", state=state)
    assert_same(ro.read_state(tmp_path / "small"), state_of(optimizer, model))


def test_keep_best_without_a_metric_removes_nothing(run, tmp_path):
    with pytest.warns(ro.ResilientOptimWarning, match="keep_best goes by 'loss'"):
        assert save_steps(tmp_path, run, [1, 2, 3, 4], keep_best=2) == [1, 2, 3, 4]


def test_a_checkpoint_may_not_hide_a_run(run, tmp_path):
    save_steps(tmp_path / "run", run, [1])
    ro.save(tmp_path / "other", *run)
    with pytest.raises(ro.InvalidArgumentError, match="is a run"):
        ro.save(tmp_path / "run", *run)
    with pytest.raises(ro.InvalidArgumentError, match="is a run"):
        ro.convert(tmp_path / "other", tmp_path / "run", state="bf16", overwrite=True)


def test_copying_into_a_run_says_that_it_becomes_the_newest(run, tmp_path):
    save_steps(tmp_path / "run", run, [2, 3])
    with pytest.warns(ro.ResilientOptimWarning, match="resume.. will take it"):
        ro.copy(tmp_path / "run" / "step-2", tmp_path / "run" / "step-1")


def test_copying_a_run_goes_on_past_a_damaged_step(run, tmp_path):
    save_steps(tmp_path / "run", run, [1, 2, 3])
    next((tmp_path / "run" / "step-1").glob("optimizer-*")).write_bytes(b"")
    with pytest.raises(ro.CorruptCheckpointError, match="Step 1 was not copied"):
        ro.copy(tmp_path / "run", tmp_path / "copy", all_steps=True)
    assert [entry["step"] for entry in ro.verify(tmp_path / "copy")["checkpoints"]] == [2, 3]


def test_maybe_save_with_nothing_to_go_by_warns(run, tmp_path):
    with pytest.warns(ro.ResilientOptimWarning, match="never saves"):
        assert not ro.CheckpointManager(tmp_path, *run).maybe_save(1)


def test_torchs_switches_for_speed_are_accepted():
    optimizer = ro.AdamW(Net(), fused=True, foreach=False)
    assert optimizer.defaults["backend"] == "auto"


def test_a_trion_groups_own_rate_reaches_its_vectors_too():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    groups = [{"params": model[0].parameters(), "lr": 0.0}, {"params": model[1].parameters()}]
    assert [group["lr"] for group in ro.Trion(groups).param_groups] == [0, 0, 0.02, 3e-4]
