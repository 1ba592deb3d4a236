"""Pruning follows the rules, and touches nothing that is not ours or is still needed."""

import os
import subprocess
import sys
import time
from unittest import mock

import pytest

import resilient_optim as ro
from resilient_optim.checkpoint.weights import read_weights
from resilient_optim.serialization.runs import garbage
from resilient_optim.serialization.runs.listing import list_run
from resilient_optim.serialization.store import open_store
from resilient_optim.serialization.store.local import LocalStore
from tests.checkpoint.manager.helpers import (
    advance,
    contents,
    edit_manifest,
    filled,
    flip,
    held_at,
    resumed,
    strict,
    warns,
)
from tests.support import assert_same
from tools.campaigns.subject import Place, Subject, unlisted_files

pytestmark = strict
LOSSES = [5, 1, float("nan"), 9, 2, 4, 3]


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ({}, [1, 2, 3, 4, 5, 6, 7]),
        ({"keep_last": 2}, [6, 7]),
        ({"keep_every": 3}, [3, 6, 7]),
        ({"keep_best": 2}, [2, 5, 7]),
        ({"keep_best": 1, "best_mode": "max", "keep_last": 2, "keep_every": 5}, [4, 5, 6, 7]),
    ],
)
def test_the_manager_and_prune_keep_the_same(subject, rules, kept, tmp_path):
    for name in ("manager", "prune"):
        place = Place(f"memory://{tmp_path.name}-{os.getpid()}/{name}")
        with subject.manager(place, **rules if name == "manager" else {}) as run:
            for step, loss in enumerate(LOSSES, 1):
                run.save(step, {"loss": loss})
        if name == "prune":
            ro.prune(place.url, **rules)
        assert run.steps() == kept and unlisted_files(place) == []


def test_a_misspelt_metric_is_pointed_out(subject, disk):
    with subject.manager(disk, keep_best=1) as run, warns("keep_best goes by 'loss'"):
        run.save(1, {"val_loss": 1})
    with pytest.raises(ro.InvalidArgumentError, match="no.* metric|No.* metric"):
        ro.prune(disk.url, keep_best=1)


def test_abandoned_steps_take_no_place_and_age_out(subject, disk):
    filled(disk, 9)
    with subject.manager(disk, keep_last=2) as run:
        subject.resume(run, 2)
        advance(subject, run, 1)
        assert run.steps() == [2, 3, 9]
        advance(subject, run, 1)
        assert run.steps() == [3, 4]


def test_weights_outlast_the_optimizers_state(subject, disk, root):
    with subject.manager(disk, keep_last=3, keep_optimizer_last=1) as run:
        advance(subject, run, 2)
        weights = {name: value.clone() for name, value in subject.model.state_dict().items()}
        advance(subject, run, 2)
        assert [saved.status for saved in list_run(root)] == ["weights-only"] * 2 + ["ok"]
        assert [path.parent.name for path in root.glob("*/optimizer-*")] == ["step-4"]
        assert ro.verify(root)["ok"] and ro.inspect(root / "step-2")["weights"]["tensors"] == 9
        assert_same(read_weights(root / "step-2"), weights)
        with pytest.raises(ro.MismatchError, match="read_weights"):
            run.resume(2)
        flip(root / "step-4")
        with pytest.raises(ro.CorruptCheckpointError, match="only its weights"):
            run.resume()


def test_prune_does_not_trust_a_damaged_newest(disk, root):
    digests = filled(disk, 3)
    flip(root / "step-3")
    ro.prune(root, keep_last=1, keep_optimizer_last=1)
    with warns("Skipped step 3"):
        assert resumed(disk) == (2, digests[2])
    assert not (root / "step-1").exists()


