"""Parameter swapping: train a random subset of the tensors, with the others swapped out.

The subset is a function of the seed, the names and the number of swaps so far, all of which are
saved, so it comes back after a resume and is the same on every rank.
"""

from __future__ import annotations

from typing import Any, ClassVar

from torch import Tensor

from ...kernels.noise import step_seed
from ..base import Group, ResilientOptimizer
from ..limits import BOOLEAN, Limits

ENABLED, FACTOR, SWAPS = "do_parameter_swapping", "parameter_swapping_factor", "swaps"
SWAPPING_LIMITS: Limits = {ENABLED: BOOLEAN, FACTOR: "(0, 1]"}
_SWAPPED_OUT = "_resting_for_swap"
"""An attribute on the parameter, so that a later optimizer does not take it for frozen.

It is also a key in pickled optimizers, so its text must not change.
"""


def respelled(options: Group) -> Group:
    """Options with the original's `paramiter` spelt `parameter`."""
    return {key.replace("paramiter", "parameter"): value for key, value in options.items()}


def _is_swapped_out(param: Tensor) -> bool:
    return getattr(param, _SWAPPED_OUT, False) and not param.requires_grad


class SwappingOptimizer(ResilientOptimizer):
    """An optimizer whose groups have the options `ENABLED` and `FACTOR`."""

    progress: ClassVar[tuple[str, ...]] = ("optim_steps", SWAPS)

    def enable_parameter_swapping(
        self,
        parameter_swapping_factor: float = 0.1,
        *,
        paramiter_swapping_factor: float | None = None,
    ) -> None:
        """From now on train about this share of the elements, and draw the first subset."""
        given = paramiter_swapping_factor
        options = {ENABLED: True, FACTOR: parameter_swapping_factor if given is None else given}
        self.validate(self.defaults | options)
        for group in (self.defaults, *self.param_groups):
            group.update(options)
        self.swap_parameters()

    def swap_parameters(self) -> None:
        """Draw another subset and clear the gradients. `step` never does this."""
        if not any(group[ENABLED] for group in self.param_groups):
            self.enable_parameter_swapping(self.defaults[FACTOR])
            return
        swaps = self._swaps() + 1
        for group in self.param_groups:
            group[SWAPS] = swaps
        self.zero_grad()
        self._choose()

    enable_paramiter_swapping = enable_parameter_swapping
    swap_paramiters = swap_parameters

    def is_frozen(self, param: Tensor) -> bool:
        return not param.requires_grad and not _is_swapped_out(param)

    def _swaps(self) -> int:
        return max(group.get(SWAPS, 0) for group in self.param_groups)

    def _choose(self) -> None:
        """Enable tensors in a random order, up to and including the one that fills the budget."""
        swaps, groups = self._swaps(), self.param_groups
        members = [(p, g) for g in groups for p in g["params"] if not self.is_frozen(p)]
        drawn = [(param, group) for param, group in members if group[ENABLED]]
        drawn.sort(key=lambda member: step_seed(self.key_of(*member), swaps))
        budget = max(1, int(sum(param.numel() * group[FACTOR] for param, group in drawn)))
        swapped_out = set()
        for param, group in drawn:
            if budget <= 0 and group[FACTOR] < 1:
                swapped_out.add(param)
            budget -= param.numel()
        for param, _ in members:
            if param in swapped_out:
                param.grad = None
                setattr(param.requires_grad_(False), _SWAPPED_OUT, True)
            elif vars(param).pop(_SWAPPED_OUT, False):
                param.requires_grad_(True)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self.param_groups[-1][SWAPS] = self._swaps()
        self._choose()

    def refresh(self) -> None:
        super().refresh()
        self._choose()

    def __getstate__(self) -> dict[str, Any]:
        params = (param for group in self.param_groups for param in group["params"])
        return super().__getstate__() | {_SWAPPED_OUT: list(filter(_is_swapped_out, params))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for param in state.pop(_SWAPPED_OUT, ()):  # a copy of a parameter has lost its attributes
            setattr(param, _SWAPPED_OUT, True)
        super().__setstate__(state)
