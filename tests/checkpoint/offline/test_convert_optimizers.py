"""Conversion between optimizers, offline and in `load`.

Under a constant gradient every average is known in closed form, so converted state must be what
the target would have reached on its own.
"""

import copy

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
    saved,
    tensors,
    trained,
)
from tests.support import Net, assert_same, state_of, train

SHAPES = {"q_proj": (32, 32), "mlp": (8, 4, 3, 3), "bias": (5,), "norm": (6,), "gain": ()}
HEADS = {"dim": 32, "n_heads": 4}
CASES = [
    ("AdamW", {"betas": (0.8, 0.9)}),
    ("Lion", {}),
    ("Automagic", {"beta2": 0.95}),
    ("AdamMini", HEADS),
    ("AdamMini", {**HEADS, "overrides": {"q_proj": "column", "mlp": 48}}),
]


def compared(state):
    skipped = ("lr_mask",)
    return {n: {k: v for k, v in slots.items() if k not in skipped} for n, slots in state.items()}


@pytest.mark.filterwarnings("ignore::resilient_optim.ResilientOptimWarning")
@pytest.mark.parametrize(
    ("name", "options", "offline"),
    [
        (*case, offline)
        for case in CASES
        for offline in (True, False)
        if offline or case[0] != "AdamW"
    ],
)
def test_converted_state_is_what_the_target_would_have_reached(tmp_path, name, options, offline):
    model = tensors(**SHAPES)
    gradients = gradients_for(model)
    native = getattr(ro, name)(twin := copy.deepcopy(model), **options)
    push(twin, native, gradients, 7)
    push(model, adam := torch.optim.AdamW(model.named_parameters()), gradients, 7)
    ro.save(path := tmp_path / "a", adam, model)

    target = getattr(ro, name)(model, **options)
    if offline:
        ro.convert(path, tmp_path / "b", optimizer=name, options=options)
        ro.load(tmp_path / "b", target, model)
    else:
        report = ro.load(path, target, model, migrate=True)
        assert report.entries["q_proj"].action == "converted"
    expected = compared(state_of(native))
    torch.testing.assert_close(compared(state_of(target)), expected, rtol=1e-4, atol=1e-7)
    push(model, target, gradients)


@pytest.mark.parametrize(("name", "options"), CASES[2:])
def test_the_way_back_to_adam(tmp_path, name, options):
    model = tensors(**SHAPES)
    # Of one size throughout, so that no block or factor loses anything.
    gradients = {n: 0.3 * g.sign() for n, g in gradients_for(model).items()}
    push(model, source := getattr(ro, name)(model, **options), gradients, 7)
    ro.save(tmp_path / "a", source, model)
    result = ro.convert(tmp_path / "a", tmp_path / "b", optimizer="AdamW")
    assert ("exp_avg reset" in result["slots"]) == (name == "Automagic")
    assert any("exp_avg_sq approximated" in remark for remark in result["slots"])
    for key, slots in saved(tmp_path / "b").items():
        kept = (1 - 0.9**7) * (name == "AdamMini")
        torch.testing.assert_close(slots["exp_avg"], gradients[key] * kept)
        second = gradients[key] ** 2 * (1 - 0.999**7)
        torch.testing.assert_close(slots["exp_avg_sq"], second, rtol=1e-4, atol=0)


def test_adamw_and_adam8bit_keep_their_hyperparameters_both_ways(tmp_path):
    trained(
        tmp_path / "a", torch.optim.Adam, lr=3e-3, betas=(0.8, 0.95), weight_decay=0.1, amsgrad=True
    )
    assert (
        "new look"
        not in roptim("convert", tmp_path / "a", tmp_path / "b", "--optimizer", "adam8bit").stdout
    )
    result = roptim_json("convert", tmp_path / "b", tmp_path / "c", "--optimizer", "AdamW")
    assert "8bit" in result["inputs"][0]["containers"]
    assert result["output"]["containers"] == ["fp32"]
    assert_same(saved(tmp_path / "c"), saved(tmp_path / "b"))
    assert not ro.diff(tmp_path / "a", tmp_path / "c")["hyperparameters"]
    ro.load(tmp_path / "c", optimizer := ro.AdamW(model := Net()), model)
    group = optimizer.param_groups[0]
    assert (group["lr"], group["betas"], group["decouple"]) == (3e-3, (0.8, 0.95), False)


