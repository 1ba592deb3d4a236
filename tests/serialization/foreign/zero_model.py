"""The model that DeepSpeed trains in the tests, with sizes that no number of ranks divides."""

import torch
from torch import nn

OPTIONS = {"lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-6}
BATCH, SAVED_AT, LAST = 6, 5, 10


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(37), nn.Linear(37, 67), nn.Linear(67, 37)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Tiny(nn.Module):
    """It has a tied weight, a frozen one, a buffer, and a parameter of one element."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.pos = nn.Embedding(53, 37), nn.Embedding(7, 37).requires_grad_(False)
        self.blocks = nn.Sequential(Block(), Block())
        self.gate = nn.PReLU()
        self.head = nn.Linear(37, 53, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(37))

    def forward(self, tokens):
        x = self.embed(tokens) + self.pos(torch.arange(7))
        logits = self.head(self.gate(self.blocks(x + self.shift.to(x.dtype)))).float() / 8
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(1, 1).flatten())


def groups(model):
    params = [param for param in model.parameters() if param.requires_grad]
    return [
        {"params": [p for p in params if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in params if p.numel() == 1], "weight_decay": 0.0, "lr": 0.02},
        {"params": [p for p in params if p.ndim == 1 and p.numel() > 1], "weight_decay": 0.0},
    ]


def schedule(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.7)


def batch(step):
    """This rank's share of a batch that is the same for any number of ranks."""
    tokens = torch.randint(53, (BATCH, 7), generator=torch.Generator().manual_seed(step))
    return tokens.chunk(torch.distributed.get_world_size())[torch.distributed.get_rank()]


def mean_over_ranks(loss):
    total = loss.detach().clone()
    torch.distributed.all_reduce(total)
    return total.item() / torch.distributed.get_world_size()
