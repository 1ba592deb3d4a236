"""Edits to models that are too large to compare whole."""

import copy

import pytest
import torch
from torch import nn

import resilient_optim as ro
from tests.migration.edits import migrated, select, trained
from tests.support import assert_same, shake

pytestmark = pytest.mark.filterwarnings("error::resilient_optim.ResilientOptimWarning")


def classifier(classes=10, frozen=False):
    model = nn.Sequential(nn.Embedding(17_000, 256), nn.Linear(256, 256), nn.Linear(256, classes))
    model[:2].requires_grad_(not frozen)
    return model


def saved_at(url, model, more_steps=0):
    _, optimizer, state = trained(url, model=model)
    saved = copy.deepcopy(model)
    shake(model, optimizer, more_steps)
    return saved, state


def swapped(length, a, b):
    order = torch.arange(length)
    order[[a, b]] = order[[b, a]]
    return order


@pytest.mark.parametrize("more_steps", [0, 2])
@pytest.mark.parametrize("classes", [3, 10, 100])
@pytest.mark.parametrize("edit", ["rotated", "swapped"])
def test_classes_reordered_on_a_frozen_backbone(edit, classes, more_steps, tmp_path):
    model = classifier(classes, frozen=True)
    saved, before = saved_at(tmp_path, model, more_steps)
    order = torch.arange(classes).roll(1) if edit == "rotated" else swapped(classes, 0, 2)
    for name in ("weight", "bias"):
        select(model[2], name, 0, order)
    _, after = migrated(tmp_path, model)
    for name in ("weight", "bias"):
        assert_same(after[f"2.{name}"]["exp_avg"], before[f"2.{name}"]["exp_avg"][order])
        assert_same(getattr(model[2], name), getattr(saved[2], name)[order])


@pytest.mark.parametrize("edit", ["shuffled", "swapped"])
def test_a_frozen_vocabulary_reordered_under_a_new_head(edit, tmp_path):
    model = classifier(frozen=True)
    saved, _ = saved_at(tmp_path, model)
    order = torch.randperm(17_000) if edit == "shuffled" else swapped(17_000, 5, 9000)
    model[0].weight.data = model[0].weight.data[order]
    model[2].reset_parameters()
    migrated(tmp_path, model)
    assert_same(model[0].weight, saved[0].weight[order])
    assert_same(model[2].weight, saved[2].weight)


@pytest.mark.parametrize("axis", [0, 1])
def test_two_slices_swapped_after_more_steps(axis, tmp_path):
    model = classifier()
    _, before = saved_at(tmp_path, model, more_steps=2)
    order = swapped(model[0].weight.shape[axis], 7, 200)
    select(model[0], "weight", axis, order)
    with pytest.raises(ro.MismatchError):
        migrated(tmp_path, model, migrate=False)
    _, after = migrated(tmp_path, model)
    assert_same(
        after["0.weight"]["exp_avg"], before["0.weight"]["exp_avg"].index_select(axis, order)
    )
