"""A seeded share of each campaign in tools/campaigns, and the faults that need a set-up."""

import resource
import signal
import threading
from unittest import mock

import pytest
import torch

import resilient_optim as ro
from resilient_optim.serialization.format import manifest
from resilient_optim.serialization.opening import open_checkpoint
from resilient_optim.serialization.store.s3 import S3Store
from tests.checkpoint.manager.helpers import advance, edit_manifest, filled, resumed
from tests.s3_servers import KEY, SECRET
from tests.support import python
from tools.campaigns import damage, faults, fuzz
from tools.campaigns.subject import Place, Subject, unlisted_files


def test_kills():
    said = python("-m", "tools.campaigns.kills", "--count", 15)
    assert "15  kills, each followed by a bit-exact resume" in said


@pytest.mark.parametrize(("first", "mode"), list(enumerate(faults.MODES)))
def test_failing_calls(disk, first, mode):
    tally = faults.campaign(disk, mode, stride=41 if mode == "full disk" else 19, first=first * 4)
    assert any("an error" in outcome for outcome in tally)


def test_flips_and_cuts(disk):
    assert damage.campaign(disk, 40).total() == 40


def test_fuzzed_manifests(disk):
    tally, failures = fuzz.campaign(disk, 80)
    assert failures == [] and tally["load: refused"] > 10


def test_a_disk_that_takes_no_more(subject, disk):
    """The system itself cuts a write short here, and refuses the next."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    with subject.manager(disk, keep_last=1) as run:
        digests = advance(subject, run, 1)
        with pytest.raises(ro.StorageError, match="Cannot write"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
            try:
                run.save(2, blocking=True)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert resumed(disk) == (1, digests[1]) and unlisted_files(disk) == []
        advance(subject, run, 1)
        assert run.steps() == [2]


def test_a_restart_mid_upload_and_ranged_reads(s3_server):
    place = Place(s3_server.new_bucket() + "/run", s3_server.storage_options)
    subject, request, calls = Subject(1500), S3Store._request, []
    once, together = threading.Lock(), threading.Barrier(2)

    def watched(store, method, **fields):
        calls.append((method, fields.get("Key", "")))
        if fields.get("PartNumber") == 2 and once.acquire(blocking=False):
            s3_server.restart()
        return request(store, method, **fields)

    with mock.patch.object(S3Store, "_request", watched):
        subject.manager(place).save(1, blocking=True)
        assert once.locked()
        calls.clear()
        checkpoint = open_checkpoint(place.url + "/step-1", place.options)
        assert calls == [("get_object", "run/step-1/manifest.json")]
    assert KEY not in str(checkpoint.document) and SECRET not in str(checkpoint.document)
    checkpoint.shards.advance = lambda _: together.wait(60)  # two blocks pass only side by side
    rows = checkpoint.tensors["1.weight"].read(range(5, 1000))
    assert torch.equal(rows, subject.model[1].weight[5:1000])
    assert ro.verify(place.url, storage_options=place.options)["ok"]


def first_tensor(document):
    return document["tensors"]["1.weight"]


HOSTILE = {
    "a path upwards": lambda d: d["files"][0].update(name="../step-1/x.safetensors"),
    "an absolute path": lambda d: d["files"][0].update(name="/x.safetensors"),
    "an absurd shape": lambda d: first_tensor(d).update(shape=[2**40, 2**40]),
    "a terabyte in a small file": lambda d: first_tensor(d).update(shape=[2**20, 2**18]),
    "a file that claims a terabyte": lambda d: d["files"][0].update(size=2**40),
    "a piece beyond its file": lambda d: first_tensor(d)["pieces"][0].update(offset=2**30),
    "no checksums": lambda d: first_tensor(d)["pieces"][0].update(checksums=""),
}


@pytest.mark.parametrize("edit", HOSTILE.values(), ids=HOSTILE)
def test_hostile_manifests(subject, disk, root, edit):
    filled(disk, 1)
    edit_manifest(root / "step-1", edit)
    with pytest.raises(ro.CorruptCheckpointError):
        ro.load(root / "step-1", subject.optimizer, subject.model)
    assert not ro.verify(root)["ok"]


def test_manifests_beyond_the_limits(tmp_path):
    path = tmp_path / "manifest.json"
    for data, problem in [
        (b"[" * 200_000, "not valid JSON"),
        (b"[]," * (manifest.MAX_CONTAINERS + 1), "lists and objects"),
    ]:
        path.write_bytes(data)
        with pytest.raises(ro.CorruptCheckpointError, match=problem):
            ro.inspect(tmp_path)
    with path.open("wb") as file:
        file.truncate(1 << 36)
    with pytest.raises(ro.CorruptCheckpointError, match="larger than the limit"):
        ro.inspect(tmp_path)
    path.unlink()


def test_the_limits_hold_a_model_of_100_000_parameters(tmp_path):
    """Extrapolated from a hundredth of it, in the format that takes the most tensors."""
    stem = "model.layers.{}.mlp.experts.123.gate_proj.weight"
    named = [(stem.format(i), torch.nn.Parameter(torch.ones(2, 32))) for i in range(1000)]
    model = torch.nn.ParameterList(param for _, param in named)
    model._parameters = dict(named)
    optimizer = ro.Adam8bit(named, backend="torch")
    for _, param in named:
        param.grad = param.detach()
    optimizer.step()
    ro.save(tmp_path, optimizer, model)
    data = (tmp_path / "manifest.json").read_bytes()
    assert len(data) * 100 * 2 < manifest.MAX_BYTES
    assert (data.count(b"[") + data.count(b"{")) * 100 < manifest.MAX_CONTAINERS
