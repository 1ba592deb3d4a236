"""`declare`, and the look-up of a declaration by class, by name or by family."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from ..schema.errors import InvalidArgumentError
from ..schema.facts import SCALINGS, UNDECLARED, Facts
from ..schema.slots import Shape, Slot
from .form import Form

Options = Mapping[str, Any]
SlotsOf = Callable[[Shape, Options], Mapping[str, Slot]]

_PACKAGE = __name__.partition(".")[0]
_SHIPPED = {
    "torch": "torch_optim",
    "transformers": "torch_optim",
    "bitsandbytes": "quantised",
    "torchao": "quantised",
    **dict.fromkeys(("prodigyopt", "schedulefree", "came_pytorch", "optimi"), "libraries"),
}
"""By package, the module that declares its classes."""


@dataclass(frozen=True)
class Declaration:
    name: str
    family: str
    slots_of: SlotsOf = lambda shape, group: {}
    facts: Facts = field(default_factory=Facts)
    form: Form = field(default_factory=Form)
    marks: frozenset[str] = frozenset()
    ndim: int | None = None

    def slots(self, shape: Shape, group: Options) -> dict[str, Slot]:
        try:
            slots = dict(self.slots_of(shape, group))
        except KeyError as error:
            raise InvalidArgumentError(
                f"The declaration of {self.name} needs the option {error}, which a group lacks."
            ) from error
        if wrong := [name for name, slot in slots.items() if not isinstance(slot, Slot)]:
            raise InvalidArgumentError(
                f"The declaration of {self.name} gives no resilient_optim.Slot for {wrong[0]!r}."
            )
        return slots


NOTHING = Declaration("an unknown optimizer", f"{UNDECLARED}unknown")
_DECLARED: dict[str, Declaration] = {}


def declare(
    cls: type | str,
    slots: Mapping[str, Slot] | SlotsOf | None = None,
    *,
    progress: Iterable[str] = (),
    per_group: Iterable[str] = (),
    counter: str = "",
    moments: Iterable[int] = (),
    scaling: str = "sqrt",
    derivable: bool = False,
    flat: Iterable[str] = (),
    train_mode: str = "",
    joint: bool = False,
    ndim: int | None = None,
    family: str | None = None,
    marks: Iterable[str] = (),
    form: Form | None = None,
) -> None:
    """Say what another library's optimizer keeps. A later call for the same class replaces this.

    Args:
        cls: the class, or its full name, such as `"prodigyopt.prodigy.Prodigy"`.
        slots: a `Slot` for each key of a parameter's state, or a function of the parameter's shape
            and its group that returns those. A key that is left out is saved, but cannot grow.
        progress: the group keys that `step` writes. They are loaded under either policy, and a
            new group takes them over from the others.
        per_group: as `progress`, but a new group starts these afresh.
        counter: the group key with the step count, if parameters keep none. It is `per_group`.
        moments: the powers of the gradient itself that slots average: `(1, 2)` for Adam. State
            converts to another optimizer's through these.
        scaling: what a step is divided by, for `--stats`: the `"sqrt"` or `"cbrt"` of the second
            moment, its own size (`"sign"`), or a `"norm"` or other factor that no slot holds.
        derivable: `slots` is all its state, which follows from the moments: others convert to it.
        flat: the slots that it keeps flattened. Declare those in the parameter's shape.
        train_mode: of a schedule-free optimizer, the group key that is true while the weights lie
            between their average and the `WEIGHTS` slot. Its `decay` is the average's share.
        joint: its state is of all parameters at once, and so depends on their order.
        ndim: it takes only parameters with this many axes.
        family: classes of one family keep the same slots, and resume from one another.
        marks: group keys that tell its `state_dict` from any other's, where the class is not met.
        form: for state in a library's own containers; see `declarations.form.Form`.
    """
    if not (isinstance(cls, str) and "." in cls) and not hasattr(cls, "__mro__"):
        raise InvalidArgumentError(f"declare takes a class or its full name, not {cls!r:.60}.")
    if hasattr(cls, "slots_of"):
        raise InvalidArgumentError(f"{cls} is a ResilientOptimizer, and declares itself.")
    if not (slots is None or callable(slots) or isinstance(slots, Mapping)):
        raise InvalidArgumentError("slots must be a dict of Slots, or a function that returns one.")
    if scaling not in SCALINGS:
        raise InvalidArgumentError(f"scaling must be one of {SCALINGS}, not {scaling!r}.")
    if not isinstance(moments, Iterable) or not (powers := {*moments}) <= {1, 2}:
        raise InvalidArgumentError(f"moments must be (1,), (2,) or (1, 2), not {moments!r}.")
    name = cls if isinstance(cls, str) else class_name(cls)
    own = (*_keys(per_group), *filter(None, [counter]))
    written = tuple(dict.fromkeys((*_keys(progress), *own, *filter(None, [train_mode]))))
    facts = Facts(
        moments=tuple(sorted(powers)),
        scaling=scaling,
        derivable=derivable and not written,
        progress=written,
        per_group=own,
        counter=counter,
        flat=_keys(flat),
        train_mode=train_mode,
        joint=joint,
    )
    by_name(name)  # so that a shipped declaration comes first, and is replaced
    _DECLARED[name] = Declaration(
        name,
        family or f"{name.partition('.')[0]}.{name.rpartition('.')[2]}",
        slots if callable(slots) else lambda shape, group: slots or {},
        facts,
        form or Form(),
        frozenset(_keys(marks)),
        ndim,
    )


def own_optimizers() -> list[str]:
    """The public names of our optimizers. The package imports one when it is asked for it."""
    homes = sys.modules[_PACKAGE]._MODULE_OF.items()
    return [name for name, home in homes if home.startswith("algos.") and home != "algos.base"]


def own_class(name: str) -> Any:
    return getattr(sys.modules[_PACKAGE], name)


def _keys(keys: Iterable[str]) -> tuple[str, ...]:
    return (keys,) if isinstance(keys, str) else tuple(keys)


def class_name(kind: type) -> str:
    if getattr(sys.modules.get("torch.optim"), kind.__name__, None) is kind:
        return f"torch.optim.{kind.__name__}"
    return f"{kind.__module__}.{kind.__qualname__}"


def by_name(name: str) -> Declaration | None:
    if module := _SHIPPED.get(name.partition(".")[0]):
        import_module(f".{module}", __package__)
    return _DECLARED.get(name)


def by_saved_name(name: str) -> Declaration | None:
    """As `by_name`, for a class that is not at hand and may be declared under a shorter path."""
    *modules, last = name.split(".")
    paths = (".".join([*modules[:length], last]) for length in range(1, len(modules) + 1))
    return next(filter(None, map(by_name, paths)), None)


def by_class(kind: type) -> Declaration | None:
    """A class's declaration, or else that of its nearest parent."""
    for parent in kind.__mro__:
        # A user may name a class by a package that exports it, as in `prodigyopt.Prodigy`.
        module, names = parent.__module__, [class_name(parent)]
        while module := module.rpartition(".")[0]:
            if getattr(sys.modules.get(module), "__dict__", {}).get(parent.__name__) is parent:
                names.insert(0, f"{module}.{parent.__name__}")
        if found := next(filter(None, map(by_name, names)), None):
            return found
    return None


def by_family(family: str) -> Declaration | None:
    by_name("torch")
    return next((known for known in _DECLARED.values() if known.family == family), None)


def by_marks(options: Iterable[str]) -> Declaration | None:
    """The declaration that has the most marks, of those whose marks are all among `options`."""
    for package in _SHIPPED:
        by_name(package)
    keys = set(options)
    fitting = (known for known in _DECLARED.values() if known.marks and known.marks <= keys)
    return max(fitting, key=lambda known: len(known.marks), default=None)
