"""`Adapter`: all that saving and loading ask of a live optimizer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...migration.groups import OptionKinds
from ...migration.optimizer_plan import Arrival
from ...schema.facts import Facts
from ...schema.slots import ResolvedSlot, Role, Shape
from ...schema.snapshot import OptimizerState, ParamState, SlotState
from ...tensors.portable import to_portable

HEADER = "resilient_optim"
"""The key under which our `state_dict()` adds declarations to a group."""
STRUCTURE = ("params", "param_names", HEADER)

ParamGroup = dict[str, Any]
Held = tuple[Shape, dict[str, SlotState]]
"""The shape that a parameter's state was made for, and its slots."""
Labels = Mapping[Tensor, str]


class Contents(NamedTuple):
    """An optimizer's state, by reference."""

    params: dict[Tensor, Held]
    shared: dict[Any, Any]


class Adapter(ABC):
    name: str
    family: str
    facts: Facts
    kinds: OptionKinds
    ndim: int | None = None
    """It takes only parameters with this many axes."""
    keeps_names = False
    is_partial = False
    """Other ranks have parameters of which it reads nothing."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    @property
    def groups(self) -> list[ParamGroup]:
        return list(self.optimizer.param_groups)

    def members(self) -> Iterator[tuple[Tensor, ParamGroup]]:
        return ((param, group) for group in self.groups for param in group["params"])

    def is_frozen(self, param: Tensor) -> bool:
        return not param.requires_grad

    def options(self, group: ParamGroup) -> dict[str, Any]:
        return {k: v for k, v in group.items() if k not in STRUCTURE}

    def set_options(self, updates: list[dict[str, Any]]) -> None:
        set_options(list(zip(self.groups, updates, strict=True)))

    def forget(self, group: ParamGroup, key: str) -> None:
        """Remove progress that a step has added to a group since the save."""
        if key not in getattr(self.optimizer, "defaults", ()):
            group.pop(key, None)

    @abstractmethod
    def read_params(self, labels: Labels) -> dict[Tensor, Held]:
        """Nothing is allocated or changed. `labels` name the parameters in an error."""

    def read(self, labels: Labels) -> Contents:
        shared = {k: v for k, v in self.optimizer.state.items() if not isinstance(k, Tensor)}
        return Contents(
            self.read_params(labels), to_portable(shared, "optimizer.state", objects=True)
        )

    def attributes(self) -> dict[str, Any]:
        """By layer, the attributes that are state, as portable values."""
        return {}

    @abstractmethod
    def accept(self, arrival: Arrival) -> OptimizerState:
        """The saved optimizer, in this one's family if its state is of this one's kind."""

    @abstractmethod
    def declare(
        self, param: Tensor, group: ParamGroup, options: ParamGroup, saved: ParamState, shape: Shape
    ) -> dict[str, ResolvedSlot]:
        """The slots that a parameter should hold under `options`, given what was saved for it."""

    # Ranks

    def owner_of(self, param: Tensor) -> int | None:
        """The one rank that keeps a parameter's state, scalars aside; None if all do."""
        return None

    def keeper_of(self, param: Tensor, slot: ResolvedSlot) -> int | None:
        """The same for one slot. Each replica that steps a weight keeps its remainder."""
        everywhere = not slot.shape or (slot.role is Role.REMAINDER and not self.is_partial)
        return None if everywhere else self.owner_of(param)

    def follows_rows(self, param: Tensor, slot: ResolvedSlot) -> bool:
        """Whether a tensor slot of a DTensor is sharded as its rows are."""
        return slot.axes[0] == 0 and slot.shape[0] == param.shape[0]

    def computes_on_dtensors(self) -> bool:
        return True

    # Installing: `clear`, then `put` for each parameter, then `finish`

    def device_of(self, param: Tensor) -> torch.device | None:
        """Where `put` will keep a parameter's state, scalars aside, if that is known."""
        return None

    def may_refuse(self) -> bool:
        """Whether installing runs code of the optimizer's that may fail."""
        return False

    @abstractmethod
    def clear(self, shared: dict[Any, Any]) -> None:
        """Drop all state, and install that which belongs to no parameter. It is portable."""

    @abstractmethod
    def put(self, param: Tensor, group: ParamGroup, state: dict[str, Any]) -> None:
        """`state` has the parts of each slot by `part_key`, and may be empty."""

    def finish(self) -> None:  # noqa: B027
        """Rebuild whatever depends on the state."""

    def follow_weights(self) -> None:  # noqa: B027
        """Refill the copies of the weights that were not saved, now that the weights are loaded."""

    # Changing the groups' parameters

    def can_regroup(self) -> bool:
        return True

    def regrouped(self) -> None:  # noqa: B027
        """Forget whatever depends on which parameters the groups have."""


def set_options(updates: list[tuple[ParamGroup, dict[str, Any]]]) -> None:
    """Set options in the form that the groups have them.

    A tensor is filled in place, since its owner may steer by it. Groups that shared one and now
    differ get tensors of their own.
    """
    filled: dict[int, float] = {}

    def like(old: Any, new: Any) -> Any:
        if type(new) is list and not isinstance(old, tuple):
            return [like(None, member) for member in new]
        if isinstance(new, Tensor) and new.numel() > 1 and (params := group["params"]):
            return new.to(old.device if isinstance(old, Tensor) else params[0].device)
        number = isinstance(new, int | float) or (isinstance(new, Tensor) and new.numel() == 1)
        if isinstance(old, Tensor) and old.numel() == 1 and number:
            own = filled.setdefault(id(old), float(new)) == float(new)
            with torch.no_grad():
                return (old if own else old.clone()).fill_(float(new))
        if isinstance(old, float) and number and isinstance(new, Tensor):
            return new.item()
        if isinstance(old, tuple) and isinstance(new, tuple | list) and len(old) == len(new):
            return tuple(map(like, old, new))
        return new

    for group, options in updates:
        unchanged = (v for key, v in group.items() if key not in options and isinstance(v, Tensor))
        filled |= {id(value): float(value) for value in unchanged if value.numel() == 1}
    for group, options in updates:
        group.update({key: like(group.get(key), value) for key, value in options.items()})
