"""Tensors that grow, shrink or are permuted, and what their new entries start from."""

import copy

import pytest
import torch
from torch import nn

import resilient_optim as ro
from tests.migration.edits import (
    migrated,
    reinitialised,
    select,
    select_heads,
    select_neurons,
    select_tokens,
    trained,
)
from tests.support import assert_same, shake, state_of


def test_growth_keeps_saved_weights_and_the_models_own_new_ones(tmp_path):
    saved, _, before = trained(tmp_path, model=nn.Linear(40, 30))
    model = nn.Linear(50, 33)
    expected = model.weight.detach().clone()
    expected[:30, :40] = saved.weight.detach()
    report, after = migrated(tmp_path, model)
    assert_same(model.weight.detach(), expected)
    assert_same(
        after["weight"]["exp_avg"], nn.functional.pad(before["weight"]["exp_avg"], (0, 10, 0, 3))
    )
    assert after["weight"]["birth_1"].tolist() == [0] * 40 + [3] * 10
    assert report.entries["weight"].action == "resized"


def test_shrinking_without_evidence_keeps_the_leading_indices_and_warns(tmp_path):
    _, _, before = trained(tmp_path, model=nn.Linear(8, 8))
    with pytest.warns(ro.ResilientOptimWarning, match="index_map"):
        report, after = migrated(tmp_path, nn.Linear(8, 5))
    assert_same(after["weight"]["exp_avg"], before["weight"]["exp_avg"][:5])
    assert not report.entries["weight"].verified


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pruned_heads_and_neurons_and_a_reordered_vocabulary_are_found(dtype, tmp_path):
    model, _, before = trained(tmp_path)
    rows = select_heads(model.layers[1], [0, 3])
    neurons, tokens = torch.randperm(128)[:70].sort().values, torch.randperm(128)
    select_neurons(model.layers[2], neurons)
    select_tokens(model, tokens)
    model.to(dtype)
    weights = copy.deepcopy(model.state_dict())
    with pytest.warns(ro.ResilientOptimWarning, match="Some rows or columns"):
        _, after = migrated(tmp_path, model)
    for name, index in {
        "layers.1.k_proj.weight": (rows,),
        "layers.1.o_proj.weight": (slice(None), rows),
        "layers.2.mlp_up.weight": (neurons,),
        "layers.2.mlp_up.bias": (neurons,),
        "layers.2.mlp_down.weight": (slice(None), neurons),
        "embed_tokens.weight": (tokens,),
    }.items():
        assert_same(after[name]["exp_avg_sq"], before[name]["exp_avg_sq"][index], name)
    assert_same(model.state_dict(), weights)


def test_a_permutation_alone_is_refused_unless_migrating(tmp_path):
    model, _, _ = trained(tmp_path)
    select_tokens(model, torch.randperm(128))
    with pytest.raises(ro.MismatchError, match="another order"):
        migrated(tmp_path, model, migrate=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_both_axes_pruned_at_once(dtype, tmp_path):
    model, _, before = trained(tmp_path, model=nn.Linear(96, 80, bias=False).to(dtype))
    rows, columns = torch.randperm(80)[:50], torch.randperm(96)[:60]
    select(model, "weight", 0, rows)
    select(model, "weight", 1, columns)
    _, after = migrated(tmp_path, model)
    assert_same(after["weight"]["exp_avg"], before["weight"]["exp_avg"][rows][:, columns])


def test_convolution_channels_and_their_norm(tmp_path):
    model, _, before = trained(tmp_path, model=nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)))
    kept = [1, 4, 5, 7]
    pruned = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    pruned.load_state_dict({n: t[kept] if t.ndim else t for n, t in model.state_dict().items()})
    _, after = migrated(tmp_path, pruned)
    for name, slots in before.items():
        assert_same(after[name]["exp_avg"], slots["exp_avg"][kept], name)


