"""`max_grad_norm` steps as `clip_grad_norm_` and then a plain step do."""

import copy
import math
from unittest import mock

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, get_total_norm

import resilient_optim as ro
from examples.custom_optimizer import RMSprop
from tests.algos.zoo import ZOO, Tiny, build, fit, holder, weights
from tests.kernels.targets import using_threads
from tests.support import assert_same, state_of


class Descent(ro.ResilientOptimizer):
    """It knows nothing of clipping."""

    def __init__(self, params, **common):
        super().__init__(params, {"lr": 0.5}, **common)

    def optimizer_step(self):
        for group, _, param in self.loop_params():
            param -= group["lr"] * param.grad


SHAPES = {"embed": (6, 32), "mlp": (9, 40), "flat": (7, 36), "kernel": (4, 5, 3), "bias": (7,)}
OTHERS = {"RMSprop": RMSprop, "Descent": Descent}


def twins(name, shapes=SHAPES, **options):
    """A model whose optimizer clips at 2, and one whose optimizer does not."""
    model = holder(**{key: torch.randn(shape) for key, shape in shapes.items()})
    options |= {"overrides": {"flat": 21}} if name == "AdamMini" else {}
    for own, more in (model, {"max_grad_norm": 2.0}), (copy.deepcopy(model), {}):
        make = OTHERS.get(name) or (lambda params, **given: build(name, params, **given))
        yield own, make(own, **options | more)


