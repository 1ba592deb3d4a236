"""Edits to a model that trained on after its checkpoint, and the test that finds them."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn

import resilient_optim as ro
from resilient_optim.migration.matching import nearest, similarity
from tests.migration.edits import block, migrated, select, select_neurons, trained
from tests.support import assert_same, shake, state_of
from tools.campaigns import edits
from tools.campaigns.fuzz import sealed

pytestmark = pytest.mark.filterwarnings("error::resilient_optim.ResilientOptimWarning")


@pytest.mark.parametrize("count", [4, 16, 128])
@pytest.mark.parametrize("draw", ["standard_normal", "random", "laplace"])
def test_chance_reaches_so_many_bits_no_more_often_than_stated(draw, count):
    values, a, b = getattr(np.random.default_rng(0), draw)(size=(3, 20_000, count))
    for bits in (similarity.resemblance(values, a, 1e-7), similarity.evidence(values, a, b, 1e-7)):
        assert 0 < (bits >= 3).mean() <= 2**-3
        assert (bits >= 8).mean() <= 2**-8


def test_the_evidence_against_chance_is_that_of_the_correlation():
    values, noise = np.random.default_rng(0).standard_normal((2, 100_000))
    bits = similarity.resemblance(values, 0.6 * values + 0.8 * noise, 1e-7)
    assert bits == pytest.approx(-50_000 * np.log2(1 - 0.6**2), rel=0.03)


def test_rows_that_moved_in_runs_are_not_all_compared_with_each_other(monkeypatch):
    rng, searched, search = np.random.default_rng(0), [], nearest._search
    monkeypatch.setattr(nearest, "_search", lambda a, b: searched.append(len(a)) or search(a, b))
    saved = rng.standard_normal((20_000, 64), np.float32)
    kept = np.r_[0:5000, 5100:20_000]
    live = saved[kept] + rng.standard_normal((len(kept), 64), np.float32) / 10
    assert np.array_equal(nearest.nearest(live, saved, 1e-7)[0], kept)
    assert sum(searched) < 200


@pytest.mark.parametrize("saved_as", ["weights", "samples", "state_dict", "hashes and weights"])
def test_moved_layers_are_found(saved_as, tmp_path):
    model, optimizer, before = trained(tmp_path)
    state_dict = copy.deepcopy(optimizer.state_dict())
    if saved_as == "samples":
        ro.save(tmp_path, optimizer, model, weights=False, overwrite=True)
    if saved_as == "hashes and weights":  # as format version 1 was first written
        document = json.loads((tmp_path / "manifest.json").read_text())
        for weight in document["weights"].values():
            weight["fingerprint"] = weight["fingerprint"].rpartition(":")[0]
        (tmp_path / "manifest.json").write_bytes(sealed(document))
    shake(model, optimizer, 5)
    model.layers = nn.ModuleList([model.layers[2], block(), model.layers[0], model.layers[1]])
    if saved_as == "state_dict":
        with pytest.warns(ro.ResilientOptimWarning, match="36 renamed"):
            report = (resumed := ro.AdamW(model)).load_state_dict(state_dict, migrate=True)
        after = state_of(resumed)
    else:
        report, after = migrated(tmp_path, model, weights=saved_as != "samples")
    assert all(entry.verified for entry in report.entries.values())
    moved = {"layers.2": "layers.0", "layers.0": "layers.2", "layers.1": "layers.3"}
    assert_same(after, {moved.get(n[:8], n[:8]) + n[8:]: s for n, s in before.items()})


def test_neurons_that_were_permuted_and_added_in_the_middle(tmp_path):
    model, optimizer, before = trained(tmp_path)
    saved = copy.deepcopy(model.layers[1])
    shake(model, optimizer, 5)
    order = torch.cat([torch.randperm(128), torch.full((9,), -1)])[torch.randperm(137)]
    select_neurons(model.layers[1], order)
    new = model.layers[1].mlp_up.weight[order < 0]
    _, after = migrated(tmp_path, model)
    for name, axis in {"mlp_up.weight": 0, "mlp_up.bias": 0, "mlp_down.weight": 1}.items():
        old, got = (s[f"layers.1.{name}"]["exp_avg"].movedim(axis, 0) for s in (before, after))
        assert_same(got[order >= 0], old[order[order >= 0]])
        assert not got[order < 0].any()
    assert_same(model.layers[1].mlp_up.weight[order >= 0], saved.mlp_up.weight[order[order >= 0]])
    assert_same(model.layers[1].mlp_up.weight[order < 0], new)


def test_a_permutation_in_a_model_too_large_to_compare_whole(tmp_path):
    model = nn.Sequential(nn.Embedding(9000, 512), nn.Linear(512, 512, bias=False))
    model, optimizer, before = trained(tmp_path, model=model)
    shake(model, optimizer, 1)
    order = torch.arange(9000)
    order[1000:2000] = 1000 + torch.randperm(1000)
    select(model[0], "weight", 0, order)
    _, after = migrated(tmp_path, model)
    assert_same(after["0.weight"]["exp_avg"], before["0.weight"]["exp_avg"][order])


def test_a_teacher_that_is_added_keeps_the_base_weights(tmp_path):
    student = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    teacher = copy.deepcopy(student).requires_grad_(False)
    weights = copy.deepcopy(teacher.state_dict())
    model, optimizer, before = trained(tmp_path, model=nn.ModuleList([student]))
    model.append(teacher)
    assert_same(migrated(tmp_path, model)[1], before)
    assert_same(teacher.state_dict(), weights)
    assert ro.rebind(optimizer, model).counts() == {"kept": 4}


def test_a_seeded_share_of_the_campaign():
    outcomes = edits.campaign(range(200))
    assert [str(edits.Trial(each.seed)) for each in outcomes if each.breaks_a_promise] == []
    assert len({each.group for each in outcomes}) == 8
    assert edits.followed(outcomes) >= 0.95


def test_a_norm_follows_the_channels_of_its_convolution(tmp_path):
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.Conv2d(16, 4, 3))
    model, optimizer, before = trained(tmp_path, model=model)
    shake(model, optimizer, 20)
    order = torch.randperm(16)
    for module in model[:2]:
        select(module, "weight", 0, order)
        select(module, "bias", 0, order)
    select(model[2], "weight", 1, order)
    _, after = migrated(tmp_path, model)
    for name in ("1.weight", "1.bias"):
        assert_same(after[name]["exp_avg"], before[name]["exp_avg"][order])
