"""The fused backends that this process can run, and made-up work for them."""

import os
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch
from torch import nn

import resilient_optim as ro
from resilient_optim.kernels import dispatch
from resilient_optim.kernels.ops import cbrt, maximum, minimum, sign, sqrt, where
from resilient_optim.kernels.program import Signature


class Target(NamedTuple):
    backend: str
    device: torch.device

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device.type == "cpu"


CPU = torch.device("cpu")
NUMBA = [pytest.param(Target("numba", CPU), id="numba")] if find_spec("numba") else []
TRITON = []
if os.environ.get("TRITON_INTERPRET") == "1":  # test_triton.py starts such a process
    TRITON.append(pytest.param(Target("triton", CPU), id="interpreted"))
elif torch.cuda.is_available():
    TRITON.append(pytest.param(Target("triton", torch.device("cuda", 0)), id="cuda"))
NO_GPU = pytest.param(None, id="cuda", marks=pytest.mark.skip(reason="needs a GPU"))
on_every_target = pytest.mark.parametrize("target", NUMBA + TRITON)
on_numba = pytest.mark.parametrize("target", NUMBA)
on_triton = pytest.mark.parametrize("target", TRITON or [NO_GPU])

SPECIAL = torch.tensor(
    [0.0, -0.0, 1e-45, -1e-45, 1e-39, 1.2e-38, 6e-8, 1e-5, 1.0, -65504.0, 65520.0, 1e19, 3.4e38]
)
NOT_FINITE = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf])


def mixed_rule(weight, grad, mean, square, flag, *, rate, scale, lr):
    """Every codec, operand and operation, but for the cube root, whose last bit is free."""
    mean = 0.9 * mean + (1 - 0.9) * grad
    square = maximum(square * 0.5, square * 0.25 + grad**2)
    agrees = ((grad > 0) == (flag != 0)) | ((grad == 0) & (mean <= 0))
    step = where(agrees, mean / (sqrt(square) + 1e-8), -sign(mean)) * minimum(rate, abs(scale))
    return weight - where(lr > 0, lr**2 / sqrt(lr), 0.0) * step, mean, square, grad > 0


def mixed(dtype="float32", bits=""):
    """`dtype` may be that of a master weight, and `bits` "4"."""
    states = ("mean", f"signed{bits}"), ("square", f"positive{bits}"), ("flag", "bits")
    operands = ("rate", "mul"), ("scale", "tensor"), ("lr", "scalar")
    return Signature(mixed_rule, dtype, dtype.partition("+")[0], states, operands)


def copy_rule(weight, grad):
    return grad


def cbrt_rule(weight, grad):
    return cbrt(grad)


def scaled(grad, scale):
    return grad * scale


def reducing(rows, columns, dtype="float32"):
    return Signature(scaled, "", dtype, (), (("scale", "max"),), (rows, columns))


def run_fused(updates, target):
    """Run updates, and make sure that none fell through to the torch path."""
    jobs = dispatch.run(updates, target.backend)
    assert sum(len(job.members) for job in jobs) == len(updates)
    return jobs


def sprinkle(tensor, values):
    places = torch.randperm(tensor.numel())[: len(values)]
    tensor.view(-1)[places] = values[: len(places)].to(tensor)


def parts(update):
    return [part for s in (update.weight, *update.states.values()) for part in s.parts.values()]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


OPTIMIZERS = {
    "Adam8bit": partial(ro.Adam8bit, weight_decay=0.1),
    "AdamW": partial(ro.AdamW, amsgrad=True),
    "Lion": partial(ro.Lion, lr=1e-3, state_format="bf16"),
    "MADGRAD": ro.MADGRAD,
    "SM3": partial(ro.SM3, momentum=0.9),
    "Automagic": partial(ro.Automagic, lr=5e-4, lr_bump=1e-4),
    "AdamMini": partial(ro.AdamMini, dim=40, n_heads=4),
    "Trion": partial(ro.Trion, rank=4, ns_type="triton", ns_dtype="fp32"),
    "Muon": partial(ro.Muon, lr=0.02, ns_steps=2, ns_dtype="fp32"),
    "DCTAdamW": partial(ro.DCTAdamW, rank=4),
    "MicroAdam": partial(ro.MicroAdam, m=2, k_init=0.1, quant_block_size=64),
}


def model_on(device):
    layers = {"mlp": nn.Linear(260, 12), "middle": nn.Linear(40, 12, bias=False)}
    return nn.ModuleDict(layers | {"head": nn.Linear(8, 3, bias=False)}).to(device)


def steps(model, optimizer, numbers):
    """Steps on gradients that depend on their number alone."""
    for number in numbers:
        generator = torch.Generator().manual_seed(number)
        for param in model.parameters():
            param.grad = torch.randn(param.shape, generator=generator).to(param)
        optimizer.step()
    return optimizer


@contextmanager
def using_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