def test_the_report_says_what_became_of_each_slot_and_of_the_rate(tmp_path):
    text = roptim("convert", TRAINER, tmp_path / "b", "--optimizer", "automagic").stdout
    for words in ("carried", "approximated", "lr_mask reset", "learning rate needs a new look"):
        assert words in text
    assert (
        "exp_avg_sq dropped"
        in roptim("convert", TRAINER, tmp_path / "c", "--optimizer", "lion").stdout
    )


def test_a_new_rate_reaches_the_groups_and_the_scheduler(tmp_path):
    def build(kind, lr):
        model = Net()
        optimizer = kind(model.named_parameters(), lr=lr)
        return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: 1 / (1 + s))

    model, optimizer, scheduler = build(torch.optim.AdamW, 1e-3)
    train(model, optimizer, 3, scheduler)
    ro.save(tmp_path / "a", optimizer, model, extras={"scheduler": scheduler})
    roptim(
        "convert",
        tmp_path / "a",
        tmp_path / "b",
        "--optimizer",
        "Lion",
        "--set",
        "lr=2e-4",
        "--set",
        "betas=0.9,0.98",
    )
    model, optimizer, scheduler = build(ro.Lion, 1.0)
    ro.load(tmp_path / "b", optimizer, model, extras={"scheduler": scheduler})
    assert optimizer.param_groups[0]["lr"] == pytest.approx(2e-4 / 4)
    assert optimizer.param_groups[0]["betas"] == (0.9, 0.98)
    train(model, optimizer, 1, scheduler)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(2e-4 / 5)


def test_adam_mini_takes_its_heads_from_the_config(tmp_path):
    roptim("convert", TRAINER, tmp_path / "b", "--optimizer", "adam-mini")
    state = saved(tmp_path / "b")
    assert state["model.layers.0.self_attn.q_proj.weight"]["vmean"].shape == (4, 1)
    assert state["model.layers.0.self_attn.k_proj.weight"]["vmean"].shape == (2, 1)
    trained(tmp_path / "a")
    assert (
        "No config"
        in roptim("convert", tmp_path / "a", tmp_path / "c", "--optimizer", "AdamMini").stdout
    )


def test_parked_state_is_converted_too(tmp_path):
    model, _ = trained(tmp_path / "a")
    model.a.weight.requires_grad_(False)
    optimizer = ro.AdamW([(n, p) for n, p in model.named_parameters() if p.requires_grad])
    ro.load(tmp_path / "a", optimizer, model)
    ro.save(tmp_path / "b", optimizer, model)
    ro.convert(tmp_path / "b", tmp_path / "c", optimizer=ro.Lion)
    assert set(saved(tmp_path / "c")["a.weight"]) == {"step", "exp_avg"}
    assert ro.inspect(tmp_path / "c")["optimizers"]["optimizer"]["params"]["a.weight"]["parked"]


def test_conversions_without_a_meaning_are_refused(tmp_path):
    model, _ = trained(a := tmp_path / "a", ro.Lion)
    out = tmp_path / "out"
    assert "no second moment" in refusal("convert", a, out, "--optimizer", "AdamW")
    assert "does not follow" in refusal("convert", a, out, "--optimizer", "MADGRAD")
    assert "Choose from" in refusal("convert", a, out, "--optimizer", "Eve", status=2)
    assert "no option 'eps'" in refusal(
        "convert", a, out, "--optimizer", "Lion", "--set", "eps=1", status=2
    )
    assert "lr must be" in refusal(
        "convert", a, out, "--optimizer", "Lion", "--set", "lr=fast", status=2
    )
    assert not out.exists()
    with pytest.raises(ro.MismatchError):
        ro.load(a, ro.AdamW(model), model, migrate=True)


def test_load_converts_only_when_asked_and_follows_an_edit_too(tmp_path):
    trained(tmp_path / "a")
    model = Net(vocabulary=24)
    optimizer = ro.Lion(model, lr=2e-5)
    with pytest.raises(ro.MismatchError, match="Lion"):
        ro.load(tmp_path / "a", optimizer, model)
    with pytest.warns(ro.ResilientOptimWarning, match="new look"):
        ro.load(tmp_path / "a", optimizer, model, migrate=True)
    assert optimizer.param_groups[0]["lr"] == 2e-5
    momentum = saved(tmp_path / "a")["embed.weight"]["exp_avg"] * (1 - 0.99**10) / (1 - 0.9**10)
    expected = torch.cat([momentum, torch.zeros(4, 32)])
    torch.testing.assert_close(state_of(optimizer)["embed.weight"]["exp_avg"], expected)
