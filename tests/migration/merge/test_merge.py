"""`merge`: unions keep every value, and averages follow each slot's meaning."""

import copy

import pytest
import torch

import resilient_optim as ro
from tests.cli.helpers import (
    distance,
    gradients_for,
    push,
    refusal,
    roptim,
    roptim_json,
    saved,
    tensors,
    trained,
)
from tests.support import Net, assert_same, shake, state_of, train


def stage(path, model, names, steps=2, **options):
    """Train some parameters of a copy of the model, with the rest frozen."""
    model = copy.deepcopy(model)
    for name, param in model.named_parameters():
        param.requires_grad_(name in names)
    optimizer = ro.Adam8bit([(name, model[name]) for name in names], **options)
    shake(model, optimizer, steps)
    ro.save(path, optimizer, model)
    return model


def test_a_union_of_adapters_takes_each_from_the_input_that_trained_it(tmp_path):
    base = tensors(base=(8, 32), left=(4, 32), right=(4, 32))
    one, other = stage(tmp_path / "a", base, ["left"]), stage(tmp_path / "b", base, ["right"], 5)
    assert (
        "steps 2, 5" in roptim("merge", tmp_path / "a", tmp_path / "b", "-o", tmp_path / "c").stdout
    )
    model = tensors(base=(8, 32), left=(4, 32), right=(4, 32))
    model["base"].requires_grad_(False)
    optimizer = ro.Adam8bit([(name, model[name]) for name in ("left", "right")])
    assert ro.load(tmp_path / "c", optimizer, model).step == 5
    assert_same(state_of(optimizer), saved(tmp_path / "a") | saved(tmp_path / "b"))
    assert_same(dict(model), {"base": base["base"], "left": one["left"], "right": other["right"]})


def test_groups_with_other_hyperparameters_stay_apart(tmp_path):
    stage(tmp_path / "a", tensors(x=(3,)), ["x"], lr=0.1)
    stage(tmp_path / "b", tensors(y=(3,)), ["y"], lr=0.2)
    stage(tmp_path / "c", tensors(z=(3,)), ["z"], lr=0.1)
    ro.merge([tmp_path / name for name in "abc"], tmp_path / "d")
    groups = ro.inspect(tmp_path / "d")["optimizers"]["optimizer"]["groups"]
    assert [(g["params"], g["options"]["lr"]) for g in groups] == [(["x", "z"], 0.1), (["y"], 0.2)]


@pytest.mark.parametrize(("rule", "winner"), [("first", "a"), ("newest", "b"), ("last", "c")])
def test_conflicts_are_listed_or_settled_by_the_rule(tmp_path, rule, winner):
    base = tensors(x=(4, 32), y=(3,))
    models = {
        n: stage(tmp_path / n, base, ["x", "y"], steps)
        for n, steps in zip("abc", (2, 5, 3), strict=True)
    }
    command = ["merge", *(tmp_path / name for name in "abc"), "-o", tmp_path / "d"]
    message = refusal(*command)
    assert "  x  has state in" in message and "  y  has state in" in message
    roptim(*command, "--on-conflict", rule)
    assert_same(saved(tmp_path / "d"), saved(tmp_path / winner))
    assert_same(dict(ro.read_weights(tmp_path / "d")), models[winner].state_dict())


def test_adapters_of_different_bases_are_a_conflict(tmp_path):
    stage(tmp_path / "a", tensors(base=(3,), left=(3,)), ["left"])
    stage(tmp_path / "b", tensors(base=(3,), right=(3,)), ["right"])
    assert "base  has different values" in refusal(
        "merge", tmp_path / "a", tmp_path / "b", "-o", tmp_path / "c"
    )


def test_prefixes_put_stages_side_by_side(tmp_path):
    stages = [trained(tmp_path / name, seed=seed)[0] for seed, name in enumerate("ab")]
    command = ["merge", tmp_path / "a", tmp_path / "b", "-o", tmp_path / "c", "--prefix", "0."]
    assert "2 prefixes" in refusal(*command, status=2)
    roptim(*command, "--prefix", "1.")
    model = torch.nn.Sequential(Net(), Net())
    ro.load(tmp_path / "c", optimizer := torch.optim.AdamW(model.parameters()), model)
    assert_same(model.state_dict(), torch.nn.Sequential(*stages).state_dict())
    assert_same(state_of(optimizer, model)["1.a.weight"], saved(tmp_path / "b")["a.weight"])


def branches(tmp_path, kind, steps, **options):
    base, result = tensors(w=(6, 32), frozen=(50,)), []
    for name, count in zip("abc", steps, strict=False):
        model = copy.deepcopy(base)
        gradients = {"w": gradients_for(model)["w"]}
        push(model, optimizer := kind(model, **options), gradients, count)
        ro.save(tmp_path / name, optimizer, model)
        result.append((model, gradients["w"], saved(tmp_path / name)["w"]))
    return result


