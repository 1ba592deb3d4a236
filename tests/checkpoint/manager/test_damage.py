"""Damage in a run: readers pass over it, and saves stop building on it."""

import os
import warnings
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import resilient_optim as ro
from resilient_optim.checkpoint import reading
from resilient_optim.serialization.store.local import LocalStore
from resilient_optim.serialization.writing import frozen_weights
from tests.checkpoint.manager.helpers import advance, filled, flip, resumed, roptim, strict, warns
from tests.support import assert_same, state_of
from tools.campaigns.subject import Subject

pytestmark = strict


def spoil(step, how):
    if how == "manifest":
        return flip(step, "manifest.json")
    for path in [*step.glob("model-*"), *step.glob("optimizer-*")]:
        data = path.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        if how == "missing":
            path.unlink()
        else:
            flipped = data[:start] + bytes(byte ^ 1 for byte in data[start:])
            path.write_bytes(data[:-1] if how == "truncated" else flipped)


@pytest.mark.parametrize("how", ["missing", "truncated", "flipped", "manifest"])
@pytest.mark.parametrize("folder", ["step", "checkpoint"])
def test_every_reader_passes_over_damaged_steps(subject, root, tmp_path, how, folder):
    for step in (1, 2, 3):
        subject.train()
        ro.save(root / f"{folder}-{step}", subject.optimizer, subject.model, extras=subject.extras)
    good, fresh, out = root / f"{folder}-1", Subject(), tmp_path.joinpath
    spoil(root / f"{folder}-2", how), spoil(root / f"{folder}-3", how)
    out("config.json").write_text("{}")

    def passing(function, *args, **kwargs):
        with warns("Skipped") as told:
            result = function(*args, **kwargs)
        assert [str(each.message).partition(".")[0][-1] for each in told] == ["3", "2"]
        assert {each.filename for each in told} == {__file__}
        return result

    report = passing(ro.load, root, fresh.optimizer, fresh.model, extras=fresh.extras)
    assert report.step == 1 and len(report.warnings) == 2
    assert_same(state_of(fresh.optimizer), ro.read_state(good))
    assert_same(passing(ro.read_weights, root), ro.read_weights(good))
    assert_same(passing(ro.read_state, root), ro.read_state(good))
    assert passing(ro.diff, good, root)["same"]
    summary = passing(ro.inspect, root, stats=how == "flipped")
    assert summary["step"] == 1 and summary.get("run", {"newest": 1})["newest"] == 1
    passing(ro.copy, root, out("copy"))
    passing(ro.convert, root, out("convert"))
    passing(ro.migrate, root, out("migrate"), model=fresh.model)
    passing(ro.merge, [good, root], out("merge"), mode="average")
    for name in ("copy", "convert", "migrate", "merge"):
        assert_same(ro.read_weights(out(name)), ro.read_weights(good))
    for to in ("torch", "dcp"):
        assert passing(ro.convert, root, out(to), to=to)["output"]["step"] == 1
    passing(ro.export, root, out("export"), config=tmp_path)
    assert_same(load_file(out("export/model.safetensors")), ro.read_weights(good))
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        done = roptim("diff", root, good)
    assert done.exit_code == 0 and done.stderr.count("Warning: Skipped") == 2
    assert not ro.verify(root)["ok"]
    with pytest.raises(ro.CorruptCheckpointError):
        ro.read_weights(root / f"{folder}-3")


def test_a_run_with_no_sound_step_is_an_error(subject, disk, root):
    filled(disk, 2)
    flip(root / "step-1"), flip(root / "step-2")
    before = subject.digest()
    with (
        warns("Skipped"),
        pytest.raises(ro.CorruptCheckpointError, match="no usable.*step 2.*step 1"),
    ):
        ro.load(root, subject.optimizer, subject.model, extras=subject.extras)
    assert subject.digest() == before


def test_state_beyond_what_stays_in_memory_is_verified_too(disk, root, monkeypatch):
    filled(disk, 2)
    flip(root / "step-2")
    monkeypatch.setattr(reading, "_KEPT_BYTES", 0)
    with warns("Skipped step 2"):
        assert_same(ro.read_state(root), ro.read_state(root / "step-1"))


def counting():
    return mock.patch.object(
        LocalStore, "read_into", autospec=True, side_effect=LocalStore.read_into
    )


def bytes_read(counted):
    return sum(len(buffer) for call in counted.call_args_list for buffer in call.args[3:])


def test_a_sound_run_is_read_no_more_than_its_step(subject, disk, root):
    def load(url):
        with pytest.warns(ro.ResilientOptimWarning, match="'scheduler' was not asked for"):
            ro.load(url, Subject().optimizer, weights=False, migrate=True)

    filled(disk, 2)
    for read in (
        load,
        ro.read_weights,
        lambda url: [dict(slots) for slots in ro.read_state(url).values()],
    ):
        with counting() as of_run:
            read(root)
        with counting() as of_step:
            read(root / "step-2")
        assert 0 < bytes_read(of_run) < 1.1 * bytes_read(of_step)


