"""`roptim export`: what it writes loads with the real libraries. See also the matrix."""

import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import diffusers
import fsspec
import lycoris
import peft
import pytest
import torch
import transformers
from click.testing import CliRunner
from ema_pytorch import EMA
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file, save_file
from torch import nn
from torch.optim.swa_utils import AveragedModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import resilient_optim as ro
from resilient_optim.checkpoint.offline.outputs import write_output
from resilient_optim.cli import main
from resilient_optim.serialization.foreign.parsing.file_tensors import FileTensor
from resilient_optim.serialization.opening import open_snapshot
from tests.adapters import kinds
from tests.integrations import jobs
from tests.integrations.jobs import TOKENS, llama, lora, mixtral
from tests.support import ROOT, assert_same, shake


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(model, *, recorded=True, at="run", **options):
    """Without a record, it is as the first release wrote it."""
    optimizer = ro.Lion(model, lr=0.05, backend="torch")
    shake(model, optimizer)
    ro.save(at if recorded else "new", optimizer, model, **options)
    if not recorded:
        bare = replace(open_snapshot("new"), adapters=[], adapter_configs={}, models={})
        write_output(bare, at, inputs=[])
    return model


def adapter_alone(model, **options):
    return saved(
        model, weights={n for n, p in model.named_parameters() if p.requires_grad}, **options
    )


def export(*options, status=0):
    result = CliRunner().invoke(main, ["export", "run", "out", *options], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def refused(*options, status=1):
    text = export(*options, status=status)
    assert not files("out")
    return text


def files(folder):
    return sorted(path.name for path in Path(folder).glob("*"))


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def assert_plays(loaded, model):
    torch.testing.assert_close(logits(loaded), logits(model), atol=1e-5, rtol=1e-4)


def load(folder="out", **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def published(model=None, tokens=48):
    (model or llama()).save_pretrained("base")
    tokenizer_of(tokens).save_pretrained("base")
    return load("base")


def tokenizer_of(size):
    vocabulary = {"<|endoftext|>": 0} | {chr(33 + i): i + 1 for i in range(size - 1)}
    return transformers.GPT2Tokenizer(
        vocabulary, [], pad_token="<|endoftext|>", chat_template="{{ messages[0].content }}"
    )


# Whole models


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("build", [llama, lambda: llama(tie_word_embeddings=True), mixtral])
def test_the_file_is_that_of_save_pretrained(build, recorded):
    model = saved(build(), recorded=recorded)
    model.config.save_pretrained("config")
    options = [] if recorded else ["--config", "config"]
    export(*options)
    model.save_pretrained("own")
    ours, theirs = (load_file(f"{folder}/model.safetensors") for folder in ("out", "own"))
    assert_same(dict(sorted(ours.items())), dict(sorted(theirs.items())))
    assert_same(logits(load()), logits(model))
    assert "already exists" in export(*options, status=1)


def test_shards_with_an_index_replace_an_earlier_export():
    model = saved(lora(published(mixtral())))
    export()
    export("--merge", "--max-shard-size", "3kB", "--overwrite")
    assert "adapter_config.json" not in files("out")
    assert len([name for name in files("out") if "-of-" in name]) > 3
    assert_plays(load(), model)
    export("--merge", "--overwrite")
    assert [name for name in files("out") if "safetensors" in name] == ["model.safetensors"]
    assert "as in '5GB'" in export("--max-shard-size", "lots", status=2)


def test_the_config_has_the_dtype_of_the_weights():
    model = saved(published(llama().bfloat16()).float())
    export("--config", "base")
    assert_same(logits(load()), logits(model))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vocab_size": 40}, "is (48, 64), and the config makes it (40, 64)"),
        ({"num_hidden_layers": 2}, "but not in the checkpoint"),
        ({"attention_bias": False}, "is not in the config's model"),
        ({"tie_word_embeddings": True}, "and the config ties them"),
    ],
)
def test_a_config_that_contradicts_the_model(change, message):
    saved(llama(attention_bias=True))
    llama(**{"attention_bias": True} | change).config.save_pretrained("config")
    assert message in refused("--config", "config")


def test_a_config_that_only_differs_draws_a_warning():
    saved(llama())
    llama(rms_norm_eps=0.1).config.save_pretrained("config")
    assert "rms_norm_eps (0.1, not 1e-06)" in export("--config", "config/config.json")