def test_identical_rows_follow_their_neighbours_or_start_afresh(tmp_path):
    model = nn.Linear(8, 10, bias=False)
    optimizer = ro.AdamW(model)
    shake(model, optimizer)
    model.weight.data[[2, 6, 7]] = 0
    ro.save(tmp_path, optimizer, model)
    select(model, "weight", 0, [1, 2, 3, 5, 6, 8, 9])
    report, after = migrated(tmp_path, model)
    expected = state_of(optimizer)["weight"]["exp_avg"][[1, 2, 3, 5, 6, 8, 9]]
    expected[4] = 0
    assert_same(after["weight"]["exp_avg"], expected)
    assert "1 ambiguous" in report.entries["weight"].detail


def test_fused_qkv_grows_by_section(tmp_path):
    saved, _, before = trained(tmp_path, model=nn.MultiheadAttention(8, 2))
    model = nn.MultiheadAttention(12, 3)
    _, after = migrated(tmp_path, model)
    for new, old in [
        (after["in_proj_weight"]["exp_avg"], before["in_proj_weight"]["exp_avg"]),
        (model.in_proj_weight.detach(), saved.in_proj_weight.detach()),
    ]:
        assert_same(new.view(3, 12, 12)[:, :8, :8], old.view(3, 8, 8))
    assert_same(
        after["in_proj_bias"]["exp_avg"].view(3, 12)[:, :8],
        before["in_proj_bias"]["exp_avg"].view(3, 8),
    )


def test_more_experts(tmp_path):
    def experts(count):
        return nn.ParameterDict({"experts": torch.randn(count, 6, 40)})

    _, _, before = trained(tmp_path, ro.Adam8bit, experts(2))
    _, after = migrated(tmp_path, experts(3), ro.Adam8bit)
    assert_same(after["experts"]["exp_avg_sq"][:2], before["experts"]["exp_avg_sq"])


def test_8bit_codes_survive_the_first_axis_exactly_and_others_within_a_code(tmp_path):
    model, old, before = trained(tmp_path, ro.Adam8bit, nn.Linear(600, 9, bias=False))
    codes = {key: value for key, value in old.state[model.weight].items() if "::" in key}
    taller, narrower = copy.deepcopy(model), copy.deepcopy(model)
    select(taller, "weight", 0, [8, -1, 0, 3])
    optimizer = ro.Adam8bit(taller)
    ro.load(tmp_path, optimizer, taller, migrate=True)
    for key, value in codes.items():
        assert_same(optimizer.state[taller.weight][key][[0, 2, 3]], value[[8, 0, 3]])

    select(narrower, "weight", 1, range(100, 500))
    _, after = migrated(tmp_path, narrower, ro.Adam8bit)
    for slot in ("exp_avg", "exp_avg_sq"):
        expected = before["weight"][slot][:, 100:500]
        floor = float(expected.abs().max()) * 2**-15 if slot == "exp_avg" else 0.0
        torch.testing.assert_close(after["weight"][slot], expected, rtol=1 / 8, atol=floor)


def peak_update(model, optimizer, new, scale, generator, between=None):
    """The largest RMS update of the entries `new` over 100 steps of a noisy, steady gradient."""
    peak = 0.0
    for step in range(100):
        if step == 3 and between:
            optimizer = between(optimizer)
        grad = 1 + torch.randn(model.weight.shape, generator=generator)
        grad[new] *= scale
        model.weight.grad, start = grad, model.weight.detach()[new].clone()
        optimizer.step()
        peak = max(peak, float((model.weight.detach()[new] - start).square().mean().sqrt()))
    return peak


@pytest.fixture(scope="module", params=[ro.Adam8bit, ro.AdamW, torch.optim.AdamW])
def veteran(request, tmp_path_factory):
    url, model = tmp_path_factory.mktemp("veteran"), nn.Linear(40, 8, bias=False)
    optimizer = request.param(model.parameters(), weight_decay=0)
    for _ in range(1000):
        model.weight.grad = 1 + torch.randn(8, 40)
        optimizer.step()
    ro.save(url, optimizer, model)
    return request.param, url


