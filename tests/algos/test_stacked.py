"""Stacked experts step as separate matrices do, and released state keeps its layout."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import resilient_optim as ro
from tests.algos.zoo import build, holder, weights
from tests.support import ROOT, actions, assert_same, shake, state_of

pytestmark = pytest.mark.filterwarnings("error::resilient_optim.ResilientOptimWarning")
every_optimizer = pytest.mark.parametrize("name", ["Muon", "Trion", "DCTAdamW"])
RELEASED = ROOT / "tests" / "fixtures" / "released" / "experts"


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.up_bias = nn.Parameter(torch.ones(3, 12, 10)), nn.Parameter(torch.ones(3, 12))


def mixed():
    return nn.ModuleDict({"ffn": Experts(), "experts_mixer": nn.Conv1d(4, 4, 3, bias=False)})


def stacks(optimizer):
    groups = optimizer.param_groups
    return [optimizer.label(p) for g in groups for p in g["params"] if optimizer.is_stack(p, g)]


@pytest.mark.parametrize("shape", [(3, 14, 10), (2, 2, 10, 14)])
@every_optimizer
def test_a_stack_steps_as_its_matrices_do(name, shape):
    stack = holder(w=torch.randn(shape))
    apart = holder(**{f"w{i}": m.clone() for i, m in enumerate(stack.w.detach().flatten(0, -3))})
    options = {"backend": "torch", "weight_decay": 0.1}
    together, each = build(name, stack, stacked=True, **options), build(name, apart, **options)
    for number in range(4):
        stack.w.grad = torch.randn(shape)
        stack.w.grad[0] *= 100 * (number % 2)  # an expert may get no tokens, or most of them
        for param, grad in zip(apart.parameters(), stack.w.grad.flatten(0, -3), strict=True):
            param.grad = grad
        together.step()
        each.step()
    torch.testing.assert_close(stack.w.flatten(0, -3), torch.stack(list(apart.parameters())))
    for slot, values in state_of(together)["w"].items():
        if values.ndim:
            expected = torch.stack([slots[slot] for slots in state_of(each).values()])
            torch.testing.assert_close(values.flatten(0, -3), expected, rtol=1e-4, atol=1e-3)


@every_optimizer
def test_the_default_comes_from_the_modules_type_or_else_the_name(name):
    assert stacks(build(name, model := mixed())) == ["ffn.up"]
    assert stacks(build(name, [{"params": model}])) == ["ffn.up"]
    assert stacks(build(name, model, stacked=False)) == []
    named = holder(moe_up=torch.ones(2, 4, 4), moe_conv=torch.ones(2, 4, 4), w=torch.ones(2, 4, 4))
    assert stacks(build(name, named.named_parameters())) == ["moe_up"]
    optimizer = copy.deepcopy(build(name, mixed()))
    assert stacks(optimizer) == ["ffn.up"]
    unknown = holder(w=torch.ones(2, 32, 32))
    with pytest.warns(ro.ResilientOptimWarning, match="takes w for a convolution kernel"):
        shake(unknown, build(name, unknown, backend="torch"), 1)


def test_muon_leaves_the_experts_biases_to_adam():
    assert ro.Muon(mixed()).param_groups[1]["param_names"] == ["ffn.up_bias"]


@every_optimizer
def test_stacks_resume_bit_for_bit_after_a_conversion_and_a_merge_too(name, tmp_path):
    def start():
        model = mixed().bfloat16()
        return model, build(name, model, backend="torch", state_format="8bit")

    (model, optimizer), others = start(), [start() for _ in range(3)]
    shake(model, optimizer)
    ro.save(saved := tmp_path / "saved", optimizer, model)
    ro.convert(saved, tmp_path / "converted", optimizer=name, state="8bit")
    for folder, (other, resumed) in zip((saved, tmp_path / "converted"), others, strict=False):
        ro.load(folder, resumed, other)
    others[2][0].load_state_dict(model.state_dict())
    others[2][1].load_state_dict(copy.deepcopy(optimizer.state_dict()))
    ro.merge([saved, tmp_path / "converted"], tmp_path / "merged", mode="average")
    merged = ro.read_state(tmp_path / "merged")["ffn.up"]
    torch.testing.assert_close(dict(merged), state_of(optimizer)["ffn.up"])
    for each in [(model, optimizer), *others]:
        torch.manual_seed(0)
        shake(*each)
        assert_same(weights(each[0]), weights(model))


def released(name, **options):
    model = holder(experts=torch.ones(3, 6, 4), long_experts=torch.ones(2, 8, 6))
    options |= {"max_shape": 40} if name == "DCTAdamW" else {}
    return model, getattr(ro, name)(model, rank=2, backend="torch", **options)


def step(model, optimizer, number):
    for param in model.parameters():
        param.grad = (torch.arange(param.numel()) ** 1.5 * (number + 0.7)).sin().view_as(param)
    optimizer.step()


@pytest.mark.parametrize("route", ["saved", "current", "converted", "state_dict", "object"])
@pytest.mark.parametrize("name", ["Trion", "DCTAdamW"])
def test_released_experts_stay_one_kernel(name, route, tmp_path):
    (model, optimizer), folder = released(name), RELEASED / name
    if route == "object":
        model, optimizer = torch.load(f"{folder}-object.pt", weights_only=False)
    elif route == "state_dict":
        model.load_state_dict(ro.read_weights(folder))
        assert not actions(optimizer.load_state_dict(torch.load(f"{folder}-state_dict.pt")))
    else:
        if route == "converted":
            ro.convert(folder, folder := tmp_path / "converted", optimizer=name)
        policy = "current" if route == "current" else "saved"
        assert not actions(ro.load(folder, optimizer, model, hyperparameters=policy))
    ro.save(tmp_path / "again", optimizer, model)
    ro.load(tmp_path / "again", *(again := released(name))[::-1])
    for each in ((model, optimizer), again):
        step(*each, 2)
        torch.testing.assert_close(weights(each[0]), load_file(RELEASED / f"{name}.safetensors"))


def test_moments_do_not_pass_from_a_kernel_to_a_stack(tmp_path):
    model, optimizer = released("DCTAdamW", stacked=True)
    load = {"optimizer": optimizer, "model": model, "hyperparameters": "current"}
    with pytest.raises(ro.MismatchError, match="exp_avg_sq reset"):
        ro.load(RELEASED / "DCTAdamW", **load)
    with pytest.warns(ro.ResilientOptimWarning):
        ro.load(RELEASED / "DCTAdamW", migrate=True, **load)
    for slots in state_of(optimizer).values():
        assert not any(slots[key].any() for key in ("step", "exp_avg", "exp_avg_sq"))
    assert stacks(optimizer) == ["experts", "long_experts"]
    ro.convert(
        RELEASED / "DCTAdamW", tmp_path / "new", optimizer="DCTAdamW", options={"stacked": True}
    )
    assert not any(ro.read_state(tmp_path / "new").values())
