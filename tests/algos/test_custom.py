"""The manual's own optimizer gets every tool with no further code."""

import pytest
import torch

import resilient_optim as ro
from examples.custom_optimizer import RMSprop
from resilient_optim.algos.cohorts import CohortOptimizer
from tests.algos.zoo import Tiny, fit, holder, weights
from tests.support import ROOT, actions, python, shake, state_of


def test_the_manual_shows_the_example_as_it_is():
    example = (ROOT / "examples" / "custom_optimizer.py").read_text()
    assert example in (ROOT / "docs" / "custom-optimizer.md").read_text()


def test_it_is_rmsprop():
    ours, theirs = Tiny(), Tiny()
    fit(ours, RMSprop(ours, eps=1e-4), 3)
    fit(theirs, torch.optim.RMSprop(theirs.parameters(), eps=1e-4), 3)
    torch.testing.assert_close(weights(ours), weights(theirs))


def test_it_saves_converts_inspects_and_migrates(tmp_path):
    old = holder(w=torch.randn(8, 64))
    trained = RMSprop(old)
    shake(old, trained)
    ro.save(tmp_path / "saved", trained, old)
    ro.convert(tmp_path / "saved", tmp_path / "small", state="8bit")
    shown = python("-m", "resilient_optim", "inspect", tmp_path / "small")  # without the class
    assert all(word in shown for word in ("RMSprop", "square_avg", "8bit"))

    new = holder(w=torch.cat([old.w.detach(), torch.randn(2, 64)]))
    optimizer = RMSprop(new, state_format="8bit")
    assert actions(ro.load(tmp_path / "small", optimizer, new, migrate=True)) == {"w": "resized"}
    before, after = (state_of(o)["w"]["square_avg"] for o in (trained, optimizer))
    expected = torch.cat([before, before.mean().expand(2, 64)])
    torch.testing.assert_close(after, expected, rtol=0.05, atol=0)


class InCohorts(RMSprop, CohortOptimizer):
    def update_cohort(self, cohort):
        group, grads = cohort.group, torch.stack([param.grad for param in cohort.params])
        average = cohort.average("square_avg", grads.square(), group["alpha"])
        for param, change in zip(
            cohort.params, grads / (average.sqrt() + group["eps"]), strict=True
        ):
            param.sub_(change, alpha=group["lr"])


def test_a_cohort_may_be_stepped_at_once():
    ours, theirs = Tiny(), Tiny()
    fit(ours, InCohorts(ours, eps=1e-4), 3)
    fit(theirs, torch.optim.RMSprop(theirs.parameters(), eps=1e-4), 3)
    torch.testing.assert_close(weights(ours), weights(theirs))


def test_a_cohort_says_that_it_cannot_stack_an_encoded_slot():
    model = holder(w=torch.randn(64, 256))
    with pytest.raises(ro.InvalidArgumentError, match=r"square_avg is encoded.*FP32"):
        shake(model, InCohorts(model, state_format="8bit"))
