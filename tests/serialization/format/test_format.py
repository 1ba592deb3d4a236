"""The files on disk are what docs/format.md says, and damage to them is never loaded."""

import gc
import json

import pytest
import torch
import xxhash
from safetensors.torch import load_file
from torch import nn

import resilient_optim as ro
from resilient_optim.schema.snapshot import DTYPES
from resilient_optim.serialization.opening import open_snapshot
from tests.support import Net, assert_same, everything, state_of, train


@pytest.fixture
def run(tmp_path):
    model = Net(width=300)
    optimizer = ro.Adam8bit(model)
    train(model, optimizer)
    ro.save(tmp_path, optimizer, model, step=3, extras={"epoch": 1})
    return optimizer, model


def shard(directory, section):
    (file,) = directory.glob(f"{section}-*.safetensors")
    return file


def test_the_official_library_opens_every_dtype_and_layout(tmp_path):
    model = nn.Linear(2, 2)
    for name in DTYPES:
        values = torch.arange(15).reshape(3, 5).to(getattr(torch, name))
        for shape, tensor in {"t": values.T, "scalar": values[1, 1], "empty": values[:0]}.items():
            model.register_buffer(f"{name}_{shape}", tensor)
    model.register_buffer("negated", torch.ones(3)._neg_view())
    ro.save(tmp_path, ro.AdamW(model), model)
    stored = load_file(shard(tmp_path, "model"))
    for name, tensor in model.state_dict().items():
        assert (stored[name].dtype, stored[name].tolist()) == (tensor.dtype, tensor.tolist())


def test_the_codes_decode_as_the_specification_says(run, tmp_path):
    stored, expected = load_file(shard(tmp_path, "optimizer")), state_of(run[0])["a.weight"]
    blocks = torch.arange(300) // 256

    codes = stored["a.weight/exp_avg::codes"].int()
    top = stored["a.weight/exp_avg::scales"].view(torch.int32)[:, blocks]
    size = (top - (127 - codes % 128) * 2**20).view(torch.float32)
    assert_same(
        torch.where(codes == 0, 0, torch.where(codes > 128, -size, size)), expected["exp_avg"]
    )

    codes = stored["a.weight/exp_avg_sq::codes"].int()
    top, bottom = stored["a.weight/exp_avg_sq::scales"].view(torch.int32)[:, blocks].unbind(-1)
    values = (bottom + (codes - 1) * ((top - bottom) // 253)).view(torch.float32)
    assert_same(torch.where(codes == 0, 0, values), expected["exp_avg_sq"])


def test_ranges_of_a_large_tensor_are_read_and_verified_alone(tmp_path):
    model = nn.Embedding(3000, 1000)
    ro.save(tmp_path, ro.AdamW(model), model)
    file = shard(tmp_path, "model")
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    stored = open_snapshot(tmp_path).weights["weight"].parts[""]
    assert_same(stored.read(range(1000, 1100)), model.weight.detach()[1000:1100])
    with pytest.raises(ro.CorruptCheckpointError, match="'weight' fails its checksum"):
        stored.read(range(2500, 2501))


def test_small_tensors_that_share_a_write_and_a_read_are_checked_each_by_itself(tmp_path):
    model, thresholds = (
        nn.ParameterList(torch.randn(16, 768) for _ in range(50)),
        gc.get_threshold(),
    )
    model[7].data[3, 3], model[49].data[-1, -1] = torch.nan, -torch.inf
    optimizer = ro.AdamW(model)
    ro.save(tmp_path, optimizer, model)
    assert json.loads((tmp_path / "manifest.json").read_text())["nonfinite"] == ["7", "49"]
    file, values = shard(tmp_path, "model"), model[30].detach().numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(values, b"oops" + values[4:]))
    with pytest.raises(ro.CorruptCheckpointError, match="'30' fails its checksum"):
        ro.load(tmp_path, optimizer, model)
    assert gc.get_threshold() == thresholds


def flip(position):
    def damage(file):
        data = bytearray(file.read_bytes())
        data[int(position * (len(data) - 1))] ^= 1
        file.write_bytes(data)

    return damage


DAMAGE = {
    "missing": lambda file: file.unlink(),
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-7]),
    "emptied": lambda file: file.write_bytes(b""),
    "longer": lambda file: file.write_bytes(file.read_bytes() + b" "),
    **{f"flipped-{position}": flip(position) for position in (0, 0.002, 0.5, 1)},
}


@pytest.mark.parametrize("target", ["manifest.json", "model-*", "optimizer-*", "extras-*"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_one_clear_error_and_changes_nothing(run, target, damage, tmp_path):
    train(run[1], run[0], 1)
    before = everything(*run)
    (file,) = tmp_path.glob(target)
    DAMAGE[damage](file)
    with pytest.raises(ro.CorruptCheckpointError, match=file.name) as error:
        ro.load(tmp_path, *run)
    assert "\n" not in str(error.value)
    assert_same(everything(*run), before)


def test_a_newer_format_asks_for_an_upgrade(run, tmp_path):
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    text = json.dumps(manifest | {"format_version": 99, "checksum": "0" * 16})
    sealed = text.replace("0" * 16, xxhash.xxh3_64_hexdigest(text.encode()), 1)
    (tmp_path / "manifest.json").write_text(sealed)
    with pytest.raises(ro.UnsupportedFormatError, match="version 99.*Upgrade"):
        ro.load(tmp_path, *run)


def test_nothing_there(run, tmp_path):
    with pytest.raises(ro.CheckpointNotFoundError, match="elsewhere"):
        ro.load(tmp_path / "elsewhere", *run)


def test_overwriting_is_asked_for_and_leaves_only_the_new_checkpoint(run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ro.CheckpointExistsError, match="overwrite=True"):
        ro.save(tmp_path, *run, step=4)
    assert ro.inspect(tmp_path)["step"] == 3
    ro.save(tmp_path, *run, step=4, overwrite=True)
    assert ro.inspect(tmp_path)["step"] == 4
    assert len(list(tmp_path.iterdir())) == 5


def test_odd_names_stay_names(tmp_path):
    names = ["__metadata__", "a/step", "a", "../up", "é [1]", "\x1b[31m", "a#2", "runtime/rng"]
    params = [(name, nn.Parameter(torch.randn(2))) for name in names]
    optimizer = ro.AdamW(params)
    for _, param in params:
        param.grad = torch.randn(2)
    optimizer.step()
    ro.save(tmp_path / "run", optimizer, nn.Identity())
    assert_same(ro.read_state(tmp_path / "run"), state_of(optimizer))
    assert len(load_file(shard(tmp_path / "run", "model"))) == len(names)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
