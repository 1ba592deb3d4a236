"""Convert saved state for another of our optimizers, without the model.

The class is built over meta tensors of the saved names and shapes, and declares its own slots.
"""

from __future__ import annotations

import inspect
import pkgutil
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from ...algos.base import CommonOptions, ResilientOptimizer
from ...declarations.registry import own_class, own_optimizers
from ...live.adapters.own import adopted, facts_of, family_of
from ...live.optimizer import LiveOptimizer
from ...migration.conversion import convert_param, why_not
from ...migration.groups import DECOUPLED, PROGRESS, with_one_spelling
from ...migration.masters.values import apart, remainder_in, without_remainder
from ...migration.merge.checks import settings
from ...migration.remap import in_other_coordinates
from ...schema.errors import InvalidArgumentError, MismatchError, NamingError
from ...schema.plain import simplify
from ...schema.slots import MASTER_BITS, ResolvedSlot
from ...schema.snapshot import Extra, Group, OptimizerState, ParamState, Snapshot
from ...tensors.portable import from_portable
from ...tensors.refs import torch_dtype

_RATES = ("lr", "initial_lr", "max_lr", "min_lr")
"""The keys of a group that a scheduler keeps rates in."""
_SCHEDULED = ("base_lrs", "_last_lr", "max_lrs", "min_lrs", "eta_min")


def optimizer_class(name: str | type[ResilientOptimizer]) -> type[ResilientOptimizer]:
    """One of our optimizers by name, in any case and with any dashes, or `module:Class`."""
    if isinstance(name, type) and issubclass(name, ResilientOptimizer):
        return name
    known = own_optimizers()
    wanted = str(name).lower().replace("-", "").replace("_", "")
    for candidate in known:
        if candidate.lower() == wanted:
            return own_class(candidate)
    try:
        kind = pkgutil.resolve_name(name) if isinstance(name, str) and ":" in name else None
    except (ImportError, AttributeError, ValueError) as error:
        raise InvalidArgumentError(f"{name!r} cannot be imported: {error}") from error
    if isinstance(kind, type) and issubclass(kind, ResilientOptimizer):
        return kind
    targets = [candidate for candidate in known if own_class(candidate).moments]
    raise InvalidArgumentError(
        f"There is no optimizer {name!r}. Choose from {', '.join(targets)}, or give your own "
        "ResilientOptimizer as module:Class."
    )


def retargeted(
    snapshot: Snapshot,
    kind: type[ResilientOptimizer],
    options: Mapping[str, Any],
    geometry: Callable[[], Mapping[str, int]],
) -> tuple[Snapshot, dict[str, int]]:
    """The converted snapshot, and for each remark on a slot, the number of tensors it is true of.

    `geometry` gives the model's width and head counts, for a class that cuts tensors by head.
    """
    _check_options(kind, options)
    result = replace(snapshot, optimizers={}, extras=dict(snapshot.extras), notes=[*snapshot.notes])
    groups = [group for state in snapshot.optimizers.values() for group in state.groups]
    if "n_heads" in _arguments(kind) and not any("n_heads" in group.options for group in groups):
        options = options if {"dim", "n_heads"} <= set(options) else {**geometry(), **options}
        if "n_heads" not in options:
            result.notes.append(
                f"No config was found, so {kind.__name__} assumes its default width and number of "
                "heads. Pass --model, or --set dim=D --set n_heads=H."
            )
    remarks = Counter[str]()
    for key, saved in snapshot.optimizers.items():
        conversion = _Conversion(adopted(kind, saved), kind, options, snapshot)
        result.optimizers[key] = conversion.convert(remarks)
        result.notes += conversion.notes()
        for name, extra in snapshot.extras.items():
            if extra.optimizer == key and conversion.factor != 1:
                result.extras[name] = _rescheduled(extra, conversion.factor)
                result.notes.append(f"The rates in {name!r} were scaled likewise.")
    return result, dict(remarks)


def _arguments(kind: type) -> dict[str, Any]:
    """The constructor's hyperparameters, with their defaults."""
    arguments = list(inspect.signature(kind).parameters.values())[1:]
    return {a.name: a.default for a in arguments if a.kind not in (a.VAR_KEYWORD, a.VAR_POSITIONAL)}


