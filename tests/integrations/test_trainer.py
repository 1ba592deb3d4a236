"""The Transformers Trainer: its optimizer, its checkpoints, and resuming them exactly."""

import json
import shutil
import warnings
from functools import partial

import pytest
import torch
from click.testing import CliRunner
from transformers import (
    AutoModelForCausalLM,
    EarlyStoppingCallback,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainerCallback,
)

import resilient_optim as ro
from resilient_optim.cli import main
from resilient_optim.integrations.transformers import ResilientTrainer, ResilientTrainerMixin
from tests.integrations.jobs import (
    DATA,
    NAMES,
    arguments,
    assert_same_run,
    llama,
    mixtral,
    trained,
    trainer,
)
from tests.support import assert_same, python


def folders(path):
    return sorted(each.name for each in path.iterdir() if each.is_dir())


@pytest.mark.parametrize("name", NAMES)
def test_every_optimizer_resumes_bit_for_bit(tmp_path, name):
    options = {"rank": 8} if name in ("Trion", "DCTAdamW") else {}
    optimizer = partial(getattr(ro, name), backend="torch", **options)
    args = partial(arguments, weight_decay=0.1 * (name != "SM3"), save_steps=3)
    args = partial(args, lr_scheduler_type="constant" if name == "Automagic" else "cosine")
    whole = trained(llama(), args(tmp_path / "a"), optimizer)
    checkpoint = tmp_path / "a" / "checkpoint-3"
    with warnings.catch_warnings():
        warnings.simplefilter("error", ro.ResilientOptimWarning)
        resumed = trained(llama(seed=1), args(tmp_path / "b"), optimizer, resume=checkpoint)
    assert_same_run(resumed, whole)
    assert resumed.resume_report.counts() == {"kept": 12}
    assert not torch.equal(whole.model.lm_head.weight, llama().lm_head.weight)
    assert set(ro.read_state(checkpoint)) == set(dict(whole.model.named_parameters()))


@pytest.mark.parametrize(
    "options",
    [{"save_steps": 5}, {"gradient_accumulation_steps": 2}, {"bf16": True}],
    ids=["at the end of an epoch", "accumulating", "bf16"],
)
def test_other_settings_resume_bit_for_bit(tmp_path, options):
    whole = trained(llama(), arguments(tmp_path, **options))
    shutil.rmtree(tmp_path / "checkpoint-6")
    resumed = trained(llama(seed=1), arguments(tmp_path, **options), resume=True)
    assert resumed.resume_report.step == options.get("save_steps", 4)
    assert_same_run(resumed, whole)


def test_a_gradient_scaler_is_resumed(tmp_path):
    def run(resume):
        made = trainer(llama(), tmp_path)
        # Accelerate makes one itself only where there is a GPU.
        made.accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=3)
        made.train(resume)
        return made.accelerator.scaler.get_scale()

    assert run(None) == run(tmp_path / "checkpoint-4") == 4 * 65536


def test_weights_that_transformers_saves_under_other_names(tmp_path):
    whole = trained(mixtral(), tmp_path / "a")
    assert_same_run(trained(mixtral(), tmp_path / "b", resume=tmp_path / "a/checkpoint-4"), whole)


def test_adamw_trains_as_the_trainers_own(tmp_path):
    options = {"weight_decay": 0.3, "adam_beta2": 0.9, "adam_epsilon": 1e-4, "save_strategy": "no"}
    args = arguments(tmp_path, optim="adamw_torch", **options)
    stock = Trainer(llama(), args, train_dataset=DATA)
    stock.train()
    ours = trained(llama(), args, ro.AdamW)
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), atol=1e-6, rtol=0)


def test_groups(tmp_path):
    args = arguments(tmp_path, weight_decay=0.1)
    model = llama(num_key_value_heads=2)
    model.model.embed_tokens.requires_grad_(False)
    groups = trainer(model, args, partial(ro.Trion, aux_lr=5e-4)).create_optimizer().param_groups
    found = [(g["use_muon"], g["lr"], g["weight_decay"], len(g["params"])) for g in groups]
    assert found == [(True, 1e-3, 0.1, 7), (False, 5e-4, 0.1, 1), (False, 5e-4, 0.0, 3)]

    made = trainer(model, args, None, optimizer_cls_and_kwargs=(ro.AdamMini, {"lr": 0.5}))
    group = made.create_optimizer().param_groups[0]
    assert (group["lr"], group["dim"], group["n_heads"], group["n_kv_heads"]) == (0.5, 64, 4, 2)
    assert trainer(model, args, ro.Lion).create_optimizer().defaults["betas"] == (0.9, 0.99)
    assert trainer(model, args, torch.optim.SGD).create_optimizer().defaults["lr"] == 1e-3


