"""Reusing a step's tables must never show, whatever is done to the optimizer between steps."""

import weakref
from unittest import mock

import pytest
import torch
from torch import Tensor, nn

import resilient_optim as ro
from examples.custom_optimizer import RMSprop
from resilient_optim.algos.core import cohort
from resilient_optim.kernels import batch
from resilient_optim.kernels.replay import forms
from tests.kernels.targets import CPU, OPTIMIZERS, assert_identical, model_on, steps

pytest.importorskip("numba")


@pytest.fixture(autouse=True)
def slots_of_two_members_are_written_by_a_launch(monkeypatch):
    monkeypatch.setattr(cohort, "_MANY", 2)


def first(optimizer):
    return optimizer.param_groups[0]["params"][0]


def set_option(**options):
    return lambda optimizer: optimizer.param_groups[0].update(options)


def slots_of_first(optimizer):
    return {key: t for key, t in optimizer.state[first(optimizer)].items() if t.ndim}


def replace_state(optimizer):
    copies = {key: tensor.clone() for key, tensor in slots_of_first(optimizer).items()}
    optimizer.state[first(optimizer)].update(copies)


def change_state(change):
    def edit(optimizer):
        for tensor in slots_of_first(optimizer).values():
            tensor.data = change(tensor.data)

    return edit


def with_other_strides(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def permuted_in_place(tensor):
    return tensor.view(tensor.shape[::-1]).permute(*reversed(range(tensor.ndim)))


def move_counter(optimizer):
    optimizer.state[first(optimizer)]["step"].data = torch.tensor(7)


def share_gradient(optimizer):
    def hook(*_):
        params[2].grad = params[0].grad

    params = [param for group in optimizer.param_groups for param in group["params"]]
    optimizer.register_step_pre_hook(hook)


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
    "rates": set_option(lr=2e-4, lr_bump=3e-5, weight_decay=0.3),
    "betas": set_option(betas=(0.5, 0.6), beta=0.5, beta2=0.5, alpha=0.5),
    "no momentum": set_option(momentum=0.0),
    "clipping": set_option(max_grad_norm=0.1),
    "variant": set_option(maximize=True),
    "format": set_option(state_format="fp32"),
    "backend": set_option(backend="torch"),
    "state replaced": replace_state,
    "state moved": change_state(torch.clone),
    "state strided": change_state(with_other_strides),
    "state strided where it is": change_state(permuted_in_place),
    "counter moved": move_counter,
    "gradient shared": share_gradient,
    "state cleared": lambda o: o.state.clear(),
    "one state deleted": lambda o: o.state.pop(first(o)),
    "step reset": lambda o: o.state[first(o)]["step"].zero_(),
    "key changed": lambda o: o.state[first(o)]["rounding_key"].add_(1),
    "reloaded": lambda o: o.load_state_dict(o.state_dict()),
    "weight moved": change_weight(torch.clone),
    "weight cast": change_weight(torch.Tensor.bfloat16),
    "weight transposed in place": change_weight(permuted_in_place),
    "no gradient": change_grad(lambda grad: None),
    "gradient transposed": change_grad(lambda grad: grad.T.contiguous().T),
    "parameter removed": lambda o: o.param_groups[0]["params"].pop(),
    "groups exchanged": lambda o: exchange(*o.param_groups),
}


def exchange(one, other):
    one["params"], other["params"] = other["params"], one["params"]


KINDS = {
    **{name: OPTIMIZERS[name] for name in ("Adam8bit", "MADGRAD", "SM3", "Automagic", "AdamMini")},
    "MicroAdam": OPTIMIZERS["MicroAdam"],
    "Lion": OPTIMIZERS["Lion"],
    "RMSprop": RMSprop,
}


def three_layers():
    torch.manual_seed(0)
    return nn.ModuleList(nn.ModuleDict({"mlp": nn.Linear(260, 12)}) for _ in range(3))


def without_cache(optimizer):
    optimizer.register_step_pre_hook(lambda *_: setattr(optimizer, "_launch_cache", None))


