"""Average checkpoints of one model. Each slot is combined according to its declared role."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from ...containers import container_type
from ...containers.coding import decoded, encoded
from ...schema.errors import InvalidArgumentError
from ...schema.slots import FP32, PLAIN, REMAINDERS, ResolvedSlot, Role
from ...schema.snapshot import OptimizerState, ParamState, SlotState, Snapshot, TensorRef, Weight
from ...schema.text import plural
from ...tensors.refs import ComputedRef, torch_dtype
from ..masters.values import remainders_of, split, with_master_weights
from ..matching.fingerprint import forms
from ..moments import bias_factor, floats, mapped, scaled, with_clamped_momentum
from ..precision import in_format
from ..remap import step_of, without_births
from .checks import mixed_optimizers, refuse, settings
from .union import same_weight

_UNCOMPARED = (Role.KEY, Role.BIRTH)


def average(
    snapshots: Sequence[Snapshot], weights: Sequence[float] | None = None, *, exact: bool = False
) -> Snapshot:
    """The weighted mean of the state and of the model. Its `notes` say what was decided.

    A slot stays in its container if all inputs share it, and is otherwise fp32, as with `exact`.

    Hyperparameters, extras and random generators come from the primary input: the one with the
    highest step, then the highest weight, then the first.
    """
    shares = _shares(weights, len(snapshots))
    inputs = [snapshot for snapshot, share in zip(snapshots, shares, strict=True) if share]
    snapshots = list(map(with_master_weights, snapshots))
    refuse(mixed_optimizers(snapshots), "Convert them to one optimizer first.")
    refuse(
        [problem for other in snapshots[1:] for problem in _differences(snapshots[0], other)],
        "An average needs the same parameters in each. Migrate them to one model first, or pass "
        "--mode union for different parameters.",
    )
    snapshots = [in_format(s, "fp32") for s in snapshots] if exact else snapshots
    ranked = sorted(
        (pair for pair in zip(snapshots, shares, strict=True) if pair[1]),
        key=lambda pair: (-(pair[0].step or 0), -pair[1]),
    )
    snapshots, shares = [snapshot for snapshot, _ in ranked], [share for _, share in ranked]
    primary, remarks = snapshots[0], Counter[str]()
    optimizers = {
        key: replace(
            state,
            params={
                name: _param([s.optimizers[key].params[name] for s in snapshots], shares, remarks)
                for name in state.params
            },
        )
        for key, state in primary.optimizers.items()
    }
    holders = [snapshot for snapshot in snapshots if snapshot.weights]
    model = {
        name: _weight(name, [s.weights[name] for s in snapshots], shares, remarks)
        for name in (primary.weights if len(holders) == len(ranked) else ())
    }
    _split_masters(inputs, optimizers.values(), model, remarks)
    notes = [f"In {plural(count, 'tensor')}, {remark}." for remark, count in remarks.items()]
    if 0 < len(holders) < len(ranked):
        notes.append("Not every input has the model's weights, so the result has none.")
    notes += _notes_on_primary(snapshots)
    return replace(primary, optimizers=optimizers, weights=model, metadata={}, notes=notes)


def _split_masters(
    inputs: Sequence[Snapshot],
    optimizers: Collection[OptimizerState],
    model: dict[str, Weight],
    remarks: Counter[str],
) -> None:
    """Give each mean of masters the inputs' dtype again, and the widest of their remainders."""
    found = [each for snapshot in inputs for each in remainders_of(snapshot).items()]
    for name, like in dict(sorted(found, key=lambda each: each[1].bits)).items():
        if name not in model or not model[name].parts:
            remarks[
                "the master weights cannot be averaged without the weights, and are dropped"
            ] += 1
        elif all(s.weights[name].dtype == REMAINDERS[like.name] for s in inputs):
            weight, remainder = split(model[name].parts[""], like)
            model[name] = replace(model[name], dtype=weight.dtype, parts={"": weight})
            for params in (held.params for held in optimizers if name in held.params):
                slots = params[name].slots | {like.name: remainder.held}
                params[name] = replace(params[name], slots=slots)


