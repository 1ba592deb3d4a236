"""`ResilientOptimizer`: all of an optimizer but its state's meaning and its mathematics."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, TypedDict

import torch
import xxhash
from torch import Tensor, nn

from ..containers import Dense
from ..containers.coding import holding, initial
from ..kernels import dispatch
from ..kernels.update import Encoded, Operand, Rule, Update, arguments
from ..migration.names import strip_wrappers
from ..migration.report import Report
from ..schema.errors import InvalidArgumentError, MismatchError, UnsupportedGradientError
from ..schema.slots import (
    KEY,
    KEY_SLOT,
    STATE_FORMATS,
    STEP,
    STEP_SLOT,
    ResolvedSlot,
    Role,
    Shape,
    Slot,
)
from ..schema.snapshot import SlotState
from . import stock
from .limits import BOOLEAN, Limits, check_limits
from .live.parking import PARKING, parking_of
from .live.state_dict import export_state_dict, import_state_dict
from .state import State, held_slots, place, settled

Group = dict[str, Any]
Params = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]

_COMMON_LIMITS: Limits = {
    "state_format": STATE_FORMATS,
    "backend": dispatch.BACKENDS,
    "seed": "int (-inf, inf)",
    "migrate": BOOLEAN,
}


class CommonOptions(TypedDict, total=False):
    """The keyword arguments that every optimizer takes."""

    state_format: str
    backend: str
    seed: int
    migrate: bool


class ResilientOptimizer(torch.optim.Optimizer):
    """Base class. A subclass declares `slots` and gives a `rule`, or overrides `update`.

    Args:
        params: a module, `named_parameters()`, `parameters()`, or groups of any of them.
        defaults: the hyperparameters.
        state_format: `"fp32"`, `"bf16"` or `"8bit"`, for the slots that it suits.
        backend: `"auto"` (a fused Numba kernel on the CPU), `"torch"` or `"numba"`.
        seed: for stochastic rounding, which leaves torch's generators alone.
        migrate: whether `load_state_dict` adapts state to an edited model or refuses it.
    """

    rule: ClassVar[Rule | None] = None
    limits: ClassVar[Limits] = {}
    family: ClassVar[str] = ""
    """Classes of one family keep the same slots and resume from one another. Default: its name."""
    progress: ClassVar[tuple[str, ...]] = ("optim_steps",)
    """Group keys that record how far the run is. Unlike hyperparameters, they are always loaded."""
    sparse_gradients: ClassVar[bool] = False

    def __init__(
        self,
        params: Params,
        defaults: Group,
        *,
        state_format: str = "fp32",
        backend: str = "auto",
        seed: int = 0,
        migrate: bool = False,
    ) -> None:
        common = {"state_format": state_format, "backend": backend, "seed": seed}
        defaults = {**defaults, **common, "migrate": migrate}
        self.validate(defaults)
        self._reset_caches()
        if isinstance(params, nn.Module):
            self._model = weakref.ref(params)
            params = params.named_parameters()
        super().__init__(params, defaults)

    # What a subclass supplies

    def slots(self, shape: Shape, group: Group) -> dict[str, Slot]:
        """Declare the state of a parameter. The base class adds `step` and `rounding_key`."""
        return {}

    def slots_of(self, param: Tensor, shape: Shape, group: Group) -> dict[str, Slot]:
        """Override this instead of `slots` where the shape alone does not decide."""
        return self.slots(shape, group)

    def validate(self, group: Group) -> None:
        """Raise `InvalidArgumentError` for options that make no sense. Checks `limits`."""
        check_limits(type(self).__name__, group, {**_COMMON_LIMITS, **self.limits})

    def operands(self, group: Group, state: State) -> dict[str, Operand]:
        """The rule's other arguments. By default: options by name, `beta1`, `beta2` and `step`."""
        known = {**group, "step": state.step}
        known.update({f"beta{i}": beta for i, beta in enumerate(group.get("betas", ()), 1)})
        values = {name: known[name] for name in arguments(self._rule()) if name in known}
        return {k: v if v is None or isinstance(v, bool) else float(v) for k, v in values.items()}

    def update(self, group: Group, state: State, param: Tensor) -> Update | None:
        """Update one parameter at once, or return `elementwise(...)` to be run in a batch."""
        return self.elementwise(self._rule(), state, param, self.operands(group, state))

    def init_optimizer_states(self) -> None:
        """A hook before the run's first update, without gradient tracking. Not again on resume."""

    def optimizer_step(self) -> None:
        """Update every parameter that has a gradient. Runs without gradient tracking."""
        pending: dict[str, list[Update]] = {}
        for group, state, param in self.loop_params():
            state.advance()
            if update := self.update(group, state, param):
                pending.setdefault(group["backend"], []).append(update)
        for backend, updates in pending.items():
            dispatch.run(updates, backend)

    # What a subclass may use

    def loop_params(self, check_grad: bool = True) -> Iterator[tuple[Group, State, Tensor]]:
        """Yield (group, state, parameter), skipping those without a gradient unless told not to."""
        for group in self.param_groups:
            for param in group["params"]:
                if not check_grad or param.grad is not None:
                    yield group, self.state_of(param, group), param

    def weight(self, param: Tensor) -> Encoded:
        """The parameter as a container, to `decode` in fp32 and `store` with rounding."""
        return Dense.of(param)

    def elementwise(
        self, rule: Rule, state: State, param: Tensor, operands: Mapping[str, Operand]
    ) -> Update:
        """Bind a rule to a parameter, its gradient, and the slots that the rule names."""
        assert param.grad is not None
        slots = {n: state[n] for n in arguments(rule) if n in state.slots and n not in operands}
        return Update(rule, self.weight(param), param.grad, slots, operands, state.seed)

    @property
    def optim_steps(self) -> int:
        """The number of calls of `step` in this run, across resumes."""
        return max(group.get("optim_steps", 0) for group in self.param_groups)

    def name_of(self, param: Tensor) -> str | None:
        """The parameter's name, if the optimizer was given names."""
        return self._locate(param)[1]

    def is_frozen(self, param: Tensor) -> bool:
        """Whether the user has frozen a parameter, as opposed to the algorithm resting it."""
        return not param.requires_grad

    # The step

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._prepare()
            done = self.optim_steps
            if done == 0:
                self.init_optimizer_states()
            for group in self.param_groups:
                group["optim_steps"] = done + 1
            self.optimizer_step()
        return loss

    def _prepare(self) -> None:
        """Raise whatever can be raised, before any weight moves."""
        for index, group in enumerate(self.param_groups):
            options = repr([group.get(key) for key in self.defaults if key != "lr"])
            if self._options.get(index) != options:
                self.validate({**group, "lr": self.defaults.get("lr")})
                self._options[index] = options
                self._stale.update(group["params"])
            for param in group["params"]:
                if param.grad is not None:
                    self.check_gradient(param, group)
        for _ in self.loop_params():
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
        elif type(grad) is not Tensor and hasattr(grad, "device_mesh"):
            problem = "is a DTensor, and sharded parameters are not supported. Use DDP"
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

    # State

    def declare(
        self, param: Tensor, group: Group, shape: Shape | None = None
    ) -> dict[str, ResolvedSlot]:
        """Every slot that the parameter has under these options."""
        shape = tuple(param.shape if shape is None else shape)
        slots = {STEP: STEP_SLOT, KEY: KEY_SLOT, **self.slots_of(param, shape, group)}
        return {name: slot.resolve(shape, group["state_format"]) for name, slot in slots.items()}

    def state_of(self, param: Tensor, group: Group) -> State:
        """The typed view of a parameter's state, which is allocated on first use."""
        flat, view = self.state[param], self._views.get(param)
        if view is None or not view.is_view_of(flat, param) or param in self._stale:
            view = self._views[param] = self._bind(param, group, flat)
            self._stale.discard(param)
        return view

    def _bind(self, param: Tensor, group: Group, flat: dict[str, Any]) -> State:
        dispatch.check_backend(group["backend"], param.device)
        declared = self.declare(param, group)
        held = held_slots(flat, declared, tuple(param.shape))
        misfits = {key.partition("::")[0] for key in flat} & set(declared) - set(held)
        if misfits or (flat and self._state_shape(param) != param.shape):
            raise MismatchError(
                f"The state of {self.label(param)} was made for another shape or other options.",
                advice="No weight was changed. Call resilient_optim.rebind(optimizer, model).",
            )
        slots = {name: slot for name, (slot, _) in held.items()} | declared
        containers = {}
        for name, slot in slots.items():
            device = torch.device("cpu") if name in (STEP, KEY) else param.device
            if name in held:
                containers[name] = settled(held[name][1], slot, device)
            elif name == KEY:
                containers[name] = Dense.of(torch.tensor(self._key(param, group), device=device))
            else:
                weight = self.weight(param).decode() if slot.role is Role.WEIGHTS else None
                containers[name] = initial(slot, device, weight)
        for name, container in containers.items():
            place(flat, name, container)
        return State(flat, param, slots, containers)

    def _key(self, param: Tensor, group: Group) -> int:
        position, name = self._locate(param)
        return xxhash.xxh3_64_intdigest(f"{int(group['seed'])}/{name or position}".encode()) >> 1

    def _state_shape(self, param: Tensor) -> Shape:
        view = self._views.get(param)
        current = view is not None and view.flat is self.state.get(param)
        return tuple(view.shape if view is not None and current else param.shape)

    def describe(self, param: Tensor, group: Group) -> tuple[Shape, dict[str, SlotState]]:
        """The shape that a parameter's state was made for, and its slots. Changes nothing."""
        flat, shape = self.state.get(param, {}), self._state_shape(param)
        if not flat:
            return tuple(param.shape), {}
        view = self._views.get(param)
        held = held_slots(flat, view.slots, shape) if view is not None else {}
        held |= held_slots(flat, self.declare(param, group, shape), shape)
        rest = {key: value for key, value in flat.items() if key.partition("::")[0] not in held}
        slots = {name: holding(slot, container) for name, (slot, container) in held.items()}
        return shape, slots | stock.describe("", shape, group, rest, self.label(param))

    def refresh(self) -> None:
        """Take note of state or parameters that were put in from outside."""
        self._views.clear()
        self.forget_names()
        for group in self.param_groups:
            for param in group["params"]:
                if STEP in self.state.get(param, ()):
                    self.state_of(param, group)

    # Parameters and their names

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and isinstance(param_group.get("params"), nn.Module):
            param_group = {**param_group, "params": param_group["params"].named_parameters()}
        if isinstance(param_group, dict) and "params" in param_group:
            param_group = self._named_like_the_others(param_group)
            self.validate(self.defaults | param_group)
        super().add_param_group(param_group)
        self.param_groups[-1]["optim_steps"] = self.optim_steps

    def _named_like_the_others(self, group: Group) -> Group:
        """Torch wants names in all groups or in none."""
        members = group["params"]
        if isinstance(members, Tensor | set):
            members = [members] if isinstance(members, Tensor) else members
        if isinstance(members, set):
            raise InvalidArgumentError("Pass parameters as a list: a set has no fixed order.")
        members = list(members)
        params = [member[1] if isinstance(member, tuple) else member for member in members]
        if len(set(map(id, params))) < len(params):
            raise InvalidArgumentError("A group lists a parameter twice. List tied weights once.")
        names = [member[0] for member in members if isinstance(member, tuple)]
        names = names or list(group.get("param_names", ()))
        group = {k: v for k, v in group.items() if k != "param_names"} | {"params": params}
        first = self.param_groups[0] if self.param_groups else None
        if not (names if first is None else "param_names" in first):
            if first is not None and not any(other["params"] for other in self.param_groups):
                for other in self.param_groups * bool(names):
                    other["param_names"] = []
                return group | ({"param_names": names} if names else {})
            return group
        model = self._model() if self._model else None
        known = {param: name for name, param in model.named_parameters()} if model else {}
        names = names or [f"group{len(self.param_groups)}.{i}" for i in range(len(params))]
        return group | {
            "param_names": [known.get(p, n) for p, n in zip(params, names, strict=True)]
        }

    def forget_names(self) -> None:
        """Look names up anew, after the groups' parameters were changed from outside."""
        self._positions.clear()

    def _locate(self, param: Tensor) -> tuple[int, str | None]:
        if param not in self._positions:
            self._positions.clear()
            for group in self.param_groups:
                names = group.get("param_names") or ()
                for index, member in enumerate(group["params"]):
                    name = strip_wrappers(names[index]) if index < len(names) else None
                    self._positions[member] = len(self._positions), name
        return self._positions[param]

    def label(self, param: Tensor) -> str:
        """How a message refers to a parameter."""
        position, name = self._locate(param)
        return name or f"parameter {position} of shape {tuple(param.shape)}"

    # Copies and state dictionaries

    def _reset_caches(self) -> None:
        self._model: weakref.ref[nn.Module] | None = None
        self._views: dict[Tensor, State] = {}
        self._stale: set[Tensor] = set()
        self._options: dict[int, str] = {}
        self._positions: dict[Tensor, tuple[int, str | None]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {PARKING: parking_of(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._reset_caches()
        parking_of(self).watch(self)
        self.refresh()

    def state_dict(self) -> dict[str, Any]:
        """As torch's, with the declarations and shapes that loading by name needs."""
        return export_state_dict(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> Report:  # type: ignore[override]
        """Load by parameter name, whole or not at all. No state is cast to the weights' dtype."""
        return import_state_dict(self, state_dict)
