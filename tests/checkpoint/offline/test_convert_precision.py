"""`convert --state`: the sizes and errors that it prints are the real ones."""

import copy

import pytest
import torch
from safetensors.torch import load_file

import resilient_optim as ro
from resilient_optim.analysis import updates
from resilient_optim.containers import coding, lowrank
from resilient_optim.containers.factored import FACTORED
from resilient_optim.containers.lowrank import low_rank
from resilient_optim.schema.slots import Role, Slot
from resilient_optim.schema.snapshot import SlotState
from resilient_optim.serialization.format.shard_writer import ShardWriter
from resilient_optim.tensors import refs
from resilient_optim.tensors.refs import ComputedRef, MemoryRef, row_chunks
from tests.cli.helpers import (
    FIXTURES,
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


def shard(path):
    return load_file(next(path.glob("optimizer-*.safetensors")))


def flat(state, slot):
    return torch.cat([slots[slot].flatten() for slots in state.values()])


def adam_update(state, step=10):
    first = flat(state, "exp_avg") / (1 - 0.9**step)
    return first / ((flat(state, "exp_avg_sq") / (1 - 0.999**step)).sqrt() + 1e-8)


@pytest.mark.parametrize("state", ["bf16", "8bit", "factored", "lowrank:8"])
def test_the_printed_sizes_and_errors_are_real(tmp_path, state):
    trained(tmp_path / "a")
    result = roptim_json("convert", tmp_path / "a", tmp_path / "b", "--state", state)
    for side, name in ((result["inputs"][0], "a"), (result["output"], "b")):
        assert side["state_bytes"] == sum(t.nbytes for t in shard(tmp_path / name).values())
    assert result["output"]["state_bytes"] < result["inputs"][0]["state_bytes"]

    model = Net()
    optimizer = torch.optim.AdamW(model.named_parameters())
    report = ro.load(tmp_path / "b", optimizer, model)
    assert report.entries["a.weight"].action == "converted"
    error = distance(adam_update(state_of(optimizer, model)), adam_update(saved(tmp_path / "a")))
    assert result["error"]["update"] == pytest.approx(error, rel=1e-3)
    assert not result["error"]["sampled"]
    train(model, optimizer)
    assert all(param.isfinite().all() for param in model.parameters())


def test_the_error_of_a_large_checkpoint_is_estimated_from_a_sample(tmp_path, monkeypatch):
    trained(tmp_path / "a")
    exact = ro.convert(tmp_path / "a", tmp_path / "b", state="8bit")["error"]
    monkeypatch.setattr(updates, "EXACT_ELEMENTS", 100)
    monkeypatch.setattr(updates, "_WINDOW_ELEMENTS", 128)
    assert (
        "from a sample"
        in roptim("convert", tmp_path / "a", tmp_path / "c", "--state", "8bit").stdout
    )
    sampled = ro.convert(tmp_path / "a", tmp_path / "d", state="8bit")["error"]
    assert sampled["update"] == pytest.approx(exact["update"], rel=0.2)


def test_8bit_to_fp32_and_back_gives_the_same_codes(tmp_path):
    trained(tmp_path / "a", ro.Adam8bit)
    roptim("convert", tmp_path / "a", tmp_path / "b", "--state", "fp32")
    roptim("convert", tmp_path / "b", tmp_path / "c", "--state", "8bit")
    assert "a.weight/exp_avg::codes" not in shard(tmp_path / "b")
    assert_same(shard(tmp_path / "c"), shard(tmp_path / "a"))


def test_8bit_second_moments_are_within_five_percent(tmp_path):
    source = FIXTURES / "torch_named"
    roptim("convert", source, tmp_path / "b", "--state", "8bit")
    after = saved(tmp_path / "b")
    for name, slots in saved(source).items():
        assert distance(after[name]["exp_avg_sq"], slots["exp_avg_sq"]) < 0.05


def test_another_tools_size_is_what_it_takes_on_disk(tmp_path):
    source = FIXTURES / "bnb_adamw8bit"
    result = roptim_json("convert", source, tmp_path / "b", "--state", "fp32")
    size = result["inputs"][0]["state_bytes"]
    assert roptim_json("convert", source, tmp_path / "c")["output"]["state_bytes"] == size
    assert size == ro.inspect(source)["totals"]["state_bytes"]
    assert size < (source / "optimizer.pt").stat().st_size < result["output"]["state_bytes"]
    assert ro.inspect(tmp_path / "b")["totals"]["state_bytes"] == result["output"]["state_bytes"]


@pytest.mark.parametrize("case", sorted(p.name for p in FIXTURES.iterdir() if p.is_dir()))
def test_every_fixture_converts_and_is_diagnosed(tmp_path, case):
    source = FIXTURES / case
    roptim("convert", source, tmp_path / "b")
    mended = case == "ai_toolkit_adam8bit"
    differences = ro.diff(source, tmp_path / "b")
    assert bool(differences["values"]) == mended
    assert differences["same"] != case.startswith("ai_toolkit")  # Automagic's unused slots go
    roptim("convert", source, tmp_path / "c", "--state", "8bit")
    roptim("inspect", source, "--stats", status=int(mended))
    roptim("inspect", tmp_path / "c", "--stats")


def test_state_without_names_converts_by_position(tmp_path):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer)
    (tmp_path / "in").mkdir()
    torch.save(optimizer.state_dict(), source := tmp_path / "in" / "optimizer.pt")
    assert "by position" in roptim("inspect", source, "--stats").stdout
    assert "by position" in roptim("convert", source, tmp_path / "b", "--state", "bf16").stdout
    fresh = torch.optim.AdamW(model.parameters())
    ro.load(tmp_path / "b", fresh)
    for param in model.parameters():
        expected = optimizer.state[param]["exp_avg"].bfloat16().float()
        torch.testing.assert_close(fresh.state[param]["exp_avg"], expected, rtol=2**-7, atol=0)
    assert "by name" in refusal("convert", source, tmp_path / "c", "--to", "dcp")


