"""State of parameters that are in no group for now, kept with the optimizer until they are."""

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
    """The parameter itself, if the model was at hand."""


class Parking(dict[str, Parked]):
    """By name. The tensors stay in host memory."""


def parking_of(optimizer: Optimizer) -> Parking:
    return vars(optimizer).get(PARKING) or Parking()
