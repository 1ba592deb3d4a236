"""Checkpoints that several ranks wrote, and what can be wrong with their folders."""

import shutil
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict

import resilient_optim as ro
from resilient_optim.serialization import foreign
from resilient_optim.serialization.exports import torch_file
from resilient_optim.serialization.foreign.parsing import archives, files
from resilient_optim.serialization.foreign.parsing.pickles import objects
from tests.cli.helpers import refusal
from tests.s3_servers import moto_server  # noqa: F401
from tests.serialization.foreign.cases import Twins, assert_same, flat, train, truth
from tests.support import ROOT, python

FIXTURES = ROOT / "tests" / "fixtures" / "sharded"
CASES = sorted(path.name for path in FIXTURES.iterdir() if path.is_dir())
RANK = "bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt"


def expected(case):
    return load_file(FIXTURES / case / "expected.safetensors")


def step_of(case, tmp_path):
    [step] = (FIXTURES / case / "checkpoint").glob("global_step*")
    return shutil.copytree(step, tmp_path / case)


def rewrite(file, change):
    """Edit one of DeepSpeed's files, less the objects in it, which only DeepSpeed can build."""
    tree = archives.load(files.locate(file, None))
    held = tree.get("optimizer_state_dict", tree)
    for key in [key for key, value in held.items() if any(objects(value))]:
        del held[key]
    change(held)
    with open(file.with_name("new"), "wb") as stream:
        torch_file.save(tree, stream, lambda count: None)
    file.with_name("new").replace(file)


@pytest.mark.parametrize("case", CASES)
def test_every_fixture_decodes(case):
    assert_same(flat(ro.read_state(FIXTURES / case)), expected(case))
    weights = ro.read_weights(FIXTURES / case)
    assert torch.equal(weights["head.weight"], weights["embed.weight"])
    assert weights["pos.weight"].shape == (9, 23)
    assert ro.verify(FIXTURES / case)["ok"]


@pytest.mark.parametrize("case", ["ds_zero2_bf16", "ds_zero3_bf16", "ds_universal_from_zero3"])
def test_any_rows_of_the_masters_can_be_read(case):
    for name, weight in foreign.read(FIXTURES / case).weights.items():
        if not weight.frozen:
            whole = expected(case)[f"{name}/master"]
            for rows in (range(1, len(whole) - 1), range(len(whole) - 2, len(whole)), range(0)):
                assert torch.equal(weight.parts[""].read(rows), whole[rows.start : rows.stop])


def test_deepspeed_is_not_imported():
    code = "import sys, resilient_optim as ro; ro.read_weights(sys.argv[1]); print(*sys.modules)"
    assert "deepspeed" not in python("-c", code, FIXTURES / "ds_zero3_bf16").split()


def test_zero_on_s3(moto_server):  # noqa: F811
    url, root = moto_server.new_bucket(), FIXTURES / "ds_zero3_bf16" / "checkpoint"
    for file in filter(lambda path: path.is_file(), root.rglob("*")):
        key, bucket = f"run/{file.relative_to(root)}", url.removeprefix("s3://")
        moto_server.client().put_object(Bucket=bucket, Key=key, Body=file.read_bytes())
    state = ro.read_state(f"{url}/run", storage_options=moto_server.storage_options)
    assert torch.equal(state["norm.bias"]["master"], expected("ds_zero3_bf16")["norm.bias/master"])


@pytest.mark.parametrize("case", ["ds_zero1_bf16", "ds_zero3_bf16", "ds_universal_from_zero3"])
def test_one_file_alone_is_refused(case, tmp_path):
    for file in (FIXTURES / case).rglob("*_state*.pt"):
        for path in (file, shutil.copy(file, tmp_path / "optimizer.pt")):
            assert "only a part of a DeepSpeed checkpoint" in refusal("inspect", path)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("ds_zero2_bf16", RANK.format(0)),
        ("ds_zero2_bf16", RANK.format(1)),
        ("ds_zero2_bf16", "mp_rank_00_model_states.pt"),
        ("ds_zero3_bf16", "zero_pp_rank_1_mp_rank_00_model_states.pt"),
        ("ds_universal_from_zero2", "zero/norm.bias/exp_avg_sq.pt"),
        ("ds_universal_from_zero2", "zero/norm.bias/step.pt"),
    ],
)
def test_a_missing_file_is_named(case, name, tmp_path):
    (step_of(case, tmp_path) / name).unlink()
    with pytest.raises(ro.CorruptCheckpointError, match=name[-15:]):
        ro.read_state(tmp_path / case)
    assert not ro.verify(tmp_path / case)["ok"]


