"""`ResilientOptimizer`: the step, the options and the groups that all our optimizers share."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from inspect import unwrap
from typing import Any, ClassVar, TypedDict

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..containers.quanto import is_quanto
from ..kernels import dispatch
from ..kernels.update import Operand, Rule, Update, arguments
from ..migration.groups import LAST_NORM
from ..schema.errors import InvalidArgumentError, UnsupportedGradientError
from ..schema.slots import STATE_FORMATS
from ..tensors.regions import is_distributed
from .core.accumulation import Accumulation
from .core.clipping import MAX_NORM, Clipping, Factors, clips, sums_of_squares
from .core.declared import DeclaredOptimizer
from .core.in_backward import (
    IN_BACKWARD,
    NO_DDP,
    NO_SCALER,
    SECOND_GRADIENT,
    BackwardSteps,
    refuse_replicas,
)
from .core.launch_cache import LaunchCache, Member
from .core.param_names import Group as Group
from .core.param_names import Params as Params
from .core.param_names import match_naming, unpacked
from .core.state import State
from .limits import BOOLEAN, Limits, check_limits
from .sharding import gradient

Stepping = tuple[Group, State, Tensor]

_COMMON_LIMITS: Limits = {
    "state_format": STATE_FORMATS,
    "backend": dispatch.BACKENDS,
    "seed": "int (-inf, inf)",
    "migrate": BOOLEAN,
    "stochastic_accumulation": BOOLEAN,
    IN_BACKWARD: BOOLEAN,
}
_REFUSED = {
    "capturable": "a step counts and computes its rates on the host, so a CUDA graph would replay "
    "stale ones. Call step() outside the graph",
    "differentiable": "a step writes weights and state in place, unseen by autograd. Leave it out",
}
"""Options of torch's optimizers that must be off, with the cause and the way out.

They are not among the `defaults`: torch.compile turns `capturable` on in any group that has it.
"""
_OPTIONAL = (MAX_NORM, IN_BACKWARD)
"""Options that a group has only once they are set.