def test_only_our_own_files_are_deleted(subject, disk, root, tmp_path):
    filled(disk, 4)
    theirs = [root / "step-1/notes.txt", root / "step-1/model.safetensors", root / "shared/a.bin"]
    for path in theirs:
        path.write_text("theirs")
    listed = {"name": "model.safetensors", "size": 6, "header_size": 0, "header_checksum": ""}
    edit_manifest(root / "step-1", lambda document: document["files"].append(listed))
    (root / "step-2").rename(tmp_path / "archive")
    (root / "step-2").symlink_to(tmp_path / "archive")
    (root / "step-3").rename(root / "best")
    archived = contents(tmp_path / "archive")
    with subject.manager(disk, keep_last=1) as run:
        subject.resume(run)
        subject.model[0].requires_grad_(True)  # now only the renamed ones need the shared file
        advance(subject, run, 1)
        assert run.steps() == [2, 5]
        (root / "step-2").unlink()
        advance(subject, run, 1)
    assert all(path.exists() for path in theirs) and contents(tmp_path / "archive") == archived
    assert ro.verify(root / "best")["ok"]


def dead_save():
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as process:
        return f"{garbage._machine()}{process.pid:06x}{'a' * 10}"


def test_dead_saves_are_cleared_and_live_ones_spared(subject, disk, root):
    living = f"{garbage._machine()}{os.getppid():06x}{'b' * 10}"
    saves = {"dead": dead_save(), "idle": "1" * 26, "elsewhere": "2" * 26, "here": living}
    paths = {}
    for step, (name, save) in enumerate(saves.items(), 5):
        paths[name] = root / f"step-{step}/model-{save}-00000.safetensors"
        paths[name].parent.mkdir(parents=True)
        paths[name].touch()
    os.utime(paths["idle"], (time.time() - 2 * garbage.IDLE_SECONDS,) * 2)
    filled(disk, 1)
    assert {name for name, path in paths.items() if path.parent.exists()} == {"elsewhere", "here"}


def test_a_save_in_progress_survives_pruning(subject, disk, root):
    filled(disk, 2)
    with subject.manager(disk) as run:
        subject.resume(run)
        subject.model[0].bias.data += 1
        with held_at("commit") as arrived:
            run.save(3)
            assert arrived.wait(60)
            assert ro.prune(root, keep_last=1)["leftovers"] == []
    assert resumed(disk) == (3, subject.digest())


def test_a_save_that_was_taken_for_dead_does_not_commit(subject, disk, root):
    write = LocalStore.write

    def write_and_lose(store, name, *args):
        write(store, name, *args)
        store.remove(name)

    ro.save(root, subject.optimizer)
    before = contents(root)
    with (
        mock.patch.object(LocalStore, "write", write_and_lose),
        pytest.raises(ro.StorageError, match="removed"),
    ):
        ro.save(root, subject.optimizer, overwrite=True)
    assert contents(root) == before


def test_killed_overwrites_do_not_pile_up(subject, root):
    ro.save(root, subject.optimizer, subject.model)
    counts = []
    for _ in range(4):
        if (child := os.fork()) == 0:
            with mock.patch("os.replace", lambda *_: os._exit(9)):
                ro.save(root, subject.optimizer, subject.model, overwrite=True)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
        counts.append(len(contents(root)))
    assert len(set(counts)) == 1 and ro.verify(root)["ok"]
    ro.save(root, subject.optimizer, subject.model, overwrite=True)
    assert len(contents(root)) * 2 == counts[0]


def test_only_the_uploads_of_dead_saves_are_aborted(s3_server):
    bucket = s3_server.new_bucket()
    place = Place(f"{bucket}/run", s3_server.storage_options)
    with garbage.running_save() as live:
        spared = [f"step-8/model-{live}-00000.safetensors", "video.mp4"]
        for path in [f"step-7/model-{dead_save()}-00000.safetensors", *spared]:
            s3_server.client().create_multipart_upload(Bucket=bucket[5:], Key=f"run/{path}")
        Subject().manager(place).save(1, blocking=True)
    assert [upload.path for upload in open_store(*place).pending_uploads()] == spared
