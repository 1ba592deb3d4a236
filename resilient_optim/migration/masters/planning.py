"""Plan the master weights, once the rest of the state and the model's weights are planned.

A remainder means something only beside its weight. Where that keeps its values, the remainder moves
as any slot does. Where the load casts or scales it, the whole master is split anew.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from ...containers.coding import cast
from ...schema.slots import KEY, REMAINDERS, ResolvedSlot
from ...schema.snapshot import ParamState, SlotState, Snapshot, TensorRef, Weight
from ...tensors.refs import is_whole
from ..gather import gather, times
from ..losses import listed
from ..matching.routes import Route
from ..remap import initial_state
from ..report import Report
from ..report_builder import ReportBuilder, amended
from .values import Remainder, apart, as_master, remainder_to, remainders_of, split

_WIDE = ("float32", "float64")


class Member(NamedTuple):
    """A parameter in an optimizer's plan."""

    label: str
    """Its key among the report's entries."""
    state: ParamState
    declared: Mapping[str, ResolvedSlot]
    saved: Mapping[str, Remainder]
    """The remainders that the optimizer has from the checkpoint, by the weights' saved names."""


class MasterPlanner:
    def __init__(self, saved: Snapshot, builder: ReportBuilder, report: Report) -> None:
        self.builder, self.matching, self.report = builder, builder.matching, report
        self.remainders = remainders_of(saved)
        self.members: dict[str, list[Member]] = defaultdict(list)
        """A parameter may be in several optimizers, each with a remainder of its own."""
        self.fitted: set[str] = set()
        """The weights whose planned values complete a master, or hold one."""

    def run(self, loaded: dict[str, Weight], changed: Collection[str]) -> None:
        """Change `loaded` and the members' slots. `changed` weights continue no saved master."""
        lost, doubled = [], []
        for name, route in self.builder.routes.items():
            members = sorted(self.members[name], key=lambda each: not each.saved)
            member = members[0] if members else None
            had = [source for source in route.link.sources if source in self.remainders]
            wanted = apart(member.declared)[1] if member else None
            if name in changed or not route.source_maps or not (had or wanted):
                continue
            is_wide = self.matching.live[name].dtype in _WIDE
            for other in (each for each in members[1:] if each.saved):
                wants = apart(other.declared)[1]
                if wants and not self._is_recast(name, route, other.saved, loaded):
                    self._settle(
                        other, name, loaded, *self._plan(name, route, wants, other.saved, loaded)
                    )
                else:
                    doubled.append(name)
                    self._settle(other, name, loaded, None, "remainder dropped")
            remainders = member.saved if member and member.saved else self.remainders
            found, remark = self._plan(name, route, wanted, remainders, loaded)
            if found and not wanted and not (is_wide and member and KEY in member.declared):
                found = None  # ours add a remainder to a wide weight when they next step
            if had and not found and not (is_wide and name in loaded):
                remark = "master weight dropped"
                lost.append(name)
                self.builder.losses.add(had, None)
            if member:
                self._settle(member, name, loaded, found, remark)
        if doubled:
            self.report.warnings.append(
                f"Several optimizers saved low bits for {listed(doubled)}, and only the first's go "
                "into the master weight. To keep all, load with the saved dtype and master_bits."
            )
        if lost:
            self.report.warnings.append(
                f"The master weights of {listed(lost)} are dropped, and only their 16 bits remain. "
                "To keep them, pass master_bits=24 or 32, or load the weights into an fp32 model."
            )

    def _settle(
        self,
        member: Member,
        name: str,
        loaded: dict[str, Weight],
        found: Remainder | None,
        remark: str,
    ) -> None:
        if found:
            _keep(member, found, loaded.get(name, self.matching.live[name]).values)
        if remark:
            entry = amended(self.report.entries[member.label], remark)
            action = "converted" if entry.action == "kept" else entry.action
            self.report.entries[member.label] = replace(entry, action=action)

    def _dtypes(self, route: Route, remainders: Mapping[str, Remainder]) -> set[str]:
        """Of the saved weights, and of those that their remainders were made for."""
        sources = [each.source for each in route.source_maps]
        completed = {REMAINDERS[remainders[name].name] for name in sources if name in remainders}
        return {self.matching.saved[name].dtype for name in sources} | completed

    def _is_recast(
        self, name: str, route: Route, remainders: Mapping[str, Remainder], loaded: Collection[str]
    ) -> bool:
        is_cast = self._dtypes(route, remainders) != {self.matching.live[name].dtype}
        return name in loaded and (is_cast or route.factor != 1)

    def _plan(
        self,
        name: str,
        route: Route,
        wanted: Remainder | None,
        remainders: Mapping[str, Remainder],
        loaded: dict[str, Weight],
    ) -> tuple[Remainder | None, str]:
        """The parameter's remainder, and what the report says of it."""
        live = self.matching.live[name]
        sources = [self.matching.saved[each.source] for each in route.source_maps]
        held = [remainders.get(each.source) for each in route.source_maps]
        dtypes = self._dtypes(route, remainders)
        if any(each.quantised or set(each.parts) - {""} for each in (live, *sources)):
            return None, ""
        if self._is_recast(name, route, remainders, loaded):
            refs = [as_master(*pair).parts[""] for pair in zip(sources, held, strict=True)]
            master, found = _routed(refs, route, live), None
            weight = cast(master, live.dtype)
            if wanted:
                weight, found = split(master, wanted)
            loaded[name] = replace(loaded[name], parts={"": weight})
            if route.likeness is None or route.likeness.kind == "same":
                self.fitted.add(name)
            return found, "master from the saved weight" if found else "master is now the weight"
        if first := next(filter(None, held), None):
            storage = (wanted if wanted and wanted.name == first.name else first).held.slot.storage
            moved = [r.resized(storage) if r and r.name == first.name else None for r in held]
            resized = storage != first.held.slot.storage
            return _moved(moved, route, live), f"remainder to {storage.label}" if resized else ""
        refs = [ref for each in sources if (ref := each.values) and is_whole(ref)]
        if wanted and live.values and len(refs) == len(sources) and dtypes.issubset(_WIDE):
            found = remainder_to(_routed(refs, route, live), live.values, wanted)
            return found, "master from the saved weight, where the model holds its rounding"
        return None, ""