def _check_options(kind: type, options: Mapping[str, Any]) -> None:
    known = [*_arguments(kind), *CommonOptions.__annotations__]
    if unknown := [name for name in options if name not in known]:
        raise InvalidArgumentError(
            f"{kind.__name__} has no option {unknown[0]!r}. It has {', '.join(known)}."
        )


def _is_carried(state: ParamState, declared: Mapping[str, ResolvedSlot]) -> bool:
    common = declared.keys() & state.slots.keys()
    return not any(in_other_coordinates(state.slots[n].slot, declared[n]) for n in common)


def _declared(
    optimizer: Any, param: torch.Tensor, group: dict[str, Any], state: ParamState
) -> dict[str, ResolvedSlot]:
    """A switch that is left to the model, which is not at hand, is set to suit the state."""
    for key in (key for key in getattr(optimizer, "automatic", ()) if group[key] is None):
        for value in (False, True):
            if _is_carried(state, declared := optimizer.declare(param, group | {key: value})):
                return dict(declared)
    return dict(optimizer.declare(param, group))


class _Conversion:
    """The conversion of one saved optimizer."""

    def __init__(
        self,
        saved: OptimizerState,
        kind: type[ResilientOptimizer],
        options: Mapping[str, Any],
        snapshot: Snapshot,
    ) -> None:
        self.saved, self.kind, self.snapshot = saved, kind, snapshot
        self.family = family_of(kind)
        self.target = OptimizerState(kind.__name__, self.family, [], {}, facts=facts_of(kind))
        self._refuse()
        self.same_family = saved.family == self.family
        self.same_rule = self.same_family or all(
            (side.facts.moments, side.facts.scaling) == ((1, 2), "sqrt")
            for side in (saved, self.target)
        )
        self.arguments = _arguments(kind)
        # Under a one-cycle schedule the rate that was chosen is the peak, not the first.
        rates = (simplify(g.options.get(key)) for g in saved.groups for key in _RATES)
        self.old_rate = max((rate for rate in rates if isinstance(rate, float)), default=0.0)
        self.options = dict(options)
        default = self.arguments.get("lr")
        # Under another rule a rate means something else. The lower guess does less harm.
        slots = (held.slot for state in saved.params.values() for held in state.slots.values())
        rate = self.old_rate * min((slot.scale for slot in slots), default=1)
        guess = min(default, rate or default) if isinstance(default, float) else None
        self.rate = self.options.pop("lr", self.old_rate if self.same_rule else guess)
        if not isinstance(self.rate, int | float) or self.rate < 0:
            raise InvalidArgumentError(f"lr must be a number, 0 or more, not {self.rate!r}.")
        self.factor = self.rate / self.old_rate if self.old_rate else 1.0

    def _refuse(self) -> None:
        saved, source = self.saved, self.snapshot.source
        if reason := why_not(saved, self.target):
            raise MismatchError(
                f"{source} holds the state of {saved.name}, which cannot become "
                f"{self.kind.__name__}'s: {reason}. Start {self.kind.__name__} afresh."
            )
        by_name = self.kind.slots_of is not ResilientOptimizer.slots_of
        if not saved.named and by_name and saved.family != self.family:
            raise NamingError(
                self.snapshot.metadata.get("unnamed")
                or f"{source} has no parameter names, which {self.kind.__name__} goes by."
            )

    def _group(self, names: Iterable[str], options: dict[str, Any]) -> dict[str, Any]:
        """A saved group with the target's options and its base rate. `_scheduled` adds the rest."""
        saved = with_one_spelling(from_portable(options))
        if DECOUPLED in saved:
            saved["decouple"] = saved.pop(DECOUPLED)
        if "beta1" in saved and "beta2" in saved:
            saved["betas"] = saved["beta1"], saved["beta2"]
        carried = {*self.arguments, "seed", "use_muon"} if self.same_rule else {"weight_decay"}
        carried |= {"max_grad_norm", MASTER_BITS} | ({"decouple"} & self.arguments.keys())
        group = {k: v for k, v in saved.items() if k in carried and k != "lr"} | self.options
        if base := saved.get("initial_lr", saved.get("lr")):
            group["lr"] = float(base) * self.factor
        params = []
        for name in names:
            state = self.saved.params[name]
            dtype = torch_dtype(state.dtype if "float" in state.dtype else "float32")
            params.append((name, torch.empty(state.shape or (), dtype=dtype, device="meta")))
        return group | {"params": params}

    def _build(self, groups: list[Group]) -> LiveOptimizer:
        members = [self._group(group.params, group.options) for group in groups]
        rate = {"lr": self.rate} if "lr" in self.arguments and self.rate else {}
        # Groups hold what they inherit, but a constructor may insist on seeing it too.
        shared = {k: v for k, v in members[0].items() if k in self.arguments and k != "lr"}
        optimizer = self.kind(members, **shared | self.options | rate)
        return LiveOptimizer("", optimizer, None)

    def convert(self, remarks: Counter[str]) -> OptimizerState:
        saved = self.saved
        grouped = {name for group in saved.groups for name in group.params}
        parked = [name for name in saved.params if name not in grouped]
        extra_groups = [Group(parked, saved.groups[0].options)] if parked else []
        live = self._build([*saved.groups, *extra_groups])
        params = {}
        for name, state in saved.params.items():
            param, group = live.members[name]
            weight = self.snapshot.weights.get(name)
            declared = _declared(live.optimizer, param, group, state) if state.slots else {}
            (declared, wanted), held = apart(declared), remainder_in(state)
            state = without_remainder(state)
            if self.same_family and not _is_carried(state, declared):
                state = replace(state, slots={})
                remarks["all state reset, as the new options keep it in another basis"] += 1
            state, said = convert_param(
                state, saved, self.target, declared, weight.values if weight else None
            )
            if held and group.get(MASTER_BITS) and state.slots:
                held = held.resized((wanted or held).held.slot.storage)
                state = replace(state, slots=state.slots | {held.name: held.held})
            elif held:
                said.append("master weight dropped")
            params[name] = state
            remarks.update(said)
        groups = [
            Group(old.params, self._scheduled(new.options, old.options))
            for old, new in zip(saved.groups, live.outline().groups, strict=False)
        ]
        shared = saved.shared if self.same_family else {}
        result = replace(self.target, groups=groups, params=params, shared=shared)
        return replace(result, name=live.name, named=saved.named)

    def _scheduled(self, options: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
        """Put back the keys that schedulers and the user added to a group, and its progress."""
        rates = {
            key: value * self.factor
            for key in _RATES
            if (key == "lr" or ("initial_lr" in saved and key not in options))
            and isinstance(value := simplify(saved.get(key)), float)
        }
        kept = {key: saved[key] for key in ("name",) if key in saved and key not in options}
        counts = {key: saved.get(key, self.snapshot.step or 0) for key in PROGRESS}
        return options | rates | kept | counts

    def notes(self) -> list[str]:
        name, notes = self.kind.__name__, []
        if self.factor != 1:
            notes.append(f"The base learning rate was {self.old_rate:g}, and is now {self.rate:g}.")
        if not self.same_family:
            rest = "The other hyperparameters are kept where it has them"
            if not self.same_rule:
                rest = "The weight decay is kept, and the other hyperparameters are its defaults"
            notes.append(
                f"{name} takes other steps than {self.saved.name}, so the learning rate needs a "
                f"new look: --set lr=RATE changes it. {rest}."
            )
        groups = [settings(group, self.saved) for group in self.saved.groups]
        decoupled = {group.get(DECOUPLED) for group in groups if group.get("weight_decay")}
        maximises = any(group.get("maximize") for group in groups)
        carried = self.same_rule and "maximize" in self.arguments
        if maximises and "maximize" not in self.options and not carried:
            notes.append(f"{self.saved.name} maximised the loss, which {name} will not do.")
        if False in decoupled and "decouple" not in self.arguments:
            notes.append(
                f"{self.saved.name} added the weight decay to the gradient, which {name} will "
                "not do."
            )
        if None in decoupled and "decouple" in self.arguments.keys() - self.options.keys():
            notes.append(
                f"The file does not say whether weight decay was decoupled. {name} decouples it, "
                "unless you pass --set decouple=false."
            )
        return notes


def _rescheduled(extra: Extra, factor: float) -> Extra:
    """Scale the rates in a scheduler's state, which would otherwise restore the old ones."""

    def scale(value: Any, is_rate: bool = False) -> Any:
        if isinstance(value, dict):
            return type(value)({k: scale(v, k in _SCHEDULED) for k, v in value.items()})
        if isinstance(value, list):
            return [scale(member, is_rate) for member in value]
        return value * factor if is_rate and isinstance(value, float) else value

    return replace(extra, load=lambda: scale(extra.load()))
