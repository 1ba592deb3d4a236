"""Checkpoints that the real DeepSpeed writes on three ranks, and a run that FSDP2 takes over."""

import json
import os
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import resilient_optim as ro
from tests.algos.sharding.launch import run_checks
from tests.cli.helpers import distance, roptim, roptim_json
from tests.serialization.foreign.cases import assert_same, flat
from tests.serialization.foreign.zero_model import (
    LAST,
    SAVED_AT,
    Tiny,
    batch,
    groups,
    mean_over_ranks,
    schedule,
)
from tests.support import python


def test_with_the_real_library(tmp_path):
    """One test, so that DeepSpeed is started once however the tests are spread over workers."""
    written = tmp_path
    launch = ["-m", "tests.algos.sharding.launch", "tests.serialization.foreign.zero_jobs"]
    python(*launch, written, 3, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, timeout=600)
    for job in ("stage_1", "stage_2", "stage_3"):
        the_state_and_the_weights_are_deepspeeds(written, job)
    for job in ("8_bits", "our_8_bits"):
        partitions_in_codes_are_decoded(written, job)
    every_command_reads_a_trainers_folder(written, tmp_path / "outputs")
    deepspeeds_own_folder_is_a_run(written, tmp_path / "outputs")
    zero_3_on_three_ranks_goes_on_under_fsdp2_on_two(written)


def truth(folder):
    return torch.load(folder / "truth")


def the_state_and_the_weights_are_deepspeeds(written, job):
    folder = written / f"check_{job}"
    wanted = truth(folder)["state"]
    steps = {key.replace("/master", "/step"): torch.tensor(5.0) for key in wanted}
    assert_same(flat(ro.read_state(folder / "run")), steps | wanted)

    model, original = Tiny(seed=1), Tiny()
    optimizer = torch.optim.AdamW(groups(model))
    report = ro.load(folder / "run", optimizer, model, extras={"scheduler": schedule(optimizer)})
    assert (report.step, report.extras["epoch"], report.warnings) == (SAVED_AT, 2, [])
    assert any("'args' is left behind" in note for note in report.notes)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([7e-3, 14e-3, 7e-3])
    frozen = original.pos.weight if job == "stage_3" else original.pos.weight.bfloat16().float()
    assert torch.equal(model.pos.weight, frozen)
    assert torch.equal(model.shift, original.shift)
    assert torch.equal(model.head.weight, wanted["embed.weight/master"])


def partitions_in_codes_are_decoded(written, job):
    state, exact = (ro.read_state(written / f"check_{each}/run") for each in (job, "stage_3"))
    for name, slots in exact.items():
        for slot, values in slots.items():
            assert distance(state[name][slot], values) < 0.15, (name, slot)


def every_command_reads_a_trainers_folder(written, tmp_path):
    run, wanted = written / "check_trainer/run", truth(written / "check_trainer")["state"]
    found = flat(ro.read_state(run))
    assert_same({key: found[key] for key in found if not key.endswith("/step")}, wanted)
    masters = {key: values for key, values in wanted.items() if key.endswith("/master")}
    assert roptim_json("verify", run)["ok"]
    assert roptim_json("inspect", run, "--stats")["step"] == 2
    roptim("convert", run, tmp_path / "ours")
    roptim("diff", run, tmp_path / "ours")
    roptim("merge", run, run, "-o", tmp_path / "mean", "--mode", "average")
    roptim("migrate", run, tmp_path / "migrated", "--model", run / "checkpoint-2")
    roptim("copy", run, tmp_path / "copy")
    roptim("export", run, tmp_path / "model")
    exported = load_file(tmp_path / "model/model.safetensors")
    assert_same({f"{name}/master": weight for name, weight in exported.items()}, masters)
    for output in ("ours", "mean", "migrated", "copy"):
        weights = ro.read_weights(tmp_path / output)
        assert torch.equal(weights["lm_head.weight"], wanted["model.embed_tokens.weight/master"])


def deepspeeds_own_folder_is_a_run(written, tmp_path):
    run = tmp_path / "run"
    roptim("copy", written / "check_stage_3/run", run, "--all")
    (run / "latest").write_bytes(b"\xef\xbb\xbfglobal_step4\r\n")
    assert ro.inspect(run)["step"] == 4
    (run / "latest").write_text("global_step5")
    roptim("prune", run, "--keep-last", 1)
    assert sorted(os.listdir(run)) == ["global_step5", "latest"]


def losses_under_fsdp2(folder, kind, weights_only=False):
    model, mesh = Tiny(seed=1), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    assert all(isinstance(param, DTensor) for param in model.parameters())
    optimizer = kind(groups(model))
    scheduler = schedule(optimizer)
    ro.load(folder.parent / "check_stage_3/run", optimizer, model, extras={"scheduler": scheduler})
    if weights_only:
        optimizer.state.clear()
    losses = []
    for step in range(SAVED_AT, LAST):
        optimizer.zero_grad()
        (loss := model(batch(step))).backward()
        optimizer.step()
        scheduler.step()
        losses.append(mean_over_ranks(loss))
    return losses


def check_going_on(folder):
    losses = {
        "torch": losses_under_fsdp2(folder, torch.optim.AdamW),
        "ours": losses_under_fsdp2(folder, ro.AdamW),
        "8 bits": losses_under_fsdp2(folder, ro.Adam8bit),
        "no state": losses_under_fsdp2(folder, torch.optim.AdamW, weights_only=True),
    }
    if dist.get_rank() == 0:
        folder.write_text(json.dumps(losses))


def check_shards_in_safetensors(folder):
    model = fully_shard(Tiny(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    weights, state = get_state_dict(model, torch.optim.AdamW(groups(model)))
    weights = {name: shard.clone() for name, shard in weights.items()}  # it refuses tied ones
    writer = dcp.FileSystemWriter(folder, serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save({"model": weights, "optimizer": state}, storage_writer=writer)
    assert_same(ro.read_weights(folder), Tiny().state_dict())


def zero_3_on_three_ranks_goes_on_under_fsdp2_on_two(written):
    (written / "rendezvous").unlink(missing_ok=True)
    run_checks(sys.modules[__name__], written, 2)
    own = truth(written / "check_stage_3")["losses"]
    gaps = {
        name: max(abs(loss / wanted - 1) for loss, wanted in zip(losses, own, strict=True))
        for name, losses in json.loads((written / "check_going_on").read_text()).items()
    }
    assert max(gaps["torch"], gaps["ours"]) < 1e-6
    assert gaps["8 bits"] < 2e-4 < 2e-3 < gaps["no state"]