def test_a_subclass_with_the_trainers_own_optimizer(tmp_path):
    class Mine(ResilientTrainerMixin, Seq2SeqTrainer):
        pass

    def run(seed, resume):
        args = Seq2SeqTrainingArguments(str(tmp_path), max_steps=4, save_steps=2, use_cpu=True)
        made = Mine(model=llama(seed), args=args, train_dataset=DATA)
        made.train(resume_from_checkpoint=resume)
        return made

    whole = run(0, None)
    assert_same_run(run(1, str(tmp_path / "checkpoint-2")), whole)
    assert ro.inspect(tmp_path / "checkpoint-4")["step"] == 4


def test_a_built_optimizer_in_the_stock_trainer(tmp_path):
    def run(seed, resume):
        model = llama(seed)
        optimizers = ro.Adam8bit(model, lr=1e-3), None
        made = Trainer(model, arguments(tmp_path), train_dataset=DATA, optimizers=optimizers)
        made.train(resume)
        return made

    whole = run(0, None)
    assert_same_run(run(1, str(tmp_path / "checkpoint-2")), whole)


def test_roptim_and_from_pretrained_read_the_folders(tmp_path):
    made = trained(llama(), tmp_path)
    for location, step in ((tmp_path / "checkpoint-2", 2), (tmp_path, 6)):
        result = CliRunner().invoke(main, ["inspect", str(location), "--json"])
        assert result.exit_code == 0, result.output
        assert json.loads(result.stdout)["step"] == step
    assert CliRunner().invoke(main, ["verify", str(tmp_path / "checkpoint-6")]).exit_code == 0
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-6")
    assert_same(loaded.state_dict(), made.model.state_dict())


def test_what_roptim_makes_of_a_checkpoint_resumes(tmp_path):
    whole = trained(llama(), tmp_path / "a")
    ro.copy(tmp_path / "a/checkpoint-4", tmp_path / "copy")
    assert_same_run(trained(llama(seed=1), tmp_path / "b", resume=tmp_path / "copy"), whole)
    ro.convert(tmp_path / "a/checkpoint-4", tmp_path / "wide", state="fp32")
    assert trained(llama(), tmp_path / "c", resume=tmp_path / "wide").resume_report.step == 4


class Scores(TrainerCallback):
    """Makes step 2 the best, and keeps its weights."""

    def on_evaluate(self, args, state, control, metrics, model, **others):
        metrics["eval_loss"] = abs(state.global_step - 2)
        if state.global_step == 2:
            self.best = {name: tensor.clone() for name, tensor in model.state_dict().items()}


def with_best(folder, *callbacks, **options):
    args = arguments(
        folder, eval_strategy="steps", eval_steps=2, load_best_model_at_end=True, **options
    )
    return {"args": args, "eval_dataset": DATA[:2], "callbacks": list(callbacks)}


def test_rotation_and_the_best_model(tmp_path):
    scores = Scores()
    made = trained(llama(), **with_best(tmp_path, scores, max_steps=8, save_total_limit=2))
    assert folders(tmp_path) == ["checkpoint-2", "checkpoint-8"]
    assert_same(made.model.state_dict(), scores.best)


def test_a_callbacks_state_is_resumed(tmp_path):
    def run(resume):
        options = {"max_steps": 20, "restore_callback_states_from_checkpoint": True}
        stopping = with_best(tmp_path, Scores(), EarlyStoppingCallback(2), **options)
        return trained(llama(), **stopping, resume=resume).state.global_step

    assert run(None) == run(tmp_path / "checkpoint-4") == 6


def test_the_best_of_another_shape_is_not_loaded(tmp_path):
    trained(llama(), **with_best(tmp_path, Scores(), max_steps=4))
    with pytest.warns(ro.ResilientOptimWarning, match="best checkpoint so far, of step 2"):
        made = trained(
            llama(vocab_size=50), **with_best(tmp_path, Scores()), migrate=True, resume=True
        )
    assert made.state.best_global_step == 6