def test_a_copy_of_the_weights_is_never_narrowed(tmp_path):
    trained(tmp_path / "a", ro.MADGRAD)
    for state in ("8bit", "bf16", "lowrank:2", "factored"):
        ro.convert(tmp_path / "a", tmp_path / "b", state=state, overwrite=True)
        assert_same(flat(saved(tmp_path / "b"), "x0"), flat(saved(tmp_path / "a"), "x0"))


@pytest.mark.parametrize("through_fp32", [False, True])
def test_low_rank_momentum_does_not_blow_up_dead_columns(tmp_path, through_fp32):
    model = tensors(w=(64, 32))
    optimizer = ro.AdamW(model, lr=1e-3, weight_decay=0)
    gradients = gradients_for(model)
    gradients["w"][:, 5] = 0
    push(model, optimizer, gradients, 10)
    ro.save(tmp_path / "a", optimizer, model)
    ro.convert(tmp_path / "a", path := tmp_path / "b", state="lowrank:4")
    if through_fp32:
        ro.convert(tmp_path / "b", path := tmp_path / "c", state="fp32")
    ro.load(path, optimizer, model)
    before = copy.deepcopy(model)
    push(model, optimizer, gradients)
    assert (model["w"] - before["w"]).abs().max() < 10e-3


@pytest.mark.parametrize("shape", [(70, 24), (24, 70), (12, 5, 6)])
@pytest.mark.parametrize("storage", [FACTORED, low_rank(5), low_rank(5, "dct3")])
def test_lossy_containers_come_out_the_same_in_pieces(monkeypatch, shape, storage):
    monkeypatch.setattr(refs, "row_chunks", lambda shape: row_chunks(shape, 100))
    monkeypatch.setattr(lowrank, "_SLAB_ELEMENTS", 300)
    values = torch.rand(shape)
    slot = Slot(Role.AVERAGE, 2, storage=storage).resolve(shape)
    whole, pieces = coding.encode(storage, values), coding.encoded(slot, MemoryRef(values))
    torch.testing.assert_close({n: ref.read() for n, ref in pieces.parts.items()}, whole.parts)
    ref = coding.decoded(pieces)
    rows = torch.cat([ref.read(rows) for rows in row_chunks(shape, 100)])
    torch.testing.assert_close(rows, whole.decode())


def test_8bit_output_reads_each_row_once_and_never_the_whole(monkeypatch):
    monkeypatch.setattr(coding, "_ENCODED_ELEMENTS", 1000)
    values, asked = torch.rand(100, 96), []

    def read(rows):
        asked.append(rows)
        return values[rows.start : rows.stop]

    slot = Slot(Role.AVERAGE, 2).resolve(values.shape, "8bit")
    parts = coding.encoded(slot, ComputedRef(values.shape, "float32", read)).parts
    order = ShardWriter("", parts).tensors
    assert_same(
        {n: ref.read() for n, ref in order.items()}, coding.encode(slot.storage, values).parts
    )
    assert [row for rows in asked for row in rows] == list(range(100))
    # In any other order and pieces, the values are the same.
    ref = coding.decoded(SlotState(slot, dict(reversed(parts.items()))))
    parts["codes"].read(range(3, 40))
    assert_same(ref.read(range(13, 77)), coding.encode(slot.storage, values).decode()[13:77])


@pytest.mark.parametrize(
    "name", ["Automagic", "SM3", "MADGRAD", "Lion", "AdamMini", "MicroAdam", "DCTAdamW", "Trion"]
)
def test_every_optimizer_goes_through_every_command(tmp_path, name):
    def build(model):
        if name == "Trion":
            matrices = [(n, p) for n, p in model.named_parameters() if p.ndim > 1]
            options = {"rank": 4, "ns_type": "torch", "scaling_type": "kj"}
            return ro.Trion([{"params": matrices, "use_muon": True, **options}])
        options = {
            "MicroAdam": {"m": 3, "lr": 1e-3, "quant_block_size": 64},
            "DCTAdamW": {"lr": 1e-3, "weight_decay": 0.0, "rank": 4},
        }
        return getattr(ro, name)(model, **options.get(name, {}))

    model = tensors(matrix=(40, 32), kernel=(4, 4, 3, 3), vector=(7,), scalar=())
    shake(model, optimizer := build(model), 3)
    ro.save(a := tmp_path / "a", optimizer, model)
    assert "errors" not in roptim("inspect", a, "--stats", "--html", tmp_path / "a.html").stdout
    for state in ("8bit", "factored", "lowrank:2", "fp32"):
        roptim("convert", a, tmp_path / "b", "--state", state, "--overwrite")
        ro.load(tmp_path / "b", fresh := build(model), model)
        shake(model, fresh, 1)
    roptim("merge", a, tmp_path / "b", "-o", tmp_path / "c", "--mode", "average")
    roptim("diff", a, tmp_path / "c", "--tolerance", 0.1 if name == "MicroAdam" else 1e-2)
    roptim("convert", a, tmp_path / "a.pt", "--to", "torch")
    assert torch.load(tmp_path / "a.pt", weights_only=True)["state"]
