"""The groups of an optimizer with no declaration, and of those inside it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...declarations.registry import by_class
from ...migration.groups import OptionKinds
from ...schema.errors import UnstorableValueError
from . import exported
from .base import STRUCTURE, Adapter, ParamGroup, set_options
from .code import arguments_of, writes_of, written_nearby


class Nest(Adapter):
    """`layers` are the optimizer and those inside it. `core` is the adapter of the innermost one,
    if there is only one such and it is declared. `until` is the declared class of that.
    """

    def __init__(
        self, layers: Sequence[Any], main: Any, core: Adapter | None, until: type | None
    ) -> None:
        super().__init__(layers[0])
        self.layers, self.main, self.core, self._until = layers, main, core, until
        self.labels = {id(layer): "" if layer is main else type(layer).__name__ for layer in layers}
        others = (layer for layer in layers if layer is not main)
        self._declarations = {id(each): d for each in others if (d := by_class(type(each)))}
        self._groups: dict[int, dict[Tensor, ParamGroup]] = {}
        self._index_groups()

    def _known(self, layer: Any) -> type | None:
        """The class of a layer's, if any, whose state a declaration accounts for."""
        return self._until if layer is self.main else None

    def _index_groups(self) -> None:
        for layer in self.layers:
            self._groups[id(layer)] = {p: g for g in layer.param_groups for p in g["params"]}

    def _holders(self, param: Tensor) -> list[Any]:
        return [layer for layer in self.layers if param in self._groups[id(layer)]]

    def _group_in(self, layer: Any, param: Tensor) -> ParamGroup:
        return self._groups[id(layer)][param]

    def _sort_options(self) -> tuple[list[str], OptionKinds]:
        """A key that the code writes is progress, unless the constructor takes it."""
        writes = [writes_of(type(layer), self._known(layer)) for layer in self.layers]
        arguments = frozenset().union(*(arguments_of(type(layer)) for layer in self.layers))
        written = {key for each in writes for key in each.keys}
        mentioned = {key for each in writes for key in each.mentioned}
        held = (item for group in self.groups for item in self.options(group).items())
        changing = {key for key, value in held if isinstance(value, Tensor | list | dict)}
        progress = (written | (changing & mentioned & self._from_code())) - arguments - {"params"}
        nearby = {
            k for layer in self.layers for k in written_nearby(type(layer), self._known(layer))
        }
        nearby -= {
            *arguments,
            *getattr(self.main, "defaults", ()),
            *progress,
            *STRUCTURE,
            "initial_lr",
        }
        present = {key for group in self.groups for key in group}
        progress |= nearby - present
        progress |= {key for each in self._declarations.values() for key in each.facts.progress}
        prefixes = [f"{label}/" for label in self._twin_labels()]
        kinds = OptionKinds(
            arguments,
            fixed=self.core.kinds.fixed if self.core else frozenset(),
            written=frozenset(written & arguments | nearby & present),
            mentioned=frozenset(mentioned) if any(each.mentioned for each in writes) else None,
            own_form=self.core is None and exported.has_own_form(self.optimizer),
        )
        return sorted(prefix + key for prefix in ("", *prefixes) for key in progress), kinds

    def _from_code(self) -> set[str]:
        """The group keys that no user put there: those that all groups have."""
        return set.intersection(*(set(group) for group in self.groups)) if self.groups else set()

    # Groups. An inner optimizer may have dicts of its own for them: their twins.

    def _twins(self, group: ParamGroup) -> Iterator[tuple[str, ParamGroup]]:
        outer, members = set(map(id, self.groups)), set(map(id, group["params"]))
        for layer in self.layers[1:]:
            for twin in layer.param_groups:
                if id(twin) not in outer and not members.isdisjoint(map(id, twin["params"])):
                    yield type(layer).__name__, twin

    def _twin_labels(self) -> set[str]:
        return {label for group in self.groups for label, _ in self._twins(group)}

    def _options_of(self, group: ParamGroup) -> dict[str, Any]:
        options = self.core.options(group) if self.core else Adapter.options(self, group)
        return {key: value for key, value in options.items() if not self._is_cache(value)}

    def _is_cache(self, value: Any) -> bool:
        """Whether a value in a group is code, or points at parameters. It stays the live one."""
        if isinstance(value, dict):
            return any(map(self._is_cache, (*value, *value.values())))
        if isinstance(value, list | tuple | set):
            return any(map(self._is_cache, value))
        return isinstance(value, torch.nn.Parameter) or callable(value)

    def options(self, group: ParamGroup) -> dict[str, Any]:
        options = self._options_of(group)
        for label, twin in self._twins(group):
            for key, value in self._options_of(twin).items():
                if repr(options.setdefault(f"{label}/{key}", value)) != repr(value):
                    raise UnstorableValueError(
                        f"One group of {self.name} spans several of {label}'s, which differ in "
                        f"{key!r}. Pass the inner optimizers instead, in a dict."
                    )
        return options

    def set_options(self, updates: list[dict[str, Any]]) -> None:
        targets = []
        for group, own in zip(self.groups, updates, strict=True):
            targets.append((group, {key: value for key, value in own.items() if "/" not in key}))
            for label, twin in self._twins(group):
                theirs = (k for k in own if k.startswith(f"{label}/"))
                targets.append((twin, {key.partition("/")[2]: own[key] for key in theirs}))
        set_options(targets)

    def forget(self, group: ParamGroup, key: str) -> None:
        for each in (group, *(twin for _, twin in self._twins(group))):
            super().forget(each, key)

    def can_regroup(self) -> bool:
        return not self._twin_labels() and len(self.facts.wrappers) == len(self.layers) - 1

    def regrouped(self) -> None:
        self._index_groups()
        if self.core:
            self.core.regrouped()
