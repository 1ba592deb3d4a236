"""State goes to the parameter of its name, however the model is declared, grouped or wrapped."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import resilient_optim as ro
from tests.support import Net, actions, assert_same, everything, state_of, train


@pytest.fixture
def saved(tmp_path):
    model = Net()
    optimizer = ro.Adam8bit(model)
    train(model, optimizer)
    ro.save(tmp_path / "saved", optimizer, model)
    return tmp_path / "saved", state_of(optimizer)


@pytest.fixture(params=["compile", "ddp", "checkpointing"])
def wrap(request, tmp_path, monkeypatch):
    def recompute(model):
        model.b = checkpoint_wrapper(model.b)
        return model

    if request.param == "ddp":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
        yield nn.parallel.DistributedDataParallel
        dist.destroy_process_group()
    else:
        yield recompute if request.param == "checkpointing" else torch.compile


@pytest.mark.parametrize("pass_model", [True, False])
def test_wrappers_do_not_change_names(saved, wrap, pass_model, tmp_path):
    url, expected = saved
    inner = Net("bca")
    wrapped = wrap(inner)
    optimizer, model = ro.Adam8bit(wrapped), wrapped if pass_model else None
    assert actions(ro.load(url, optimizer, model)) == {}
    assert_same(state_of(optimizer, inner), expected)

    ro.save(tmp_path / "wrapped", optimizer, model)
    torch.manual_seed(1)
    plain = ro.Adam8bit(Net())
    assert actions(ro.load(tmp_path / "wrapped", plain)) == {}
    assert_same(state_of(plain), expected)


def test_groups_can_be_rearranged(saved):
    url, expected = saved
    model = Net()
    params = list(model.parameters())[::-1]
    optimizer = ro.Adam8bit([{"params": params[::2]}, {"params": params[1::2]}])
    assert actions(ro.load(url, optimizer, model)) == {}
    assert_same(state_of(optimizer, model), expected)


def test_tied_weights_are_stored_once_and_found_by_either_name(saved):
    url, expected = saved
    summary = ro.inspect(url)
    assert summary["weights"]["tied"] == {"embed.weight": ["head.weight"]}
    assert summary["weights"]["tensors"] == len(Net().state_dict()) - 1
    model = Net()
    model._modules = dict(reversed(model._modules.items()))
    optimizer = ro.Adam8bit(model)
    assert actions(ro.load(url, optimizer, model)) == {}
    assert_same(state_of(optimizer)["head.weight"], expected["embed.weight"])


def test_a_parameter_that_never_had_a_gradient_is_not_a_lost_one(tmp_path):
    def build(order):
        torch.manual_seed(0)  # so the unused layer's values turn up under another name
        model = Net(order)
        model.order = ["a", "b"]
        return model, ro.Adam8bit(model)

    model, optimizer = build("abc")
    train(model, optimizer)
    ro.save(tmp_path, optimizer, model)
    other, second = build("cba")
    report = ro.load(tmp_path, second, other)
    assert actions(report) == {}
    assert report.entries["c.weight"].detail == "no state yet"
    assert other.c.weight not in second.state


def test_a_mismatch_lists_every_difference_and_changes_nothing(saved):
    model = Net("abd", vocabulary=24)
    optimizer = ro.Adam8bit(model)
    train(model, optimizer)
    before = everything(optimizer, model)
    with pytest.raises(ro.MismatchError, match="migrate=True") as error:
        ro.load(saved[0], optimizer, model)
    assert sorted(problem.split()[0] for problem in error.value.problems) == [
        "c.bias", "c.weight", "d.bias", "d.weight", "embed.weight"
    ]  # fmt: skip
    assert "saved (20, 32), model has (24, 32)" in str(error.value)
    assert "the closest is c.weight" in str(error.value)
    assert_same(everything(optimizer, model), before)


def test_another_kind_of_optimizer_is_refused(saved):
    model = Net()
    with pytest.raises(ro.MismatchError, match="Adam8bit"):
        ro.load(saved[0], torch.optim.Rprop(model.parameters()), model)


def test_without_any_names_state_is_saved_by_position_with_a_warning(tmp_path):
    model = Net()
    optimizer, second = (torch.optim.AdamW(model.parameters()) for _ in range(2))
    train(model, optimizer)
    with pytest.warns(ro.ResilientOptimWarning, match="by position"):
        ro.save(tmp_path, optimizer)
    ro.load(tmp_path, second)
    assert_same(state_of(second, model), state_of(optimizer, model))
    for read in (lambda: ro.read_state(tmp_path), lambda: ro.named_state(optimizer)):
        with pytest.raises(ro.NamingError):
            read()


def test_a_parameter_outside_the_model_needs_a_name(tmp_path):
    model, temperature = Net(), nn.Parameter(torch.ones(()))
    with pytest.raises(ro.MismatchError, match="not one of the model's"):
        ro.save(tmp_path, ro.AdamW([*model.parameters(), temperature]), model)
    optimizer = ro.AdamW([*model.named_parameters(), ("temperature", temperature)])
    ro.save(tmp_path, optimizer, model)
    temperature.data.fill_(5)
    ro.load(tmp_path, optimizer, model)
    assert temperature.item() == 1


def test_read_state_gives_what_named_state_gave(saved):
    url, expected = saved
    assert_same(ro.read_state(url), expected)
    assert set(expected["a.weight"]) == {"step", "exp_avg", "exp_avg_sq"}
    assert {slot.dtype for slot in expected["a.weight"].values()} == {torch.float32}
