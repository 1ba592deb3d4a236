"""What a load drops or guesses is named, unless a rule asked for it."""

import pytest
import torch
import transformers
from torch import nn

import resilient_optim as ro
from tests.migration.edits import migrated, select, trained
from tests.support import Net, assert_same

pytestmark = pytest.mark.filterwarnings("error::resilient_optim.ResilientOptimWarning")


def test_a_dropped_module(tmp_path):
    model, _, _ = trained(tmp_path, model=Net())
    del model.b
    with pytest.warns(ro.ResilientOptimWarning, match="saved for b.weight, b.bias is dropped"):
        assert migrated(tmp_path, model)[0].lost == ["b.bias", "b.weight"]
    assert migrated(tmp_path, model, migrate=ro.Rules(drop=["b"]))[0].lost == ["b.bias", "b.weight"]


def test_pruned_rows(tmp_path):
    model, _, _ = trained(tmp_path, model=nn.Embedding(8, 16))
    select(model, "weight", 0, kept := [0, 2, 3, 5, 7])
    with pytest.warns(ro.ResilientOptimWarning, match="rows or columns of the saved weight are"):
        assert migrated(tmp_path, model)[0].lost == ["weight"]
    rules = ro.Rules(index_map={"weight": {0: kept}})
    assert migrated(tmp_path, model, migrate=rules)[0].lost == ["weight"]


def test_a_slot_that_cannot_grow(tmp_path):
    model, _, _ = trained(tmp_path, ro.MicroAdam, nn.Embedding(64, 32))
    select(model, "weight", 0, [*range(64), -1])
    with pytest.warns(ro.ResilientOptimWarning, match="state of weight cannot be carried over"):
        assert migrated(tmp_path, model, ro.MicroAdam)[0].lost == ["weight"]
    migrated(tmp_path, model, ro.MicroAdam, ro.Rules(reset=["weight"]))


def test_trained_weights_with_no_model_to_take_them(tmp_path):
    model, _, _ = trained(tmp_path, model=nn.Linear(8, 8))
    assert ro.load(tmp_path, ro.AdamW(model)).lost == []
    model.reset_parameters()
    with pytest.warns(ro.ResilientOptimWarning, match="weights of weight, bias are left unused"):
        ro.load(tmp_path, ro.AdamW(model))
    assert ro.load(tmp_path, ro.AdamW(model), weights=False).lost == ["bias", "weight"]


def test_growth_without_evidence_is_unverified(tmp_path):
    model, _, _ = trained(tmp_path, model=nn.Embedding(50, 16))
    select(model, "weight", 0, [*range(50), -1])
    assert migrated(tmp_path, model)[0].entries["weight"].verified
    report, _ = migrated(tmp_path, nn.Embedding(51, 16))
    assert not report.entries["weight"].verified
    assert "taken to have grown at the end" in str(report)
    assert "unverified" in str(report)


@pytest.mark.parametrize("family", ["plain", "llama"])
def test_one_seed_is_no_evidence_of_where_a_layer_was_added(family, tmp_path):
    def build(layers):
        torch.manual_seed(0)
        if family == "plain":
            return nn.Sequential(*(nn.Linear(32, 32) for _ in range(layers)))
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=layers, **sizes)
        return transformers.LlamaModel(config)

    _, _, before = trained(tmp_path, model=build(3))
    with pytest.warns(ro.ResilientOptimWarning, match="from 3 to 4 layers"):
        report, after = migrated(tmp_path, build(4))
    assert_same(after, before)
    assert not any(e.verified for name, e in report.entries.items() if "1." in name)


def test_fewer_experts_in_a_new_model_are_unverified(tmp_path):
    def build(count):
        return nn.ModuleList([nn.ModuleList(nn.Linear(8, 8) for _ in range(count))])

    trained(tmp_path, model=build(3))
    with pytest.warns(ro.ResilientOptimWarning) as said:
        assert not migrated(tmp_path, build(2))[0].entries["0.1.weight"].verified
    assert "0.N went from 3 to 2" in str(said[0].message)


@pytest.mark.parametrize("size", [48, (32, 64)])
def test_a_grid_of_positions_that_grew(size, tmp_path):
    def build(size):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        config = transformers.ViTConfig(image_size=size, patch_size=8, num_hidden_layers=1, **sizes)
        return transformers.ViTModel(config)

    trained(tmp_path, model=build(32))
    with pytest.warns(ro.ResilientOptimWarning, match="position_embeddings: .* grid of positions"):
        migrated(tmp_path, model := build(size))
    mine = model.embeddings.position_embeddings.detach().normal_().clone()
    migrated(tmp_path, model, migrate=ro.Rules(drop=["*.position_embeddings"]))
    assert_same(model.embeddings.position_embeddings.detach(), mine)
