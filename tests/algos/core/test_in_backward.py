"""`step_in_backward` gives the ordinary step's bits, or says that it cannot."""

import copy
import gc
import pickle
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import resilient_optim as ro
from tests.algos.zoo import ZOO, Tiny, build, fit, holder, weights
from tests.support import assert_same, state_of

pytestmark = pytest.mark.filterwarnings("error::resilient_optim.ResilientOptimWarning")


class Tied(nn.Module):
    """The head is the embedding, two layers have one shape, and the first of them may run twice."""

    def __init__(self, order=(0, 1, 0), reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.order, self.reentrant = order, reentrant
        self.embed, self.head = nn.Embedding(12, 32), nn.Linear(32, 12, bias=False)
        self.mlp = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(2))
        self.head.weight = self.embed.weight

    def forward(self, shift=1):
        x = self.embed(tokens := torch.arange(12))
        for index in self.order:
            x = checkpoint(self.mlp[index], x, use_reentrant=self.reentrant)
        return nn.functional.cross_entropy(self.head(x).float(), tokens.roll(shift))


def stepping(model, name="AdamW", **options):
    return build(name, model, **{"backend": "torch", "step_in_backward": True} | options)


def freed(model):
    return all(param.grad is None for param in model.parameters())


def assert_same_as_ordinary(model, name="AdamW", passes=1, **options):
    outcomes = []
    for own, early in (copy.deepcopy(model), False), (model, True):
        optimizer = stepping(own, name, step_in_backward=early, **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(
            optimizer, 1 if name == "Automagic" else 0.7
        )
        for _ in range(3):
            for left in reversed(range(passes)):
                with optimizer.no_step() if left else nullcontext():
                    own(left + 1).backward()
            assert freed(own) == early
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
        assert optimizer.optim_steps == 3
        outcomes.append({"weights": weights(own), "state": state_of(optimizer)})
    assert_same(*outcomes)


@pytest.mark.parametrize("name", ZOO)
def test_tied_and_checkpointed_weights_end_with_the_same_bits(name):
    assert_same_as_ordinary(Tied().bfloat16(), name, state_format="8bit", backend="auto")


def test_reentrant_checkpoints_work_unless_they_share_a_weight():
    assert_same_as_ordinary(Tied((0, 1), reentrant=True))
    optimizer = stepping(model := Tied(reentrant=True))
    with pytest.raises(ro.UnsupportedGradientError, match=r"mlp\.0.*use_reentrant=False"):
        fit(model, optimizer, 1)


@pytest.mark.parametrize("stochastic", [False, True])
def test_accumulation(stochastic):
    assert_same_as_ordinary(Tied().bfloat16(), passes=3, stochastic_accumulation=stochastic)


def test_one_gradient_exists_at_a_time():
    model, held = Tiny(), []
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(
            lambda _: held.append(sum(p.grad is not None for p in model.parameters()))
        )
    fit(model, stepping(model), 1)
    assert held == [1] * 5


def test_other_groups_and_later_hooks_still_get_their_gradients():
    outcomes = []
    for early in (False, True):
        model = Tiny()
        first, *rest = model.parameters()
        groups = [{"params": [first], "step_in_backward": False}, {"params": rest}]
        optimizer = stepping(groups, step_in_backward=early)
        model.mix.weight.register_post_accumulate_grad_hook(lambda p: (p.grad.neg_(), None)[1])
        fit(model, optimizer, 2)
        optimizer.zero_grad()
        model().backward()
        assert [p.grad is None for p in model.parameters()] == [False, *[early] * 4]
        optimizer.step()
        outcomes.append(weights(model))
    assert_same(*outcomes)


@pytest.mark.parametrize("deferred", [False, True])
def test_clipping_goes_by_the_last_norm_and_bounds_each_tensor(deferred):
    model = holder(a=torch.zeros(()), b=torch.zeros(()))
    optimizer = stepping(model, betas=(0.0, 0.5), max_grad_norm=1.0)
    for (a, b), expected in [
        ((3, 4), [1, 1]),  # there is no last norm
        ((3, 4), [0.6, 0.8]),
        ((0.3, 0.4), [0.06, 0.08]),
        ((0.3, 400), [0.3, 1]),
    ]:
        with optimizer.no_step() if deferred else nullcontext():
            (a * model.a + b * model.b).backward()
        optimizer.step()
        seen = [float(optimizer.state[param]["exp_avg"]) for param in model.parameters()]
        assert seen == pytest.approx(expected, 1e-5) and freed(model)
        assert float(optimizer.grad_norm) == pytest.approx((a * a + b * b) ** 0.5)


def test_it_survives_every_way_of_copying(tmp_path):
    def start(seed=0):
        model = Tiny(seed)
        named = list(model.named_parameters())
        return model, stepping([{"params": named[:2]}, {"params": named[2:]}], max_grad_norm=0.1)

    model, optimizer = start()
    fit(model, optimizer, 2)
    ro.save(tmp_path / "saved", optimizer, model)
    copies = [start(1), start(2), copy.deepcopy((model, optimizer))]
    copies += [pickle.loads(pickle.dumps((model, optimizer))), copy.deepcopy((model, optimizer))]
    copies[0][0]().backward()  # a load abandons the step that this begins
    report = ro.load(tmp_path / "saved", copies[0][1], copies[0][0], hyperparameters="current")
    assert not report.hyperparameters
    copies[1][0].load_state_dict(model.state_dict())
    copies[1][1].load_state_dict(copy.deepcopy(optimizer.state_dict()))
    copies[-1][0].mix = copy.deepcopy(model.mix)
    ro.rebind(copies[-1][1], copies[-1][0])
    fit(model, optimizer, 1)
    for other_model, other in copies:
        other_model().backward()
        assert freed(other_model)
        other.step()
        assert_same(weights(other_model), weights(model))
        assert other.optim_steps == 3

    ordinary = stepping(model := Tiny(), step_in_backward=False)
    ro.load(tmp_path / "saved", ordinary, model)
    assert not ordinary.steps_in_backward and "last_grad_norm" not in ordinary.param_groups[0]


def test_parked_state_comes_back(tmp_path):
    fit(model := Tiny(), optimizer := stepping(model), 2)
    ro.save(tmp_path / "saved", optimizer, model)
    resumed = stepping(list((other := Tiny()).named_parameters())[1:])
    ro.load(tmp_path / "saved", resumed, other, migrate=True)
    resumed.add_param_group({"params": [("embed.weight", other.embed.weight)]})
    assert fit(other, resumed, 3) == fit(model, optimizer, 3)
    assert resumed.optim_steps == 5


def test_the_hooks_go_with_the_option_or_the_optimizer():
    optimizer = stepping(model := Tiny())
    optimizer.param_groups[0]["step_in_backward"] = False
    stepping(model)
    gc.collect()
    before = weights(model)
    model().backward()
    assert_same(weights(model), before)


def test_a_second_backward_pass_is_refused():
    optimizer = stepping(model := Tiny())
    model().backward()
    before = weights(model)
    with pytest.raises(ro.UnsupportedGradientError, match="no_step"):
        model().backward()
    assert_same(weights(model), before)
    optimizer.zero_grad(), optimizer.step()
    fit(model, optimizer, 1)
    assert optimizer.optim_steps == 2


@pytest.mark.parametrize("unscale", [False, True])
def test_a_grad_scaler_is_refused(unscale):
    optimizer, scaler = stepping(model := Tiny()), torch.amp.GradScaler("cpu")
    scaler.scale(model()).backward()
    if unscale:
        scaler.unscale_(optimizer)
    with pytest.raises(ro.InvalidArgumentError, match="GradScaler"):
        scaler.step(optimizer)


def test_outside_clipping_and_a_late_rate_draw_warnings():
    optimizer, other = stepping(model := Tiny()), Tiny()
    model().backward(), other().backward()
    assert clip_grad_norm_(other.parameters(), 0.01) > 0.1
    assert clip_grad_norm_(other.parameters(), 1.0) == pytest.approx(0.01, 1e-3)
    with pytest.warns(ro.ResilientOptimWarning, match="max_grad_norm"):
        clip_grad_norm_(model.parameters(), 1.0)
    optimizer.param_groups[0]["lr"] /= 2
    with pytest.warns(ro.ResilientOptimWarning, match="learning rate changed"):
        optimizer.step()


@pytest.mark.parametrize(("key", "value"), [("betas", (0.5, 0.9)), ("weight_decay", 0.3)])
def test_any_late_option_draws_a_warning(key, value):
    optimizer = stepping(model := Tiny())
    model().backward()
    optimizer.param_groups[0][key] = value
    with pytest.warns(ro.ResilientOptimWarning, match=f"option {key} changed"):
        optimizer.step()


@pytest.mark.parametrize(
    "edit",
    [
        lambda groups: groups.pop(0),
        lambda groups: groups[0]["params"].pop(0),
        lambda groups: groups[1]["params"].append(groups[0]["params"].pop(0)),
        lambda groups: groups.insert(0, groups.pop(0) | {"lr": 0.0}),
    ],
    ids=["group removed", "parameter removed", "parameter moved", "group replaced"],
)
def test_an_edit_of_the_groups_holds_from_the_next_backward_pass(edit):
    def trained(early):
        model = Tied((0, 1))
        groups = [{"params": model.mlp.parameters()}, {"params": [model.embed.weight], "lr": 0.1}]
        optimizer = ro.AdamW(groups, backend="torch", step_in_backward=early)
        for number in range(4):
            if number == 2:
                edit(optimizer.param_groups)
            model().backward()
            optimizer.step(), model.zero_grad()
        return weights(model)

    assert_same(trained(early=True), trained(early=False))


def test_clipping_by_value_warns_and_still_clips_the_other_groups():
    model = holder(a=torch.zeros(()), b=torch.zeros(()))
    optimizer = stepping([{"params": [model.a]}, {"params": [model.b], "step_in_backward": False}])
    (3 * model.a + 4 * model.b).backward()
    with pytest.warns(ro.ResilientOptimWarning, match="max_grad_norm"):
        nn.utils.clip_grad_value_(parameters=model.parameters(), clip_value=0.5)
    assert model.b.grad == 0.5
    optimizer.step()


@pytest.mark.parametrize("method", ["optimizer_step", "step_hook", "step"])
def test_a_step_over_all_parameters_is_refused(method):
    joint = type("Joint", (ro.AdamW,), {method: lambda self: None})
    with pytest.raises(ro.InvalidArgumentError, match="Joint has a step of its own"):
        joint(Tiny(), step_in_backward=True)
