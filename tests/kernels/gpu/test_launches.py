"""Triton's real launch path, from binding to compiling, under a driver that runs nothing."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import resilient_optim as ro
from resilient_optim.kernels import dispatch
from tests.kernels.targets import CPU, OPTIMIZERS, model_on, steps

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real driver")
seen = []
"""One for all tests, since a compiled kernel keeps the launcher that it first had."""


@pytest.fixture
def launches(monkeypatch):
    """Each launch's kernel, number of programs and arguments."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime.driver import driver

    from resilient_optim.kernels.gpu import backend, micro_adam, products

    seen.clear()

    def launcher(source, metadata):
        return lambda programs, *rest: seen.append((metadata.name, programs, rest[8:]))

    fields = (1, 1, 32, 0, 1024) if hasattr(triton, "knobs") else (1, 1, 32, 0)
    driver.set_active(
        SimpleNamespace(
            launcher_cls=launcher,
            utils=SimpleNamespace(
                load_binary=lambda *_: fields,
                unload_module=lambda *_: None,
                get_device_properties=lambda _: {"max_shared_mem": 232448},
            ),
            get_current_device=lambda: 0,
            get_current_stream=lambda _=0: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    for module in backend, products, micro_adam:
        monkeypatch.setattr(module, "on", lambda _: nullcontext())
        monkeypatch.setattr(module, "upload", lambda tensor, _: tensor, raising=False)
    monkeypatch.setattr(backend, "obstacle", lambda _: None)
    yield seen
    dispatch.choose.cache_clear()


@pytest.mark.parametrize("name", ["Adam8bit", "Automagic", "MicroAdam", "Trion"])
def test_a_step_binds_compiles_and_launches(name, launches):
    model = model_on(CPU)
    options = {"selection_block_size": 1024} if name == "MicroAdam" else {}
    optimizer = steps(model, OPTIMIZERS[name](model, backend="triton", **options), range(1))
    first = [launch[:2] for launch in launches]
    launches.clear()
    steps(model, optimizer, range(1))
    assert first and [launch[:2] for launch in launches] == first
    assert all(programs > 0 for _, programs in first)


def test_an_unaligned_gradient_slows_only_its_own_tensor(launches):
    """As a view into DDP's bucket is after a bias of odd length, and from the second step on."""
    model = nn.Sequential(*(nn.Linear(256, 16, bias=False) for _ in range(5)))
    optimizer = steps(model, ro.Adam8bit(model, backend="triton"), range(1))
    assert [(programs, args[1]) for _, programs, args in launches] == [(10, 5)]
    launches.clear()
    model[2].weight.grad = torch.zeros(16 * 256 + 1)[1:].view(16, 256)
    optimizer.step()
    assert [(programs, args[1]) for _, programs, args in launches] == [(8, 4), (2, 1)]
    aligned, apart = (args[0] for *_, args in launches)
    assert aligned[:, :2].tolist() == [[0, 2], [2, 4], [4, 6], [6, 8]]
    assert model[2].weight.grad.data_ptr() in apart[0].tolist()
