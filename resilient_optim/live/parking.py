"""Parked state: that of parameters in no group, such as frozen ones, kept until they join one."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from ..schema.snapshot import ParamState

PARKING = "_resilient_optim_parking"


@dataclass
class Parked:
    state: ParamState
    param: Tensor | None
    """The parameter itself, if the load was given the model."""


class Parking(dict[str, Parked]):
    """Parked state by parameter name. The tensors stay in host memory."""


def parking_of(optimizer: Optimizer) -> Parking:
    return vars(optimizer).get(PARKING) or Parking()
