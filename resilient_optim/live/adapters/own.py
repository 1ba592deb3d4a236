"""Our own optimizers, which declare and hold their state themselves."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...declarations.registry import class_name
from ...migration.groups import OptionKinds
from ...migration.optimizer_plan import Arrival
from ...migration.remap import redeclare
from ...schema.facts import Facts
from ...schema.slots import ResolvedSlot, Role, Shape
from ...schema.snapshot import OptimizerState, ParamState
from ...tensors.devices import is_ordinary
from ...tensors.portable import from_portable
from .base import STRUCTURE, Adapter, Held, Labels, ParamGroup
from .code import arguments_of

_STATE = {"slots", "slots_of", "rule", "update", "update_cohort"}
"""A subclass that defines one of these may mean something else by its slots than its parent."""


def is_own(kind: type) -> bool:
    return hasattr(kind, "state_of") and hasattr(kind, "declare")


def family_of(kind: Any) -> str:
    founder = next(base for base in kind.__mro__ if _STATE & vars(base).keys())
    return str(kind.family or (kind if founder.__module__.endswith(_BASES) else founder).__name__)


_BASES = ("algos.base", "algos.cohorts", "algos.helpers.owners", "algos.core.declared")


def facts_of(kind: Any) -> Facts:
    return Facts(moments=tuple(kind.moments), scaling=kind.scaling, progress=tuple(kind.progress))


def adopted(kind: Any, saved: OptimizerState) -> OptimizerState:
    """Saved state, with what a class knows to be implied in that of its own family."""
    has_way = hasattr(kind, "adopted") and saved.family == family_of(kind)
    return kind.adopted(saved) if has_way else saved  # type: ignore[no-any-return]


class OwnAdapter(Adapter):
    keeps_names = True

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        kind = type(optimizer)
        self.name, self.family, self.facts = class_name(kind), family_of(kind), facts_of(kind)
        if self.name.startswith("resilient_optim."):
            self.name = f"resilient_optim.{kind.__name__}"
        automatic = frozenset(getattr(kind, "automatic", ()))
        self.kinds = OptionKinds(arguments=arguments_of(kind), written=automatic)

    def is_frozen(self, param: Tensor) -> bool:
        return bool(self.optimizer.is_frozen(param))

    def read_params(self, labels: Labels) -> dict[Tensor, Held]:
        return {param: self.optimizer.describe(param, group) for param, group in self.members()}

    def accept(self, arrival: Arrival) -> OptimizerState:
        lineage = {base.__name__ for base in type(self.optimizer).__mro__}
        related = arrival.saved.family in lineage
        saved = replace(arrival.saved, family=self.family) if related else arrival.saved
        return adopted(type(self.optimizer), saved)

    def declare(
        self, param: Tensor, group: ParamGroup, options: ParamGroup, saved: ParamState, shape: Shape
    ) -> dict[str, ResolvedSlot]:
        optimizer = self.optimizer
        options = options | {key: group[key] for key in STRUCTURE if key in group}
        optimizer.validate(optimizer.defaults | options | {"lr": optimizer.defaults.get("lr")})
        declared: dict[str, ResolvedSlot] = optimizer.declare(param, options, shape)
        return declared | {
            name: slot
            for name, slot in redeclare(saved, shape).items()
            if slot.role is Role.OTHER and name not in declared and slot.axes == ()
        }

    def owner_of(self, param: Tensor) -> int | None:
        return self.optimizer.owner_of(param)  # type: ignore[no-any-return]

    def follows_rows(self, param: Tensor, slot: ResolvedSlot) -> bool:
        return bool(self.optimizer.follows_rows(param, slot))

    def computes_on_dtensors(self) -> bool:
        return False

    def device_of(self, param: Tensor) -> torch.device:
        return param.device

    def clear(self, shared: dict[Any, Any]) -> None:
        self.optimizer.state.clear()
        self.optimizer.refresh()  # frees the old tensors before the new ones reach the device
        self.optimizer.state.update(from_portable(shared))

    def put(self, param: Tensor, group: ParamGroup, state: dict[str, Any]) -> None:
        if state:  # `refresh` moves it to the device
            self.optimizer.state[param] = {
                key: value.contiguous() if is_ordinary(value) else value
                for key, value in state.items()
            }

    def finish(self) -> None:
        self.optimizer.refresh()

    def regrouped(self) -> None:
        self.optimizer.forget_names()
