"""Small models and exact comparisons that many tests use."""

import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import resilient_optim as ro

ROOT = Path(__file__).parent.parent
OURS = [
    "Adam8bit",
    "AdamW",
    "Automagic",
    "Trion",
    "DCTAdamW",
    "MicroAdam",
    "AdamMini",
    "SM3",
    "MADGRAD",
    "Lion",
    "Muon",
]


class Net(nn.Module):
    """Its three middle layers have one shape, so only their names tell them apart."""

    def __init__(self, order="abc", vocabulary=20, width=32):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        for name in order:
            setattr(self, name, nn.Linear(width, width))
        self.order = sorted(order)
        self.norm = nn.BatchNorm1d(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for name in self.order:
            x = getattr(self, name)(x).tanh()
        return self.head(self.norm(x))


def train(model, optimizer, steps=3, scheduler=None):
    for _ in range(steps):
        tokens = torch.randint(20, (16,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens).float(), tokens.roll(1)).backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()


def shake(model, optimizer, steps=2):
    """Train on random gradients, which any model of any shape has."""
    for _ in range(steps):
        for param in model.parameters():
            param.grad = torch.randn_like(param) if param.requires_grad else None
        optimizer.step()


def state_of(optimizer, model=None):
    return {name: dict(slots) for name, slots in ro.named_state(optimizer, model).items()}


def everything(optimizer, model):
    """A copy of all that a failed load must leave alone."""
    groups = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
    return {
        "state": state_of(optimizer, model),
        "weights": {name: tensor.clone() for name, tensor in model.state_dict().items()},
        "groups": repr(groups),
        "rng": torch.get_rng_state(),
    }


def assert_same(actual, expected, path=""):
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=lambda m: f"{path}: {m}")
    elif hasattr(expected, "keys"):
        assert set(actual) == set(expected), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}/{key}")
    else:
        assert actual == expected, path


def actions(report):
    return {name: entry.action for name, entry in report.entries.items() if entry.action != "kept"}


def python(*arguments, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        **{"cwd": ROOT} | options,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
