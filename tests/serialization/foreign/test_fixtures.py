"""Files that the tools themselves wrote decode exactly, under the right names."""

import json
import subprocess
import sys

import fsspec
import pytest
import torch
from safetensors.torch import load_file, save_file

import resilient_optim as ro
from resilient_optim.containers.coding import decoded
from resilient_optim.serialization import foreign
from resilient_optim.tensors.portable import from_portable
from tests.serialization.foreign.cases import (
    CASES,
    FIXTURES,
    ToolkitNet,
    assert_same,
    copy_of,
    expected,
    llama,
    values,
    why_unnamed,
)


@pytest.mark.parametrize("case", CASES)
def test_decodes_exactly_whole_and_by_rows(case):
    snapshot = foreign.read(FIXTURES / case)
    assert_same(values(snapshot), expected(case))
    for optimizer in snapshot.optimizers.values():
        assert not optimizer.family.startswith("undeclared")
        for param in optimizer.params.values():
            for state in param.slots.values():
                ref = decoded(state)
                if ref.shape:
                    rows = range(1, ref.shape[0] - 1)
                    assert torch.equal(ref.read(rows), ref.read()[1:-1])


def test_needs_none_of_the_packages():
    script = """
import sys
for name in "transformers peft accelerate lightning bitsandbytes torchao".split():
    sys.modules[name] = None
from resilient_optim.serialization import foreign
from tests.serialization.foreign.cases import *
for case in CASES:
    assert_same(values(foreign.read(FIXTURES / case)), expected(case))
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=FIXTURES.parents[2])


@pytest.mark.parametrize(
    ("case", "path"),
    [
        ("hf_trainer_adamw", "checkpoint-8/optimizer.pt"),
        ("lightning", "last.ckpt"),
        ("accelerate", "state"),
        ("dcp_fsdp2", "checkpoint"),
    ],
)
def test_from_a_url_with_an_awkward_name(case, path):
    root = f"memory://foreign/{case}/run [1] é"
    for file in (FIXTURES / case).rglob("*"):
        if file.is_file():
            relative = file.relative_to(FIXTURES / case).as_posix()
            fsspec.filesystem("memory").pipe_file(f"{root}/{relative}", file.read_bytes())
    assert_same(values(foreign.read(f"{root}/{path}")), expected(case))


@pytest.mark.parametrize("case", ["hf_trainer_adamw", "accelerate", "dcp_fsdp2", "lightning"])
def test_carries_weights_with_their_ties(case):
    snapshot = foreign.read(FIXTURES / case)
    prefix = "model." * (case == "lightning")
    assert snapshot.step == 8
    assert list(snapshot.weights) == [prefix + name for name, _ in llama().named_parameters()]
    embedding = snapshot.weights[f"{prefix}model.embed_tokens.weight"]
    assert embedding.aliases == (f"{prefix}lm_head.weight",)
    assert embedding.parts[""].read().shape == (131, 32)


@pytest.mark.parametrize("case", ["hf_trainer_adamw", "accelerate", "lightning"])
def test_carries_the_scheduler(case):
    scheduler = foreign.read(FIXTURES / case).extras["scheduler"]
    assert scheduler.optimizer == "optimizer"
    assert from_portable(scheduler.load())["last_epoch"] == 8


def test_reports_the_bytes_on_disk():
    name = "model.layers.0.mlp.up_proj.weight"
    params = foreign.read(FIXTURES / "torchao_adamw4bit").optimizers["optimizer"].params
    held = params[name].slots["exp_avg"]
    assert (held.slot.storage.label, held.nbytes) == ("torchao 4bit", 4096 // 2 + 32 * 4 + 16 * 4)
    assert params["model.norm.weight"].slots["exp_avg"].slot.storage.label == "fp32"


def test_a_run_means_its_newest(tmp_path):
    run = copy_of("hf_trainer_adamw", tmp_path)
    (run / "checkpoint-8").rename(run / "checkpoint-10")
    (copy_of("hf_trainer_adafactor", tmp_path) / "checkpoint-8").rename(run / "checkpoint-9")
    assert_same(values(foreign.read(run)), expected("hf_trainer_adamw"))


@pytest.mark.parametrize("file", ["optimizer.pt", "optimizer_adamw.pt"])
def test_one_of_two_optimizers(file):
    found = values(foreign.read(FIXTURES / "torch_muon" / file))
    wanted = expected("torch_muon").items()
    muon = file == "optimizer.pt"
    assert_same(found, {key: v for key, v in wanted if key.endswith("momentum_buffer") == muon})


def test_alphabetical_weights_do_not_give_the_order(tmp_path):
    folder = copy_of("bnb_adamw8bit", tmp_path)
    config = (folder / "config.json").rename(tmp_path / "elsewhere.json")
    assert "may be model.layers." in why_unnamed(foreign.read(folder))
    assert_same(values(foreign.read(folder, model=config)), expected("bnb_adamw8bit"))


@pytest.mark.parametrize("model", ["", "config.json"])
def test_a_bare_file_with_a_model_path(tmp_path, model):
    file = (copy_of("torch_sgd_momentum", tmp_path) / "optimizer.pt").rename(tmp_path / "a.pt")
    assert "No weights or config" in why_unnamed(foreign.read(file))
    snapshot = foreign.read(file, model=FIXTURES / "torch_named" / model)
    assert_same(values(snapshot), expected("torch_sgd_momentum"))
    assert not snapshot.weights


def test_a_cnn_needs_its_module_or_a_list(tmp_path):
    case = "ai_toolkit_adam8bit"
    folder = copy_of(case, tmp_path)
    save_file(load_file(FIXTURES / case / "model.safetensors"), folder / "model.safetensors")
    assert "--model" in why_unnamed(foreign.read(folder))
    assert_same(values(foreign.read(folder, model=ToolkitNet())), expected(case))

    names = [
        ["conv.weight", "fc1.weight", "fc2.weight"],
        ["conv.bias", "fc1.bias", "norm.weight", "norm.bias", "fc2.bias"],
    ]
    listing = tmp_path / "names.json"
    listing.write_text(json.dumps(names))
    assert_same(values(foreign.read(folder, model=listing)), expected(case))
    listing.write_text(json.dumps([names[0][::-1], names[1]]))
    with pytest.raises(ro.NamingError, match="does not fit"):
        foreign.read(folder, model=listing)


def test_zeroed_second_moments_are_repaired_apart():
    snapshot = foreign.read(FIXTURES / "ai_toolkit_adam8bit")
    mended = foreign.repaired(snapshot)
    before, after = values(snapshot), values(mended)
    assert_same(before, expected("ai_toolkit_adam8bit"))
    zeros = 0
    for key, second in before.items():
        assert torch.equal(after[key][second != 0], second[second != 0])
        if key.endswith("exp_avg_sq"):
            first = before[key.removesuffix("_sq")] / (1 - 0.9**8)
            update = first.abs() / ((after[key] / (1 - 0.999**8)).sqrt() + 1e-8)
            assert (update[second == 0] <= 1.001).all()
            zeros += int(((second == 0) & (first != 0)).sum())
    assert zeros == 3
    assert "second moments" in mended.notes[-1]
    assert foreign.repaired(mended) is mended
