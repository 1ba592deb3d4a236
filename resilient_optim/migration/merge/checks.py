"""Checks and errors that a union and an average have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...schema.errors import MismatchError
from ...schema.plain import simplify
from ...schema.snapshot import Group, OptimizerState, Snapshot
from ...schema.text import plural
from ..groups import LAST_NORM, LIVE_OPTIONS, PROGRESS, with_one_spelling


def mixed_optimizers(snapshots: Sequence[Snapshot]) -> list[str]:
    """A problem for each optimizer key that has different families in different inputs."""
    problems = []
    first: dict[str, tuple[str, OptimizerState]] = {}
    for snapshot in snapshots:
        for key, state in snapshot.optimizers.items():
            source, other = first.setdefault(key, (snapshot.source, state))
            if other.family != state.family:
                problems.append(
                    f"{key}  is {other.name} in {source}, {state.name} in {snapshot.source}"
                )
    return problems


def refuse(problems: Sequence[str], advice: str) -> None:
    if problems:
        headline = (
            f"The checkpoints cannot be merged: they differ in {plural(len(problems), 'place')}."
        )
        raise MismatchError(headline, problems, f"Nothing was written. {advice}")


def settings(group: Group, optimizer: OptimizerState) -> dict[str, Any]:
    """A group's hyperparameters, to compare: without `LIVE_OPTIONS` and progress."""
    others = {*LIVE_OPTIONS, *PROGRESS, LAST_NORM, *optimizer.facts.progress}
    return {k: v for k, v in with_one_spelling(simplify(group.options)).items() if k not in others}
