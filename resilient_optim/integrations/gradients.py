"""Have the Transformers Trainer leave clipping to an optimizer that clips, or steps in backward."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from transformers import Trainer

from ..algos.base import Group, ResilientOptimizer
from ..algos.core.clipping import MAX_NORM, clips
from ..algos.core.in_backward import NO_SCALER
from ..schema.errors import InvalidArgumentError, warn

_Base = Trainer if TYPE_CHECKING else object


class GradientsMixin(_Base):  # type: ignore[misc, valid-type]
    """A part of `ResilientTrainerMixin`."""

    _hooked: Any = None
    _lent: tuple[Group, ...] = ()
    """The groups whose limit is the training argument. It is theirs only while they train."""

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            for group in self._lent:
                group.pop(MAX_NORM, None)
            self._lent, self._hooked = (), None

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """A saved limit would pass for the optimizer's own, and override the next run's."""
        lent = [(group, group.pop(MAX_NORM)) for group in self._lent]
        try:
            super()._save_checkpoint(*args, **kwargs)
        finally:
            for group, limit in lent:
                group[MAX_NORM] = limit

    def _clipper(self) -> ResilientOptimizer | None:
        """The optimizer, if it is ours and the Trainer must leave the gradients to it."""
        inner = getattr(self.optimizer, "optimizer", self.optimizer)  # inside Accelerate's wrapper
        if not isinstance(inner, ResilientOptimizer):
            return None
        return inner if inner.steps_in_backward or any(map(clips, inner.param_groups)) else None

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = self._clipper()
        if optimizer is not None and optimizer.steps_in_backward and optimizer is not self._hooked:
            self._prepare_to_step_in_backward(optimizer)
        return super().training_step(*args, **kwargs)

    def _prepare_to_step_in_backward(self, optimizer: ResilientOptimizer) -> None:
        if self.accelerator.scaler is not None:
            raise InvalidArgumentError(f"fp16=True: {NO_SCALER}. No weight was changed.")
        if not any(map(clips, optimizer.param_groups)):
            limit = self.args.max_grad_norm if self.args.max_grad_norm > 0 else math.inf
            if limit < math.inf:
                warn(
                    f"With step_in_backward, max_grad_norm={limit} clips by the previous step's "
                    "norm, which is an approximation. To silence this, give max_grad_norm to the "
                    "optimizer, or set the training argument to 0."
                )
            self._lent = tuple(optimizer.param_groups)
            for group in self._lent:
                group[MAX_NORM] = limit
        optimizer.refresh()  # FSDP2 has replaced the parameters that it had hooked
        self._hooked = optimizer

    def _clip_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        return None if self._clipper() else super()._clip_grad_norm(*args, **kwargs)

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        return None if self._clipper() else super()._get_grad_norm(*args, **kwargs)

    def _maybe_log_save_evaluate(self, loss: Any, norm: Any, *args: Any, **kwargs: Any) -> None:
        norm = optimizer.grad_norm if (optimizer := self._clipper()) else norm
        super()._maybe_log_save_evaluate(loss, norm, *args, **kwargs)
