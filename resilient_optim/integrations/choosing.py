"""The class and the options that the Trainer's `optimizer=` stands for."""

from __future__ import annotations

import ast
import difflib
import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from ..algos.base import CommonOptions, ResilientOptimizer
from ..checkpoint.offline.retargeting import optimizer_class
from ..declarations.registry import own_optimizers
from ..schema.errors import InvalidArgumentError

OptimizerChoice = Callable[..., Optimizer] | str | Mapping[str, Any]
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def chosen(choice: Any, optim_args: str | None) -> tuple[type[Optimizer], dict[str, Any]]:
    """A name also takes the options in `optim_args`, the Trainer's field for those."""
    if isinstance(choice, str | Mapping):
        options = {"name": choice} if isinstance(choice, str) else dict(choice)
        kind = _named(options.pop("name", None))
        options = {key: _value(v) for key, v in (_parsed(optim_args or "") | options).items()}
        _check_keys(kind, options)
        return kind, options
    is_partial = isinstance(choice, partial) and not choice.args
    kind, options = (choice.func, choice.keywords) if is_partial else (choice, {})
    if not (isinstance(kind, type) and issubclass(kind, Optimizer)):
        raise InvalidArgumentError(
            "optimizer must be a class such as Adam8bit, its name, or a functools.partial of one "
            "with keywords. Pass one that is already built as optimizers=(optimizer, None)."
        )
    return kind, options


def _named(name: Any) -> type[Optimizer]:
    if not isinstance(name, str):
        raise InvalidArgumentError(
            "An optimizer's options need its name beside them: {'name': 'Trion', 'rank': 64}."
        )
    module, _, last = name.strip().rpartition(".")
    kind = getattr(torch.optim, last, None) if module == "torch.optim" else None
    if isinstance(kind, type) and issubclass(kind, Optimizer):
        return kind
    try:
        return optimizer_class(last if module in ("ro", "resilient_optim") else name.strip())
    except InvalidArgumentError:
        if ":" in name:
            raise
        raise InvalidArgumentError(
            f"There is no optimizer {name!r:.60}. Choose from {', '.join(own_optimizers())}, "
            "torch.optim.NAME, or your own ResilientOptimizer as module:Class. The Trainer's own "
            "names, such as adamw_torch, go in the training argument optim."
        ) from None


def _parsed(text: str) -> dict[str, Any]:
    items = re.split(r",(?![^(\[]*[)\]])", text)  # at the commas outside brackets
    pairs = [item.partition("=") for item in items if item.strip()]
    if not all(
        key.strip().isidentifier() and value.strip() and "=" not in value for key, _, value in pairs
    ):
        raise InvalidArgumentError(
            f"optim_args must look like 'rank=64, betas=(0.9, 0.95)', not {text!r:.80}."
        )
    return {key.strip(): value for key, _, value in pairs}


def _value(value: Any) -> Any:
    """YAML reads `1e-4` as text, and has no tuples."""
    if isinstance(value, list | tuple):
        return tuple(map(_value, value))
    if not isinstance(value, str):
        return value
    try:
        return ast.literal_eval(value.strip())
    except (SyntaxError, ValueError):
        return _WORDS.get(value.strip().lower(), value.strip())


def _check_keys(kind: type, options: Mapping[str, Any]) -> None:
    parameters = list(inspect.signature(kind).parameters.values())[1:]
    known = [each.name for each in parameters if each.kind != each.VAR_KEYWORD]
    known += CommonOptions.__annotations__ if issubclass(kind, ResilientOptimizer) else ()
    for key in options:
        if key not in known:
            close = difflib.get_close_matches(str(key), known, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(known)}."
            raise InvalidArgumentError(f"{kind.__name__} has no option {key!r:.60}. {hint}")
