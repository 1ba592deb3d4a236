"""Describe each route as an entry of the report, and collect the mismatches."""

from __future__ import annotations

from dataclasses import replace

from ..adapters.names import PREFIX
from .losses import Losses
from .matching.assumptions import REMARKS
from .matching.by_rules import closest
from .matching.links import Matching
from .matching.routes import Route
from .report import Action, Entry

_BASES = {
    "weights": "recognised by its weights",
    "neighbours": "moved with its neighbours",
    "adapter": "the adapter's name differs",
    "untied": "no longer tied",
    "identity": "the same tensor",
    "rule": "by rule",
    "hook": "renamed by the model's load_state_dict",
}
_HINTED = 8
"""Only the first few differences get a closest name, since finding one is slow."""


def amended(entry: Entry, *remarks: str) -> Entry:
    if not remarks:
        return entry
    return replace(entry, detail="; ".join(filter(None, dict.fromkeys((entry.detail, *remarks)))))


class ReportBuilder:
    def __init__(self, matching: Matching, routes: dict[str, Route]) -> None:
        self.matching, self.routes = matching, routes
        self.taken = matching.taken()
        self.differences: list[str] = []
        """Each is an error unless the load migrates."""
        self.losses = Losses()
        self.weights = False
        """Whether the saved weights are asked for."""
        copies = (each for each in matching.saved_adapters if each.kind == "copy")
        originals = (each.base or "" for each in copies if each.tensors["copy"] in self.taken)
        self.absorbed = dict.fromkeys(originals, "its copy continues")
        """The saved tensors that the model needs no more, and why."""
        self._explained: set[str] = set()
        self._tied = {alias for weight in matching.live.values() for alias in weight.aliases}

    def differs(self, name: str, text: str) -> None:
        if name not in self._explained:
            self._explained.add(name)
            self.differences.append(f"{name}  {text}")

    def entry(self, name: str) -> Entry:
        """The entry for one of the model's tensors, from its route alone."""
        route = self.routes.get(name)
        if route is None:
            return self._fresh(name)
        link = route.link
        old, new = self.matching.saved[link.source].shape, self.matching.live[name].shape
        moved = link.basis != "name" and (link.source != name or link.basis == "untied")
        words = [_BASES[link.basis]] if moved else []
        if link.copy and not link.section:
            words.append("a copy")
        action: Action = "resized"
        if old != new:
            words.append(f"{old} to {new}")
            self.differs(name, f"saved {old}, model has {new}")
        elif not route.is_identity:
            words.append("reordered")
            self.differs(name, "holds the saved values in another order")
        elif moved:
            action = "renamed"
            if link.basis != "hook":
                self.differs(name, f"continues the saved {link.source} ({words[0]})")
        else:
            adapted = (PREFIX in name) != (PREFIX in link.source)
            action = "renamed" if adapted else "kept"
        words += route.remarks + (
            [REMARKS[route.assumption]] if route.assumption in REMARKS else []
        )
        return Entry(action, link.source, "; ".join(words), route.assumption is None)

    def _fresh(self, name: str) -> Entry:
        if name in self.matching.ambiguous:
            self.differs(name, "is ambiguous: the weights do not settle which saved tensor it is")
            return Entry(
                "fresh", detail="ambiguous: no one saved tensor is its source", verified=False
            )
        hinted = len(self.differences) < _HINTED and name not in self._explained
        spare = self.matching.saved.keys() - self.taken if hinted else ()
        self.differs(name, "was not saved" + closest(name, spare))
        return Entry("fresh", detail="not in the checkpoint")

    def gone(self, source: str) -> tuple[str, Entry]:
        """The label and the entry of a saved tensor that no tensor of the model comes from."""
        detail = "now tied to another" if source in self._tied else "not in the model"
        label = f"{source} (saved)" if source in self.matching.live else source
        self.differs(label, f"was saved, but is {detail}")
        ruled = source in self.matching.dropped
        if source in self.absorbed:
            detail = self.absorbed[source]
            self.losses.add([source] if source in self.matching.trained else [], None)
        elif source in self.matching.trained or (
            self.weights and self.matching.saved[source].parts
        ):
            self.losses.add([source], None if ruled else "dropped")
        return label, Entry("dropped", source, "by rule" if ruled else detail)
