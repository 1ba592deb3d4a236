"""`TrainingState`: the live optimizers, model and extras that a checkpoint covers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..migration.optimizer_plan import Target
from ..migration.remap import step_of
from ..schema.errors import InvalidArgumentError
from ..schema.snapshot import SOLE, Extra, OptimizerState, Snapshot, Weight
from ..tensors.portable import to_portable
from .adapted import live_adapters, live_configs
from .adapters import choosing
from .adapters.base import Adapter
from .adapters.choosing import adapt, unwrap
from .configs import live_models
from .extras import Generators, accessor, optimizer_of
from .flattened import refuse_emptied, refuse_flattened
from .model import LiveModel, Model, as_module, describe_weight
from .optimizer import LiveOptimizer
from .renames import load_renames

Optimizers = Optimizer | Mapping[str, Optimizer]
PARTITIONED = "partitioned"
"""In a captured snapshot's metadata: the optimizers of which it has only this rank's state."""


def by_key(optimizer: Optimizers) -> dict[str, Optimizer]:
    if not isinstance(optimizer, Mapping):
        return {SOLE: optimizer}
    if not optimizer or not all(isinstance(key, str) for key in optimizer):
        raise InvalidArgumentError(
            "A dict of optimizers needs at least one, and names as its keys."
        )
    return dict(optimizer)


class TrainingState:
    """The optimizers by key, the model and the extras, as given to `save` or `load`."""

    def __init__(
        self,
        optimizer: Optimizers,
        model: Model | None = None,
        extras: Mapping[str, Any] | None = None,
        adapt: Callable[[Any], Adapter] = adapt,
    ) -> None:
        self.module = None if model is None else as_module(model)
        refuse_flattened(() if self.module is None else self.module.named_parameters())
        self.model = None if self.module is None else LiveModel(self.module)
        for each in by_key(optimizer).values() if adapt is choosing.adapt else ():
            refuse_emptied(unwrap(each))
        self.optimizers = {
            k: LiveOptimizer(k, o, self.model, adapt) for k, o in by_key(optimizer).items()
        }
        self.extras = {} if extras is None else extras
        if not isinstance(self.extras, Mapping) or not all(isinstance(k, str) for k in self.extras):
            raise InvalidArgumentError("extras must be a dict by name: {'scheduler': scheduler}.")
        self.generators = Generators(tensor.device for tensor in self.tensors().values())
        self.fingerprints: dict[str, str] = {}
        """The fingerprints of sharded weights, which the ranks compute together."""
        self.whole_model: dict[str, Weight] = {}
        """The tensors of all ranks, where these hold different parts of a model."""

    def tensors(self) -> dict[str, Tensor]:
        """The parameters and buffers, by name."""
        members = {n: p for live in self.optimizers.values() for n, (p, _) in live.members.items()}
        return members | (self.model.tensors if self.model else {})

    def scheduled(self, item: Any) -> str | None:
        """The key of the optimizer that an extra schedules, if it is a scheduler."""
        optimizer = unwrap(optimizer_of(item))
        return next((k for k, live in self.optimizers.items() if live.optimizer is optimizer), None)

    def _snapshot(self, optimizers: dict[str, OptimizerState], *, values: bool) -> Snapshot:
        weights = self.model.weights(values=values) if self.model else {}
        for live in self.optimizers.values():
            for name, (param, _) in live.members.items():
                if name not in weights:
                    weights[name] = describe_weight(
                        name,
                        param,
                        values=values and self.model is not None,
                        frozen=live.is_frozen(param),
                    )
        for name, fingerprint in self.fingerprints.items():
            weights[name].fingerprint = fingerprint
        snapshot = Snapshot(optimizers, weights=weights)
        if self.model:
            snapshot.adapters = live_adapters(self.model, weights)
            snapshot.adapter_configs = live_configs(self.model)
        return snapshot

    def target(self, *, weights: bool = False) -> Target:
        """The names, shapes and options to load into."""
        outlines = {key: live.outline() for key, live in self.optimizers.items()}
        return Target(
            self._snapshot(outlines, values=weights),
            receivers=self.optimizers,
            whole_model=self.whole_model,
            has_model=self.model is not None,
            renames=None if self.module is None else partial(load_renames, self.module),
        )

    def capture_optimizers(self, *, weights: bool = False) -> Snapshot:
        states: dict[str, OptimizerState] = {
            k: live.capture() for k, live in self.optimizers.items()
        }
        counts = [g.options.get("optim_steps") for state in states.values() for g in state.groups]
        step = max((count for count in counts if count is not None), default=None)
        return replace(self._snapshot(states, values=weights), step=step)

    def capture(self, *, step: int | None = None, weights: bool = True) -> Snapshot:
        """Everything to save, by reference. No tensor is copied and nothing is changed."""
        snapshot = self.capture_optimizers(weights=weights)
        if step is not None:
            snapshot.step = step
        elif snapshot.step is None:
            params = (p for state in snapshot.optimizers.values() for p in state.params.values())
            snapshot.step = max(map(step_of, params), default=0)
        if keys := [key for key, live in self.optimizers.items() if live.adapter.is_partial]:
            snapshot.metadata[PARTITIONED] = keys
        snapshot.models = live_models(self.model) if self.model else {}
        generators = self.generators.state_dict()
        try:
            for name, item in self.extras.items():
                snapshot.extras[name] = _extra(item, f"extras[{name!r}]", self.scheduled(item))
        finally:
            if self.extras:  # a data loader's state_dict() may draw a random seed
                self.generators.load_state_dict(generators)
        snapshot.runtime["rng"] = _extra(self.generators, "The random generators")
        if weights and self.model and self.model.stateful:
            states = {name: m.state_dict() for name, m in self.model.module_states().items()}
            snapshot.runtime["modules"] = _extra(states, "The state of the module ")
        return snapshot


def _extra(item: Any, where: str, optimizer: str | None = None) -> Extra:
    access = accessor(item)
    value = to_portable(access.get() if access else item, where)
    return Extra(type(item).__name__, lambda: value, access is not None, optimizer)
