"""A small problem on which other libraries' optimizers are trained, saved and compared."""

import pkgutil
import warnings
from functools import partial

import pytest
import torch
from torch import nn

import resilient_optim as ro
from tests.support import assert_same

strict = pytest.mark.filterwarnings("error::resilient_optim.ResilientOptimWarning")
ADAM_HAS_BOTH_DECAYS = torch.__version__ >= "2.7"
needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")


def library(name, **options):
    """A class with some of its arguments. The library is imported when it is called."""

    def build(params, **more):
        pytest.importorskip(name.replace(":", ".").partition(".")[0])
        return pkgutil.resolve_name(name)(params, **options | more)

    return build


def net(seed=0, outputs=64, dtype=torch.float32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, outputs)).to(dtype)


def fit(model, optimizer, steps=range(5)):
    """Returns the model."""
    getattr(optimizer, "train", lambda: None)()
    for number in steps:
        x = torch.randn(16, 64, generator=torch.Generator().manual_seed(number))
        x = x.to(model[0].weight.dtype)
        model.zero_grad()
        (model(x) - x.roll(1, 1).repeat(1, 2)[:, : len(model[-1].bias)]).square().mean().backward()
        for each in optimizer.values() if isinstance(optimizer, dict) else [optimizer]:
            step(each)
    return model


def step(optimizer):
    with torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Paged optimizers")
        optimizer.step()


def saved(url, build, steps=5, **sizes):
    model = net(**sizes)
    fit(model, optimizer := build(model.parameters()), range(steps))
    ro.save(url, optimizer, model)
    return model, optimizer


def loaded(url, build, *, backwards=False, outputs=64, dtype=torch.float32, **options):
    model = net(1, outputs, dtype)
    optimizer = build(list(model.parameters())[:: -1 if backwards else 1])
    return model, optimizer, ro.load(url, optimizer, model, **options)


def assert_go_on_alike(first, second):
    go = partial(fit, steps=range(5, 12))
    assert_same(go(*second[:2]).state_dict(), go(*first[:2]).state_dict())