def outcome(name, edit, cached):
    named = list((model := three_layers()).named_parameters())
    optimizer = KINDS[name]([{"params": named[:4]}, {"params": named[4:], "lr": 1e-4}])
    if not cached:
        without_cache(optimizer)
    steps(model, optimizer, range(3))
    edit(optimizer)
    steps(model, optimizer, range(3, 6))
    return [(param, optimizer.state[param]) for param in model.parameters()]


@pytest.mark.filterwarnings("ignore:Automagic tunes its own rates")
@pytest.mark.parametrize("name", KINDS)
def test_an_edit_between_steps_is_noticed(name):
    for label, edit in EDITS.items():
        if (name, label) != ("AdamMini", "groups exchanged"):  # its blocks go by the names
            actual, expected = (outcome(name, edit, cached) for cached in (True, False))
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=label)


def test_so_it_is_without_torchs_guards(monkeypatch):
    monkeypatch.setattr(forms, "_GUARDS", None)
    test_an_edit_between_steps_is_noticed("SM3")


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.filterwarnings("ignore:Automagic tunes its own rates")
def test_steady_steps_build_no_table_under_a_scheduler_and_clipping(name):
    def trained(cached):
        optimizer = KINDS[name](model := three_layers(), max_grad_norm=1.0)
        cycles = {"cycle_momentum": "betas" in optimizer.defaults, "total_steps": 9}
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, **cycles)
        if not cached:
            without_cache(optimizer)
        for number in range(5):
            with mock.patch.object(batch.Job, "add", autospec=True, side_effect=original) as add:
                steps(model, optimizer, [number])
            if name != "Automagic":
                schedule.step()
        assert add.called != cached
        return list(model.parameters())

    original = batch.Job.add
    assert_identical(trained(cached=True), trained(cached=False))


def test_a_bad_option_is_refused_in_a_steady_step():
    optimizer = steps(model := model_on(CPU), ro.Adam8bit(model), range(3))
    optimizer.param_groups[0]["betas"] = (1.5, 0.9)
    with pytest.raises(ro.InvalidArgumentError, match="betas"):
        steps(model, optimizer, range(1))


@pytest.mark.parametrize("name", ["Lion", "SM3"])
@pytest.mark.parametrize("hook", ["update", "elementwise", "weight", "state_of", "check_gradient"])
def test_a_replaced_method_is_called_for_each_parameter_at_each_step(name, hook):
    optimizer = steps(model := three_layers(), KINDS[name](model), range(3))
    with mock.patch.object(optimizer, hook, wraps=getattr(optimizer, hook)) as method:
        for number in range(3):
            method.reset_mock()
            steps(model, optimizer, [number])
            seen = {id(argument) for call in method.call_args_list for argument in call.args}
            assert seen >= set(map(id, model.parameters()))


def test_a_step_of_ones_own_may_choose_parameters_and_swap_tensors():
    class Alternating(ro.AdamW):
        def loop_params(self, check_grad=True):
            return list(super().loop_params(check_grad))[self.optim_steps % 4 == 0 :]

        def optimizer_step(self):
            param = first(self)
            param.data, param.grad = param.data.clone(), with_other_strides(-param.grad)
            super().optimizer_step()

    def trained(cached):
        optimizer = Alternating(model := three_layers())
        if not cached:
            without_cache(optimizer)
        steps(model, optimizer, range(8))
        assert optimizer.state[first(optimizer)]["step"] == 6
        return list(model.parameters())

    assert_identical(trained(cached=True), trained(cached=False))


@pytest.mark.parametrize("hook", ["step_hook", "optimizer_step", "loop_params", "check_gradient"])
def test_an_edit_by_a_hook_inside_the_step_is_noticed(hook):
    def trained(cached):
        def edit(*arguments):
            if optimizer.state[first(optimizer)].get("step") == 4:
                replace_state(optimizer)
            return original(*arguments)

        optimizer = ro.AdamW(model := three_layers())
        original = getattr(optimizer, hook)
        setattr(optimizer, hook, edit)
        if not cached:
            without_cache(optimizer)
        steps(model, optimizer, range(7))
        return [(param, optimizer.state[param]) for param in model.parameters()]

    torch.testing.assert_close(trained(cached=True), trained(cached=False), rtol=0, atol=0)


