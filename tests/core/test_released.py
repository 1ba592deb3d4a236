"""Checkpoints that released versions wrote must open, whole, for ever.

`python -m tests.core.test_released` adds those that the current format version lacks.
"""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import resilient_optim as ro
from resilient_optim.serialization.manifest import FORMAT_VERSION
from tests.support import ROOT, actions, state_of

RELEASED = ROOT / "tests" / "fixtures" / "released"
OPTIONS = {
    "Adam8bit": {},
    "AdamW": {"state_format": "bf16"},
    "Automagic": {},
    "Trion": {"rank": 2},
    "DCTAdamW": {"rank": 2},
    "MicroAdam": {"m": 3},
    "AdamMini": {"dim": 32, "n_heads": 8},
    "SM3": {"momentum": 0.9},
    "MADGRAD": {},
    "Lion": {"state_format": "8bit"},
}


def build(name, tokens=6):
    model = nn.ModuleDict({"embed": nn.Embedding(tokens, 32), "q_proj": nn.Linear(32, 8)})
    optimizer = getattr(ro, name)(model, **OPTIONS[name])
    return model, optimizer, {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 100)}


def step(model, optimizer, number):
    for param in model.parameters():  # not from a generator, whose numbers torch may change
        param.grad = (torch.arange(param.numel()) * (number + 0.7)).sin().view_as(param)
    optimizer.step()


def flat_state(optimizer):
    return {
        f"{n}/{slot}": t for n, slots in state_of(optimizer).items() for slot, t in slots.items()
    }


def write(name, folder):
    model, optimizer, extras = build(name, tokens=5)
    step(model, optimizer, 1)
    model.embed.weight = nn.Parameter(torch.cat([model.embed.weight, torch.ones(1, 32)]))
    ro.rebind(optimizer, model)
    step(model, optimizer, 2)
    ro.save(folder, optimizer, model, extras=extras | {"epoch": (1, 2)})
    expected = flat_state(optimizer)
    step(model, optimizer, 3)
    save_file(expected | model.state_dict(), folder.with_suffix(".safetensors"))


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", OPTIONS)
def test_a_released_checkpoint_opens_and_trains_on(version, name):
    folder = RELEASED / f"v{version}" / name
    expected = load_file(folder.with_suffix(".safetensors"))
    model, optimizer, extras = build(name)
    report = ro.load(folder, optimizer, model, extras=extras)
    assert (report.step, actions(report), report.extras) == (2, {}, {"epoch": (1, 2)})
    state = flat_state(optimizer)
    step(model, optimizer, 3)
    torch.testing.assert_close(state | model.state_dict(), expected, rtol=1e-4, atol=1e-6)


if __name__ == "__main__":
    for kind in OPTIONS:
        if not (target := RELEASED / f"v{FORMAT_VERSION}" / kind).exists():
            write(kind, target)