@pytest.mark.parametrize(
    ("saving", "options", "message", "status"),
    [
        ({}, ["--config", "."], "has no config.json", 2),
        ({"recorded": False}, [], "has no config.json", 2),
        ({}, ["--prefix", "net."], "names start with 'net.'", 1),
        ({"weights": False}, [], "holds no weights", 1),
        ({"weights": {"lm_head.weight"}}, [], "was saved without its values", 1),
        ({}, ["--from", "ema"], "has no extra 'ema'", 2),
        ({"extras": {"ema": {"decay": 0.9}}}, ["--from", "ema"], "holds no copy", 2),
        ({}, ["--merge", "--format", "peft"], "Pass one of them", 2),
        ({}, ["--base", "nowhere"], "no weights of a model", 2),
    ],
)
def test_refusals_write_nothing(saving, options, message, status):
    saved(llama(), **saving)
    assert message in refused(*options, status=status)


def test_saving_some_weights_checks_their_names():
    with pytest.raises(ro.InvalidArgumentError, match="'head' is not one of those"):
        saved(llama(), weights={"head"})


def test_damage_costs_no_earlier_export_and_a_run_falls_back(tmp_path):
    older = saved(llama(), at="run/step-1", step=1)
    saved(llama(1), at="run/step-2", step=2)
    (shard,) = tmp_path.glob("run/step-2/model*")
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    assert "Skipped step 2" in export()
    with pytest.raises(ro.CorruptCheckpointError):
        ro.export("run/step-2", "out", overwrite=True)
    assert_same(logits(load()), logits(older))


def test_to_and_from_s3(moto_server):
    bucket, options = moto_server.new_bucket(), moto_server.storage_options
    model = lora(published())
    adapter_alone(model, at=f"{bucket}/run", storage_options=options)
    done = ro.export(f"{bucket}/run", f"{bucket}/out", merge=True, storage_options=options)
    fsspec.filesystem("s3", **options).get(f"{bucket}/out", "out", recursive=True)
    assert files("out") == sorted(done["files"])
    assert_plays(load(), model)


