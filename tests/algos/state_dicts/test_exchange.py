"""What `load_state_dict` and files have in common: repairs, weight decay, and torch's habits."""

import copy
from contextlib import nullcontext

import pytest
import torch

import resilient_optim as ro
from tests.others import (
    ADAM_HAS_BOTH_DECAYS,
    assert_go_on_alike,
    fit,
    library,
    loaded,
    net,
    saved,
    strict,
)
from tests.support import assert_same

pytestmark = strict


def through_file(state_dict, optimizer, model, folder):
    torch.save({"model": model.state_dict(), "optimizer": state_dict}, folder / "a.pt")
    ro.load(folder / "a.pt", optimizer, model)


def in_memory(state_dict, optimizer, model, folder):
    optimizer.load_state_dict(state_dict)


either_way = pytest.mark.parametrize("load", [through_file, in_memory])


@either_way
def test_second_moments_that_fp16_zeroed_are_repaired(load, tmp_path):
    stock = torch.optim.AdamW((model := net()).parameters(), weight_decay=0)
    for param in model.parameters():
        param.grad = 1e-3 * torch.randn_like(param)
    stock.step()
    state_dict = copy.deepcopy(stock.state_dict())
    for state in state_dict["state"].values():
        state.update({key: state[key].half() for key in ("exp_avg", "exp_avg_sq")})
    assert (state_dict["state"][0]["exp_avg_sq"] == 0).float().mean() > 0.9
    with pytest.warns(ro.ResilientOptimWarning) as caught:
        load(state_dict, ours := ro.AdamW(model), model, tmp_path)
    assert any("stored in fp16" in str(each.message) for each in caught)
    before = model[0].weight.clone()
    model[0].weight.grad.zero_()
    ours.step()
    assert (model[0].weight - before).abs().max() < 1e-3


COUPLED = {
    "torch": lambda params: torch.optim.Adam(params, weight_decay=0.1),
    "ours": lambda params: ro.AdamW(params, weight_decay=0.1, decouple=False),
    "torchao": library("torchao.optim.Adam8bit", weight_decay=0.1),
}
DECOUPLED = {
    "torch": lambda params: torch.optim.AdamW(params, weight_decay=0.1),
    "ours": lambda params: ro.AdamW(params, weight_decay=0.1),
    "torchao": library("torchao.optim.AdamW8bit", weight_decay=0.1),
    "bitsandbytes": library("bitsandbytes.optim.Adam8bit", weight_decay=0.1),
}
SWAPS = [
    (old, new, kind)
    for kind, olds, news in [(False, COUPLED, DECOUPLED), (True, DECOUPLED, COUPLED)]
    for old in olds
    for new in news
]


@pytest.mark.parametrize(("old", "new", "decoupled"), SWAPS)
def test_the_kind_of_weight_decay_is_kept_or_the_load_refused(old, new, decoupled, tmp_path):
    olds, news = (DECOUPLED, COUPLED) if decoupled else (COUPLED, DECOUPLED)
    saved(tmp_path / "a", olds[old], steps=1)
    if new in ("torchao", "bitsandbytes") or (new == "torch" and not ADAM_HAS_BOTH_DECAYS):
        with pytest.raises(ro.MismatchError, match=f"decoupled_weight_decay={decoupled}"):
            loaded(tmp_path / "a", news[new])
    else:
        group = loaded(tmp_path / "a", news[new])[1].param_groups[0]
        assert group["decouple" if new == "ours" else "decoupled_weight_decay"] is decoupled
    ro.convert(tmp_path / "a", tmp_path / "b.pt", to="torch")
    assert torch.load(tmp_path / "b.pt")["param_groups"][0]["decoupled_weight_decay"] is decoupled
    ro.convert(tmp_path / "a", tmp_path / "c", optimizer="Adam8bit")
    options = ro.inspect(tmp_path / "c")["optimizers"]["optimizer"]["groups"][0]["options"]
    assert options["decouple"] is decoupled


@either_way
@pytest.mark.parametrize(("olds", "news"), [(COUPLED, DECOUPLED), (DECOUPLED, COUPLED)])
def test_torchs_own_state_dict_keeps_its_kind_of_decay(load, olds, news, tmp_path):
    fit(model := net(), stock := olds["torch"](model.parameters()))
    ours = news["ours"]((twin := copy.deepcopy(model)).parameters())
    told = load is in_memory and not ADAM_HAS_BOTH_DECAYS
    with pytest.warns(ro.ResilientOptimWarning, match="taken to be") if told else nullcontext():
        load(copy.deepcopy(stock.state_dict()), ours, twin, tmp_path)
    assert ours.param_groups[0]["decouple"] is (olds is DECOUPLED)
    fit(model, stock), fit(twin, ours)
    torch.testing.assert_close(twin.state_dict(), model.state_dict())


