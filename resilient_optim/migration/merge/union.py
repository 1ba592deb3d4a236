"""Join checkpoints of different parameters: adapters, or the stages of a pipeline."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from ...adapters import finding
from ...schema.adapters import AdaptedWeight
from ...schema.errors import InvalidArgumentError, NamingError
from ...schema.plain import simplify
from ...schema.snapshot import Group, OptimizerState, Snapshot, TensorRef, Weight
from ...schema.text import plural
from ...tensors.refs import row_chunks
from ..groups import PROGRESS
from ..matching.fingerprint import forms
from ..remap import step_of
from .checks import mixed_optimizers, refuse, settings

CONFLICT_RULES = ("error", "first", "last", "newest")


def union(
    snapshots: Sequence[Snapshot], prefixes: Sequence[str] | None = None, conflicts: str = "error"
) -> Snapshot:
    """Every parameter of every input. Its `notes` say what was decided.

    A name that one input trained and the others only held is no conflict, and neither are equal
    weights that nobody trained. The input that wins a name gives its state and its weight.
    """
    if conflicts not in CONFLICT_RULES:
        raise InvalidArgumentError(f"conflicts must be one of {CONFLICT_RULES}, not {conflicts!r}.")
    if prefixes is not None and len(prefixes) != len(snapshots):
        raise InvalidArgumentError(
            f"There are {len(snapshots)} checkpoints, so give {len(snapshots)} prefixes, not "
            f"{len(prefixes)}. A prefix may be empty."
        )
    for snapshot in snapshots:
        if not all(state.named for state in snapshot.optimizers.values()):
            unnamed = f"{snapshot.source} has no parameter names, which a union needs."
            raise NamingError(snapshot.metadata.get("unnamed") or unnamed)
    refuse(mixed_optimizers(snapshots), "Convert them to one optimizer first.")
    if prefixes is not None:
        snapshots = [_prefixed(*pair) for pair in zip(snapshots, prefixes, strict=True)]
    owners, notes = _owners(snapshots, conflicts)

    result = replace(snapshots[0], optimizers={}, weights={}, metadata={}, notes=notes)
    for index, snapshot in enumerate(snapshots):
        won = {name for name, owner in owners.items() if owner == index}
        for key, state in snapshot.optimizers.items():
            _add(result.optimizers, key, state, won)
        for name, weight in snapshot.weights.items():
            known = result.weights.get(name)
            if name in won or known is None or (owners[name] < index and _fills(known, weight)):
                result.weights[name] = weight
    result.adapters = list(_adapters(snapshots, owners))
    result.adapter_configs = {k: v for s in snapshots[::-1] for k, v in s.adapter_configs.items()}
    result.models = {k: v for snapshot in snapshots[::-1] for k, v in snapshot.models.items()}
    _merge_progress(result, snapshots)
    return result


def _adapters(snapshots: Sequence[Snapshot], owners: dict[str, int]) -> Iterator[AdaptedWeight]:
    """Each input's record of the adapters whose tensors it won. None, unless all have a record."""
    if all(snapshot.adapters or not any(finding.group(snapshot.weights)) for snapshot in snapshots):
        for index, snapshot in enumerate(snapshots):
            for each in snapshot.adapters:
                if owners[min(each.tensors.values())] == index:
                    yield each


def _fills(known: Weight, weight: Weight) -> bool:
    """Whether `weight` has the values of a frozen tensor that `known` was saved without."""
    return known.frozen and not known.parts and forms(known) == forms(weight)


def _prefixed(snapshot: Snapshot, prefix: str) -> Snapshot:
    optimizers = {
        key: replace(
            state,
            groups=[Group([prefix + name for name in g.params], g.options) for g in state.groups],
            params={prefix + name: param for name, param in state.params.items()},
        )
        for key, state in snapshot.optimizers.items()
    }
    weights = {
        prefix + name: replace(weight, aliases=tuple(prefix + alias for alias in weight.aliases))
        for name, weight in snapshot.weights.items()
    }
    return replace(
        snapshot,
        optimizers=optimizers,
        weights=weights,
        adapters=[each.renamed(lambda name: prefix + name) for each in snapshot.adapters],
        adapter_configs={prefix + key: held for key, held in snapshot.adapter_configs.items()},
        models={prefix + key: held for key, held in snapshot.models.items()},
    )


