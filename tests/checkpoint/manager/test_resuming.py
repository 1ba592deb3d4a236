"""`resume` takes the newest checkpoint that verifies, and never starts cold without a word."""

import shutil

import pytest
from torch import nn

import resilient_optim as ro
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
from tests.s3_servers import SECRET, free_port
from tests.serialization.store.places import everything_said
from tools.campaigns.subject import Place, Subject, unlisted_files

pytestmark = strict


def test_damaged_steps_are_skipped_kept_and_saved_again(subject, disk, root):
    digests = filled(disk, 4)
    (root / "step-4/manifest.json").unlink()
    flip(root / "step-3", "manifest.json")
    flip(root / "step-2")
    before = contents(root)
    with subject.manager(disk) as run:
        with warns("Skipped") as told:
            report = subject.resume(run)
        assert (report.step, subject.digest()) == (1, digests[1])
        assert [text[:14] for text in report.warnings] == [f"Skipped step {n}" for n in (4, 3, 2)]
        assert [warning.filename[-10:] for warning in told] == ["subject.py"] * 3
        assert contents(root) == before
        advance(subject, run, 3)
    assert resumed(disk) == (4, digests[4])
    assert ro.verify(root)["ok"] and unlisted_files(disk) == []


def test_no_cold_start_when_nothing_loads(subject, disk, root):
    filled(disk, 2)
    flip(root / "step-1")
    flip(root / "step-2", "manifest.json")
    before = subject.digest()
    with pytest.raises(ro.CorruptCheckpointError, match="none can be resumed.*step 2.*step 1"):
        subject.manager(disk).resume()
    assert subject.digest() == before
    with pytest.raises(ro.CorruptCheckpointError):
        subject.manager(disk).resume(2)
    with pytest.raises(ro.CheckpointNotFoundError, match="1, 2"):
        subject.manager(disk).resume(7)
    with pytest.raises(ro.InvalidArgumentError, match="not a run"):
        subject.manager(disk.below("step-1")).resume()


def test_no_cold_start_when_the_store_is_out_of_reach(subject, moto_server):
    options = moto_server.storage_options | {"retry_seconds": 0}
    closed = options | {"endpoint_url": f"http://127.0.0.1:{free_port()}"}
    for place in (Place("s3://no-such-bucket/run", options), Place("s3://bucket/run", closed)):
        with pytest.raises(ro.StorageError) as caught:
            subject.manager(place).resume()
        assert SECRET not in everything_said(caught.value)


def test_a_mismatch_does_not_fall_back(subject, disk):
    with subject.manager(disk) as run:
        advance(subject, run, 1)
        subject.model.add_module("head", nn.Linear(2, 2))
        ro.rebind(subject.optimizer, subject.model)
        run.save(2)
    with pytest.raises(ro.MismatchError, match="step-2"):
        resumed(disk)
    with warns("head.weight"):
        assert Subject().manager(disk).resume(migrate=True).step == 2


def test_a_newer_format_is_neither_passed_over_nor_replaced(subject, disk, root):
    filled(disk, 2)
    edit_manifest(root / "step-2", lambda document: document.update(format_version=99))
    with subject.manager(disk) as run:
        with pytest.raises(ro.UnsupportedFormatError, match="Upgrade"):
            run.resume()
        run.resume(1)
        with pytest.raises(ro.CheckpointExistsError, match="Upgrade"):
            run.save(2, blocking=True)


def test_after_a_rollback_newest_means_the_new_history(subject, disk, root):
    old = filled(disk, 6)
    with subject.manager(disk) as run:
        subject.resume(run, 2)
        subject.model[1].bias.data += 1
        new = advance(subject, run, 1)
    assert resumed(disk) == (3, new[3]) != (3, old[3])
    report = ro.load(root, subject.optimizer, subject.model, extras=subject.extras)
    assert report.step == 3 and "step 3 is its newest" in report.notes[0]
    flip(root / "step-3")
    with warns("Skipped step 3"):
        assert resumed(disk) == (2, old[2])


def test_a_forgotten_resume_deletes_nothing(subject, disk, root):
    digests = filled(disk, 4, keep_last=2)
    before = contents(root)
    with subject.manager(disk, keep_last=1) as run:
        with warns(r"2 checkpoints, up to step 4, but resume\(\) was not called"):
            advance(subject, run, 2)
        with pytest.raises(ro.CheckpointExistsError, match="Call resume"):
            run.save(3, blocking=True)
    with subject.manager(disk, keep_last=1) as run:  # nor does the job that goes on from that one
        with warns(r"resume\(step=4\)"):
            assert run.resume().step == 2
        with pytest.raises(ro.CheckpointExistsError, match="another start"):
            run.save(4, blocking=True)
        run.save(9)
    ro.prune(root, keep_last=1)
    assert contents(root).items() > before.items()
    assert resumed(disk, 4) == (4, digests[4])


def test_the_same_step_twice(subject, disk):
    with subject.manager(disk) as run:
        advance(subject, run, 2)
        subject.train()
        with pytest.raises(ro.CheckpointExistsError, match="overwrite=True"):
            run.save(2)
        run.save(2, overwrite=True)
    assert resumed(disk) == (2, subject.digest()) and unlisted_files(disk) == []


@pytest.mark.parametrize("abandoned", [False, True])
def test_of_two_jobs_one_wins_and_the_other_is_told(disk, abandoned):
    filled(disk, 1 + abandoned)
    slow, fast = Subject(), Subject()
    first, second = slow.manager(disk, keep_last=1), fast.manager(disk, keep_last=1)
    slow.resume(first, 1), fast.resume(second, 1)
    with held_at("write") as arrived:
        first.save(2)
        assert arrived.wait(60)
        second.save(fast.train(), blocking=True)
    with pytest.raises(ro.CheckpointExistsError, match="Another writer"):
        first.wait()
    with pytest.raises(ro.CheckpointExistsError, match="Another writer"):
        first.save(2, blocking=True)
    assert resumed(disk) == (2, fast.digest()) and unlisted_files(disk) == []


def test_two_jobs_race_on_s3(s3_server):
    place = Place(s3_server.new_bucket() + "/run", s3_server.storage_options)
    runs, told = [Subject().manager(place) for _ in range(2)], []
    for run in runs:
        run.resume()
    for run in runs:
        run.save(1)
    for run in runs:
        try:
            run.wait()
        except ro.CheckpointExistsError:
            told.append(run)
    assert len(told) == 1 and resumed(place)[0] == 1 and unlisted_files(place) == []


def test_checkpoints_saved_by_hand_are_resumed_and_never_pruned(subject, disk, root):
    for step in (10, 9):
        ro.save(root / f"step-{step}", subject.optimizer, subject.model, extras=subject.extras)
    with subject.manager(disk, keep_last=1) as run:
        assert subject.resume(run).step == 10
        advance(subject, run, 2)
        assert run.steps() == [9, 10, 12] and resumed(disk)[0] == 12
    with warns("written last in its run"):
        ro.copy(root / "step-9", root / "step-13")
    assert resumed(disk)[0] == 13


def test_another_tools_step_directories_are_no_run(subject, disk, root):
    (root / "step-5").mkdir(parents=True)
    (root / "step-5/__0_0.distcp").write_text("theirs")
    with pytest.raises(ro.CheckpointNotFoundError, match="not a run"):
        ro.prune(root, keep_last=1)
    with warns("step-5"):
        assert subject.manager(disk).resume().step == 0
    shutil.rmtree(root)
    (root / "logs").mkdir(parents=True)
    assert subject.manager(disk).resume().step == 0
