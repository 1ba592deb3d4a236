"""Checkpoints of a stock Trainer, which record nothing, and models that Transformers quantises."""

import peft
import pytest
import torch
import transformers

import resilient_optim as ro
from resilient_optim.integrations.transformers import ResilientTrainer
from tests.adapters.kinds import fresh
from tests.adapters.test_edits import loaded

TOKENS = torch.arange(30)
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    config = transformers.Qwen3MoeConfig(
        vocab_size=32,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_experts=12,
        num_experts_per_tok=6,
        moe_intermediate_size=24,
        head_dim=16,
    )
    folder = tmp_path_factory.mktemp("published")
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return lambda: transformers.AutoModelForCausalLM.from_pretrained(folder)


def lora(model, rank=2, alpha=8):
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=["q_proj"],
        target_parameters=EXPERTS,
        modules_to_save=["lm_head"],
        task_type="CAUSAL_LM",
    )
    return peft.get_peft_model(model, config)


def logits(model):
    return model.eval()(input_ids=TOKENS[None]).logits.detach()


def trainer(model, folder, steps=2, kind=transformers.Trainer, **options):
    arguments = transformers.TrainingArguments(
        folder, max_steps=steps, learning_rate=2e-2, use_cpu=True, report_to="none"
    )
    data = [{"input_ids": TOKENS, "labels": TOKENS}] * 8
    return kind(model, arguments, train_dataset=data, **options)


def resumed(model, checkpoint, tmp_path, **options):
    """The logits just after a resume."""
    seen = []

    class Start(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            seen.append(logits(model))

    trainer(model, tmp_path / "later", 3, ResilientTrainer, callbacks=[Start()], **options).train(
        str(checkpoint)
    )
    return seen[0]


@pytest.fixture(scope="module")
def stock(published, tmp_path_factory):
    model, folder = lora(published()), tmp_path_factory.mktemp("stock")
    trainer(model, folder).train()
    return folder / "checkpoint-2", logits(model)


def test_a_mixture_resumes_with_its_experts(published, tmp_path):
    model = published()
    trainer(model, tmp_path).train()
    after = resumed(published(), tmp_path / "checkpoint-2", tmp_path)
    torch.testing.assert_close(after, logits(model), rtol=0, atol=0)


def test_a_stock_adapter_goes_to_another_rank_and_scale(published, stock, tmp_path):
    with pytest.raises(ro.MismatchError, match="had the scale 4, and has 1"):
        resumed(lora(published(), 2, 2), stock[0], tmp_path)
    after = resumed(lora(published(), 4, 2), stock[0], tmp_path, migrate=True)
    torch.testing.assert_close(after, stock[1])


def test_a_stock_adapter_is_merged_once(published, stock):
    model = published()
    optimizer = fresh(model)
    for done in "were merged into", "already":
        loaded(model, stock[0], done, "not asked for", optimizer=optimizer)
        torch.testing.assert_close(logits(model), stock[1])


def test_a_state_dict_keeps_the_adapters_of_one_module_apart(published):
    optimizer = ro.AdamW(lora(published()))
    assert set(optimizer.load_state_dict(optimizer.state_dict()).counts()) == {"kept"}
