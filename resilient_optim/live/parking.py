"""State of parameters that are in no group for now, kept with the optimizer until they are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..schema.snapshot import ParamState

PARKING = "_resilient_optim_parking"


@dataclass
class Parked:
    state: ParamState
    param: Tensor | None
    """The parameter itself, if the model was at hand."""


class Parking(dict[str, Parked]):
    """By name. The tensors stay in host memory."""

    def watch(self, optimizer: Optimizer) -> None:
        """Hand state back before the first step after its parameter has joined a group."""
        if self and _return_state not in optimizer._optimizer_step_pre_hooks.values():
            optimizer.register_step_pre_hook(_return_state)


def parking_of(optimizer: Optimizer) -> Parking:
    return vars(optimizer).get(PARKING) or Parking()


def _return_state(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    from .optimizer import LiveOptimizer

    size = sum(len(group["params"]) for group in optimizer.param_groups)
    parking = parking_of(optimizer)
    if parking and vars(parking).get("checked_at") != size:
        LiveOptimizer("", optimizer, None).unpark()
        vars(parking)["checked_at"] = size