def _shares(weights: Sequence[float] | None, count: int) -> list[float]:
    weights = [1.0] * count if weights is None else list(weights)
    if len(weights) != count:
        raise InvalidArgumentError(
            f"There are {count} checkpoints, so give {count} weights, not {len(weights)}."
        )
    if not all(weight >= 0 for weight in weights) or not 0 < sum(weights) < float("inf"):
        raise InvalidArgumentError(
            f"The weights must be finite, 0 or more, and not all 0, but are {weights}."
        )
    return [weight / sum(weights) for weight in weights]


def _differences(one: Snapshot, other: Snapshot) -> Iterator[str]:
    def missing(what: str, left: set[str], right: set[str]) -> Iterator[str]:
        for name in sorted(left ^ right):
            yield f"{what}{name}  is only in {(one if name in left else other).source}"

    def unequal(name: str, left: object, right: object) -> str:
        return f"{name}  is {left} in {one.source}, {right} in {other.source}"

    yield from missing("the optimizer ", set(one.optimizers), set(other.optimizers))
    seen: set[str] = set()
    for key, state in one.optimizers.items():
        theirs = other.optimizers.get(key, state)
        if state.named != theirs.named:
            yield unequal(key, *("by name" if s.named else "by position" for s in (state, theirs)))
            continue
        seen |= {*state.params, *theirs.params}
        yield from missing("", set(state.params), set(theirs.params))
        for name, param in state.params.items():
            counterpart = theirs.params.get(name, param)
            if None not in (param.shape, counterpart.shape) and param.shape != counterpart.shape:
                yield unequal(name, param.shape, counterpart.shape)
            elif param.slots and counterpart.slots and _layout(param) != _layout(counterpart):
                yield unequal(f"the state of {name}", _layout(param), _layout(counterpart))
    if one.weights and other.weights:
        yield from missing("", set(one.weights) - seen, set(other.weights) - seen)
        for name in seen & (set(one.weights) ^ set(other.weights)):
            if all(_has(snapshot, name) for snapshot in (one, other)):
                yield from missing(
                    "the weight ", {name} & {*one.weights}, {name} & {*other.weights}
                )
        for name, weight in one.weights.items():
            if name not in seen and weight.shape != other.weights.get(name, weight).shape:
                yield unequal(name, weight.shape, other.weights[name].shape)
    scales = {(each.module, each.name): each.scale for each in other.adapters}
    for each in one.adapters:
        if (scale := scales.get((each.module, each.name), each.scale)) != each.scale:
            yield unequal(f"the scale of {each.module}", each.scale, scale)


def _has(snapshot: Snapshot, name: str) -> bool:
    return any(name in state.params for state in snapshot.optimizers.values())


def _layout(state: ParamState) -> dict[str, tuple[int, ...]]:
    slots = sorted(state.slots.items())
    return {name: held.slot.shape for name, held in slots if held.slot.role not in _UNCOMPARED}


def _param(
    states: Sequence[ParamState], shares: Sequence[float], remarks: Counter[str]
) -> ParamState:
    pairs = [(state, share) for state, share in zip(states, shares, strict=True) if state.slots]
    if 0 < len(pairs) < len(states):
        remarks["some inputs have no state yet, and the others were averaged"] += 1
    if len(pairs) < 2:
        return pairs[0][0] if pairs else states[0]
    pairs.sort(key=lambda pair: -step_of(pair[0]))
    if not all(_has_a_mean(held.slot) for held in pairs[0][0].slots.values()):
        remarks["the state has no mean, and is that of the input with the most steps"] += 1
        return pairs[0][0]
    states = [without_births(with_clamped_momentum(state)) for state, _ in pairs]
    total = sum(share for _, share in pairs)
    shares, steps = [share / total for _, share in pairs], list(map(step_of, states))
    slots = {
        name: held
        if held.slot.role in (Role.COUNTER, Role.KEY, Role.OTHER) or held.slot.storage == PLAIN
        else _slot([state.slots[name] for state in states], shares, steps)
        for name, held in states[0].slots.items()
    }
    return replace(states[0], slots=slots)


def _has_a_mean(slot: ResolvedSlot) -> bool:
    """False for a window of indices, or coefficients in a basis that each input chose itself."""
    if (slot.axes != "opaque" and math.prod(slot.shape) == 1) or slot.role is Role.BIRTH:
        return True
    if slot.role is Role.OTHER or slot.storage == PLAIN:
        return False
    return slot.axes != "opaque" or slot.storage.kind == "dense"


