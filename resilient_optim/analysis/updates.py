"""The step that saved state implies, and how much a conversion changes it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..containers.coding import decoded
from ..migration.masters.values import without_remainder
from ..migration.moments import bias_factor, floats, moment, scaled, with_clamped_momentum
from ..migration.remap import step_of, without_births
from ..schema.facts import Facts
from ..schema.plain import simplify
from ..schema.slots import Role
from ..schema.snapshot import OptimizerState, ParamState, Snapshot, TensorRef
from ..tensors.refs import row_chunks

EXACT_ELEMENTS = 1 << 22
"""Up to this many parameters, errors are measured on all of them; above, on a sample."""
_WINDOWS, _WINDOW_ELEMENTS = 16, 1 << 15


def options_by_name(optimizer: OptimizerState) -> dict[str, dict[str, Any]]:
    return {n: own for g in optimizer.groups for own in [simplify(g.options)] for n in g.params}


class ImpliedUpdate:
    """One parameter's next update, if the next gradient equals its current estimate.

    Weight decay and clipping are left out.
    """

    def __init__(self, state: ParamState, facts: Facts, options: Mapping[str, Any]) -> None:
        state, self._scaling = without_births(with_clamped_momentum(state)), facts.scaling
        powers = facts.moments or (1, 2)
        self.first, self.second = (moment(state, p) if p in powers else None for p in (1, 2))
        self.rates: TensorRef | None = None
        self._gain = 1.0
        for held in state.slots.values():
            slot = held.slot
            if state.shape is None or not slot.is_elementwise(state.shape):
                continue
            if slot.role is Role.RATE:
                self.rates = decoded(held)
            elif slot.role is Role.MAXIMUM and slot.power == 2:
                self.second = scaled(decoded(held), 1 / bias_factor(slot, step_of(state)))
            elif slot.role is Role.SUM and slot.power == 1 and powers == (1,):
                self._gain = bias_factor(slot, step_of(state))
        eps, lr = options.get("eps"), options.get("lr")
        self._eps = eps if isinstance(eps, float) and self.first else 0.0
        self.negligible = max(self._eps, 1e-18)
        """A momentum below this does no harm where its square has underflowed to zero."""
        self.lr = None
        """What `direction` is multiplied by, or None if the update's size does not follow."""
        if facts.moments and facts.scaling != "norm" and isinstance(lr, int | float):
            self.lr = 1.0 if self.rates else lr * self._gain

    @property
    def known(self) -> bool:
        return any((self.first, self.second))

    def read(self, rows: range | None) -> tuple[Tensor | None, Tensor | None]:
        first, second = (floats(ref, rows) if ref else None for ref in (self.first, self.second))
        return first, second

    def direction(self, rows: range | None, gradient: Tensor, second: Tensor | None) -> Tensor:
        """`gradient` is the first moment or, if there is none, a gradient of the usual size."""
        if second is not None:
            scale = second.pow(1 / 3 if self._scaling == "cbrt" else 0.5) + self._eps
            gradient = torch.where(gradient == 0, 0.0, gradient / scale)
        elif self._scaling == "sign":
            gradient = gradient.sign()
        return gradient * floats(self.rates, rows) if self.rates else gradient


def expected_gradient(first: Tensor | None, second: Tensor | None) -> Tensor:
    if first is not None:
        return first
    assert second is not None
    return second.sqrt()


@dataclass
class Distance:
    """A relative L2 distance, summed up in pieces. Entries that were not finite are left out."""

    difference: float = 0.0
    size: float = 0.0

    def add(self, before: Tensor, after: Tensor, weight: float = 1.0) -> None:
        finite = before.isfinite()
        before, after = (torch.where(finite, x, 0).abs().double() for x in (before, after - before))
        self.difference += weight * float(after.square().sum())
        self.size += weight * float(before.square().sum())

    @property
    def relative(self) -> float | None:
        """None if it is not a finite number."""
        if self.difference == 0:
            return 0.0
        ratio = self.difference / self.size if self.size else math.inf
        return math.sqrt(ratio) if math.isfinite(ratio) else None


def conversion_error(before: Snapshot, after: Snapshot) -> dict[str, Any]:
    """The relative L2 error of the next update and of each slot that changed its container.

    There is no `"update"` between optimizers whose steps cannot be compared.
    """
    pairs = [
        (key, name, state)
        for key, optimizer in before.optimizers.items()
        for name, state in optimizer.params.items()
        if state.slots and state.shape is not None and name in after.optimizers[key].params
    ]
    total = sum(math.prod(state.shape or ()) for _, _, state in pairs)
    options = [{k: options_by_name(o) for k, o in s.optimizers.items()} for s in (before, after)]
    update: Distance | None = None
    slots: dict[str, Distance] = {}
    start = 0
    for key, name, old in pairs:
        windows = list(_windows(old.shape or (), start, total))
        start += math.prod(old.shape or ())
        if not windows:
            continue
        new = after.optimizers[key].params[name]
        families = before.optimizers[key].family, after.optimizers[key].family
        if families[0] == families[1]:
            _add_slots(slots, old, new, windows)
        steps = [
            ImpliedUpdate(state, side.optimizers[key].facts, known[key].get(name, {}))
            for state, side, known in zip((old, new), (before, after), options, strict=True)
        ]
        alike = families[0] == families[1] or all(s.first and s.second for s in steps)
        if alike and all(step.known for step in steps):
            update = update or Distance()
            _add_update(update, steps[0], steps[1], windows)
    return ({"update": update.relative} if update else {}) | {
        "slots": {name: distance.relative for name, distance in slots.items()},
        "sampled": total > EXACT_ELEMENTS,
    }


Window = tuple[range | None, float]


def _windows(shape: tuple[int, ...], start: int, total: int) -> Iterator[Window]:
    """Runs of rows to measure, with their weights: evenly spaced over all the parameters."""
    if total <= EXACT_ELEMENTS:
        yield from ((rows, 1.0) for rows in row_chunks(shape))
        return
    width = math.prod(shape[1:])
    for number in range(_WINDOWS):
        offset = (2 * number + 1) * total // (2 * _WINDOWS) - start
        if shape and 0 <= offset < math.prod(shape):
            first = offset // width
            rows = range(first, min(shape[0], first + max(1, _WINDOW_ELEMENTS // width)))
            yield rows, 1 / (len(rows) * width)


def _add_slots(
    slots: dict[str, Distance], old: ParamState, new: ParamState, windows: list[Window]
) -> None:
    for name, held in without_remainder(old).slots.items():
        other = new.slots.get(name)
        if other is None or not held.slot.axes or not held.slot.is_elementwise(old.shape or ()):
            continue
        if other.slot.storage != held.slot.storage and other.slot.shape == held.slot.shape:
            before, after = decoded(held), decoded(other)
            for rows, weight in windows:
                distance = slots.setdefault(name, Distance())
                distance.add(floats(before, rows), floats(after, rows), weight)


def _add_update(
    distance: Distance, old: ImpliedUpdate, new: ImpliedUpdate, windows: list[Window]
) -> None:
    for rows, weight in windows:
        (first, second), (new_first, new_second) = old.read(rows), new.read(rows)
        gradient = expected_gradient(first, second)
        after = new.direction(rows, gradient if new_first is None else new_first, new_second)
        distance.add(old.direction(rows, gradient, second), after, weight)
