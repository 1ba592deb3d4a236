"""What every optimizer promises, in every state format and weight dtype."""

import copy
import io
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import resilient_optim as ro
from resilient_optim.schema.slots import STATE_FORMATS
from tests.algos.zoo import ZOO, Tiny, build, fit, holder, weights
from tests.support import assert_same, shake, state_of
from tools.benchmarks.common import gpt2_shapes
from tools.benchmarks.optimizers import state_bytes

OPTIONS = {
    ("bf16", torch.float32): {"max_grad_norm": 0.1},
    ("fp32", torch.bfloat16): {"step_in_backward": True},
    ("bf16", torch.bfloat16): {"master_bits": 24, "max_grad_norm": 0.1, "step_in_backward": True},
    ("8bit", torch.float16): {"master_bits": 32},
    ("8bit", torch.float32): {"max_grad_norm": 0.1, "step_in_backward": True},
    ("4bit", torch.bfloat16): {"master_bits": 24, "step_in_backward": True},
}
"""What some cells of the grid of formats and dtypes have turned on."""
FUSED = ("fp32", torch.float32), ("8bit", torch.bfloat16), ("4bit", torch.bfloat16)
every_optimizer = pytest.mark.parametrize("name", ZOO)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("state_format", STATE_FORMATS)
@every_optimizer
def test_contract(name, state_format, dtype, tmp_path):
    # Each combination is a kernel to compile, so the fused ones take a diagonal of the grid.
    fused = (state_format, dtype) in FUSED

    def start(seed):
        model = Tiny(seed).to(dtype)
        backend = "auto" if fused else "torch"
        options = OPTIONS.get((state_format, dtype), {})
        return model, build(name, model, state_format=state_format, backend=backend, **options)

    model, optimizer = start(0)
    first = fit(model, optimizer, 4)[0]
    held = sum(tensor.nbytes for flat in optimizer.state.values() for tensor in flat.values())
    assert held == state_bytes(optimizer)

    ro.save(tmp_path / "saved", optimizer, model)
    from_file, from_dict = start(1), start(2)
    ro.load(tmp_path / "saved", from_file[1], from_file[0])
    stream = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], stream)
    stream.seek(0)
    for target, state in zip(from_dict, torch.load(stream, weights_only=True), strict=True):
        target.load_state_dict(state)
    copied = copy.deepcopy((model, optimizer))

    fit(model, optimizer, 4)
    for other_model, other in (from_file, from_dict, copied):
        fit(other_model, other, 4)
        assert_same(weights(other_model), weights(model))
        assert_same(state_of(other), state_of(optimizer))
        assert other.optim_steps == 8
    assert fit(model, optimizer, 8)[-1] < 0.8 * first


@pytest.mark.parametrize(
    ("kind", "options", "limit"),
    [
        (ro.Automagic, {}, 1.2),
        (ro.Lion, {"state_format": "8bit"}, 1.05),
        (ro.MicroAdam, {}, 1.0),
        (ro.SM3, {}, 0.02),
    ],
)
def test_bytes_per_parameter_on_gpt2_small(kind, options, limit):
    params = [nn.Parameter(torch.empty(shape, device="meta")) for shape in gpt2_shapes().values()]
    assert state_bytes(kind(params, **options)) <= limit * sum(p.numel() for p in params)


