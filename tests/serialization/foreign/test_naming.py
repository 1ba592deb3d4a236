"""A wrong name is the worst outcome: where two answers fit, none is given."""

import random
from contextlib import suppress

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import resilient_optim as ro
from resilient_optim.schema.errors import NamingError
from resilient_optim.serialization import foreign
from tests.serialization.foreign.cases import (
    Twins,
    assert_same,
    by_dimensions,
    train,
    truth,
    values,
    why_unnamed,
)


def save(folder, model, groups, weights="state_dict"):
    optimizer = train(torch.optim.AdamW(groups))
    content = optimizer.state_dict()
    if weights == "state_dict":
        content = {"model": model.state_dict(), "optimizer": content}
    elif weights == "safetensors":
        save_file(model.state_dict(), folder / "model.safetensors")
    torch.save(content, folder / "optimizer.pt")
    return truth(optimizer, model)


def load(folder, model, groups):
    optimizer = torch.optim.AdamW(groups)
    ro.load(folder, optimizer, model, weights=False)
    return truth(optimizer, model)


def per_layer(model, rates=(1e-3, 1e-3), names=("second", "first")):
    layers = [getattr(model, name) for name in names]
    return [{"params": m.parameters(), "lr": lr} for m, lr in zip(layers, rates, strict=True)]


def test_the_files_order_beats_that_of_a_reordered_model(tmp_path):
    model, reordered = Twins(), Twins(("first", "second"))
    wanted = save(tmp_path, model, model.parameters())
    assert_same(load(tmp_path, reordered, reordered.parameters()), wanted)


@pytest.mark.parametrize("weights", ["state_dict", "safetensors", None])
def test_the_live_groups_may_differ_from_the_saved(tmp_path, weights):
    model = Twins()
    wanted = save(tmp_path, model, model.parameters(), weights)
    assert_same(load(tmp_path, model, by_dimensions(model)[::-1]), wanted)
    assert_same(load(tmp_path, model, per_layer(model, names=("first", "second"))), wanted)


@pytest.mark.parametrize("weights", ["state_dict", "safetensors", None])
def test_a_live_order_against_the_models_is_a_second_answer(tmp_path, weights):
    model = Twins()
    save(tmp_path, model, model.parameters(), weights)
    with pytest.raises(NamingError, match="may be second.weight or first.weight"):
        load(tmp_path, model, [*model.first.parameters(), *model.second.parameters()])


def test_a_live_order_counts_where_the_models_does_not_fit(tmp_path):
    model = Twins()
    backwards = list(model.parameters())[::-1]
    wanted = save(tmp_path, model, backwards)
    why_unnamed(foreign.read(tmp_path))
    assert_same(load(tmp_path, model, backwards), wanted)


def test_equal_groups_need_the_live_optimizer_and_its_rates_must_agree(tmp_path):
    model = Twins()
    wanted = save(tmp_path, model, per_layer(model, (1e-3, 1e-4)))
    why_unnamed(foreign.read(tmp_path, model=model))
    assert_same(load(tmp_path, model, per_layer(model, (1e-3, 1e-4))), wanted)
    with pytest.raises(NamingError):
        load(tmp_path, model, per_layer(model, (1e-4, 1e-3), ("first", "second")))


def test_a_named_live_optimizer_does_without_a_model(tmp_path):
    model = Twins()
    wanted = save(tmp_path, model, model.parameters(), None)
    optimizer = torch.optim.AdamW(model.named_parameters())
    ro.load(tmp_path, optimizer)
    assert_same(truth(optimizer, model), wanted)


def test_numbered_layers_need_no_other_order(tmp_path):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(12)))
    wanted = save(tmp_path, model, by_dimensions(model), "safetensors")
    assert_same(values(foreign.read(tmp_path)), wanted)


def test_frozen_parameters_that_keep_their_positions(tmp_path):
    model = Twins()
    model.second.requires_grad_(False)
    wanted = save(tmp_path, model, model.parameters())
    snapshot = foreign.read(tmp_path)
    assert_same(values(snapshot), wanted)
    assert snapshot.optimizers["optimizer"].params["second.weight"].shape == (4, 4)


def test_a_buffer_that_looks_like_a_parameter(tmp_path):
    model = Twins()
    model.first.register_buffer("mean", torch.zeros(4))
    wanted = save(tmp_path, model, model.parameters())
    assert "first.mean" in why_unnamed(foreign.read(tmp_path))
    assert_same(values(foreign.read(tmp_path, model=model)), wanted)


def test_the_wrong_model(tmp_path):
    model = Twins()
    save(tmp_path, model, model.parameters(), None)
    assert "not those of the live model" in why_unnamed(
        foreign.read(tmp_path, model=nn.Linear(4, 3))
    )


def random_model(chance, depth=2):
    if depth == 0 or chance.random() < 0.3:
        width = chance.choice([2, 3])
        linear = nn.Linear(chance.choice([2, 3]), width, bias=chance.random() < 0.7)
        return chance.choice([linear, linear, nn.LayerNorm(width), nn.BatchNorm1d(width)])
    children = [random_model(chance, depth - 1) for _ in range(chance.randint(1, 3))]
    if chance.random() < 0.5:
        return nn.Sequential(*children)
    return nn.ModuleDict(dict(zip(chance.sample("abcdef", 3), children, strict=False)))


def test_no_name_is_ever_wrong(tmp_path):
    named = 0
    for seed in range(200):
        chance, folder = random.Random(seed), tmp_path / str(seed)
        folder.mkdir()
        model = random_model(chance)
        for param in list(model.parameters())[1:] if chance.random() < 0.4 else ():
            param.requires_grad_(chance.random() < 0.7)
        scattered = [{"params": [], "weight_decay": 0.1} for _ in range(chance.randint(1, 3))]
        for param in model.parameters():
            chance.choice(scattered)["params"] += [param] * param.requires_grad
        groups = chance.choice([model.parameters(), by_dimensions(model), scattered])
        wanted = save(folder, model, groups, chance.choice(["state_dict", "safetensors", None]))
        with suppress(NamingError):
            state = ro.read_state(folder, model=chance.choice([None, model]))
            assert_same({f"{n}/{k}": v for n, s in state.items() for k, v in s.items()}, wanted)
            named += 1
    assert named > 100
