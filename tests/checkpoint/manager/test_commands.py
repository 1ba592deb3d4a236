"""`roptim verify`, `copy` and `prune`, and what `inspect` says of a run."""

import json
import os
import pty
import shutil
import subprocess
import sys
from contextlib import suppress

import resilient_optim as ro
from resilient_optim.analysis.runs import render_run, summarise_run
from tests.checkpoint.manager.helpers import (
    advance,
    contents,
    filled,
    flip,
    resumed,
    roptim,
    strict,
)
from tests.support import python
from tools.campaigns.subject import Place, Subject

pytestmark = strict


def test_verify(disk, root):
    filled(disk, 3)
    (root / "step-3/manifest.json").unlink()
    assert roptim("verify", root).exit_code == 0
    flip(root / "step-1")
    next((root / "step-1").glob("model-*")).unlink()
    done = roptim("verify", root)
    assert done.exit_code == 1 and "is missing" in done.stdout and "checksum" in done.stdout
    found = json.loads(roptim("verify", root, "--json").stdout)["checkpoints"]
    assert [each["status"] for each in found] == ["damaged", "ok", "unfinished"]
    places = ("step-1", "step-2", "step-2/manifest.json", "step-3", "step-4")
    assert [roptim("verify", root / name).exit_code for name in places] == [1, 0, 0, 1, 1]


def test_a_copy_stands_alone(subject, disk, root, tmp_path, anywhere):
    digests = filled(disk, 2)
    ro.copy(root, anywhere.url, storage_options=anywhere.options)
    shutil.rmtree(root)
    ro.copy(anywhere.url, tmp_path / "back", storage_options=anywhere.options)
    ro.load(tmp_path / "back", subject.optimizer, subject.model, extras=subject.extras)
    assert subject.digest() == digests[2]


def test_copy_refuses_damage_and_keeps_what_is_there(disk, root, tmp_path):
    filled(disk, 2)
    assert roptim("copy", root / "step-1", tmp_path / "out").exit_code == 0
    before = contents(tmp_path / "out")
    assert "already holds" in roptim("copy", root, tmp_path / "out").stderr
    assert "is a run" in roptim("copy", tmp_path / "out", root).stderr
    flip(root / "step-2")
    assert "checksum" in roptim("copy", root / "step-2", tmp_path / "out", "--overwrite").stderr
    assert contents(tmp_path / "out") == before


def test_copying_a_run_keeps_its_history(subject, disk, root, tmp_path):
    filled(disk, 3)
    with subject.manager(disk) as run:
        subject.resume(run, 1)
        digests = advance(subject, run, 1)
    assert roptim("copy", root, tmp_path / "out", "--all").stdout.count("Copied") == 3
    assert "Nothing was left" in roptim("copy", root, tmp_path / "out", "--all").stdout
    assert resumed(Place(str(tmp_path / "out"))) == (2, digests[2])


def test_prune(disk, root):
    filled(disk, 3)
    before = contents(root)
    assert roptim("prune", root).exit_code == roptim("prune", root, "--keep-last=0").exit_code == 2
    assert roptim("prune", root / "step-1", "--keep-last=1").exit_code == 1
    planned = roptim("prune", root, "--keep-last=2", "--dry-run").stdout
    assert "1  remove" in planned and contents(root) == before
    assert planned.startswith(roptim("prune", root, "--keep-last=2").stdout)
    assert sorted(os.listdir(root)) == ["shared", "step-2", "step-3"]


def test_a_runs_summary(subject, disk, root):
    filled(disk, 4)
    flip(root / "step-4", "manifest.json")
    with subject.manager(disk) as run:
        run.resume(1)
        run.save(2, {"loss\x1b[2J": 0.25})
    summary = summarise_run(root)
    text = render_run(summary)
    assert summary["newest"] == 2 and summarise_run(root / "step-1") is None
    assert "ok, abandoned" in text and "damaged" in text and r"loss\x1b[2J=0.25" in text


def test_the_commands_need_no_torch(disk, root, tmp_path):
    filled(disk, 3)
    python(
        "-c",
        "import sys, resilient_optim as ro; run, out = sys.argv[1:];"
        "ro.prune(run, keep_last=2, keep_optimizer_last=1); ro.copy(run, out);"
        "assert ro.verify(out)['ok'] and 'torch' not in sys.modules",
        root,
        tmp_path / "out",
    )


def test_progress_shows_on_a_terminal_only(root):
    subject = Subject(1200)
    ro.save(root / "[red]", subject.optimizer, subject.model)
    command = [sys.executable, "-m", "resilient_optim", "verify", root / "[red]"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    screen, terminal = pty.openpty()
    environment, shown = os.environ | {"TERM": "xterm"}, b""
    with subprocess.Popen(command, stderr=terminal, env=environment), suppress(OSError):
        os.close(terminal)
        while data := os.read(screen, 4096):
            shown += data
    os.close(screen)
    assert b"Verifying [red]" in shown
