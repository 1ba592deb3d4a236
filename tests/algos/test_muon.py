"""Muon against `torch.optim.Muon` and `torch.optim.AdamW`, and resumed from them."""

import copy
import inspect

import pytest
import torch

import resilient_optim as ro
from resilient_optim.containers.coding import encode
from resilient_optim.schema.slots import SIGNED_8BIT
from tests.algos.zoo import Tiny, holder, weights
from tests.support import actions, assert_same, shake, state_of

pytestmark = pytest.mark.filterwarnings("error::resilient_optim.ResilientOptimWarning")
HIDDEN = ("q_proj.weight", "mix.weight")


def matrices():
    torch.manual_seed(0)
    return holder(tall=torch.randn(40, 9), wide=torch.randn(6, 64), embed=torch.randn(8, 8))


def run(model, optimizers, steps):
    for number in steps:
        torch.manual_seed(number)
        for param in model.parameters():
            param.grad = torch.randn_like(param)
        for optimizer in optimizers:
            optimizer.step()
    return weights(model)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-6)


def torchs_pair(model):
    named = dict(model.named_parameters())
    hidden = [(name, named.pop(name)) for name in HIDDEN]
    adam = torch.optim.AdamW(named.items(), 3e-4, (0.9, 0.95), 1e-10, 0.1)
    return {"adam": adam, "muon": torch.optim.Muon(hidden, lr=0.02)}


def test_it_has_torchs_arguments_and_defaults():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]
        for kind in (ro.Muon, torch.optim.Muon)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": torch.tensor(0.02), "nesterov": False, "adjust_lr_fn": "original"},
        {"lr": 0.02, "adjust_lr_fn": "match_rms_adamw", "momentum": 0.0, "weight_decay": 0.5},
        {"lr": 0.02, "ns_coefficients": (1.5, -0.5, 0.0), "ns_steps": 8, "eps": 100.0},
    ],
)
def test_its_steps_are_torchs(options):
    ours, theirs = matrices(), matrices()
    assert_close(
        run(ours, [ro.Muon(ours.parameters(), backend="torch", **options)], range(4)),
        run(theirs, [torch.optim.Muon(theirs.parameters(), **options)], range(4)),
    )


def test_a_whole_model_steps_as_under_torchs_muon_and_adamw():
    ours, theirs = Tiny(), Tiny()
    assert_close(
        run(ours, [ro.Muon(ours, lr=0.02, backend="torch")], range(4)),
        run(theirs, torchs_pair(theirs).values(), range(4)),
    )


def test_a_group_of_adams_keeps_its_own_options():
    model = Tiny()
    groups = [{"params": model.mix, "use_muon": False, "eps": 0.5}, {"params": model.q_proj.bias}]
    first, second = ro.Muon(groups, betas=(0.8, 0.9), aux_eps=0.25).param_groups
    assert (first["lr"], first["betas"], first["eps"], second["eps"]) == (
        3e-4,
        (0.8, 0.9),
        0.5,
        0.25,
    )


def one_cycle(optimizer):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, 10, base_momentum=0.5)


def cyclic(optimizer):
    return torch.optim.lr_scheduler.CyclicLR(optimizer, 0.01, 0.02, 2, base_momentum=0.5)


@pytest.mark.parametrize("schedule", [one_cycle, cyclic])
def test_a_cycle_moves_the_momentum_and_beta1_as_it_does_torchs(schedule, tmp_path):
    ours, theirs = Tiny(), Tiny()
    optimizer, pair = ro.Muon(ours, backend="torch"), torchs_pair(theirs)
    own, others = [optimizer, schedule(optimizer)], [*pair.values(), *map(schedule, pair.values())]
    assert_close(run(ours, own, range(4)), run(theirs, others, range(4)))

    ro.save(tmp_path, pair, theirs)  # without a scheduler, beta1 stays where the cycle left it
    ro.load(tmp_path, optimizer := ro.Muon(ours, backend="torch"), ours)
    assert_close(run(ours, [optimizer], [4]), run(theirs, pair.values(), [4]))


def test_trion_says_that_its_momentum_is_not_cycled():
    optimizer = ro.Trion(model := Tiny(), backend="torch")
    with pytest.warns(ro.ResilientOptimWarning, match="not the momentum of its matrices") as seen:
        run(model, [optimizer, one_cycle(optimizer)], range(3))
    assert len(seen) == 1


