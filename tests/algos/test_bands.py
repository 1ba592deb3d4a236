"""Narrow matrices and long vectors share blocks, in 8 bits and in 4, through every tool."""

import copy
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import resilient_optim as ro
from resilient_optim.containers import coding
from resilient_optim.kernels import torch_backend
from resilient_optim.serialization.opening import open_checkpoint
from tests.algos.zoo import ZOO, build, holder, weights
from tests.support import ROOT, actions, assert_same, shake, state_of
from tools.benchmarks.common import gpt2_shapes
from tools.benchmarks.optimizers import state_bytes

pytestmark = [
    pytest.mark.filterwarnings("error::resilient_optim.ResilientOptimWarning"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]
RELEASED = ROOT / "tests" / "fixtures" / "released" / "narrow"
SHAPES = {"mlp": (70, 16), "odd": (45, 13), "short": (103, 41), "vector": (4100,), "bias": (300,)}
both_formats = pytest.mark.parametrize("state_format", ["8bit", "4bit"])


def start(state_format, name="Adam8bit", shapes=SHAPES, **options):
    model = holder(**{key: torch.randn(shape) for key, shape in shapes.items()})
    return model, build(name, model, **{"backend": "torch", "state_format": state_format} | options)


def parts(optimizer):
    named = ((optimizer.name_of(p), flat) for p, flat in optimizer.state.items())
    return {f"{name}/{key}": tensor for name, flat in named for key, tensor in flat.items()}


def through_dcp(model, optimizer, folder):
    state = get_optimizer_state_dict(model, optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_optimizer_state_dict(model, optimizer, state)


def lora(rank):
    return [(rank, 768), (768, rank), (rank, 320), (320, rank)]


@pytest.mark.parametrize(
    ("kind", "state_format", "shapes", "limit"),
    [
        *((ro.Adam8bit, "8bit", lora(rank), 2.25) for rank in (8, 12, 16, 32, 48, 64, 128)),
        *((ro.Adam8bit, "4bit", lora(rank), 1.15) for rank in (8, 16, 64, 128)),
        (ro.Adam8bit, "8bit", [(1_000_003,)], 2.1),
        (ro.Adam8bit, "4bit", gpt2_shapes().values(), 1.15),
        (ro.Automagic, "8bit", lora(16), 1.5),
    ],
)
def test_bytes_per_parameter(kind, state_format, shapes, limit):
    params = [nn.Parameter(torch.empty(shape, device="meta")) for shape in shapes]
    size = sum(param.numel() for param in params)
    assert state_bytes(kind(params, state_format=state_format)) <= limit * size


@both_formats
@pytest.mark.parametrize("name", ZOO)
def test_every_optimizer_resumes_exactly_by_every_route(name, state_format, tmp_path):
    model, optimizer = start(state_format, name)
    shake(model, optimizer)
    assert sum(tensor.nbytes for tensor in parts(optimizer).values()) == state_bytes(optimizer)
    ro.save(tmp_path / "saved", optimizer, model)
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path / "dcp")
    others = [start(state_format, name) for _ in range(3)]
    for other, _ in others:
        other.load_state_dict(model.state_dict())
    assert not actions(ro.load(tmp_path / "saved", *others[0][::-1]))
    assert not actions(others[1][1].load_state_dict(copy.deepcopy(optimizer.state_dict())))
    through_dcp(*others[2], tmp_path / "dcp")
    others.append(copy.deepcopy((model, optimizer)))
    for each in [(model, optimizer), *others]:
        torch.manual_seed(1)
        shake(*each, 1)
        assert_same(weights(each[0]), weights(model))
        assert_same(parts(each[1]), parts(optimizer))


@both_formats
@pytest.mark.parametrize("name", ["Adam8bit", "Automagic"])
def test_kernels_and_chunks_take_the_steps_of_the_torch_path(name, state_format, monkeypatch):
    def outcome(backend):
        torch.manual_seed(0)
        model, optimizer = start(state_format, name, backend=backend)
        shake(model, optimizer, 3)
        return weights(model)

    whole = outcome("torch")
    monkeypatch.setattr(torch_backend, "_CPU_CHUNK", 600)
    assert_same(outcome("torch"), whole)
    monkeypatch.delattr(torch_backend, "run")
    for key, fused in outcome("auto").items():  # a last bit can turn a few roundings
        assert torch.isclose(fused, whole[key], rtol=0, atol=1e-6).float().mean() > 0.99


@both_formats
def test_small_vectors_stay_exact_and_the_rest_is_close(state_format):
    runs = (_, optimizer), (_, exact) = start(state_format), start("fp32")
    for each in runs:
        torch.manual_seed(0)
        shake(*each, 5)
    ours, theirs = state_of(optimizer), state_of(exact)
    assert_same(ours["bias"], theirs["bias"])
    for key in SHAPES.keys() - {"bias"}:
        assert f"{key}/exp_avg::codes" in parts(optimizer)
        for slot in "exp_avg", "exp_avg_sq":
            error = (ours[key][slot] - theirs[key][slot]).norm() / theirs[key][slot].norm()
            assert 0 < error < (0.1 if state_format == "8bit" else 0.5)


@both_formats
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_finite_spike_gives_no_nan_and_stops_no_other_weight(state_format, backend):
    model, optimizer = start(state_format, backend=backend)
    shake(model, optimizer)
    for param in model.parameters():
        param.grad.view(-1)[:4] = torch.tensor([1e19, -1e25, 1e30, 3.4e38])
    optimizer.step()
    before = weights(model)
    shake(model, optimizer, 3)
    for key, weight in weights(model).items():
        assert weight.isfinite().all()
        assert (weight - before[key]).view(-1)[4:200].abs().median() > 1e-3


@both_formats
def test_an_edit_keeps_every_surviving_entry(state_format, tmp_path):
    model, optimizer = start(state_format)
    shake(model, optimizer)
    ro.save(tmp_path / "saved", optimizer, model)
    before = state_of(optimizer)
    grown = {
        "mlp": (70, 24),
        "odd": (50, 13),
        "short": (103, 200),
        "vector": (4200,),
        "bias": (5000,),
    }
    other, migrated = start(state_format, shapes=grown)
    ro.load(tmp_path / "saved", migrated, other, migrate=True)
    ro.migrate(tmp_path / "saved", tmp_path / "offline", model=other)
    for after in state_of(migrated), ro.read_state(tmp_path / "offline"):
        for key, shape in SHAPES.items():
            old, new = before[key]["exp_avg"], after[key]["exp_avg"]
            kept = new[tuple(map(slice, shape))]
            assert (kept - old).norm() < (0.03 if state_format == "8bit" else 0.2) * old.norm()
            assert new.count_nonzero() == kept.count_nonzero()
    shake(other, migrated)
    assert all(param.isfinite().all() for param in other.parameters())


@both_formats
def test_convert_merge_and_inspect(state_format, tmp_path, monkeypatch):
    monkeypatch.setattr(coding, "_ENCODED_ELEMENTS", 700)
    model, exact = start("fp32")
    shake(model, exact)
    ro.save(tmp_path / "exact", exact, model)
    ro.convert(tmp_path / "exact", small := tmp_path / "small", state=state_format)
    for name, state in open_checkpoint(small).snapshot.optimizers.popitem()[1].params.items():
        held, values = state.slots["exp_avg"], state_of(exact)[name]["exp_avg"]
        expected = coding.encode(held.slot.storage, values).decode()
        assert held.slot.storage.label == ("fp32" if name == "bias" else state_format)
        assert_same(coding.decoded(held).read(), expected)
        assert_same(coding.decoded(held).read(range(7, 41)), expected[7:41])
    other, optimizer = start(state_format)
    assert not actions(ro.load(small, optimizer, other))
    ro.merge([small, small], tmp_path / "merged", mode="average")
    assert_same(ro.read_state(tmp_path / "merged"), ro.read_state(small))
    found = ro.inspect(small, stats=True)["stats"]
    assert not found["findings"]
    assert (
        0 < found["params"]["odd"]["slots"]["exp_avg"]["saturated"] < math.prod(SHAPES["odd"]) / 4
    )


@both_formats
def test_rows_without_gradients_do_not_count_as_saturated(state_format, tmp_path):
    model, optimizer = start(state_format, shapes={"embed": (101, 48)})
    model.embed.grad = torch.randn(101, 48) * (torch.arange(101) % 4 == 0)[:, None]
    optimizer.step()
    ro.save(tmp_path / "saved", optimizer, model)
    found = ro.inspect(tmp_path / "saved", stats=True)["stats"]
    assert found["params"]["embed"]["slots"]["exp_avg"]["saturated"] < 26 * 48 / 4


@both_formats
def test_sparse_gradients_step_the_rows_that_dense_ones_do(state_format):
    runs = [start(state_format, "MADGRAD", {"embed": (70, 16)}, momentum=0) for _ in range(2)]
    runs[1][0].load_state_dict(runs[0][0].state_dict())
    before, grad, touched = weights(runs[0][0])["embed"], torch.zeros(70, 16), [3, 5, 40, 69]
    grad[touched] = torch.randn(4, 16)
    for (model, optimizer), given in zip(runs, (grad, grad.to_sparse(1)), strict=True):
        model.embed.grad = given
        optimizer.step()
    torch.testing.assert_close(weights(runs[1][0]), weights(runs[0][0]))
    for model, optimizer in runs:
        optimizer.step()
        assert (model.embed != before).any(1).nonzero().flatten().tolist() == touched
        assert state_of(optimizer)["embed"]["grad_sum_sq"].any(1).sum() == len(touched)


def released(**options):
    shapes = {"narrow": (64, 8), "short": (103, 40)}
    model = holder(**{key: torch.ones(shape).bfloat16() for key, shape in shapes.items()})
    return model, ro.Adam8bit(model, backend="torch", **options)


@pytest.mark.parametrize("route", ["saved", "current", "state_dict", "object", "dcp"])
def test_released_state_keeps_its_containers_through_later_saves(route, tmp_path):
    (model, optimizer), expected = released(), load_file(RELEASED / "parts.safetensors")
    if route == "object":
        model, optimizer = torch.load(RELEASED / "object.pt", weights_only=False)
    elif route == "state_dict":
        assert not actions(optimizer.load_state_dict(torch.load(RELEASED / "state_dict.pt")))
    elif route == "dcp":
        through_dcp(model, optimizer, RELEASED / "dcp")
    else:
        report = ro.load(RELEASED / "checkpoint", optimizer, model, hyperparameters=route)
        assert not actions(report)
    ro.save(tmp_path / "again", optimizer, model, state_format="8bit")
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path / "dcp")
    again, by_dcp = released(), released()
    ro.load(tmp_path / "again", *again[::-1])
    through_dcp(*by_dcp, tmp_path / "dcp")
    for each in (model, optimizer), again, by_dcp:
        assert_same(parts(each[1]), expected)
        shake(*each)
        assert parts(each[1]).keys() == expected.keys()


@pytest.mark.parametrize("way", ["convert", "option", "4bit"])
def test_released_state_gets_bands_when_asked(way, tmp_path):
    model, optimizer = released(state_format="4bit" if way == "4bit" else "8bit")
    folder = RELEASED / "checkpoint"
    if way == "convert":
        ro.convert(folder, folder := tmp_path / "converted", state="8bit")
    ro.load(folder, optimizer, model)
    if way == "option":
        optimizer.param_groups[0]["quantise_narrow"] = True
    shake(model, optimizer, 1)
    assert len(parts(optimizer)["narrow/exp_avg::codes"]) == 2
