"""What only a GPU can show. `tools/gpu` runs these."""

import pytest
import torch
from torch import nn

import resilient_optim as ro
from resilient_optim.kernels import dispatch
from resilient_optim.kernels.probe import sample
from resilient_optim.kernels.reduction import Reduction
from tests.kernels.targets import (
    CPU,
    OPTIMIZERS,
    Target,
    assert_identical,
    mixed,
    model_on,
    parts,
    run_fused,
    scaled,
    steps,
)

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error::resilient_optim.ResilientOptimWarning"),
]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_auto_trusts_its_kernels_and_never_waits_after_the_first_step(name):
    model = model_on("cuda")
    optimizer = steps(model, OPTIMIZERS[name](model), range(1))
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(param.isfinite().all() for param in model.parameters())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_gpu_gives_the_bits_of_the_cpu_kernels(dtype):
    pytest.importorskip("numba")
    targets = Target("triton", torch.device("cuda", 0)), Target("numba", CPU)
    updates = [sample(mixed(dtype), [0.25], (1000, 1300), target.device) for target in targets]
    for update, target in zip(updates, targets, strict=True):
        for seed in range(3):
            run_fused([update._replace(seed=seed)], target)
    assert_identical(*map(parts, updates))


def test_many_tensors_share_a_launch(monkeypatch):
    model = nn.Sequential(*(nn.Linear(64, 8) for _ in range(250))).cuda()
    optimizer = steps(model, ro.Adam8bit(model), range(1))
    backend, launches = dispatch.load("triton"), []
    monkeypatch.setattr(backend, "launch", launches.append)
    optimizer.step()
    assert len(launches) == 2


@pytest.mark.parametrize("state_format", ["8bit", "bf16"])
def test_offsets_beyond_32_bits(state_format):
    shape = ((1 << 20) + 3, 1 << 12)
    if torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB")
    weight = nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16, device="cuda"))
    weight.grad = torch.ones_like(weight)
    weight.grad[-1] = -1
    ro.Lion([weight], lr=0.5, state_format=state_format).step()
    assert [x.item() for x in (*weight[:-1].aminmax(), *weight[-1].aminmax())] == [
        -0.5,
        -0.5,
        0.5,
        0.5,
    ]
    rows, columns = dispatch.reduce(Reduction(scaled, weight.grad, {"scale": 1.0}, "sum", "sum"))
    assert (rows[:-1] == shape[1]).all()
    assert rows[-1] == -shape[1]
    assert (columns == shape[0] - 2).all()
    del weight
    torch.cuda.empty_cache()