def _slot(helds: Sequence[SlotState], shares: Sequence[float], steps: Sequence[int]) -> SlotState:
    slot, refs = helds[0].slot, [decoded(held) for held in helds]
    if slot.role is Role.AVERAGE or slot.bias_corrected:
        # Correct each input's bias, and give the mean the bias of the merged step count.
        refs = [
            scaled(ref, bias_factor(slot, steps[0]) / bias_factor(held.slot, step))
            for ref, held, step in zip(refs, helds, steps, strict=True)
        ]
    if slot.role is Role.MAXIMUM:
        values = _folded(refs, lambda chunks: reduce(torch.maximum, chunks))
    elif slot.role is Role.SIGN:
        values = mapped(_majority, _mean(refs, shares), refs[0])
    else:
        values = _mean(refs, shares)
    mixed = any(held.slot.storage != slot.storage for held in helds)
    if not slot.pinned and (mixed or not container_type(slot.storage).rowwise):
        slot = replace(slot, storage=FP32)
    return encoded(slot, values)


def _majority(votes: Tensor, primary: Tensor) -> Tensor:
    return torch.where((votes - 0.5).abs() < 1e-6, primary > 0, votes > 0.5)


def _folded(
    refs: Sequence[TensorRef], fold: Callable[[Iterator[Tensor]], Tensor], dtype: str = "float32"
) -> TensorRef:
    """`fold` gets one input's rows at a time, so memory does not grow with their number."""

    def compute(rows: range | None) -> Tensor:
        return fold(floats(ref, rows) for ref in refs).to(torch_dtype(dtype))

    return ComputedRef(refs[0].shape, dtype, compute)


def _mean(
    refs: Sequence[TensorRef], shares: Sequence[float], dtype: str | None = None
) -> TensorRef:
    def fold(chunks: Iterator[Tensor]) -> Tensor:
        first = next(chunks)
        total, same = first * shares[0], torch.ones_like(first, dtype=torch.bool)
        for chunk, share in zip(chunks, shares[1:], strict=True):
            total.add_(chunk, alpha=share)
            same &= chunk == first
        return torch.where(same, first, total)  # a frozen weight must not move by a rounding

    wide = refs[0].dtype in ("float64", "complex64")
    return _folded(refs, fold, dtype or (refs[0].dtype if wide else "float32"))


def _weight(
    name: str, weights: Sequence[Weight], shares: Sequence[float], remarks: Counter[str]
) -> Weight:
    first = weights[0]
    if not all(weight.parts for weight in weights):
        if any(weight.parts for weight in weights):
            remarks["not every input has the weight's values, so the result has none"] += 1
        agreed = all(forms(weight) == forms(first) for weight in weights)
        return replace(first, parts={}, live=None, fingerprint=first.fingerprint if agreed else "")
    if any(set(weight.parts) != {""} for weight in weights):
        if not all(same_weight(first, weight) for weight in weights[1:]):
            refuse([f"{name}  is quantised, and differs"], "Save the weights unquantised.")
        return first
    refs = [weight.parts[""] for weight in weights]
    if not ("float" in refs[0].dtype or "complex" in refs[0].dtype):
        return first  # a count or a table of indices
    dtype = refs[0].dtype if all(ref.dtype == refs[0].dtype for ref in refs) else "float32"
    return replace(
        first, dtype=dtype, parts={"": _mean(refs, shares, dtype)}, fingerprint="", live=None
    )


def _notes_on_primary(snapshots: Sequence[Snapshot]) -> list[str]:
    primary = snapshots[0]

    def by_name(state: OptimizerState) -> dict[str, dict[str, object]]:
        return {
            name: own for g in state.groups for own in [settings(g, state)] for name in g.params
        }

    differing: set[str] = set()
    for key, state in primary.optimizers.items():
        ours = by_name(state)
        for other in snapshots[1:]:
            for name, theirs in by_name(other.optimizers[key]).items():
                differing |= {k for k, v in ours.get(name, {}).items() if theirs.get(k, v) != v}
    notes = [f"The step, the hyperparameters and any extras are those of {primary.source}."]
    if differing:
        notes.append(f"The inputs differ in {', '.join(sorted(differing))}.")
    if not all(state.named for state in primary.optimizers.values()):
        notes.append("The inputs have no parameter names, and were matched by position.")
    return notes
