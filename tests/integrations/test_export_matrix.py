"""Adapter kind by edit by format: the real library loads the export, and gives the live output."""

import copy
import functools
import itertools
import runpy
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import diffusers
import lycoris
import peft
import pytest
import torch
import transformers
from safetensors import safe_open

import resilient_optim as ro
from tests.support import ROOT

SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "head_dim": 8}
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
LAYERS = {
    "llama": ["q_proj", "down_proj"],
    "moe": ["q_proj"],
    "unet": ["to_q", "to_out.0", "ff.net.2", "proj_in", "conv1", "time_emb_proj"],
}
KINDS = {
    "llama": {
        "lora": {},
        "rslora": {"use_rslora": True, "rank_pattern": {"q_proj": 3}},
        "dora": {"use_dora": True},
        "embeddings": {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        "modules_to_save": {"modules_to_save": ["lm_head", "norm"]},
        "tokens": {"trainable_token_indices": [3, 39]},
        "injected": {},
    },
    "moe": {"lora": {}, "experts": {"target_parameters": STACKS}},
    "unet": {
        "injected": {},
        "rslora": {"use_rslora": True, "rank_pattern": {"to_q": 3}, "alpha_pattern": {"conv1": 1}},
        "dora": {"use_dora": True},
        "lycoris": {},
    },
}
EDITS = ("none", "higher rank", "new tokens", "from full", "to full")


def cells():
    """A UNet takes ten times as long, so only one of its kinds goes through every edit."""
    for family in ("llama", "moe"):
        yield from itertools.product([family], KINDS[family], EDITS)
    yield from (("unet", "injected", edit) for edit in ("none", "from full", "to full"))
    yield from (("unet", kind, "higher rank") for kind in KINDS["unet"])
    yield "unet", "lycoris", "to full"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    torch.manual_seed(0)
    for name, config in {
        "llama": transformers.LlamaConfig(**SIZES, tie_word_embeddings=True),
        "moe": transformers.Qwen3MoeConfig(**SIZES, **EXPERTS),
    }.items():
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
    pipeline = runpy.run_path(str(ROOT / "examples/diffusers_lora.py"))["tiny_pipeline"]()
    pipeline.unet.save_pretrained(folder / "unet")

    @functools.cache
    def load(family):
        return from_pretrained(family, folder / family)

    def base(family, tokens=0):
        model = copy.deepcopy(load(family))
        if tokens:  # other random rows each time
            model.resize_token_embeddings(tokens, mean_resizing=False)
        return model

    return SimpleNamespace(folder=folder, base=base, pipeline=pipeline)


def from_pretrained(family, folder):
    kind = diffusers.UNet2DConditionModel if family == "unet" else transformers.AutoModelForCausalLM
    model, loading = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()), loading
    return model


def adapted(model, family, kind, rank, alpha):
    if kind == "lycoris":
        network = lycoris.create_lycoris(model.requires_grad_(False), 1.0, rank, alpha, algo="lora")
        network.apply_to()
        return torch.nn.ModuleDict({"unet": model, "network": network})
    options = {"target_modules": LAYERS[family]} | copy.deepcopy(KINDS[family][kind])
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, **options)
    if family == "unet" or kind == "injected":
        model.add_adapter(config)
        return model
    return peft.get_peft_model(model, config)


def output(model, family):
    model = model.eval()["unet"] if isinstance(model, torch.nn.ModuleDict) else model.eval()
    if family == "unet":
        wave = torch.arange(128.0).sin()
        return model(wave[:64].view(1, 4, 4, 4), 7, wave.view(1, 4, 32)).sample
    return model(input_ids=torch.arange(model.config.vocab_size)[None]).logits


def optimizer_of(model):
    return ro.AdamW(model, lr=0.03, backend="torch")


def train(model, optimizer, family):
    """Random gradients also move a factor whose partner is still zero."""
    for param in model.parameters():
        param.grad = torch.randn_like(param) if param.requires_grad else None
    optimizer.step()


def edited_run(published, folder, family, kind, edit):
    """Train, edit, resume and train on. Returns the live model."""
    first = published.base(family)
    first = first if edit == "from full" else adapted(first, family, kind, 4, 8)
    train(first, optimizer := optimizer_of(first), family)
    model = first
    if edit != "none":
        ro.save(folder / "before", optimizer, first)
        model = published.base(family, 44 * (edit == "new tokens"))
        if edit != "to full":
            model = adapted(model, family, kind, *((6, 5) if edit == "higher rank" else (4, 8)))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ro.ResilientOptimWarning)
            ro.load(folder / "before", optimizer := optimizer_of(model), model, migrate=True)
        # A tied model cannot hold a head that has come to differ from its embedding.
        if not (edit == "to full" and kind in ("embeddings", "modules_to_save")):
            before = output(first, family)
            after = output(model, family)[tuple(map(slice, before.shape))]
            torch.testing.assert_close(after, before, atol=1e-4, rtol=1e-4)
        train(model, optimizer, family)
    ro.save(folder / "run", optimizer, model)
    return model


def loaded(published, folder, family, kind, edit, format):
    if format == "merged":
        return from_pretrained(family, folder)
    base = published.base(family, 44 * (edit == "new tokens"))
    if format == "peft":
        return peft.PeftModel.from_pretrained(base, folder)
    if format == "kohya" and kind == "lycoris":
        lycoris.create_lycoris_from_weights(1.0, str(folder / "lora.safetensors"), base)[
            0
        ].apply_to()
        return base
    parts = published.pipeline.components | {"unet": base}
    pipeline = diffusers.StableDiffusionPipeline(**parts, requires_safety_checker=False)
    pipeline.load_lora_weights(folder, weight_name=next(folder.iterdir()).name)
    return pipeline.unet


def refusal(family, kind, edit, format):
    if format == "merged":
        return None
    if edit == "to full":
        return "has none"
    if family != "unet" and format != "peft":
        return "diffusers pipeline|cannot hold"
    if edit == "from full":
        return "was not trained on"
    return "DoRA" if (kind, format) == ("dora", "kohya") else None


def keys(folder):
    return {key for file in folder.glob("*.safetensors") for key in safe_open(file, "pt").keys()}  # noqa: SIM118


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(("family", "kind", "edit"), list(cells()))
@torch.no_grad()
def test_an_export_gives_the_live_output(published, tmp_path, family, kind, edit):
    torch.manual_seed(1)
    model = edited_run(published, tmp_path, family, kind, edit)
    expected = output(model, family)
    untrained = output(published.base(family), family)
    assert (expected[tuple(map(slice, untrained.shape))] - untrained).abs().max() > 0.01
    for format in ("merged", "peft", "diffusers", "kohya"):
        folder, refused = tmp_path / format, refusal(family, kind, edit, format)
        options = {"merge": True} if format == "merged" else {"format": format}
        with pytest.raises(ro.ResilientOptimError, match=refused) if refused else nullcontext():
            ro.export(tmp_path / "run", folder, **options)
        if refused:
            assert not folder.exists()
            continue
        actual = output(loaded(published, folder, family, kind, edit, format), family)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, msg=lambda m: format + m)  # noqa: B023
    assert keys(tmp_path / "merged") - {"lm_head.weight"} == keys(published.folder / family) - {
        "lm_head.weight"
    }
    if isinstance(model, peft.PeftModel) and edit in ("none", "higher rank"):
        model.save_pretrained(tmp_path / "own")
        assert keys(tmp_path / "peft") == keys(tmp_path / "own")