def test_a_kill_at_any_point_of_a_save_keeps_the_run(tmp_path):
    steps = {"config.json": 2, "optimizer-": 2, "manifest.json.": 2, "trainer_state.json": 4}
    python("-m", "tests.integrations.jobs", tmp_path, *steps)
    whole = trained(llama(), tmp_path / "whole")
    for at, step in steps.items():
        args = arguments(tmp_path / at, save_total_limit=1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            resumed = trained(llama(seed=1), args, resume=True)
        assert resumed.resume_report.step == step
        assert any("cut short" in str(each.message) for each in caught) == (step == 2)
        assert_same_run(resumed, whole)
        assert folders(tmp_path / at) == ["checkpoint-6"] + ["skipped-checkpoint-4"] * (step == 2)


def test_a_diverged_checkpoint_is_passed_over(tmp_path):
    class Diverge(TrainerCallback):
        def on_step_end(self, args, state, control, model, **others):
            if state.global_step == 5:
                model.lm_head.weight.data[0] = torch.nan

    trained(llama(), tmp_path, callbacks=[Diverge()])
    with pytest.warns(ro.ResilientOptimWarning, match="checkpoint-6. It has non-finite"):
        assert trained(llama(), tmp_path, resume=True).model.lm_head.weight.isfinite().all()


@pytest.mark.parametrize("lost", ["optimizer-*.safetensors", "manifest.json"])
def test_a_missing_optimizer_file_is_an_error(tmp_path, lost):
    trained(llama(), tmp_path)
    next((tmp_path / "checkpoint-6").glob(lost)).unlink()
    made = trainer(llama(seed=1), tmp_path)
    with pytest.raises(ro.CorruptCheckpointError, match="is missing|has no optimizer state"):
        made.train(True)
    assert_same(made.model.state_dict(), llama(seed=1).state_dict())
    assert made.train(tmp_path / "checkpoint-4").global_step == 6


def test_nothing_to_resume(tmp_path):
    made = trainer(llama(), tmp_path)
    assert made.last_checkpoint() is None
    for location in (True, tmp_path, tmp_path / "checkpoint-9"):
        with pytest.raises(ro.CheckpointNotFoundError, match="no finished checkpoint"):
            made.train(location)


def test_bad_arguments(tmp_path):
    model = llama()
    built = ro.AdamW(model)
    with pytest.raises(ro.InvalidArgumentError, match="already built"):
        trainer(model, tmp_path, built)
    with pytest.raises(ro.InvalidArgumentError, match="only one of"):
        trainer(model, tmp_path, ro.AdamW, optimizers=(built, None))
    with pytest.raises(ro.InvalidArgumentError, match="SM3 has no weight decay"):
        trained(model, arguments(tmp_path, weight_decay=0.1), ro.SM3)
    with pytest.raises(ro.InvalidArgumentError, match="save_only_model"):
        ResilientTrainer(
            model, arguments(tmp_path, save_only_model=True), checkpoint_url="memory://a"
        )


def test_the_package_imports_no_trainer():
    python(
        "-c",
        "import sys, resilient_optim as ro, resilient_optim.integrations\n"
        "[getattr(ro, name) for name in ro.__all__]\n"
        "assert not {'transformers', 'accelerate', 'lightning', 'peft'} & set(sys.modules)",
    )


def test_a_folder_that_a_stock_trainer_wrote_into_later_is_refused(tmp_path):
    trained(llama(), arguments(tmp_path, max_steps=2))
    assert ro.verify(tmp_path)["ok"]
    Trainer(llama(1), arguments(tmp_path, max_steps=2), train_dataset=DATA).train()
    with pytest.raises(ro.CorruptCheckpointError, match="two runs"):
        trained(llama(), tmp_path, resume=True)


@pytest.mark.filterwarnings("error::resilient_optim.ResilientOptimWarning")
def test_a_finished_run_is_lengthened(tmp_path):
    def rates(name, steps, **options):
        args = arguments(tmp_path / name, max_steps=steps, logging_steps=1)
        history = trained(llama(), args, **options).state.log_history
        return [entry["learning_rate"] for entry in history if "learning_rate" in entry]

    rates("short", 2)
    longer = rates("on", 4, resume=tmp_path / "short/checkpoint-2", hyperparameters="current")
    assert longer[2:] == rates("whole", 4)[2:] == [5e-4, 2.5e-4]


def test_fsdp_names_the_accelerate_that_it_needs(tmp_path, monkeypatch):
    monkeypatch.delattr("accelerate.Accelerator.is_fsdp2", raising=False)
    args = arguments(tmp_path)
    args.fsdp = ["full_shard"]
    with pytest.raises(ro.InvalidArgumentError, match="Accelerate 1.6 or later"):
        trained(llama(), args)
