"""Like matrices step together, and each ends where it would have alone."""

from unittest import mock

import pytest
import torch

import resilient_optim as ro
from resilient_optim.algos.helpers.batches import MatrixBatch
from resilient_optim.kernels.matrices import products
from tests.algos.zoo import build, holder, weights
from tests.kernels.targets import using_threads
from tests.support import assert_same, state_of

SHAPES = [(5, 107), (107, 5), (33, 33), (6, 3, 11)]
CASES = [
    ("Muon", {"ns_dtype": "bf16"}),
    ("Muon", {"stacked": True, "nesterov": False}),
    ("Trion", {"rank": 3, "weight_decay": 0.1}),
    ("Trion", {"rank": 99, "stacked": True, "use_makhoul": True}),
    ("DCTAdamW", {"rank": 3, "update_proj_gap": 2, "weight_decay": 0.1}),
    ("DCTAdamW", {"rank": 3, "use_ef": False, "stacked": True}),
]
NAMES = ["Muon", "Trion", "DCTAdamW"]


def copies(shapes=SHAPES, dtype=torch.float32, count=3):
    torch.manual_seed(0)
    tensors = [torch.randn(shape).to(dtype) for shape in shapes * count]
    tensors[0] = tensors[0].T.contiguous().T
    return holder(**{f"w{index}": tensor for index, tensor in enumerate(tensors)})


def trained(name, model, steps=3, **options):
    optimizer = build(name, model, **options)
    for step in range(steps):
        torch.manual_seed(step)
        # One parameter falls a step behind those of its shape.
        params = [p for index, p in enumerate(model.parameters()) if (index, step) != (1, 0)]
        sum((p * torch.randn(p.shape).bfloat16()).sum() for p in params).backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


@pytest.mark.parametrize(("name", "options"), CASES)
@pytest.mark.parametrize(
    ("backend", "dtype", "state_format"),
    [
        ("auto", torch.float32, "fp32"),
        ("auto", torch.bfloat16, "8bit"),
        ("auto", torch.float32, "4bit"),
        ("torch", torch.float32, "fp32"),
    ],
)
def test_a_batch_equals_steps_in_backward(name, options, backend, dtype, state_format):
    options = options | {"backend": backend, "state_format": state_format}
    results = []
    for alone, threads in (False, 2), (True, 1):
        with using_threads(threads if backend == "auto" else 1):
            optimizer = trained(
                name, model := copies(dtype=dtype), step_in_backward=alone, **options
            )
        results.append({"weights": weights(model), "state": state_of(optimizer)})
    assert_same(*results)


@pytest.mark.parametrize("name", NAMES)
def test_a_batch_has_a_bounded_size(name, monkeypatch):
    monkeypatch.setitem(products._BATCH_ELEMENTS, "cpu", 3 * 40)
    spy = mock.patch.object(
        MatrixBatch, "gradients", autospec=True, side_effect=MatrixBatch.gradients
    )
    model = copies([(4, 10), (20, 20)], count=4)
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    with spy as gradients:
        build(name, model).step()
    sizes = [(len(c.args[0].params), c.args[0].states[0].size) for c in gradients.call_args_list]
    assert sorted(sizes) == [(1, 40), *[(1, 400)] * 4, (3, 40)]


@pytest.mark.parametrize("name", NAMES)
def test_a_nan_stays_in_its_own_matrix(name):
    model = copies([(4, 10)])
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    model.w1.grad[0, 0] = torch.nan
    build(name, model).step()
    assert [bool(param.isfinite().all()) for param in model.parameters()] == [True, False, True]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("bits", "error"), [(24, 0.05), (32, 0.005)])
def test_masters_keep_steps_that_bf16_weights_would_lose(name, bits, error):
    narrow = copies(SHAPES[:2], torch.bfloat16)
    start, wide = weights(narrow), copies(SHAPES[:2], torch.bfloat16).float()
    masters = ro.named_state(trained(name, narrow, lr=2e-3, master_bits=bits))
    trained(name, wide, lr=2e-3)
    for key, exact in weights(wide).items():
        assert (masters[key]["master"] - exact).norm() < error * (exact - start[key]).norm()
