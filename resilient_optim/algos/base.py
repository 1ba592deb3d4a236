"""`ResilientOptimizer`: the updates, the options and the groups that all our optimizers share."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypedDict

import torch
from torch import Tensor, nn

from ..kernels import dispatch
from ..kernels.replay.alike import Alike, Each, Stacked, operands_of
from ..kernels.replay.recording import UpdateReplay
from ..kernels.update import Operand, Outer, Rule, Update, arguments
from ..schema.errors import InvalidArgumentError
from ..schema.slots import MASTER_BITS, NARROW, REMAINDER_DTYPES, STATE_FORMATS
from .core.clipping import MAX_NORM, clips
from .core.cohort import GRAD, Cohort
from .core.in_backward import (
    IN_BACKWARD,
    NO_DDP,
)
from .core.launch_cache import LaunchCache, are_cacheable, cacheable, same
from .core.launch_cache import Stepping as Stepping
from .core.param_names import Group as Group
from .core.param_names import Params as Params
from .core.param_names import match_naming, unpacked
from .core.state import State
from .core.stepping import NO_CAPTURE, SteppingOptimizer
from .limits import BOOLEAN, Limits, check_limits
from .sharding import gradient

_COMMON_LIMITS: Limits = {
    "state_format": STATE_FORMATS,
    "backend": dispatch.BACKENDS,
    "seed": "int (-inf, inf)",
    "migrate": BOOLEAN,
    "stochastic_accumulation": BOOLEAN,
    IN_BACKWARD: BOOLEAN,
    NARROW: (None, *BOOLEAN),
    MASTER_BITS: (None, *REMAINDER_DTYPES),
}
_REFUSED = {
    "capturable": NO_CAPTURE,
    "differentiable": "a step writes weights and state in place, unseen by autograd. Leave it out",
}
"""Options of torch's optimizers that must be off, with the cause and the way out.

They are not among the `defaults`: torch.compile turns `capturable` on in any group that has it.
"""
_OPTIONAL = (MAX_NORM, IN_BACKWARD, MASTER_BITS, NARROW)
"""Options that a group has only once they are set.

