"""fp64 weights get fp64 arithmetic and state, and keep them through saves and edits."""

import copy
import pickle

import pytest
import torch
from torch import nn

import resilient_optim as ro
from resilient_optim.schema.slots import ResolvedSlot
from tests.algos.zoo import ZOO, Tiny, build, holder, weights
from tests.support import actions, assert_same, shake

every_optimizer = pytest.mark.parametrize("name", ZOO)
every_backend = pytest.mark.parametrize("backend", ["auto", "torch", "numba"])


def run(model, optimizer, steps, scale=1.0, sparse=False):
    for number in steps:
        generator = torch.Generator().manual_seed(number)
        for param in model.parameters():
            grad = scale * torch.randn(param.shape, generator=generator, dtype=torch.float64)
            param.grad = grad.to_sparse() if sparse else grad.to(param.dtype)
        optimizer.step()


def held(optimizer):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return {optimizer.label(p): copy.deepcopy(optimizer.state[p]) for p in params}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-13)


@every_backend
@pytest.mark.parametrize("amsgrad", [False, True])
def test_adamw_is_torchs(backend, amsgrad):
    ours, theirs = Tiny().double(), Tiny().double()
    run(ours, ro.AdamW(ours, amsgrad=amsgrad, backend=backend), range(20))
    run(theirs, torch.optim.AdamW(theirs.parameters(), amsgrad=amsgrad), range(20))
    assert_close(weights(ours), weights(theirs))


@every_backend
@pytest.mark.parametrize(
    ("name", "options", "sparse"),
    [
        ("AdamMini", {}, False),
        ("AdamMini", {"overrides": {"mix": 5, "head": "column"}}, False),
        ("Automagic", {}, False),
        ("SM3", {}, False),
        ("SM3", {"momentum": 0.0}, True),
        ("MADGRAD", {}, False),
        ("MADGRAD", {"momentum": 0.0}, True),
    ],
)
def test_no_statistic_passes_through_fp32(name, options, sparse, backend):
    """The gradients' scale cancels, but for rounding. In MADGRAD its cube root is left."""
    moves = []
    for scale in (1.0, 27.0):
        model = Tiny().double()
        model.kernel = nn.Parameter(torch.ones(4, 3, 5, dtype=torch.float64))
        start = weights(model)
        optimizer = build(name, model, eps=0.0, state_format="fp32", backend=backend, **options)
        run(model, optimizer, range(4), scale, sparse)
        left = scale ** (1 / 3) if name == "MADGRAD" else 1
        moves.append({key: (now - start[key]) / left for key, now in weights(model).items()})
    assert_close(*moves)
    assert all(move.abs().max() > 1e-3 for move in moves[0].values())


def test_trion_keeps_gradients_and_weights_in_fp64():
    model = holder(w=torch.full((8, 40), 1 / 3, dtype=torch.float64))
    optimizer = ro.Trion(model, lr=1e-10, momentum=1.0, rank=2)
    total = torch.zeros_like(model.w)
    for number in range(3):
        run(model, optimizer, [number])
        total += model.w.grad
    assert_close(optimizer.state[model.w]["momentum_buffer"], total)
    assert 1e-12 < (model.w - 1 / 3).abs().max() < 1e-9


@pytest.mark.parametrize("state_format", ["bf16", "8bit"])
@every_optimizer
def test_narrow_state_stays_narrow(name, state_format):
    dtypes = []
    for model in (Tiny(), Tiny().double()):
        optimizer = build(name, model, state_format=state_format)
        run(model, optimizer, range(2))
        state = optimizer.state[model.mix.weight]
        dtypes.append({key: part.dtype for key, part in state.items() if part.itemsize < 4})
    assert dtypes[0] == dtypes[1]


@pytest.mark.parametrize("state_format", [None, "fp32"])
@every_optimizer
def test_a_run_resumes_exactly(name, state_format, tmp_path):
    model, other = Tiny().double(), Tiny(1).double()
    optimizer, resumed = (build(name, each, state_format="fp32") for each in (model, other))
    run(model, optimizer, range(2))
    ro.save(tmp_path / "saved", optimizer, model, state_format=state_format)
    assert actions(ro.load(tmp_path / "saved", resumed, other)) == {}
    assert actions(resumed.load_state_dict(resumed.state_dict())) == {}
    assert_same(held(resumed), held(optimizer))
    run(model, optimizer, [2])
    run(other, resumed, [2])
    assert_same(weights(other), weights(model))


def test_growth_keeps_old_entries_and_starts_new_ones_as_torch_does():
    model = holder(w=torch.randn(4, 40, dtype=torch.float64))
    optimizer = ro.AdamW(model)
    run(model, optimizer, range(3))
    before, added = held(optimizer)["w"], nn.Parameter(torch.randn(2, 40, dtype=torch.float64))
    model.w = nn.Parameter(torch.cat([model.w, added]))
    ro.rebind(optimizer, model)
    for slot in ("exp_avg", "exp_avg_sq"):
        assert_same(optimizer.state[model.w][slot][:4], before[slot])
    fresh = torch.optim.AdamW([added])
    for number in range(3):
        run(model, optimizer, [number])
        added.grad = model.w.grad[4:]
        fresh.step()
    assert_close(model.w[4:], added)


def test_fp32_state_of_an_earlier_release_is_widened(tmp_path, monkeypatch):
    model = holder(w=torch.randn(4, 40, dtype=torch.float64))
    with monkeypatch.context() as patch:
        patch.setattr(ResolvedSlot, "widened", lambda slot: slot)
        old = ro.AdamW(model)
        shake(model, old)
        ro.save(tmp_path / "saved", old, model)
        state_dict, pickled = old.state_dict(), pickle.dumps(old)
    narrow = old.state[model.w]["exp_avg"]
    assert narrow.dtype == torch.float32
    first, second = ro.AdamW(model), ro.AdamW(model)
    for report in (ro.load(tmp_path / "saved", first, model), second.load_state_dict(state_dict)):
        assert actions(report) == {"w": "converted"} and "fp32 to fp64" in str(report)
    for optimizer in (first, second, pickle.loads(pickled)):
        assert_same(held(optimizer)["w"]["exp_avg"], narrow.double())


@every_optimizer
def test_state_follows_a_cast_of_the_model(name):
    model = Tiny()
    optimizer = build(name, model, state_format="fp32")
    for dtype in (torch.float32, torch.float64, torch.float32):
        optimizer.zero_grad()
        shake(model.to(dtype), optimizer)
        dense = [t for key, t in optimizer.state[model.q_proj.bias].items() if "::" not in key]
        assert {t.dtype for t in dense} <= {dtype, torch.int64}


@every_optimizer
def test_weights_and_gradients_of_mixed_precision(name):
    def model():
        made = holder(a=torch.ones(8, 40), b=torch.ones(8, 40, dtype=torch.float64))
        made.a.grad, made.b.grad = (
            torch.arange(320.0).sin().view(8, 40).to(p) for p in (made.a, made.b)
        )
        return made

    plain, mixed = model(), model()
    for param, dtype in (mixed.a, torch.float64), (mixed.b, torch.float32):
        param.grad_dtype = None
        param.grad = param.grad.to(dtype)
    for each in (plain, mixed):
        build(name, each, backend="torch").step()
    assert_same(weights(mixed), weights(plain))
