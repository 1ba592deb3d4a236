"""What the ranks learn of one another before a load: their shards' samples, and their parameters.

Where those differ, as between pipeline stages, every rank matches the whole model with the
checkpoint, so that an edit may move a tensor to another stage. Each then loads its own part.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ...containers.tiled8bit import untiled
from ...live.per_rank import MODULES, rank_key
from ...live.training_state import TrainingState
from ...migration.losses import listed
from ...migration.plan import Plan
from ...schema.errors import RankError
from ...schema.snapshot import Extra, Snapshot, TensorRef
from ...serialization.format.document import flatten, unflatten
from .coordinator import Coordinator, require_equal
from .merging import digest
from .samples import own_samples, pooled_fingerprints

_SAME_PLAN = (
    "Nothing was changed. Give all ranks the same model, optimizer and arguments. Replicas need "
    "the same weights too, so wrap the model in DDP before loading."
)


def stages_of(digests: list[str]) -> list[int]:
    """For each rank, the first one with the same digest."""
    firsts: dict[str, int] = {}
    return [firsts.setdefault(text, rank) for rank, text in enumerate(digests)]


class Stage:
    """This rank's part in a load. The constructor is called on all ranks."""

    def __init__(self, coordinator: Coordinator, build: Callable[[], TrainingState]) -> None:
        self.training: TrainingState
        self._rank = coordinator.rank_info.rank
        self._elsewhere: dict[str, set[str]] = {"extras": set(), "modules": set()}

        def look() -> Any:
            self.training = build()
            live = self.training.target().snapshot
            shapes = [(name, weight.shape) for name, weight in live.weights.items()]
            return own_samples(live.weights, coordinator.peers.members[self._rank]), digest(shapes)

        def pool(reports: list[Any]) -> Any:
            samples, digests = zip(*reports, strict=True)
            return pooled_fingerprints(samples), stages_of(list(digests))

        fingerprints, self._stages = coordinator.agree(look, pool)
        own = self.training.tensors()
        self.training.fingerprints = {n: text for n, text in fingerprints.items() if n in own}
        if any(self._stages):
            whole = coordinator.agree(self._outline, _whole_outline)
            no_tensors: dict[str, TensorRef] = {}
            outline = unflatten(whole["document"], no_tensors.__getitem__, "the model")
            self.training.whole_model = outline.weights
            self._elsewhere = {k: set(whole[k]) - set(names) for k, names in self._names().items()}

    def _names(self) -> dict[str, list[str]]:
        model = self.training.model
        return {
            "extras": list(self.training.extras),
            "modules": list(model.stateful) if model else [],
        }

    def _outline(self) -> dict[str, Any]:
        if self._stages[self._rank] != self._rank:
            return self._names()
        weights = self.training.target().snapshot.weights
        return self._names() | {"document": flatten(Snapshot({}, weights=weights)).document}

    def narrowed(self, saved: Snapshot) -> Snapshot:
        """Without the extras and the modules' states that only other stages take."""
        if not any(self._elsewhere.values()):
            return saved

        def own_modules(load: Callable[[], dict[str, Any]]) -> dict[str, Any]:
            return {k: v for k, v in load().items() if k not in self._elsewhere["modules"]}

        theirs = {f"extras/{name}" for name in self._elsewhere["extras"]}
        runtime: dict[str, Extra] = {}
        for name, extra in saved.runtime.items():
            _, key = rank_key(name)
            if key == MODULES:
                extra = replace(extra, load=partial(own_modules, extra.load))
            runtime |= {} if key in theirs else {name: extra}
        extras = {name: e for name, e in saved.extras.items() if f"extras/{name}" not in theirs}
        return replace(saved, extras=extras, runtime=runtime)

    def settle(self, reports: list[Any]) -> list[str]:
        """Compare the digests of the ranks' plans, and pool what each of those loses."""
        for first in dict.fromkeys(self._stages):
            plans = {r: reports[r][0] for r, stage in enumerate(self._stages) if stage == first}
            require_equal(plans, "would load different things", _SAME_PLAN)
        return list(dict.fromkeys(name for _, lost in reports for name in lost))


def _whole_outline(reports: list[dict[str, Any]]) -> dict[str, Any]:
    weights: dict[str, Any] = {}
    for rank, report in enumerate(reports):
        for name, weight in report.get("document", {}).get("weights", {}).items():
            if list(weights.setdefault(name, weight)["shape"]) != list(weight["shape"]):
                raise RankError(
                    f"Rank {rank} and an earlier one would load different things, since {name} has "
                    f"two shapes. {_SAME_PLAN} Parts of one model need names of their own."
                )
    names = {k: sorted({n for report in reports for n in report[k]}) for k in ("extras", "modules")}
    return names | {"document": reports[0]["document"] | {"weights": weights}}


def note_encoded_again(plan: Plan) -> None:
    names = [
        name
        for optimizer in plan.snapshot.optimizers.values()
        for name, state in optimizer.params.items()
        if any(untiled(held.slot.storage) != held.slot.storage for held in state.slots.values())
    ]
    if names:
        plan.report.notes.append(
            f"The shards of {listed(names)} cut through blocks, so their state was encoded "
            "again, in blocks that start with each shard."
        )
