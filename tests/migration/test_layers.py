"""Layers that are renamed, moved, frozen or tied."""

import copy

import pytest
import torch
from torch import nn

import resilient_optim as ro
from resilient_optim.analysis.summary import render
from tests.migration.edits import block, migrated, reinitialised, trained
from tests.support import Net, actions, assert_same, everything, shake, state_of


def layer(state, index):
    prefix = f"layers.{index}."
    return {name.removeprefix(prefix): s for name, s in state.items() if name.startswith(prefix)}


def rearrange(model, order):
    model.layers = nn.ModuleList(
        block() if i is None else copy.deepcopy(model.layers[i]) for i in order
    )


ORDERS = {
    "inserted": [0, None, 1, 2],
    "prepended": [None, 0, 1, 2],
    "deleted": [0, 2],
    "reordered": [2, 0, 1],
    "duplicated": [0, 1, 1, 2],
    "shifted": [1, 2, None],
}


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_moved_layers_are_found_by_their_weights(order, dtype, tmp_path):
    model, _, before = trained(tmp_path)
    rearrange(model, order)
    model.to(dtype)  # in bf16 the norms all round to one, and must follow their neighbours
    with pytest.raises(ro.MismatchError):
        migrated(tmp_path, model, migrate=False)
    expected_weights = copy.deepcopy(model.state_dict())
    report, after = migrated(tmp_path, model)
    for new, old in enumerate(order):
        assert_same(layer(after, new), {} if old is None else layer(before, old))
    assert_same(model.state_dict(), expected_weights)
    assert all(entry.verified for entry in report.entries.values())
    dropped = {entry.source for entry in report.entries.values() if entry.action == "dropped"}
    assert {int(name.split(".")[1]) for name in dropped} == {0, 1, 2} - set(order)
    assert [text[:25] for text in report.warnings] == ["What was saved for layers"] * bool(dropped)


def test_a_duplicate_rounds_with_a_key_of_its_own(tmp_path):
    model, optimizer, _ = trained(tmp_path, ro.Adam8bit)
    rearrange(model, [0, 0])
    ro.rebind(optimizer, model)
    keys = {int(optimizer.state[copied.q_proj.weight]["rounding_key"]) for copied in model.layers}
    assert len(keys) == 2


def test_weights_that_were_not_saved_still_identify_their_layer(tmp_path):
    model, optimizer, before = trained(tmp_path / "whole")
    ro.save(tmp_path / "bare", optimizer, model, weights=False)
    rearrange(model, [1, 0, 2])
    assert_same(layer(migrated(tmp_path / "bare", model, weights=False)[1], 0), layer(before, 1))
    second = ro.AdamW(model, migrate=True)
    with pytest.warns(ro.ResilientOptimWarning, match="24 renamed"):
        second.load_state_dict(optimizer.state_dict())
    assert_same(layer(state_of(second), 0), layer(before, 1))


def test_a_renamed_module_is_found_even_where_it_also_grew(tmp_path):
    model, _, before = trained(tmp_path)
    model.layers[0].mlp_up.bias = nn.Parameter(torch.zeros(130))
    model._modules["blocks"] = model._modules.pop("layers")
    report, after = migrated(tmp_path, model)
    assert report.entries["blocks.2.q_proj.weight"].source == "layers.2.q_proj.weight"
    assert_same(
        after["blocks.0.mlp_up.bias"]["exp_avg"][:128], before["layers.0.mlp_up.bias"]["exp_avg"]
    )


def test_identical_weights_with_no_neighbours_are_ambiguous_not_guessed(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.LayerNorm(4), nn.Linear(4, 4))
    optimizer = ro.AdamW(model)
    shake(model, optimizer)
    for norm in model[1:3]:
        norm.reset_parameters()
    ro.save(tmp_path, optimizer, model)
    del model[1]
    with pytest.warns(ro.ResilientOptimWarning, match="ambiguous"):
        report, after = migrated(tmp_path, model)
    assert report.entries["2.weight"].source == "3.weight"
    assert "ambiguous" in report.entries["1.weight"].detail
    assert "1.weight" not in after


