"""Tell a stack of matrices, such as a layer's experts, from a convolution kernel."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor, nn

from ...schema.errors import warn
from ...schema.snapshot import OptimizerState
from ..base import Group, ResilientOptimizer
from ..limits import BOOLEAN, Limits

STACK_LIMITS: Limits = {"stacked": (None, *BOOLEAN)}
_EXPERTS = re.compile(r"expert|moe|grouped_?(linear|gemm|mlp)", re.IGNORECASE)
_LONG_SIDE = 32
"""Few kernels are this long, so a tensor of unknown kind with two such sides draws a warning."""


class MatrixOptimizer(ResilientOptimizer):
    """An optimizer of whole matrices, with the option `stacked`.

    If that is True, a tensor of more than two axes is a stack of matrices in its last two. If
    False, it is one matrix of its first axis against the others. None decides for each tensor.
    """

    automatic: ClassVar[tuple[str, ...]] = ("stacked",)
    """Options that take the saved value in any load, as long as they are None."""
    _stacks: dict[tuple[int, str | None], bool]
    """By position and name, since Accelerate swaps the parameters themselves."""

    def is_stack(self, param: Tensor, group: Group) -> bool:
        chosen = group.get("stacked", False)  # a pickle from before the option lacks it
        if param.ndim != 3 or chosen is not None:
            return param.ndim > 2 and bool(chosen)
        key = self._locate(param)
        if key not in self._stacks:
            self._note_types(self.module)
        if key not in self._stacks:
            self._stacks[key] = self._by_name(param)
        return self._stacks[key]

    def _note_types(self, model: Any) -> None:
        if not isinstance(model, nn.Module):
            return
        found: dict[Tensor, bool] = {}
        for module in model.modules():
            if isinstance(module, nn.modules.conv._ConvNd):
                found |= dict.fromkeys(module.parameters(), False)
            elif _EXPERTS.search(type(module).__name__):
                found |= dict.fromkeys(module.parameters(recurse=False), True)
        params = (param for group in self.param_groups for param in group["params"])
        self._stacks |= {self._locate(p): found[p] for p in params if p.ndim == 3 and p in found}

    def _by_name(self, param: Tensor) -> bool:
        name = self.name_of(param) or ""
        if "conv" in name.lower():
            return False
        if _EXPERTS.search(name):
            return True
        if len(param) > 1 and min(param.shape[1:]) >= _LONG_SIDE:
            warn(
                f"{type(self).__name__} takes {self.label(param)} for a convolution kernel. Set "
                "stacked=True if it is a stack of matrices, such as experts, or else stacked=False."
            )
        return False

    def add_param_group(self, param_group: Group) -> None:
        self.add_groups(param_group)
        self._note_types(self.module)
        self._note_types(param_group["params"])

    def add_groups(self, param_group: Group) -> None:
        """Add a group, or the groups that it is split into."""
        super().add_param_group(param_group)

    @classmethod
    def adopted(cls, saved: OptimizerState) -> OptimizerState:
        """Saved state of its family, in today's terms. Before `stacked`, nothing was a stack."""
        if all(len(state.shape or ()) < 3 for state in saved.params.values()):
            return saved
        groups = [replace(g, options={"stacked": False} | g.options) for g in saved.groups]
        return replace(saved, groups=groups)

    def _reset_caches(self) -> None:
        super()._reset_caches()
        vars(self).setdefault("_stacks", {})  # a copy brings its own, as it has no module to ask

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_stacks": dict(self._stacks)}
