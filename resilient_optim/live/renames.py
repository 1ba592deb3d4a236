"""The renames that a model's own `load_state_dict` makes, as for the old `weight_norm`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..migration.names import strip_wrappers
from ..schema.snapshot import Weight
from .model import unreplicated


def load_renames(model: nn.Module, saved: Mapping[str, Weight]) -> dict[str, str]:
    """The saved name that each of the model's other names would be loaded from.

    Tensors with no storage are loaded into a copy of the modules, to see where each one lands.
    """
    model = unreplicated(model)
    while hasattr(model, "_orig_mod"):
        model = unreplicated(model.get_submodule("_orig_mod"))
    if not any(map(_may_rename, model.modules())):
        return {}
    given = {name: _placeholder(weight.shape) for name, weight in saved.items()}
    sources = {id(tensor): name for name, tensor in given.items()}
    copy = _without_storage(model)
    # A load that fails, as for a changed shape, has still put the other tensors in their places.
    with suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        nn.Module.load_state_dict(copy, given, strict=False, assign=True)
    landed = {
        strip_wrappers(f"{prefix}.{leaf}".lstrip(".")): sources[id(tensor)]
        for prefix, module in copy.named_modules()
        for leaf, tensor in (module._parameters | module._buffers).items()
        if id(tensor) in sources
    }
    return {name: source for name, source in landed.items() if name != source}


def _may_rename(module: nn.Module) -> bool:
    own = type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
    return own or bool(module._load_state_dict_pre_hooks)


def _placeholder(shape: tuple[int, ...]) -> Tensor:
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


def _without_storage(module: nn.Module) -> nn.Module:
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _load_state_dict_post_hooks={})
    for kind in ("_parameters", "_buffers"):
        tensors = vars(module)[kind].items()
        vars(copy)[kind] = {k: t if t is None else _placeholder(t.shape) for k, t in tensors}
    children = module._modules.items()
    vars(copy)["_modules"] = {k: m if m is None else _without_storage(m) for k, m in children}
    # A hook that takes its module must be given the copy.
    hooks: dict[int, Any] = dict(module._load_state_dict_pre_hooks)
    vars(copy)["_load_state_dict_pre_hooks"] = {
        key: type(hook)(hook.hook, copy) if getattr(hook, "with_module", False) else hook
        for key, hook in hooks.items()
    }
    return copy