def test_identical_weights_between_two_moved_layers_move_with_them(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.LayerNorm(4))
    optimizer = ro.AdamW(model)
    shake(model, optimizer)
    for norm in model[1::2]:
        norm.reset_parameters()
    ro.save(tmp_path, optimizer, model)
    _, after = migrated(tmp_path, nn.Sequential(nn.Linear(4, 4), nn.ReLU(), *model))
    assert_same(after, {f"{int(n[0]) + 2}{n[1:]}": s for n, s in state_of(optimizer).items()})


def test_without_evidence_a_longer_stack_is_matched_by_name_and_unverified(tmp_path):
    model, _, before = trained(tmp_path)
    rearrange(model, ORDERS["inserted"])
    with pytest.warns(ro.ResilientOptimWarning, match="from 3 to 4 layers.*needs a rule"):
        report, after = migrated(tmp_path, reinitialised(model))
    assert_same(layer(after, 1), layer(before, 1))
    assert not report.entries["layers.1.q_proj.weight"].verified
    assert report.entries["norm.weight"].verified


def test_a_stranger_is_refused_even_when_migrating(tmp_path):
    trained(tmp_path)
    model = nn.ModuleDict({"x": nn.Linear(32, 32)})
    with pytest.raises(ro.MismatchError, match="shares no name and no weight"):
        migrated(tmp_path, model)


@pytest.mark.parametrize("kind", [ro.Adam8bit, torch.optim.AdamW])
@pytest.mark.parametrize("in_optimizer", [True, False])
def test_frozen_state_is_parked_through_saves_and_returns(kind, in_optimizer, tmp_path):
    model, _, before = trained(tmp_path / "0", kind, Net())
    model.b.requires_grad_(False)
    for number in (0, 1):
        optimizer = kind([p for p in model.parameters() if p.requires_grad or in_optimizer])
        report = ro.load(tmp_path / str(number), optimizer, model)
        assert actions(report) == {"b.weight": "parked", "b.bias": "parked"}
        shake(model, optimizer)
        ro.save(tmp_path / str(number + 1), optimizer, model)
    assert "(parked)" in render(ro.inspect(tmp_path / "2"))

    model.b.requires_grad_(True)
    report, after = migrated(tmp_path / "2", model, kind, migrate=False)
    assert actions(report) == {}
    assert_same(after["b.weight"], before["b.weight"])

    if not in_optimizer:
        optimizer.add_param_group({"params": model.b.parameters()})
    shake(model, optimizer, 1)
    assert state_of(optimizer, model)["b.weight"]["step"] == 4


def test_parked_state_survives_state_dict_and_deepcopy(tmp_path):
    model, _, before = trained(tmp_path, ro.Adam8bit, Net())
    model.b.requires_grad_(False)
    optimizer = ro.Adam8bit((n, p) for n, p in model.named_parameters() if p.requires_grad)
    ro.load(tmp_path, optimizer, model)
    torch.save(copy.deepcopy(optimizer).state_dict(), tmp_path / "state.pt")
    second = ro.Adam8bit(model.requires_grad_(True))
    second.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert_same(state_of(second), before)


def test_unfreezing_is_a_difference(tmp_path):
    model = Net()
    model.b.requires_grad_(False)
    trained(tmp_path, model=model)
    model.b.requires_grad_(True)
    with pytest.raises(ro.MismatchError, match="b.weight  is trained now"):
        migrated(tmp_path, model, migrate=False)
    assert actions(migrated(tmp_path, model)[0]) == {"b.weight": "fresh", "b.bias": "fresh"}


@pytest.mark.parametrize("holds_weights", [True, False])
def test_untying_gives_both_the_state(holds_weights, tmp_path):
    model, _, before = trained(tmp_path, model=Net())
    model.head.weight = nn.Parameter(model.embed.weight.detach().clone())
    expected = model.embed.weight.detach().clone()
    model = model if holds_weights else reinitialised(model)
    with pytest.raises(ro.MismatchError, match="no longer tied"):
        migrated(tmp_path, model, migrate=False)
    _, after = migrated(tmp_path, model)
    assert_same(after["head.weight"], before["embed.weight"])
    assert_same(after["embed.weight"], before["embed.weight"])
    assert_same(model.head.weight.detach(), expected)


