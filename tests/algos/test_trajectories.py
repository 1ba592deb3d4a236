"""Every optimizer retraces the steps of its original implementation."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import resilient_optim as ro

CASES = sorted((Path(__file__).parents[1] / "fixtures" / "trajectories").glob("*.safetensors"))
CLASSES = {
    "adam_mini": "AdamMini",
    "automagic": "Automagic",
    "lion": "Lion",
    "madgrad": "MADGRAD",
    "sm3": "SM3",
    "trion": "Trion",
}


def retrace(path, backend, embedding_style=False, **more):
    with safe_open(path, "pt") as file:
        about = file.metadata()
    data, kwargs = load_file(path), json.loads(about["kwargs"])
    params = {n: torch.nn.Parameter(data[f"init/{n}"]) for n in json.loads(about["params"])}
    groups = [
        group | {"params": [params[name] for name in group["params"]]}
        for group in kwargs.pop("groups", ())
    ]
    kind = getattr(ro, CLASSES[about["optimizer"]])
    optimizer = kind(
        groups or params.items(), state_format="fp32", backend=backend, **kwargs, **more
    )
    for step in range(1, int(about["steps"]) + 1):
        for name, param in params.items():
            grad = data[f"grad/{step}/{name}"]
            if about["grad_layout"] == "sparse_coo":
                grad = grad.to_sparse(1) if embedding_style else grad.to_sparse()
            param.grad = grad
        optimizer.step()
        if step in (1, 5, 10):
            expected = {name: data[f"after/{step}/{name}"] for name in params}
            tolerance = {key: float(about[key]) for key in ("rtol", "atol")}
            torch.testing.assert_close(
                {n: p.data for n, p in params.items()}, expected, **tolerance
            )


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_trajectory(path, backend):
    retrace(path, backend)


@pytest.mark.parametrize("path", [p for p in CASES if "sparse" in p.stem], ids=lambda p: p.stem)
def test_gradients_that_store_whole_rows(path):
    retrace(path, "auto", embedding_style=True)


@pytest.mark.parametrize("name", ["trion", "trion_makhoul"])
def test_newton_schulz_in_bf16(name):
    retrace(CASES[0].with_stem(name), "auto", ns_dtype="bf16")
