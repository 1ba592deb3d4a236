"""The containers that state comes in, and the optimizers that it comes from."""

import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

from resilient_optim.containers.coding import decoded
from resilient_optim.declarations.registry import by_class, class_name
from resilient_optim.schema.slots import Role
from resilient_optim.serialization import foreign
from resilient_optim.serialization.store.local import LocalStore
from resilient_optim.tensors.portable import from_portable
from tests.serialization.foreign.cases import Twins, assert_same, train, truth, values, why_unnamed

STOCK = [
    "Adam",
    "AdamW",
    "RAdam",
    "NAdam",
    "Adamax",
    "Adafactor",
    "RMSprop",
    "SGD",
    "Adagrad",
    "Adadelta",
    "ASGD",
    "Rprop",
]


@pytest.mark.parametrize("name", STOCK)
def test_stock_optimizers_are_recognised(name, tmp_path):
    model, kind = Twins(), getattr(torch.optim, name)
    optimizer = train(kind(model.parameters(), **({"momentum": 0.9} if name == "SGD" else {})))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "a")
    snapshot = foreign.read(tmp_path / "a")
    state = snapshot.optimizers["optimizer"]
    assert (state.name, state.family) == (class_name(kind), by_class(kind).family)
    assert_same(values(snapshot), truth(optimizer, model))


@pytest.mark.parametrize("form", ["zip", "legacy", "deflated"])
def test_a_training_dictionary(form, tmp_path):
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3)).bfloat16()
    model = model.to(memory_format=torch.channels_last)
    optimizer = train(torch.optim.AdamW(model.parameters(), lr=np.float64(0.25)))
    content = {
        "model_state_dict": {f"_orig_mod.{k}": v for k, v in model.state_dict().items()},
        "optimizer_state_dict": optimizer.state_dict(),
        "lr_scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3]).state_dict(),
        "iter_num": 7,
        "best_loss": np.float32(0.5),
        "numpy_rng": np.random.get_state(),
    }
    file = tmp_path / "a.pth.tar"
    torch.save(content, file, _use_new_zipfile_serialization=form != "legacy")
    if form == "deflated":
        with zipfile.ZipFile(file) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(name, data)
    snapshot = foreign.read(file)
    assert_same(values(snapshot), truth(optimizer, model))
    assert snapshot.step == 7
    assert snapshot.optimizers["optimizer"].groups[0].options["lr"] == 0.25
    assert snapshot.extras["best_loss"].load() == 0.5
    assert from_portable(snapshot.extras["scheduler"].load()) == content["lr_scheduler"]
    assert sum(weight.buffer for weight in snapshot.weights.values()) == 3
    assert torch.equal(
        snapshot.weights["2.weight"].parts[""].read(range(1, 3)), model[2].weight[1:3]
    )


def test_two_models_with_an_optimizer_each(tmp_path):
    nets = nn.ModuleDict({"G": nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)), "D": Twins()})
    optimizers = {f"opt_{k}": train(torch.optim.Adam(v.parameters())) for k, v in nets.items()}
    torch.save({k: v.state_dict() for k, v in {**nets, **optimizers}.items()}, tmp_path / "a.pt")
    snapshot = foreign.read(tmp_path / "a.pt")
    assert list(snapshot.optimizers) == ["opt_G", "opt_D"]
    assert_same(
        values(snapshot), truth(optimizers["opt_G"], nets) | truth(optimizers["opt_D"], nets)
    )


def test_files_of_several_steps(tmp_path):
    model = Twins()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in (2, 4):
        torch.save(train(optimizer).state_dict(), tmp_path / f"optimizer_{step}.pt")
    torch.save(model.state_dict(), tmp_path / "model.pt")
    assert "pass the file of one" in why_unnamed(foreign.read(tmp_path))
    snapshot = foreign.read(tmp_path / "optimizer_4.pt")
    assert_same(values(snapshot), truth(optimizer, model))
    assert not snapshot.weights


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["named", "flattened", "positional"])
def test_distributed_checkpoints(form, tmp_path):
    model = Twins()
    optimizer = train(torch.optim.AdamW(model.parameters()))
    options = StateDictOptions(flatten_optimizer_state_dict=form == "flattened")
    weights, state = get_state_dict(model, optimizer, options=options)
    state = optimizer.state_dict() if form == "positional" else state
    dcp.save({"app": {"model": weights, "optim": state}}, checkpoint_id=tmp_path, no_dist=True)
    snapshot = foreign.read(tmp_path)
    assert_same(values(snapshot), truth(optimizer, model))
    assert torch.equal(snapshot.weights["first.bias"].parts[""].read(), model.first.bias)


def test_an_unknown_optimizer_promises_nothing(tmp_path):
    state = {0: {"trace": torch.ones(2, 3), "count": 4}}
    torch.save({"state": state, "param_groups": [{"params": [0], "lr": 1}]}, tmp_path / "a.pt")
    snapshot = foreign.read(tmp_path)
    param = snapshot.optimizers["optimizer"].params["0"]
    assert param.shape == (2, 3)
    assert {state.slot.role for state in param.slots.values()} == {Role.OTHER}
    assert "not one that we know" in snapshot.notes[0]


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_torchaos_codes_decode_as_torchao_decodes_them(name, tmp_path):
    torchao = pytest.importorskip("torchao.optim")
    model = nn.Linear(33, 256, bias=False)  # Rows end inside blocks, and inside bytes.
    with torch.compiler.set_stance("force_eager"):
        optimizer = train(getattr(torchao, name)(model.parameters()))
    torch.save(optimizer.state_dict(), tmp_path / "a.pt")
    wanted = optimizer.state[model.weight]["exp_avg"].dequantize()
    ref = decoded(foreign.read(tmp_path).optimizers["optimizer"].params["0"].slots["exp_avg"])
    assert torch.equal(ref.read(), wanted)
    assert torch.equal(ref.read(range(7, 100)), wanted[7:100])


@pytest.mark.parametrize(
    ("name", "family"), [("SGD8bit", "sgd"), ("RMSprop8bit", "rmsprop"), ("Adagrad8bit", "adagrad")]
)
def test_bitsandbytes_with_one_slot_is_not_taken_for_lion(name, family, tmp_path):
    kind = getattr(pytest.importorskip("bitsandbytes.optim"), name)
    options = {"momentum": 0.9} if family == "sgd" else {}
    optimizer = train(kind(nn.Linear(64, 64).parameters(), lr=0.1, **options))
    torch.save(optimizer.state_dict(), tmp_path / "a.pt")
    assert foreign.read(tmp_path).optimizers["optimizer"].family == family


def test_only_the_rows_asked_for_are_read(tmp_path, monkeypatch):
    model = nn.Linear(1024, 1024)
    optimizer = train(torch.optim.AdamW(model.parameters()), steps=1)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "a")
    sizes, read_into = [], LocalStore.read_into

    def counting(self, name, offset, buffer):
        sizes.append(len(buffer))
        read_into(self, name, offset, buffer)

    monkeypatch.setattr(LocalStore, "read_into", counting)
    param = foreign.read(tmp_path / "a").optimizers["optimizer"].params["weight"]
    rows = param.slots["exp_avg"].parts[""].read(range(500, 504))
    assert torch.equal(rows, optimizer.state[model.weight]["exp_avg"][500:504])
    assert sum(sizes) < (tmp_path / "a").stat().st_size / 50
