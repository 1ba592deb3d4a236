"""Whether to save now. Clocks and signals differ among ranks, and one rank's yes is enough."""

from __future__ import annotations

from typing import Any, NamedTuple

from .coordinator import Coordinator, require_equal


class Vote(NamedTuple):
    step: int
    signals: list[int]
    due: bool
    ended: bool
    """The background save is over, so its error, if any, can be raised on all ranks at once."""


def count_votes(coordinator: Coordinator, own: Vote) -> Vote:
    def count(reports: list[Any]) -> Vote:
        steps, signals, due, ended = zip(*reports, strict=True)
        require_equal(
            list(steps), "are at different steps", "Call maybe_save with one step on all."
        )
        return Vote(own.step, sorted(set().union(*signals)), any(due), any(ended))

    return Vote(*coordinator.agree(lambda: own, count))
