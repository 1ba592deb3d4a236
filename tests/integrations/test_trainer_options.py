"""The Trainer with its optimizer by name, and with its weights stored once."""

import pytest
import torch
import yaml
from click.testing import CliRunner
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from peft import PeftModel
from transformers import AutoModelForCausalLM

import resilient_optim as ro
from resilient_optim.cli import main
from resilient_optim.integrations.lightning import ResilientStrategyMixin
from tests.integrations.jobs import (
    TOKENS,
    arguments,
    assert_same_run,
    llama,
    lora,
    trained,
    trainer,
)
from tests.integrations.test_trainer import Scores, with_best
from tests.support import assert_same


@pytest.mark.parametrize(
    ("text", "optim_args", "kind", "options"),
    [
        ("adam_8bit", None, ro.Adam8bit, {"lr": 1e-3}),
        ("ro.Lion", " betas=(0.8, 0.9), state_format=8bit,", ro.Lion, {"betas": (0.8, 0.9)}),
        ("torch.optim.SGD", "momentum=0.9,nesterov=true", torch.optim.SGD, {"nesterov": True}),
        ("{name: Trion, rank: 8, aux_lr: 1e-4}", "rank=4", ro.Trion, {"rank": 8, "aux_lr": 1e-4}),
        ("{name: AdamW, betas: [0.9, 0.95]}", "", ro.AdamW, {"betas": (0.9, 0.95)}),
    ],
)
def test_an_optimizer_from_yaml(tmp_path, text, optim_args, kind, options):
    made = trainer(llama(), arguments(tmp_path, optim_args=optim_args), yaml.safe_load(text))
    optimizer = made.create_optimizer()
    assert type(optimizer) is kind
    assert {key: optimizer.defaults[key] for key in options} == options


@pytest.mark.parametrize(
    ("optimizer", "optim_args", "message"),
    [
        ("adamw_torch", None, "Choose from .*Trion.* training argument optim"),
        ("torch.optim.lr_scheduler", None, "There is no optimizer"),
        ({"rank": 8}, None, "need its name"),
        ({"name": "Trion", "rnak": 8}, None, "Did you mean 'rank'"),
        ("Trion", "rank: 8", "optim_args must look like"),
        ("Trion", "rank=8 aux_lr=1e-4", "optim_args must look like"),
    ],
)
def test_a_wrong_name_or_option(tmp_path, optimizer, optim_args, message):
    with pytest.raises(ro.InvalidArgumentError, match=message):
        trainer(llama(), arguments(tmp_path, optim_args=optim_args), optimizer)


@pytest.mark.parametrize("adapted", [False, True])
def test_weights_that_are_stored_once(tmp_path, adapted):
    def build():
        return lora(llama()) if adapted else llama()

    whole = trained(build(), tmp_path / "a", model_files=False)
    twice = trained(build(), tmp_path / "b", resume=tmp_path / "a/checkpoint-4")
    assert_same_run(twice, whole)
    once = tmp_path / "a/checkpoint-6"
    assert not list(once.glob("*model.safetensors"))
    assert_same(ro.read_weights(once), ro.read_weights(tmp_path / "b/checkpoint-6"))
    command = ["export", str(once), str(tmp_path / "out"), "--config", str(once)]
    assert (result := CliRunner().invoke(main, command)).exit_code == 0, result.output
    whole.save_model(str(tmp_path / "final"))
    for folder in (tmp_path / "out", tmp_path / "final"):
        load = (lambda at: PeftModel.from_pretrained(llama(), at)) if adapted else None
        loaded = (load or AutoModelForCausalLM.from_pretrained)(folder)
        assert_same(loaded.eval()(TOKENS).logits, whole.model.eval()(TOKENS).logits)


def test_master_weights_from_fp32_through_a_resume_to_an_export(tmp_path):
    def run(folder, start, steps):
        args = arguments(tmp_path / folder, max_steps=steps, optim_args="master_bits=32")
        return trained(llama(1).bfloat16(), args, "Adam8bit", resume=tmp_path / start)

    trained(llama(), arguments(tmp_path / "fp32", max_steps=2, learning_rate=0.0))
    still = run("still", "fp32/checkpoint-2", 3)  # at the saved rate
    masters = {name: slots["master"] for name, slots in ro.named_state(still.optimizer).items()}
    assert_same(masters, llama().state_dict())

    options = {"optimizer": {"name": "Adam8bit", "master_bits": 24}}
    whole = trained(llama().bfloat16(), tmp_path / "a", **options)
    resume = tmp_path / "a/checkpoint-4"
    assert_same_run(trained(llama(1).bfloat16(), tmp_path / "b", resume=resume, **options), whole)
    masters = {name: slots["master"] for name, slots in ro.named_state(whole.optimizer).items()}
    for flags, expected in ([], whole.model.state_dict()), (["--master"], masters):
        command = ["export", str(tmp_path / "a"), str(tmp_path / "out"), "--overwrite", *flags]
        assert ("--master" in CliRunner().invoke(main, command).output) != bool(flags)
        assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), expected)


def test_the_best_of_weights_that_are_stored_once(tmp_path):
    scores = Scores()
    made = trained(lora(llama()), **with_best(tmp_path, scores), model_files=False)
    assert_same(made.model.state_dict(), scores.best)
    with pytest.raises(ro.InvalidArgumentError, match="would save no weights"):
        trainer(llama(), arguments(tmp_path, save_only_model=True), model_files=False)


@pytest.mark.parametrize("base", [FSDPStrategy, DeepSpeedStrategy])
def test_lightnings_other_sharded_strategies_are_refused(base):
    with pytest.raises(ro.InvalidArgumentError, match="Use FSDP2: ResilientModelParallelStrategy"):
        type("Mine", (ResilientStrategyMixin, base), {})()
