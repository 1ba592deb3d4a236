"""A hook may put entries of its own into a parameter's state, under any key."""

import pytest
import torch
from torch import nn

import resilient_optim as ro


def build():
    torch.manual_seed(0)
    model = nn.Linear(3, 3)
    return model, torch.optim.AdamW(model.parameters())


@pytest.mark.parametrize("key", [7, ("norm", 1), "a/*b"])
def test_an_entry_comes_back_under_its_own_key(tmp_path, key):
    model, optimizer = build()
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    saved = optimizer.state[model.weight]
    saved[key] = torch.arange(3.0)
    ro.save(tmp_path / "a", optimizer, model=model)
    model, optimizer = build()
    ro.load(tmp_path / "a", optimizer, model=model)
    loaded = optimizer.state[model.weight]
    assert loaded.keys() == saved.keys()
    assert all(torch.equal(loaded[name], saved[name]) for name in saved)