def compare(ours, theirs, sizes=(3.0, 0.01, 0.5), form=lambda grad: grad):
    (model, optimizer), (other, plain) = ours, theirs
    for size in sizes:
        grads = [torch.randn_like(param) * size for param in model.parameters()]
        for param, grad in zip(model.parameters(), grads, strict=True):
            param.grad = form(grad.clone())
        optimizer.step()
        assert all(map(torch.equal, (p.grad.to_dense() for p in model.parameters()), grads))
        torch.testing.assert_close(optimizer.grad_norm, get_total_norm(grads))
        # From the same norm, so that no sign or selection can tip.
        factor = (optimizer.param_groups[0]["max_grad_norm"] / (optimizer.grad_norm + 1e-6)).clamp(
            max=1
        )
        for param, grad in zip(other.parameters(), grads, strict=True):
            param.grad = form(grad * factor)
        plain.step()
    torch.testing.assert_close(weights(model), weights(other))
    torch.testing.assert_close(state_of(optimizer), state_of(plain), rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("name", [*ZOO, *OTHERS])
def test_every_optimizer_sees_the_clipped_gradients(name):
    compare(*twins(name, backend="torch", state_format="fp32"))


def test_fused_reductions_clip_too():
    compare(*twins("SM3", {"mlp": (9, 40)}, backend="numba"))


@pytest.mark.parametrize("name", ["SM3", "MADGRAD"])
def test_sparse_gradients_with_repeated_rows(name):
    def halves(grad):
        rows = torch.arange(len(grad)).repeat(2)
        return torch.sparse_coo_tensor(
            rows[None], grad[rows] / 2, grad.shape, check_invariants=True
        )

    compare(
        *twins(name, {"embed": (6, 32), "bias": (7,)}, backend="torch", momentum=0.0), form=halves
    )


def test_the_norm_of_any_mixture_is_exact_and_ignores_the_threads():
    torch.manual_seed(0)
    grads = [torch.randn(shape) for shape in ((), (0, 3), (7,), (300, 4099), (5, 4096))]
    grads += torch.randn(300, 301).T, torch.randn(3, 4).T, torch.randn(5000).bfloat16()
    params = [torch.nn.Parameter(torch.zeros_like(grad)) for grad in grads]
    norms = []
    for threads in 1, 3:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizer = ro.Lion([{"params": params[:2]}, {"params": params[2:]}], max_grad_norm=1.0)
        with using_threads(threads):
            optimizer.step()
        norms.append(optimizer.grad_norm.item())
    exact = sum(grad.double().square().sum() for grad in grads).sqrt().item()
    assert norms[0] == norms[1] == pytest.approx(exact, rel=3e-7)


def test_the_cached_launch_follows_the_norm_and_the_option():
    ours, theirs = twins("AdamW", backend="numba")
    compare(ours, theirs)
    with mock.patch.object(ours[1], "_bound", side_effect=AssertionError):
        for limit in (0.1, math.inf):
            ours[1].param_groups[0]["max_grad_norm"] = limit
            compare(ours, theirs, [1.0])
    ours[1].param_groups[0]["max_grad_norm"] = 0.1
    compare(ours, theirs, [1.0])
    ours[1].param_groups[0]["max_grad_norm"] = None
    for mine, other in zip(ours[0].parameters(), theirs[0].parameters(), strict=True):
        other.grad = mine.grad
    ours[1].step(), theirs[1].step()
    torch.testing.assert_close(weights(ours[0]), weights(theirs[0]))
    assert ours[1].grad_norm is None


def test_it_is_torchs_clipping_also_under_a_grad_scaler():
    model, other, scaler = Tiny(), Tiny(), torch.amp.GradScaler("cpu")
    optimizer = ro.AdamW(model, eps=1e-3, max_grad_norm=0.1, backend="torch")
    stock = torch.optim.AdamW(other.parameters(), eps=1e-3)
    for _ in range(3):
        optimizer.zero_grad(), stock.zero_grad()
        scaler.scale(model()).backward()
        scaler.step(optimizer), scaler.update()
        other().backward()
        torch.testing.assert_close(optimizer.grad_norm, clip_grad_norm_(other.parameters(), 0.1))
        stock.step()
    torch.testing.assert_close(weights(model), weights(other))


def test_groups_share_the_norm_and_have_their_own_limits():
    dtypes = {"a": torch.float32, "b": torch.float64, "c": torch.bfloat16, "idle": torch.float32}
    model = holder(**{name: torch.zeros((), dtype=dtype) for name, dtype in dtypes.items()})
    limits = {"a": 1.0, "b": 2.5, "c": None, "idle": 1.0}
    groups = [{"params": [p], "max_grad_norm": limits[n]} for n, p in model.named_parameters()]
    optimizer = ro.AdamW(groups, betas=(0.0, 0.5), backend="torch")
    for param, value in (model.a, 3), (model.b, 4), (model.c, 100):
        param.grad = torch.full_like(param, value)
    optimizer.step()
    assert optimizer.grad_norm == 5
    seen = [float(flat["exp_avg"]) for flat in optimizer.state.values()]
    assert seen == pytest.approx([0.6, 2, 100])


def test_the_norm_of_a_large_16_bit_gradient_is_accurate():
    model = holder(w=torch.zeros(300, 1001, dtype=torch.bfloat16))
    model.w.grad = torch.rand_like(model.w)
    optimizer = Descent(model, max_grad_norm=1.0)
    optimizer.step()
    assert float(optimizer.grad_norm) == pytest.approx(float(model.w.grad.double().norm()), 1e-6)


def test_state_without_the_option_has_the_keys_it_had_and_leaves_the_live_value():
    model = Tiny()
    plain, clipping = (ro.Lion(model, backend="torch", max_grad_norm=n) for n in (None, 0.5))
    fit(model, plain, 1)
    assert "max_grad_norm" not in plain.state_dict()["param_groups"][0]
    clipping.load_state_dict(plain.state_dict())
    assert_same(state_of(clipping), state_of(plain))
    assert clipping.param_groups[0]["max_grad_norm"] == 0.5


@pytest.mark.parametrize("value", [0, -1.0, math.nan, True, "1"])
def test_a_limit_that_is_no_positive_number_is_refused(value):
    with pytest.raises(ro.InvalidArgumentError, match="max_grad_norm"):
        ro.Lion(Tiny(), max_grad_norm=value)
