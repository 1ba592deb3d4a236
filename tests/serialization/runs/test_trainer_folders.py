"""A Trainer's `output_dir` as a run, whether the stock Trainer or ours wrote it."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer

import resilient_optim as ro
from tests.cli.helpers import contents, refusal, roptim, roptim_json
from tests.integrations.jobs import DATA, arguments, llama, trained
from tests.support import assert_same

both = pytest.mark.parametrize("run", ["stock", "ours"], indirect=True)
stock = pytest.mark.parametrize("run", ["stock"], indirect=True)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    Trainer(llama(), arguments(folder / "stock", logging_steps=2), train_dataset=DATA).train()
    trained(llama(), arguments(folder / "ours", logging_steps=2))
    return folder


@pytest.fixture
def run(request, written, tmp_path):
    return shutil.copytree(written / request.param, tmp_path / "run")


def steps(run):
    return sorted(int(path.name.partition("-")[2]) for path in run.glob("checkpoint-*"))


def statuses(run, status=0):
    return [each["status"] for each in roptim_json("verify", run, status=status)["checkpoints"]]


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def state_file(run, step):
    return next((run / f"checkpoint-{step}").glob("optimizer*"))


def edit_state(run, **changes):
    file = run / "checkpoint-6/trainer_state.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@both
@pytest.mark.parametrize(
    "harm",
    [
        lambda run: flip(state_file(run, 2)),
        lambda run: state_file(run, 2).unlink(),
        lambda run: os.truncate(run / "checkpoint-2/model.safetensors", 5000),
        lambda run: os.truncate(run / "checkpoint-2/trainer_state.json", 50),
        lambda run: os.truncate(run / "checkpoint-2/training_args.bin", 50),
    ],
)
def test_verify_checks_every_file_of_every_step(run, harm):
    harm(run)
    assert statuses(run, status=1) == ["damaged", "ok", "ok"]
    assert statuses(run / "checkpoint-2", status=1) == ["damaged"]


@stock
def test_verify_finds_what_a_stock_checkpoint_lacks_and_what_is_not_finite(run):
    (run / "checkpoint-2/model.safetensors").unlink()
    (run / "checkpoint-4/scheduler.pt").unlink()
    state = torch.load(state_file(run, 6))
    state["state"][0]["exp_avg"][0, 0] = torch.nan
    torch.save(state, state_file(run, 6))
    assert statuses(run, status=1) == ["damaged", "damaged", "non-finite"]
    assert "model.embed_tokens.weight/exp_avg" in roptim("verify", run, status=1).stdout


@both
def test_inspect_lists_the_steps_with_their_logged_metrics(run):
    listed = roptim_json("inspect", run)["run"]
    logged = json.loads((run / "checkpoint-6/trainer_state.json").read_text())["log_history"]
    assert listed["newest"] == 6
    assert [c["metrics"]["loss"] for c in listed["checkpoints"]] == [e["loss"] for e in logged]


@both
def test_a_damaged_or_unfinished_step_is_passed_over(run, tmp_path):
    flip(state_file(run, 6))
    (run / "checkpoint-8").mkdir()
    for name in ("model.safetensors", "training_args.bin"):
        shutil.copy(run / "checkpoint-6" / name, run / "checkpoint-8")
    with pytest.warns(ro.ResilientOptimWarning, match="Skipped checkpoint-[68]"):
        ro.convert(run, tmp_path / "out")
    assert ro.inspect(tmp_path / "out")["step"] == 4
    roptim("prune", run, "--keep-last", 1)
    assert steps(run) == [4, 6, 8]


@both
def test_prune_removes_whole_folders_and_nothing_else(run, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/kept").write_text("kept")
    (run / "checkpoint-2/link").symlink_to(tmp_path / "elsewhere")
    (run / "notes.txt").write_text("kept")
    before = contents(run)
    roptim("prune", run, "--keep-last", 1, "--dry-run")
    assert contents(run) == before
    roptim("prune", run, "--keep-last", 1)
    assert sorted(os.listdir(run)) == ["checkpoint-6", "notes.txt"]
    assert contents(run).items() <= before.items()
    assert (tmp_path / "elsewhere/kept").exists()


@both
def test_prune_keeps_the_best(run):
    logged = json.loads((run / "checkpoint-6/trainer_state.json").read_text())["log_history"]
    highest = max(logged, key=lambda entry: entry["loss"])["step"]
    plan = roptim_json("prune", run, "--keep-best", 1, "--best-mode", "max", "--dry-run")
    assert {each["step"] for each in plan["steps"] if each["action"] == "keep"} == {highest, 6}
    edit_state(run, best_model_checkpoint="C:\\elsewhere\\checkpoint-2")
    roptim("prune", run, "--keep-last", 1)
    assert steps(run) == [2, 6]


@stock
def test_prune_keeps_what_a_second_start_wrote(run):
    for file in [*run.glob("checkpoint-2/*"), run / "checkpoint-4/config.json"]:
        os.utime(file, (file.stat().st_mtime + 3600,) * 2)
    roptim("prune", run, "--keep-last", 1)
    assert steps(run) == [2, 6]


@both
def test_without_their_state_old_steps_keep_their_models(run):
    roptim("prune", run, "--keep-optimizer-last", 1)
    assert statuses(run) == ["weights-only", "weights-only", "ok"]
    assert [path.parent.name for path in run.glob("*/optimizer*")] == ["checkpoint-6"]
    assert len(list(run.glob("*/model.safetensors"))) == 3


@stock
def test_a_run_that_saves_only_the_model(run, tmp_path):
    for file in [*run.glob("*/*.pt"), *run.glob("*/*.pth")]:
        file.unlink()
    roptim("prune", run, "--keep-last", 2)
    assert (steps(run), statuses(run)) == ([4, 6], ["weights-only"] * 2)
    assert roptim_json("inspect", run)["step"] == 6
    roptim("export", run, tmp_path / "model")
    exported, saved = (
        load_file(at / "model.safetensors") for at in (tmp_path / "model", run / "checkpoint-6")
    )
    assert_same(exported, saved)
    model = llama()
    for read in (ro.read_state, lambda url: ro.load(url, ro.AdamW(model), model)):
        with pytest.raises(ro.UnsupportedFormatError, match="only a model's weights"):
            read(run)


@both
def test_copy_takes_the_trainers_files_along(run, tmp_path):
    copy = tmp_path / "copy"
    flip(state_file(run, 2))
    assert "Step 2 was not copied" in refusal("copy", run, copy, "--all")
    shutil.rmtree(run / "checkpoint-2")
    assert list(contents(copy).values()) == list(contents(run).values())
    assert roptim_json("copy", run, copy, "--all") == []
    edit_state(run, epoch=9)
    assert "already exists" in refusal("copy", run, copy, "--all")
    assert len(roptim_json("copy", run, copy, "--all", "--overwrite")) == 1
    assert "lies in the input" in refusal("copy", run, run / "inner", "--all", status=2)