@pytest.mark.parametrize(("kept", "lost"), [("embed", "head"), ("head", "embed")])
def test_tying_keeps_the_state_of_the_weight_that_remains(kept, lost, tmp_path):
    model = Net()
    model.head.weight = nn.Parameter(torch.randn(20, 32))
    _, _, before = trained(tmp_path, model=model)
    getattr(model, lost).weight = getattr(model, kept).weight
    report, after = migrated(tmp_path, model)
    assert_same(after["embed.weight"], before[f"{kept}.weight"])
    assert [e.source for e in report.entries.values() if e.action == "dropped"] == [
        f"{lost}.weight"
    ]


class TestRebind:
    @pytest.mark.parametrize("kind", [ro.Adam8bit, torch.optim.AdamW])
    @pytest.mark.parametrize("named", [True, False])
    def test_follows_a_live_edit_under_a_scheduler(self, kind, named, tmp_path):
        model = trained(tmp_path)[0]
        members = [(n, p) if named else p for n, p in model.named_parameters()]
        vectors = [m for m, p in zip(members, model.parameters(), strict=True) if p.ndim == 1]
        matrices = [m for m, p in zip(members, model.parameters(), strict=True) if p.ndim == 2]
        optimizer = kind([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}], lr=0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        shake(model, optimizer)
        before = state_of(optimizer, model)
        model.add_tokens(3)
        model.layers.insert(1, block())
        del model.layers[3]

        report = ro.rebind(optimizer, model)
        after = state_of(optimizer, model)
        assert_same(layer(after, 2), layer(before, 1))
        assert_same(
            after["embed_tokens.weight"]["exp_avg"][:128], before["embed_tokens.weight"]["exp_avg"]
        )
        assert report.counts()["fresh"] == report.counts()["dropped"] == 12
        for group, ndim in zip(optimizer.param_groups, (2, 1), strict=True):
            assert set(group["params"]) == {p for p in model.parameters() if p.ndim == ndim}
        shake(model, optimizer)
        scheduler.step()
        assert [group["lr"] for group in optimizer.param_groups] == [0.05, 0.05]

    @pytest.mark.parametrize("kind", [ro.Adam8bit, torch.optim.AdamW, torch.optim.Adafactor])
    def test_follows_a_resize_in_place(self, kind, tmp_path):
        model, optimizer, before = trained(tmp_path, kind, Net())
        model.embed.weight.data = torch.cat([model.embed.weight.data, torch.randn(4, 32)])
        assert actions(ro.rebind(optimizer, model)) == {"embed.weight": "resized"}
        slot = "row_var" if kind is torch.optim.Adafactor else "exp_avg_sq"
        assert_same(state_of(optimizer)["embed.weight"][slot][:20], before["embed.weight"][slot])
        shake(model, optimizer)

    def test_stepping_or_saving_without_it_says_so(self, tmp_path):
        model, optimizer, _ = trained(tmp_path / "a", ro.Adam8bit, Net())
        model.a.weight.data = torch.zeros(40, 32)
        with pytest.raises(ro.MismatchError, match="rebind"):
            shake(model, optimizer)
        with pytest.raises(ro.MismatchError, match="rebind"):
            ro.save(tmp_path / "b", optimizer, model)
        model.a = nn.Linear(32, 32)
        with pytest.raises(ro.MismatchError, match="rebind"):
            ro.save(tmp_path / "b", optimizer, model)

    def test_a_refusal_leaves_the_optimizer_as_it_was(self, tmp_path):
        model, optimizer, _ = trained(tmp_path)
        edited = copy.deepcopy(model)
        edited.add_tokens(2)
        before, params = everything(optimizer, model), list(optimizer.param_groups[0]["params"])
        for policy in (False, ro.Rules(drop=["nothing"])):
            with pytest.raises(ro.MismatchError):
                ro.rebind(optimizer, edited, migrate=policy)
        assert_same(everything(optimizer, model), before)
        assert all(a is b for a, b in zip(params, optimizer.param_groups[0]["params"], strict=True))
