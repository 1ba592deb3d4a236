"""The page of `inspect --html` on real architectures: its grid, metrics and gaps."""

import json
import math
import re
import shutil

import diffusers
import pytest
import torch
import transformers

import resilient_optim as ro
from resilient_optim.analysis.blocks import MOST_BLOCKS, MOST_KINDS, grid
from resilient_optim.analysis.plots import Point, line_plot
from tests.adapters import kinds
from tests.cli.helpers import TRAINER, roptim, tensors
from tests.support import shake


def modules(model):
    return [name.rpartition(".")[0] for name, _ in model.named_parameters()]


def places(names):
    found = grid(names)
    return {name: (found.blocks[i], found.kinds[j]) for name, (i, j) in found.cells.items()}


def llama(layers):
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_hidden_layers=layers)
    )


def page_of(location, tmp_path):
    summary = ro.inspect(location, html=tmp_path / "page.html", overwrite=True)
    return summary, (tmp_path / "page.html").read_text()


def figure(page, title):
    return next(part for part in page.split("<figcaption>") if part.startswith(title + "<"))


def test_each_module_of_a_unet_and_of_a_language_model_has_its_own_cell():
    with torch.device("meta"):
        unet, deep = modules(diffusers.UNet2DConditionModel()), modules(llama(30))
    for names, shape in ((unet, (49, 25)), (deep, (33, 10))):
        found = grid(names)
        assert (len(found.blocks), len(set(found.kinds))) == shape
        assert len(set(found.cells.values())) == len(set(names))
    query = "attentions.0.transformer_blocks.0.attn1.to_q"
    for block in ("down_blocks.1", "mid_block", "up_blocks.1"):
        assert places(unet)[f"{block}.{query}"] == (f"{block}.attentions.0", "attn1.to_q")
    assert places(deep)["model.layers.17.mlp.up_proj"] == ("model.layers.17", "mlp.up_proj")
    flattened = grid("unet_" + name.replace(".", "_") for name in unet if ".attn" in name)
    assert (len(flattened.blocks), len(flattened.kinds)) == (16, 8)


def test_experts_share_a_cell_and_no_grid_is_huge():
    experts = [f"layers.{i}.experts.{j}.up" for i in range(12) for j in range(8)]
    assert set(places(experts).values()) == {(f"layers.{i}", "experts.*.up") for i in range(12)}
    found = grid(f"layers.{i}.kind{i}" for i in range(1000))
    assert len(found.blocks) <= MOST_BLOCKS and len(found.kinds) == MOST_KINDS + 1
    assert found.blocks[-1] == "layers.992 to layers.999" and len(found.cells) == 1000


@pytest.mark.filterwarnings("ignore::resilient_optim.ResilientOptimWarning")
def test_a_cell_pools_its_tensors_and_marks_broken_ones(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(9, 4), torch.nn.Linear(4, 4))
    shake(model, optimizer := torch.optim.AdamW(model.parameters(), betas=(0.0, 0.0)))
    optimizer.state[model[1].bias]["exp_avg"][0] = math.nan
    ro.save(tmp_path / "a", optimizer, model)
    squares = torch.cat([optimizer.state[p]["exp_avg_sq"].flatten() for p in model[0].parameters()])
    drawn = figure(page_of(tmp_path / "a", tmp_path)[1], "Gradient (RMS)")
    assert f'"0.weight and 1 more: {squares.mean().sqrt():.3g}"' in drawn
    assert '"1.weight and 1 more: not finite">!' in drawn


def test_metrics_of_every_step_of_the_current_history(tmp_path):
    model = tensors(w=(4, 4))
    shake(model, optimizer := torch.optim.AdamW(model.parameters()))
    with ro.CheckpointManager(tmp_path / "run", optimizer, model) as run:
        for step in range(1, 17):
            run.save(step, {"loss": math.nan if step == 3 else 1 / step, "<b>": -step})
        run.resume(13)
        run.save(14, {"loss": 0.5, "once": 7})
    summary, page = page_of(tmp_path / "run", tmp_path)
    assert [step for step, _ in summary["metrics"]["loss"]] == list(range(1, 15))
    assert figure(page, "loss").count("<circle") == 13
    for text in ("at step 14: 0.5<", "not finite at step 3", "once is 7 at step 14"):
        assert text in page
    assert "at step 13: -13<" in figure(page, "&lt;b&gt;")


