"""Model surgery, as people do it."""

import copy

import torch
from torch import nn

import resilient_optim as ro
from resilient_optim.demo.language_model import Block, LanguageModel
from tests.support import shake, state_of


def trained(url, kind=ro.AdamW, model=None, **options):
    """A model that was trained and saved at `url`, its optimizer, and a copy of the state."""
    model = LanguageModel(layers=3, width=32) if model is None else model
    optimizer = kind(model.named_parameters(), **options)
    shake(model, optimizer, 3)
    ro.save(url, optimizer, model)
    return model, optimizer, state_of(optimizer, model)


def migrated(url, model, kind=ro.AdamW, migrate=True, **options):
    optimizer = kind(model.named_parameters())
    report = ro.load(url, optimizer, model, migrate=migrate, **options)
    return report, state_of(optimizer, model)


def block():
    return Block(32, 4, 128)


def select(module, name, axis, indices):
    """Keep the given indices of a parameter, with a new random entry for each -1."""
    old, indices = getattr(module, name).detach(), torch.as_tensor(indices)
    values = old.index_select(axis, indices.clamp(min=0)).movedim(axis, 0)
    values[indices < 0] = torch.randn_like(values[indices < 0])
    setattr(module, name, nn.Parameter(values.movedim(0, axis).contiguous()))


def select_neurons(layer, indices):
    select(layer.mlp_up, "weight", 0, indices)
    select(layer.mlp_up, "bias", 0, indices)
    select(layer.mlp_down, "weight", 1, indices)


def select_heads(layer, heads):
    indices = [head * layer.head_size + i for head in heads for i in range(layer.head_size)]
    for projection in (layer.q_proj, layer.k_proj, layer.v_proj):
        select(projection, "weight", 0, indices)
    select(layer.o_proj, "weight", 1, indices)
    return indices


def select_tokens(model, indices):
    select(model.embed_tokens, "weight", 0, indices)
    model.lm_head.weight = model.embed_tokens.weight


def reinitialised(model):
    """The same architecture, with none of the weights."""
    model = copy.deepcopy(model)
    for param in model.parameters():
        nn.init.normal_(param)
    return model
