"""Other libraries' optimizers, as each format version stored them.

`python -m tests.package.test_released_others` adds those that the current version lacks.
"""

import pkgutil
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import resilient_optim as ro
from resilient_optim.kernels import torch_backend
from resilient_optim.kernels.noise import as_int32
from resilient_optim.serialization.format.manifest import FORMAT_VERSION
from tests.package.test_released import RELEASED, step

OTHERS = {
    "bitsandbytes.optim.AdamW8bit": (1, {"min_8bit_size": 256}),
    "prodigyopt.Prodigy": (1, {"d0": 1e-2}),
    "schedulefree.AdamWScheduleFree": (1, {}),
    "optimi.AdamW": (1, {"lr": 1e-2}),
    "pytorch_optimizer.Lookahead": (1, {"k": 3}),
    "pytorch_optimizer.Ranger21": (1, {"num_iterations": 20, "lookahead_merge_time": 3}),
    "resilient_optim.AdamW8bit": (2, {"min_8bit_size": 256, "backend": "torch"}),
    "galore_torch.GaLoreAdamW": (2, {"no_deprecation_warning": True}),
}
"""The first version that could store each, and its arguments."""


def build(name):
    model = nn.Linear(32, 8)
    params = model.parameters()
    if "Lookahead" in name:
        params = torch.optim.AdamW(params)
    if "GaLore" in name:
        low_rank = {"rank": 2, "update_proj_gap": 9, "scale": 1, "proj_type": "std"}
        params = [{"params": [model.weight]} | low_rank, {"params": [model.bias]}]
    optimizer = pkgutil.resolve_name(name)(params, **OTHERS[name][1])
    getattr(optimizer, "train", lambda: None)()
    return model, optimizer


def folder_of(version, name):
    return RELEASED / f"v{version}" / "others" / name.replace(".", "-")


def recorded_noise(seed, lane, shape, device, offset=0):
    """What our 8-bit state was rounded with between the two recorded steps. Releases may differ."""
    x = torch.arange(shape.numel(), dtype=torch.int32).view(shape) * as_int32(0x9E3779B9)
    x += as_int32(seed)
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x7FEB352D
    return (x if lane % 2 else x >> 16) & 0xFFFF


@pytest.mark.parametrize(
    ("version", "name"),
    [(v, name) for name, (first, _) in OTHERS.items() for v in range(first, FORMAT_VERSION + 1)],
)
def test_it_opens_and_trains_on(version, name, monkeypatch):
    monkeypatch.setattr(torch_backend, "noise", recorded_noise)
    model, optimizer = build(name)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ro.ResilientOptimWarning)
        assert ro.load(folder_of(version, name), optimizer, model).counts() == {"kept": 2}
    for number in (3, 4):
        step(model, optimizer, number)
    expected = load_file(folder_of(version, name).with_suffix(".safetensors"))
    torch.testing.assert_close(model.state_dict(), expected, rtol=1e-4, atol=1e-6)


def test_bitsandbytes_state_of_the_first_version_loads_into_ours():
    model = nn.Linear(32, 8)
    ro.load(folder_of(1, "bitsandbytes.optim.AdamW8bit"), ours := ro.AdamW(model), model)
    step(twin := nn.Linear(32, 8), exact := ro.AdamW(twin), 1)
    step(twin, exact, 2)
    found, wanted = (ro.named_state(each)["weight"]["exp_avg"] for each in (ours, exact))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0.005)


if __name__ == "__main__":
    for each, (since, _) in OTHERS.items():
        if since <= FORMAT_VERSION and not (target := folder_of(FORMAT_VERSION, each)).exists():
            run = build(each)
            step(*run, 1), step(*run, 2)
            ro.save(target, *run[::-1])
            step(*run, 3), step(*run, 4)
            save_file(run[0].state_dict(), target.with_suffix(".safetensors"))
