"""Names for other architectures than the fixtures', saved by the real libraries."""

import json
import sys

import peft
import pytest
import torch
import transformers as hf

from resilient_optim.serialization import foreign
from tests.serialization.foreign.cases import (
    assert_same,
    by_dimensions,
    train,
    truth,
    values,
    why_unnamed,
)

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 16, "num_hidden_layers": 2}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(n_embd=16, n_head=2, n_layer=11, vocab_size=16, n_positions=16)
    ),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)),
    "bert_classifier": lambda: hf.BertForSequenceClassification(hf.BertConfig(**TEXT)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(d_model=16, d_ff=16, d_kv=8, num_heads=2, num_layers=2, vocab_size=16)
    ),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, attention_bias=True)),
    "mistral": lambda: hf.MistralForCausalLM(hf.MistralConfig(**DECODER)),
    "qwen2": lambda: hf.Qwen2ForCausalLM(hf.Qwen2Config(**DECODER, tie_word_embeddings=True)),
    "qwen3": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER)),
    "neox": lambda: hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**TEXT)),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=2)),
    "vit": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(**SIZES, num_hidden_layers=2, image_size=8, patch_size=4)
    ),
    "resnet": lambda: hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1])
    ),
}


def as_trainer(model, folder, **options):
    """The Trainer's own optimizer and files, without its training loop."""
    trainer = hf.Trainer(model, hf.TrainingArguments(folder, use_cpu=True, report_to=[]))
    optimizer = train(trainer.create_optimizer())
    model.save_pretrained(folder, **options)
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    trainer.state.save_to_json(folder / "trainer_state.json")
    return truth(optimizer, model)


def assert_weights(weights, model):
    live = model.state_dict()
    for name, weight in weights.items():
        for alias in (name, *weight.aliases) if weight.parts else ():
            assert torch.equal(weight.parts[""].read(), live[alias]), alias


@pytest.mark.parametrize("kind", MODELS)
def test_trainer_folder_with_sharded_weights(kind, tmp_path):
    model = MODELS[kind]()
    wanted = as_trainer(model, tmp_path, max_shard_size="4KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    state = torch.get_rng_state()
    snapshot = foreign.read(tmp_path)
    assert torch.equal(state, torch.get_rng_state())
    assert_same(values(snapshot), wanted)
    assert_weights(snapshot.weights, model)
    weights = foreign.read_weights(tmp_path)
    assert [n for n, w in weights.items() if not w.buffer] == list(dict(model.named_parameters()))
    assert {a for n, w in weights.items() for a in (n, *w.aliases)} == set(model.state_dict())


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
@pytest.mark.parametrize("exempt", [("bias",), ("bias", "LayerNorm.weight"), None])
def test_hand_made_decay_groups(kind, exempt, tmp_path):
    model = MODELS[kind]()
    groups = by_dimensions(model)[::-1]
    for group in groups if exempt else ():
        group["params"] = [
            param
            for name, param in model.named_parameters()
            if any(word in name for word in exempt) != bool(group["weight_decay"])
        ]
    optimizer = train(torch.optim.AdamW(groups))
    model.save_pretrained(tmp_path)
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    assert_same(values(foreign.read(tmp_path)), truth(optimizer, model))


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3", "bert"])
def test_without_transformers(kind, tmp_path, monkeypatch):
    wanted = as_trainer(MODELS[kind](), tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    if kind == "bert":
        assert "transformers is not installed" in why_unnamed(foreign.read(tmp_path))
    else:
        assert_same(values(foreign.read(tmp_path)), wanted)


def test_remote_code_is_not_run(tmp_path):
    as_trainer(MODELS["bert"](), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "remote code is not run" in why_unnamed(foreign.read(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_a_frozen_layer_needs_the_live_model(tmp_path):
    model = MODELS["qwen2"]()
    model.model.layers[0].requires_grad_(False)
    wanted = as_trainer(model, tmp_path)
    assert "model= the live module" in why_unnamed(foreign.read(tmp_path))
    why_unnamed(foreign.read(tmp_path, model=MODELS["qwen2"]()))
    assert_same(values(foreign.read(tmp_path, model=model)), wanted)


ADAPTERS = {
    "classifier": ("bert_classifier", peft.LoraConfig(r=2, task_type="SEQ_CLS", bias="lora_only")),
    "saved_modules": (
        "llama",
        peft.LoraConfig(
            r=2, target_modules="all-linear", modules_to_save=["lm_head", "norm"], use_dora=True
        ),
    ),
    "embeddings": (
        "qwen3",
        peft.LoraConfig(r=2, target_modules=["v_proj", "k_proj", "embed_tokens"]),
    ),
    "ia3": ("t5", peft.IA3Config(task_type="SEQ_2_SEQ_LM")),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_adapters(kind, tmp_path):
    base, config = MODELS[ADAPTERS[kind][0]](), ADAPTERS[kind][1]
    base.save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, config)
    folder = tmp_path / "run" / "checkpoint-2"
    wanted = as_trainer(model, folder)
    why_unnamed(foreign.read(folder))  # Projections of one shape: only the base knows their order.
    assert_same(values(foreign.read(folder, model=tmp_path / "base")), wanted)
    assert_same(values(foreign.read(folder, model=model)), wanted)

    settings = json.loads((folder / "adapter_config.json").read_text())
    settings["base_model_name_or_path"] = str(tmp_path / "base")
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    snapshot = foreign.read(folder)
    assert_same(values(snapshot), wanted)
    assert_weights(snapshot.weights, model)