def test_links_to_a_step_find_the_shared_files(disk, root, tmp_path):
    digests = filled(disk, 2)
    (root / "step-2").rename(tmp_path / "moved")
    (tmp_path / "links").mkdir()
    os.symlink(tmp_path / "moved", root / "step-2")
    os.symlink("../run/step-1/", tmp_path / "links/one")
    os.symlink("../run/step-2", tmp_path / "links/two")
    os.symlink("links/two", tmp_path / "latest")
    for link, step in [("links/one", 1), ("run/step-2", 2), ("latest", 2)]:
        fresh = Subject()
        ro.load(tmp_path / link, fresh.optimizer, fresh.model, extras=fresh.extras)
        assert fresh.digest() == digests[step] and ro.verify(tmp_path / link)["ok"]


def test_a_run_that_starts_from_a_link_writes_frozen_weights_of_its_own(subject, disk, root):
    filled(disk.below("old"), 1)
    (root / "new").mkdir()
    os.symlink(root / "old/step-1", root / "new/step-1")
    with subject.manager(disk.below("new")) as run:
        subject.resume(run)
        digests = advance(subject, run, 1)
    assert resumed(disk.below("new")) == (2, digests[2]) and any((root / "new/shared").iterdir())


@pytest.mark.parametrize("how", ["flipped", "truncated", "missing"])
def test_a_damaged_shared_file_is_written_again_and_can_be_done_without(subject, disk, root, how):
    with subject.manager(disk, keep_last=1, keep_every=2) as run:
        digests = advance(subject, run, 2)
        weights = ro.read_weights(root)
        (file,) = (root / "shared").iterdir()
        flip(root / "shared", "*")
        if how != "flipped":
            file.unlink() if how == "missing" else file.write_bytes(file.read_bytes()[:-1])
        with warns(f"Step 3 wrote its frozen weights again.*{file.name}"):
            advance(subject, run, 1)
        digests |= advance(subject, run, 2)
    statuses = {each["step"]: each["status"] for each in ro.verify(root)["checkpoints"]}
    assert statuses == {2: "damaged", 4: "ok", 5: "ok"} and resumed(disk) == (5, digests[5])

    with pytest.raises(ro.CorruptCheckpointError, match="skip_damaged=True"):
        ro.read_weights(root / "step-2")
    with warns(r"as damaged: 0\."):
        found = ro.read_weights(root / "step-2", skip_damaged=True)
    assert weights.keys() - {"0.weight", "0.bias"} <= found.keys() < weights.keys()
    assert_same(found, {name: weights[name] for name in found})
    with warns("already held the saved values"):
        assert resumed(disk, 2) == (2, digests[2])
    other = Subject()
    for param in other.model[0].parameters():
        param.data.view(-1)[-1] += 1
    before = other.digest()
    with pytest.raises(ro.CorruptCheckpointError):
        ro.load(root / "step-2", other.optimizer, other.model, extras=other.extras)
    assert other.digest() == before


def test_the_last_sound_step_outlasts_damage_that_no_save_has_noticed(
    subject, disk, root, monkeypatch
):
    monkeypatch.setattr(frozen_weights, "_ALL_AT_ONCE", 0)
    with subject.manager(disk, keep_last=2) as run:
        advance(subject, run, 1)
        (first,) = (root / "shared").iterdir()
        for param in subject.model[0].parameters():
            param.data += 1
        advance(subject, run, 1)
        (second,) = set((root / "shared").iterdir()) - {first}
        flip(root / "shared", second.name)
        with warns("pruning failed|frozen weights again"):
            for _ in range(8):
                advance(subject, run, 1)
                assert any(each["status"] == "ok" for each in ro.verify(root)["checkpoints"])
        assert run.steps() == [9, 10]


def test_large_frozen_weights_are_read_back_an_eighth_at_a_time(root):
    model = nn.ParameterDict({"trained": torch.ones(2), "frozen": torch.rand(16, 1 << 20)})
    model["frozen"].requires_grad_(False)
    optimizer = torch.optim.SGD([model["trained"]])
    with ro.CheckpointManager(root, optimizer, model, keep_last=1) as run:
        run.save(0, blocking=True)
        for step in range(1, 9):
            with counting() as counted:
                run.save(step, blocking=True)
            assert bytes_read(counted) >> 20 == 8
        flip(root / "shared", "*")
        with warns("wrote its frozen weights again") as told:
            for step in range(9, 17):
                run.save(step, blocking=True)
    assert len(told) == 1 and ro.verify(root)["ok"] and len([*(root / "shared").iterdir()]) == 1
