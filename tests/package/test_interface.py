"""A program that was written against a release keeps working: nothing in its interface may go."""

import json
import re

import pytest

import resilient_optim as ro
from resilient_optim.cli import main
from tests.package import interface
from tests.support import ROOT

RECORDS = sorted(interface.RELEASED.glob("interface-*.json"))


@pytest.fixture(scope="module")
def current(tmp_path_factory):
    return interface.describe(tmp_path_factory.mktemp("interface"))


def test_all_that_was_released_is_still_there(current):
    assert RECORDS
    for record in RECORDS:
        assert list(interface.differences(json.loads(record.read_text()), current)) == []


def test_every_import_that_the_manual_shows_is_described():
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py")]
    text = "\n".join(file.read_text() for file in files)
    shown = re.findall(r"from resilient_optim\.([\w.]+) import (.+)", text)
    assert shown
    for module, names in shown:
        assert set(names.split(", ")) <= set(interface.DOCUMENTED[module].split())


def test_a_lost_method_or_flag_is_noticed(monkeypatch):
    before = dict([*interface.names(), *interface.commands()])
    monkeypatch.delattr(ro.CheckpointManager, "steps")
    command = main.get_command(None, "copy")
    monkeypatch.setattr(command, "params", [p for p in command.params if "--all" not in p.opts])
    after = dict([*interface.names(), *interface.commands()])
    assert list(interface.differences(before, after)) == [
        " CheckpointManager.steps is gone",
        " roptim copy --all is gone",
    ]


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda a, b=1, *, c=2, d=3: None, False),
        (lambda a=0, b=1, c=2: None, False),
        (lambda a, b=1: None, True),
        (lambda a, c=2, b=1: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, b=5, *, c=2: None, True),
        (lambda a, b=1, *, c=2, d: None, True),
        (lambda renamed, b=1, *, c=2: None, True),
    ],
)
def test_only_a_change_that_breaks_a_caller_counts(changed, breaks):
    released = interface.signature(lambda a, b=1, *, c=2: None)
    assert any(interface.differences(released, interface.signature(changed))) == breaks
