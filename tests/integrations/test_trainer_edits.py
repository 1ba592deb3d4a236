"""Resuming a Trainer after an edit, from another optimizer's checkpoint, and with adapters."""

import warnings
from functools import partial

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainerCallback

import resilient_optim as ro
from tests.integrations.jobs import DATA, TOKENS, arguments, assert_same_run, llama, lora, trained
from tests.support import actions, assert_same, state_of


class AtStart(TrainerCallback):
    """Keeps what a resume loaded, before a step changes it."""

    def on_train_begin(self, args, state, control, model, optimizer, **others):
        self.weights = {name: tensor.clone() for name, tensor in model.named_parameters()}
        self.state = state_of(optimizer, model)
        self.rates = {group["lr"] for group in optimizer.param_groups}


def resumed(model, folder, *given, **options):
    start = AtStart()
    options = {"migrate": True, "resume": folder / "checkpoint-4"} | options
    made = trained(model, folder / "next", *given, callbacks=[start], **options)
    assert made.state.global_step == 6
    return made, start


def test_added_tokens(tmp_path):
    trained(llama(), tmp_path)
    model = llama(seed=1)
    model.resize_token_embeddings(56, mean_resizing=False)
    own_rows = model.lm_head.weight[48:].clone()
    with pytest.raises(ro.MismatchError, match=r"lm_head.weight  saved \(48, 64\)"):
        resumed(model, tmp_path, migrate=False)
    made, start = resumed(model, tmp_path)
    names = "model.embed_tokens.weight", "lm_head.weight"
    assert actions(made.resume_report) == dict.fromkeys(names, "resized")
    state, weights = (read(tmp_path / "checkpoint-4") for read in (ro.read_state, ro.read_weights))
    for name in names:
        assert_same(start.state[name]["exp_avg"][:48], state[name]["exp_avg"])
        assert_same(start.weights[name][:48], weights[name])
    assert_same(start.weights["lm_head.weight"][48:], own_rows)


def test_unfrozen_layers(tmp_path):
    model = llama().requires_grad_(False)
    model.lm_head.requires_grad_(True)
    trained(model, tmp_path)
    made, start = resumed(llama(seed=1), tmp_path)
    assert made.resume_report.counts() == {"fresh": 11, "kept": 1}
    assert_same(
        start.state, {k: dict(v) for k, v in ro.read_state(tmp_path / "checkpoint-4").items()}
    )
    assert_same(start.weights["model.embed_tokens.weight"], model.model.embed_tokens.weight)
    assert list(start.rates) == [pytest.approx(1e-3 * 2 / 6)]  # the new group joins the schedule
    assert not torch.equal(made.model.model.norm.weight, model.model.norm.weight)


def test_current_hyperparameters(tmp_path):
    trained(llama(), tmp_path)
    faster = partial(ro.Adam8bit, lr=3e-3)
    assert list(resumed(llama(), tmp_path, faster)[1].rates) == [pytest.approx(1e-3 / 3)]
    start = resumed(llama(), tmp_path, faster, hyperparameters="current")[1]
    assert list(start.rates) == [pytest.approx(1e-3)]