torch.distributed.checkpoint refuses a checkpoint that lacks any key of the live groups.
"""
_SCHEDULED = ("betas", "momentum", "weight_decay", MAX_NORM)
"""Options that schedulers change at every step. Slots may depend only on whether they are zero."""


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
        state_format: `"fp32"`, `"bf16"`, `"8bit"` or `"4bit"`, for the slots that it suits.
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

    @cacheable
    def update(self, group: Group, state: State, param: Tensor) -> Update | None:
        """Update one parameter at once, or return `elementwise(...)` to be run in a batch."""
        return self.elementwise(self._rule(), state, param, self.operands(group, state))

    @cacheable
    def optimizer_step(self) -> None:
        """Update every parameter that has a gradient. Runs without gradient tracking."""
        now: dict[str, list[Update]] = {}
        again: dict[str, list[Alike[Update]]] = {}
        for group, updates in self._updates(list(self.loop_params())):
            if isinstance(updates, Alike):
                again.setdefault(group["backend"], []).append(updates)
            else:
                now.setdefault(group["backend"], []).extend(updates)
        for backend, works in again.items():
            replay = self._launch_cache.replays[backend] if self._launch_cache else UpdateReplay()
            replay.run(works, backend)
        for backend, updates in now.items():
            dispatch.run(updates, backend)

    def _updates(self, stepping: list[Stepping]) -> Iterator[tuple[Group, Sequence[Update]]]:
        if not are_cacheable(self.update):
            for group, state, param in _advanced(stepping):
                yield group, [update] if (update := self.update(group, state, param)) else []
            return
        cache, cohorts = self._launch_cache, self._cohorts(_advanced(stepping))
        keeps = are_cacheable(self.elementwise, self.weight)
        if cache and keeps and same(stepping, cache.stepping):
            cohorts = iter(cache.advance(self._kinships, self._cohorts))
        for cohort in cohorts:
            yield cohort.group, self._update_together(cohort)

    def _cohorts(self, stepping: Iterable[Stepping]) -> Iterator[Cohort]:
        cohorts: dict[Hashable, Cohort] = {}
        for group, state, param in stepping:
            key = cohort_key(group, state, param), state.has_births
            cohort = cohorts.get(key) or cohorts.setdefault(key, Cohort(group, [], []))
            cohort.states.append(state)
            cohort.params.append(param)
        yield from cohorts.values()

    def _kinships(self, states: list[State]) -> list[Hashable]:
        """Whatever else `_cohorts` goes by, and that may change from step to step."""
        return []

    def _update_together(self, cohort: Cohort) -> Sequence[Update]:
        if cohort.kept and (operands := self._shared_operands(cohort)) is not None:
            return self.elementwise_cohort(self._rule(), cohort, operands)
        updates = (self.update(cohort.group, *member) for member in cohort.members())
        return [update for update in updates if update]

    def _shared_operands(self, cohort: Cohort) -> Stacked | None:
        """The operands of all the members, unless they have to be worked out for each."""
        if cohort.first.has_births or GRAD(cohort.params[0]).is_sparse:
            return None
        try:
            operands = self.operands(cohort.group, _SharedState(cohort))  # type: ignore[arg-type]
        except Exception:  # they need more of a state; a real fault is raised again for the first
            return None
        return None if any(isinstance(o, (Tensor, Outer)) for o in operands.values()) else operands

    # What a subclass may use

    @cacheable
    def loop_params(self, check_grad: bool = True) -> Iterator[Stepping]:
        """Yield (group, state, parameter), skipping those without a gradient unless told not to."""
        if self._alone or not check_grad or not are_cacheable(self.state_of):
            yield from self._visit(check_grad)
            return
        if self._launch_cache and self._launch_cache.is_valid(self):
            self._launch_cache.clip(self._clipping.factor)
        else:
            self._launch_cache = None  # first, since it may hold state that is being replaced
            self._launch_cache = LaunchCache(self, list(self._visit(check_grad)))
        yield from self._launch_cache.stepping

    def _visit(self, check_grad: bool) -> Iterator[Stepping]:
        for group, param in self._alone or self._members():
            if not check_grad or param.grad is not None:
                yield group, self.state_of(param, group), param

    @cacheable
    def elementwise(
        self, rule: Rule, state: State, param: Tensor, operands: Mapping[str, Operand]
    ) -> Update:
        """Bind a rule to a parameter, its gradient, and the slots that the rule names."""
        return self._bound(rule, state, param, gradient(param), operands)

    def _bound(
        self, rule: Rule, state: State, param: Tensor, grad: Tensor, operands: Mapping[str, Operand]
    ) -> Update:
        slots = {n: state[n] for n in arguments(rule) if n in state.slots and n not in operands}
        weight = self.weight(param)
        return Update(rule, weight, grad, slots, operands, state.seed, state.offset, state.clip)

    def elementwise_cohort(self, rule: Rule, cohort: Cohort, operands: Stacked) -> Sequence[Update]:
        """`elementwise` for every member. Tensors among the operands have a first axis over them.

        Return it as it is, and the last step's launches are used again.
        """
        if not cohort.kept:
            members = enumerate(cohort.members())
            return [self.elementwise(rule, *each, operands_of(operands, i)) for i, each in members]

        def make(member: int, grad: Tensor, own: dict[str, Operand]) -> Update:
            return self._bound(rule, cohort.states[member], cohort.params[member], grad, own)

        key, grads = (rule, cohort.identity), cohort.gradients()
        return Alike(key, make, grads, dict(operands), cohort.first.clip, cohort.counters)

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
        cache = self._launch_cache
        if cache and self.optim_steps and cache.passes_checks(self):
            if are_cacheable(self.check_gradient):
                cache.is_current = are_cacheable(
                    self.step_hook, self.optimizer_step, self.loop_params
                )
            else:
                list(map(self.check_gradient, cache.params, cache.groups))
            return
        self._launch_cache = cache = None
        for group, param in self._members():
            if param.grad is not None:
                self.check_gradient(param, group)
        for _ in self.loop_params():
            pass
        if self._launch_cache:
            self._launch_cache.checked = True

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


class _SharedState:
    """Stands for the states of a cohort, so that `operands` is called once for all of them."""

    def __init__(self, cohort: Cohort) -> None:
        self._cohort, self.step = cohort, cohort.first.step
        self.bias_correction = cohort.first.bias_correction

    def __getattr__(self, name: str) -> Any:
        raise LookupError(name)  # not an AttributeError, which `getattr` would hide

    def tensor(self, name: str) -> Each:
        return Each(self._cohort.tensors(name))


def cohort_key(group: Group, state: State, param: Tensor) -> Hashable:
    """Nothing in it depends on a rank's own rows, so all ranks call the same collectives."""
    grad = GRAD(param)
    form = state.device, param.dtype, grad.dtype, grad.layout, state.distributed
    return id(group), state.step, form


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
