"""Every optimizer and variant, with settings that suit a small model."""

import torch
from torch import nn

import resilient_optim as ro

ZOO = {
    "Adam8bit": (ro.Adam8bit, {"lr": 1e-2}),
    "AdamW": (ro.AdamW, {"lr": 1e-2}),
    "AdamMini": (ro.AdamMini, {"lr": 1e-2, "dim": 32, "n_heads": 4}),
    "Automagic": (ro.Automagic, {"lr": 3e-3, "max_lr": 1e-2, "lr_bump": 1e-4}),
    "DCTAdamW": (ro.DCTAdamW, {"lr": 1e-2, "rank": 8, "update_proj_gap": 3, "use_ef": True}),
    "Lion": (ro.Lion, {"lr": 3e-3}),
    "MADGRAD": (ro.MADGRAD, {"lr": 2e-2}),
    "MicroAdam": (ro.MicroAdam, {"lr": 1e-2, "m": 3, "k_init": 0.1, "quant_block_size": 64}),
    "Muon": (ro.Muon, {"lr": 2e-2, "aux_lr": 1e-2, "ns_dtype": "fp32"}),
    "SM3": (ro.SM3, {"lr": 5e-2, "momentum": 0.5}),
    "Trion": (ro.Trion, {"rank": 8, "aux_lr": 1e-2}),
}


def build(name, params, **options):
    kind, settings = ZOO[name]
    return kind(params, **settings | options)


class Tiny(nn.Module):
    """Its names give Adam-mini blocks of every kind, and Trion both of its groups."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(12, 32)
        self.q_proj = nn.Linear(32, 32)
        self.mix = nn.Linear(32, 40, bias=False)
        self.head = nn.Linear(40, 12, bias=False)

    def forward(self):
        tokens = torch.arange(12)
        logits = self.head(self.mix(self.q_proj(self.embed(tokens)).tanh()).tanh())
        return nn.functional.cross_entropy(logits.float(), tokens.roll(1))


def fit(model, optimizer, steps):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def holder(**tensors):
    """A model that is nothing but these parameters."""
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_parameter(name, nn.Parameter(tensor))
    return module


def weights(model):
    return {name: param.detach().clone() for name, param in model.named_parameters()}
