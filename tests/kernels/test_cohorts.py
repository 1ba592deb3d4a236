"""Tensors that are alike share their launches, and are none the wiser."""

import copy

import pytest
import torch
from torch import nn

from resilient_optim.algos import cohorts
from resilient_optim.algos.core import cohort
from resilient_optim.kernels import dispatch
from tests.kernels.targets import OPTIMIZERS, assert_identical, on_every_target, steps

pytestmark = [
    on_every_target,
    pytest.mark.parametrize("name", ["SM3", "Automagic", "AdamMini", "MicroAdam"]),
]


def layers(count, target):
    def layer():
        shapes = {"mlp": (5, 37), "q_proj": (8, 40), "conv": (3, 2, 5), "norm": (21,), "gain": ()}
        return nn.ParameterDict({name: torch.randn(shape) for name, shape in shapes.items()})

    return nn.ModuleList(layer() for _ in range(count)).to(target.device)


def test_company_changes_no_result(target, name, monkeypatch):
    def outcome(model):
        optimizer = OPTIMIZERS[name](model, backend=target.backend)
        model[2].mlp.grad = torch.ones_like(model[2].mlp)  # makes it a step older than its like
        optimizer.step()
        steps(model, optimizer, range(2))
        return model.state_dict(), [optimizer.state[param] for param in model.parameters()]

    model = layers(3, target)
    together = outcome(copy.deepcopy(model))
    monkeypatch.setattr(cohorts, "_ELEMENTS", 0)
    if target.device.type == "cpu":
        assert_identical(together, outcome(model))
    else:  # the order of torch's sums on a GPU depends on the size of the stack
        torch.testing.assert_close(together[0], outcome(model)[0], rtol=1e-4, atol=1e-4)


def test_more_layers_take_no_more_launches(target, name, monkeypatch):
    launches = []
    monkeypatch.setattr(dispatch.load(target.backend), "launch", launches.append)

    def count(depth):
        launches.clear()
        steps(model := layers(depth, target), OPTIMIZERS[name](model, backend=target.backend), [0])
        return len(launches)

    assert 0 < count(1) == count(4)


def test_a_subclass_still_sees_each_parameter(target, name):
    seen = []

    class Watched(OPTIMIZERS[name].func):
        def update(self, group, state, param):
            seen.append(param)
            return super().update(group, state, param)

    model = layers(2, target)
    before = copy.deepcopy(model)
    steps(model, Watched(model, backend="torch", **OPTIMIZERS[name].keywords), [0])
    steps(before, OPTIMIZERS[name](before, backend="torch"), [0])
    assert list(map(id, seen)) == list(map(id, model.parameters()))
    torch.testing.assert_close(model.state_dict(), before.state_dict())


def test_a_replay_has_the_bits_of_a_launch_built_anew(target, name, monkeypatch):
    monkeypatch.setattr(cohort, "_MANY", 2)

    def outcome(model, replays):
        optimizer = OPTIMIZERS[name](model, backend=target.backend, max_grad_norm=1.0)
        for number in range(3):
            steps(model, optimizer, [number])
            if not replays:
                optimizer.refresh()
        return model.state_dict(), [optimizer.state[param] for param in model.parameters()]

    model = nn.ModuleList(nn.ParameterDict({"mlp": torch.randn(20, 6)}) for _ in range(2))
    model.to(target.device)
    assert_identical(outcome(copy.deepcopy(model), replays=True), outcome(model, replays=False))
