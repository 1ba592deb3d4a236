"""A small model with every kind of layer that adapters go on, and every kind of adapter."""

import lycoris
import peft
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

TOKENS = torch.arange(32).view(2, 16) % 20


class Experts(nn.Module):
    def __init__(self, count, is_transposed):
        super().__init__()
        self.is_transposed = is_transposed
        self.rise = nn.Parameter(torch.randn(count, 16, 32) / 4)
        self.fall = nn.Parameter(torch.randn(count, 16, 16) / 4)

    def forward(self, x):
        gate, rest = (x[:, None] @ self.rise).chunk(2, -1)
        return ((torch.tanh(gate) * rest) @ self.fall).mean(1)


class Net(nn.Module):
    def __init__(self, is_transposed=False, tied=False):
        super().__init__()
        self.embed = nn.Embedding(20, 16)
        self.conv = nn.Conv2d(16, 16, 3, padding=1)
        self.wide = nn.Linear(16, 24)
        self.qkv = Conv1D(16, 24)
        self.experts = Experts(3, is_transposed)
        self.head = nn.Linear(16, 20)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens=TOKENS):
        x = self.conv(self.embed(tokens).mT.unflatten(2, (4, 4))).flatten(2).mT
        x = x + self.qkv(torch.tanh(self.wide(x)))
        return self.head(x + self.experts(x))


def base(**options):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return Net(**options)


LAYERS = ["embed", "conv", "wide", "qkv"]
STACKS = ["experts.rise", "experts.fall"]


def lora(rank=4, alpha=8, model=None, **options):
    options = {"target_modules": LAYERS} | options
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, **options)
    return peft.get_peft_model(base() if model is None else model, config)


def injected(rank=4, alpha=8):
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=LAYERS)
    return peft.inject_adapter_in_model(config, base())


def other(config):
    return lambda rank=4, alpha=8: peft.get_peft_model(
        base(), config(r=rank, alpha=alpha, target_modules=["conv", "wide"])
    )


class Patched(nn.Module):
    """A frozen model beside a network of LyCORIS, which replaces its modules' `forward`."""

    def __init__(self, rank, alpha, **options):
        super().__init__()
        self.unet = base().requires_grad_(False)
        self.network = lycoris.create_lycoris(
            self.unet, 1.0, rank, alpha, conv_dim=rank, conv_alpha=alpha, **options
        )
        self.network.apply_to()

    def forward(self):
        return self.unet()


def _with(build, **options):
    return lambda rank=4, alpha=8: build(rank, alpha, **options)


PEFT = {
    "lora": lora,
    "injected": injected,
    "rslora": _with(lora, use_rslora=True, alpha_pattern={"wide": 3}),
    "dora": _with(lora, use_dora=True),
    "random start": _with(lora, init_lora_weights=False),
    "bias": _with(lora, target_modules=["wide", "conv"], lora_bias=True),
    "experts": _with(lora, target_parameters=STACKS),
    "transposed experts": lambda rank=4, alpha=8: lora(
        rank, alpha, base(is_transposed=True), target_parameters=STACKS
    ),
    "copy": _with(lora, modules_to_save=["head"]),
    "tokens": _with(lora, target_modules=["wide"], trainable_token_indices={"embed": [7, 3]}),
    "loha": other(peft.LoHaConfig),
    "lokr": other(peft.LoKrConfig),
}
LYCORIS = {
    "locon": _with(Patched, algo="lora"),
    "tucker": _with(Patched, algo="lora", use_tucker=True, use_scalar=True),
    "lycoris dora": _with(Patched, algo="lora", dora_wd=True),
    "lycoris dora by input": _with(Patched, algo="lora", dora_wd=True, wd_on_output=False),
    "lycoris loha": _with(Patched, algo="loha", use_tucker=True),
    "lycoris lokr": _with(Patched, algo="lokr", factor=2, use_tucker=True),
}
KINDS = PEFT | LYCORIS


def trained(model, optimizer=None, steps=3):
    wanted = [p for p in model.parameters() if p.requires_grad]
    optimizer = optimizer or torch.optim.AdamW(wanted, 3e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model().flatten(0, 1), TOKENS.flatten()).backward()
        optimizer.step()
    return optimizer


def fresh(model):
    return trained(model, steps=0)


def assert_plays(model, output):
    torch.testing.assert_close(model(), output, atol=2e-5, rtol=1e-4)
