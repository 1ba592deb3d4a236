"""`inspect --stats`, its page, and `diff`: each planted fault is found, and nothing else."""

import copy
import json
import os
import re
import shutil
import subprocess

import pytest
import torch

import resilient_optim as ro
from tests.cli.helpers import (
    TRAINER,
    gradients_for,
    push,
    refusal,
    roptim,
    roptim_json,
    tensors,
    trained,
)
from tests.support import Net, python, shake, train

MARKUP = "[bold red]\x1b[2J</title></svg><img src=x><script>alert(1)</script>"


def findings(path, status):
    found = roptim_json("inspect", path, "--stats", status=status)["stats"]["findings"]
    return {(f["kind"], f["param"]) for f in found}


@pytest.mark.parametrize(
    ("slot", "value", "kinds", "status"),
    [
        ("exp_avg", 0.01, [], 0),
        ("exp_avg", float("nan"), ["non-finite"], 1),
        ("exp_avg_sq", float("inf"), ["non-finite"], 1),
        ("exp_avg_sq", -1e-3, ["negative"], 1),
        ("exp_avg_sq", 0.0, ["dead"], 1),
        ("exp_avg_sq", 1e-12, ["large-update"], 0),
        ("exp_avg_sq", 5e3, ["outlier"], 0),
        ("step", 3.0, ["uneven-steps"], 0),
    ],
)
@pytest.mark.filterwarnings("ignore::resilient_optim.ResilientOptimWarning")
def test_a_planted_fault_is_found(tmp_path, slot, value, kinds, status):
    model = tensors(x=(40, 32), y=(40, 32), z=(9,))
    shake(model, optimizer := torch.optim.AdamW(model.parameters()), 10)
    optimizer.state[model["y"]][slot].view(-1)[0] = value
    ro.save(tmp_path / "a", optimizer, model)
    assert findings(tmp_path / "a", status) == {(kind, "y") for kind in kinds}
    roptim("inspect", tmp_path / "a", "--stats", "--html", tmp_path / "a.html", status=status)


def test_unseen_rows_saturated_codes_and_stuck_rates(tmp_path):
    model = tensors(unseen=(8, 32), saturated=(8, 64))
    gradients = gradients_for(model)
    gradients["unseen"][0] = 0
    gradients["saturated"][:, 0] = 1e8
    push(model, optimizer := ro.Adam8bit(model), gradients)
    ro.save(tmp_path / "a", optimizer, model)
    assert findings(tmp_path / "a", 0) == {("unused", "unseen"), ("saturated", "saturated")}

    model = tensors(w=(8, 32))
    optimizer = ro.Automagic(model, lr=1e-4, max_lr=2e-4, lr_bump=1e-5)
    for steps, expected in ((2, set()), (20, {("stuck", "w")})):
        push(model, optimizer, {"w": torch.ones(8, 32)}, steps)
        ro.save(tmp_path / "b", optimizer, model, overwrite=True)
        assert findings(tmp_path / "b", 0) == expected


@pytest.mark.parametrize(
    "build",
    [
        lambda model: ro.Adam8bit(model, lr=0.01),
        lambda model: ro.AdamMini(model, lr=0.01),
        lambda model: ro.Lion(model, lr=0.01),
        lambda model: ro.Automagic(model, lr=1e-3, max_lr=1.0, beta2=0.5, clip_threshold=100.0),
        lambda model: torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5),
    ],
)
def test_the_predicted_update_is_the_next_one(tmp_path, build):
    model = tensors(mlp=(8, 32))
    gradients = {"mlp": torch.outer(torch.rand(8) + 0.5, torch.randn(32))}
    push(model, optimizer := build(model), gradients, 12)
    ro.save(tmp_path / "a", optimizer, model)
    stats = ro.inspect(tmp_path / "a", stats=True)["stats"]["params"]["mlp"]
    before = model["mlp"].detach().clone()
    push(model, optimizer, gradients)
    size = float((model["mlp"].detach() - before).square().mean().sqrt())
    assert stats["update_rms"] == pytest.approx(size, rel=0.03)
    assert stats["update_to_weight"] == pytest.approx(
        size / float(before.square().mean().sqrt()), rel=0.03
    )


def test_statistics_of_a_tensor_that_takes_several_chunks(tmp_path):
    model = tensors(w=(1100, 1000), other=(3,))
    shake(model, optimizer := torch.optim.AdamW(model.parameters()), 1)
    ro.save(tmp_path / "a", optimizer, model)
    params = ro.inspect(tmp_path / "a", stats=True, param="w")["stats"]["params"]
    assert list(params) == ["w"]
    values, found = optimizer.state[model["w"]]["exp_avg"].double(), params["w"]["slots"]["exp_avg"]
    expected = (values.min(), values.max(), values.mean(), values.square().mean().sqrt())
    assert [found[k] for k in ("min", "max", "mean", "rms")] == pytest.approx(
        list(map(float, expected))
    )


@pytest.fixture
def run(tmp_path):
    layers = [tensors(mlp=(8, 32), **{MARKUP: (4,)}) for _ in range(3)]
    model = torch.nn.ModuleDict(
        {"embed": tensors(weight=(8, 32)), "layers": torch.nn.ModuleList(layers)}
    )
    optimizer = ro.Adam8bit(model)
    with ro.CheckpointManager(tmp_path / "run", optimizer, model) as manager:
        for step in (2, 4, 6):
            shake(model, optimizer)
            manager.save(step)
    return tmp_path / "run"


def test_a_run_shows_its_steps_and_its_newest_checkpoint(run):
    summary = roptim_json("inspect", run)
    assert [saved["step"] for saved in summary["run"]["checkpoints"]] == [2, 4, 6]
    assert summary["step"] == 6
    assert "run" not in roptim_json("inspect", run / "step-4")
    for manifest in run.glob("*/manifest.json"):
        manifest.write_text("{")
    assert roptim("inspect", run, status=1).stdout.count(" damaged\n") == 3