def test_an_average_corrects_each_branch_for_its_own_bias(tmp_path):
    (one, g1, _), (other, g2, _) = branches(tmp_path, ro.AdamW, (3, 20), amsgrad=True)
    roptim(
        "merge",
        tmp_path / "a",
        tmp_path / "b",
        "-o",
        tmp_path / "m",
        "--mode",
        "average",
        "--weights",
        "7,3",
    )
    expected = {
        "step": torch.tensor(20.0),
        "exp_avg": (0.7 * g1 + 0.3 * g2) * (1 - 0.9**20),
        "exp_avg_sq": (0.7 * g1**2 + 0.3 * g2**2) * (1 - 0.999**20),
        "max_exp_avg_sq": torch.maximum(g1**2, g2**2) * (1 - 0.999**20),
    }
    torch.testing.assert_close(saved(tmp_path / "m")["w"], expected, rtol=1e-4, atol=1e-6)
    weights = ro.read_weights(tmp_path / "m")
    torch.testing.assert_close(weights["w"], 0.7 * one["w"].data + 0.3 * other["w"].data)
    assert_same(weights["frozen"], one["frozen"].data)


def test_rates_are_averaged_and_signs_are_voted_on(tmp_path):
    states = [s for *_, s in branches(tmp_path, ro.Automagic, (3, 4, 5), state_format="fp32")]
    ro.merge([tmp_path / name for name in "abc"], tmp_path / "m", mode="average")
    merged = saved(tmp_path / "m")["w"]
    torch.testing.assert_close(
        merged["lr_mask"], sum(s["lr_mask"] for s in states) / 3, rtol=1e-5, atol=0
    )
    assert_same(merged["last_polarity"], (sum(s["last_polarity"] for s in states) > 1).float())


def test_accumulators_take_the_maximum_of_the_inputs_that_count(tmp_path):
    states = [s for *_, s in branches(tmp_path, ro.SM3, (3, 4, 50))]
    ro.merge([tmp_path / name for name in "abc"], tmp_path / "m", mode="average", weights=[1, 2, 0])
    merged = saved(tmp_path / "m")["w"]
    assert_same(merged["accumulator_0"], torch.maximum(*(s["accumulator_0"] for s in states[:2])))
    assert merged["step"] == 4


def test_state_without_a_mean_comes_from_the_furthest_branch(tmp_path):
    states = [
        s for *_, s in branches(tmp_path, ro.MicroAdam, (3, 4), m=2, lr=1e-3, quant_block_size=32)
    ]
    result = ro.merge([tmp_path / "a", tmp_path / "b"], tmp_path / "m", mode="average")
    assert any("no mean" in note for note in result["notes"])
    assert_same(saved(tmp_path / "m")["w"], states[1])


def test_mixed_precisions_merge_in_fp32(tmp_path):
    trained(tmp_path / "a", seed=1)
    trained(tmp_path / "b", ro.Adam8bit, seed=2)
    command = ["merge", tmp_path / "a", tmp_path / "b", "--mode", "average", "-o"]
    assert roptim_json(*command, tmp_path / "m")["output"]["containers"] == ["fp32"]
    roptim(*command, tmp_path / "n", "--state", "8bit")
    a, b, exact, narrow = (saved(tmp_path / name)["a.weight"]["exp_avg"] for name in "abmn")
    torch.testing.assert_close(exact, (a + b) / 2)
    assert 0 < distance(narrow, exact) < 0.05
    ro.load(tmp_path / "m", optimizer := ro.Adam8bit(model := Net()), model)
    assert model.norm.num_batches_tracked == 10
    train(model, optimizer)


def test_mixed_optimizers_and_shapes_are_refused_with_the_list(tmp_path):
    stage(tmp_path / "a", tensors(x=(3,), y=(4,), z=(2,)), "xyz")
    stage(tmp_path / "b", tensors(x=(5,), y=(4, 2), extra=(2,)), ["x", "y", "extra"])
    trained(tmp_path / "lion", ro.Lion)
    command = ["merge", "-o", tmp_path / "m", "--mode", "average", tmp_path / "a"]
    message = refusal(*command, tmp_path / "b")
    for words in ("4 places", "x  is (3,)", "(4, 2) in", "z  is only in", "extra  is only in"):
        assert words in message
    assert "resilient_optim.Lion in" in refusal(*command, tmp_path / "lion")
    assert "two checkpoints" in refusal(*command, status=2)
    for weights in ("1", "1,-1", "0,0", "1,nan", "1,inf", "one,two"):
        refusal(*command, tmp_path / "a", "--weights", weights, status=2)
    assert not (tmp_path / "m").exists()
