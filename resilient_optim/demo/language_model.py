"""A small transformer, and real English to train it on that every Python comes with."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

CHARACTERS = 128


def tokens(words: Sequence[str] = ()) -> Tensor:
    """Python's language reference, a token per ASCII character, and one for each of `words`."""
    text = re.sub(r"\s+", " ", " ".join(topics.values())).encode("ascii", "ignore")
    for index, word in enumerate(words):
        text = text.replace(word.encode(), bytes([CHARACTERS + index]))
    return torch.frombuffer(bytearray(text), dtype=torch.uint8).long()


def batch(data: Tensor, size: int, length: int, generator: torch.Generator | None = None) -> Tensor:
    starts = torch.randint(len(data) - length, (size, 1), generator=generator)
    return data[starts + torch.arange(length + 1)]


class Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.head_size = width // heads
        self.attn_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )
        self.mlp_up, self.mlp_down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.dropout = nn.Dropout(dropout)

    def silence(self) -> Block:
        """Make the block the identity, so that inserting it leaves the model's output alone."""
        for tensor in (self.o_proj.weight, self.mlp_down.weight, self.mlp_down.bias):
            nn.init.zeros_(tensor)
        return self

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attn_norm(x)
        q, k, v = (
            layer(normed).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.o_proj(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp_down(functional.gelu(self.mlp_up(self.mlp_norm(x)))))


class LanguageModel(nn.Module):
    def __init__(
        self,
        vocabulary: int = CHARACTERS,
        layers: int = 2,
        width: int = 64,
        heads: int = 4,
        length: int = 64,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(vocabulary, width)
        self.embed_positions = nn.Embedding(length, width)
        self.layers = nn.ModuleList(Block(width, heads, 4 * width, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, vocabulary, bias=False)
        self.lm_head.weight = self.embed_tokens.weight
        for embedding in (self.embed_tokens, self.embed_positions):
            nn.init.normal_(embedding.weight, std=0.05)

    def add_tokens(self, count: int) -> None:
        old = self.embed_tokens.weight.detach()
        new = old.mean(0) + 0.02 * torch.randn(count, old.shape[1], dtype=old.dtype)
        self.lm_head.weight = self.embed_tokens.weight = nn.Parameter(torch.cat([old, new]))

    def forward(self, sequences: Tensor) -> Tensor:
        """The loss of predicting each token of a `batch` from those before it."""
        inputs = sequences[:, :-1]
        x = self.embed_tokens(inputs) + self.embed_positions.weight[: inputs.shape[1]]
        for layer in self.layers:
            x = layer(x)
        logits = self.lm_head(self.norm(x)).float()
        return functional.cross_entropy(logits.flatten(0, 1), sequences[:, 1:].flatten())