def test_a_step_that_fails_leaves_the_cache_to_be_checked():
    optimizer = steps(model := three_layers(), ro.AdamW(model), range(3))
    failing = mock.patch.object(batch.Job, "run", side_effect=KeyboardInterrupt)
    with failing, pytest.raises(KeyboardInterrupt):
        optimizer.step()
    optimizer.zero_grad()
    assert list(optimizer.loop_params()) == []


@pytest.mark.parametrize("count", [1, 3])
def test_state_that_is_cast_or_cut_in_place_reaches_no_kernel(count):
    def trained(change):
        optimizer = steps(model := three_layers(), ro.AdamW(model), range(count))
        change_state(change)(optimizer)
        steps(model, optimizer, range(2))
        return list(model.parameters())

    assert_identical(trained(Tensor.bfloat16), trained(lambda slot: slot.bfloat16().float()))
    with pytest.raises(ro.MismatchError, match="another shape"):
        trained(lambda slot: slot[:1])


def test_autograd_refuses_a_graph_from_before_a_steady_step():
    optimizer = steps(model := three_layers(), ro.SM3(model), range(3))
    loss = first(optimizer).square().sum()
    steps(model, optimizer, range(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_cache_keeps_no_gradient_alive():
    optimizer = steps(model := three_layers(), ro.Automagic(model), range(3))
    grads = [weakref.ref(param.grad) for param in model.parameters()]
    optimizer.zero_grad()
    assert [grad() for grad in grads] == [None] * 6


def test_a_momentum_that_leaves_zero_gets_its_slot():
    optimizer = steps(model := model_on(CPU), ro.SM3(model, momentum=0.0), range(2))
    optimizer.param_groups[0]["momentum"] = 0.5
    steps(model, optimizer, range(1))
    assert optimizer.state[first(optimizer)]["momentum_buffer"].any()


def test_a_parameter_that_changes_groups_gets_the_slots_of_its_new_one():
    model = three_layers()
    groups = [{"params": model[:2].parameters()}, {"params": model[2].parameters()}]
    groups[1] |= {"amsgrad": True, "state_format": "fp32"}
    optimizer = steps(model, ro.Adam8bit(groups), range(3))
    optimizer.param_groups[1]["params"].append(moved := optimizer.param_groups[0]["params"].pop(0))
    steps(model, optimizer, range(1))
    state = optimizer.state[moved]
    assert state["exp_avg"].dtype == torch.float32
    assert torch.equal(state["max_exp_avg_sq"], state["exp_avg_sq"])


@pytest.mark.parametrize("kind", [ro.Muon, ro.Trion])
@pytest.mark.parametrize("moves", [True, False])
def test_a_matrix_that_goes_over_to_adam_needs_rebind(kind, moves):
    optimizer = steps(model := three_layers(), kind(model), range(2))
    matrices, rest = optimizer.param_groups
    if moves:
        rest["params"].append(matrices["params"].pop())
        rest["param_names"].append(matrices["param_names"].pop())
    else:
        matrices["use_muon"] = False
    before = [param.clone() for param in model.parameters()]
    with pytest.raises(ro.MismatchError, match="other options(.|\n)*rebind"):
        steps(model, optimizer, range(1))
    assert_identical(list(model.parameters()), before)
    with pytest.warns(ro.ResilientOptimWarning):
        ro.rebind(optimizer, model)
    steps(model, optimizer, range(1))
    assert optimizer.state[model[2].mlp.weight]["exp_avg"].any()


def test_operands_that_depend_on_the_parameter_are_not_shared():
    class ByLength(ro.Lion):
        def operands(self, group, state):
            return super().operands(group, state) | {"lr": group["lr"] * state.size}

    params = nn.ParameterList([torch.zeros(1), torch.zeros(2)])
    optimizer = ByLength(params, lr=1.0)
    for lr in 0.0, 0.0, 1.0:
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
