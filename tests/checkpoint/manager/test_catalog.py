"""A long run on S3 takes few requests, and its catalog never changes what is decided."""

import io
import json
import tarfile
from unittest import mock

import pytest
from aiobotocore.session import AioSession

import resilient_optim as ro
from resilient_optim.serialization.format.manifest import MANIFEST, read_manifest, seal
from resilient_optim.serialization.runs import catalog
from resilient_optim.serialization.runs.catalog import CATALOG
from resilient_optim.serialization.runs.listing import list_run
from resilient_optim.serialization.store import open_store
from resilient_optim.serialization.store.s3 import S3Store
from tests.checkpoint.manager.helpers import advance, filled, resumed, warns
from tests.s3_servers import requests_sent
from tools.campaigns.subject import Place, Subject, quietly, unlisted_files

SESSION = {"session": AioSession()}  # A new one would load the description of S3 again.


@pytest.fixture
def cloned(minio_server, root, disk):
    """Makes a run with no catalog, whose steps are all one real checkpoint."""
    digest = filled(disk, 1)[1]
    first = read_manifest(open_store(root / "step-1"))
    shards = {path.name: path.read_bytes() for path in root.glob("step-1/*.safetensors")}

    def make(count):
        files = {f"shared/{path.name}": path.read_bytes() for path in root.glob("shared/*")}
        for step in range(1, count + 1):
            metadata = first["metadata"] | {"run": first["metadata"]["run"] | {"sequence": step}}
            manifest = seal(first | {"id": f"{step:026x}", "step": step, "metadata": metadata})
            files |= {f"step-{step}/{n}": d for n, d in (shards | {MANIFEST: manifest}).items()}
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
            for name, data in files.items():
                member = tarfile.TarInfo(f"run/{name}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
        bucket, unpack = minio_server.new_bucket(), {"snowball-auto-extract": "true"}
        minio_server.client().put_object(
            Bucket=bucket[5:], Key="run.tar", Body=packed.getvalue(), Metadata=unpack
        )
        return Place(f"{bucket}/run", minio_server.storage_options | SESSION), digest

    return make


def as_the_first_release():
    """It reads each manifest, and knows of no catalog."""
    return mock.patch.object(S3Store, "tree", lambda *_: {})


def listed(place):
    return [vars(saved) | {"store": saved.url} for saved in list_run(*place)]


def assert_catalog_changes_nothing(place):
    with as_the_first_release():
        truth = listed(place)
    assert listed(place) == truth
    return {saved["step"]: saved for saved in truth}


def test_a_thousand_steps_take_at_most_fifty_requests(cloned):
    place, digest = cloned(1000)
    assert resumed(place) == (1000, digest)  # which reads each manifest, once
    subject = Subject()
    with subject.manager(place, keep_every=1) as run:
        with requests_sent() as resuming:
            subject.resume(run)
        with requests_sent() as saving:
            digests = advance(subject, run, 1)
    assert 5 < len(resuming) <= 50 and 5 < len(saving) <= 50
    assert (subject.step, len(digests)) == (1001, 1)


def test_a_job_keeps_its_catalog_up_to_date(minio_server):
    place = Place(minio_server.new_bucket() + "/run", minio_server.storage_options | SESSION)
    digests = filled(place, 2 * catalog.FEW + 2, keep_optimizer_last=3)
    with requests_sent() as sent:
        found = list_run(*place)
    # The two newest, and the two that lost their state to them.
    assert sum(request.url.endswith(MANIFEST) for request in sent) == 4
    assert [saved.status for saved in found] == ["weights-only"] * 15 + ["ok"] * 3
    assert resumed(place) == (18, digests[18])


def test_changes_behind_the_catalogs_back_are_all_seen(cloned):
    place, digest = cloned(16)
    store, subject = open_store(*place), Subject()
    resumed(place)
    recorded = store.read(CATALOG, 1 << 20)
    with as_the_first_release(), subject.manager(place) as run:
        subject.resume(run, 12)  # a rollback, which replaces step 13
        digests = advance(subject, run, 1)
    assert assert_catalog_changes_nothing(place)[16]["history"] == "abandoned"
    manifest = store.child("step-3").read(MANIFEST, 1 << 20)
    store.child("step-3").commit(MANIFEST, manifest.replace(b"lr", b"lx"), overwrite=True)
    store.child("step-4").remove(MANIFEST)
    store.commit("held-step-5.txt", b"", overwrite=False)
    found = assert_catalog_changes_nothing(place)
    assert [found[3]["status"], found[4]["status"], found[5]["held"]] == [
        "damaged",
        "unfinished",
        True,
    ]
    assert store.read(CATALOG, 1 << 20) == recorded  # which only a manager writes
    assert resumed(place) == (13, digests[13])

    store.child("step-13").remove(next(n for n in found[13]["files"] if "optimizer" in n))
    with warns("Skipped step 13"):
        assert resumed(place) == (12, digest)
    newer = json.loads(manifest) | {"format_version": 99}
    with mock.patch("resilient_optim.serialization.format.manifest.FORMAT_VERSION", 99):
        store.child("step-16").commit(MANIFEST, seal(newer), overwrite=True)
    with pytest.raises(ro.UnsupportedFormatError):
        resumed(place)


def test_a_damaged_catalog_or_a_refused_one_costs_only_time(cloned):
    place, digest = cloned(10)
    store = open_store(*place)
    with mock.patch.object(S3Store, "commit", side_effect=ro.StorageError("read-only")):
        assert resumed(place) == (10, digest)
    resumed(place)
    sound = store.read(CATALOG, 1 << 20)
    flipped = sound.replace(b'"sequence":3', b'"sequence":99')
    for data in (sound[:-9], flipped, seal({"manifests": [1]})):
        store.commit(CATALOG, data, overwrite=True)
        assert resumed(place) == (10, digest)
        assert store.read(CATALOG, 1 << 20) == sound


def test_two_writers_pruning_and_leftovers(cloned):
    place, _ = cloned(12)
    store, subject, rival = open_store(*place), Subject(), Subject()
    with subject.manager(place, keep_last=10) as run, rival.manager(place) as other:
        subject.resume(run), rival.resume(other)
        store.commit("held-step-1.txt", b"", overwrite=False)
        (dead,) = (name for name in list_run(*place)[0].files if name.startswith("model"))
        store.child("step-7").write(dead.replace("-00000", "-00009"), [b"x"], 1)
        digests = advance(subject, run, 1)
        with quietly(), pytest.raises(ro.CheckpointExistsError, match="Another writer"):
            advance(rival, other, 1)
    assert list(assert_catalog_changes_nothing(place)) == [1, *range(4, 14)]
    assert unlisted_files(place) == [] and resumed(place) == (13, digests[13])
