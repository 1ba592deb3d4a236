"""Run `roptim` in this process, and make the checkpoints to run it on."""

import hashlib
import json
from pathlib import Path

import torch
from click.testing import CliRunner
from torch import nn

import resilient_optim as ro
from resilient_optim.cli import main
from tests.support import ROOT, Net, train

FIXTURES = ROOT / "tests" / "fixtures" / "foreign"
TRAINER = FIXTURES / "hf_trainer_adamw" / "checkpoint-8"


def roptim(*arguments, status=0):
    apart = {"mix_stderr": False} if hasattr(CliRunner(), "mix_stderr") else {}  # click 8.1
    result = CliRunner(**apart).invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.stdout + result.stderr
    return result


def roptim_json(*arguments, status=0):
    return json.loads(roptim(*arguments, "--json", status=status).stdout)


def refusal(*arguments, status=1):
    result = roptim(*arguments, status=status)
    assert not result.stdout
    return result.stderr


def trained(path, kind=torch.optim.AdamW, steps=10, seed=0, **options):
    torch.manual_seed(0)
    model = Net()
    optimizer = kind(model.named_parameters(), **options)
    torch.manual_seed(seed)
    train(model, optimizer, steps)
    ro.save(path, optimizer, model)
    return model, optimizer


def tensors(**shapes):
    """A model that is nothing but its parameters."""
    return nn.ParameterDict({name: torch.randn(shape) for name, shape in shapes.items()})


def push(model, optimizer, gradients, steps=1):
    for _ in range(steps):
        for name, param in model.named_parameters():
            param.grad = gradients[name].clone() if name in gradients else None
        optimizer.step()


def gradients_for(model):
    return {name: torch.randn_like(param) for name, param in model.named_parameters()}


def saved(path):
    return {name: dict(slots) for name, slots in ro.read_state(path).items()}


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def contents(path):
    files = [path] if Path(path).is_file() else sorted(Path(path).rglob("*"))
    return {str(f): hashlib.sha1(f.read_bytes()).hexdigest() for f in files if f.is_file()}