def test_plain_inspect_imports_neither_torch_nor_rich(run):
    code = (
        "import sys; from resilient_optim.cli import main; "
        "main(sys.argv[1:], standalone_mode=False); "
        "print('loaded:', *sorted({'torch', 'rich', 'numpy'} & set(sys.modules)))"
    )
    assert python("-c", code, "inspect", run).endswith("loaded:\n")


def test_markup_in_a_name_stays_text(run, tmp_path):
    steps = run / "step-2", run / "step-4"
    for text in (
        roptim("inspect", run, "--stats").stdout,
        roptim("diff", *steps, status=1).stdout,
        refusal("merge", *steps, "-o", tmp_path / "m"),
    ):
        assert "[bold red]\\x1b[2J</title>" in text


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_in_a_real_browser(run, tmp_path):
    page = tmp_path / "page.html"
    roptim("inspect", run, "--html", page)
    assert "--overwrite" in refusal("inspect", run, "--html", page)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags, "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    tags = re.findall(r"<([a-z][a-z0-9]*)", dom)
    assert not {"script", "img", "link", "iframe"} & set(tags)
    assert "&lt;script&gt;alert(1)" in dom and "url(" not in dom
    # Four measures: seven tensors in a heat map, and three lines over three steps.
    cells = dom.count('<td style="background:')
    assert (tags.count("figure"), cells, tags.count("circle")) == (8, 4 * 7, 4 * 3 * 3)


def test_diff_of_equal_and_nearly_equal_checkpoints(tmp_path):
    roptim("convert", TRAINER, tmp_path / "a")
    assert "No differences" in roptim("diff", TRAINER, tmp_path / "a").stdout
    roptim("convert", TRAINER, tmp_path / "b", "--state", "8bit")
    result = roptim_json("diff", TRAINER, tmp_path / "b", status=1)
    assert result["containers"] and result["values"] and not result["weights"]
    roptim("diff", TRAINER, tmp_path / "b", "--tolerance", "0.05")
    roptim("diff", TRAINER, tmp_path / "b", "--tolerance", "0.001", status=1)
    roptim("diff", TRAINER, tmp_path / "b", "--param", "*norm*")


@pytest.mark.filterwarnings("ignore::resilient_optim.ResilientOptimWarning")
def test_diff_finds_one_value_and_one_option(tmp_path):
    model, optimizer = trained(tmp_path / "a")
    before = copy.deepcopy(optimizer.state[model.b.weight]["exp_avg"])
    optimizer.state[model.b.weight]["exp_avg"][3, 4] += 0.5
    optimizer.param_groups[0]["lr"] = 0.02
    model.c.bias.data[0] = float("nan")
    ro.save(tmp_path / "b", optimizer, model)
    result = roptim_json("diff", tmp_path / "a", tmp_path / "b", status=1)
    gap = {"relative": pytest.approx(0.5 / float(before.norm())), "largest": pytest.approx(0.5)}
    assert result["values"] == [{"name": "b.weight/exp_avg", **gap}]
    assert result["weights"] == [{"name": "c.bias", "relative": None, "largest": None}]
    assert [(c["name"], c["a"], c["b"]) for c in result["hyperparameters"]] == [("lr", 1e-3, 0.02)]
    assert ro.diff(tmp_path / "b", tmp_path / "b")["same"]


@pytest.mark.parametrize(
    ("a", "b", "shown"),
    [
        ("x" * 200 + "A" + "y" * 99, "x" * 200 + "B" + "y" * 99, r"xAy+\.\.\. -> \.\.\.x+By.* 201"),
        ("x" * 200, "x" * 200 + "tail", r"x -> \.\.\.x+tail"),
        ([*range(99), 1], [*range(99), 2], r"e\[99\] +1 -> 2"),
        ([0] * 99, [0] * 100, r"e \(length\) +99 -> 100"),
        ([0] * 99, [1] * 99, "differs in 93 more places"),
        (*(json.dumps({"a": "x" * 99, "b": [{"c": c}]}) for c in (1, 2)), r"e\.b +.*1.* -> .*2"),
        (*(json.dumps({"a": "x" * 99, "b": 1}, indent=i) for i in (1, 2)), r'n "a".*n  "a"'),
        (1, "1", "1 -> '1'"),
    ],
    ids=["text", "longer text", "list", "longer list", "everywhere", "JSON", "spacing", "type"],
)
def test_diff_shows_where_long_values_differ(tmp_path, a, b, shown):
    optimizer = torch.optim.SGD((model := tensors(w=(2,))).parameters())
    for name, value in (("a", a), ("b", b)):
        ro.save(tmp_path / name, optimizer, model, extras={"e": value})
    assert re.search(shown, roptim("diff", tmp_path / "a", tmp_path / "b", status=1).stdout)


def test_diff_of_names_shapes_and_optimizers(tmp_path):
    trained(tmp_path / "a")
    model = Net("abd", vocabulary=24)
    train(model, optimizer := ro.Lion(model))
    ro.save(tmp_path / "b", optimizer, model)
    result = ro.diff(tmp_path / "a", tmp_path / "b")
    assert (result["only_in_a"], result["only_in_b"]) == (
        ["c.weight", "c.bias"],
        ["d.weight", "d.bias"],
    )
    assert result["shapes"] == [{"name": "embed.weight", "a": [20, 32], "b": [24, 32]}]
    assert [entry["name"] for entry in result["checkpoint"]] == ["step", "optimizer"]
    assert "[20, 32] -> [24, 32]" in roptim("diff", tmp_path / "a", tmp_path / "b", status=1).stdout