torch.distributed.checkpoint refuses a checkpoint that lacks any key of the live groups.
"""
_SCHEDULED = ("betas", "momentum", "weight_decay", MAX_NORM)
"""Options that schedulers change at every step. Slots may depend only on whether they are zero."""
_SKIPPED_BY_CACHE = (
    *("update", "elementwise", "weight", "state_of"),
    *("check_gradient", "loop_params", "step_hook", "optimizer_step"),
)


class CommonOptions(TypedDict, total=False):
    """The keyword arguments that every optimizer takes."""

    state_format: str
    backend: str
    seed: int
    migrate: bool
    stochastic_accumulation: bool
    max_grad_norm: float | None
    step_in_backward: bool
    fused: bool | None
    foreach: bool | None
    capturable: bool
    differentiable: bool


class ResilientOptimizer(DeclaredOptimizer):
    """Base class. A subclass declares `slots` and gives a `rule`, or overrides `update`.

    Args:
        params: a module, `named_parameters()`, `parameters()`, or groups of any of them.
        defaults: the hyperparameters.
        state_format: `"fp32"`, `"bf16"` or `"8bit"`, for the slots that it suits.
        backend: `"auto"` (fused kernels on the CPU and CUDA), `"torch"`, `"numba"` or `"triton"`.
        seed: for stochastic rounding, which leaves torch's generators alone.
        migrate: whether `load_state_dict` adapts state to an edited model or refuses it.
        stochastic_accumulation: add up 16-bit gradients over backward passes without bias.
        max_grad_norm: clip by the norm of all the gradients together, which stay unchanged.
        step_in_backward: step each parameter as soon as its gradient is complete, and free that.
            `max_grad_norm` then goes by the previous step's norm, and bounds each tensor's own.
    """

    rule: ClassVar[Rule | None] = None
    limits: ClassVar[Limits] = {}
    family: ClassVar[str] = ""
    """Classes of one family keep the same slots and resume from one another."""
    progress: ClassVar[tuple[str, ...]] = ("optim_steps",)
    """Group keys that record how far the run is. Unlike hyperparameters, they are always loaded."""
    moments: ClassVar[tuple[int, ...]] = ()
    """The powers of the gradient itself that its slots average. State converts through these."""
    scaling: ClassVar[str] = "sqrt"
    """What a step is divided by, as for `resilient_optim.declare`."""
    sparse_gradients: ClassVar[bool] = False
    applies_clipping: ClassVar[bool] = True
    """Set it beside a step that reads gradients only through `elementwise` or `state.clipped`."""
    steps_separately: ClassVar[bool] = True
    """Set it beside an `optimizer_step` that may be called for one of `loop_params` at a time."""
    steps_shards = steps_elementwise = True
    _model: weakref.ref[nn.Module] | None
    _launch_cache: LaunchCache | None
    _alone: list[Member]
    """The one parameter that is stepping in backward, if any."""

    def __init__(
        self,
        params: Params,
        defaults: Group,
        *,
        state_format: str = "fp32",
        backend: str = "auto",
        seed: int = 0,
        migrate: bool = False,
        stochastic_accumulation: bool = False,
        max_grad_norm: float | None = None,
        step_in_backward: bool = False,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        del fused, foreach  # accepted for compatibility with torch; `backend` decides
        defaults = {
            **defaults,
            "state_format": state_format,
            "backend": backend,
            "seed": seed,
            "migrate": migrate,
            "stochastic_accumulation": stochastic_accumulation,
        }
        if max_grad_norm is not None:
            defaults[MAX_NORM] = max_grad_norm
        if step_in_backward:
            defaults[IN_BACKWARD] = step_in_backward
        self.validate({"capturable": capturable, "differentiable": differentiable} | defaults)
        self._reset_caches()
        if isinstance(params, nn.Module):
            self._model = weakref.ref(params)
            params = params.named_parameters()
        super().__init__(params, defaults)

    # What a subclass supplies, besides `slots`

    def validate(self, group: Group) -> None:
        """Raise `InvalidArgumentError` for options that make no sense. Checks `limits`."""
        check_limits(type(self).__name__, group, {**_COMMON_LIMITS, **self.limits})
        if clips(group):
            check_limits(type(self).__name__, group, {MAX_NORM: "(0, inf]"})
        if group.get(IN_BACKWARD):
            self._refuse_joint_step()
        for option, reason in _REFUSED.items():
            if group.get(option):
                raise InvalidArgumentError(
                    f"{type(self).__name__}: {option}=True is not supported: {reason}, "
                    "or use an optimizer from torch.optim."
                )

    def operands(self, group: Group, state: State) -> dict[str, Operand]:
        """The rule's other arguments. By default: options by name, `beta1`, `beta2` and `step`."""
        known = {**group, "step": state.step}
        known.update({f"beta{i}": beta for i, beta in enumerate(group.get("betas", ()), 1)})
        values = {name: known[name] for name in arguments(self._rule()) if name in known}
        return {k: v if v is None or isinstance(v, bool) else float(v) for k, v in values.items()}

    def update(self, group: Group, state: State, param: Tensor) -> Update | None:
        """Update one parameter at once, or return `elementwise(...)` to be run in a batch."""
        return self.elementwise(self._rule(), state, param, self.operands(group, state))

    def step_hook(self) -> None:
        """Runs in each `step` once the gradients are complete. Ends a round of accumulation."""
        self._accumulation.follow(self)

    def init_optimizer_states(self) -> None:
        """A hook before the run's first update, without gradient tracking. Not again on resume."""

    def optimizer_step(self) -> None:
        """Update every parameter that has a gradient. Runs without gradient tracking."""
        if self._launch_cache and not self._launch_cache.run(self.operands):
            self._launch_cache = None
        updates: dict[str, list[Update]] = {}
        members: dict[str, list[Member]] = {}
        stepping = _advanced(self._loop_others() if self._launch_cache else self.loop_params())
        for group, param, update in self._updates(stepping):
            if update.grad.numel():  # an empty shard has only taken part in the collectives
                updates.setdefault(group["backend"], []).append(update)
                members.setdefault(group["backend"], []).append((group, param))
        jobs = [
            (job, [members[backend][position] for position in job.members])
            for backend in updates
            for job in dispatch.run(updates[backend], backend)
        ]
        if jobs and not (self._launch_cache or self._alone) and self._steps_by_rule_alone():
            self._launch_cache = LaunchCache(self, jobs, self.operands)

    def _updates(self, stepping: Iterable[Stepping]) -> Iterator[tuple[Group, Tensor, Update]]:
        for group, state, param in stepping:
            if update := self.update(group, state, param):
                yield group, param, update

    def _members(self) -> Iterator[Member]:
        return ((group, param) for group in self.param_groups for param in group["params"])

    def _loop_others(self) -> Iterator[Stepping]:
        assert self._launch_cache
        others = (member for member in self._launch_cache.others if member[1].grad is not None)
        return ((group, self.state_of(param, group), param) for group, param in others)

    def _steps_by_rule_alone(self) -> bool:
        """Whether no method is overridden that the launch cache would skip."""
        return all(
            getattr(getattr(self, name), "__func__", None) is getattr(ResilientOptimizer, name)
            for name in _SKIPPED_BY_CACHE
        )

    def _lacking(self, flag: str, *methods: str) -> type | None:
        """A class of this optimizer that defines one of these methods, and does not set a flag."""
        kinds = (kind for kind in type(self).__mro__ if vars(kind).keys() & methods)
        return next((kind for kind in kinds if not vars(kind).get(flag)), None)

    # What a subclass may use

    def state_of(self, param: Tensor, group: Group) -> State:
        state = super().state_of(param, group)
        state.clip = self._clipping.factor(group, param)
        return state

    def loop_params(self, check_grad: bool = True) -> Iterator[Stepping]:
        """Yield (group, state, parameter), skipping those without a gradient unless told not to."""
        for group, param in self._alone or self._members():
            if not check_grad or param.grad is not None:
                yield group, self.state_of(param, group), param

    def elementwise(
        self, rule: Rule, state: State, param: Tensor, operands: Mapping[str, Operand]
    ) -> Update:
        """Bind a rule to a parameter, its gradient, and the slots that the rule names."""
        slots = {n: state[n] for n in arguments(rule) if n in state.slots and n not in operands}
        weight, grad = self.weight(param), gradient(param)
        return Update(rule, weight, grad, slots, operands, state.seed, state.offset, state.clip)

    @property
    def optim_steps(self) -> int:
        """The number of calls of `step` in this run, across resumes."""
        return max(group.get("optim_steps", 0) for group in self.param_groups)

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

    def _step_clipped(self, members: list[Member], norm: Tensor, factors: Factors) -> None:
        by_copies = self._lacking("applies_clipping", "update", "update_cohort", "optimizer_step")
        with self._clipping.applied(members, norm, factors, by_copies=bool(by_copies)):
            self.optimizer_step()

    def _step_together(self, measured: list[Tensor]) -> None:
        """Step what has a gradient. `measured` adds to the squared norm."""
        groups = [group for group in self.param_groups if clips(group)]
        device = next((param.device for group in groups for param in group["params"]), None)
        if device is None:
            self._clipping.norm = None
            self.optimizer_step()
            return
        members = [(g, p) for g in groups for p in g["params"] if p.grad is not None]
        norm = self._clipping.measure(measured + sums_of_squares(members), device)
        self._step_clipped(members, norm, self._clipping.kept)
        for group in groups:
            if group.get(IN_BACKWARD):
                group[LAST_NORM] = norm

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
        if unwrap(kind.step) is not unwrap(ResilientOptimizer.step):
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
            if sums := sums_of_squares(self._alone) if clips(group) else []:
                norm = sums[0].sqrt()
                if LAST_NORM in group and group["optim_steps"] > 1:
                    norm = torch.fmax(norm, group[LAST_NORM].to(norm))
                self._step_clipped(self._alone, norm, {})
            else:
                self.optimizer_step()
        finally:
            self._alone = []
        self._backward.stepped[param], param.grad = sums, None

    # The step

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._refuse_capture()
        if self.steps_in_backward and vars(self).pop("found_inf", None) is not None:
            raise InvalidArgumentError(
                f"{type(self).__name__}: {NO_SCALER}. The last backward pass stepped by scaled "
                "gradients, so start again from the weights before it."
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._prepare()
            if not self._backward.has_begun(self):
                self._count_step()
            self.step_hook()
            for group, param in self._members() if self.steps_in_backward else ():
                if group.get(IN_BACKWARD) and param.grad is not None:  # its hook has left it
                    self._step_alone(group, param)
            self._step_together(self._backward.finish(self))
        return loss

    def _count_step(self) -> None:
        done = self.optim_steps
        if done == 0:
            self.init_optimizer_states()
        for group in self.param_groups:
            group["optim_steps"] = done + 1
        self._backward.begin(self)

    def _refuse_capture(self) -> None:
        capturing = False
        if any(param.is_cuda for group in self.param_groups for param in group["params"]):
            with suppress(RuntimeError):  # from a build of torch that has no CUDA graphs
                capturing = torch.cuda.is_current_stream_capturing()
        if capturing:
            raise InvalidArgumentError(
                f"{type(self).__name__} cannot be captured in a CUDA graph: "
                f"{_REFUSED['capturable']}. No weight was changed."
            )

    def _check_options(self) -> None:
        for index, group in enumerate(self.param_groups):
            keys = *self.defaults, *_OPTIONAL, *_REFUSED
            options = {key: group.get(key) for key in keys if key != "lr"}
            known, text = self._options.get(index, ("", "")), repr(options)
            if text == known[0]:
                continue
            self.validate({**group, "lr": self.defaults.get("lr")})
            self._options[index] = text, (layout := _layout(options))
            if layout != known[1]:
                self._stale.update(group["params"])
                self._launch_cache = None

    def _prepare(self) -> None:
        """Validate options and gradients and allocate state, so errors come before any update."""
        self._check_options()
        if self._launch_cache and not (self.optim_steps and self._launch_cache.is_valid(self)):
            self._launch_cache = None
        for group, param in self._launch_cache.others if self._launch_cache else self._members():
            if param.grad is not None:
                self.check_gradient(param, group)
        for _ in self._loop_others() if self._launch_cache else self.loop_params():
            pass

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

    def _rule(self) -> Rule:
        if type(self).rule is None:
            raise NotImplementedError(f"{type(self).__name__} needs a `rule` or an `update`.")
        return type(self).rule  # type: ignore[return-value]

    # Groups

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and "params" in param_group:  # otherwise torch raises
            param_group = unpacked(param_group)
            self.validate(self.defaults | param_group)
            model = getattr(self.module, "_orig_mod", self.module)  # under torch.compile
            replicated = isinstance(model, nn.parallel.DistributedDataParallel)
            if replicated and (self.defaults | param_group).get(IN_BACKWARD):
                raise InvalidArgumentError(f"{type(self).__name__}: {NO_DDP}.")
            match_naming(param_group, self.param_groups, self.module)
        super().add_param_group(param_group)
        self.param_groups[-1]["optim_steps"] = self.optim_steps
        if self.param_groups[-1]["stochastic_accumulation"]:
            self._accumulation.follow(self)
        if self.param_groups[-1].get(IN_BACKWARD):
            self._backward.follow(self)

    @property
    def module(self) -> nn.Module | None:
        """The module that the optimizer was built from, if it was and that still exists."""
        return self._model() if self._model else None

    def refresh(self) -> None:
        self._launch_cache = None
        super().refresh()
        self._accumulation.follow(self)
        self._backward.follow(self)

    def _reset_caches(self) -> None:
        super()._reset_caches()
        self._model = None
        self._launch_cache = None
        self._options: dict[int, tuple[str, str]] = {}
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


def _layout(options: Group) -> str:
    """The options that can affect which slots there are and their shapes, as text to compare."""

    def masked(value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return list(map(masked, value))
        return value != 0 if isinstance(value, float) else value

    return repr(options | {key: masked(options[key]) for key in _SCHEDULED if key in options})


def _advanced(stepping: Iterable[Stepping]) -> Iterator[Stepping]:
    """Increment each parameter's step count, and yield the parameters that are not empty."""
    for group, state, param in stepping:
        state.advance()
        if state.distributed:  # kernels write to its local tensor, which autograd cannot see
            torch.autograd.graph.increment_version(param)
        if state.size:
            yield group, state, param
