"""`ResilientOptimizer`: the updates, the options and the groups that all our optimizers share."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, TypedDict

import torch
from torch import Tensor, nn

from ..kernels import dispatch
from ..kernels.update import Operand, Rule, Update, arguments
from ..schema.errors import InvalidArgumentError
from ..schema.slots import MASTER_BITS, REMAINDER_DTYPES, STATE_FORMATS
from .core.clipping import MAX_NORM, clips
from .core.in_backward import (
    IN_BACKWARD,
    NO_DDP,
)
from .core.launch_cache import LaunchCache, Member
from .core.param_names import Group as Group
from .core.param_names import Params as Params
from .core.param_names import match_naming, unpacked
from .core.state import State
from .core.stepping import NO_CAPTURE, SteppingOptimizer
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
    MASTER_BITS: (None, *REMAINDER_DTYPES),
}
_REFUSED = {
    "capturable": NO_CAPTURE,
    "differentiable": "a step writes weights and state in place, unseen by autograd. Leave it out",
}
"""Options of torch's optimizers that must be off, with the cause and the way out.

They are not among the `defaults`: torch.compile turns `capturable` on in any group that has it.
"""
_OPTIONAL = (MAX_NORM, IN_BACKWARD, MASTER_BITS)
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
    master_bits: int | None
    fused: bool | None
    foreach: bool | None
    capturable: bool
    differentiable: bool


class ResilientOptimizer(SteppingOptimizer):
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
        master_bits: 24 or 32, to keep one or two bytes beside each bf16 or fp16 weight with what
            its rounding would lose. With None, such weights are rounded stochastically.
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
    applies_clipping: ClassVar[bool] = True
    """Set it beside a step that reads gradients only through `elementwise` or `state.clipped`."""
    steps_separately: ClassVar[bool] = True
    """Set it beside an `optimizer_step` that may be called for one of `loop_params` at a time."""
    steps_shards = steps_elementwise = True
    _model: weakref.ref[nn.Module] | None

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
        master_bits: int | None = None,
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
        if master_bits is not None:
            defaults[MASTER_BITS] = master_bits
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

    # What a subclass may use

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

    # Before a step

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

    def _reset_caches(self) -> None:
        super()._reset_caches()
        self._model = None
        self._options: dict[int, tuple[str, str]] = {}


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
