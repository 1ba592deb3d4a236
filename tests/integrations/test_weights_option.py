"""`weights=` in each integration: the optimizer resumes, and the model keeps what it is told to."""

import copy

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from peft import LoraConfig, get_peft_model

import resilient_optim as ro
from resilient_optim.integrations.lightning import ResilientStrategy
from tests.integrations.jobs import arguments, llama, trained
from tests.integrations.test_accelerate import Job
from tests.integrations.test_lightning import Single, fit
from tests.support import assert_same, state_of

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")
POLICIES = pytest.mark.parametrize("weights", [True, False, "keep_changed"])


def changed(model, name):
    """A copy of the model's weights, after `name` was drawn anew."""
    torch.nn.init.normal_(model.get_parameter(name), std=0.5)
    return copy.deepcopy(model.state_dict())


@POLICIES
def test_the_trainer(tmp_path, weights):
    args = arguments(tmp_path, max_steps=5)  # a whole epoch, so that the resume takes no step
    first = trained(llama(), args)
    model = copy.deepcopy(first.model)
    own = changed(model, "lm_head.weight")
    resumed = trained(model, args, weights=weights, resume=True)
    assert_same(model.state_dict(), first.model.state_dict() if weights is True else own)
    name = "model.norm.weight"
    assert_same(state_of(resumed.optimizer, model)[name], state_of(first.optimizer)[name])


def test_a_merged_adapter_stays_merged(tmp_path):
    base = trained(llama(), arguments(tmp_path, max_steps=2)).model
    model = get_peft_model(base, LoraConfig(target_modules=["q_proj"]))
    trained(model, arguments(tmp_path, max_steps=5), migrate=True, resume=True)
    model = model.merge_and_unload().requires_grad_(True)
    merged = copy.deepcopy(model.state_dict())
    trained(model, arguments(tmp_path, max_steps=5), migrate=True, weights=False, resume=True)
    assert_same(model.state_dict(), merged)


@POLICIES
def test_accelerate(tmp_path, weights):
    first = Job().train(3)
    first.accelerator.save_state(tmp_path)
    second = Job(model=copy.deepcopy(first.model))
    own = changed(second.model, "a.weight")
    second.accelerator.load_state(tmp_path, weights=weights)
    assert_same(second.model.state_dict(), first.model.state_dict() if weights is True else own)
    assert second.counter.value == 3


@pytest.mark.parametrize("saved_by", ["auto", None])
@pytest.mark.parametrize("averaging", [False, True])
@POLICIES
def test_lightning(tmp_path, weights, averaging, saved_by):
    class Unswapped(EMAWeightAveraging):
        def on_train_end(self, trainer, module):
            """The module keeps the trained weights."""

    before, after = Unswapped(decay=0.5), Unswapped(decay=0.5)
    fit(first := Single(), tmp_path, 1, strategy=saved_by, callbacks=[before] * averaging)
    (module := Single()).load_state_dict(first.state_dict())
    own = changed(module, "net.a.weight")
    options = {"strategy": ResilientStrategy(weights=weights), "callbacks": [after] * averaging}
    assert fit(module, tmp_path, 1, tmp_path / "epoch=0.ckpt", **options).global_step == 3
    assert_same(module.state_dict(), first.state_dict() if weights is True else own)
    if averaging:
        assert_same(*(each._average_model.module.net.b.weight for each in (after, before)))


def test_an_unknown_policy(tmp_path):
    trained(llama(), arguments(tmp_path, max_steps=2))
    with pytest.raises(ro.InvalidArgumentError, match="keep_changed"):
        trained(llama(), tmp_path, weights="changed", resume=True)
