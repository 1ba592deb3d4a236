"""Statistics of every slot, gathered a few rows at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..containers.coding import decoded, open_container
from ..kernels.codecs import CODES
from ..migration.moments import floats
from ..migration.remap import step_of
from ..schema.slots import PLAIN, STEP, Role
from ..schema.snapshot import ParamState, SlotState, Snapshot, TensorRef, Weight
from ..serialization.progress import Advance, progress
from ..tensors.devices import host_by_default
from ..tensors.refs import ComputedRef, row_chunks
from .adapter_sizes import AdapterSizes
from .diagnosis import diagnose
from .summary import selects
from .updates import ImpliedUpdate, expected_gradient, options_by_name

_BOOKKEEPING = (Role.COUNTER, Role.KEY, Role.BIRTH, Role.REMAINDER)
_NEAR_BOUND = 1.05
"""A rate within this factor of a bound is at it: 8-bit codes do not hit a bound exactly."""


class Tally:
    """Counts, extremes and sums of the finite values among those that were added.

    Signs and the histogram of magnitudes take longer, and are counted only if it is `detailed`.
    """

    def __init__(self, *, detailed: bool = False) -> None:
        self._detailed = detailed
        self.count = self.nonfinite = self.zeros = self.negative = 0
        self.low, self.high, self.sum, self.squares = math.inf, -math.inf, 0.0, 0.0
        self._octaves = torch.zeros(256, dtype=torch.int64)

    def add(self, values: Tensor) -> None:
        values = (values.abs() if values.is_complex() else values).reshape(-1)
        self.count += len(values)
        if len(values) and not math.isfinite(values.sum()):
            finite = values.isfinite()
            self.nonfinite += len(values) - int(finite.sum())
            values = values[finite]
        if not len(values):
            return
        low, high = map(float, values.aminmax())
        self.low, self.high = min(self.low, low), max(self.high, high)
        wide = values.double()
        self.sum, self.squares = self.sum + float(wide.sum()), self.squares + float(wide @ wide)
        if not self._detailed:
            return
        self.zeros += len(values) - int(values.count_nonzero())
        self.negative += int((values < 0).count_nonzero()) if low < 0 else 0
        exponents = (values.float().contiguous().view(torch.int32) >> 23).bitwise_and_(255)
        self._octaves += torch.bincount(exponents, minlength=256)

    @property
    def rms(self) -> float | None:
        finite = self.count - self.nonfinite
        return _number(math.sqrt(self.squares / finite)) if finite else None

    def bulk(self) -> float | None:
        """A power of two that all but a hundredth of the nonzero magnitudes stay below."""
        counts = self._octaves[1:].cumsum(0)
        total = int(counts[-1])
        if total < 8:
            return None
        return 2.0 ** (int((counts < total - max(1, total // 100)).sum()) - 125)

    def to_json(self) -> dict[str, Any]:
        finite = self.count - self.nonfinite
        return {
            "count": self.count,
            "nonfinite": self.nonfinite,
            "zeros": self.zeros,
            "negative": self.negative,
            "min": _number(self.low),
            "max": _number(self.high),
            "mean": _number(self.sum / finite) if finite else None,
            "rms": self.rms,
            "bulk": self.bulk(),
        }


def _number(value: float) -> float | None:
    return value if math.isfinite(value) else None


@host_by_default()
def statistics(
    snapshot: Snapshot, param: str | None, base_sizes: dict[str, float]
) -> dict[str, Any]:
    """Those of each parameter with state and of each adapter, and the findings that follow."""
    adapters = AdapterSizes(snapshot, base_sizes)
    chosen = [
        (key, name, state)
        for key, optimizer in snapshot.optimizers.items()
        for name, state in optimizer.params.items()
        if state.slots and selects(param, name)
    ]
    options = {key: options_by_name(state) for key, state in snapshot.optimizers.items()}
    total = sum(4 * math.prod(state.shape or ()) for _, _, state in chosen)
    params: dict[str, Any] = {}
    with progress("Reading", total) as advance:
        for key, name, state in chosen:
            state = replace(state, slots={n: _read_once(s) for n, s in state.slots.items()})
            step = ImpliedUpdate(state, snapshot.optimizers[key].facts, options[key].get(name, {}))
            found = _param(state, step, snapshot.weights.get(name), advance)
            module = adapters.module_of(name)
            found["module"] = f"{key}.{module}" if name in params else module
            params[f"{name} ({key})" if name in params else name] = found
    return {"params": params, "adapters": adapters.to_json(param), "findings": diagnose(params)}


def _read_once(held: SlotState) -> SlotState:
    """Cache the last rows read, since the update and the slot's statistics read the same ones."""

    def remembering(ref: TensorRef) -> TensorRef:
        last: dict[range | None, Tensor] = {}

        def compute(rows: range | None) -> Tensor:
            if rows not in last:
                last.clear()
                last[rows] = ref.read(rows)
            return last[rows]

        return ComputedRef(ref.shape, ref.dtype, compute)

    return replace(held, parts={name: remembering(ref) for name, ref in held.parts.items()})