def test_lora_saves_no_base_and_loads_with_peft(tmp_path):
    whole = trained(lora(llama()), tmp_path)
    assert all("lora_" in name for name in ro.read_weights(tmp_path / "checkpoint-6"))
    loaded = PeftModel.from_pretrained(llama(), tmp_path / "checkpoint-6")
    assert_same(loaded.state_dict(), whole.model.state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("error", ro.ResilientOptimWarning)
        assert_same_run(resumed(lora(llama()), tmp_path, migrate=False)[0], whole)
    with pytest.warns(ro.ResilientOptimWarning, match="the model keeps its own"):
        resumed(lora(llama(seed=1)), tmp_path, migrate=False)


def test_lora_keeps_the_rows_of_added_tokens(tmp_path):
    llama().save_pretrained(tmp_path / "base")

    def model(seed):
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        torch.manual_seed(seed)
        base.resize_token_embeddings(56, mean_resizing=False)
        return lora(base)

    whole = trained(model(0), tmp_path)
    assert_same_run(resumed(model(1), tmp_path, migrate=False)[0], whole)


@pytest.mark.parametrize("rank", [2, 8])
def test_a_changed_lora_rank(tmp_path, rank):
    trained(lora(llama()), tmp_path)
    made, start = resumed(lora(llama(), rank), tmp_path)
    assert made.resume_report.counts() == {"resized": 6}
    state, weights = (read(tmp_path / "checkpoint-4") for read in (ro.read_state, ro.read_weights))
    name, kept = next(name for name in weights if "lora_A" in name), min(rank, 4)
    assert_same(start.weights[name][:kept], weights[name][:kept])
    assert_same(start.state[name]["exp_avg"][:kept], state[name]["exp_avg"][:kept])


def by_quanto(folder):
    quanto = pytest.importorskip("optimum.quanto")
    base = llama()
    quanto.quantize(base, weights=quanto.qint8, exclude="lm_head")
    quanto.freeze(base)
    return base


def by_bitsandbytes(folder):
    pytest.importorskip("bitsandbytes")
    llama().save_pretrained(folder / "base")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return AutoModelForCausalLM.from_pretrained(
        folder / "base", quantization_config=config, device_map="cpu"
    )


@pytest.mark.parametrize("quantised", [by_quanto, by_bitsandbytes])
def test_adam_mini_with_lora_on_a_quantised_base(tmp_path, quantised):
    # In eval mode, bitsandbytes repacks its weights on a CPU with AVX-512 bf16.
    model = lora(quantised(tmp_path)).train()
    before = model(TOKENS, labels=TOKENS).loss.item()
    faster = partial(ro.AdamMini, lr=0.02)
    whole = trained(model, tmp_path, faster)
    assert model(TOKENS, labels=TOKENS).loss.item() < before - 0.02
    assert all("lora_" in n for n in ro.read_weights(tmp_path / "checkpoint-6") if "weight" in n)
    assert all("vmean" in slots for slots in ro.read_state(tmp_path / "checkpoint-6").values())
    with warnings.catch_warnings():
        warnings.simplefilter("error", ro.ResilientOptimWarning)
        again = resumed(lora(quantised(tmp_path)), tmp_path, faster, migrate=False)[0]
    assert_same_run(again, whole)


def stock(model, folder, **options):
    made = Trainer(model, arguments(folder, **options), train_dataset=DATA)
    made.train()
    return made


@pytest.mark.parametrize("wrap", [lambda model: model, lora], ids=["full", "lora"])
def test_a_plain_checkpoint_goes_on_as_it_would_have(tmp_path, wrap):
    whole = stock(wrap(llama()), tmp_path, weight_decay=0.1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ro.ResilientOptimWarning)
        made, _ = resumed(wrap(llama()), tmp_path, ro.AdamW, migrate=False)
    torch.testing.assert_close(made.model.state_dict(), whole.model.state_dict(), atol=1e-6, rtol=0)


def test_a_plain_checkpoint_into_8_bits_with_added_tokens(tmp_path):
    stock(llama(), tmp_path)
    made, start = resumed(llama(seed=1, vocab_size=56), tmp_path)
    assert made.resume_report.counts()["resized"] == 2
    saved = ro.read_state(tmp_path / "checkpoint-4")["lm_head.weight"]["exp_avg"]
    assert (start.state["lm_head.weight"]["exp_avg"][:48] - saved).norm() < 0.05 * saved.norm()


def test_a_bitsandbytes_checkpoint(tmp_path):
    pytest.importorskip("bitsandbytes")
    whole = stock(llama(), tmp_path, optim="adamw_bnb_8bit")
    saved = torch.load(tmp_path / "checkpoint-4/optimizer.pt", weights_only=True)
    assert "torch.uint8" in repr(saved["state"][1])
    made, start = resumed(llama(seed=1), tmp_path, migrate=False)
    name = "model.layers.0.mlp.up_proj.weight"
    ours, theirs = (each.model.get_parameter(name) - start.weights[name] for each in (made, whole))
    assert (ours - theirs).norm() < 0.1 * theirs.norm()


@pytest.mark.parametrize("lost", ["optimizer.pt", "scheduler.pt"])
def test_a_plain_checkpoint_without_its_optimizer_is_an_error(tmp_path, lost):
    stock(llama(), tmp_path)
    (tmp_path / "checkpoint-6" / lost).unlink()
    with pytest.raises(ro.CorruptCheckpointError, match=f"checkpoint-6 has no .*{lost}"):
        trained(llama(), tmp_path, migrate=True, resume=True)