@every_optimizer
def test_memory_layout_changes_nothing(name, tmp_path):
    plain = {
        "scalar": torch.randn(()),
        "empty": torch.randn(0, 40),
        "hollow": torch.randn(3, 0),
        "nothing": torch.randn(0),
        "column": torch.randn(5, 1),
        "strided": torch.randn(9),
        "mlp": torch.randn(6, 35),
        "kernel": torch.randn(4, 5, 3, 3),
    }
    odd = {key: tensor.clone() for key, tensor in plain.items()} | {
        "strided": plain["strided"].repeat_interleave(2)[::2],
        "mlp": plain["mlp"].T.contiguous().T,
        "kernel": plain["kernel"].contiguous(memory_format=torch.channels_last),
    }
    models = holder(**plain), holder(**odd)
    before, optimizers = weights(models[0]), [build(name, model) for model in models]
    for _ in range(3):
        grads = {key: torch.randn_like(tensor) for key, tensor in plain.items()}
        for model, optimizer in zip(models, optimizers, strict=True):
            for key, param in model.named_parameters():
                param.grad = torch.empty_like(param).copy_(grads[key])
            optimizer.step()
            assert_same({key: param.grad for key, param in model.named_parameters()}, grads)
    torch.testing.assert_close(weights(models[1]), weights(models[0]))
    assert not any(p.numel() and torch.equal(p, before[n]) for n, p in weights(models[1]).items())
    ro.save(tmp_path / "saved", optimizers[1], models[1])
    ro.load(tmp_path / "saved", optimizers[0], models[0])
    assert_same(state_of(optimizers[0]), state_of(optimizers[1]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@every_optimizer
def test_a_step_that_only_allocates_moves_no_weight(name, dtype):
    model = Tiny().double().to(dtype)
    for param in model.parameters():
        param.data /= 3  # not fp32 values, if it is float64
        param.grad = torch.zeros_like(param)
    optimizer = build(name, model, **{} if name == "SM3" else {"weight_decay": 0.5})
    before = weights(model)
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    optimizer.step()
    assert_same(weights(model), before)
    assert len(optimizer.state) == len(before)


@pytest.mark.filterwarnings("error::resilient_optim.ResilientOptimWarning")
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@every_optimizer
def test_torch_distributed_checkpoint_round_trips(name, tmp_path):
    model, other = Tiny(), Tiny()
    optimizer, resumed = build(name, model), build(name, other)
    fit(model, optimizer, 2)
    other.load_state_dict(model.state_dict())
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
    state = get_optimizer_state_dict(other, resumed)
    dcp.load(state, checkpoint_id=tmp_path)
    set_optimizer_state_dict(other, resumed, state)
    assert fit(other, resumed, 3) == fit(model, optimizer, 3)


@every_optimizer
def test_closures_hooks_new_groups_and_missing_gradients(name):
    model, calls = Tiny(), []
    model.spare = nn.Parameter(torch.ones(3, 3))
    late = model.mix.weight
    optimizer = build(name, [(n, p) for n, p in model.named_parameters() if p is not late])
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        calls.append("closure")
        model.zero_grad()
        model().backward()
        return "loss"

    with torch.no_grad():
        assert optimizer.step(closure) == "loss"
    assert calls == ["before", "closure", "after"]
    before = late.detach().clone()
    optimizer.add_param_group({"params": [("mix.weight", late)]})
    optimizer.step(closure)
    assert not torch.equal(late, before)
    assert model.spare not in optimizer.state
    assert torch.equal(model.spare, torch.ones(3, 3))


@pytest.mark.parametrize("name", sorted(ZOO.keys() - {"Automagic"}))
def test_a_scheduler_sets_the_size_of_the_step(name):
    sizes = []
    for factor in (1.0, 0.125):
        model = Tiny()
        before, optimizer = weights(model), build(name, model)
        torch.optim.lr_scheduler.ConstantLR(optimizer, factor)
        fit(model, optimizer, 1)
        sizes.append(float((weights(model)["mix.weight"] - before["mix.weight"]).norm()))
    assert sizes[1] / sizes[0] == pytest.approx(0.25 if name == "MADGRAD" else 0.125, rel=0.05)


@pytest.mark.parametrize("problem", ["sparse", "complex"])
@every_optimizer
def test_an_unsupported_gradient_is_named_before_any_weight_moves(name, problem):
    dtype = torch.complex64 if problem == "complex" else torch.float32
    model = holder(good=torch.ones(4, 4), bad=torch.ones(4, 4, dtype=dtype))
    model.good.grad = torch.ones(4, 4)
    model.bad.grad = model.bad.detach().to_sparse() if problem == "sparse" else model.bad.detach()
    optimizer = build(name, model)
    if (name, problem) == ("SM3", "sparse"):
        optimizer.step()
        assert (model.bad < 1).all()
        return
    with pytest.raises(ro.UnsupportedGradientError, match=f"of bad is {problem}"):
        optimizer.step()
    assert torch.equal(model.good, torch.ones(4, 4))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@every_optimizer
def test_a_non_finite_gradient_shows_and_stalls_nothing(name, poison):
    model = holder(mlp=torch.randn(8, 40))
    optimizer = build(name, model, state_format="8bit", backend="torch")
    model.mlp.grad = torch.randn(8, 40)
    model.mlp.grad[2, 3] = poison
    optimizer.step()
    assert not model.mlp[2, 3].isfinite()
    if name not in ("Muon", "Trion", "DCTAdamW"):  # these mix the whole matrix, where it then shows
        before = model.mlp.detach().clone()
        shake(model, optimizer, 60 if name == "MicroAdam" else 3)
        assert (~model.mlp.isfinite()).sum() == 1
        assert (model.mlp != before).all()


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        *((name, "lr", -1.0) for name in ZOO),
        *((name, "state_format", "2bit") for name in ZOO),
        ("Lion", "master_bits", 16),
        ("AdamMini", "n_kv_heads", 3),
        ("AdamMini", "n_heads", 0),
        ("AdamMini", "overrides", {"mlp": "rows"}),
        ("AdamMini", "partition", "mine"),
        ("Automagic", "lr", 1.0),
        ("Automagic", "min_lr", 1.0),
        ("Automagic", "eps", (-1.0, 0.0)),
        ("Automagic", "clip_threshold", 0.0),
        ("Automagic", "parameter_swapping_factor", 0.0),
        ("DCTAdamW", "update_proj_gap", 0),
        ("Lion", "lr", 0.0),
        ("Lion", "betas", (0.9, 1.0)),
        ("MADGRAD", "momentum", 1.0),
        ("MicroAdam", "alpha", -1.0),
        ("MicroAdam", "quant_block_size", 33),
        ("MicroAdam", "k_init", 0.0),
        ("MicroAdam", "m", 2.5),
        ("MicroAdam", "selection_block_size", 32769),
        ("Muon", "ns_coefficients", (1.0, 2.0)),
        ("Muon", "ns_steps", 100),
        ("Muon", "adjust_lr_fn", "kimi"),
        ("Muon", "betas", (0.9, 1.0)),
        *((name, "stacked", "yes") for name in ("Muon", "Trion", "DCTAdamW")),
        ("SM3", "beta", math.nan),
        ("Trion", "rank", 0),
        ("Trion", "scaling_type", "muon"),
        ("Trion", "ns_dtype", "fp16"),
    ],
)
def test_an_invalid_argument_fails_at_construction(name, option, value):
    with pytest.raises(ro.InvalidArgumentError, match=option):
        build(name, Tiny(), **{option: value})
    with pytest.raises(ro.InvalidArgumentError, match=option):
        build(name, [{"params": Tiny(), option: value}])


def test_the_base_class_offers_a_loop_hooks_and_a_saved_count():
    class Descent(ro.ResilientOptimizer):
        starts = 0

        def init_optimizer_states(self):
            self.starts += 1

        def optimizer_step(self):
            for group, _, param in self.loop_params():
                param -= group["lr"] * param.grad

    model = Tiny()
    first, second = (Descent(model, {"lr": 0.5}) for _ in range(2))
    losses = fit(model, first, 3)
    second.load_state_dict(first.state_dict())
    assert fit(model, second, 2)[-1] < losses[0]
    assert (first.starts, second.starts, second.optim_steps) == (1, 0, 5)
    second.zero_grad()
    assert [len(list(second.loop_params(check))) for check in (True, False)] == [0, 5]


def test_groups_are_named_like_the_first_that_has_parameters():
    model = Tiny()
    named = ro.Lion([{"params": []}, {"params": model.embed.named_parameters("embed")}])
    named.add_param_group({"params": model.mix.weight})
    assert [g["param_names"] for g in named.param_groups] == [[], ["embed.weight"], ["group2.0"]]
    nameless = ro.Lion(model.embed.parameters())
    nameless.add_param_group({"params": model.mix})
    assert not any("param_names" in group for group in nameless.param_groups)
