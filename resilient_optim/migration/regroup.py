"""Assign an edited model's parameters to groups, where no live optimizer has done so."""

from __future__ import annotations

from ..schema.snapshot import Snapshot, Weight
from ..schema.text import fold_names, split_indices
from .matching.links import Link

GroupRef = tuple[str, int]
"""An optimizer's key, and the position of one of its groups."""


def assign_groups(
    saved: Snapshot, links: dict[str, Link], weights: dict[str, Weight], notes: list[str]
) -> dict[str, GroupRef]:
    """A group for each parameter: its source's, or else that of the most similar parameter."""
    old = {
        name: (key, index)
        for key, optimizer in saved.optimizers.items()
        for index, group in enumerate(optimizer.groups)
        for name in group.params
    }
    group_of = {name: old[link.source] for name, link in links.items() if link.source in old}

    def likeness(name: str) -> list[object]:
        rank = len(weights[name].shape)
        return [split_indices(name)[0], (name.rpartition(".")[2], rank), rank, None]

    examples: dict[object, str] = {}
    for name in weights:
        for trait in likeness(name) if name in group_of else ():
            examples.setdefault(trait, name)
    joined: dict[GroupRef, list[str]] = {}
    for name, weight in weights.items():
        if name not in group_of and not (weight.buffer or weight.frozen):
            alike = (examples[trait] for trait in likeness(name) if trait in examples)
            group_of[name] = group_of.get(next(alike, ""), (next(iter(saved.optimizers)), 0))
            joined.setdefault(group_of[name], []).append(name)
    for (key, index), names in joined.items():
        folded = [name for name, _, _ in fold_names((name, 0) for name in names)]
        listed = ", ".join(folded[:6]) + (", ..." if folded[6:] else "")
        notes.append(f"Added to group {index} of {key}: {listed}.")
    return {name: group_of[name] for name in weights if name in group_of}
