"""`roptim doctor` passes a sound machine, and only that."""

from array import array

import pytest

import resilient_optim as ro
from resilient_optim.checkpoint import staging
from resilient_optim.doctor import checks
from resilient_optim.kernels import dispatch
from tests.cli.helpers import refusal, roptim, roptim_json
from tests.support import OURS


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(checks, "_OPTIMIZERS", {"Adam8bit": ro.Adam8bit})
    monkeypatch.setattr(
        checks, "_race", lambda *_: {"problem": "-", "parameters": 0, "weights": ""}
    )


def test_every_optimizer_is_checked_and_a_step_is_timed():
    found = roptim_json("doctor", "--device", "cpu")
    assert found["ok"] and found["checkpoint"]["ok"]
    assert {each["name"] for each in found["optimizers"]} >= set(OURS)
    assert {(each["backend"], each["problem"]) for each in found["optimizers"]} == {("numba", None)}
    assert found["versions"]["resilient-optim"] == ro.__version__
    assert [race["problem"] for race in found["speed"]] == [None, None]
    assert all(race["speed_up"] > 0 for race in found["speed"])


@pytest.mark.usefixtures("brief")
def test_a_kernel_whose_rate_is_one_percent_off_is_found(monkeypatch):
    backend = dispatch.load("numba")

    def faulty(job, launch=backend.launch):
        rows = len(job.scalars) // len(job.members)
        job.scalars[::rows] = array("d", [1.01 * lr for lr in job.scalars[::rows]])
        launch(job)

    monkeypatch.setattr(backend, "launch", faulty)
    assert "disagrees with the torch path" in roptim("doctor", "--device", "cpu", status=1).stdout


@pytest.mark.usefixtures("brief")
def test_a_resume_that_differs_is_found(monkeypatch):
    def faulty(self, key, ref, copied=staging.Staging._copied):
        buffer = copied(self, key, ref)
        buffer.tensor[...] *= key != "mlp.bias"
        return buffer

    monkeypatch.setattr(staging.Staging, "_copied", faulty)
    found = roptim_json("doctor", "--device", "cpu", status=1)
    assert found["checkpoint"] == {"ok": False, "problem": "resumes with another mlp.bias"}


@pytest.mark.usefixtures("brief")
def test_a_missing_backend_is_explained(monkeypatch, request):
    dispatch.choose.cache_clear()
    request.addfinalizer(dispatch.choose.cache_clear)
    monkeypatch.setattr(dispatch, "load", lambda _: ImportError("No module named 'numba'"))
    assert "Install numba" in roptim("doctor", "--device", "cpu").stdout


@pytest.mark.parametrize("device", ["cuda:99", "gpu", "meta"])
def test_a_device_that_is_not_there_is_refused(device):
    assert "cannot use the device" in refusal("doctor", "--device", device, status=2)
