"""Reusing a step's tables must never show, whatever is done to the optimizer between steps."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import resilient_optim as ro
from resilient_optim.algos.core import launch_cache
from tests.kernels.targets import CPU, assert_identical, model_on, steps

pytest.importorskip("numba")


def first(optimizer):
    return optimizer.param_groups[0]["params"][0]


def set_option(**options):
    return lambda optimizer: optimizer.param_groups[0].update(options)


def replace_state(optimizer):
    state = optimizer.state[first(optimizer)]
    state["exp_avg::codes"] = torch.zeros_like(state["exp_avg::codes"])


def move_state(optimizer):
    codes = optimizer.state[first(optimizer)]["exp_avg::codes"]
    codes.data = codes.data.clone()


def change_weight(change):
    def edit(optimizer):
        first(optimizer).data = change(first(optimizer).data)

    return edit


def change_grad(change):
    def edit(optimizer):
        def hook(*_):
            first(optimizer).grad = change(first(optimizer).grad)
            handle.remove()

        handle = optimizer.register_step_pre_hook(hook)

    return edit


EDITS = {
    "lr": set_option(lr=0.5),
    "betas": set_option(betas=(0.5, 0.6)),
    "variant": set_option(maximize=True),
    "format": set_option(state_format="fp32"),
    "backend": set_option(backend="torch"),
    "state replaced": replace_state,
    "state moved": move_state,
    "state cleared": lambda o: o.state.clear(),
    "one state deleted": lambda o: o.state.pop(first(o)),
    "step reset": lambda o: o.state[first(o)]["step"].zero_(),
    "key changed": lambda o: o.state[first(o)]["rounding_key"].add_(1),
    "reloaded": lambda o: o.load_state_dict(o.state_dict()),
    "weight moved": change_weight(torch.clone),
    "weight cast": change_weight(torch.Tensor.bfloat16),
    "weight transposed in place": change_weight(lambda w: w.view(w.shape[::-1]).T),
    "no gradient": change_grad(lambda grad: None),
    "gradient transposed": change_grad(lambda grad: grad.T.contiguous().T),
    "parameter removed": lambda o: o.param_groups[0]["params"].pop(),
    "groups exchanged": lambda o: exchange(*o.param_groups),
}


def exchange(one, other):
    one["params"], other["params"] = other["params"], one["params"]


class Uncached(ro.Adam8bit):
    def update(self, group, state, param):
        return super().update(group, state, param)


def run(kind, edit):
    torch.manual_seed(0)
    model = model_on(CPU)
    params = list(model.parameters())
    optimizer = kind([{"params": params[:2]}, {"params": params[2:], "lr": 0.1}], weight_decay=0.1)
    steps(model, optimizer, range(3))
    assert (optimizer._launch_cache is None) == (kind is Uncached)
    edit(optimizer)
    steps(model, optimizer, range(3, 6))
    return params, [optimizer.state[param] for param in params]


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_between_steps_is_noticed(edit):
    assert_identical(run(ro.Adam8bit, EDITS[edit]), run(Uncached, EDITS[edit]))


def test_steady_steps_describe_no_update_again(monkeypatch):
    model = model_on(CPU)
    optimizer = steps(model, ro.Adam8bit(model), range(1))
    monkeypatch.delattr(ro.algos.base, "Update")
    steps(model, optimizer, range(2))
    assert {state["step"].item() for state in optimizer.state.values()} == {3}


def test_a_scheduler_of_betas_keeps_the_tables_and_changes_no_bit(monkeypatch):
    def outcome(kind):
        torch.manual_seed(0)
        optimizer = kind(model := model_on(CPU))
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=9)
        for number in range(6):
            steps(model, optimizer, [number])
            schedule.step()
            if kind is ro.Adam8bit:
                monkeypatch.delattr(ro.algos.base, "Update", raising=False)
        return list(model.parameters()), model, optimizer

    expected = outcome(Uncached)[0]
    weights, model, optimizer = outcome(ro.Adam8bit)
    assert_identical(weights, expected)
    optimizer.param_groups[0]["betas"] = (1.5, 0.9)
    with pytest.raises(ro.InvalidArgumentError, match="betas"):
        steps(model, optimizer, range(1))


def test_a_momentum_that_leaves_zero_gets_its_slot():
    optimizer = steps(model := model_on(CPU), ro.SM3(model, momentum=0.0), range(2))
    optimizer.param_groups[0]["momentum"] = 0.5
    steps(model, optimizer, range(1))
    assert optimizer.state[first(optimizer)]["momentum_buffer"].any()


def test_operands_that_depend_on_the_parameter_are_not_shared():
    class ByLength(ro.Lion):
        def operands(self, group, state):
            return super().operands(group, state) | {"lr": group["lr"] * state.size}

    params = nn.ParameterList([torch.zeros(1), torch.zeros(2)])
    optimizer = ByLength(params, lr=1.0)
    for lr in 0.0, 1.0:
        optimizer.param_groups[0]["lr"] = lr
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
    assert [param.tolist() for param in params] == [[-1], [-2, -2]]


def test_a_bad_gradient_still_stops_the_whole_step():
    model = model_on(CPU)
    optimizer = steps(model, ro.Adam8bit(model), range(2))
    before = [param.clone() for param in model.parameters()]
    model.head.weight.grad = model.head.weight.grad.to_sparse()
    with pytest.raises(ro.UnsupportedGradientError):
        optimizer.step()
    assert_identical(list(model.parameters()), before)


def test_a_cached_step_does_not_depend_on_numpys_default_integer(monkeypatch):
    """Before NumPy 2 it has 32 bits on Windows."""

    def narrow(values, dtype=None, _array=np.array):
        made = _array(values, dtype)
        return made.astype(np.int32) if dtype is None and made.dtype == np.int64 else made

    weights = []
    for patched in False, True:
        if patched:
            monkeypatch.setattr(launch_cache, "np", SimpleNamespace(**vars(np) | {"array": narrow}))
        torch.manual_seed(0)
        steps(model := model_on(CPU).bfloat16(), ro.Adam8bit(model), range(3))
        weights.append(model.state_dict())
    assert_identical(*weights)
