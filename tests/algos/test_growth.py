"""The slot declarations alone must carry each optimizer through a model edit."""

import pytest
import torch

import resilient_optim as ro
from tests.algos.zoo import ZOO, build, holder
from tests.support import actions, assert_same, shake, state_of


def peak_update(model, optimizer, entries, steps=12):
    """The largest RMS step of some entries, under gradients that point one way on average."""
    (param,) = model.parameters()
    drift, peak = torch.randn_like(param), 0.0
    for _ in range(steps):
        before = param.detach().clone()
        param.grad = drift + torch.randn_like(param)
        optimizer.step()
        peak = max(peak, float((param.detach() - before)[entries].square().mean().sqrt()))
    return peak


def grown(weight, axis, more):
    extra = [more if a == axis else length for a, length in enumerate(weight.shape)]
    return torch.cat([weight.detach(), torch.randn(extra)], axis)


CASES = [(name, "mlp", (24, 32)) for name in ZOO]
CASES += [(name, "kernel", (8, 8, 8)) for name in ("Automagic", "SM3", "Trion")]
CASES += [(name, "bias", (32,)) for name in ("Automagic", "SM3", "AdamMini", "MADGRAD")]
CASES += [("AdamMini", "q_proj", (32, 32)), ("AdamMini", "whole", (24, 32))]


@pytest.mark.parametrize(
    ("name", "key", "shape", "axis"), [(*case, a) for case in CASES for a in range(len(case[2]))]
)
def test_new_entries_move_as_in_a_fresh_run(name, key, shape, axis, tmp_path):
    options = {"beta2": 0.95} if name == "Automagic" else {}
    old = holder(**{key: torch.randn(shape)})
    optimizer = build(name, old, **options)
    peak_update(old, optimizer, ..., steps=150)
    ro.save(tmp_path / "old", optimizer, old)

    weight = grown(getattr(old, key), axis, 8)
    new, fresh = holder(**{key: weight.clone()}), holder(**{key: weight.clone()})
    optimizer = build(name, new, **options)
    assert actions(ro.load(tmp_path / "old", optimizer, new, migrate=True)) == {key: "resized"}
    entries = (*[slice(None)] * axis, slice(shape[axis], None))
    control = build(name, fresh, **options)
    ratio = peak_update(new, optimizer, entries) / peak_update(fresh, control, entries)
    # Trion shares one step out by momentum, of which new entries have yet to gather theirs.
    assert (0.25 if name == "Trion" else 0.4) < ratio < 2.5


@pytest.mark.parametrize(("name", "lost"), [("MicroAdam", "window"), ("DCTAdamW", "exp_avg_sq")])
def test_what_cannot_follow_an_edit_is_reported_as_reset(name, lost, tmp_path):
    old = holder(mlp=torch.randn(24, 32))
    optimizer = build(name, old)
    shake(old, optimizer)
    ro.save(tmp_path / "old", optimizer, old)
    new = holder(mlp=old.mlp.detach()[:20].clone())
    optimizer = build(name, new)
    report = ro.load(tmp_path / "old", optimizer, new, migrate=True)
    assert f"{lost} reset" in report.entries["mlp"].detail
    state = state_of(optimizer)["mlp"]
    assert not state[lost].any()
    assert state["error"].any()


@pytest.mark.parametrize(("new_name", "kept"), [("feed_forward", True), ("whole", False)])
def test_adam_mini_follows_a_rename(new_name, kept, tmp_path):
    old = holder(mlp=torch.randn(24, 32), bias=torch.randn(24))
    before = build("AdamMini", old)
    shake(old, before)
    ro.save(tmp_path / "old", before, old)
    new = holder(**{new_name: old.mlp.detach().clone(), "bias": old.bias.detach().clone()})
    optimizer = build("AdamMini", new)
    report = ro.load(tmp_path / "old", optimizer, new, migrate=True)
    assert actions(report) == {new_name: "renamed"}
    if kept:
        assert_same(state_of(optimizer)[new_name], state_of(before)["mlp"])
    else:  # the new name asks for other blocks
        assert "vmean reset" in report.entries[new_name].detail
    shake(new, optimizer)
    assert getattr(new, new_name).isfinite().all()


@pytest.mark.parametrize("name", ZOO)
def test_saved_groups_can_be_joined_and_bring_their_settings(name, tmp_path):
    model = holder(mlp=torch.randn(8, 32), q_proj=torch.randn(32, 32))
    saved = build(name, [{"params": [pair]} for pair in model.named_parameters()], seed=5)
    shake(model, saved)
    ro.save(tmp_path / "old", saved, model)
    optimizer = ZOO[name][0](model)
    assert not actions(ro.load(tmp_path / "old", optimizer, model))
    assert_same(state_of(optimizer), state_of(saved))
    assert all(
        optimizer.param_groups[0][key] == saved.param_groups[0][key] for key in saved.defaults
    )
