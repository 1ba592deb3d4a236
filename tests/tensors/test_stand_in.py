"""Run `scenarios.py` in a process of its own, since the stand-in device changes torch."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("selection", ["default_device", "not default_device"])
def test_on_the_stand_in_device(selection):
    arguments = "-q", "--tb=short", "--no-skips", "-k", selection, "tests/tensors/scenarios.py"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *arguments],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
