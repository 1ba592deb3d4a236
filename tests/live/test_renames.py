"""Models that torch's `load_state_dict` treats specially: renaming, lazy and meta ones."""

import pytest
import torch
from torch import nn

import resilient_optim as ro
from tests.migration.edits import migrated, trained
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("error::resilient_optim.ResilientOptimWarning")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("migrate", [False, True])
def test_the_old_weight_norm(migrate, tmp_path):
    old = nn.Sequential(nn.utils.weight_norm(nn.Linear(16, 16)))
    _, _, before = trained(tmp_path, model=old)
    new = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)))
    _, after = migrated(tmp_path, new, migrate=migrate)
    assert_same(new(torch.ones(16)), old(torch.ones(16)))
    assert_same(after["0.parametrizations.weight.original1"], before["0.weight_v"])


class Overriding(nn.ModuleDict):
    def _load_from_state_dict(self, state, prefix, *rest):
        rename(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)


def rename(module, state, prefix, *_):
    for key in [key for key in state if key.startswith(f"{prefix}fc.")]:
        state[key.replace("fc.", "proj.")] = state.pop(key)


@pytest.mark.parametrize("kind", [Overriding, nn.ModuleDict])
def test_a_module_that_renames_its_own_keys(kind, tmp_path):
    old, _, before = trained(tmp_path, model=nn.ModuleDict({"fc": nn.Linear(4, 4)}))
    new = kind({"proj": nn.Linear(4, 4)})
    if kind is nn.ModuleDict:
        new.register_load_state_dict_pre_hook(rename)
    param = new.proj.weight
    assert_same(migrated(tmp_path, new, migrate=False)[1]["proj.bias"], before["fc.bias"])
    assert new.proj.weight is param
    assert_same(param, old.fc.weight)


@pytest.mark.parametrize("kind", [ro.AdamW, torch.optim.AdamW])
def test_lazy_and_meta_modules_are_told_how_to_get_memory(kind, tmp_path):
    old, _, _ = trained(tmp_path, kind, nn.Linear(4, 4))
    lazy, meta = nn.LazyLinear(4), nn.Linear(4, 4, device="meta")
    with pytest.raises(ro.InvalidArgumentError, match="weight is lazy.*forward"):
        migrated(tmp_path, lazy, kind)
    for weights in (True, False):
        with pytest.raises(ro.ResilientOptimError, match="weight.* on the meta device"):
            migrated(tmp_path, meta, kind, weights=weights)
    lazy(torch.ones(4))
    migrated(tmp_path, lazy, kind)
    assert_same(lazy.state_dict(), old.state_dict())


@pytest.mark.parametrize("weights", [True, "keep_changed"])
@pytest.mark.parametrize("width", [4, 64])
@pytest.mark.parametrize("was", ["zeros", "the saved weights"])
def test_uninitialised_memory_is_no_change_on_purpose(was, width, weights, tmp_path):
    old, _, _ = trained(tmp_path, model=nn.Linear(width, width))
    model = nn.Linear(width, width, device="meta").to_empty(device="cpu")
    # What an allocator hands out, made repeatable: earlier contents, and its own bookkeeping.
    model.load_state_dict({k: v * (was != "zeros") for k, v in old.state_dict().items()})
    bits = model.weight.data.view(-1).view(torch.int32)
    if was == "zeros":
        bits[old.weight.abs().argmin()] = 4
    else:
        bits[:4].view(torch.int64).fill_(0x7F5A_30F0_1230)
    migrated(tmp_path, model, weights=weights)
    assert_same(model.state_dict(), old.state_dict())