def _keep(member: Member, found: Remainder, weight: TensorRef | None) -> None:
    """Put a remainder into the planned state. `weight` has the values after the load."""
    slots = member.state.slots
    if not slots:  # it has not stepped yet, or its state is reset, but its master goes on
        master, others = weight and found.joined(weight), apart(member.declared)[0]
        slots |= {key: initial_state(slot, master) for key, slot in others.items() if key != KEY}
    slots[found.name] = found.held


def _routed(refs: list[TensorRef], route: Route, live: Weight) -> TensorRef:
    """The saved masters at their new indices. New entries have the model's own values."""
    dtype = "float64" if live.dtype == "float64" else "float32"
    refs = [ref if route.factor == 1 else times(ref, route.factor, dtype) for ref in refs]
    if route.is_identity:
        return cast(refs[0], dtype)
    fill = live.values if live.values and not route.zeroed else 0.0
    return gather(live.shape, dtype, route.pieces(refs), fill)


def _moved(held: list[Remainder | None], route: Route, live: Weight) -> Remainder:
    """The saved remainders at their new indices. New entries have none."""
    first = next(filter(None, held))
    if route.is_identity:
        return first
    slot = replace(first.held.slot, shape=live.shape)
    pieces = [
        piece
        for piece, each in zip(route.pieces([(r or first).values for r in held]), held, strict=True)
        if each
    ]
    return Remainder(
        first.name, SlotState(slot, {"": gather(live.shape, slot.storage.dtype, pieces, 0)})
    )