def _owners(snapshots: Sequence[Snapshot], rule: str) -> tuple[dict[str, int], list[str]]:
    """The input that each name is taken from."""
    holding: dict[str, dict[int, None]] = {}
    training: dict[str, dict[int, int]] = {}
    for index, snapshot in enumerate(snapshots):
        for name in snapshot.weights:
            holding.setdefault(name, {})[index] = None
        for state in snapshot.optimizers.values():
            for name, param in state.params.items():
                holding.setdefault(name, {})[index] = None
                if param.slots:
                    training.setdefault(name, {})[index] = step_of(param) if rule == "newest" else 0
    owners, problems = {}, []
    for name, held_by in holding.items():
        candidates = list(training.get(name) or held_by)
        if (
            len(candidates) > 1
            and name not in training
            and _agree(name, [snapshots[i] for i in candidates])
        ):
            candidates = candidates[:1]
        if len(candidates) > 1:
            what = "has state" if name in training else "has different values"
            problems.append(
                f"{name}  {what} in " + " and ".join(snapshots[i].source for i in candidates)
            )
        ages = {i: (training.get(name, {}).get(i, 0), snapshots[i].step or 0) for i in candidates}
        by_rule = {"last": candidates[-1], "newest": max(candidates, key=ages.__getitem__)}
        owners[name] = by_rule.get(rule, candidates[0])
    if rule == "error":
        refuse(
            problems,
            "Keep them apart with --prefix, choose with --on-conflict first, last or newest, or "
            "pass --mode average for branches of one run.",
        )
    note = f"The {rule} input won {plural(len(problems), 'name')} that several inputs hold."
    return owners, [note] if problems else []


def _agree(name: str, snapshots: Sequence[Snapshot]) -> bool:
    weights = [snapshot.weights[name] for snapshot in snapshots if name in snapshot.weights]
    return all(same_weight(weights[0], other) for other in weights[1:])


def same_weight(one: Weight, other: Weight) -> bool:
    """Equal in every stored bit, or in their fingerprints where the values were not saved."""
    if one.shape != other.shape:
        return False
    if not (one.parts and other.parts):
        return not (one.fingerprint and other.fingerprint) or forms(one) == forms(other)
    return one.parts.keys() == other.parts.keys() and all(
        _same_bits(ref, other.parts[part]) for part, ref in one.parts.items()
    )


def _same_bits(one: TensorRef, other: TensorRef) -> bool:
    return (one.shape, one.dtype) == (other.shape, other.dtype) and all(
        torch.equal(*(ref.read(rows).reshape(-1).view(torch.uint8) for ref in (one, other)))
        for rows in row_chunks(one.shape)
    )


def _add(merged: dict[str, OptimizerState], key: str, state: OptimizerState, won: set[str]) -> None:
    """A group joins an earlier input's group that has the same hyperparameters and progress."""
    into = merged.setdefault(key, replace(state, groups=[], params={}))
    into.params |= {name: param for name, param in state.params.items() if name in won}
    earlier, reached = list(into.groups), sorted({*state.facts.progress} - {*PROGRESS})

    def kind(group: Group) -> list[object]:
        return [settings(group, state), *(simplify(group.options.get(key)) for key in reached)]

    for group in state.groups:
        members = [name for name in group.params if name in won]
        group_ref = next((other for other in earlier if kind(other) == kind(group)), None)
        if group_ref is not None:
            group_ref.params += members
            for count in group_ref.options.keys() & group.options.keys() & set(PROGRESS):
                group_ref.options[count] = max(group_ref.options[count], group.options[count])
        elif members or not earlier:
            into.groups.append(Group(members, dict(group.options)))


def _merge_progress(result: Snapshot, snapshots: Sequence[Snapshot]) -> None:
    """Give the result the highest step, and the first input's extras."""
    first = snapshots[0]
    steps = {snapshot.step for snapshot in snapshots if snapshot.step is not None}
    result.step = max(steps, default=None)
    if len(steps) > 1:
        result.notes.append(
            f"The inputs are of steps {', '.join(map(str, sorted(steps)))}. The result counts as "
            f"step {result.step}, and each parameter keeps its own count."
        )
    result.extras = {}
    for name, extra in first.extras.items():
        key = extra.optimizer
        if key in first.optimizers and (
            len(first.optimizers[key].groups) != len(result.optimizers[key].groups)
        ):
            result.notes.append(
                f"The scheduler {name!r} is left behind: there are more groups now."
            )
        else:
            result.extras[name] = extra
    if any(snapshot.extras for snapshot in snapshots[1:]):
        result.notes.append(f"Only the extras of {first.source} are kept.")
