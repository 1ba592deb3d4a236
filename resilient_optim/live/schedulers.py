"""Reorder a scheduler's saved per-group lists to match the live groups."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from ..migration.groups import Policy
from ..migration.report import Change, Report
from ..schema.plain import simplify
from .optimizer import set_option

_PER_GROUP = frozenset(
    {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"}
    | {"base_values"}  # timm's
)
_NOT_PER_GROUP = frozenset({"_schedulers", "_milestones", "milestones", "_schedule_phases"})
_SETTINGS = frozenset(
    {"T_max", "eta_min", "gamma", "step_size", "milestones", "_milestones", "total_iters", "power"}
    | {"start_factor", "end_factor", "factor", "patience", "threshold", "cooldown", "T_mult"}
    | {"total_steps", "_schedule_phases"}
)
"""The attributes of torch's schedulers that are arguments, and not progress."""


class Realignment:
    """Adapts a scheduler's saved state. `sources` has each live group's saved index, or None."""

    def __init__(
        self,
        name: str,
        sources: Sequence[int | None],
        saved_groups: int,
        policy: Policy,
        report: Report,
    ) -> None:
        self.name, self.sources, self.saved_groups = name, list(sources), saved_groups
        self.policy, self.report = policy, report
        self.retuned = False
        """Whether the live scheduler keeps a setting that differs from the saved one."""

    def apply(self, saved: Any, live: Any) -> Any:
        if type(saved) is not dict or not isinstance(live, dict):
            return saved
        return {key: self._value(key, value, live.get(key)) for key, value in saved.items()}

    def _value(self, key: str, saved: Any, live: Any) -> Any:
        if key == "_schedulers" and isinstance(live, list) and len(live) == len(saved):
            return [self.apply(*pair) for pair in zip(saved, live, strict=True)]
        if key in _SETTINGS and live is not None and simplify(saved) != simplify(live):
            change = Change(self.name, key, simplify(saved), simplify(live), self.policy)
            self.report.hyperparameters.append(change)
            self.retuned |= self.policy == "current"
            return live if self.policy == "current" else saved
        lists = isinstance(saved, list) and isinstance(live, list) and key not in _NOT_PER_GROUP
        if not lists or (len(saved), len(live)) != (self.saved_groups, len(self.sources)):
            return self.apply(saved, live)
        moved = [
            own if at is None else saved[at] for at, own in zip(self.sources, live, strict=True)
        ]
        if key in _PER_GROUP:
            return live if self.policy == "current" and key != "_last_lr" else moved
        if len(saved) == len(live) and saved == live:
            return saved
        if moved not in (saved, live):
            self.report.warnings.append(
                f"The groups were rearranged, and {self.name}.{key} has one entry for each, so "
                "it was rearranged with them. Check that it is indeed a list by group."
            )
        return moved


def catch_up(
    scheduler: Any,
    groups: Sequence[dict[str, Any]],
    saved: Sequence[dict[str, Any] | None],
    stale: Sequence[bool],
) -> None:
    """Set the rate of each `stale` group to the schedule's value at the loaded step.

    `saved` has, for each live group, the options of its saved group, or None for a new one.
    """
    for group, before in zip(groups, saved, strict=True):
        # A momentum that the scheduler cycles is progress, not a setting, so it is restored.
        cycle = [group.get(key) for key in ("base_momentum", "max_momentum")]
        if (
            before
            and None not in cycle
            and cycle == [before.get("base_momentum"), before.get("max_momentum")]
        ):
            if "betas" in group and "betas" in before:
                set_option(group, "betas", (before["betas"][0], *group["betas"][1:]))
            elif "momentum" in before:
                set_option(group, "momentum", before["momentum"])
    if not any(stale):
        return
    closed_form = getattr(scheduler, "_get_closed_form_lr", None)
    rates: list[Any] | None
    if isinstance(scheduler, LambdaLR):
        rates = [
            b * f(scheduler.last_epoch)
            for b, f in zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
        ]
    else:
        rates = closed_form() if closed_form else None
    example = next(filter(None, saved), None)
    for index, (group, before) in enumerate(zip(groups, saved, strict=True)):
        model = before or example
        if not stale[index] or model is None:
            continue
        base, saved_base = group.get("initial_lr"), model.get("initial_lr")
        if rates is not None:
            set_option(group, "lr", rates[index])
        elif base is not None and saved_base:
            set_option(group, "lr", model["lr"] * (float(base) / saved_base))
        if len(getattr(scheduler, "_last_lr", ())) == len(groups):
            scheduler._last_lr[index] = group["lr"]
