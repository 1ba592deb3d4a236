"""Pair live optimizers with saved ones, and match by position where a side has no names."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

from ...schema.errors import MismatchError, NamingError
from ...schema.snapshot import Group, OptimizerState, Snapshot, Weight
from ..names import without_wrappers


def tensors_of(snapshot: Snapshot, others: Mapping[str, Weight] | None = None) -> dict[str, Weight]:
    """The model's tensors, and any parameter that only an optimizer knows of."""
    tensors = dict(snapshot.weights)
    for optimizer in snapshot.optimizers.values():
        for name, state in optimizer.params.items():
            if name not in tensors:
                shape = state.shape
                if shape is None:  # another tool's file may not record it: assume the live one
                    shape = others[name].shape if others and name in others else ()
                tensors[name] = Weight(shape, state.dtype, frozen=state.frozen)
    return tensors


def pair_optimizers(saved: Snapshot, live: Snapshot) -> dict[str, str]:
    """For each live optimizer, the saved one of its key; for a lone one, the first that fits.

    Names, once they are matched, may overrule this: see `redistributed`.
    """
    paired = {key: key for key in live.optimizers if key in saved.optimizers}
    if not saved.optimizers:
        raise MismatchError(
            f"{saved.source} holds no optimizer state.",
            advice="Nothing was changed. Choose a checkpoint that does, or take its weights with "
            "resilient_optim.read_weights.",
        )
    if paired or len(live.optimizers) != 1:
        return paired
    ((key, optimizer),) = live.optimizers.items()
    names = set(map(without_wrappers, optimizer.params))
    fitting = [
        other
        for other, state in saved.optimizers.items()
        if len(saved.optimizers) == 1 or not names.isdisjoint(map(without_wrappers, state.params))
    ]
    if not fitting:
        raise MismatchError(
            f"{saved.source} holds the optimizers {', '.join(map(repr, saved.optimizers))}.",
            advice="Nothing was changed. Pass a dict of optimizers with those keys.",
        )
    return {key: fitting[0]}


def redistributed(
    saved: Snapshot,
    live: Snapshot,
    paired: Mapping[str, str],
    sources: Callable[[str], tuple[str, ...]],
) -> tuple[dict[str, OptimizerState], dict[str, list[str]]]:
    """For each live optimizer, the saved state of its parameters as one optimizer, and the keys of
    the saved ones that this comes from. The first gives its name, and its groups come first.
    """
    holders = defaultdict(list)
    for key, optimizer in saved.optimizers.items():
        for name in (name for group in optimizer.groups for name in group.params):
            holders[name].append(key)
    wanted = {k: [s for n in o.params for s in sources(n)] for k, o in live.optimizers.items()}
    # A parameter that two optimizers train stays with the one of its key.
    settled = {(paired[key], name) for key in paired for name in wanted[key]}
    origins: dict[str, list[str]] = {}
    takers: dict[tuple[str, str], list[str]] = defaultdict(list)
    for key, optimizer in live.optimizers.items():
        found: dict[str, str] = {}
        for name in wanted[key]:
            free = [k for k in holders[name] if k == paired.get(key) or (k, name) not in settled]
            found |= {name: min(free, key=lambda k: k != paired.get(key))} if free else {}
        ranked = [k for k, _ in Counter(found.values()).most_common()]
        ranked.sort(key=lambda k: (saved.optimizers[k].family != optimizer.family, k != key))
        if ranked := ranked or ([paired[key]] if key in paired else []):
            families = [saved.optimizers[ranked[0]].family]
            auxiliary = any(group.options.get("use_muon") is False for group in optimizer.groups)
            if auxiliary and families == [optimizer.family] == ["muon"]:
                families.append("adam")  # those groups take Adam's steps, and so its state
            origins[key] = [k for k in ranked if saved.optimizers[k].family in families]
        for name, origin in found.items():
            takers[origin, name] += [key] if origin in origins[key] else []
    # What no live optimizer trains goes to one of them, which parks it or reports it.
    heirs = {k: key for key in reversed(origins) for k in origins[key]}
    heirs |= {key: key for key in origins if key in origins[key]}
    joined = {}
    for key, keys in origins.items():
        joined[key] = whole = replace(saved.optimizers[keys[0]], groups=[], params={})
        for k in keys:
            params = saved.optimizers[k].params
            own = {n: s for n, s in params.items() if key in (takers[k, n] or [heirs[k]])}
            whole.params |= own
            for group in saved.optimizers[k].groups:
                whole.groups.append(Group([n for n in group.params if n in own], group.options))
    return joined, origins


def renamed(optimizer: OptimizerState, names: Mapping[str, str]) -> OptimizerState:
    return replace(
        optimizer,
        groups=[
            Group([names[n] for n in group.params], group.options) for group in optimizer.groups
        ],
        params={names.get(name, name): state for name, state in optimizer.params.items()},
    )


def align_positions(saved: Snapshot, live: Snapshot, paired: Mapping[str, str]) -> Snapshot:
    """Where a side has no names, match by position, but only if every shape agrees."""
    for key, saved_key in paired.items():
        theirs, ours = saved.optimizers[saved_key], live.optimizers[key]
        if theirs.named and ours.named:
            continue
        if "unnamed" in saved.metadata and not theirs.named:
            raise NamingError(str(saved.metadata["unnamed"]))
        old, new = ([name for g in side.groups for name in g.params] for side in (theirs, ours))
        problems = [f"{len(old)} parameters were saved, and the optimizer has {len(new)}"]
        if len(old) == len(new):
            shapes = [
                (theirs.params[a].shape, ours.params[b].shape)
                for a, b in zip(old, new, strict=True)
            ]
            problems = [
                f"position {i}  saved {was}, optimizer has {now}"
                for i, (was, now) in enumerate(shapes)
                if was not in (None, now)
            ]
        if problems:
            lacking = "The optimizer" if theirs.named else saved.source
            raise MismatchError(
                f"{lacking} has no parameter names, and the shapes do not agree by position.",
                problems,
                "Nothing was changed. Build the optimizer from the model or its "
                "named_parameters(), or pass the model when saving and loading.",
            )
        names = dict(zip(old, new, strict=True))
        saved = replace(
            saved,
            optimizers=saved.optimizers | {saved_key: renamed(theirs, names)},
            weights={names.get(name, name): weight for name, weight in saved.weights.items()},
            notes=[*saved.notes, "One side has no parameter names: matched by position."],
        )
    return saved
