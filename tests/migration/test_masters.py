"""Master weights through loads, edits, casts, conversions, merges and exports."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import resilient_optim as ro
from tests.algos.zoo import holder, weights
from tests.migration.edits import reinitialised, select
from tests.support import ROOT, Net, actions, assert_same, shake

pytestmark = [
    pytest.mark.filterwarnings("error::resilient_optim.ResilientOptimWarning"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DROPPED = {"expected_warning": ro.ResilientOptimWarning, "match": "master weights"}


def start(dtype=BF16, bits=32, model=None, kind=ro.AdamW, steps=0, url=None):
    model = (Net() if model is None else model).to(dtype)
    optimizer = kind(model, master_bits=bits, backend="torch")
    shake(model, optimizer, steps)
    if url:
        ro.save(url, optimizer, model)
    return model, optimizer


def masters(state):
    state = ro.named_state(state) if isinstance(state, torch.optim.Optimizer) else state
    return {name: slots["master"] for name, slots in state.items()}


def assert_holds(actual, expected, bits, dtype=BF16):
    """To the last of `bits`, of which a rounding of the weight alone would miss 8 or 16."""
    eps = torch.finfo(dtype).eps / 2 ** (bits - 16)
    exact = bits == 32 and dtype == BF16
    limits = {"rtol": 0, "atol": 0} if exact else {"rtol": eps, "atol": eps * 2**-14}
    torch.testing.assert_close(actual, expected, **limits)


@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize(("dtype", "bits"), [(BF16, 24), (BF16, 32), (FP16, 24), (FP16, 32)])
def test_an_fp32_checkpoint_keeps_its_low_bits(dtype, bits, low_memory, tmp_path):
    old = Net()
    stock = torch.optim.AdamW(old.named_parameters())
    shake(old, stock)
    old.a.weight.data[0, :2] = torch.tensor([1 + 2**-8, -1 - 2**-11])  # halfway, in each dtype
    ro.save(tmp_path, stock, old)
    model, optimizer = start(dtype, bits)
    ro.load(tmp_path, optimizer, model, low_memory=low_memory)
    assert_holds(masters(optimizer), weights(old), bits, dtype)
    assert_same(model.b.weight, old.b.weight.to(dtype))


def test_low_bits_need_neither_a_step_nor_the_load_of_the_weights(tmp_path):
    old, _ = start(FP32, None, url=tmp_path / "unstepped")
    model, optimizer = start()
    ro.load(tmp_path / "unstepped", optimizer, model)
    assert_same(masters(optimizer), weights(old))
    shake(model, optimizer, 1)
    assert ro.named_state(optimizer)["a.weight"]["step"] == 1

    old, _ = start(FP32, None, steps=2, url=tmp_path / "stepped")
    model, optimizer = start(bits=24, model=copy.deepcopy(old))
    model.a.weight.data[0] = 3.0
    with pytest.warns(ro.ResilientOptimWarning, match="but not in a.weight"):
        ro.load(tmp_path / "stepped", optimizer, model, weights=False)
    old.a.weight.data[0] = 3.0
    assert_holds(masters(optimizer), weights(old), 24)
    assert (masters(optimizer)["a.weight"][0] == 3).all()


@pytest.mark.parametrize("bits", [24, 32])
def test_the_master_goes_into_any_precision(bits, tmp_path):
    old, saved = start(bits=bits, steps=2, url=tmp_path)
    wanted = masters(saved)
    assert not torch.equal(wanted["a.weight"], old.a.weight.float())
    assert_same(masters(ro.read_state(tmp_path)), wanted)
    assert_same(masters(pickle.loads(pickle.dumps(saved))), wanted)
    for kind in (ro.AdamW, torch.optim.AdamW):
        model = Net()
        ro.load(tmp_path, kind(model.named_parameters()), model)
        assert_same(weights(model), wanted)
    for dtype, other in [(BF16, 24), (BF16, 32), (FP16, 32)]:
        model, optimizer = start(dtype, other)
        report = ro.load(tmp_path, optimizer, model)
        assert bool(actions(report)) == ((dtype, other) != (BF16, bits))
        assert optimizer.param_groups[0]["master_bits"] == other
        assert_holds(masters(optimizer), wanted, other, dtype)
    for kind in (ro.AdamW, torch.optim.AdamW):
        model = Net().bfloat16()
        with pytest.warns(**DROPPED):
            report = ro.load(tmp_path, kind(model.named_parameters()), model)
        assert "a.weight" in report.lost
        assert_same(weights(model), weights(old))


def test_masters_start_at_the_weights_of_a_run_that_had_none(tmp_path):
    old, _ = start(bits=None, steps=2, url=tmp_path)
    model, optimizer = start(bits=24)
    assert not actions(ro.load(tmp_path, optimizer, model))
    assert_same(masters(optimizer), weights(old.float()))


@pytest.mark.parametrize("way", ["rebind", "step", "state_dict", "save"])
@pytest.mark.parametrize("dtype", [FP32, FP16], ids=str)
def test_a_model_that_is_cast_in_place_keeps_its_master(way, dtype, tmp_path):
    model, optimizer = start(model=holder(w=1 + torch.rand(8, 40)), steps=2)
    wanted, state = masters(optimizer), optimizer.state_dict()
    model.to(dtype)
    assert_same(masters(optimizer), wanted)
    if way == "rebind":
        ro.rebind(optimizer, model)
    elif way == "save":
        ro.save(tmp_path, optimizer, model)
        model, optimizer = start(dtype, model=holder(w=torch.randn(8, 40)))
        ro.load(tmp_path, optimizer, model)
    else:
        if way == "state_dict":
            optimizer = ro.AdamW(model, master_bits=32, backend="torch")
            optimizer.load_state_dict(state)
        optimizer.param_groups[0]["lr"] = 0.0
        shake(model, optimizer, 1)
    assert_same(weights(model) if dtype == FP32 else masters(optimizer), wanted)
    assert "bfloat16_remainder" not in optimizer.state[model.w]


def test_the_option_can_change_between_steps():
    model, optimizer = start(steps=2)
    wanted = masters(optimizer)
    optimizer.param_groups[0].update(lr=0.0, master_bits=24)
    shake(model, optimizer, 1)
    assert optimizer.state[model.a.weight]["bfloat16_remainder"].dtype == torch.int8
    assert_holds(masters(optimizer), wanted, 24)
    optimizer.param_groups[0]["master_bits"] = None
    with pytest.warns(**DROPPED):
        shake(model, optimizer, 1)
    assert "master" not in ro.named_state(optimizer)["a.weight"]


@pytest.mark.parametrize(("before", "after"), [(24, 24), (24, 32), (32, 24), (32, None)])
def test_torch_distributed_checkpoint(before, after, tmp_path):
    old, saved = start(bits=before, steps=2)
    dcp.save(get_optimizer_state_dict(old, saved), checkpoint_id=tmp_path)
    model, optimizer = start(bits=after, model=copy.deepcopy(old))
    state = get_optimizer_state_dict(model, optimizer)
    dcp.load(state, checkpoint_id=tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        set_optimizer_state_dict(model, optimizer, state)
    assert any("master weights" in str(each.message) for each in caught) == (before == 32)
    if after:
        assert_same(masters(optimizer), masters(saved) if before == 24 else weights(old.float()))


ROWS, COLUMNS = [0, 1, 2, -1, *range(3, 20), -1], [*range(32), -1, -1]


@pytest.mark.parametrize(
    ("way", "saved_dtype", "dtype"),
    [
        *((way, BF16, BF16) for way in ("load", "rebind", "offline")),
        *((way, *pair) for way in ("load", "offline") for pair in [(FP32, BF16), (BF16, FP32)]),
    ],
    ids=str,
)
def test_the_master_follows_an_edit(way, saved_dtype, dtype, tmp_path):
    model, optimizer = start(saved_dtype, steps=2, url=tmp_path / "old")
    old = masters(optimizer) if saved_dtype == BF16 else weights(model)
    select(model.embed, "weight", 0, ROWS)
    model.head.weight = model.embed.weight
    select(model.a, "weight", 1, COLUMNS)
    select(model.b, "weight", 0, range(0, 32, 2))
    model.renamed = model._modules.pop("c")
    expected = weights(model.to(dtype)) if way != "rebind" else weights(model)
    expected = {name: old.get(name, weight) for name, weight in expected.items()} | {
        "embed.weight": expected["embed.weight"].float(),
        "a.weight": expected["a.weight"].float(),
        "b.weight": old["b.weight"][::2],
        "renamed.weight": old["c.weight"],
        "renamed.bias": old["c.bias"],
    }
    expected["embed.weight"][torch.tensor(ROWS) >= 0] = old["embed.weight"]
    expected["a.weight"][:, :32] = old["a.weight"]
    rules = ro.Rules(index_map={"b.weight": {0: list(range(0, 32, 2))}})
    if way == "rebind":
        ro.rebind(optimizer, model, migrate=rules)
    elif way == "load":
        model, optimizer = start(dtype, model=model)
        ro.load(tmp_path / "old", optimizer, model, migrate=rules)
    else:
        ro.migrate(tmp_path / "old", tmp_path / "new", model=model, rules=rules)
        model, optimizer = start(dtype, model=reinitialised(model))
        assert not actions(ro.load(tmp_path / "new", optimizer, model))
    assert_same(masters(optimizer) if dtype == BF16 else weights(model), expected)


def test_an_untied_copy_and_parked_or_reset_state_keep_the_master(tmp_path):
    _, saved = start(steps=2, url=tmp_path)
    wanted = masters(saved) | {"head.weight": masters(saved)["embed.weight"]}
    model = Net().bfloat16()
    model.head.weight = nn.Parameter(model.embed.weight.detach().clone())
    named = [(n, p) for n, p in model.named_parameters() if p is not model.a.weight]
    optimizer = ro.AdamW(named, master_bits=32, backend="torch")
    ro.load(tmp_path, optimizer, model, migrate=ro.Rules(reset="b.weight"))
    assert_same(masters(ro.named_state(optimizer, model)), wanted)
    assert ro.named_state(optimizer)["b.weight"]["step"] == 0
    optimizer.add_param_group({"params": [("a.weight", model.a.weight)], "master_bits": 24})
    optimizer.step()
    assert_holds(masters(optimizer)["a.weight"], wanted["a.weight"], 24)


def test_a_changed_weight_takes_no_harm_from_the_old_remainder(tmp_path):
    model, optimizer = start(steps=2, url=tmp_path)
    nn.init.normal_(model.a.weight, std=1e-6)
    model.a.weight.data[::2] = 0
    changed = weights(model)
    optimizer.param_groups[0]["lr"] = 0.0
    shake(model, optimizer, 1)  # unseen by the optimizer, the remainder is relative to the weight
    assert_same(weights(model), changed)
    with pytest.warns(ro.ResilientOptimWarning, match="keeps its own values in a.weight"):
        ro.load(tmp_path, optimizer, model, weights="keep_changed")
    state = ro.named_state(optimizer)
    assert_same(
        state.get("a.weight", {"master": model.a.weight.float()})["master"],
        changed["a.weight"].float(),
    )
    assert_same(state["b.weight"]["master"], ro.read_state(tmp_path)["b.weight"]["master"])


def test_convert_inspect_and_diff(tmp_path):
    _, saved = start(steps=2, url=tmp_path / "old")
    for name, arguments, bits in [
        ("8bit", {"state": "8bit"}, 32),
        ("lion", {"optimizer": "Lion"}, 32),
        ("narrow", {"optimizer": "AdamW", "options": {"master_bits": 24}}, 24),
    ]:
        ro.convert(tmp_path / "old", tmp_path / name, **arguments)
        assert_holds(masters(ro.read_state(tmp_path / name)), masters(saved), bits)
    assert "'int8'" in str(ro.inspect(tmp_path / "narrow", stats=True))
    found = ro.diff(tmp_path / "old", tmp_path / "narrow")
    assert not found["values"]
    assert 0 < max(each["relative"] for each in found["weights"]) < 2**-15
    none = {"optimizer": "AdamW", "options": {"master_bits": None}}
    assert (
        "master weight dropped" in ro.convert(tmp_path / "old", tmp_path / "none", **none)["slots"]
    )


@pytest.mark.parametrize("to", ["torch", "dcp"])
def test_stock_formats_hold_the_masters_as_weights(to, tmp_path):
    _, saved = start(bits=24, steps=2, url=tmp_path / "old")
    done = ro.convert(tmp_path / "old", tmp_path / "out.pt", to=to, full=to == "torch")
    assert any("master" in note for note in done["notes"])
    assert set(ro.read_state(tmp_path / "out.pt")["a.weight"]) == {"step", "exp_avg", "exp_avg_sq"}
    model, optimizer = start()
    ro.load(tmp_path / "out.pt", optimizer, model)
    assert_same(masters(optimizer), masters(saved))


@pytest.mark.parametrize("case", ["ds_zero2_bf16", "ds_zero3_bf16", "ds_universal_from_zero2"])
def test_deepspeeds_masters_go_on(case):
    folder, model = ROOT / "tests" / "fixtures" / "sharded" / case, nn.Module()
    for name, values in ro.read_weights(folder).items():
        *path, leaf = name.split(".")
        module = model
        for word in path:
            module = module._modules.setdefault(word, nn.Module())
        module.register_parameter(leaf, nn.Parameter(torch.randn(values.shape, dtype=BF16)))
    model.head.weight = model.embed.weight
    model.pos.requires_grad_(False)
    named = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
    groups = [{"params": [pair for pair in named if pair[1].ndim == ndim]} for ndim in (2, 1)]
    optimizer = ro.Adam8bit(groups, master_bits=32)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(extra 'scheduler'|weight decay was decoupled)")
        ro.load(folder, optimizer, model)
    found = {f"{name}/master": values for name, values in masters(optimizer).items()}
    truth = load_file(folder / "expected.safetensors")
    assert_same(found, {key: truth[key] for key in truth if key.endswith("/master")})


def test_a_merge_averages_the_masters(tmp_path):
    runs = [start(bits=bits, steps=2, url=tmp_path / str(bits)) for bits in (24, 32, None)]
    each = [masters(runs[0][1]), masters(runs[1][1]), weights(runs[2][0].float())]
    ro.merge([tmp_path / str(bits) for bits in (24, 32, None)], tmp_path / "mean", mode="average")
    mean = {name: sum(one[name] for one in each) / 3 for name in each[0]}
    torch.testing.assert_close(masters(ro.read_state(tmp_path / "mean")), mean, rtol=0, atol=5e-7)
    assert ro.read_weights(tmp_path / "mean")["a.weight"].dtype == BF16


def two_optimizers(dtype=BF16):
    model, first = start(dtype)
    return model, {"first": first, "second": start(dtype, model=model, kind=ro.Lion)[1]}


def test_each_of_two_optimizers_of_one_parameter_keeps_its_remainder(tmp_path):
    old, before = two_optimizers()
    for optimizer in before.values():
        shake(old, optimizer)
    ro.save(tmp_path, before, old)
    model, after = two_optimizers()
    ro.load(tmp_path, after, model)
    for key in before:
        assert_same(masters(after[key]), masters(before[key]))

    model, after = two_optimizers(FP16)
    with pytest.warns(ro.ResilientOptimWarning, match="only the first's go into the master"):
        ro.load(tmp_path, after, model)
    assert_holds(masters(after["first"]), masters(before["first"]), 32, FP16)
