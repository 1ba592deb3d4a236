"""Models whose head is tied or whose layers are `Conv1D`, and what PEFT's own file leaves out."""

import json

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import resilient_optim as ro
from tests.adapters.kinds import fresh
from tests.adapters.test_edits import loaded
from tests.adapters.test_trainers import TOKENS, logits, trainer

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
    pytest.mark.filterwarnings("ignore:.*(blocksize|MatMul8bitLt)"),
]
SIZES = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "gemma": transformers.Gemma2Config(
        **SIZES, intermediate_size=16, num_key_value_heads=1, head_dim=16
    ),
    "mixtral": transformers.MixtralConfig(
        **SIZES, intermediate_size=24, num_key_value_heads=1, num_local_experts=2
    ),
    "gpt2": transformers.GPT2Config(**SIZES, n_positions=32),
}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    torch.manual_seed(0)
    for name, config in CONFIGS.items():
        AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)

    def load(name, tokens=None, **options):
        model = AutoModelForCausalLM.from_pretrained(folder / name, **options)
        with torch.random.fork_rng():
            torch.manual_seed(1)
            model.resize_token_embeddings(tokens, mean_resizing=False)
        return model

    return load


def lora(model, rank=2, **options):
    layers = ["c_attn", "c_proj"] if model.config.model_type == "gpt2" else ["q_proj"]
    options = {"target_modules": layers, "task_type": "CAUSAL_LM"} | options
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, **options))


def stock(model, tmp_path):
    trainer(model, tmp_path / "run").train()
    return tmp_path / "run/checkpoint-2", logits(model)


def ours(model, tmp_path):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-2)
    model(input_ids=TOKENS[None], labels=TOKENS[None]).loss.backward()
    optimizer.step()
    ro.save(tmp_path / "run", optimizer, model)
    return tmp_path / "run", logits(model)


def migrated(model, path):
    """The logits after the load, and its warnings."""
    with pytest.warns(ro.ResilientOptimWarning):
        report = ro.load(path, fresh(model), model, migrate=True)
    return logits(model), " ".join(report.warnings)


def merged(path, tmp_path, **options):
    ro.export(path, tmp_path / "merged", merge=True, **options)
    return logits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"))


@pytest.mark.parametrize("tokens", [None, 36])
@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"trainable_token_indices": {"embed_tokens": [3, 7]}}, True),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens", "q_proj"]}, False),
    ],
    ids=["tied copy", "tokens", "two copies", "embedding"],
)
def test_a_stock_file_of_a_tied_model(published, options, stays_tied, tokens, tmp_path):
    path, output = stock(lora(published("gemma", tokens), **options), tmp_path)
    torch.testing.assert_close(merged(path, tmp_path), output)
    ro.export(path, tmp_path / "adapter")
    shipped = peft.PeftModel.from_pretrained(published("gemma", tokens), tmp_path / "adapter")
    torch.testing.assert_close(logits(shipped), output)
    torch.testing.assert_close(
        migrated(lora(published("gemma", tokens), 4, **options), path)[0], output
    )
    after, warnings = migrated(published("gemma", tokens), path)
    assert torch.allclose(after, output, atol=1e-5) == stays_tied == ("untie them" not in warnings)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("mixtral", {"target_modules": "all-linear"}),
    ],
)
def test_targets_that_peft_adds_by_itself(published, name, options, tmp_path):
    path, output = stock(lora(published(name), **options), tmp_path)
    ro.convert(path, tmp_path / "converted")
    torch.testing.assert_close(merged(tmp_path / "converted", tmp_path), output)
    config = json.loads((file := path / "adapter_config.json").read_text())
    file.write_text(json.dumps(config | {"base_model_name_or_path": "not/here"}))
    ro.export(path, tmp_path / "adapter")
    shipped = peft.PeftModel.from_pretrained(published(name), tmp_path / "adapter")
    torch.testing.assert_close(logits(shipped), output)


def test_a_copy_of_one_of_two_tied_weights_needs_them_untied(published, tmp_path):
    path, output = ours(lora(published("gpt2"), modules_to_save=["wte"]), tmp_path)
    loaded(published("gpt2"), path, "were merged", "ties transformer.wte.weight.*untie them")
    after, _ = migrated(published("gpt2", tie_word_embeddings=False), path)
    torch.testing.assert_close(after, output)


def test_a_square_conv1d_is_merged_the_right_way_round(published, tmp_path):
    model = lora(published("gpt2"), target_modules=["c_attn", "c_proj", "lm_head"])
    path, output = stock(model, tmp_path)
    assert not model.peft_config["default"].fan_in_fan_out
    torch.testing.assert_close(merged(path, tmp_path), output)
    assert "transformer.wte.weight is not merged" in migrated(published("gpt2"), path)[1]


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_a_quantised_conv1d_stands_for_its_transpose(published, bits, tmp_path):
    config = transformers.BitsAndBytesConfig(**{bits: True})
    model = lora(published("gpt2", quantization_config=config, device_map="cpu"))
    path, output = ours(model, tmp_path)
    plain = lora(published("gpt2"))
    loaded(plain, path, migrate=False)
    wanted = logits(plain)
    assert (wanted - output).norm() < 0.3 * (logits(published("gpt2")) - output).norm()
    with pytest.warns(ro.ResilientOptimWarning, match="were quantised in training"):
        torch.testing.assert_close(merged(path, tmp_path, base=plain.name_or_path), wanted)
    torch.testing.assert_close(migrated(published("gpt2"), path)[0], wanted)


def test_a_start_that_changed_an_unsaved_base(published, tmp_path):
    path, output = stock(lora(published("gemma"), init_lora_weights="pissa"), tmp_path)
    with pytest.raises(ro.UnsupportedFormatError, match="its start changed the base"):
        merged(path, tmp_path)
    for rank in 2, 4:
        after, warnings = migrated(lora(published("gemma"), rank, init_lora_weights="pissa"), path)
        assert torch.allclose(after, output, atol=1e-5) == (rank == 2) == ("pissa" not in warnings)


@pytest.mark.parametrize(
    "change",
    [
        {"init_lora_weights": "pissa"},
        {"alora_invocation_tokens": [1]},
        {"layer_replication": [[0, 1], [0, 1]]},
        {"modules_to_save": ["ln_f"]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_config_under_which_the_adapter_acts_otherwise(published, change, tmp_path):
    model = lora(published("gpt2"))
    path, _ = ours(model, tmp_path)
    vars(model.peft_config["default"]).update(change)
    model.peft_config["default"].save_pretrained(tmp_path / "config")
    with pytest.raises(ro.MismatchError, match=next(iter(change))):
        ro.export(path, tmp_path / "out", config=tmp_path / "config")


def test_running_statistics_that_were_not_saved_draw_a_warning(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetModel(config).save_pretrained(tmp_path / "base")
    model = transformers.ResNetModel.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["convolution"]))
    model.save_pretrained(tmp_path / "run")
    with pytest.warns(ro.ResilientOptimWarning, match="does not hold .*running_mean"):
        ro.export(tmp_path / "run", tmp_path / "out", merge=True)