@pytest.mark.parametrize("scale", [20, 1, 1 / 20])
@pytest.mark.parametrize("axis", [0, 1])
def test_new_entries_move_like_a_fresh_optimizers(veteran, scale, axis, tmp_path):
    kind, url = veteran
    model = nn.Linear(40 + 24 * axis, 8 + 8 * (1 - axis), bias=False)
    new = (slice(None), slice(40, None)) if axis else (slice(8, None),)

    def build():
        return kind(model.parameters(), weight_decay=0)

    def through_a_save(optimizer):
        ro.save(tmp_path, optimizer, model)
        ro.load(tmp_path, second := build(), model)
        return second

    fresh = peak_update(model, build(), new, scale, torch.Generator().manual_seed(1))
    report = ro.load(url, optimizer := build(), model, migrate=True)
    ratio = (
        peak_update(model, optimizer, new, scale, torch.Generator().manual_seed(1), through_a_save)
        / fresh
    )
    if kind is torch.optim.AdamW:
        assert "take the largest exp_avg_sq" in report.entries["weight"].detail
        # The same steps by hand: no momentum, the largest saved second moment, the old count.
        largest, by_hand = ro.read_state(url)["weight"]["exp_avg_sq"].max(), build()
        by_hand.state[model.weight] = {
            "step": torch.tensor(1000.0),
            "exp_avg": torch.zeros_like(model.weight),
            "exp_avg_sq": torch.full_like(model.weight, largest),
        }
        expected = peak_update(model, by_hand, new, scale, torch.Generator().manual_seed(1))
        assert ratio == pytest.approx(expected / fresh, rel=1e-3)
        # One step count cannot hold back gradients far above the old ones, as the manual says.
        low, high = {20: (3, 4), 1: (0.6, 0.8), 1 / 20: (0.03, 0.05)}[scale]
        assert low < ratio < high
    else:
        assert 0.9 < ratio < 1.1


def test_births_are_folded_in_for_an_optimizer_with_one_step_count(tmp_path):
    trained(tmp_path / "old", model=nn.Linear(4, 4))
    model = nn.Linear(4, 6)
    ours, stock = ro.AdamW(model), torch.optim.AdamW(model.parameters())
    ro.load(tmp_path / "old", ours, model, migrate=True)
    shake(model, ours)
    ro.save(tmp_path / "grown", ours, model)
    assert "rescaled" in ro.load(tmp_path / "grown", stock, model).entries["weight"].detail
    corrected = state_of(stock, model)["weight"]["exp_avg_sq"] / (1 - 0.999**5)
    ages = torch.tensor([5, 5, 5, 5, 2, 2.0]).double()[:, None]
    torch.testing.assert_close(
        corrected, (state_of(ours)["weight"]["exp_avg_sq"] / (1 - 0.999**ages)).float()
    )


def test_an_undeclared_optimizer_is_reset_where_nothing_can_be_assumed(tmp_path):
    class Mystery(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {})

        def step(self):
            for param in self.param_groups[0]["params"]:
                self.state[param].update(memory=param.grad.clone(), calls=1)

    model, _, before = trained(tmp_path, Mystery)
    order = torch.randperm(128)
    select_neurons(model.layers[0], order)
    model.add_tokens(2)
    report, after = migrated(tmp_path, model, Mystery)
    assert_same(
        after["layers.0.mlp_up.weight"]["memory"], before["layers.0.mlp_up.weight"]["memory"][order]
    )
    assert "embed_tokens.weight" not in after
    assert "reset" in report.entries["embed_tokens.weight"].detail


def test_a_transpose_that_the_weights_show(tmp_path):
    model, _, before = trained(tmp_path, torch.optim.Adafactor, nn.Linear(6, 9, bias=False))
    model.weight = nn.Parameter(model.weight.detach().T.contiguous())
    _, after = migrated(tmp_path, model, torch.optim.Adafactor)
    assert_same(after["weight"]["row_var"], before["weight"]["col_var"].T)
    with pytest.warns(ro.ResilientOptimWarning, match="transpose"):
        migrated(tmp_path, reinitialised(model), torch.optim.Adafactor)
