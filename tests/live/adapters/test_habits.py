"""Where people who write optimizers keep things."""

import copy
import dataclasses
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.optim import AdamW, Optimizer

import resilient_optim as ro
from tests.others import assert_go_on_alike, fit, library, loaded, net, saved, strict
from tests.support import assert_same, state_of

pytestmark = strict
Pair = namedtuple("Pair", "total count")


@dataclasses.dataclass(slots=True)
class Slotted:
    total: torch.Tensor


class Mean:
    def __init__(self):
        self.seen = []

    def __call__(self, value):
        self.seen.append(value)
        return sum(self.seen) / len(self.seen)


class Habit(Optimizer):
    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})
        self.params = [param for group in self.param_groups for param in group["params"]]

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                param -= group["lr"] * self.update(param, group)


class Records(Habit):
    def update(self, param, group):
        state = self.state[param]
        total, count = state.get("pair", Pair(0, 0))
        state["pair"] = Pair(total + param.grad, count + 1)
        state.setdefault("slotted", Slotted(0)).total += param.grad
        return state["pair"].total / state["pair"].count + state["slotted"].total


class CallableHelper(Habit):
    def __init__(self, params):
        super().__init__(params)
        self.mean = Mean()

    def update(self, param, group):
        return param.grad / self.mean(1 + param.grad.norm().item())


class ByAddress(Habit):
    def __init__(self, params):
        super().__init__(params)
        self.sums = {}

    def update(self, param, group):
        return self.sums.setdefault(param.data_ptr(), torch.zeros_like(param)).add_(param.grad)


class Noisy(Habit):
    def __init__(self, params, generator=None):
        super().__init__(params)
        self.generator = generator or torch.Generator().manual_seed(0)

    def update(self, param, group):
        return param.grad * torch.rand((), generator=self.generator)


class MasterCopies(Habit):
    def __init__(self, params):
        super().__init__(params)
        self.copies = [param.detach().clone() for param in self.params]
        self.inner = AdamW(self.copies)

    @torch.no_grad()
    def step(self):
        for param, master in zip(self.params, self.copies, strict=True):
            master.grad = param.grad
        self.inner.step()
        torch._foreach_copy_(self.params, self.copies)


class OursWithACount(ro.AdamW):
    calls = 0

    def step(self):
        self.calls += 1
        self.param_groups[0]["params"][0].grad *= self.calls
        super().step()


class LazyProgress(Habit):
    """Its lookup and its flag are also what a file of its own must not lose."""

    def __init__(self, params):
        super().__init__(params)
        self.gains, self.first = {param: param.ndim for param in self.params}, True

    def update(self, param, group):
        group["calls"] = group.get("calls", 0) + 1
        first, self.first = self.first, False
        return param.grad * self.gains[param] * (3 if first else 1) / group["calls"]

    def state_dict(self):
        whole = super().state_dict()
        return whole | {"state": whole["state"] | {"first": self.first}}

    def load_state_dict(self, whole):
        super().load_state_dict(whole)
        self.first = whole["state"]["first"]


EXACT = [Records, CallableHelper, ByAddress, Noisy, MasterCopies, OursWithACount, LazyProgress]


@pytest.mark.parametrize("kind", EXACT)
@pytest.mark.parametrize("policy", ["saved", "current"])
def test_it_resumes_exactly(kind, policy, tmp_path):
    assert_go_on_alike(saved(tmp_path, kind), loaded(tmp_path, kind, hyperparameters=policy))


@pytest.mark.parametrize("kind", [Records, LazyProgress, library("pytorch_optimizer.Adan")])
def test_a_rollback_to_the_start_leaves_nothing(kind, tmp_path):
    model, optimizer = saved(tmp_path, kind, steps=0)
    ro.load(tmp_path, optimizer, fit(model, optimizer))
    assert_go_on_alike((fresh := net(), kind(fresh.parameters())), (model, optimizer))


def test_its_own_file_goes_through_its_own_load(tmp_path):
    fit(model := net(), optimizer := LazyProgress(model.parameters()))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "a")
    assert_go_on_alike((model, optimizer), loaded(tmp_path / "a", LazyProgress))


class BaseRates(Habit):
    def __init__(self, params, lr=0.05):
        super().__init__(params, lr)
        self.rates = [group["lr"] for group in self.param_groups]

    def step(self):
        assert len(self.rates) == len(self.param_groups)


def test_a_list_that_the_constructor_made_follows_the_live_groups_and_rates(tmp_path):
    saved(tmp_path, BaseRates)
    apart = loaded(tmp_path, lambda params: BaseRates([{"params": [p]} for p in params]))[1]
    assert apart.rates == [0.05] * 4
    with pytest.warns(ro.ResilientOptimWarning, match="rates may be an option"):
        faster = loaded(tmp_path, lambda p: BaseRates(p, 0.5), hyperparameters="current")[1]
    assert faster.rates == [0.5]


class ListInGroup(Habit):
    def update(self, param, group):
        group["start"] = group.get("start") or [p.clone() for p in group["params"]]
        return param.grad


class NumbersInOrder(Habit):
    def __init__(self, params):
        super().__init__(params)
        self.norms = [0.0] * len(self.params)

    def step(self):
        for index, param in enumerate(self.params):
            self.norms[index] += param.grad.norm().item()


@pytest.mark.parametrize("kind", [ListInGroup, NumbersInOrder, MasterCopies])
def test_state_by_position_is_refused_in_another_order(kind, tmp_path):
    saved(tmp_path, kind)
    with pytest.raises(ro.MismatchError, match="by position"):
        loaded(tmp_path, kind, backwards=True)


class OnTheParameter(Habit):
    def update(self, param, group):
        param.total = getattr(param, "total", 0) + param.grad
        return param.total


class OneCounter(Habit):
    def update(self, param, group):
        return (
            self.state[param]
            .setdefault("n", self.state[self.params[0]].get("n", torch.ones(())))
            .add_(1)
        )


@pytest.mark.parametrize(
    ("kind", "what"), [(OnTheParameter, "total"), (OneCounter, "share memory")]
)
def test_what_does_not_come_back_is_named(kind, what, tmp_path):
    saved(tmp_path, kind)
    with pytest.warns(ro.ResilientOptimWarning, match=f"may not resume exactly.*{what}"):
        loaded(tmp_path, kind)


def grow(model):
    for name, param in list(model[1].named_parameters()):
        setattr(model[1], name, nn.Parameter(torch.cat([param, torch.randn_like(param[:4])])))
    return model


def test_rebind_goes_through_a_wrapper():
    fit(
        model := net(),
        optimizer := library("pytorch_optimizer.OrthoGrad")(AdamW(model.named_parameters())),
    )
    before = state_of(optimizer, model)["1.weight"]["exp_avg"]
    ro.rebind(optimizer, grow(model))
    assert_same(optimizer.state[model[1].weight]["exp_avg"][:64], before)
    assert len(optimizer.state) == 4


def test_rebind_is_refused_where_only_the_constructor_allocates():
    fit(
        model := net(),
        optimizer := library("pytorch_optimizer.Lookahead")(AdamW(model.named_parameters())),
    )
    before = copy.deepcopy(state_of(optimizer))
    with pytest.raises(ro.MismatchError, match="allocates state when it is built"):
        ro.rebind(optimizer, grow(model))
    assert_same(state_of(optimizer), before)
