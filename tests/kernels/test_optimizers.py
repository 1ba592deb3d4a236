"""Whole optimizers on each fused backend, against the torch path."""

import copy

import pytest
import torch
from torch import nn

import resilient_optim as ro
from resilient_optim.kernels import torch_backend
from tests.kernels.targets import OPTIMIZERS, model_on, on_every_target, steps

pytestmark = on_every_target


def assert_same_course(ours, theirs, start, tolerance):
    for (name, a), b, before in zip(
        ours.named_parameters(), theirs.parameters(), start.parameters(), strict=True
    ):
        a, b, before = (tensor.detach().cpu().double() for tensor in (a, b, before))
        assert 0 < (b - before).norm() >= (a - b).norm() / tolerance, name


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_run_that_changes_backend_follows_the_torch_path(target, name, monkeypatch):
    start = model_on("cpu")
    theirs, ours = copy.deepcopy(start), copy.deepcopy(start)
    steps(theirs, OPTIMIZERS[name](theirs, backend="torch"), range(4))

    first = steps(ours, OPTIMIZERS[name](ours, backend="torch"), range(1))
    second = OPTIMIZERS[name](ours.to(target.device), backend=target.backend)
    second.load_state_dict(first.state_dict())
    with monkeypatch.context() as patch:
        patch.delattr(torch_backend, "run")
        patch.delattr(torch_backend, "reduce")
        steps(ours, second, range(1, 3))
    third = OPTIMIZERS[name](ours.cpu(), backend="torch")
    third.load_state_dict(second.state_dict())
    steps(ours, third, range(3, 4))
    assert_same_course(ours, theirs, start, 2e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_every_weight_dtype(target, dtype):
    start = model_on("cpu").to(dtype)
    theirs, ours = copy.deepcopy(start), copy.deepcopy(start).to(target.device)
    steps(theirs, ro.Adam8bit(theirs, lr=0.01, backend="torch"), range(2))
    steps(ours, ro.Adam8bit(ours, lr=0.01, backend=target.backend), range(2))
    assert_same_course(ours, theirs, start, 2e-3)


def test_a_graph_from_before_the_step_is_refused(target):
    weight = nn.Parameter(torch.randn(4, 40, device=target.device))
    optimizer = ro.Adam8bit([weight], backend=target.backend)
    for _ in range(3):
        loss = weight.square().sum()
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
