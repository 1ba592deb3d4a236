"""Updates and gradients too small for the weights' format must still add up."""

import gc

import pytest
import torch
from optimum import quanto
from torch import nn

import resilient_optim as ro
from tests.algos.zoo import ZOO, Tiny, build, fit, holder
from tests.support import assert_same


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sixteen_bit_weights_move_by_less_than_their_spacing(dtype):
    model = holder(w=torch.ones(64, 64, dtype=dtype))
    optimizer = ro.Lion(model)
    model.w.grad = torch.ones_like(model.w)
    for _ in range(100):
        optimizer.step()
    assert 1 - model.w.float().mean().item() == pytest.approx(0.01, rel=0.05)


def accumulate(model, terms):
    for term in terms:
        (model.w.float() * term).sum().backward()
    return model.w.grad.float().mean().item()


SMALL_TERMS = [1.0] + [1e-3] * 200


def test_accumulation_keeps_small_terms_in_plain_sight():
    model = holder(w=torch.zeros(64, 64, dtype=torch.bfloat16))
    optimizer = ro.Lion(model, stochastic_accumulation=True)
    assert accumulate(model, SMALL_TERMS) == pytest.approx(1.2, rel=0.01)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    assert norm.item() == pytest.approx(1.2 * 64, rel=0.02)
    clipped = model.w.grad.clone()
    assert torch.autograd.grad(model.w.sum(), model.w)[0].eq(1).all()
    assert torch.equal(model.w.grad, clipped)
    optimizer.zero_grad()
    assert accumulate(model, [0.5]) == 0.5


def test_hooks_can_be_shared_and_go_with_their_optimizer():
    model = holder(w=torch.zeros(64, 64, dtype=torch.bfloat16)).requires_grad_(False)
    optimizers = [ro.Lion(model, stochastic_accumulation=True) for _ in range(2)]
    assert accumulate(model.requires_grad_(), SMALL_TERMS) == pytest.approx(1.2, rel=0.01)
    optimizers.clear()
    gc.collect()
    model.zero_grad()
    assert accumulate(model, SMALL_TERMS) == 1.0


def test_a_grad_scaler_sees_an_overflow_in_an_early_pass():
    model = holder(w=torch.zeros(64, 64, dtype=torch.bfloat16))
    optimizer, scaler = ro.Lion(model, stochastic_accumulation=True), torch.amp.GradScaler("cpu")
    for terms, moved in (([torch.inf, 1.0], False), ([1.0, 1.0], True)):
        optimizer.zero_grad()
        for term in terms:
            scaler.scale((model.w.float() * term).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert bool(model.w.any()) == moved


def test_accumulation_resumes_bit_for_bit(tmp_path):
    def train(model, optimizer):
        for _ in range(2):
            optimizer.zero_grad(set_to_none=False)
            optimizer.step(lambda: [(model() / n).backward() for n in (1, 3, 7)])

    model, other = Tiny().bfloat16(), Tiny(1).bfloat16()
    optimizer, resumed = (ro.Adam8bit(m, stochastic_accumulation=True) for m in (model, other))
    train(model, optimizer)
    ro.save(tmp_path / "saved", optimizer, model)
    ro.load(tmp_path / "saved", resumed, other)
    train(model, optimizer)
    train(other, resumed)
    assert_same(other.state_dict(), model.state_dict())


def quantised(model, qtype):
    # With AVX-512, torch's bf16-by-int8 product crashes unless 16 divides the number of inputs.
    crashes = (qtype, next(model.parameters()).dtype) == ("qint8", torch.bfloat16)
    quanto.quantize(model, weights=getattr(quanto, qtype), exclude="head" if crashes else None)
    quanto.freeze(model)
    return model


QUANTO_CASES = [(name, "qint8", torch.float32) for name in ZOO] + [
    ("Adam8bit", qtype, dtype)
    for qtype in ("qint8", "qfloat8", "qfloat8_e5m2")
    for dtype in (torch.bfloat16, torch.float16)
]


@pytest.mark.parametrize(("name", "qtype", "dtype"), QUANTO_CASES, ids=str)
def test_quanto_weights_train_and_resume(name, qtype, dtype, tmp_path):
    model, other = (quantised(Tiny(seed).to(dtype), qtype) for seed in (0, 1))
    optimizer, resumed = (build(name, m, backend="torch") for m in (model, other))
    before = model.mix.weight.dequantize().detach()
    first = fit(model, optimizer, 4)[0]
    ro.save(tmp_path / "saved", optimizer, model)
    ro.load(tmp_path / "saved", resumed, other)
    losses = fit(model, optimizer, 12)
    assert fit(other, resumed, 12) == losses
    assert losses[-1] < 0.8 * first
    assert not torch.equal(model.mix.weight.dequantize(), before)
    assert len(model.mix.weight._scale.unique()) > 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("qtype", ["qint8", "qfloat8"])
def test_quanto_weights_follow_steps_far_below_one_code(qtype, dtype):
    model = quantised(nn.Sequential(nn.Linear(128, 128, bias=False, dtype=dtype)), qtype)
    weight, optimizer = model[0].weight, ro.Lion(model, lr=1e-5)
    before = weight.dequantize().detach().float()
    weight.grad = torch.zeros(128, 128, dtype=dtype)
    optimizer.step()
    assert torch.equal(weight.dequantize().float(), before)
    weight.grad += 1
    for _ in range(200):
        optimizer.step()
    moved = before - weight.dequantize().detach().float()
    assert moved.mean().item() == pytest.approx(2e-3, rel=0.1)
    assert moved.std() < (2e-3 if qtype == "qint8" else 5e-3)


def test_a_four_bit_weight_is_refused_by_name():
    model = quantised(Tiny(), "qint4")
    model.mix.weight.grad = torch.ones(40, 32)
    with pytest.raises(ro.UnsupportedGradientError, match=r"mix.weight.*qint8"):
        ro.Lion(model).step()
