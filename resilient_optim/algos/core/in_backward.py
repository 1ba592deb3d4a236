"""The hooks behind `step_in_backward`, and the checks for what cannot work with it.

A hook that is in doubt leaves the gradient where it is. `step()` then applies it, with the same
result, and only the memory is not saved.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from functools import cache, partial, wraps
from inspect import signature
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ...live.parking import parking_of
from ...schema.errors import InvalidArgumentError, warn
from ...tensors.regions import is_distributed
from .clipping import MAX_NORM
from .param_names import Group

IN_BACKWARD = "step_in_backward"
NO_DDP = (
    "step_in_backward cannot work with DistributedDataParallel, which averages the gradients after "
    "they have been applied. Use fully_shard (FSDP2), or turn it off"
)
NO_SCALER = (
    "step_in_backward cannot work with a GradScaler, which unscales and checks the gradients after "
    "they have been applied. Train in bf16, or turn it off"
)
SECOND_GRADIENT = (
    "has a second gradient, but step_in_backward has already stepped it by the first. Call step() "
    "after each backward pass, or accumulate inside optimizer.no_step(). If checkpointed parts of "
    "the model share it, pass use_reentrant=False. Other causes are DistributedDataParallel, "
    "Lightning's accumulate_grad_batches, and an earlier optimizer of this model that still exists."
)

_everyone: weakref.WeakSet[BackwardSteps] = weakref.WeakSet()


class BackwardSteps:
    """One optimizer's hooks, and what they have done since its last `step()`."""

    def __init__(self, step: Callable[[Group, Tensor], None]) -> None:
        self.paused = False
        self._begun: int | None = None
        self._options: dict[tuple[int, str], Any] = {}
        self.stepped: dict[Tensor, list[Tensor]] = {}
        """The parameters that have stepped, with their `sums_of_squares` if they are clipped."""
        self._step = weakref.WeakMethod(step)
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._handles: dict[Tensor, RemovableHandle] = {}
        self._groups: dict[Tensor, Group] = {}
        weakref.finalize(self, _remove_all, self._handles)

    def follow(self, optimizer: Optimizer) -> None:
        """Hook the parameters whose groups ask for it, after any other hooks. Unhook the rest."""
        self._groups = _groups_by_param(optimizer)
        for param in [p for p in self._handles if p not in self._groups or not self._is_last(p)]:
            self._handles.pop(param).remove()
        for param in self._groups.keys() - self._handles.keys():
            trainable = param.requires_grad
            param.requires_grad_(True)  # a frozen parameter refuses hooks, but may be thawed later
            hook = partial(_hook, weakref.ref(self))
            self._handles[param] = param.register_post_accumulate_grad_hook(hook)
            param.requires_grad_(trainable)
        if self._groups:
            _everyone.add(self)

    def has_begun(self, optimizer: Any) -> bool:
        """Whether a step is under way. The load of an earlier checkpoint ends it."""
        return bool(self._begun == optimizer.optim_steps)

    def begin(self, optimizer: Any) -> None:
        self._begun, self._options, self.stepped = optimizer.optim_steps, _options(optimizer), {}
        if self._handles:  # at each step, since Accelerate may be imported after the optimizer
            _watch_outside_clipping()

    def finish(self, optimizer: Optimizer) -> list[Tensor]:
        """End the step. Returns the sums of squares, in an order that backward does not affect."""
        stepped, self.stepped, self._begun = self.stepped, {}, None
        self.follow(optimizer)
        if not stepped:
            return []
        now = _options(optimizer)
        for key in sorted({at[1] for at, old in self._options.items() if now.get(at, old) != old}):
            warn(
                f"The {'learning rate' if key == 'lr' else f'option {key}'} changed between "
                "backward() and step(), but step_in_backward had already used the old one. Set it "
                "before backward(), or after step()."
            )
        params = (param for group in optimizer.param_groups for param in group["params"])
        return [part for param in params for part in stepped.get(param, ())]

    def _is_last(self, param: Tensor) -> bool:
        """A later hook may still change the gradient."""
        hooks = param._post_accumulate_grad_hooks or ()
        return next(reversed(hooks), None) == self._handles[param].id

    def on_gradient(self, param: Tensor) -> None:
        step: Any = self._step()
        if step is None or param not in self._handles or param.grad is None:
            return
        optimizer = step.__self__
        waits = (
            self.paused
            or _accelerate_accumulates()
            or torch.is_grad_enabled()  # create_graph=True: the weights are still needed
            or not self._is_last(param)
            or (parking_of(optimizer) and not optimizer.state.get(param))  # step() may unpark it
        )
        if waits:
            return
        with self._lock:
            if not self.has_begun(optimizer):  # the groups may have been edited since the last step
                self._groups = _groups_by_param(optimizer)
            if (group := self._groups.get(param)) and group.get(IN_BACKWARD):
                step(group, param)


