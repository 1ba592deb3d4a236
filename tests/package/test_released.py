"""What released versions stored must open, whole, for ever.

`python -m tests.package.test_released` adds the files that the current format version lacks.
"""

import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import resilient_optim as ro
from resilient_optim.serialization.format.manifest import FORMAT_VERSION
from tests.support import ROOT, actions, assert_same, state_of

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


def write_pickles(folder):
    """Each optimizer as a `state_dict`, and as an object that has parked the state of a bias."""
    folder.mkdir()
    for name in OPTIONS:
        model, optimizer, _ = build(name)
        model.load_state_dict(ro.read_weights(folder.parent / name))
        ro.load(folder.parent / name, optimizer, model)
        torch.save(optimizer.state_dict(), folder / f"{name}-state_dict.pt")
        others = [item for item in model.named_parameters() if item[0] != "q_proj.bias"]
        model.q_proj.bias.requires_grad_(False)
        optimizer = getattr(ro, name)(others, **OPTIONS[name])
        assert actions(ro.load(folder.parent / name, optimizer, model)) == {"q_proj.bias": "parked"}
        torch.save((model, optimizer), folder / f"{name}-object.pt")


def write_run(folder):
    """Two steps of a manager, which share a frozen embedding."""
    model, optimizer, extras = build("Adam8bit")
    model.embed.requires_grad_(False)
    with ro.CheckpointManager(folder, optimizer, model, extras=extras) as run:
        for number in (1, 2):
            step(model.q_proj, optimizer, number)
            run.save(number, {"loss": 1 / number})
    save_file(flat_state(optimizer) | model.state_dict(), folder.with_suffix(".safetensors"))


def build_small(state_format):
    """With bands, the last one short, rows of an odd length, and master weights."""
    model = nn.ParameterDict({"narrow": torch.ones(45, 13), "wide": torch.ones(2, 301)}).bfloat16()
    return model, ro.Adam8bit(model, state_format=state_format, master_bits=24)


def write_small(state_format, folder):
    model, optimizer = build_small(state_format)
    for param in model.parameters():
        param.grad = (torch.arange(param.numel()) * 1.7).sin().view_as(param).to(param)
    optimizer.step()
    ro.save(folder, optimizer, model)
    save_file(flat_state(optimizer), folder.with_suffix(".safetensors"))


each_version = pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))


@each_version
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


@each_version
@pytest.mark.parametrize("name", OPTIONS)
def test_a_released_state_dict_loads_and_trains_on(version, name):
    folder = RELEASED / f"v{version}"
    model, optimizer, _ = build(name)
    model.load_state_dict(ro.read_weights(folder / name))
    saved = torch.load(folder / "pickles" / f"{name}-state_dict.pt", weights_only=True)
    assert actions(optimizer.load_state_dict(saved)) == {}
    state = flat_state(optimizer)
    step(model, optimizer, 3)
    expected = load_file(folder / f"{name}.safetensors")
    torch.testing.assert_close(state | model.state_dict(), expected, rtol=1e-4, atol=1e-6)


@each_version
@pytest.mark.parametrize("name", OPTIONS)
def test_a_released_pickled_optimizer_opens_and_unparks(version, name):
    folder = RELEASED / f"v{version}"
    model, optimizer = torch.load(folder / "pickles" / f"{name}-object.pt", weights_only=False)
    assert type(optimizer) is getattr(ro, name)
    state = flat_state(optimizer)
    optimizer.add_param_group({"params": [("q_proj.bias", model.q_proj.bias.requires_grad_())]})
    step(model, optimizer, 3)
    expected = load_file(folder / f"{name}.safetensors")
    torch.testing.assert_close(state | model.state_dict(), expected, rtol=1e-4, atol=1e-6)


@each_version
def test_a_released_run_resumes_and_goes_on(version, tmp_path):
    folder = shutil.copytree(RELEASED / f"v{version}" / "run", tmp_path / "run")
    model, optimizer, extras = build("Adam8bit")
    model.embed.requires_grad_(False)
    with ro.CheckpointManager(folder, optimizer, model, extras=extras, keep_last=2) as run:
        assert run.resume().step == 2
        expected = load_file(RELEASED / f"v{version}" / "run.safetensors")
        assert_same(flat_state(optimizer) | model.state_dict(), expected)
        run.save(3)
        assert run.steps() == [2, 3]
    assert ro.verify(folder)["ok"] and len(list((folder / "shared").iterdir())) == 1


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
@pytest.mark.parametrize("state_format", ["8bit", "4bit"])
def test_released_bands_codes_and_masters_decode_as_they_did(version, state_format):
    folder = RELEASED / f"v{version}" / state_format
    model, optimizer = build_small(state_format)
    assert actions(ro.load(folder, optimizer, model)) == {}
    assert_same(flat_state(optimizer), load_file(folder.with_suffix(".safetensors")))


if __name__ == "__main__":
    writers = {name: partial(write, name) for name in OPTIONS}
    writers |= {name: partial(write_small, name) for name in ("8bit", "4bit")}
    for kind, writer in (writers | {"pickles": write_pickles, "run": write_run}).items():
        if not (target := RELEASED / f"v{FORMAT_VERSION}" / kind).exists():
            writer(target)