@pytest.mark.parametrize("case", ["ds_zero2_bf16", "ds_zero3_bf16"])
def test_a_flipped_bit_in_a_partition_is_found(case, tmp_path):
    file = step_of(case, tmp_path) / RANK.format(1)
    with zipfile.ZipFile(file) as archive:
        largest = max(archive.infolist(), key=lambda info: info.file_size)
    data = bytearray(file.read_bytes())
    data[largest.header_offset + largest.file_size // 2] ^= 1
    file.write_bytes(data)
    assert "fails its CRC check" in refusal("convert", file.parent, tmp_path / "out")
    assert not ro.verify(file.parent)["ok"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda held: held["base_optimizer_state"]["state"][0].update(step=4), "step count"),
        (lambda held: held.update(partition_count=[3, 3]), "number of ranks"),
        (lambda held: held["single_partition_of_fp32_groups"].reverse(), "sizes"),
        (lambda held: held["base_optimizer_state"]["state"][0].update(exp_avg=torch.ones(9)), "'e"),
    ],
)
def test_ranks_that_disagree_are_refused(change, message, tmp_path):
    rewrite(step_of("ds_zero2_bf16", tmp_path) / RANK.format(1), change)
    assert message in refusal("inspect", tmp_path / "ds_zero2_bf16")


def test_model_parallel_files_are_refused(tmp_path):
    step = step_of("ds_zero2_bf16", tmp_path)
    shutil.copy(step / "mp_rank_00_model_states.pt", step / "mp_rank_01_model_states.pt")
    assert "tensor, pipeline or expert parallelism" in refusal("inspect", step)


@pytest.mark.parametrize("decoupled", [True, False])
def test_fused_adams_options_are_read_as_torchs(decoupled, tmp_path):
    def as_fused(held):
        inner = held["base_optimizer_state"]
        for index, group in enumerate(inner["param_groups"]):
            kept = {key: group[key] for key in ("params", "lr", "betas", "eps", "weight_decay")}
            inner["param_groups"][index] = kept | {"bias_correction": True, "step": 5}
            del inner["state"][index]["step"]

    step, config = step_of("ds_zero2_bf16", tmp_path), {"adam_w_mode": decoupled}
    for rank in range(2):
        rewrite(step / RANK.format(rank), as_fused)
    optimizer = {"optimizer": {"type": "Adam", "params": config}}
    rewrite(step / "mp_rank_00_model_states.pt", lambda held: held["ds_config"].update(optimizer))
    assert_same(flat(ro.read_state(step)), expected("ds_zero2_bf16"))
    name = foreign.read(step).optimizers["optimizer"].name
    assert name == ("torch.optim.AdamW" if decoupled else "torch.optim.Adam")


def test_accelerates_two_folders_open_together(tmp_path):
    folder = shutil.copytree(FIXTURES / "fsdp1_sharded", tmp_path / "checkpoint-5")
    torch.save({"last_epoch": 5}, folder / "scheduler.bin")
    full = torch.load(FIXTURES / "fsdp1_full" / "pytorch_model_fsdp.bin")
    for place in (tmp_path, folder, folder / "optimizer_0"):
        assert_same(ro.read_weights(place), full)
    assert list(foreign.read(folder).extras) == ["scheduler"]
    (folder / "pytorch_model_fsdp_0" / ".metadata").unlink()
    assert "lacks .metadata" in refusal("inspect", folder)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("single_file", [True, False])
def test_distributed_checkpoints_in_safetensors(single_file, tmp_path):
    model = Twins()
    optimizer = train(torch.optim.AdamW(model.parameters()))
    weights, state = get_state_dict(model, optimizer)
    writer = dcp.FileSystemWriter(
        tmp_path, single_file, serialization_format=SerializationFormat.SAFETENSORS
    )
    dcp.save({"model": weights, "optim": state}, storage_writer=writer, no_dist=True)
    assert_same(flat(ro.read_state(tmp_path)), truth(optimizer, model))
    assert_same(ro.read_weights(tmp_path), model.state_dict())
