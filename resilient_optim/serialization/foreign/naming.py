"""Name state that was saved by position, from the files, the given model and live optimizers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from ...algos.state_dicts.parsed import ParsedGroup, ParsedOptimizer
from ...live.model import as_module
from ...schema.errors import NamingError
from ...schema.snapshot import Snapshot, Weight
from ...schema.text import printable
from . import positions
from .models import adapters, weights
from .models.model_info import ModelInfo, of_module, with_structure
from .models.ordering import Order
from .positions import AmbiguousNamesError, NamingEvidence

_ADVICE = (
    "Pass model= the live module, frozen as it was in training; or give --model the model's folder "
    "with its config.json, or a JSON file that lists the names of each group in the saved order. "
    "If the file holds several models, names start with their key, as in student.head.weight: "
    "pass nn.ModuleDict({key: model})."
)


def given_model_info(
    model: Any, live: Snapshot | None, storage_options: dict[str, Any] | None
) -> ModelInfo | None:
    """What the `model` argument tells, or else the live model."""
    if isinstance(model, nn.Module | Mapping):
        return of_module(as_module(model), "the live model")
    if model is not None:
        return weights.of_location(model, storage_options)
    if live is None or not live.weights:
        return None
    known = {name: replace(weight, parts={}) for name, weight in live.weights.items()}
    return ModelInfo("the live model", known, [[n for n, w in known.items() if not w.buffer]])


def combined(own: ModelInfo | None, given: ModelInfo | None) -> ModelInfo | None:
    """The files' own information on the model, with its gaps filled from the given model."""
    if own is None or given is None:
        return own
    if adapters.is_adapted(own) and not adapters.is_adapted(given):
        own = adapters.over_base(own, given)
    else:
        own = with_structure(own, given.aligned(own))
    return own if given.listed is None else replace(own, listed=given.listed, source=given.source)


def give_names(
    optimizers: dict[str, ParsedOptimizer],
    own: ModelInfo | None,
    given: ModelInfo | None,
    live: Snapshot | None,
    trainer: bool,
) -> str | None:
    """Name every parameter that can be named. Returns the explanation if some cannot."""
    infos = [info for info in (own, given, of_optimizers(live)) if info is not None]
    lives = [o for o in live.optimizers.values() if o.named] if live else []

    def settle(members: list[ParsedOptimizer]) -> None:
        groups = [group for saved in members for group in saved.groups]
        info = _first_that_fits(infos, groups)
        evidence = NamingEvidence(info, given and given.aligned(info), lives, trainer)
        answer, basis = positions.resolve_names(groups, evidence)
        for group, names in zip(groups, answer, strict=True):
            for entry, name in zip(group.entries, names, strict=True):
                entry.name = name
        members[0].notes.append(f"The state has no names of its own. They are from {basis}.")

    positional = [saved for saved in optimizers.values() if not saved.named]
    failure = None
    attempts = [[saved] for saved in positional]
    if len(positional) > 1:  # together, each optimizer rules out the parameters of the others
        attempts.insert(0, positional)
    for members in attempts:
        try:
            if not members[0].named:
                settle(members)
        except AmbiguousNamesError as error:
            failure = str(error) if len(members) == 1 else None
    names = [entry.name for saved in positional if saved.named for entry in saved.entries]
    if len(set(names)) < len(names):
        failure = "Two of its optimizers fit the same parameters: pass the file of one."
        for saved in positional:
            saved.notes.pop()
            for entry in saved.entries:
                entry.name = None
    if failure is None:
        return None
    if given is not None and given.listed is not None and not given.weights:
        raise NamingError(
            f"The names in {given.source} do not fit the state in {positional[0].source}.",
            [failure],
            "Nothing was changed. List each group's names once, in the saved order.",
        )
    gaps = [gap for info in infos for gap in info.gaps]
    headline = f"The state in {positional[0].source} has positions but no names."
    return printable(" ".join([headline, failure, *dict.fromkeys(gaps), _ADVICE]))


def _first_that_fits(infos: list[ModelInfo], groups: list[ParsedGroup]) -> ModelInfo:
    """The most trusted description of the model that has the shapes of the state."""
    for info in infos:
        if (info.listed is not None and not info.weights) or positions.could_hold(info, groups):
            return info
    if sources := [info.source for info in infos if info.weights]:
        raise AmbiguousNamesError(f"Its shapes are not those of {' or '.join(sources)}.")
    raise AmbiguousNamesError("No weights or config lie beside it.")


def of_optimizers(live: Snapshot | None) -> ModelInfo | None:
    """What live optimizers tell of the model: some parameters, and with one group their order."""
    named = [o for o in live.optimizers.values() if o.named] if live else []
    known = {
        name: Weight(state.shape, state.dtype, frozen=state.frozen)
        for optimizer in named
        for name, state in optimizer.params.items()
        if state.shape is not None
    }
    groups = [group.params for optimizer in named for group in optimizer.groups]
    orders = groups if len(groups) == 1 and Order([]).allows(groups[0]) else []
    return ModelInfo("the live optimizer", known, orders) if known else None
