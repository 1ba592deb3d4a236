"""Real checkpoints, small models to make more of them, and ways to compare what was read."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from resilient_optim.containers.coding import decoded
from tests.support import ROOT

FIXTURES = ROOT / "tests" / "fixtures" / "foreign"
CASES = sorted(path.name for path in FIXTURES.iterdir() if path.is_dir())


def copy_of(case, tmp_path):
    return Path(shutil.copytree(FIXTURES / case, tmp_path / case))


def expected(case):
    return load_file(FIXTURES / case / "expected.safetensors")


def values(snapshot):
    return {
        f"{name}/{slot}": decoded(state).read().float()
        for optimizer in snapshot.optimizers.values()
        for name, param in optimizer.params.items()
        for slot, state in param.slots.items()
    }


def flat(state):
    return {f"{name}/{slot}": v for name, slots in state.items() for slot, v in slots.items()}


def truth(optimizer, model):
    return {
        f"{name}/{slot}": torch.as_tensor(value).float()
        for name, param in model.named_parameters()
        for slot, value in optimizer.state.get(param, {}).items()
    }


def assert_same(found, wanted):
    assert wanted and sorted(found) == sorted(wanted)
    for key, tensor in wanted.items():
        assert torch.equal(found[key], tensor), key


def why_unnamed(snapshot):
    for optimizer in snapshot.optimizers.values():
        assert not optimizer.named
        assert list(optimizer.params) == [str(i) for i in range(len(optimizer.params))]
    return snapshot.metadata["unnamed"]


def train(optimizer, steps=2, seed=0):
    """Every parameter gets gradients of its own, so that no two states are alike."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        for group in optimizer.param_groups:
            for param in group["params"]:
                if param.requires_grad:
                    param.grad = torch.randn(param.shape, generator=generator).to(param.dtype)
        optimizer.step()
    return optimizer


def by_dimensions(model):
    params = [param for param in model.parameters() if param.requires_grad]
    return [
        {"params": [p for p in params if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in params if p.ndim < 2], "weight_decay": 0.0},
    ]


class Twins(nn.Module):
    """Layers of one shape, whose order is not the alphabet's."""

    def __init__(self, names=("second", "first")):
        super().__init__()
        for name in names:
            self.add_module(name, nn.Linear(4, 4))


class ToolkitNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3)
        self.fc1 = nn.Linear(16, 12)
        self.norm = nn.LayerNorm(12)
        self.fc2 = nn.Linear(12, 3)

    def forward(self, x):
        return self.fc2(self.norm(self.fc1(self.conv(x).relu().flatten(1))))


def llama():
    import transformers

    config = transformers.AutoConfig.from_pretrained(FIXTURES / "torch_named")
    return transformers.LlamaForCausalLM(config)
