"""What a plan does not carry over from the checkpoint, and the warnings that name it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Literal

import torch

from ..schema.text import first_few, fold_names
from .matching.links import Matching
from .matching.routes import Route
from .report import Report

Loss = Literal["dropped", "pruned", "reset"]

_WARNINGS: dict[Loss, str] = {
    "dropped": "What was saved for {} is dropped, since nothing in the model continues it. If it "
    "moved, say where with Rules(rename=...); if it is gone, say so with Rules(drop=...).",
    "pruned": "Some rows or columns of the saved {} are not in the model, and what was saved for "
    "them is dropped. Rules(index_map=...) says that this is meant.",
    "reset": "The saved optimizer state of {} cannot be carried over in full, and is reset; the "
    "report says which part. Rules(reset=...) says that this is meant.",
}


def listed(names: Iterable[str]) -> str:
    """Names for a warning, with those that differ only in their layer folded into one."""
    return first_few((name for name, _, _ in fold_names((name, 0) for name in names)), 12)


class Losses:
    def __init__(self) -> None:
        self._names: dict[Loss | None, dict[str, None]] = defaultdict(dict)

    def add(self, sources: Iterable[str], loss: Loss | None) -> None:
        """`loss` is None if a rule asked for it, or another warning names it."""
        self._names[loss] |= dict.fromkeys(sources)

    def add_pruned(
        self, matching: Matching, routes: Mapping[str, Route], ruled: Collection[str], weights: bool
    ) -> None:
        whole = {route.link.source for route in routes.values() if route.is_identity}
        for name, route in routes.items():
            for source_map in () if route.link.section else route.source_maps:
                source, saved = source_map.source, matching.saved[source_map.source]
                if source in whole or not (source in matching.trained or (weights and saved.parts)):
                    continue
                lengths = saved.shape[::-1] if source_map.transposed else saved.shape
                if any(
                    indices is not None and len(torch.unique(indices[indices >= 0])) < length
                    for indices, length in zip(source_map.maps, lengths, strict=True)
                ):
                    told = name in ruled or route.assumption == "shrank"
                    self.add([source], None if told else "pruned")

    def tell(self, report: Report) -> None:
        report.lost = sorted({name for names in self._names.values() for name in names})
        for loss, text in _WARNINGS.items():
            if self._names[loss]:
                report.warnings.append(text.format(listed(self._names[loss])))