def test_a_trainers_log_is_drawn_or_said_to_be_unreadable(tmp_path):
    state = shutil.copytree(TRAINER, tmp_path / "checkpoint") / "trainer_state.json"
    log = [{"step": step, "loss": 3.0 - step} for step in (1, 2, 3)]
    state.write_text(json.dumps(json.loads(state.read_text()) | {"log_history": log}))
    for location in (state.parent, state.parent / "optimizer.pt"):
        assert "at step 2: 1<" in figure(page_of(location, tmp_path)[1], "loss")
    shutil.copytree(state.parent, tmp_path / "output" / "checkpoint-4")
    shutil.copytree(state.parent, tmp_path / "output" / "checkpoint-8")
    summary, page = page_of(tmp_path / "output", tmp_path)
    assert [saved["step"] for saved in summary["history"]] == [4, 8] and "at step 2: 1<" in page
    state.write_text(json.dumps({"log_history": [1]}))
    assert "log cannot be read" in page_of(state.parent, tmp_path)[1]


@pytest.mark.parametrize("kind", ["lora", "rslora", "dora", "experts", "tokens", "copy", "lokr"])
def test_an_adapters_change_is_what_peft_merges(tmp_path, kind):
    ro.save(tmp_path / "a", kinds.trained(model := kinds.PEFT[kind]()), model)
    summary, page = page_of(tmp_path / "a", tmp_path)
    before, after = kinds.base().state_dict(), model.merge_and_unload().state_dict()
    changes = {name: after[name] - base for name, base in before.items()}
    found = summary["stats"]["adapters"]
    assert found.keys() == {name for name, change in changes.items() if change.any()}
    for name, adapter in found.items():
        rms, ratio = (
            changes[name].square().mean().sqrt(),
            changes[name].norm() / before[name].norm(),
        )
        assert adapter["change_rms"] == pytest.approx(float(rms), rel=1e-4)
        assert adapter["change_to_weight"] == pytest.approx(float(ratio), rel=1e-4)
    assert f'wide.weight: {found["wide.weight"]["change_to_weight"]:.3g}"' in page
    assert "wide" in {param["module"] for param in summary["stats"]["params"].values()}


def test_an_adapter_without_its_base_or_its_values_says_so(tmp_path):
    optimizer = kinds.trained(model := kinds.lora())
    trained = {name for name, param in model.named_parameters() if param.requires_grad}
    for weights, said in ((trained, "base weight is not saved"), (False, "without its values")):
        ro.save(tmp_path / "a", optimizer, model, weights=weights, overwrite=True)
        printed = roptim("inspect", tmp_path / "a", "--stats").stdout
        assert re.search(f"change/weight for 4 of 4 adapters: .*{said}", printed)


def test_a_long_line_keeps_its_spike_and_any_values_can_be_drawn():
    points = [Point(step, 9.0 if step == 54321 else 1.0) for step in range(100_000)]
    (path,) = re.findall(r'points="(.*?)"', line_plot("loss", {"loss": points}))
    assert len(path.split()) <= 600 and len({xy.split(",")[1] for xy in path.split()}) == 2
    for values in ([0, 0], [5, 5], [-1e299, 1e299], [5e-324, 1e299], [1, 1 + 1e-15], [0, 5e-324]):
        drawn = line_plot("x", {"x": [Point(*pair) for pair in enumerate(values)]})
        heights = list(map(float, re.findall(r'cy="(.*?)"', drawn)))
        assert len(heights) == 2 and all(0 <= height <= 200 for height in heights)


@pytest.mark.parametrize(
    ("build", "weights", "columns", "reason"),
    [
        (ro.Lion, True, "gradient", "keeps no second moment"),
        (ro.AdamW, False, "update/weight", "the weights are not saved"),
        (torch.optim.Adafactor, True, "update, update/weight", "does not follow"),
        (ro.MicroAdam, True, "gradient, update, update/weight", "declares no moments"),
    ],
)
def test_a_column_that_cannot_be_worked_out_is_named(tmp_path, build, weights, columns, reason):
    model = tensors(w=(8, 32))
    shake(model, optimizer := build(model.parameters()))
    ro.save(tmp_path / "a", optimizer, model, weights=weights)
    printed = roptim("inspect", tmp_path / "a", "--stats").stdout
    for text in (printed, page_of(tmp_path / "a", tmp_path)[1]):
        assert f" {columns} could not be worked out" in text and reason in text
        assert "no problems found" not in text


def test_no_problems_are_found_only_where_all_was_checked(tmp_path):
    optimizer = ro.AdamW(model := tensors(w=(8, 32)))
    ro.save(tmp_path / "a", optimizer, model)
    assert "nothing was checked" in page_of(tmp_path / "a", tmp_path)[1]
    shake(model, optimizer)
    optimizer.param_groups[0]["lr"] = 0.0  # as at the end of a schedule
    ro.save(tmp_path / "b", optimizer, model)
    page = page_of(tmp_path / "b", tmp_path)[1]
    assert "no problems found" in page and "No value is above 0" in page
