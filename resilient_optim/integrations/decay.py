"""Build one of our optimizers as the Transformers Trainer would, but from the model itself."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from ..algos.base import ResilientOptimizer
from ..schema.errors import InvalidArgumentError

_ADAM_BETAS = (0.9, 0.999)


def with_decay_groups(
    kind: type[ResilientOptimizer],
    options: Mapping[str, Any],
    model: nn.Module,
    args: Any,
    decayed: Collection[str],
) -> ResilientOptimizer:
    """`options` come before the `TrainingArguments`. Only the names in `decayed` are decayed.

    The optimizer gets the module, since some choose their groups or blocks by its structure. Its
    own groups are then each split in two.
    """
    optimizer = kind(model, **{**_from_arguments(kind, args), **options})
    decay = optimizer.defaults.get("weight_decay")
    if decay is None and args.weight_decay:
        raise InvalidArgumentError(
            f"{kind.__name__} has no weight decay, but weight_decay={args.weight_decay} is among "
            "the training arguments. Set it to 0."
        )
    whole, decayed = list(optimizer.param_groups), set(decayed)
    optimizer.param_groups.clear()
    for group in whole:
        members = zip(group["param_names"], group["params"], strict=True)
        trained = [(name, param) for name, param in members if not optimizer.is_frozen(param)]
        for decays in (True, False):
            if part := [member for member in trained if (member[0] in decayed) == decays]:
                spared = {} if decays or decay is None else {"weight_decay": 0.0}
                optimizer.add_param_group(group | {"params": part} | spared)
    if not optimizer.param_groups:
        raise InvalidArgumentError("Every parameter of the model is frozen. Unfreeze some.")
    optimizer.refresh()
    return optimizer


def _from_arguments(kind: type, args: Any) -> dict[str, Any]:
    accepted = inspect.signature(kind).parameters
    values = {"lr": args.learning_rate, "weight_decay": args.weight_decay}
    # Lion and Trion have betas too, for which Adam's would be a poor choice.
    if "betas" in accepted and accepted["betas"].default == _ADAM_BETAS:
        values |= {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    return {name: value for name, value in values.items() if name in accepted}
