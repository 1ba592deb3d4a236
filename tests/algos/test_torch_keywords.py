"""A call that was written for torch's optimizers works, or says why it cannot."""

import pytest

import resilient_optim as ro
from tests.algos.zoo import ZOO, Tiny, build, fit, weights
from tests.support import assert_same


@pytest.mark.parametrize("name", ZOO)
def test_keywords_that_are_off_change_nothing(name):
    plain, model = Tiny(), Tiny()
    fit(plain, build(name, plain), 2)
    fit(model, build(name, model, capturable=False, differentiable=False), 2)
    assert_same(weights(model), weights(plain))


@pytest.mark.parametrize("option", ["capturable", "differentiable"])
@pytest.mark.parametrize("name", ZOO)
def test_keywords_that_are_on_are_refused(name, option):
    model, refused = Tiny(), pytest.raises(ro.InvalidArgumentError, match=f"{option}=True.*torch")
    with refused:
        build(name, model, **{option: True})
    with refused:
        build(name, [{"params": model, option: True}])
    optimizer = build(name, model)
    fit(model, optimizer, 2)
    before = weights(model)
    optimizer.param_groups[-1][option] = True
    with refused:
        optimizer.step()
    assert_same(weights(model), before)


def test_a_state_dict_of_a_capturable_optimizer_loads():
    model = Tiny()
    optimizer = ro.AdamW(model)
    fit(model, optimizer, 1)
    saved = optimizer.state_dict()
    saved["param_groups"][0]["capturable"] = True
    optimizer.load_state_dict(saved)
    fit(model, optimizer, 1)
    assert optimizer.optim_steps == 2
