"""The checkpoint from which a resume lost anything stays, until the user releases it."""

from unittest import mock

import pytest
import torch
from torch import nn

import resilient_optim as ro
from resilient_optim.serialization.store.local import LocalStore
from tests.checkpoint.manager.helpers import contents, roptim, strict, warns
from tests.support import shake, state_of
from tools.campaigns.subject import Place

pytestmark = strict


def manager(place, names="a", **options):
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.Linear(4, 4 + i) for i, name in enumerate(names)})
    optimizer = torch.optim.AdamW(model.parameters())
    return ro.CheckpointManager(
        place.url, optimizer, model, storage_options=place.options, **options
    )


def save(run, *steps):
    for step in steps:
        shake(run.model, run.optimizer, 1)
        run.save(step, blocking=True)


def lose_b(place, **options):
    """Steps 1 and 2 have the layer b. Returns a manager that resumed without, and b's state."""
    save(first := manager(place, "ab"), 1, 2)
    run = manager(place, **options)
    with warns(None) as told:
        report = run.resume(migrate=True)
    (text,) = (str(each.message) for each in told if "is held" in str(each.message))
    assert text in report.warnings and "b.weight" in text and "--release 2" in text
    return run, state_of(first.optimizer, first.model)["b.weight"]["exp_avg"], text


def test_a_hold_outlasts_every_rule_and_process_until_it_is_released(anywhere):
    rules, options = {"keep_last": 2, "keep_optimizer_last": 1}, anywhere.options
    run, moment, _ = lose_b(anywhere, **rules)
    save(run, 3, 4, 5)
    assert run.steps() == [2, 4, 5]
    run = manager(anywhere, **rules)
    assert "Step 2 is held" in str(run.resume())
    save(run, 6)
    ro.prune(anywhere.url, keep_last=1, storage_options=options)
    listed = ro.inspect(anywhere.url, storage_options=options)["run"]["checkpoints"]
    assert {each["step"]: each["held"] for each in listed} == {2: True, 6: False}
    kept = ro.read_state(anywhere.url + "/step-2", storage_options=options)
    assert torch.equal(kept["b.weight"]["exp_avg"], moment)
    ro.prune(anywhere.url, release=2, storage_options=options)
    save(run, 7)
    assert run.steps() == [6, 7]


def test_the_commands_show_copy_and_release_a_hold(disk, root, tmp_path):
    save(lose_b(disk)[0], 3)
    assert "ok, held" in (shown := roptim("inspect", root).output) and "--release 2" in shown
    ro.copy(root, tmp_path / "copy", all_steps=True)
    assert (tmp_path / "copy/held-step-2.txt").exists()
    before = contents(root)
    wrong = roptim("prune", root, "--release", 2, "--release", 1, "--keep-last", 1)
    assert wrong.exit_code == 2 and "Held: 2" in wrong.output
    assert "Would release" in roptim("prune", root, "--release", 2, "--dry-run").output
    assert contents(root) == before
    assert "Released step 2" in roptim("prune", root, "--release", 2, "--keep-last", 1).output
    assert [path.name for path in root.iterdir()] == ["step-3"]


def test_a_held_step_is_not_replaced_after_a_rollback(disk, root):
    run, _, _ = lose_b(disk)
    before = contents(root / "step-2")
    with pytest.raises(ro.CheckpointExistsError, match="held.*--release 2"):
        run.save(2, overwrite=True)
    with pytest.raises(ro.CheckpointExistsError, match="held"):
        ro.save(root / "step-2", run.optimizer, run.model, overwrite=True)
    with manager(disk, "ab", every_steps=2, keep_last=1) as run:
        run.resume(1)
        with pytest.raises(ro.CheckpointExistsError, match="held"):
            run.save(2, blocking=True)
        with warns("the next step is saved"):
            assert not run.maybe_save(2)
        assert run.maybe_save(3)
        assert run.steps() == [2, 3]
    assert contents(root / "step-2") == before


def test_a_hold_that_cannot_be_written_is_told_and_tried_again(tmp_path):
    place, commit = Place(str(tmp_path)), LocalStore.commit

    def refusing(self, name, *args, **kwargs):
        if name.startswith("held-"):
            raise ro.StorageError("Read-only.")
        commit(self, name, *args, **kwargs)

    with mock.patch.object(LocalStore, "commit", refusing):
        run, _, text = lose_b(place, keep_last=1)
        assert "Read-only" in text and "only this manager" in text
        with warns("hold on step 2 is not recorded"):
            save(run, 3)
    save(run, 4)
    assert run.steps() == [2, 4] and (tmp_path / "held-step-2.txt").exists()


def test_a_resume_that_loses_nothing_writes_nothing(disk, root):
    save(manager(disk), 1)
    before = contents(root)
    assert manager(disk).resume(migrate=True).lost == []
    assert contents(root) == before
