"""Lightning Fabric's wrappers leave no trace in a checkpoint."""

from functools import partial

import lightning as L
import pytest
import torch

import resilient_optim as ro
from tests.others import assert_go_on_alike, fit, net, strict
from tests.support import assert_same

pytestmark = strict


def wrapped(model, optimizer):
    return L.Fabric(accelerator="cpu", devices=1).setup(model, optimizer)


@pytest.mark.parametrize("into_fabric", [False, True])
@pytest.mark.parametrize(
    "kind", [torch.optim.AdamW, ro.Adam8bit, partial(ro.Adam8bit, step_in_backward=True)]
)
def test_it_saves_and_loads_as_the_plain_objects_do(kind, into_fabric, tmp_path):
    first = (model := net()), kind(model.parameters())
    fit(*first)
    ro.save(tmp_path, *wrapped(*first)[::-1])
    assert_same(ro.read_weights(tmp_path), dict(model.state_dict()))
    second = (model := net(1)), kind(model.parameters())
    report = ro.load(tmp_path, *(wrapped(*second) if into_fabric else second)[::-1])
    assert report.counts() == {"kept": 4}
    assert_go_on_alike(first, second)


def test_an_optimizer_of_the_wrapped_module_has_plain_names():
    model = L.Fabric(accelerator="cpu", devices=1).setup_module(plain := net())
    fit(plain, optimizer := ro.AdamW(model))
    assert list(ro.named_state(optimizer)) == list(plain.state_dict())
