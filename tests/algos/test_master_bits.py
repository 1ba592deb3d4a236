"""With `master_bits`, 16-bit weights step as fp32 ones do."""

import copy

import pytest
import torch
from torch import nn

import resilient_optim as ro
from tests.algos.zoo import ZOO, Tiny, build, holder, weights
from tests.support import assert_same


def twins(name, model, dtype, bits, **options):
    narrow = model.to(dtype)
    wide = copy.deepcopy(narrow).float()
    options |= {"backend": "torch", "state_format": "fp32"}
    return [(m, build(name, m, master_bits=bits, **options)) for m in (narrow, wide)]


def step_alike(runs, steps, gradient=torch.randn_like):
    for _ in range(steps):
        grads = [gradient(param) for param in runs[0][0].parameters()]
        for model, optimizer in runs:
            for param, grad in zip(model.parameters(), grads, strict=True):
                param.grad = grad.to(param.dtype)
            optimizer.step()
    return {name: slots["master"] for name, slots in ro.named_state(runs[0][1]).items()}


@pytest.mark.parametrize(("dtype", "bits"), [(torch.bfloat16, 32), (torch.float16, 24)], ids=str)
@pytest.mark.parametrize("name", ZOO)
def test_the_master_follows_an_fp32_run(name, dtype, bits):
    runs = twins(name, Tiny(), dtype, bits, max_grad_norm=30.0)
    masters = step_alike(runs, 3)
    torch.testing.assert_close(masters, weights(runs[1][0]), rtol=2e-5, atol=2e-6)
    assert not any("remainder" in key for flat in runs[1][1].state.values() for key in flat)


@pytest.mark.parametrize("name", ZOO)
def test_an_fp32_checkpoint_from_before_the_first_step_goes_on(name, tmp_path):
    runs = twins(name, Tiny(), torch.bfloat16, 32)
    runs[1][0].load_state_dict(Tiny(1).state_dict())
    ro.save(tmp_path, *runs[1][::-1])
    ro.load(tmp_path, *runs[0][::-1])
    torch.testing.assert_close(step_alike(runs, 2), weights(runs[1][0]))


@pytest.mark.parametrize("name", ["SM3", "MADGRAD"])
def test_sparse_gradients(name):
    def gradient(param):
        return (torch.randn_like(param) * (torch.rand(len(param), 1) < 0.3)).to_sparse(1)

    runs = twins(name, nn.Embedding(20, 8), torch.bfloat16, 32, momentum=0.0)
    torch.testing.assert_close(step_alike(runs, 4, gradient), weights(runs[1][0]))


def test_steps_far_below_the_spacing_add_up_and_dtypes_may_share_a_group():
    dtypes = {"brain": torch.bfloat16, "half_": torch.float16, "single": torch.float32}
    model = holder(**{name: torch.ones(300, dtype=dtype) for name, dtype in dtypes.items()})
    optimizer = ro.Lion(model, lr=2**-15, master_bits=24, backend="torch")
    for _ in range(128):
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        optimizer.step()
    assert_same(
        weights(model), {n: torch.full((300,), 1 - 2**-8, dtype=d) for n, d in dtypes.items()}
    )
    extra = [sum(t.nbytes for t in optimizer.state[p].values()) - 1216 for p in model.parameters()]
    assert extra == [300, 300, 0]
