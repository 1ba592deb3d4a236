"""A manifest does not grow as ranks times tensors, and a reader fetches only the lists it needs."""

import json

import pytest
import torch

import resilient_optim as ro
from resilient_optim.serialization.format.manifest import seal
from resilient_optim.serialization.opening import open_checkpoint
from tools.benchmarks.ranks import outline, plan_load, simulate

SHAPE = (2048, 4)


def test_1024_ranks_and_1000_parameters_need_only_a_small_manifest(tmp_path):
    simulate(tmp_path, 1024, 1000, SHAPE)
    assert (tmp_path / "manifest.json").stat().st_size < 4 << 20
    assert ro.inspect(tmp_path)["totals"]["parameters"] == 1000 * 2048 * 4
    plan = plan_load(tmp_path, outline(1000, (2050, 4)))
    assert plan.report.counts() == {"resized": 1000}
    momentum = plan.snapshot.optimizers["optimizer"].params["999"].slots["exp_avg"].parts[""]
    assert torch.equal(momentum.read(range(1, 4))[:, 0], torch.tensor([0.0, 1.0, 1.0]))
    with pytest.raises(ro.CorruptCheckpointError, match="index-0+-200000.safetensors .* missing"):
        momentum.read(range(4, 5))


@pytest.mark.parametrize(
    "split",
    [{"rows": 0}, {"rows": 1}, {"rows": 2048}, {"rows": -1}, {"writers": 9}, {"writers": "0"}],
)
def test_a_malformed_split_is_refused(tmp_path, split):
    simulate(tmp_path, 2, 1, SHAPE)
    assert open_checkpoint(tmp_path).tensors["0"].read()[-1, 0] == 1
    document = json.loads((tmp_path / "manifest.json").read_text())
    document["tensors"]["0"]["split"] |= split
    (tmp_path / "manifest.json").write_bytes(seal(document))
    with pytest.raises(ro.CorruptCheckpointError):
        ro.read_weights(tmp_path)
    assert not ro.verify(tmp_path)["ok"]
