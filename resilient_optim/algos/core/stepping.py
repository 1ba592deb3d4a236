"""`SteppingOptimizer`: when parameters step, in `step()` or in backward, and how far clipped."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from inspect import unwrap
from operator import attrgetter
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from ...containers.quanto import is_quanto
from ...live.flattened import under_deepspeed
from ...migration.groups import LAST_NORM
from ...schema.errors import InvalidArgumentError, UnsupportedGradientError
from ...tensors.regions import is_distributed
from .accumulation import Accumulation
from .clipping import Bucket, Clipping, Factors, buckets_of, clips, sums_of_squares
from .declared import DeclaredOptimizer
from .in_backward import IN_BACKWARD, NO_SCALER, SECOND_GRADIENT, BackwardSteps, refuse_replicas
from .launch_cache import LaunchCache, Member, cacheable
from .param_names import Group
from .state import State

NO_CAPTURE = (
    "a step counts and computes its rates on the host, so a CUDA graph would replay stale ones. "
    "Call step() outside the graph"
)
_IS_CUDA = attrgetter("is_cuda")


class SteppingOptimizer(DeclaredOptimizer):
    """The part of `ResilientOptimizer` that checks gradients and calls `optimizer_step`."""

    sparse_gradients: ClassVar[bool] = False
    applies_clipping: ClassVar[bool] = True
    steps_separately: ClassVar[bool] = True
    _launch_cache: LaunchCache | None
    _alone: list[Member]
    """The one parameter that is stepping in backward, if any."""

    # What a subclass supplies

    def optimizer_step(self) -> None:
        raise NotImplementedError

    def _check_options(self) -> None:
        raise NotImplementedError

    def _prepare(self) -> None:
        raise NotImplementedError

    @cacheable
    def step_hook(self) -> None:
        """Runs in each `step` once the gradients are complete. Ends a round of accumulation."""
        self._accumulation.follow(self)

    def init_optimizer_states(self) -> None:
        """A hook before the run's first update, without gradient tracking. Not again on resume."""

    # What a subclass may use

    @property
    def optim_steps(self) -> int:
        """The number of calls of `step` in this run, across resumes."""
        return max(group.get("optim_steps", 0) for group in self.param_groups)

    @cacheable
    def state_of(self, param: Tensor, group: Group) -> State:
        state = super().state_of(param, group)
        state.clip = self._clipping.factor(group, param)
        return state

    def _members(self) -> Iterator[Member]:
        return ((group, param) for group in self.param_groups for param in group["params"])

    def _lacking(self, flag: str, *methods: str) -> type | None:
        """A class of this optimizer that defines one of these methods, and does not set a flag."""
        kinds = (kind for kind in type(self).__mro__ if vars(kind).keys() & methods)
        return next((kind for kind in kinds if not vars(kind).get(flag)), None)

    # Clipping

    @property
    def grad_norm(self) -> Tensor | None:
        """Under `max_grad_norm`, the last step's norm before clipping, on the gradients' device."""
        return self._clipping.norm

    def set_stage_group(self, process_group: dist.ProcessGroup) -> None:
        """Name the ranks that each hold other parameters of the model, as pipeline stages do.

        The gradients' norm is then taken over them all, so they must step together.
        """
        if not isinstance(process_group, dist.ProcessGroup):
            raise InvalidArgumentError(
                f"{type(self).__name__}: set_stage_group takes a torch.distributed group that "
                f"holds this rank, such as mesh['pp'].get_group(), not {process_group!r}."
            )
        self._clipping.stages = process_group

    def _step_clipped(self, buckets: list[Bucket], norm: Tensor, factors: Factors) -> None:
        by_copies = self._lacking("applies_clipping", "update", "update_cohort", "optimizer_step")
        with self._clipping.applied(buckets, norm, factors, by_copies=bool(by_copies)):
            self.optimizer_step()

    def _step_together(self, measured: list[Tensor]) -> None:
        """Step what has a gradient. `measured` adds to the squared norm."""
        groups = [group for group in self.param_groups if clips(group)]
        if not groups:
            self._clipping.norm = None
            self.optimizer_step()
            return
        # A rank without parameters still takes part in the sum over ranks.
        device = next((p.device for g in groups for p in g["params"]), torch.device("cpu"))
        buckets = [bucket for group in groups for bucket in buckets_of(group, group["params"])]
        norm = self._clipping.measure(measured + sums_of_squares(buckets), device)
        self._step_clipped(buckets, norm, self._clipping.kept)
        for group in groups:
            if group.get(IN_BACKWARD):
                group[LAST_NORM] = norm

    def _refuse_deepspeed(self) -> None:
        if (self.steps_in_backward or any(map(clips, self.param_groups))) and under_deepspeed(self):
            raise InvalidArgumentError(
                f"{type(self).__name__}: max_grad_norm and step_in_backward cannot work under "
                "DeepSpeed, which steps its own copies or partitions of the parameters. Leave them "
                "out, and clip with its gradient_clipping. No weight was changed."
            )

    # Stepping in backward

    @contextmanager
    def no_step(self) -> Iterator[None]:
        """Under `step_in_backward`, let the backward passes inside only accumulate gradients."""
        paused, self._backward.paused = self._backward.paused, True
        try:
            yield
        finally:
            self._backward.paused = paused

    @property
    def steps_in_backward(self) -> bool:
        """Whether any group has `step_in_backward`."""
        return any(group.get(IN_BACKWARD) for group in self.param_groups)

    # A GradScaler then calls `step`, which refuses it, and does not fail for want of gradients.
    _step_supports_amp_scaling = steps_in_backward

    def _refuse_joint_step(self) -> None:
        kind = type(self)
        joint = self._lacking("steps_separately", "optimizer_step", "step_hook")
        if unwrap(kind.step) is not unwrap(SteppingOptimizer.step):
            joint = joint if vars(kind).get("steps_separately") else kind
        if joint:
            raise InvalidArgumentError(
                f"{kind.__name__}: step_in_backward steps one parameter at a time, but "
                f"{joint.__name__} has a step of its own and does not set steps_separately. See "
                "docs/custom-optimizer.md, or turn it off."
            )

    def _on_gradient(self, group: Group, param: Tensor) -> None:
        if not self._backward.has_begun(self):
            self._refuse_capture()
            self._refuse_deepspeed()
            self._check_options()
            if self._clipping.stages is None:
                refuse_replicas(self)
            self._count_step()
        self.check_gradient(param, group)
        self._step_alone(group, param)

    def _step_alone(self, group: Group, param: Tensor) -> None:
        if param in self._backward.stepped:
            raise UnsupportedGradientError(
                f"{type(self).__name__}: {self.label(param)} {SECOND_GRADIENT}"
            )
        self._launch_cache, self._alone = None, [(group, param)]
        try:
            if sums := sums_of_squares([(group, [param])]) if clips(group) else []:
                norm = sums[0].sqrt()
                if LAST_NORM in group and group["optim_steps"] > 1:
                    norm = torch.fmax(norm, group[LAST_NORM].to(norm))
                self._step_clipped([(group, [param])], norm, {})
            else:
                self.optimizer_step()
        finally:
            self._alone = []
        self._backward.stepped[param], param.grad = sums, None

    # The step

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._refuse_capture()
        self._refuse_deepspeed()
        if self.steps_in_backward and vars(self).pop("found_inf", None) is not None:
            raise InvalidArgumentError(
                f"{type(self).__name__}: {NO_SCALER}. The last backward pass stepped by scaled "
                "gradients, so start again from the weights before it."
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad(), self._prepared():
            if not self._backward.has_begun(self):
                self._count_step()
            self.step_hook()
            for group, param in self._members() if self.steps_in_backward else ():
                if group.get(IN_BACKWARD) and param.grad is not None:  # its hook has left it
                    self._step_alone(group, param)
            self._step_together(self._backward.finish(self))
        return loss

    @contextmanager
    def _prepared(self) -> Iterator[None]:
        try:
            self._prepare()
            yield
        finally:
            if self._launch_cache:
                self._launch_cache.is_current = False

    def _count_step(self) -> None:
        done = self.optim_steps
        if done == 0:
            self.init_optimizer_states()
        for group in self.param_groups:
            group["optim_steps"] = done + 1
        self._backward.begin(self)

    def _refuse_capture(self) -> None:
        capturing = False
        if any(any(map(_IS_CUDA, group["params"])) for group in self.param_groups):
            with suppress(RuntimeError):  # from a build of torch that has no CUDA graphs
                capturing = torch.cuda.is_current_stream_capturing()
        if capturing:
            raise InvalidArgumentError(
                f"{type(self).__name__} cannot be captured in a CUDA graph: "
                f"{NO_CAPTURE}. No weight was changed."
            )

    @cacheable
    def check_gradient(self, param: Tensor, group: Group) -> None:
        grad = param.grad
        assert grad is not None
        if grad.layout != torch.strided and not (self.sparse_gradients and grad.is_sparse):
            problem = (
                "is sparse. Make it dense (sparse=False), or use an optimizer that takes those"
            )
        elif grad.is_complex():
            problem = "is complex. Keep the parameter real, as torch.view_as_real does"
        elif grad.shape != param.shape or grad.device != param.device:
            problem = "is left over from before it was resized or moved. Call zero_grad()"
        elif is_distributed(param):
            if is_distributed(grad):
                return
            problem = "is a plain tensor, but the parameter is a DTensor. Distribute it alike"
        elif is_distributed(grad):
            problem = "is a DTensor, but the parameter is not. Take its full_tensor()"
        elif hasattr(param, "__tensor_flatten__") and not is_quanto(param):
            problem = (
                f"cannot be applied to a {type(param).__name__}. Of quantised weights, only "
                "quanto's plain qint8 and qfloat8 can be trained. Freeze it"
            )
        else:
            return
        raise UnsupportedGradientError(
            f"{type(self).__name__}: the gradient of {self.label(param)} {problem}. "
            "No weight was changed."
        )

    # Caches and copies

    def refresh(self) -> None:
        self._launch_cache = None
        super().refresh()
        self._accumulation.follow(self)
        self._backward.follow(self)

    def _reset_caches(self) -> None:
        super()._reset_caches()
        self._launch_cache = None
        self._accumulation = Accumulation()
        self._clipping = Clipping()
        self._backward = BackwardSteps(self._on_gradient)
        self._alone = []

    def __getstate__(self) -> dict[str, Any]:
        if self._clipping.stages is not None:
            raise InvalidArgumentError(
                f"{type(self).__name__} has a stage group, which cannot be copied. Use "
                "state_dict() or resilient_optim.save."
            )
        return super().__getstate__()