def test_tables_and_scales_take_adams_step():
    T, small = pytest.importorskip("transformers"), {"vocab_size": 32, "num_hidden_layers": 1}
    swin = T.SwinConfig(image_size=32, embed_dim=16, depths=[1], num_heads=[2], window_size=4)
    parts = {
        "mamba": T.MambaModel(T.MambaConfig(hidden_size=16, **small)),
        "swin": T.SwinModel(swin),
        "attention": torch.nn.MultiheadAttention(8, 2, add_bias_kv=True),
        "norm": torch.nn.LayerNorm((4, 8)),
        "bare": holder(gamma=torch.ones(8, 1, 1), qkv=torch.ones(24, 8)),
    }
    model = torch.nn.ModuleDict(parts)
    ours, trions = (set(kind(model).param_groups[0]["param_names"]) for kind in (ro.Muon, ro.Trion))
    assert {name.rpartition(".")[2] for name in ours} == {"weight", "in_proj_weight", "qkv"}
    tables = {"A_log", "relative_position_bias_table", "bias_k", "bias_v", "gamma", "bias"}
    assert {name.rpartition(".")[2] for name in trions - ours - {"norm.weight"}} == tables
    assert "norm.weight" not in ours


@pytest.mark.parametrize("route", ["checkpoint", "converted", "file", "named", "unnamed"])
def test_it_resumes_from_torchs_muon(route, tmp_path):
    """Even for a matrix that it would have given to Adam."""
    theirs = matrices()
    params = theirs.parameters() if route == "unnamed" else theirs.named_parameters()
    before = torch.optim.Muon(params, lr=0.02, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    run(theirs, [before], range(2))
    ours, path = copy.deepcopy(theirs), tmp_path / "saved"
    after = ro.Muon(ours, backend="torch")
    if route in ("named", "unnamed"):
        report = after.load_state_dict(copy.deepcopy(before.state_dict()))
    else:
        torch.save(before.state_dict(), path) if route == "file" else ro.save(path, before, theirs)
        if route == "converted":
            ro.convert(path, path := tmp_path / "converted", optimizer="Muon")
        report = ro.load(path, after, ours, weights=False)
    assert not actions(report)
    assert_close(run(ours, [after], range(2, 4)), run(theirs, [before], range(2, 4)))


def test_it_resumes_from_torchs_muon_and_the_adamw_beside_it(tmp_path):
    ours, theirs = Tiny(1), Tiny()
    pair = torchs_pair(theirs)
    pair["adam"].param_groups[0] |= {"lr": 1e-2, "decoupled_weight_decay": False}
    run(theirs, pair.values(), range(2))
    ro.save(tmp_path / "saved", pair, theirs)
    optimizer = ro.Muon(ours, backend="torch")
    assert not actions(ro.load(tmp_path / "saved", optimizer, ours))
    assert_close(run(ours, [optimizer], range(2, 4)), run(theirs, pair.values(), range(2, 4)))


def test_a_momentum_saved_with_fewer_options_stays_muons():
    model = holder(w=torch.ones(4, 4))
    groups = [{"params": [0], "lr": 0.02, "momentum": 0.9}]
    saved = {"state": {0: {"momentum_buffer": torch.eye(4)}}, "param_groups": groups}
    with pytest.warns(ro.ResilientOptimWarning, match="not one that we know"):
        (optimizer := ro.Muon(model)).load_state_dict(saved)
    assert optimizer.param_groups[0]["use_muon"]
    assert_same(state_of(optimizer)["w"]["momentum_buffer"], torch.eye(4))


def test_torchs_muon_resumes_from_it(tmp_path):
    ours, theirs = matrices(), matrices()
    before = ro.Muon(ours.parameters(), lr=0.02, backend="torch")
    run(ours, [before], range(2))
    ro.save(tmp_path / "saved", before, ours)
    ro.load(tmp_path / "saved", after := torch.optim.Muon(theirs.parameters()), theirs)
    assert_close(run(theirs, [after], range(2, 4)), run(ours, [before], range(2, 4)))


def test_torchs_momentum_loads_into_8_bits():
    model = holder(w=torch.randn(8, 256))
    shake(model, before := torch.optim.Muon(model.named_parameters()))
    after = ro.Muon(model, state_format="8bit")
    with pytest.warns(ro.ResilientOptimWarning, match="1 converted"):
        after.load_state_dict(before.state_dict())
    assert sum(part.nbytes for part in after.state[model.w].values()) < 1.05 * model.w.numel()
    exact = before.state[model.w]["momentum_buffer"]
    assert_same(state_of(after)["w"]["momentum_buffer"], encode(SIGNED_8BIT, exact).decode())


def test_a_conversion_keeps_its_groups(tmp_path):
    model = Tiny()
    shake(model, before := ro.Muon([{"params": model, "use_muon": False}], backend="torch"))
    ro.save(tmp_path / "saved", before, model)
    ro.convert(tmp_path / "saved", tmp_path / "converted", optimizer="Muon")
    ro.load(tmp_path / "converted", after := ro.Muon(model), model)
    assert_same(state_of(after), state_of(before))


def test_its_own_products_step_as_torchs_to_the_rounding_of_bf16():
    ours, theirs, start = matrices(), matrices(), weights(matrices())
    expected = run(theirs, [torch.optim.Muon(theirs.parameters(), lr=0.02)], range(4))
    for name, weight in run(ours, [ro.Muon(ours.parameters(), lr=0.02)], range(4)).items():
        assert (weight - expected[name]).norm() < 0.02 * (start[name] - expected[name]).norm()
