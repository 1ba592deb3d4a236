"""`diff`: how two checkpoints differ in names, shapes, hyperparameters and values."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import torch

from ..containers.coding import decoded
from ..migration.masters.values import with_master_weights
from ..migration.merge.checks import settings
from ..migration.merge.union import same_weight
from ..migration.moments import floats
from ..schema.errors import InvalidArgumentError
from ..schema.plain import simplify
from ..schema.slots import PLAIN, Role
from ..schema.snapshot import OptimizerState, ParamState, SlotState, Snapshot, TensorRef, Weight
from ..schema.text import fold_names, plural, printable
from ..serialization.opening import open_snapshot, passing_over_damage
from ..serialization.progress import Advance, progress
from ..serialization.store import Location, StorageOptions
from ..tensors.devices import host_by_default
from ..tensors.refs import row_chunks
from .outcome import percent
from .reading import checked
from .summary import selects
from .updates import Distance

_TITLES = {
    "checkpoint": "Checkpoint",
    "only_in_a": "Only in A",
    "only_in_b": "Only in B",
    "shapes": "Shapes",
    "hyperparameters": "Hyperparameters",
    "slots": "Slots",
    "containers": "Containers",
    "values": "Values of the state",
    "weights": "Weights",
}
_SHOWN, _PLACES, _WIDTH, _LONGEST_PATH = 20, 6, 60, 200
_ABSENT = "(absent)"


@passing_over_damage
@host_by_default()
def diff(
    a: Location,
    b: Location,
    *,
    param: str | None = None,
    tolerance: float = 0.0,
    model: Any = None,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """The differences between any tools' checkpoints, as JSON data. `"same"` says there are none.

    Args:
        param: a glob that selects parameters.
        tolerance: the relative L2 distance up to which values count as equal. Above 0, containers
            are not compared either.
        model: a module, or the location of weights or a config, to name positional state.
    """
    if not 0 <= tolerance < math.inf:
        raise InvalidArgumentError(f"The tolerance must be 0 or more, not {tolerance}.")
    one, other = (checked(open_snapshot(url, storage_options, model=model)) for url in (a, b))
    params = [p for optimizer in one.optimizers.values() for p in optimizer.params.values()]
    size = sum(held.nbytes for state in params for held in state.slots.values())
    size += sum(ref.nbytes for weight in one.weights.values() for ref in weight.parts.values())
    with progress("Comparing", size) as advance:
        comparison = _Differences(param, tolerance, advance)
        comparison.snapshots(one, other)
    found = comparison.found
    notes = [s.metadata["unnamed"] for s in (one, other) if s.metadata.get("unnamed")]
    return {"a": one.source, "b": other.source, "same": not any(found.values()), **found} | {
        "notes": notes
    }


class _Differences:
    def __init__(self, glob: str | None, tolerance: float, advance: Advance) -> None:
        self.glob, self.tolerance, self.advance = glob, tolerance, advance
        self.found: dict[str, list[Any]] = {key: [] for key in _TITLES}

    def _differ(self, kind: str, name: str, a: Any, b: Any) -> bool:
        if a != b:
            self.found[kind].append({"name": name, "a": simplify(a), "b": simplify(b)})
        return a != b

    def snapshots(self, a: Snapshot, b: Snapshot) -> None:
        if _has_weights(a) and _has_weights(b):  # a remainder's distance would mean nothing
            a, b = with_master_weights(a), with_master_weights(b)
        self._differ("checkpoint", "step", a.step, b.step)
        names = [", ".join(state.name for state in s.optimizers.values()) for s in (a, b)]
        families = [sorted(state.family for state in s.optimizers.values()) for s in (a, b)]
        if families[0] != families[1] or not self.tolerance:
            self._differ("checkpoint", "optimizer", *names)
        self._differ("checkpoint", "weights saved", *map(_has_weights, (a, b)))
        self._extras(a, b)
        ours, theirs = self._params(a), self._params(b)
        weights = [
            {n: w for n, w in s.weights.items() if selects(self.glob, n)}
            if a.weights and b.weights
            else {}
            for s in (a, b)
        ]
        left, right = ours | weights[0], theirs | weights[1]
        # Some formats hold a tied weight once, and others under each of its names.
        tied = [{alias for w in side.values() for alias in w.aliases} for side in weights]
        self.found["only_in_a"] = [n for n in left if n not in right and n not in tied[1]]
        self.found["only_in_b"] = [n for n in right if n not in left and n not in tied[0]]
        self._hyperparameters(a, b)
        for name in filter(right.__contains__, left):
            shapes = left[name].shape, right[name].shape
            if None not in shapes and self._differ("shapes", name, *shapes):
                continue
            self._slots(
                name, *(side[name].slots if name in side else {} for side in (ours, theirs))
            )
            if name in weights[0] and name in weights[1]:
                self._weight(name, weights[0][name], weights[1][name])

    def _extras(self, a: Snapshot, b: Snapshot) -> None:
        self._differ("checkpoint", "extras", sorted(a.extras), sorted(b.extras))
        for name in filter(b.extras.__contains__, a.extras):
            one, other = (simplify(snapshot.extras[name].load()) for snapshot in (a, b))
            if isinstance(one, dict) and isinstance(other, dict):
                for key in one | other:
                    self._differ("checkpoint", f"{name}.{key}", one.get(key), other.get(key))
            else:
                self._differ("checkpoint", name, one, other)

    def _params(self, snapshot: Snapshot) -> dict[str, ParamState]:
        params: dict[str, ParamState] = {}
        for key, optimizer in snapshot.optimizers.items():
            for name, state in optimizer.params.items():
                if selects(self.glob, name):
                    params[f"{name} ({key})" if name in params else name] = state
        return params

    def _hyperparameters(self, a: Snapshot, b: Snapshot) -> None:
        """By parameter, so that regrouping alone is no difference."""
        ours, theirs = (dict(p for o in s.optimizers.values() for p in _options(o)) for s in (a, b))
        changes: dict[str, dict[str, Any]] = {}
        for name, options in ours.items():
            others = theirs.get(name, options) if selects(self.glob, name) else options
            for key in options | others:
                pair = {"name": key, "a": options.get(key), "b": others.get(key)}
                # Tools differ in which of their switched-off options they write down.
                if pair["a"] != pair["b"] and (pair["a"] or pair["b"]) and key != "seed":
                    changes.setdefault(repr(pair), pair | {"params": []})["params"].append(name)
        self.found["hyperparameters"] = list(changes.values())

    def _slots(self, name: str, a: dict[str, SlotState], b: dict[str, SlotState]) -> None:
        a, b = ({n: s for n, s in side.items() if s.slot.role is not Role.KEY} for side in (a, b))
        self._differ("slots", name, sorted(a.keys() - b.keys()), sorted(b.keys() - a.keys()))
        for key in filter(b.__contains__, a):
            one, other, where = a[key], b[key], f"{name}/{key}"
            if self._differ("shapes", where, one.slot.shape, other.slot.shape):
                continue
            if not one.slot.shape or PLAIN in (one.slot.storage, other.slot.storage):
                x, y = _plain(one), _plain(other)
                numbers = isinstance(x, float) and isinstance(y, float)
                if not (numbers and abs(x - y) <= self.tolerance * abs(x)):
                    self._differ("values", where, x, y)
                continue
            if not self.tolerance:
                self._differ("containers", where, one.slot.storage.label, other.slot.storage.label)
            self._values("values", where, decoded(one), decoded(other))
            self.advance(one.nbytes)

    def _weight(self, name: str, a: Weight, b: Weight) -> None:
        if not self.tolerance:
            self._differ("containers", name, a.dtype, b.dtype)
        if set(a.parts) == set(b.parts) == {""}:
            self._values("weights", name, a.parts[""], b.parts[""])
        elif not same_weight(a, b):
            self.found["weights"].append({"name": name, "relative": None, "largest": None})
        self.advance(sum(ref.nbytes for ref in a.parts.values()))

    def _values(self, kind: str, name: str, a: TensorRef, b: TensorRef) -> None:
        distance, largest = Distance(), 0.0
        for rows in row_chunks(a.shape):
            one, other = floats(a, rows), floats(b, rows)
            equal = (one == other) | (one.isnan() & other.isnan())
            gap = torch.where(equal, 0, (one - other).abs()).nan_to_num(math.inf, math.inf)
            largest = max(largest, float(gap.max()) if gap.numel() else 0.0)
            distance.add(one, other)
        relative = distance.relative if largest < math.inf else None
        if largest and (relative is None or not self.tolerance or relative > self.tolerance):
            bounded = largest if largest < math.inf else None
            self.found[kind].append({"name": name, "relative": relative, "largest": bounded})


def _has_weights(snapshot: Snapshot) -> bool:
    return any(weight.parts for weight in snapshot.weights.values())


def _options(optimizer: OptimizerState) -> Iterator[tuple[str, dict[str, Any]]]:
    for group in optimizer.groups:
        own = settings(group, optimizer)
        yield from ((name, own) for name in group.params)


def _plain(held: SlotState) -> Any:
    if held.slot.storage == PLAIN:
        return simplify(held.value)
    value: Any = decoded(held).read().tolist()
    whole = held.slot.role is Role.COUNTER and isinstance(value, float) and value.is_integer()
    return int(value) if whole else simplify(value)


def render_diff(result: dict[str, Any]) -> str:
    lines = [f"A  {result['a']}", f"B  {result['b']}"]
    for kind, title in _TITLES.items():
        entries = result[kind]
        if kind in ("values", "weights"):
            entries = sorted(entries, key=_largest_first)
        folded = fold_names(line for entry in entries for line in _words(entry))
        lines += ["", f"{title} ({len(entries):,})"] if entries else []
        width = max((len(printable(name)) for name, _, _ in folded[:_SHOWN]), default=0)
        lines += [f"  {printable(n):{width}}  {text}".rstrip() for n, _, text in folded[:_SHOWN]]
        if folded[_SHOWN:]:
            rest = sum(count for _, count, _ in folded[_SHOWN:])
            lines.append(f"  and {rest:,} more, which --json lists")
    lines += ["", "No differences."] if result["same"] else []
    return "\n".join(map(printable, lines + result["notes"]))


def _largest_first(entry: dict[str, Any]) -> float:
    relative = entry.get("relative", 0.0)
    return -math.inf if relative is None else -relative


def _words(entry: Any) -> Iterator[tuple[str, str]]:
    if isinstance(entry, str):
        yield entry, ""
    elif "a" in entry:
        extent = f" ({plural(len(entry['params']), 'tensor')})" if "params" in entry else ""
        places = _places(entry["name"], entry["a"], entry["b"])
        yield from ((name, text + extent) for name, text in islice(places, _PLACES))
        if rest := sum(1 for _ in places):
            yield entry["name"], f"differs in {plural(rest, 'more place')}"
    elif entry["largest"] is None:
        yield entry["name"], "differs"
    else:
        yield entry["name"], f"{percent(entry['relative'])} in L2, at most {entry['largest']:.3g}"


def _places(name: str, a: Any, b: Any) -> Iterator[tuple[str, str]]:
    """Where two values differ. Long ones are taken apart, also if they are JSON in a string."""
    texts = (str(a), str(b)) if str(a) != str(b) else (repr(a), repr(b))
    inner: list[tuple[str, Any, Any]] = []
    if max(map(len, texts)) > _WIDTH and len(name) < _LONGEST_PATH:
        with suppress(TypeError, ValueError, RecursionError):
            a, b = json.loads(a), json.loads(b)
        if isinstance(a, dict) and isinstance(b, dict):
            inner = [(f".{key}", a.get(key, _ABSENT), b.get(key, _ABSENT)) for key in a | b]
        elif isinstance(a, list) and isinstance(b, list):
            inner = [(f"[{at}]", *pair) for at, pair in enumerate(zip(a, b, strict=False))]
            inner.insert(0, (" (length)", len(a), len(b)))
    # As text too, since NaN is not equal to itself.
    if differing := [(where, x, y) for where, x, y in inner if x != y and repr(x) != repr(y)]:
        for where, x, y in differing:
            yield from _places(name + where, x, y)
        return
    pairs = enumerate(zip(*texts, strict=False))
    at = next((at for at, (x, y) in pairs if x != y), min(map(len, texts)))
    start = at - _WIDTH // 3 if at >= _WIDTH - 10 and max(map(len, texts)) > _WIDTH else 0
    left, right = (
        "..." * bool(start) + text[start : start + _WIDTH] + "..." * (len(text) > start + _WIDTH)
        for text in texts
    )
    yield name, f"{left} -> {right}" + f" (from character {at + 1:,})" * bool(start)
