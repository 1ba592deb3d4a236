"""Imported state, loaded into live optimizers."""

import copy

import peft
import pytest
import torch
from torch import nn

import resilient_optim as ro
from tests.others import needs_muon
from tests.serialization.foreign.cases import (
    FIXTURES,
    ToolkitNet,
    assert_same,
    by_dimensions,
    expected,
    flat,
    llama,
    train,
    truth,
)


def start(kind):
    torch.manual_seed(0)
    model = ToolkitNet()
    optimizer = kind(by_dimensions(model), lr=1e-2)
    return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)


def run(model, optimizer, scheduler, steps):
    for step in steps:
        batch = torch.randn(8, 2, 4, 4, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        (model(batch) - 1).square().mean().backward()
        optimizer.step()
        scheduler.step()
    return nn.utils.parameters_to_vector(model.parameters())


@pytest.mark.parametrize(
    ("saver", "loader", "tolerance"),
    [
        (torch.optim.AdamW, torch.optim.AdamW, 0),
        (torch.optim.AdamW, ro.AdamW, 1e-5),
        (torch.optim.Adam, ro.AdamW, 1e-5),
        (ro.Adam8bit, ro.Adam8bit, 0),
    ],
)
def test_a_run_imported_at_step_10_goes_on_as_the_original(tmp_path, saver, loader, tolerance):
    original = start(saver)
    run(*original, range(10))
    parts = zip(("model", "optimizer", "scheduler"), original, strict=True)
    torch.save({key: part.state_dict() for key, part in parts}, tmp_path / "a.pt")
    model, optimizer, scheduler = start(loader)
    report = ro.load(tmp_path / "a.pt", optimizer, model, extras={"scheduler": scheduler})
    assert report.step == 10
    resumed = run(model, optimizer, scheduler, range(10, 20))
    torch.testing.assert_close(resumed, run(*original, range(10, 20)), rtol=0, atol=tolerance)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, ro.AdamW, ro.Adam8bit])
@pytest.mark.parametrize(
    "case",
    [
        "hf_trainer_adamw",
        "accelerate",
        "lightning",
        "dcp_fsdp2",
        "bnb_adamw8bit",
        "torchao_adamw4bit",
    ],
)
def test_adam_of_any_tool_loads_and_steps(case, kind):
    model = llama()
    optimizer = kind(by_dimensions(model))
    assert ro.load(FIXTURES / case, optimizer, model).step == 8
    wanted = {key.replace("model.model.", "model."): v for key, v in expected(case).items()}
    found = flat(ro.named_state(optimizer, model))
    if kind is ro.Adam8bit:
        assert all((found[key] - v).norm() <= 0.05 * v.norm() for key, v in wanted.items())
    else:
        assert_same(found, wanted)
    train(optimizer, steps=1)
    assert ro.named_state(optimizer, model)["model.norm.weight"]["step"] == 9


@needs_muon
def test_two_optimizers_find_their_files():
    model = llama()
    matrices = [p for p in model.model.layers.parameters() if p.ndim == 2]
    rest = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    muon, adam = torch.optim.Muon(matrices), torch.optim.AdamW(rest)
    ro.load(FIXTURES / "torch_muon", {"adam": adam, "muon": muon}, model)
    assert_same(truth(muon, model) | truth(adam, model), expected("torch_muon"))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, ro.Adam8bit])
def test_zeroed_second_moments_do_not_blow_up_the_next_step(kind):
    model = ToolkitNet()
    optimizer = kind(by_dimensions(model))
    ro.load(FIXTURES / "ai_toolkit_adam8bit", optimizer, model)
    before = copy.deepcopy(model)
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
    optimizer.step()
    for old, new in zip(before.parameters(), model.parameters(), strict=True):
        assert (new - old).abs().max() < 2e-3  # The rate is 1e-3.


def test_our_own_state_dict_in_a_torch_file(tmp_path):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    optimizer = train(ro.Adam8bit(model.parameters()))
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    wanted = flat(ro.named_state(optimizer, model))
    assert_same(flat(ro.read_state(tmp_path, model=model)), wanted)


def test_a_trainer_adapter_with_its_weights_and_scheduler():
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["v_proj", "q_proj"])
    model, case = peft.get_peft_model(llama(), config), "hf_trainer_lora"
    optimizer = torch.optim.AdamW(by_dimensions(model))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    ro.load(FIXTURES / case, optimizer, model, weights=False)
    report = ro.load(FIXTURES / case, optimizer, model, extras={"scheduler": scheduler})
    assert "without its base" in report.weights["base_model.model.model.norm.weight"].detail
    assert_same(truth(optimizer, model), expected(case))
    assert scheduler.last_epoch == 8
    assert all(param.any() for name, param in model.named_parameters() if "lora_B" in name)


@pytest.mark.filterwarnings("ignore:.*holds no weights")
def test_a_bare_file_for_a_model_with_frozen_layers_and_buffers(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.BatchNorm1d(4), nn.Linear(4, 4))
    original, optimizer = (torch.optim.AdamW(by_dimensions(model)) for _ in range(2))
    torch.save(train(original).state_dict(), tmp_path / "a.pt")
    assert len(ro.load(tmp_path / "a.pt", optimizer, model).warnings) == 1  # It has no weights.
    assert_same(truth(optimizer, model), truth(original, model))
