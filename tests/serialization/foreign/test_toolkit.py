"""AI Toolkit's folder, laid out as its training process saves it."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import resilient_optim as ro
from tests.serialization.foreign.cases import assert_same, train, truth


class Factors(nn.Module):
    def __init__(self):
        super().__init__()
        self.lora_down, self.lora_up = nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)
        self.register_buffer("alpha", torch.tensor(2.0))


def network(peft):
    stem = "transformer$$blocks$$0$$to_" if peft else "lora_unet_blocks_0_to_"
    return nn.ModuleDict({stem + letter: Factors() for letter in "qkv"})


def job(folder, peft=False, saves=(2, 4), final=False):
    """Train and save. Returns the last network and optimizer."""
    folder.mkdir()
    model, done = network(peft), 0
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    for step in saves:
        train(optimizer, step + 1 - done, seed=step)
        done, weights = step + 1, model.state_dict()
        if peft:
            spelled = {
                k.replace("$$", ".").replace("_down", "_A").replace("_up", "_B"): v
                for k, v in weights.items()
                if not k.endswith(".alpha")
            }
            weights = {k.replace("transformer.", "diffusion_model."): v for k, v in spelled.items()}
        name = "cat" if final and step == saves[-1] else f"cat_{step:09d}"
        metadata = {"training_info": json.dumps({"step": step, "epoch": 0})}
        save_file(weights, folder / f"{name}.safetensors", metadata)
        torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    (folder / "config.yaml").write_text("job: extension")
    return model, optimizer


@pytest.mark.parametrize("final", [False, True])
@pytest.mark.parametrize("peft", [False, True])
def test_the_folder_resumes_with_its_weights(peft, final, tmp_path):
    model, optimizer = job(tmp_path / "renamed", peft, final=final)
    for place in (tmp_path / "renamed", tmp_path / "renamed/optimizer.pt"):
        fresh = network(peft)
        resumed = torch.optim.AdamW(fresh.parameters())
        report = ro.load(place, resumed, fresh)
        assert (report.step, report.warnings) == (4, [])
        assert_same(fresh.state_dict(), model.state_dict())
        assert_same(truth(resumed, fresh), truth(optimizer, model))
    assert len(ro.read_weights(tmp_path / "renamed")) == (6 if peft else 9)


def test_weights_that_were_saved_after_the_optimizer_are_passed_over(tmp_path):
    model, _ = job(tmp_path / "cat")
    save_file(network(False).state_dict(), tmp_path / "cat/cat_000000006.safetensors")
    with pytest.warns(ro.ResilientOptimWarning, match="not with the later cat_000000006"):
        assert_same(ro.read_weights(tmp_path / "cat"), model.state_dict())


def test_missing_weights_draw_a_warning(tmp_path):
    job(tmp_path / "cat")
    (tmp_path / "cat/cat_000000004.safetensors").unlink()
    with pytest.warns(ro.ResilientOptimWarning, match="made 5 steps.* of step 2"):
        ro.read_weights(tmp_path / "cat")


def test_of_several_names_only_the_folders_own_is_taken(tmp_path):
    model, _ = job(tmp_path / "cat")
    save_file({"emb_params": torch.ones(1, 8)}, tmp_path / "cat/trigger_000000004.safetensors")
    assert_same(ro.read_weights(tmp_path / "cat"), model.state_dict())
    notes = ro.inspect((tmp_path / "cat").rename(tmp_path / "other"))["notes"]
    assert any("left behind" in note and "several jobs" in note for note in notes)
