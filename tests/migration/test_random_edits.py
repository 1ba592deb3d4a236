"""Properties that hold for any sequence of edits, under every optimizer and format."""

import copy
import random
from functools import partial

import pytest
import torch
from torch import nn

import resilient_optim as ro
from resilient_optim.demo.language_model import LanguageModel, batch, tokens
from tests.migration.edits import block, select_heads, select_neurons, select_tokens
from tests.support import OURS, assert_same, shake, state_of

STOCK = [
    "AdamW",
    "Adafactor",
    "Adagrad",
    "Adadelta",
    "Adamax",
    "ASGD",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
]
ELEMENTWISE = {
    "AdamW": ro.AdamW,
    "Lion": lambda params: ro.Lion(params),
    "MADGRAD": lambda params: ro.MADGRAD(params),
    "torch.AdamW": torch.optim.AdamW,
    "torch.SGD": partial(torch.optim.SGD, momentum=0.9),
}


def edit(model, rng):
    layer = rng.choice(model.layers)
    neurons, heads = len(layer.mlp_up.bias), len(layer.q_proj.weight) // layer.head_size
    size = len(model.embed_tokens.weight)
    rng.choice(
        [
            lambda: select_tokens(model, rng.sample(range(size), size) + [-1] * rng.randint(0, 9)),
            lambda: select_neurons(layer, [*range(neurons)] + [-1] * rng.randint(1, 200)),
            lambda: select_neurons(layer, sorted(rng.sample(range(neurons), max(8, neurons // 5)))),
            lambda: select_heads(layer, sorted(rng.sample(range(heads), max(1, heads - 1)))),
            lambda: model.layers.insert(rng.randint(0, len(model.layers)), block()),
            lambda: model.layers.append(copy.deepcopy(layer)),
            lambda: len(model.layers) > 1 and model.layers.pop(rng.randrange(len(model.layers))),
            lambda: layer.mlp_down.requires_grad_(False),
            lambda: setattr(
                model.lm_head, "weight", nn.Parameter(model.lm_head.weight.detach().clone())
            ),
        ]
    )()


@pytest.mark.filterwarnings("ignore::resilient_optim.ResilientOptimWarning")
@pytest.mark.parametrize("name", [*OURS, *(f"torch.{name}" for name in STOCK)])
@pytest.mark.parametrize("seed", range(4))
def test_any_edit_loads_and_steps(name, seed, tmp_path):
    rng = random.Random(f"{name}{seed}")

    def build(model):
        if name.startswith("torch."):
            return getattr(torch.optim, name[6:])(model.parameters())
        options = {"n_heads": 4, "dim": 32} if name == "AdamMini" else {}
        return getattr(ro, name)(
            model, state_format=rng.choice(["fp32", "bf16", "8bit"]), **options
        )

    model = LanguageModel(width=32)
    optimizer = build(model)
    for round_number in range(2):
        shake(model, optimizer)
        ro.save(tmp_path, optimizer, model, overwrite=True)
        old_layers = list(model.layers)
        for _ in range(rng.randint(1, 3)):
            edit(model, rng)
        # A new layer in the very place of a deleted one is, to all evidence, that layer.
        replaced = any(
            old not in model.layers and new not in old_layers
            for old, new in zip(old_layers, model.layers, strict=False)
        )
        weights = copy.deepcopy(model.state_dict())
        if (seed + round_number) % 2:
            report = ro.rebind(optimizer, model)
        else:
            report = ro.load(tmp_path, optimizer := build(model), model, migrate=True)
        assert set(dict(model.named_parameters())) <= set(report.entries)
        if not replaced:
            assert_same(model.state_dict(), weights)
        optimizer.zero_grad()
        model(batch(tokens(), 2, 8)).backward()
        optimizer.step()
        assert all(param.isfinite().all() for param in model.parameters())
        assert all(
            t.isfinite().all()
            for slots in state_of(optimizer, model).values()
            for t in slots.values()
        )


@pytest.mark.parametrize("name", ELEMENTWISE)
@pytest.mark.parametrize("seed", range(2))
def test_renaming_and_permuting_leave_training_unchanged(name, seed, tmp_path):
    torch.manual_seed(seed)
    model = LanguageModel(width=32)
    optimizer = ELEMENTWISE[name](model.named_parameters())
    shake(model, optimizer)
    ro.save(tmp_path, optimizer, model)
    words, neurons = torch.randperm(128), torch.randperm(128)

    def rearranged(original):
        edited = copy.deepcopy(original)
        select_tokens(edited, words)
        select_neurons(edited.layers[0], neurons)
        edited.layers = nn.ModuleList(edited.layers[::-1])
        return nn.ModuleDict({"net": edited})

    edited = rearranged(model)
    second = ELEMENTWISE[name](edited.named_parameters())
    ro.load(tmp_path, second, edited, migrate=True)
    for _ in range(3):
        gradients = copy.deepcopy(model)
        for param in gradients.parameters():
            nn.init.normal_(param)
        for net, source in ((model, gradients), (edited, rearranged(gradients))):
            for param, grad in zip(net.parameters(), source.parameters(), strict=True):
                param.grad = grad.detach()
        optimizer.step()
        second.step()
    assert_same(edited.state_dict(), rearranged(model).state_dict())
