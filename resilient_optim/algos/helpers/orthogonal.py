"""What Muon and Trion share: groups with `use_muon`, Adam for the others, and steps in rounds."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import ClassVar, Protocol

import torch
from torch import Tensor, nn

from ...kernels.update import Encoded, Update
from ...schema.errors import InvalidArgumentError
from ...schema.slots import Shape, Slot
from ..adam import ADAM_LIMITS, adam_operands, adam_rule, adam_slots
from ..base import Group
from ..core.param_names import unpacked
from ..core.state import State
from ..limits import BOOLEAN, NOT_NEGATIVE, Limits
from .hidden_matrices import is_hidden, outer_parameters
from .owners import MatrixTask, OwnerOptimizer
from .stacks import STACK_LIMITS

SCALINGS: dict[str, Callable[[int, int], float]] = {
    "kj": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "none": lambda rows, columns: 1.0,
    "kimi": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "dion": lambda rows, columns: math.sqrt(rows / columns),
}
QUINTIC = (3.4445, -4.7750, 2.0315)
"""Keller Jordan's Newton-Schulz coefficients, which favour a steep start over convergence."""
CYCLED = "max_momentum"
"""`OneCycleLR` and `CyclicLR` leave this key in each group if they cycle the momentum."""
_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def ns_dtype(group: Group, param: Tensor) -> torch.dtype:
    return _DTYPES[group["ns_dtype"] or ("fp32" if param.is_cpu else "bf16")]


class MatrixStep(Protocol):
    """The step of a batch of matrices, in stages."""

    def __init__(self, task: MatrixTask) -> None:
        """Advance the momentum, and send the worker what it needs."""

    def orthogonalise(self) -> None:
        """Compute the direction. Only the worker does."""

    def apply(self, weights: list[Encoded]) -> None:
        """Receive the direction from the worker, and step along it."""


class OrthogonalOptimizer(OwnerOptimizer):
    """A subclass gives the `slots` and the `matrix_step` of the groups with `use_muon=True`."""

    steps_shards = applies_clipping = steps_separately = True
    matrix_step: ClassVar[type[MatrixStep]]
    limits: ClassVar[Limits] = {
        **ADAM_LIMITS,
        **STACK_LIMITS,
        "aux_lr": NOT_NEGATIVE,
        "momentum": "[0, 1]",
        "use_muon": BOOLEAN,
        "ns_dtype": (None, *_DTYPES),
    }

    def divides(self, group: Group) -> bool:
        return group["use_muon"]

    def adam_options(self, group: Group) -> Group:
        """The options that Adam takes instead of a group's, which has yet to get its defaults."""
        # A group's own rate, as under layer-wise decay, scales both of its halves alike.
        share = group["lr"] / self.defaults["lr"] if "lr" in group and self.defaults["lr"] else 1
        return {"lr": group.get("aux_lr", self.defaults["aux_lr"] * share)}

    def outer_parameters(self, model: nn.Module) -> set[Tensor]:
        return outer_parameters(model)

    def is_hidden(self, param: Tensor, name: str, outer: set[Tensor]) -> bool:
        return is_hidden(param, name, outer)

    def add_groups(self, param_group: Group) -> None:
        given, group = param_group["params"], unpacked(param_group)
        self.validate(self.defaults | group)
        adam = self.adam_options(group) | {"use_muon": False}
        if "use_muon" not in group:
            hidden, rest = self._split(
                group, given if isinstance(given, nn.Module) else self.module
            )
            parts = [hidden | {"use_muon": True}, rest | adam]
            for part in [part for part in parts if part["params"]] or parts[:1]:
                super().add_groups(part)
            return
        for index, param in enumerate(group["params"]):
            if group["use_muon"] and param.ndim < 2:
                label = group["param_names"][index] if group["param_names"] else None
                raise self._not_a_matrix(label or f"parameter {index}", param.shape)
        super().add_groups(group if group["use_muon"] else adam | group)

    def _split(self, group: Group, model: nn.Module | None) -> tuple[Group, Group]:
        outer = self.outer_parameters(model) if model is not None else set()
        params, names = group["params"], group["param_names"]
        hidden = [self.is_hidden(p, names[i] if names else "", outer) for i, p in enumerate(params)]

        def part(wanted: bool) -> Group:
            chosen = [index for index, verdict in enumerate(hidden) if verdict == wanted]
            own_names = [names[index] for index in chosen] if names else []
            return group | {"params": [params[index] for index in chosen], "param_names": own_names}

        return part(True), part(False)

    def _not_a_matrix(self, label: str, shape: Shape) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{type(self).__name__}: {label} has shape {tuple(shape)}, but a group with "
            "use_muon=True takes only matrices and kernels. Move it to one with use_muon=False, "
            "or leave use_muon out."
        )

    def slots_of(self, param: Tensor, shape: Shape, group: Group) -> dict[str, Slot]:
        if not group["use_muon"]:
            return adam_slots(group)
        if len(shape) < 2:
            raise self._not_a_matrix(self.label(param), shape)
        return self.slots(shape, group)

    def update(self, group: Group, state: State, param: Tensor) -> Update | None:
        if group["use_muon"]:
            return None  # `_step_round` updates it
        return self.elementwise(adam_rule, state, param, adam_operands(group, state))

    def optimizer_step(self) -> None:
        super().optimizer_step()
        for tasks in self.rounds():
            self._step_round(tasks)

    def _step_round(self, tasks: list[MatrixTask]) -> None:
        """Run each stage for all batches, so that ranks compute in parallel, then broadcast."""
        steps = [(task, self.matrix_step(task)) for task in tasks]
        for task, step in steps:
            if task.mine:
                step.orthogonalise()
        for task, step in steps:
            step.apply(list(map(self.weight, task.batch.params)))
