"""`AdamW8bit` stands in for bitsandbytes' with only the import changed."""

import inspect
import warnings

import pytest
import torch
from torch import nn

import resilient_optim as ro
from tests.algos.zoo import holder, weights
from tests.support import actions, assert_same, shake, state_of


@pytest.fixture
def bnb(monkeypatch):
    library = pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(library.optim.GlobalOptimManager, "_instance", None)
    return library


def net():
    torch.manual_seed(0)
    return holder(large=torch.randn(64, 64), small=torch.randn(63, 64), bias=torch.randn(64))


def run(model, optimizer, steps):
    torch.manual_seed(1)
    shake(model, optimizer, steps)


def in_8_bits(model, optimizer):
    return {
        name
        for name, param in model.named_parameters()
        if any(getattr(part, "dtype", 0) == torch.uint8 for part in optimizer.state[param].values())
    }


def test_arguments_order_and_defaults(bnb):
    ours, theirs = (
        [(p.name, p.default, p.kind) for p in inspect.signature(kind).parameters.values()]
        for kind in (ro.AdamW8bit, bnb.optim.AdamW8bit)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("arguments", [(), (1e-2, (0.8, 0.95), 1e-3, 0.1, False, 32, None, 4096)])
def test_it_takes_the_same_steps(bnb, arguments):
    start, ours, theirs, exact = net(), net(), net(), net()
    run(ours, ro.AdamW8bit(ours.parameters(), *arguments), 20)
    run(theirs, bnb.optim.AdamW8bit(theirs.parameters(), *arguments), 20)
    run(exact, torch.optim.AdamW(exact.parameters(), *arguments[:5]), 20)
    torch.testing.assert_close((ours.small, ours.bias), (theirs.small, theirs.bias))
    moved = (exact.large - start.large).norm()
    assert (ours.large - theirs.large).norm() < 0.08 * moved
    assert 0 < (ours.large - exact.large).norm() < 0.06 * moved


@pytest.mark.parametrize(
    ("size", "expected"), [(4097, set()), (4096, {"large"}), (100, {"large", "small"})]
)
def test_min_8bit_size(bnb, size, expected):
    for kind in (ro.AdamW8bit, bnb.optim.AdamW8bit):
        model = net()
        run(model, optimizer := kind(model.parameters(), min_8bit_size=size), 1)
        assert in_8_bits(model, optimizer) == expected


def test_min_8bit_size_may_change_and_limits_only_8_bits():
    model = net()
    run(model, optimizer := ro.AdamW8bit(model), 1)
    for size, expected in (0, {"large", "small"}), (5000, set()):
        optimizer.param_groups[0]["min_8bit_size"] = size
        run(model, optimizer, 1)
        assert in_8_bits(model, optimizer) == expected
    run(model, optimizer := ro.AdamW8bit(model, state_format="bf16"), 1)
    assert optimizer.state[model.small]["exp_avg"].dtype == torch.bfloat16


def test_a_tensor_that_grows_past_min_8bit_size_is_converted():
    model = net()
    run(model, optimizer := ro.AdamW8bit(model), 2)
    before = state_of(optimizer)["small"]["exp_avg_sq"]
    model.small = nn.Parameter(torch.cat([model.small, torch.ones(1, 64)]))
    assert "fp32 to 8bit" in str(ro.rebind(optimizer, model))
    after = state_of(optimizer)["small"]["exp_avg_sq"]
    torch.testing.assert_close(after[:63], before, rtol=0.05, atol=0)


def test_it_resumes_itself_and_its_family(tmp_path):
    model, other = net(), net()
    run(model, optimizer := ro.AdamW8bit(model), 2)
    ro.save(tmp_path / "saved", optimizer, model)
    wide, resumed = ro.AdamW(other), ro.AdamW8bit(other)
    assert actions(ro.load(tmp_path / "saved", wide, other)) == {"large": "converted"}
    assert_same(state_of(wide), state_of(optimizer))
    assert actions(ro.load(tmp_path / "saved", resumed, other)) == {}
    run(model, optimizer, 2)
    run(other, resumed, 2)
    assert_same(weights(other), weights(model))


def test_it_resumes_a_file_of_bitsandbytes(bnb, tmp_path):
    model, other = net(), net()
    run(model, theirs := bnb.optim.AdamW8bit(model.parameters(), lr=1e-2), 5)
    torch.save({"model": model.state_dict(), "optimizer": theirs.state_dict()}, tmp_path / "b.pt")
    ro.load(tmp_path / "b.pt", ours := ro.AdamW8bit(other), other)
    start = model.large.detach().clone()
    run(model, theirs, 1)
    run(other, ours, 1)
    torch.testing.assert_close(other.small, model.small)
    assert (other.large - model.large).norm() < 0.05 * (model.large - start).norm()


def test_amsgrad_is_honoured():
    ours, theirs = net(), net()
    run(ours, ro.AdamW8bit(ours, betas=(0.9, 0.5), amsgrad=True), 5)
    run(theirs, torch.optim.AdamW(theirs.parameters(), betas=(0.9, 0.5), amsgrad=True), 5)
    torch.testing.assert_close(ours.small, theirs.small)


@pytest.mark.parametrize("bits", [8, 32])
def test_harmless_arguments_pass_quietly(bits):
    model = net()
    with warnings.catch_warnings():
        warnings.simplefilter("error", ro.ResilientOptimWarning)
        optimizer = ro.AdamW8bit(model, optim_bits=bits, percentile_clipping=100, block_wise=True)
        run(model, optimizer, 1)
    assert in_8_bits(model, optimizer) == {"large"}


@pytest.mark.parametrize(("name", "value"), [("is_paged", True), ("block_wise", False)])
def test_arguments_without_effect_warn(name, value):
    with pytest.warns(ro.ResilientOptimWarning, match=f"{name}={value} has no effect"):
        ro.AdamW8bit(net(), **{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("optim_bits", 4),
        ("args", object()),
        ("percentile_clipping", 5),
        ("is_paged", 100),
        ("min_8bit_size", -1),
    ],
)
def test_arguments_that_cannot_be_honoured_are_refused(name, value):
    with pytest.raises(ro.InvalidArgumentError, match=f"AdamW8bit: {name}"):
        ro.AdamW8bit(net(), **{name: value})


def test_overrides_in_its_global_manager_warn(bnb):
    model = net()
    model.embed = bnb.nn.StableEmbedding(64, 64)
    bnb.optim.GlobalOptimManager.get_instance().override_config(model.large, "optim_bits", 32)
    with pytest.warns(ro.ResilientOptimWarning, match="for large, embed.weight has no effect"):
        run(model, ro.AdamW8bit(model), 1)
