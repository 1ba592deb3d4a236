"""An unedited model loads by name and in silence, whatever values it holds at the load."""

import copy

import pytest
import torch
from torch import nn

import resilient_optim as ro
from tests.support import Net, actions, assert_same, shake, state_of

pytestmark = pytest.mark.filterwarnings("error")


def assert_resumes(url, saved, optimizer, model):
    weights, state = copy.deepcopy(saved.state_dict()), state_of(optimizer, saved)
    ro.save(url, optimizer, saved, overwrite=True)
    for migrate in (False, True):
        resumed = ro.AdamW(live := copy.deepcopy(model))
        report = ro.load(url, resumed, live, migrate=migrate)
        assert (actions(report), report.lost) == ({}, [])
        assert all(entry.verified for entry in report.entries.values())
        assert_same(live.state_dict(), weights)
        assert_same(state_of(resumed, live), state)


@pytest.mark.parametrize("lr", [1e-4, 1.0])
@pytest.mark.parametrize("holder", [nn.ModuleList, nn.ModuleDict])
@pytest.mark.parametrize("twin", ["frozen", "idle", "trained", "not copied yet"])
def test_a_model_with_a_copy_of_itself(twin, holder, lr, tmp_path):
    net = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4))
    parts = {"student": net, "teacher": copy.deepcopy(net)}
    parts["teacher"].requires_grad_(twin in ("idle", "trained"))
    model = holder(parts if holder is nn.ModuleDict else parts.values())
    base, optimizer = copy.deepcopy(model), ro.AdamW(model, lr=lr, weight_decay=0)
    for _ in range(3):
        for name, part in parts.items():
            for param in (p for p in part.parameters() if p.requires_grad):
                param.grad = torch.randn_like(param) * (name == "student" or twin == "trained")
        optimizer.step()
    for layer in list(base.children())[1] if twin == "not copied yet" else ():
        layer.reset_parameters()
    assert_resumes(tmp_path, model, optimizer, base)


def test_a_rollback_after_the_target_network_caught_up(tmp_path):
    online = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    model = nn.ModuleList([online, copy.deepcopy(online).requires_grad_(False)])
    optimizer = ro.AdamW(model)
    shake(model, optimizer)
    later = copy.deepcopy(model)
    later[1].load_state_dict(online.state_dict())
    assert_resumes(tmp_path, model, optimizer, later)
    shake(later, ro.AdamW(later))
    assert_resumes(tmp_path, model, optimizer, later)


def test_a_rollback_in_which_most_experts_saw_no_token(tmp_path):
    model = nn.ModuleList(nn.Linear(16, 16, bias=False) for _ in range(12))
    optimizer = ro.AdamW(model)
    shake(model, optimizer)
    later = copy.deepcopy(model)
    shake(later[:2], ro.AdamW(later[:2]))
    assert_resumes(tmp_path, model, optimizer, later)


def test_a_backbone_at_a_rate_of_zero_and_a_head_from_another_seed(tmp_path):
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 4))
    base = copy.deepcopy(model)
    base[2].reset_parameters()

    def build(net):
        body = {"params": net[:2].parameters(), "lr": 0.0}
        return ro.AdamW([body, {"params": net[2].parameters()}])

    shake(model, optimizer := build(model))
    ro.save(tmp_path, optimizer, model)
    assert ro.load(tmp_path, build(base), base).warnings == []
    assert_same(base.state_dict(), model.state_dict())


def test_one_seed_with_the_layers_declared_in_another_order(tmp_path):
    torch.manual_seed(3)
    model = Net("abc")
    shake(model, optimizer := ro.AdamW(model))
    torch.manual_seed(3)
    assert_resumes(tmp_path, model, optimizer, Net("cab"))


def test_one_seed_after_more_numbers_were_drawn(tmp_path):
    torch.manual_seed(3)
    model = nn.Linear(32, 32, bias=False)
    shake(model, optimizer := ro.AdamW(model))
    torch.manual_seed(3)
    torch.rand(32)
    shifted = nn.Linear(32, 32, bias=False)
    torch.testing.assert_close(shifted.weight[:-1], model.weight[1:], rtol=0, atol=0.003)
    assert_resumes(tmp_path, model, optimizer, shifted)


@pytest.mark.parametrize("factor", [0.6, 1.5, -1])
def test_a_weight_of_rank_one_that_kept_growing(factor, tmp_path):
    model = nn.Linear(16, 64, bias=False)
    shake(model, optimizer := ro.AdamW(model))
    model.weight.data = torch.outer(torch.randn(64), torch.randn(16))
    later = copy.deepcopy(model)
    later.weight.data *= factor
    assert_resumes(tmp_path, model, optimizer, later)
