"""The originals' layouts load into our optimizers.

Only AI Toolkit's and bitsandbytes' files are the tools' own. The others are our optimizers' state,
laid out as the originals save theirs, so the run must go on as if it had never been interrupted.
"""

import copy

import pytest
import torch
from torch import nn

import resilient_optim as ro
from tests.serialization.foreign.cases import (
    FIXTURES,
    ToolkitNet,
    assert_same,
    by_dimensions,
    expected,
    flat,
    llama,
    train,
)

STEPS = 5


def packed(groups, states, **shared):
    """`groups` pairs each group's options with its parameters' names."""
    ids = {name: i for i, name in enumerate(name for _, names in groups for name in names)}
    return {
        "state": {ids[name]: state for name, state in states.items()} | shared,
        "param_groups": [
            options | {"params": [ids[n] for n in names]} for options, names in groups
        ],
    }


def counted(state):
    return dict(state) | {"step": int(state["step"])}


def uncounted(state):
    return {slot: value for slot, value in state.items() if slot != "step"}


def lion(states, optimizer):
    options = {"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0.0}
    return packed([(options, states)], {n: uncounted(s) for n, s in states.items()})


def madgrad(states, optimizer):
    options = {"lr": 1e-2, "momentum": 0.9, "weight_decay": 0, "eps": 1e-6}
    held = {name: uncounted(state) for name, state in states.items()}
    return packed([(options, states)], held, k=torch.tensor([STEPS]))


def sm3(states, optimizer):
    options = {"lr": 0.1, "momentum": 0.0, "beta": 0.0, "eps": 1e-30}
    held = {name: counted(state) | {"momentum_buffer": 0.0} for name, state in states.items()}
    return packed([(options, states)], held)


def trion(states, optimizer):
    matrices = [name for name in states if "momentum_buffer" in states[name]]
    matrices.sort(key=lambda name: states[name]["momentum_buffer"].shape, reverse=True)
    muon = {"use_muon": True, "lr": 0.02, "momentum": 0.95, "weight_decay": 0, "rank": 128}
    muon |= {"step": STEPS, "lowrank_updates": [torch.zeros(2)], "lowrank_indices": [None]}
    adam = {"use_muon": False, "lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-10, "weight_decay": 0}
    rest = {name: counted(state) for name, state in states.items() if name not in matrices}
    held = {name: uncounted(states[name]) | {"param_id": i} for i, name in enumerate(matrices)}
    return packed([(muon, matrices), (adam, rest)], held | rest)


def adam_mini(states, optimizer):
    groups, held = [], {}
    for name, state in states.items():
        options = {"name": name, "lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
        groups.append((options | {"weight_decay": 0.0 if "norm" in name else 0.1}, [name]))
        held[name] = counted(state)
        if "q_proj" in name or "k_proj" in name:
            heads = len(state["vmean"])
            held[name] |= {"m": state["m"].view(heads, -1), "head_per_gpu": heads}
    return packed(groups, held)


def micro_adam(states, optimizer):
    parts = {"I": "window::indices", "V": "window::values", "error": "error::codes"}
    parts |= {"min_vals": "error::min_vals", "max_vals": "error::max_vals"}
    held = {
        name: {"index": STEPS % 3} | {key: state[part] for key, part in parts.items()}
        for name, state in zip(states, optimizer.state.values(), strict=True)
    }
    for state, param in zip(held.values(), optimizer.state, strict=True):
        whole = max(1, param.numel() // 64)
        state |= {"d": param.numel(), "quant_full_blocks_count": whole}
        state["d_index_quant"] = min(param.numel(), whole * 64)
        for key in ("min_vals", "max_vals"):
            state[key] = nn.functional.pad(state[key], (0, whole + 1 - len(state[key])))
    return packed([({"lr": 1e-3, "weight_decay": 0, "eps": 1e-8, "alpha": 0}, states)], held)


LAYOUTS = {
    lion: lambda model: ro.Lion(model),
    madgrad: lambda model: ro.MADGRAD(model),
    sm3: lambda model: ro.SM3(model),
    trion: lambda model: ro.Trion(model),
    adam_mini: lambda model: ro.AdamMini(model, weight_decay=0.1),
    micro_adam: lambda model: ro.MicroAdam(model, m=3, quant_block_size=64),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_run_goes_on(layout, tmp_path):
    model = llama()
    resumed = copy.deepcopy(model)
    original = train(LAYOUTS[layout](model), STEPS)
    known = ro.named_state(original, model)
    states = {name: dict(known[name]) for name, _ in model.named_parameters()}
    content = {"model": model.state_dict(), "optimizer": layout(states, original)}
    torch.save(content, tmp_path / "a.pt")
    assert set(ro.read_state(tmp_path / "a.pt")) == set(states)
    optimizer = LAYOUTS[layout](resumed)
    ro.load(tmp_path / "a.pt", optimizer, resumed)
    train(original, seed=1)
    train(optimizer, seed=1)
    weights = [nn.utils.parameters_to_vector(m.parameters()) for m in (model, resumed)]
    assert torch.equal(*weights)


def test_automagic():
    model, case = ToolkitNet(), "ai_toolkit_automagic"
    optimizer = ro.Automagic(by_dimensions(model), lr_bump=2e-6, state_format="fp32")
    ro.load(FIXTURES / case, optimizer, model)
    wanted = {k: v for k, v in expected(case).items() if not k.endswith(("avg_lr", "RMS"))}
    assert_same(flat(ro.named_state(optimizer, model)), wanted)
    assert train(optimizer).param_groups[0]["lr_bump"] == 2e-6


def test_bitsandbytes_lion():
    model = llama()
    optimizer = ro.Lion(model)
    ro.load(FIXTURES / "bnb_lion8bit", optimizer, model)
    assert_same(flat(ro.named_state(optimizer, model)), expected("bnb_lion8bit"))