@pytest.mark.parametrize("kinds", [(True, True), (False, False), (True, False)])
def test_an_export_names_the_class_that_keeps_its_decay(kinds, tmp_path):
    def build(params):
        groups = [{"params": [p], "decouple": kinds[i % 2]} for i, p in enumerate(params)]
        return ro.AdamW(groups, weight_decay=0.1)

    model, ours = saved(tmp_path / "a", build)
    if len(set(kinds)) > 1 and not ADAM_HAS_BOTH_DECAYS:
        with pytest.raises(ro.UnsupportedFormatError, match="before torch 2.7"):
            ro.convert(tmp_path / "a", tmp_path / "b.pt", to="torch")
        assert not (tmp_path / "b.pt").exists()
        return
    notes = " ".join(ro.convert(tmp_path / "a", tmp_path / "b.pt", to="torch")["notes"])
    kind = torch.optim.AdamW if "into torch.optim.AdamW:" in notes else torch.optim.Adam
    twin = copy.deepcopy(model)
    stock = kind([{"params": [p]} for p in twin.parameters()])
    stock.load_state_dict(torch.load(tmp_path / "b.pt"))
    fit(model, ours), fit(twin, stock)
    torch.testing.assert_close(twin.state_dict(), model.state_dict())


def test_bitsandbytes_adam_does_decouple():
    optimizer = DECOUPLED["bitsandbytes"]([param := torch.ones(4, requires_grad=True)])
    param.grad = torch.zeros(4)
    optimizer.step()
    torch.testing.assert_close(param, torch.full((4,), 1 - 1e-4))


@either_way
@pytest.mark.parametrize("builds", [COUPLED, DECOUPLED])
def test_a_file_that_does_not_say_leaves_it_to_the_loader(load, builds, tmp_path):
    fit(model := net(), stock := builds["torch"](model.parameters()))
    state_dict = copy.deepcopy(stock.state_dict())
    group = state_dict["param_groups"][0]
    state_dict["param_groups"] = [{k: group[k] for k in sorted(group) if "decoupled" not in k}]
    with pytest.warns(ro.ResilientOptimWarning, match="does not say whether"):
        load(state_dict, builds["ours"](model.parameters()), model, tmp_path)
    torch.save(state_dict, tmp_path / "old.pt")
    ro.convert(tmp_path / "old.pt", tmp_path / "new.pt", to="torch")
    again = builds["torch"]((twin := copy.deepcopy(model)).parameters())
    again.load_state_dict(torch.load(tmp_path / "new.pt"))
    assert_go_on_alike((model, stock), (twin, again))


@either_way
def test_a_callers_rate_stays_theirs(load, tmp_path):
    fit(model := net(), first := ro.AdamW(model, lr=0.25))
    optimizer = ro.AdamW(model, lr=(rate := torch.tensor(1.0)))
    load(first.state_dict(), optimizer, model, tmp_path)
    assert optimizer.param_groups[0]["lr"] is rate and rate == 0.25


def test_groups_that_shared_a_rate_may_part(tmp_path):
    def build(params, rates):
        return ro.AdamW([{"params": [p], "lr": lr} for p, lr in zip(params, rates, strict=True)])

    saved(tmp_path, lambda params: build(params, [0.5, 0.5, 0.25, 0.5]))
    rate = torch.tensor(1.0)
    groups = loaded(tmp_path, lambda params: build(params, [rate] * 4))[1].param_groups
    assert [float(group["lr"]) for group in groups] == [0.5, 0.5, 0.25, 0.5]
    assert [group["lr"] is rate for group in groups] == [True, True, False, True]


def test_names_are_adopted_and_other_keys_pass_through():
    fit(model := net(), first := ro.AdamW(model))
    first.state.update(note=1, table={"a": torch.ones(2)})
    second = ro.AdamW(model.parameters())
    second.load_state_dict(first.state_dict())
    assert second.param_groups[0]["param_names"] == first.param_groups[0]["param_names"]
    assert_same(second.state_dict()["state"], first.state_dict()["state"])
    assert second.state["note"] == 1


def test_another_familys_state_dict_is_not_called_kept():
    fit(model := net(), theirs := library("prodigyopt.Prodigy")(model.parameters()))
    with pytest.raises(ro.MismatchError, match="Prodigy"):
        ro.AdamW(model).load_state_dict(theirs.state_dict())
    with pytest.warns(ro.ResilientOptimWarning):
        report = ro.AdamW(model).load_state_dict(theirs.state_dict(), migrate=True)
    assert report.counts() == {"converted": 4}