class _SlotTally(Tally):
    def __init__(self, held: SlotState) -> None:
        super().__init__(detailed=True)
        # State in a subspace is measured there: it is not a moment in the weights' coordinates.
        own_basis = held.slot.axes == "opaque" and "coefficients" in held.parts
        self.held, self.values = held, held.parts["coefficients"] if own_basis else decoded(held)
        self.saturated = 0
        self.at_bounds = [0, 0]

    def read(self, rows: range | None) -> None:
        slot, values = self.held.slot, floats(self.values, rows)
        self.add(values)
        if slot.role is Role.RATE and slot.bounds:
            self.at_bounds[0] += int((values <= slot.bounds[0] * _NEAR_BOUND).sum())
            self.at_bounds[1] += int((values >= slot.bounds[1] / _NEAR_BOUND).sum())
        elif slot.storage.is_coded:
            self._count_saturated(range(slot.shape[0]) if rows is None else rows)

    def _count_saturated(self, rows: range) -> None:
        """Codes at either end of their range. A row of one magnitude loses nothing."""
        storage, shape = self.held.slot.storage, self.held.slot.shape
        held = open_container(self.held, storage.bands(rows))
        code, columns = CODES[held.codec], math.prod(shape[1:])
        levels = code.unpacked(held.parts["codes"].flatten(1), storage.height * columns)
        if not levels.numel():
            return
        top = (1 << 8 // code.per_byte) - 2
        if signed := storage.option("code") == "signed":
            levels = levels & (top := top // 2)
        low = levels <= 2 - code.per_byte if signed else levels == 1  # of 8 levels, zero alone
        ends = low | (levels == top)
        by_row = (-1, columns) if len(shape) > 1 else ends.shape
        ends, levels = ends.reshape(by_row), levels.reshape(by_row)
        ends &= (levels.amin(1) != levels.amax(1))[:, None]
        first = rows.start % storage.height * columns
        self.saturated += int(ends.flatten()[first : first + len(rows) * columns].sum())

    def to_json(self) -> dict[str, Any]:
        slot = self.held.slot
        result = {"role": slot.role.value, "power": slot.power} | super().to_json()
        if slot.role is Role.RATE and slot.bounds:
            return result | {
                "at_lower_bound": self.at_bounds[0],
                "at_upper_bound": self.at_bounds[1],
            }
        return result | ({"saturated": self.saturated} if slot.storage.is_coded else {})


def _chunks(shape: tuple[int, ...], advance: Advance) -> Iterator[range | None]:
    for rows in row_chunks(shape):
        yield rows
        advance(4 * math.prod(shape if rows is None else (len(rows), *shape[1:])))


def _param(
    state: ParamState, step: ImpliedUpdate, weight: Weight | None, advance: Advance
) -> dict[str, Any]:
    shape = state.shape or ()
    slots = {
        name: _SlotTally(held)
        for name, held in state.slots.items()
        if held.slot.role not in _BOOKKEEPING and held.slot.storage != PLAIN
    }
    along = [tally for tally in slots.values() if tally.held.slot.is_elementwise(shape)]
    for tally in slots.values():
        for rows in () if tally in along else row_chunks(tally.values.shape):
            tally.read(rows)
    values = weight.values if weight and weight.shape == shape else None
    weights, updates, momenta, gradients, dead = Tally(), Tally(), Tally(), Tally(), 0
    for rows in _chunks(shape, advance):
        for tally in along:
            tally.read(rows)
        if values is not None:
            weights.add(floats(values, rows))
        if step.known:
            first, second = step.read(rows)
            updates.add(step.direction(rows, expected_gradient(first, second), second))
            if first is not None:
                momenta.add(first)
            if second is not None:
                gradients.add(second.sqrt())
            if first is not None and second is not None:
                dead += int(((second == 0) & (first.abs() > step.negligible)).sum())
    size = None if step.lr is None or updates.rms is None else step.lr * updates.rms
    normalised = updates.rms is not None and step.first and step.second and step.lr is not None
    found = {
        "step": step_of(state) if STEP in state.slots else None,
        "slots": {name: tally.to_json() for name, tally in slots.items()},
        "weight": {"count": weights.count, "nonfinite": weights.nonfinite, "rms": weights.rms},
        "gradient_rms": gradients.rms,
        "momentum_rms": momenta.rms,
        "count": math.prod(shape),
        "dead": dead,
        "update_rms": size,
        "update_to_weight": _number(size / weights.rms)
        if size is not None and weights.rms
        else None,
        "largest_update_in_rates": max(updates.high, -updates.low) if normalised else None,
    }
    reasons = _reasons(step, weight, size) if found["count"] else {}
    return found | {"unknown": {key: why for key, why in reasons.items() if found[key] is None}}


def _reasons(step: ImpliedUpdate, weight: Weight | None, size: float | None) -> dict[str, str]:
    """Why each column is empty, if it is. Weights that are all zero just have no ratio."""
    gradient = update = "the state is not finite"
    if not step.known:
        gradient = update = "the optimizer declares no moments of the gradient by element"
    else:
        if not step.second:
            gradient = "the optimizer keeps no second moment by element"
        if step.lr is None:
            update = "the size of this optimizer's step does not follow from its moments"
    reasons = {"gradient_rms": gradient, "update_rms": update}
    if size is None:
        reasons["update_to_weight"] = update
    elif not (weight and weight.values):
        quantised = weight and weight.parts
        reasons["update_to_weight"] = f"the weights are {'quantised' if quantised else 'not saved'}"
    return reasons
