"""Edits whose evidence is partial, and could mislead."""

import copy

import pytest
import torch
from torch import nn

import resilient_optim as ro
from tests.migration.edits import migrated, select, trained
from tests.support import Net, actions, assert_same, shake, state_of

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("live", [True, False])
def test_two_swapped_rows_of_a_large_table_are_found(live, tmp_path):
    model, optimizer, before = trained(tmp_path, model=nn.Embedding(8000, 16))
    order = torch.arange(8000)
    order[[3, 5]] = torch.tensor([5, 3])
    select(model, "weight", 0, order)
    after = (
        (ro.rebind(optimizer, model) and state_of(optimizer))
        if live
        else migrated(tmp_path, model)[1]
    )
    assert_same(after["weight"]["exp_avg"], before["weight"]["exp_avg"][order])


def test_rows_that_training_never_touched_do_not_make_the_others_new(tmp_path):
    pretrained = nn.Embedding(50, 8, padding_idx=0)
    model = copy.deepcopy(pretrained)
    optimizer = ro.Adam8bit(model)
    model(torch.arange(10)).square().sum().backward()
    optimizer.step()
    ro.save(tmp_path, optimizer, model)
    select(pretrained, "weight", 0, [*range(50), -1, -1])
    for grown in (pretrained, nn.Embedding(52, 8, padding_idx=0)):
        _, after = migrated(tmp_path, grown, ro.Adam8bit)
        assert torch.equal(grown.weight[:50], model.weight)
        assert_same(after["weight"]["exp_avg"][:50], state_of(optimizer)["weight"]["exp_avg"])


def test_a_silenced_copy_of_a_layer_stays_silent(tmp_path):
    model, _, before = trained(tmp_path)
    model.layers.insert(1, copy.deepcopy(model.layers[0]).silence())
    weights = copy.deepcopy(model.state_dict())
    _, after = migrated(tmp_path, model)
    assert_same(model.state_dict(), weights)
    assert_same(after["layers.1.q_proj.weight"], before["layers.0.q_proj.weight"])
    assert "layers.1.o_proj.weight" not in after


def test_values_that_were_changed_on_purpose_draw_a_warning(tmp_path):
    model, optimizer, _ = trained(tmp_path / "old", model=Net())
    model.b, model.d = nn.Linear(32, 32), nn.Linear(32, 32)
    weights = copy.deepcopy(model.state_dict())
    with pytest.warns(ro.ResilientOptimWarning, match="but not in b.weight, b.bias"):
        assert not ro.rebind(optimizer, model).entries["b.weight"].verified
    ro.migrate(tmp_path / "old", tmp_path / "new", model=model)
    assert_same(ro.read_weights(tmp_path / "new"), weights)
    with pytest.warns(ro.ResilientOptimWarning, match="weights=False keeps your values"):
        migrated(tmp_path / "old", model)


def test_rolling_back_a_partly_frozen_run_is_no_edit(tmp_path):
    model, optimizer, before = trained(tmp_path, model=Net())
    model.a.requires_grad_(False)
    shake(model, optimizer)
    ro.load(tmp_path, optimizer, model)
    assert_same(state_of(optimizer), before)


def test_a_kernel_that_grew_on_all_sides(tmp_path):
    model, _, before = trained(tmp_path, model=nn.Conv2d(3, 4, 3))
    model.weight = nn.Parameter(nn.functional.pad(model.weight.detach(), (1, 1, 1, 1)))
    _, after = migrated(tmp_path, model)
    assert_same(after["weight"]["exp_avg"][..., 1:4, 1:4], before["weight"]["exp_avg"])


@pytest.mark.parametrize(
    "inserted", [nn.Dropout, lambda: nn.Linear(16, 16), lambda: nn.LayerNorm(16)]
)
def test_a_head_that_both_moved_and_grew(inserted, tmp_path):
    model, _, before = trained(tmp_path, model=nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4)))
    for name in ("weight", "bias"):
        select(model[1], name, 0, [0, 1, 2, 3, -1, -1])
    model.insert(1, inserted())
    _, after = migrated(tmp_path, model)
    assert_same(after["2.bias"]["exp_avg"][:4], before["1.bias"]["exp_avg"])
    assert "1.weight" not in after


@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3), (nn.RNN, 1)])
def test_the_gates_of_a_wider_rnn(kind, gates, tmp_path):
    _, _, before = trained(tmp_path, model=kind(40, 6))
    _, after = migrated(tmp_path, kind(40, 9))
    for name in ("weight_ih_l0", "bias_hh_l0"):
        assert_same(
            after[name]["exp_avg"].view(gates, 9, -1)[:, :6],
            before[name]["exp_avg"].view(gates, 6, -1),
        )


def test_unequal_sections_ask_for_a_rule(tmp_path):
    trained(tmp_path, model=nn.ModuleDict({"qkv_proj": nn.Linear(12, 18)}))
    with pytest.warns(ro.ResilientOptimWarning, match="qkv_proj.weight, qkv_proj.bias.*sections="):
        migrated(tmp_path, nn.ModuleDict({"qkv_proj": nn.Linear(12, 24)}))


def test_growth_in_place_is_unverified(tmp_path):
    model, optimizer, _ = trained(tmp_path, model=nn.Embedding(4, 4))
    model.weight.data = torch.cat([torch.zeros(1, 4), model.weight.data])
    assert not ro.rebind(optimizer, model).entries["weight"].verified


def test_rebinding_to_nothing_but_new_parameters():
    old, new = nn.Linear(4, 2), nn.Linear(4, 3)
    optimizer = torch.optim.AdamW(old.parameters())
    shake(old, optimizer)
    with pytest.warns(ro.ResilientOptimWarning, match="is dropped"):
        report = ro.rebind(optimizer, new)
    assert (report.step, sorted(actions(report).values())) == (2, ["dropped"] * 2 + ["fresh"] * 2)


def test_a_new_layer_that_no_optimizer_holds_is_a_warning(tmp_path):
    model, optimizer, _ = trained(tmp_path, model=Net())
    model.d = nn.Linear(2, 2)
    with pytest.warns(ro.ResilientOptimWarning, match="No optimizer here trains the new d.weight"):
        ro.load(tmp_path, optimizer, model, migrate=True)
