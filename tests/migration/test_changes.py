"""Weights that were changed on purpose: a load says that it overwrites them, or keeps them."""

import copy
import re

import peft
import pytest
import torch
from torch import nn

import resilient_optim as ro
from tests.migration.edits import migrated, trained
from tests.support import assert_same, shake

pytestmark = pytest.mark.filterwarnings("error::resilient_optim.ResilientOptimWarning")


def mlp(bias=True):
    return nn.Sequential(*(nn.Linear(64, size, bias=bias) for size in (64, 64, 64, 10)))


@torch.no_grad()
def change(model, how):
    """Returns the changed names."""
    if how == "head":
        model[3].reset_parameters()
        return [f"3.{name}" for name, _ in model[3].named_parameters()]
    if how == "mask":
        model[1].weight[::4] = 0
    elif how == "one value":
        model[1].weight[5, 6] = 0
    else:
        model[1].weight += torch.randn(64, 4) @ torch.randn(4, 64) / 100
    return ["1.weight"]


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("how", ["head", "mask", "merge", "one value"])
def test_a_change_is_named_or_kept(how, bias, tmp_path):
    model, _, before = trained(tmp_path, model=mlp(bias))
    saved = copy.deepcopy(model.state_dict())
    names = change(model, how)
    kept, mine = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    with pytest.warns(ro.ResilientOptimWarning, match=f"overwrites {', '.join(names)}, which"):
        migrated(tmp_path, model, migrate=False)
    assert_same(model.state_dict(), saved)
    with pytest.warns(ro.ResilientOptimWarning, match=f"own values in {', '.join(names)}, so"):
        report, after = migrated(tmp_path, kept, weights="keep_changed")
    assert_same(kept.state_dict(), mine)
    assert_same(after, {n: s for n, s in before.items() if how != "head" or n not in names})
    assert report.lost == sorted(names)


@pytest.mark.parametrize("how", ["head", "mask"])
def test_keeping_a_change_rolls_the_rest_back(how, tmp_path):
    model, optimizer, _ = trained(tmp_path, model=mlp())
    saved = copy.deepcopy(model.state_dict())
    shake(model, optimizer)
    names = change(model, how)
    modules = tuple(name[:2] for name in names)
    mine = {n: t.clone() for n, t in model.state_dict().items() if n.startswith(modules)}
    with pytest.warns(ro.ResilientOptimWarning, match="keeps its own values"):
        migrated(tmp_path, model, weights="keep_changed")
    assert_same(model.state_dict(), saved | mine)


@pytest.mark.parametrize(
    ("how", "said"), [("head", "Unverified: .* 3.weight"), ("merge", "in 8 p")]
)
def test_the_report_says_what_cannot_be_told_from_a_rollback(how, said, tmp_path):
    model, optimizer, _ = trained(tmp_path, model=mlp())
    shake(model, optimizer)
    change(model, how)
    report, _ = migrated(tmp_path, model)
    assert re.search(f"{said}.*rollback", str(report))
    assert report.weights["3.weight"].verified == (how != "head")


def test_an_adapter_that_was_merged_and_started_again(tmp_path):
    model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["1", "2"]), mlp())
    model, optimizer, _ = trained(tmp_path, model=model, lr=0.01)
    shake(model, optimizer)
    for layer in model[1:3]:
        layer.base_layer.weight.data += layer.get_delta_weight("default")
        layer.reset_lora_parameters("default", True)
    mine = copy.deepcopy(model.state_dict())
    with pytest.warns(ro.ResilientOptimWarning, match=r"overwrites \{1-2\}.base_layer.weight"):
        migrated(tmp_path, copy.deepcopy(model))
    with pytest.warns(ro.ResilientOptimWarning, match="starts afresh"):
        assert migrated(tmp_path, model, weights="keep_changed")[1] == {}
    assert_same(model.state_dict(), mine)


def test_a_merge_that_dwarfs_every_frozen_weight(tmp_path):
    config = peft.LoraConfig(target_modules=["0", "1", "2"])
    model = peft.inject_adapter_in_model(config, mlp(bias=False))
    model[3].requires_grad_()
    model, _, _ = trained(tmp_path, model=model, lr=0.5)
    for layer in model[:3]:
        layer.base_layer.weight.data += layer.get_delta_weight("default")
        layer.reset_lora_parameters("default", True)
    with pytest.warns(ro.ResilientOptimWarning, match=r"overwrites \{0-2\}.base_layer.weight"):
        migrated(tmp_path, model)


def test_an_unknown_policy_is_refused(tmp_path):
    model, optimizer, _ = trained(tmp_path, model=mlp())
    with pytest.raises(ro.InvalidArgumentError, match="'keep_changed', not 'keep'"):
        ro.load(tmp_path, optimizer, model, weights="keep")


def test_what_started_near_zero_is_not_taken_for_a_change(tmp_path):
    model = nn.Sequential(*mlp(), nn.LayerNorm(10), nn.Linear(10, 64), nn.LayerNorm(64))
    nn.init.zeros_(model[5].weight)
    model, optimizer, before = trained(tmp_path, model=model, lr=1e-4)
    saved = copy.deepcopy(model.state_dict())
    shake(model, optimizer, 150)
    assert_same(migrated(tmp_path, model, weights="keep_changed")[1], before)
    assert_same(model.state_dict(), saved)
