"""Real edits to Transformers and PEFT models, live and from the command line."""

import json

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file

import resilient_optim as ro
from resilient_optim.cli import main
from tests.migration.edits import block, migrated, trained
from tests.support import actions, assert_same, python, state_of

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


def llama(layers=2):
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return transformers.LlamaForCausalLM(config)


def gpt2(width=32):
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=width, n_layer=2, n_head=width // 8, n_positions=64
    )
    return transformers.GPT2LMHeadModel(config)


def lora(model, rank=4, **options):
    config = peft.LoraConfig(
        r=rank, target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"]
    )
    return peft.get_peft_model(model, config, **options)


def step(model, optimizer):
    tokens = torch.randint(50, (2, 8))
    optimizer.zero_grad()
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()


def roptim(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.mark.parametrize("build", [llama, gpt2])
@pytest.mark.parametrize("kind", [ro.Adam8bit, torch.optim.AdamW])
def test_resize_token_embeddings(build, kind, tmp_path):
    model, optimizer, before = trained(tmp_path, kind, build())
    model.resize_token_embeddings(58)
    for report, after in (
        migrated(tmp_path, model, kind),
        (ro.rebind(optimizer, model), state_of(optimizer, model)),
    ):
        assert set(actions(report).values()) == {"resized"}
        for name in actions(report):
            assert_same(after[name]["exp_avg_sq"][:50], before[name]["exp_avg_sq"])
    step(model, optimizer)


def test_a_wider_gpt2_grows_its_transposed_qkv_by_section(tmp_path):
    _, _, before = trained(tmp_path, model=gpt2())
    _, after = migrated(tmp_path, gpt2(40))
    name = "transformer.h.1.attn.c_attn.weight"
    assert_same(
        after[name]["exp_avg"].view(40, 3, 40)[:32, :, :32], before[name]["exp_avg"].view(32, 3, 32)
    )


@pytest.mark.parametrize("holds_weights", [True, False])
def test_wrapping_by_peft_parks_the_base_until_it_is_merged_and_trained_again(
    holds_weights, tmp_path
):
    base, _, before = trained(tmp_path / "full", model=llama())
    head = base.lm_head.weight.detach().clone()
    model = lora(base if holds_weights else llama())
    optimizer = ro.AdamW((n, p) for n, p in model.named_parameters() if p.requires_grad)
    report = ro.load(tmp_path / "full", optimizer, model, migrate=True)
    attention = "base_model.model.model.layers.0.self_attn.q_proj."
    assert report.entries[attention + "base_layer.weight"].action == "parked"
    assert report.entries[attention + "lora_A.default.weight"].action == "fresh"
    assert (
        report.entries["base_model.model.lm_head.modules_to_save.default.weight"].source
        == "lm_head.weight"
    )
    assert torch.equal(model.lm_head.original_module.weight, head)
    step(model, optimizer)
    ro.save(tmp_path / "adapted", optimizer, model)

    _, after = migrated(tmp_path / "adapted", model.merge_and_unload().requires_grad_(True))
    assert after["lm_head.weight"]["step"] == 4
    assert_same(after | {"lm_head.weight": {}}, before | {"lm_head.weight": {}})


def test_a_higher_rank_under_another_adapter_name(tmp_path):
    _, _, before = trained(tmp_path, model=lora(llama()))
    report, after = migrated(tmp_path, lora(llama(), 8, adapter_name="second"))
    assert not {"fresh", "dropped"} & set(report.counts())
    for name, slots in before.items():
        rows, columns = slots["exp_avg"].shape
        # The scale is halved, so the up factor is doubled, and its gradient halved.
        expected = slots["exp_avg"] / (2 if "lora_B" in name else 1)
        assert_same(after[name.replace("default", "second")]["exp_avg"][:rows, :columns], expected)


@pytest.mark.parametrize("order", [(0, 2), (0, 2, 1)])
def test_fresh_adapters_follow_the_frozen_layers_that_moved(order, tmp_path):
    torch.manual_seed(1)
    _, _, before = trained(tmp_path, model=lora(llama(3)))
    torch.manual_seed(1)
    base = llama(3)
    base.model.layers = torch.nn.ModuleList(base.model.layers[i] for i in order)
    torch.manual_seed(2)
    _, after = migrated(tmp_path, lora(base))
    name = "base_model.model.model.layers.{}.self_attn.v_proj.lora_B.default.weight"
    assert_same(after[name.format(1)], before[name.format(2)])


class TestCommand:
    @pytest.mark.parametrize("kind", [ro.Adam8bit, torch.optim.AdamW])
    def test_against_a_transformers_folder(self, kind, tmp_path):
        model, _, _ = trained(tmp_path / "old", kind, gpt2())
        model.resize_token_embeddings(60)
        model.transformer.h.insert(1, gpt2().transformer.h[0])
        model.config.n_layer = 3
        model.save_pretrained(tmp_path / "edited")
        arguments = ["migrate", tmp_path / "old", tmp_path / "new", "--model", tmp_path / "edited"]

        planned = roptim(*arguments, "--dry-run")
        assert "from transformer.h.1.*" in planned.output
        assert not (tmp_path / "new").exists()
        entries = json.loads(roptim(*arguments, "--json").stdout)["entries"]
        assert entries["transformer.wte.weight"]["action"] == "resized"
        assert roptim(*arguments).exit_code == 1

        other = transformers.GPT2LMHeadModel(model.config)
        report, offline = migrated(tmp_path / "new", other, kind, migrate=False)
        assert actions(report) == {}
        assert_same(other.state_dict(), model.state_dict())
        assert_same(offline, migrated(tmp_path / "old", model, kind)[1])

    def test_against_a_peft_folder(self, tmp_path):
        trained(tmp_path / "old", model=lora(llama()))
        model = lora(llama(), 8)
        model.save_pretrained(tmp_path / "adapter")
        report = ro.migrate(tmp_path / "old", tmp_path / "new", model=tmp_path / "adapter")
        assert not {"fresh", "dropped"} & set(report.counts())
        _, offline = migrated(tmp_path / "new", model, migrate=False)
        assert_same(offline, migrated(tmp_path / "old", model)[1])

    def test_against_a_weights_file_with_rules(self, tmp_path):
        model, _, before = trained(tmp_path / "old")
        model.layers[2] = block()
        weights = {
            n.replace("layers", "blocks"): torch.randn_like(p) for n, p in model.named_parameters()
        }
        save_file(weights, tmp_path / "new.safetensors")
        (tmp_path / "rules.yaml").write_text("rename: {layers: blocks}\nreset: [blocks.2]\n")
        result = roptim(
            "migrate",
            tmp_path / "old",
            tmp_path / "new",
            "--model",
            tmp_path / "new.safetensors",
            "--rules",
            tmp_path / "rules.yaml",
        )
        assert result.exit_code == 0, result.output
        after = ro.read_state(tmp_path / "new")
        assert_same(after["blocks.1.mlp_up.weight"], before["layers.1.mlp_up.weight"])
        assert "blocks.2.mlp_up.weight" not in after


def test_the_finetuning_example_goes_through_its_life_cycle(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = [f"{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"] + [str(i) for i in range(24)]
    tokenizer = Tokenizer(
        models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="a")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(
        tmp_path / "model"
    )
    gpt2().save_pretrained(tmp_path / "model")
    (tmp_path / "book.txt").write_text(" ".join([*words, "harpoon"] * 5))
    output = python(
        *("examples/finetune.py", tmp_path / "book.txt", "--life-cycle", "--save-every", 20),
        *("--model", tmp_path / "model", "--run", tmp_path / "run", "--length", 16),
    )
    first, second = (line for line in output.splitlines() if line.startswith("step 21 "))
    assert first == second
    assert "(50, 32) to (51, 32)" in output
    assert "step 60 " in output