def _groups_by_param(optimizer: Optimizer) -> dict[Tensor, Group]:
    groups = [group for group in optimizer.param_groups if group.get(IN_BACKWARD)]
    return {p: group for group in groups for p in group["params"] if p.is_floating_point()}


def _options(optimizer: Optimizer) -> dict[tuple[int, str], Any]:
    """By group and name, those that the hooks' steps read."""
    keys = {*optimizer.defaults, "betas"} - {IN_BACKWARD, MAX_NORM}
    return {
        (index, key): float(group[key]) if key == "lr" else repr(group[key])
        for index, group in enumerate(optimizer.param_groups)
        if group.get(IN_BACKWARD)
        for key in keys & group.keys()
    }


@torch.compiler.disable
def _hook(steps: weakref.ref[BackwardSteps], param: Tensor) -> None:
    if alive := steps():
        alive.on_gradient(param)


def _remove_all(handles: dict[Tensor, RemovableHandle]) -> None:
    for handle in handles.values():
        handle.remove()


def _accelerate_accumulates() -> bool:
    """Whether Accelerate, or the Trainer through it, is on a micro-batch before the last."""
    state = sys.modules.get("accelerate.state")
    return state is not None and not state.GradientState._shared_state.get("sync_gradients", True)


def refuse_replicas(optimizer: Optimizer) -> None:
    """DDP leaves no mark on parameters, so plain tensors on several ranks are taken to mean it."""
    params = (param for group in optimizer.param_groups for param in group["params"])
    several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if several and not any(map(is_distributed, params)):
        raise InvalidArgumentError(
            f"{type(optimizer).__name__}: {NO_DDP}. If these ranks are pipeline stages and not "
            "replicas, call set_stage_group. No weight was changed."
        )


def _watch_outside_clipping() -> None:
    """Have other libraries' clipping warn when it is given parameters whose gradients are gone.

    It would skip them in silence, and touches nothing else that an optimizer could observe.
    `clip_grad_norm_` looks up the private name at each call, however it was itself imported.
    Accelerate's own leaves out such parameters before it calls torch.
    """
    _watch(clip_grad, "_clip_grads_with_norm_")
    _watch(torch.nn.utils, "clip_grads_with_norm_")
    _watch(torch.nn.utils, "clip_grad_value_")
    if accelerator := getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None):
        _watch(accelerator, "clip_grad_norm_")


@cache
def _watch(owner: Any, name: str) -> None:
    original = getattr(owner, name)
    bind = signature(original).bind

    @wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        call = bind(*args, **kwargs)
        given = call.arguments["parameters"]
        params = call.arguments["parameters"] = (
            [given] if isinstance(given, Tensor) else list(given)
        )
        if any(param in steps.stepped for steps in _everyone for param in params):
            warn(
                "Clipping outside the optimizer neither clips nor measures gradients that "
                "step_in_backward has already applied and freed. Give the optimizer max_grad_norm, "
                "and read its grad_norm."
            )
        return original(*call.args, **call.kwargs)

    setattr(owner, name, watched)
