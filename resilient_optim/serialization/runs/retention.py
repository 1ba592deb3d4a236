"""Decide which checkpoints of a run to keep. `pruning` does the removing."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...schema.errors import InvalidArgumentError
from ..format.filenames import section_of
from .listing import CheckpointInfo, latest_written

Action = Literal["keep", "remove", "remove state"]


class Verdict(NamedTuple):
    saved: CheckpointInfo
    action: Action
    reason: str


@dataclass(frozen=True)
class Retention:
    """A checkpoint stays if any rule keeps it. With none of the first three, all of them stay."""

    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: int | None = None
    keep_optimizer_last: int | None = None
    best_metric: str = "loss"
    best_mode: str = "min"

    def __post_init__(self) -> None:
        for name in ("keep_last", "keep_every", "keep_best", "keep_optimizer_last"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise InvalidArgumentError(
                    f"{name} must be a whole number, 1 or more, or None, not {value!r}."
                )
        if self.best_mode not in ("min", "max"):
            raise InvalidArgumentError(f"best_mode must be 'min' or 'max', not {self.best_mode!r}.")

    @property
    def removes(self) -> bool:
        return bool(self.keep_last or self.keep_every or self.keep_best)

    def judge(self, run: list[CheckpointInfo], damaged: Collection[str] = ()) -> list[Verdict]:
        """A verdict for each step. `damaged` has the ids of those known to have damaged shards."""
        related = latest_written(s for s in run if s.history in ("current", "abandoned"))
        healthy = [s for s in related if s.status != "non-finite" and s.id not in damaged]
        current = sorted((s for s in healthy if s.history == "current"), key=lambda s: -s.step)
        resumable = [saved for saved in current if saved.status == "ok"]
        reasons = self._reasons(related, healthy, current) | {
            s.step: "the newest" for s in resumable[:1]
        }
        count = self.keep_optimizer_last
        only_best = self.keep_best and not (self.keep_last or self.keep_every)
        unranked = only_best and all(s.metrics.get(self.best_metric) is None for s in healthy)
        whole = {saved.step for saved in resumable[:count] + related[:count]}

        def verdict(saved: CheckpointInfo) -> tuple[Action, str]:
            if not saved.id:
                return "keep", saved.status
            if saved.held:
                return "keep", "held, since a resume from it lost something"
            if saved.history == "other":
                return "keep", "of another start"
            if not resumable:
                return "keep", "no healthy checkpoint follows it"
            if saved.store.is_link():
                return "keep", "a link"
            if unranked:
                return "keep", f"none has the metric {self.best_metric}"
            if self.removes and saved.step not in reasons:
                return "remove", "no rule keeps it"
            strip = count and saved.status == "ok" and saved.step not in whole
            action: Action = "remove state" if strip and _has_weights(saved) else "keep"
            return action, reasons.get(saved.step, "no rule removes it")

        return [Verdict(saved, *verdict(saved)) for saved in run]

    def _reasons(
        self,
        related: list[CheckpointInfo],
        healthy: list[CheckpointInfo],
        current: list[CheckpointInfo],
    ) -> dict[int, str]:
        last = self.keep_last or 1
        # Abandoned and unhealthy ones are kept while recent, but do not displace healthy ones.
        reasons = {
            saved.step: f"among the last {last}" for saved in current[:last] + related[:last]
        }
        if every := self.keep_every:
            reasons |= {s.step: f"a multiple of {every}" for s in healthy if s.step % every == 0}
        sign = 1 if self.best_mode == "min" else -1
        scores = ((saved.metrics.get(self.best_metric), saved.step) for saved in healthy)
        ranking = sorted((sign * score, step) for score, step in scores if score is not None)
        best = ranking[: self.keep_best or 0]
        return reasons | {step: f"among the best by {self.best_metric}" for _, step in best}


def _has_weights(saved: CheckpointInfo) -> bool:
    return any(section_of(name) == "model" for name in saved.files | saved.shared)