# Adapters


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(
    "options",
    [{"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"bias": "all"}],
    ids=["dora", "modules_to_save", "biases"],
)
def test_an_adapter_inside_another_module(options, recorded):
    model = lora(llama(attention_bias=True), **options)
    saved(nn.ModuleDict({"student": model, "probe": nn.Linear(2, 2)}), recorded=recorded)
    model.peft_config["default"].save_pretrained("config")
    assert "'student.'" in refused("--config", "config", status=2)
    export("--prefix", "student.", "--config", "config")
    assert_same(logits(PeftModel.from_pretrained(llama(attention_bias=True), "out")), logits(model))


@pytest.mark.parametrize("name", kinds.KINDS)
@torch.no_grad()
def test_every_kind_on_a_model_of_no_library(name):
    with torch.enable_grad():
        optimizer = kinds.trained(model := kinds.KINDS[name]())
    ro.save("run", optimizer, model)
    prefix = ["--prefix", "unet."] * (name in kinds.LYCORIS)
    assert "only its weights" in export("--merge", *prefix)
    (plain := kinds.base(is_transposed="transposed" in name)).load_state_dict(
        load_file("out/model.safetensors")
    )
    kinds.assert_plays(plain, model())
    export("--overwrite")
    base = kinds.base(is_transposed="transposed" in name)
    if name in kinds.PEFT:
        kinds.assert_plays(PeftModel.from_pretrained(base, "out"), model())
    else:
        theirs = model.network.state_dict()
        assert load_file("out/lora.safetensors").keys() == theirs.keys()
        assert not model.network.load_state_dict(load_file("out/lora.safetensors")).unexpected_keys
        kinds.assert_plays(model, plain())


def test_one_of_two_adapters():
    model = lora(llama())
    model.add_adapter("second", LoraConfig(r=2, target_modules=["o_proj"]))
    model.set_adapter("second")
    saved(model)
    assert "only 'default', 'second'" in refused("--adapter", "third", status=2)
    assert "and not 'second'" in export()
    export("--adapter", "second", "--overwrite")
    assert_same(logits(PeftModel.from_pretrained(llama(), "out")), logits(model))


@pytest.mark.parametrize("active", [["second"], ["default", "second"]])
def test_a_merge_passes_over_no_active_adapter_unasked(active):
    model = lora(llama())
    model.add_adapter("second", LoraConfig(r=2, target_modules=["o_proj"]))
    model.base_model.set_adapter(active)
    saved(model)
    for options in ["--merge"], ["--format", "peft"]:
        assert "and not 'second'" in refused(*options, status=2)
    for name in "default", "second":
        assert "and not" not in export("--merge", "--adapter", name, "--overwrite")
        model.set_adapter(name)
        assert_plays(load(), model)


@pytest.mark.parametrize(
    "config",
    [peft.IA3Config(), peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")],
    ids=["ia3", "prompt"],
)
def test_other_methods_are_refused(config):
    saved(peft.get_peft_model(llama(), config))
    assert "another kind" in refused()
    assert "another kind" in refused("--merge")


@pytest.mark.parametrize(
    ("change", "message", "recorded"),
    [
        ({"r": 8}, "rank 8", False),
        ({"r": 8}, "rank 8", True),
        ({"lora_alpha": 16}, "at the scale 2, not at 4", True),
        ({"use_rslora": True}, "at the scale 2, not at 4", True),
        ({"lora_alpha": "8"}, "not a number", False),
        ({"use_dora": True}, "use_dora", False),
        ({"target_modules": ["q_proj"]}, "not among the config's targets", False),
        ({"target_modules": r".*(q|k|v|up)_proj"}, "k_proj  is among", False),
        ({"layers_to_transform": [1]}, "not among the config's targets", False),
        ({"modules_to_save": None}, "not in modules_to_save", False),
    ],
)
def test_a_config_that_contradicts_the_adapter(change, message, recorded):
    model = saved(lora(llama(), modules_to_save=["lm_head"]), recorded=recorded)
    replace(model.peft_config["default"], **change).save_pretrained("config")
    assert message in refused("--config", "config")
    assert message in refused("--config", "config", "--merge")


@pytest.mark.parametrize("how", ["scaled", "merged", "pissa"])
def test_an_adapter_that_its_config_does_not_tell_all_of(how):
    model = lora(published(), **{"init_lora_weights": "pissa"} if how == "pissa" else {})
    optimizer = ro.Lion(model, lr=0.05, backend="torch")
    shake(model, optimizer)
    if how == "scaled":
        model.base_model.model.model.layers[0].mlp.up_proj.set_scale("default", 3)
    if how == "merged":
        model.merge_adapter()
    ro.save("run", optimizer, model)
    export()
    assert_plays(PeftModel.from_pretrained(load("base"), "out"), model)
    export("--merge", "--overwrite")
    assert_plays(load(), model)


# The base


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("build", [lambda: llama(tie_word_embeddings=True), mixtral])
def test_a_trainers_run_with_new_tokens(build, stock):
    base, tokenizer = published(build()), AutoTokenizer.from_pretrained("base")
    tokenizer.add_tokens(["<a>", "<b>"])
    base.resize_token_embeddings(50, mean_resizing=False)
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"] if build is mixtral else None
    config = LoraConfig(target_modules=["q_proj"], target_parameters=experts, task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, config)
    kind = transformers.Trainer if stock else jobs.ResilientTrainer
    args = jobs.arguments("run", max_steps=2, learning_rate=0.05)
    kind(model, args, train_dataset=jobs.DATA, processing_class=tokenizer).train()
    export()
    assert load_file("out/adapter_model.safetensors").keys() == (
        load_file("run/checkpoint-2/adapter_model.safetensors").keys()
    )
    assert_plays(peft.AutoPeftModelForCausalLM.from_pretrained("out"), model)
    export("--merge", "--overwrite")
    assert_plays(load(), model)
    shipped = AutoTokenizer.from_pretrained("out")
    assert (len(shipped), shipped.chat_template) == (50, tokenizer.chat_template)


def test_a_run_of_weights_alone():
    model = lora(published())
    args = jobs.arguments("run", max_steps=2, learning_rate=0.05, save_only_model=True)
    transformers.Trainer(model, args, train_dataset=jobs.DATA).train()
    Path("run/config.json").write_text('{"epochs": 3}')
    replace(model.peft_config["default"], lora_alpha=1).save_pretrained("config")
    assert "at the scale 2, not at 0.25" in refused("--config", "config")
    export("--merge")
    assert_plays(load(), model)


def test_a_file_of_ai_toolkit_takes_its_scale_from_a_config():
    model = lora(published())
    shake(model, ro.Lion(model, lr=0.05, backend="torch"))
    state = peft.get_peft_model_state_dict(model)
    save_file({k.replace("base_model.model", "transformer"): v for k, v in state.items()}, "run")
    model.peft_config["default"].save_pretrained("config")
    assert "scale is not recorded" in refused("--merge", "--base", "base")
    export("--merge", "--base", "base", "--config", "config")
    assert_plays(load(), model)


def test_the_tokenizer_of_the_base_goes_only_with_its_vocabulary():
    model = saved(published())
    export()
    assert len(AutoTokenizer.from_pretrained("out")) == 48
    shutil.rmtree("out")
    model.resize_token_embeddings(50)
    saved(model, overwrite=True)
    for size in (50, 51):
        tokenizer_of(size).save_pretrained(f"tokens-{size}")
    assert "51 tokens" in refused("--tokenizer", "tokens-51", status=2)
    assert "is left out" in export()
    assert "tokenizer.json" not in files("out")
    export("--tokenizer", "tokens-50", "--overwrite")
    assert len(AutoTokenizer.from_pretrained("out")) == 50


def test_a_base_that_has_moved_or_is_another():
    model = adapter_alone(lora(published()))
    shutil.move("base", "moved")
    assert "is not on this machine" in refused("--merge", status=2)
    llama(1).save_pretrained("base")
    assert "was not trained on" in refused("--merge")
    assert "was not trained on" in refused()
    export("--merge", "--base", "moved")
    assert_plays(load(), model)
    with pytest.raises(ro.InvalidArgumentError, match="is the base of"):
        ro.export("run", "moved", merge=True, base="moved", overwrite=True)


@pytest.mark.parametrize("at_hand", [True, False])
def test_one_changed_row_of_a_frozen_embedding_is_shipped(at_hand):
    base = published()
    with torch.no_grad():
        base.model.embed_tokens.weight[TOKENS[0, 0], 1] = 1
    model = saved(lora(base))
    shutil.copytree("base", "copy") if at_hand else shutil.move("base", "copy")
    assert ("not compared" in export()) != at_hand
    assert_same(logits(PeftModel.from_pretrained(load("copy"), "out")), logits(model))


def test_a_merge_reads_its_base_by_rows(monkeypatch):
    base = published(llama(vocab_size=1 << 17))
    model = adapter_alone(peft.get_peft_model(base, LoraConfig(target_modules=["lm_head"])))
    sizes, read = [], FileTensor.read

    def measured(self, rows=None):
        sizes.append((values := read(self, rows)).numel())
        return values

    monkeypatch.setattr(FileTensor, "read", measured)
    export("--merge")
    assert max(sizes) <= base.lm_head.weight.numel() // 2
    assert_plays(load(), model)


def test_a_quantised_base_is_merged_only_on_request():
    pytest.importorskip("bitsandbytes")
    published()
    quantised = transformers.BitsAndBytesConfig(load_in_4bit=True)
    model = saved(lora(load("base", quantization_config=quantised, device_map="cpu")))
    assert "is quantised" in refused("--merge")
    export()
    expected = PeftModel.from_pretrained(load("base"), "out")
    assert (
        load_file("out/adapter_model.safetensors").keys()
        == peft.get_peft_model_state_dict(model).keys()
    )
    assert "differs by that quantisation" in export("--merge", "--base", "base", "--overwrite")
    assert_plays(load(), expected)


# Averages


@pytest.mark.parametrize("kind", ["torch", "ema_pytorch", "diffusers"])
@pytest.mark.parametrize("adapted", [False, True])
def test_an_average_is_shipped(kind, adapted):
    model = lora(llama()) if adapted else llama()
    shake(model, ro.Lion(model, lr=0.005, backend="torch"))
    expected = logits(model)
    ema = {
        "torch": AveragedModel,
        "ema_pytorch": EMA,
        "diffusers": lambda m: diffusers.EMAModel(p for p in m.parameters() if p.requires_grad),
    }[kind](model)
    optimizer = ro.Lion(model, lr=0.002, backend="torch")
    shake(model, optimizer)
    ro.save("run", optimizer, model, extras={"ema": ema})
    export("--from", "ema")
    assert_same(logits(PeftModel.from_pretrained(llama(), "out") if adapted else load()), expected)
    assert not torch.equal(logits(model), expected)


def test_two_averages_in_one_extra_need_a_choice():
    model = llama()
    fast, slow = ({k: v * f for k, v in model.state_dict().items()} for f in (0.9, 0.8))
    del slow["model.norm.weight"]
    ro.save("run", ro.Lion(model), model, extras={"ema": {"fast": fast, "slow": slow}})
    assert "'ema.fast' and 'ema.slow'" in refused("--from", "ema", status=2)
    assert "model.norm.weight have no average" in export("--from", "ema.slow")
    assert_same(load().lm_head.weight.data, slow["lm_head.weight"])


# Pipelines


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(ROOT / "examples/diffusers_lora.py"))


@pytest.mark.parametrize("recorded", [True, False])
def test_a_unet_and_a_text_encoder(example, recorded):
    example["tiny_pipeline"]().save_pretrained("base")
    pipe = example["load"]("base")
    configs = {
        "unet": LoraConfig(
            target_modules="all-linear", rank_pattern={"^time_embedding.linear_1": 2}
        ),
        "text_encoder": LoraConfig(
            r=2, target_modules=["q_proj", "out_proj", "fc1"], rank_pattern={"fc1": 3}
        ),
    }
    for name, config in configs.items():
        pipe.components[name].add_adapter(config)
        config.save_pretrained(f"config/{name}")
    parts = {"unet": pipe.unet, "text_encoder": pipe.text_encoder}
    saved(nn.ModuleDict(parts | {"vae": pipe.vae.requires_grad_(False)}), recorded=recorded)
    options = ["--overwrite", *([] if recorded else ["--config", "config", "--base", "base"])]

    def assert_predicts(other):
        probe = example["probe"]
        torch.testing.assert_close(probe(other), probe(pipe), atol=1e-4, rtol=1e-4)

    for format in ([], ["--format", "kohya"]):
        export(*format, *options)
        (other := example["load"]("base")).load_lora_weights("out", weight_name=files("out")[0])
        assert_predicts(other)
    name = "lora_te_text_model_encoder_layers_0_mlp_fc1.lora_up.weight"
    assert name in load_file("out/lora.safetensors")
    export("--merge", *options)
    assert files("out") == ["text_encoder", "unet"]
    merged = {name: type(part).from_pretrained(f"out/{name}") for name, part in parts.items()}
    assert_predicts(diffusers.StableDiffusionPipeline.from_pretrained("base", **merged))


def test_a_network_that_was_saved_without_its_model(example):
    example["tiny_pipeline"]().save_pretrained("base")
    pipe = example["load"]("base")
    network = nn.ModuleDict()
    for prefix, part in {"lora_unet": pipe.unet, "lora_te_text_model": pipe.text_encoder}.items():
        for path, layer in part.named_modules():
            if path.endswith(("to_v", "fc1")):
                name = f"{prefix}_{path.replace('.', '_')}"
                network[name] = lycoris.modules.locon.LoConModule(name, layer, lora_dim=4, alpha=2)
                network[name].apply_to()
    saved(network)
    assert "as --base" in refused("--format", "diffusers", status=2)
    probe = example["probe"]
    for options in ([], ["--format", "diffusers", "--base", "base"]):
        export("--overwrite", *options)
        (other := example["load"]("base")).load_lora_weights("out", weight_name=files("out")[0])
        torch.testing.assert_close(probe(other), probe(pipe), atol=1e-4, rtol=1e-4)
    export("--overwrite", "--merge", "--base", "base")
    merged = {n: type(pipe.components[n]).from_pretrained(f"out/{n}") for n in files("out")}
    other = diffusers.StableDiffusionPipeline.from_pretrained("base", **merged)
    torch.testing.assert_close(probe(other), probe(pipe), atol=1e-4, rtol=1e-4)
