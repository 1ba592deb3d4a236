"""A dict of modules is a model, with the names of an `nn.ModuleDict`."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.optim.swa_utils import AveragedModel

import resilient_optim as ro
from tests.checkpoint.ranks.jobs import on_ranks
from tests.support import Net, actions, assert_same, shake, state_of

pytestmark = pytest.mark.filterwarnings("error::resilient_optim.ResilientOptimWarning")


def build(keys=("unet", "text_encoder")):
    models = {key: Net() if key == "unet" else nn.Linear(8, 8) for key in keys}
    return torch.optim.AdamW([p for m in models.values() for p in m.parameters()]), models


@pytest.fixture
def run():
    optimizer, models = build()
    shake(nn.ModuleDict(models), optimizer)
    return optimizer, models


def test_it_saves_and_loads_as_a_module_dict(run, tmp_path):
    optimizer, models = run
    whole = nn.ModuleDict(models)
    ro.save(tmp_path, optimizer, models)
    assert_same(ro.read_weights(tmp_path), whole.state_dict())
    assert_same(state_of(optimizer, models), state_of(optimizer, whole))
    second, others = build(("text_encoder", "unet"))
    ro.load(tmp_path, second, others)
    assert_same(nn.ModuleDict(others).state_dict(), whole.state_dict())
    assert_same(state_of(second, others), state_of(optimizer, whole))


def test_the_manager(run, tmp_path):
    with ro.CheckpointManager(tmp_path, *run) as manager:
        manager.save(2)
    second = build()
    with ro.CheckpointManager(tmp_path, *second) as manager:
        manager.resume()
    assert_same(state_of(*second), state_of(*run))


def test_rebind_and_offline_migration(run, tmp_path):
    optimizer, models = run
    ro.save(tmp_path / "a", optimizer, models)
    before = state_of(optimizer, models)
    models["unet"].d = nn.Linear(32, 32)
    fresh = {"unet.d.weight": "fresh", "unet.d.bias": "fresh"}
    assert actions(ro.migrate(tmp_path / "a", tmp_path / "b", model=models)) == fresh
    assert actions(ro.rebind(optimizer, models)) == fresh
    assert_same(state_of(optimizer, models), before)


def test_it_names_state_that_was_saved_by_position(run, tmp_path):
    optimizer, models = run
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    assert_same(ro.read_state(tmp_path / "optimizer.pt", model=models), state_of(*run))


def test_a_key_may_be_the_name_of_a_method(tmp_path):
    ro.save(tmp_path, *build(["train"]))
    assert set(ro.read_weights(tmp_path)) == {"train.weight", "train.bias"}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({}, "at least one"),
        ({"a.b": nn.ReLU()}, "without dots"),
        ({0: nn.ReLU()}, "not 0"),
        ({"vae": None}, r"model\['vae'\] must be a torch.nn.Module, not NoneType"),
        (nn.Linear(2, 2).state_dict(), "not Tensor"),
        ([nn.ReLU()], "or a dict of them, not list"),
    ],
)
def test_a_bad_dict_is_refused(run, tmp_path, model, message):
    with pytest.raises(ro.InvalidArgumentError, match=message):
        ro.save(tmp_path, run[0], model)
    with pytest.raises(ro.InvalidArgumentError, match=message):
        ro.rebind(run[0], model)


def resume_on_ranks(folder):
    def build_wrapped(seed, order):
        torch.manual_seed(seed)
        unet, encoder = Net(order), nn.Linear(8, 8)
        average = [param.detach().clone() for param in unet.parameters()]
        names = [name for name, _ in unet.named_parameters()]
        extras = {"list": average, "module": AveragedModel(encoder)}
        fully_shard(encoder)
        models = {"unet": nn.parallel.DistributedDataParallel(unet), "text_encoder": encoder}
        optimizer = ro.AdamW(nn.ModuleDict(models))
        return optimizer, models, extras, dict(zip(names, average, strict=True))

    optimizer, models, extras, first = build_wrapped(0, "abc")
    ro.save(folder, optimizer, models, extras=extras)
    optimizer, models, others, second = build_wrapped(1, "cba")
    ro.load(folder, optimizer, models, extras=others)
    assert_same(second, first)
    assert_same(others["module"].state_dict(), extras["module"].state_dict())


def test_several_ranks_with_wrappers_and_averages(tmp_path):
    on_ranks(2, resume_on_ranks, tmp_path)
    assert set(ro.read_weights(tmp_path)) == set(nn.ModuleDict(build()[1]).state_dict())
