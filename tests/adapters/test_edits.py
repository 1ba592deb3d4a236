"""With `migrate=True`, a model computes after the load what the saved one did."""

import json
import re

import peft
import pytest
import torch
from torch import nn

import resilient_optim as ro
from resilient_optim.serialization.opening import open_snapshot
from tests.adapters.kinds import (
    KINDS,
    LAYERS,
    LYCORIS,
    PEFT,
    STACKS,
    Patched,
    assert_plays,
    base,
    fresh,
    lora,
    trained,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def saved(model, path, optimizer=None, *, alone=False, **options):
    """Train and save, without the base if `alone`. Returns the output."""
    optimizer = trained(model, optimizer)
    names = {
        n
        for n, t in model.state_dict(keep_vars=True).items()
        if t.requires_grad or n.endswith("alpha")
    }
    ro.save(path, optimizer, model, weights=names if alone else True, **options)
    return model().detach()


def loaded(model, path, *expected, optimizer=None, migrate=True, **options):
    """Load, with exactly one warning for each of `expected`."""
    optimizer = optimizer or fresh(model)
    if not expected:
        report = ro.load(path, optimizer, model, migrate=migrate, **options)
    else:
        with pytest.warns(ro.ResilientOptimWarning):
            report = ro.load(path, optimizer, model, migrate=migrate, **options)
    assert len(report.warnings) == len(expected), report.warnings
    for pattern in expected:
        assert any(re.search(pattern, text) for text in report.warnings), report.warnings
    return report


def without_record(path, monkeypatch, model, **options):
    """Save as the release did."""
    with monkeypatch.context() as patch:
        patch.setattr("resilient_optim.serialization.format.document._unless_empty", lambda **_: {})
        return saved(model, path, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_another_rank_and_scale_keep_the_output(kind, tmp_path):
    output = saved(KINDS[kind](2, 8), tmp_path)
    for rank, alpha in (2, 3), (3, 8):
        model = KINDS[kind](rank, alpha)
        optimizer = fresh(model)
        whole = ["multiplied out"] * (kind == "lokr" and rank == 3)
        loaded(model, tmp_path, *whole, optimizer=optimizer)
        assert_plays(model, output)
    trained(model, optimizer)
    # No new component is stuck at zero.
    matrices = [p.flatten(1) for p in model.parameters() if p.requires_grad and p.ndim > 1]
    assert all(p.any(1).all() and p.any(0).all() for p in matrices)


def on_one_layer(make, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(lora_alpha=4, target_modules=["0"], **options)
    return peft.get_peft_model(nn.Sequential(make()), config)


def saved_on(inputs, model, path):
    optimizer = ro.AdamW(model, lr=2e-2)
    for _ in range(3):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
    ro.save(path, optimizer, model)
    return optimizer


@pytest.mark.parametrize("groups", [2, 4])
def test_a_higher_rank_on_a_grouped_convolution_grows_each_group(groups, tmp_path):
    old, new = (on_one_layer(lambda: nn.Conv2d(4, 8, 3, groups=groups), r=r) for r in (4, 12))
    before = saved_on(inputs := torch.randn(2, 4, 5, 5), old, tmp_path)
    loaded(new, tmp_path, optimizer=(after := ro.AdamW(new)))
    torch.testing.assert_close(new(inputs), old(inputs))
    was, now = (
        next(s["exp_avg"] for n, s in ro.named_state(each).items() if "lora_A" in n)
        for each in (before, after)
    )
    assert torch.equal(now.unflatten(0, (groups, -1))[:, : 4 // groups].flatten(0, 1), was)


def test_a_higher_rank_of_an_unknown_variant_is_warned_about(tmp_path):
    blocks = peft.BdLoraConfig(target_modules_bd_a=["0"], nblocks=2)
    old, new = (on_one_layer(lambda: nn.Linear(8, 8), r=r, use_bdlora=blocks) for r in (4, 8))
    saved_on(torch.randn(3, 8), old, tmp_path)
    loaded(new, tmp_path, "resized, which may change their effect")


@pytest.mark.parametrize("build", [lora, LYCORIS["locon"]])
def test_another_scale_is_a_mismatch_without_migrate(build, tmp_path):
    saved(build(4, 8), tmp_path)
    model = build(4, 32)
    with pytest.raises(ro.MismatchError, match="had the scale 2, and has 8"):
        ro.load(tmp_path, fresh(model), model)
    loaded(model, tmp_path, "Nothing makes up for that", weights=False)


def test_the_alpha_that_kohya_writes_is_the_new_one(tmp_path):
    saved(LYCORIS["locon"](4, 4), tmp_path)
    model = LYCORIS["locon"](8, 8)
    loaded(model, tmp_path)
    assert {float(each.alpha) for each in model.network.loras} == {8}


@pytest.mark.parametrize("optimizer", [ro.AdamW, ro.Adam8bit, ro.MADGRAD, torch.optim.Adafactor])
def test_state_is_what_the_new_scale_would_have_gathered(optimizer, tmp_path):
    def build(alpha):
        model = lora(4, alpha, target_modules=["wide"], init_lora_weights=False)
        return model, optimizer([p for p in model.parameters() if p.requires_grad], lr=1e-9)

    (old, before), (twin, reference), (new, after) = build(8), build(32), build(32)
    twin.load_state_dict(old.state_dict())
    twin.wide.lora_B.default.weight.data /= 4
    saved(old, tmp_path, before)
    trained(twin, reference)
    loaded(new, tmp_path, optimizer=after)
    for name, slots in ro.named_state(reference, twin).items():
        for slot in slots.keys() - {"rounding_key"}:
            actual = ro.named_state(after, new)[name][slot]
            torch.testing.assert_close(actual, slots[slot], rtol=5e-3, atol=1e-9)


def test_an_average_is_rescaled_with_its_factor(tmp_path):
    def average(model):
        return {n: p.detach().clone() for n, p in model.named_parameters() if p.requires_grad}

    old, new = lora(4, 8), lora(6, 6)
    optimizer = trained(old)
    ro.save(tmp_path, optimizer, old, extras={"ema": average(old)})
    extras = {"ema": average(new)}
    loaded(new, tmp_path, extras=extras)
    torch.testing.assert_close(extras["ema"], average(new))


@pytest.mark.parametrize("options", [{}, {"target_modules": [], "target_parameters": STACKS}])
def test_a_lower_rank_says_how_much_is_lost(options, tmp_path):
    def change(model):
        layers = [m for m in model.modules() if isinstance(m, peft.tuners.lora.LoraLayer)]
        return torch.cat([layer.get_delta_weight("default").flatten() for layer in layers])

    old, new = lora(4, 8, **options), lora(2, 3, **options)
    saved(old, tmp_path)
    report = loaded(new, tmp_path, "The rank of .* is lower")
    share = (change(old) - change(new)).norm() / change(old).norm()
    assert 0.3 < share < 0.9
    assert f"{share:.1%}" in report.warnings[0]


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("kind", PEFT)
def test_an_adapter_is_merged_into_a_full_model_once(kind, alone, tmp_path):
    old = PEFT[kind]()
    output = saved(old, tmp_path, alone=alone)
    model = base(is_transposed="transposed" in kind)
    loaded(model, tmp_path, "were merged into")
    assert_plays(model, output)
    once = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    loaded(model, tmp_path, "already")
    torch.testing.assert_close(model.state_dict(), once, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["locon", "lycoris lokr"])
def test_a_network_saved_without_its_model_is_merged_into_that(kind, tmp_path):
    old = LYCORIS[kind]()
    ro.save(tmp_path, trained(old), old.network)
    model = base()
    for done in "were merged into", "already":
        loaded(model, tmp_path, done)
        assert_plays(model, old())


def test_a_network_notices_another_base(tmp_path):
    old, new = (Patched(4, 8, algo="lora") for _ in range(2))
    ro.save(tmp_path, trained(old), old.network)
    new.unet.wide.reset_parameters()
    loaded(new.network, tmp_path, "lycoris_wide were trained on other base", migrate=False)


@pytest.mark.parametrize(
    ("build", "why"),
    [
        (lambda: lora(model=base(tied=True), target_modules=["embed"]), "tied"),
        (
            lambda: peft.get_peft_model(
                base(), peft.OFTConfig(oft_block_size=4, target_modules=["wide"])
            ),
            "oft",
        ),
    ],
)
def test_what_cannot_be_merged_is_named(build, why, tmp_path):
    saved(build(), tmp_path)
    loaded(base(tied=why == "tied"), tmp_path, f"is not merged.*{why}", "is dropped")


def test_nothing_is_merged_into_another_base(tmp_path):
    """PiSSA takes its start out of the base, so the published weight is near the merged one."""
    saved(lora(target_modules=["wide"], init_lora_weights="pissa"), tmp_path, alone=True)
    model = base()
    loaded(model, tmp_path, "does not hold its base", "is dropped", "No saved values fit")
    assert_plays(model, base()())


def test_checkpoints_of_unequal_scales_are_not_averaged(tmp_path):
    for alpha in 8, 16:
        saved(lora(4, alpha), tmp_path / str(alpha))
    with pytest.raises(ro.MismatchError, match="scale"):
        ro.merge([tmp_path / "8", tmp_path / "16"], tmp_path / "mean", mode="average")


def test_an_adapter_that_a_rule_drops_or_that_is_not_active_is_not_merged(tmp_path):
    old = lora(target_modules=["wide"])
    old.add_adapter("idle", peft.LoraConfig(target_modules=["qkv"], init_lora_weights=False))
    saved(old, tmp_path)
    model = base()
    loaded(model, tmp_path, "idle.* is dropped", migrate=ro.Rules(drop=["*.default.*"]))
    assert_plays(model, base()())


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_adapter_starts_from_the_trained_model(kind, tmp_path):
    old = base(is_transposed="transposed" in kind)
    optimizer = trained(old)
    ro.save(tmp_path / "full", optimizer, {"unet": old} if kind in LYCORIS else old)
    model = KINDS[kind]()
    zeroed = ["start at zero"] * (kind == "random start")
    loaded(model, tmp_path / "full", "no longer the published model", *zeroed)
    assert_plays(model, old())


def test_a_tuned_base_stays_marked(tmp_path):
    saved(base(), tmp_path / "0")
    for step, expected in enumerate([["no longer the published"], []]):
        model = lora()
        loaded(model, tmp_path / str(step), *expected)
        saved(model, tmp_path / str(step + 1))  # by a new optimizer, which has nothing parked
    weights = open_snapshot(tmp_path / "2").weights
    assert {n for n, w in weights.items() if w.tuned} == {n for n in weights if "lora" not in n}


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({}, {"use_dora": True}, []),
        ({}, {"use_rslora": True}, []),
        ({}, {"target_modules": LAYERS[1:]}, ["were merged", "no longer the published"]),
        ({"target_parameters": STACKS[:1]}, {"target_parameters": STACKS}, []),
        (
            {"target_parameters": STACKS[:1]},
            {"target_parameters": STACKS[1:]},
            ["were merged", "no longer the published"],
        ),
        (
            {"target_modules": ["wide"], "trainable_token_indices": {"embed": [7, 3]}},
            {"target_modules": ["wide"], "trainable_token_indices": {"embed": [3, 5, 7]}},
            [],
        ),
    ],
)
def test_another_config_keeps_the_output(before, after, expected, tmp_path):
    output = saved(lora(**before), tmp_path, alone=True)
    model = lora(**after)
    loaded(model, tmp_path, *expected)
    assert_plays(model, output)


def test_an_adapter_that_was_merged_when_saved_acts_once(tmp_path):
    old = lora()
    optimizer = trained(old)
    old.merge_adapter()
    ro.save(tmp_path, optimizer, old)
    for model, expected in (lora(), []), (base(), ["were merged"]):
        loaded(model, tmp_path, *expected)
        assert_plays(model, old())


def test_an_older_checkpoint_has_its_scale_from_the_config_beside_it(tmp_path, monkeypatch):
    old = lora(4, 8)
    output = without_record(tmp_path, monkeypatch, old)
    loaded(lora(4, 8), tmp_path, "scale .* is not known", migrate=False)
    loaded(base(), tmp_path, "its scale is not recorded", "is dropped")
    old.peft_config["default"].save_pretrained(tmp_path)
    model = lora(6, 1)
    loaded(model, tmp_path)
    assert_plays(model, output)
    file = tmp_path / "adapter_config.json"
    text = file.read_text()
    file.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    loaded(lora(4, 8), tmp_path, migrate=False)
    file.write_text(json.dumps(json.loads(text) | {"r": 16}))
    loaded(lora(4, 8), tmp_path, "gives the rank 16", "is not known", migrate=False)
    file.write_text(text[:50])
    loaded(lora(4, 8), tmp_path, "is not known", migrate=False)


def test_an_offline_migration_rescales_too(tmp_path):
    old = lora(4, 8)
    output = saved(old, tmp_path / "old")
    old.peft_config["default"].lora_alpha = 32
    old.save_pretrained(tmp_path / "edited", save_embedding_layers=False)
    ro.migrate(tmp_path / "old", tmp_path / "new", model=tmp_path / "edited")
    model = lora(4, 32)
    loaded(model, tmp_path / "new", migrate=False)
    assert_plays(model, output)


def quantised(how, **config):
    import bitsandbytes as bnb
    import torchao.quantization as ao

    model = base()
    if how == "torchao":
        ao.quantize_(model, ao.Int8WeightOnlyConfig(), lambda _, name: name == "wide")
    elif how:
        options = {"quant_type": how} if how != "int8" else {"has_fp16_weights": False}
        layer = (bnb.nn.Linear8bitLt if how == "int8" else bnb.nn.Linear4bit)(16, 24, **options)
        layer.load_state_dict(model.wide.state_dict())
        model.wide = layer.to("cpu")
    layers = ["qkv", "conv"] if how == "torchao" else LAYERS[1:]
    return lora(model=model, target_modules=layers, **config)


@pytest.mark.filterwarnings("ignore:.*(blocksize|MatMul8bitLt)")
@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("how", ["nf4", "int8", "torchao"])
def test_a_base_stands_for_its_quantised_self(how, alone, tmp_path, monkeypatch):
    def build(how_now):
        plain = lora(target_modules=["qkv", "conv"] if how == "torchao" else LAYERS[1:])
        return quantised(how_now) if how_now else plain

    for number, (before, after) in enumerate([(how, None), (None, how), (how, how)]):
        output = saved(build(before), tmp_path / str(number), alone=alone)
        model = build(after)
        loaded(model, tmp_path / str(number), migrate=False)
        assert (model() - output).norm() < 0.1 * (base()() - output).norm()
    model = base()
    for done in "were merged into", "already":
        loaded(model, tmp_path / "2", done)
        assert (model() - output).norm() < 0.3 * (base()() - output).norm()
    old = build(how)
    without_record(tmp_path / "older", monkeypatch, old, alone=alone)
    old.peft_config["default"].save_pretrained(tmp_path / "older")
    unknown = ["No saved values fit"] * (how == "torchao" and alone)  # nothing shows why
    loaded(build(None), tmp_path / "older", *unknown, migrate=False)


@pytest.mark.filterwarnings("ignore:.*blocksize")
def test_dora_on_a_quantised_base_is_merged_once(tmp_path):
    output = saved(quantised("nf4", use_dora=True), tmp_path, alone=True)
    model = base()
    for done in "were merged into", "already":
        loaded(model, tmp_path, done)
        assert (model() - output).norm() < 0.3 * (base()() - output).norm()


@pytest.mark.filterwarnings("ignore:.*blocksize")
def test_quantisation_excuses_no_other_base(tmp_path):
    saved(quantised("nf4"), tmp_path / "alone", alone=True)
    other = base()
    nn.init.normal_(other.wide.weight)
    model = lora(model=other, target_modules=LAYERS[1:])
    loaded(model, tmp_path / "alone", "No saved values fit", "changed on purpose")
    saved(base(), tmp_path / "full")
    model = quantised("nf4")
    with pytest.raises(ro.MismatchError, match="is quantised"):
        ro.load(tmp_path / "full", fresh(model), model, migrate=True)


@pytest.mark.parametrize("kind", ["dora", "experts", "tokens"])
def test_a_load_in_low_memory_merges_once(kind, tmp_path):
    output = saved(PEFT[kind](), tmp_path, alone=True)
    model = base()
    loaded(model, tmp_path, "were merged into", low_memory=True)
    assert_plays(model, output)
