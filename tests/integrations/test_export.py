"""`roptim export`: what it writes loads with the real libraries."""

import pytest
import torch
from click.testing import CliRunner
from peft import LoraConfig, PeftModel
from torch import nn
from transformers import AutoModelForCausalLM

import resilient_optim as ro
from resilient_optim.cli import main
from tests.integrations.jobs import TOKENS, llama, lora, mixtral
from tests.support import assert_same, shake


def saved(folder, model, **options):
    optimizer = ro.Lion(model, lr=0.05, backend="torch")
    shake(model, optimizer)
    ro.save(folder / "checkpoint", optimizer, model, **options)


def export(folder, *options, status=0):
    paths = [folder / "checkpoint", folder / "out", "--config", folder / "config"]
    result = CliRunner().invoke(main, ["export", *map(str, paths), *options])
    assert result.exit_code == status, result.output
    return result.output


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


@pytest.mark.parametrize("build", [llama, lambda: llama(tie_word_embeddings=True), mixtral])
def test_from_pretrained(tmp_path, build):
    model = build()
    saved(tmp_path, model)
    model.config.save_pretrained(tmp_path / "config")
    export(tmp_path)
    assert_same(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out")), logits(model))
    assert "already exists" in export(tmp_path, status=1)
    export(tmp_path, "--overwrite")


@pytest.mark.parametrize(
    "options",
    [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"bias": "all"}],
    ids=["lora", "dora", "modules_to_save", "biases"],
)
def test_an_adapter_inside_another_module(tmp_path, options):
    model = lora(llama(attention_bias=True), **options)
    saved(tmp_path, nn.ModuleDict({"student": model, "probe": nn.Linear(2, 2)}))
    model.peft_config["default"].save_pretrained(tmp_path / "config")
    assert "'student.'" in export(tmp_path, status=2)
    export(tmp_path, "--prefix", "student.")
    loaded = PeftModel.from_pretrained(llama(attention_bias=True), tmp_path / "out")
    assert_same(logits(loaded), logits(model))


def test_one_of_two_adapters(tmp_path):
    model = lora(llama())
    model.add_adapter("second", LoraConfig(r=2, target_modules=["o_proj"]))
    model.set_adapter("second")
    saved(tmp_path, model)
    model.peft_config["second"].save_pretrained(tmp_path / "config")
    assert "only 'default', 'second'" in export(tmp_path, "--adapter", "third", status=2)
    export(tmp_path, "--adapter", "second")
    assert_same(logits(PeftModel.from_pretrained(llama(), tmp_path / "out")), logits(model))


@pytest.mark.parametrize(
    ("weights", "options", "message", "status"),
    [
        (True, ["--config", "."], "has no config.json", 2),
        (True, ["--prefix", "net."], "names start with 'net.'", 1),
        (False, [], "holds no weights", 1),
        ({"lm_head.weight"}, [], "was saved without its values", 1),
    ],
)
def test_refusals_write_nothing(tmp_path, monkeypatch, weights, options, message, status):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, llama(), weights=weights)
    llama().config.save_pretrained(tmp_path / "config")
    assert message in export(tmp_path, *options, status=status)
    assert not (tmp_path / "out").exists()


def test_saving_some_weights_checks_their_names(tmp_path):
    with pytest.raises(ro.InvalidArgumentError, match="'head' is not one of those"):
        saved(tmp_path, llama(), weights={"head"})
