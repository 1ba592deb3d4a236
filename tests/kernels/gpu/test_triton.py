"""What can be shown of the Triton kernels without a GPU."""

import os
import re
import subprocess
import sys

import pytest
import torch

import resilient_optim as ro
from resilient_optim.kernels import dispatch
from tests.kernels.targets import (
    CPU,
    OPTIMIZERS,
    mixed,
    model_on,
    reducing,
    steps,
)
from tests.support import ROOT

triton = pytest.importorskip("triton")


@pytest.mark.parametrize(
    "files",
    [
        "test_agreement",
        "test_codecs matrices/test_newton_schulz gpu/first_use_checks",
        "test_optimizers matrices/test_products matrices/test_levels",
        "test_micro_adam test_cohorts",
    ],
)
def test_under_the_interpreter(files):
    """Triton reads the variable when it is imported, so this takes a process of its own."""
    paths = [f"tests/kernels/{name}.py" for name in files.split()]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--no-skips"]
    command += ["-k", "interpreted", *paths]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr


def ptx(function, types, constants, architecture, options):
    from tools.kernel_budget import compiled

    kernel = compiled(function, types, constants, architecture, options)
    assert kernel.asm["cubin"]
    return kernel.asm["ptx"]


def signatures_of_every_optimizer(monkeypatch):
    seen = {}
    monkeypatch.setattr(
        dispatch.load("numba"), "launch", lambda job: seen.setdefault(job.signature)
    )
    for make in OPTIMIZERS.values():
        steps(model := model_on(CPU), make(model), range(1))
    return list(seen)


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles_with_vector_loads_and_exact_arithmetic(architecture, monkeypatch):
    from resilient_optim.kernels.gpu.compiler import VECTOR, kernel_for

    pytest.importorskip("numba")
    types = {"table": "*i64", "tensors": "i32"}
    cases = [(signature, VECTOR) for signature in signatures_of_every_optimizer(monkeypatch)]
    assert len(cases) > len(OPTIMIZERS)
    for signature, vector in [
        *cases,
        (mixed("float16"), 1),
        (mixed("bfloat16+8", "4")._replace(banded=True), VECTOR),
        (mixed("float16+16", "4"), VECTOR),
        (reducing("max", "sum", "bfloat16"), 1),
    ]:
        kernel = kernel_for(signature)
        code = ptx(kernel.function, types, {"vector": vector}, architecture, kernel.options)
        assert ("ld.global.v4" in code) == (vector > 1)
        assert not re.search(r"\.ftz|\.approx|div\.full|fma\.", code), signature


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("symmetric", [False, True])
def test_newton_schulz_compiles_for_tensor_cores(architecture, symmetric):
    from resilient_optim.kernels.gpu.products import product_kernel

    types = dict.fromkeys(("out", "left", "right", "base"), "*bf16")
    types |= {"alpha": "fp32", "beta": "fp32"}
    constants = {"symmetric": symmetric, "widen": False}
    types = {arg: types.get(arg, "i32") for arg in product_kernel.arg_names if arg not in constants}
    assert "mma" in ptx(product_kernel, types, constants, architecture, {"enable_fp_fusion": True})


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(
    ("name", "constants", "warps"),
    [("select", {"room": 1 << 15}, 16), ("descend", {}, 4)]
    + [("encode", {"sign_of_alpha": sign}, 4) for sign in (-1, 0, 1)],
)
def test_micro_adam_compiles(architecture, name, constants, warps):
    from resilient_optim.kernels.gpu import micro_adam

    kernel = getattr(micro_adam, f"{name}_kernel")
    kinds = dict.fromkeys(("work", "scratch", "gains"), "*fp32") | {"table": "*i64"}
    kinds |= dict.fromkeys(("lr", "eps", "applied", "retained"), "fp32")
    # A size is 64 bits wide when it has to be.
    kinds["size"] = "i64" if architecture == 90 else "i32"
    types = {arg: kinds.get(arg, "i32") for arg in kernel.arg_names if arg not in constants}
    options = {"num_warps": warps, "enable_fp_fusion": False}
    code = ptx(kernel, types, constants, architecture, options)
    assert not re.search(r"\.ftz|\.approx|div\.full|fma\.", code)


def test_adam8bit_keeps_to_its_budget_on_sm_90():
    from tools.kernel_budget import measure, signature_of

    budget = measure(signature_of("Adam8bit", torch.bfloat16))
    assert budget.spilled_bytes == 0
    # Counts depend on the compiler. With any other, an H100's memory must still be the bound.
    registers, instructions = (96, 100) if triton.__version__.startswith("3.9.") else (128, 111)
    assert budget.registers <= registers
    assert 50 < budget.instructions <= instructions


def test_triton_by_name_refuses_cpu_tensors():
    model = model_on(CPU)
    with pytest.raises(ro.InvalidArgumentError, match="needs a CUDA device"):
        steps(model, ro.AdamW(model, backend="triton"), range(1))
