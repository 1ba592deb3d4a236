"""One save by all ranks: each writes its share, and the first commits once all have reported."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import xxhash

from ...live.per_rank import RANKS, STAGES, all_extras, as_saved_by
from ...migration.matching.fingerprint import fingerprint, sample
from ...schema.errors import RankError, StorageError
from ...schema.snapshot import Snapshot
from ...serialization.format.document import FlatSnapshot, flatten
from ...serialization.format.finite import finite_checks
from ...serialization.format.index import Index
from ...serialization.format.shard_writer import bytes_of
from ...serialization.runs.garbage import remove_leftovers
from ...serialization.store import Store
from ...serialization.writing.frozen_weights import FrozenWeights
from ...serialization.writing.rank_index import joined, publish
from ...serialization.writing.writer import Draft, drafting
from ...tensors.refs import MemoryRef, region_in
from ..staging import Staging
from .coordinator import Coordinator, require_equal
from .exchange import RowExchange
from .merging import NAMES, describe, digest, filled, merged
from .partitions import own_partition, with_partitions
from .samples import Samples, own_samples, pooled_fingerprints, sample_of_shard
from .schedules import own_schedulers
from .stages import stages_of
from .write_plan import RankShare, converted, plan_writes

Commit = Callable[[Draft, dict[str, Any], Index], list[str]]
"""Runs on the first rank, and returns warnings."""
_LATER = "later"


class JointSave:
    """A save on all ranks. The constructor captures; with `staging`, `write` may run later."""

    def __init__(
        self,
        coordinator: Coordinator,
        capture: Callable[[], Snapshot],
        state_format: str | None,
        *,
        check: Callable[[], object],
        staging: Staging | None = None,
    ) -> None:
        """`check` runs on the first rank, and may refuse the save."""
        self._coordinator, self._rank = coordinator, coordinator.rank_info.rank
        self._member = coordinator.peers.members[self._rank]
        self._snapshot: Snapshot
        self._flat: FlatSnapshot
        self._share: RankShare
        self._exchange: RowExchange
        self._samples: dict[str, Any] = {}
        self._sharded: Samples = {}
        self._digests: dict[str, str] = {}
        self._fingerprints: dict[str, str] = {}
        self._stages: list[int]
        """For each rank, the first one that holds the same parameters on the same meshes."""

        def compare(reports: list[dict[str, Any]]) -> Any:
            steps = [report["step"] for report in reports]
            require_equal(steps, "are at different steps", "Nothing was saved. Pass them one step.")
            check()
            stages = stages_of([report["weights"] for report in reports])
            return self._digests, stages, [report["partition"] for report in reports]

        def compare_plans(reports: list[tuple[str, bool]]) -> bool:
            require_equal(
                [layout for layout, _ in reports], "hold different state, or shards", NAMES
            )
            return any(trades for _, trades in reports)

        def plan() -> tuple[str, bool]:
            if whole is None:
                self._flatten(first, partitions, state_format)
            self._plan(whole)
            if staging and not self._exchange:
                self._stage(staging)
            return self._share.layout, bool(self._exchange)

        def describe_stage() -> dict[str, Any]:
            own = {"marks": _marks(self._snapshot, self._samples)}
            own["schedulers"] = own_schedulers(self._snapshot)
            snapshot = self._flatten(first, partitions, state_format)
            leads = self._stages[self._rank] == self._rank
            prints = {name: fingerprint(v) for name, v in self._samples.items() if leads}
            return describe(snapshot, self._flat, whole=leads) | own | {"prints": prints}

        def trade() -> None:
            waiting = bool(self._exchange)
            self._exchange.run(coordinator.peers)
            if staging and waiting:
                self._stage(staging)

        first, self._stages, partitions = coordinator.agree(
            lambda: self._capture(capture()), compare
        )
        whole = coordinator.agree(describe_stage, self._merge) if any(self._stages) else None
        if coordinator.agree(plan, compare_plans):
            coordinator.agree(trade)

    def _capture(self, snapshot: Snapshot) -> dict[str, Any]:
        self._snapshot = snapshot
        self._sharded = own_samples(snapshot.weights, self._member)
        held = xxhash.xxh3_64(
            ascii([(k, list(o.params)) for k, o in snapshot.optimizers.items()]).encode()
        )
        for name, weight in snapshot.weights.items():
            region = weight.live and region_in(weight.live)
            held.update(ascii((name, weight.shape, region and hash(region.holders))).encode())
            if weight.live and not region:
                self._samples[name] = sample(weight.live)
                held.update(b"" if weight.buffer else bytes_of(self._samples[name]))
            weight.fingerprint = _LATER
        extras = all_extras(snapshot).items()
        self._digests = {key: digest(e.type, e.stateful, e.load()) for key, e in extras}
        partition = own_partition(snapshot, self._member)
        return {"step": snapshot.step, "weights": held.hexdigest(), "partition": partition}

    def _flatten(
        self, first: dict[str, str], partitions: list[list[Any]], state_format: str | None
    ) -> Snapshot:
        differing = {key for key, text in self._digests.items() if first.get(key) != text}
        stage = self._stages[self._rank]
        ours = (
            part for r, each in enumerate(partitions) if self._stages[r] == stage for part in each
        )
        snapshot = with_partitions(self._snapshot, list(ours), self._member)
        del self._snapshot
        self._exchange = RowExchange(snapshot)
        snapshot = as_saved_by(self._rank, converted(snapshot, state_format), differing)
        self._flat = flatten(snapshot)
        return snapshot

    def _merge(self, reports: list[dict[str, Any]]) -> dict[str, Any]:
        _compare_marks([report["marks"] for report in reports])
        self._fingerprints = {n: text for r in reversed(reports) for n, text in r["prints"].items()}
        whole = merged(reports, self._stages)
        whole["document"]["metadata"][STAGES] = len(set(self._stages))
        return whole

    def _plan(self, whole: dict[str, Any] | None) -> None:
        flat, holding = vars(self).pop("_flat"), None
        if whole:
            flat, holding = filled(whole, flat, self._stages, self._rank, self._member)
        self._exchange.keep(ref for section in flat.sections.values() for ref in section.values())
        self._share = plan_writes(flat, self._coordinator.peers, holding)

    def _stage(self, staging: Staging) -> None:
        flat, owned = self._share.flat, self._share.owned
        live = {
            kind: {key: ref for key, ref in section.items() if key not in owned}
            for kind, section in flat.sections.items()
        }
        for kind, copies in staging.hold(FlatSnapshot(flat.document, live)).sections.items():
            flat.sections[kind].update(copies)

    def write(
        self,
        store: Store,
        commit: Commit,
        *,
        begin: Callable[[], str | None] = lambda: None,
        frozen_weights: FrozenWeights | None = None,
        check_finite: bool = True,
    ) -> list[str]:
        """`begin` runs on the first rank, and names the checkpoint beside this one, if any, whose
        frozen weights may be reused. Returns the warnings of `commit`.
        """
        coordinator, drafts = self._coordinator, []
        reports: list[dict[str, Any]] = []

        def open_draft() -> tuple[str, str | None]:
            previous = begin()
            drafts.append(stack.enter_context(drafting(store)))
            return drafts[0].save, previous

        def write_share() -> dict[str, Any]:
            before = store.parent().child(previous) if previous else None
            return self._write_share(draft, frozen_weights, before, check_finite)

        try:
            with ExitStack() as stack:
                save, previous = coordinator.lead(open_draft)
                draft = drafts[0] if drafts else Draft(store, save, self._rank)
                try:
                    coordinator.agree(write_share, reports.extend)
                except BaseException:
                    draft.discard()  # the verdict was against a commit, or the first rank is gone
                    raise
                return self._commit(lambda: commit(draft, *self._assemble(reports)))
        except Exception:
            # Remove what the other ranks wrote, the dead ones too.
            if drafts and not drafts[0].maybe_committed:
                with suppress(StorageError):
                    remove_leftovers(store)
                    store.remove_if_empty()
            raise

    def _commit(self, commit: Callable[[], list[str]]) -> list[str]:
        try:
            return list(self._coordinator.lead(commit))
        except RankError as error:
            raise RankError(
                f"{error} All files were written, so the checkpoint may have been committed."
            ) from error

    def _write_share(
        self,
        draft: Draft,
        frozen_weights: FrozenWeights | None,
        previous: Store | None,
        check_finite: bool,
    ) -> dict[str, Any]:
        share = self._share
        checks = finite_checks(share.flat.document) if check_finite else {}
        sections, index = share.flat.sections, Index()
        if frozen_weights:
            rows = {key: whole.rows for key, whole in share.wholes.items()}
            sections, index = frozen_weights.divide(
                share.flat, previous, checks, share.frozen, rows
            )
        draft.write(sections, checks, index)
        if frozen_weights:
            frozen_weights.note(index)
        report = publish(draft, index, share.wholes, share.splits)
        return report | {"samples": self._sharded, "runtime": share.flat.document["runtime"]}

    def _assemble(self, reports: list[dict[str, Any]]) -> tuple[dict[str, Any], Index]:
        document = self._share.flat.document
        prints = pooled_fingerprints(report["samples"] for report in reports)
        prints |= self._fingerprints or {n: fingerprint(v) for n, v in self._samples.items()}
        for name, weight in document["weights"].items():
            weight["fingerprint"] = prints.get(name, "")
        runtime = {name: extra for report in reports for name, extra in report["runtime"].items()}
        metadata = document["metadata"] | {RANKS: len(reports)}
        index = joined(reports, self._share.splits)
        return document | {"runtime": runtime, "metadata": metadata}, index


def _marks(snapshot: Snapshot, samples: dict[str, Any]) -> dict[str, tuple[str, int, str]]:
    """By weight: its shape and its cuts, which part is here, and a hash of a sample of that."""
    marks = {}
    for name, weight in snapshot.weights.items():
        ref, values, cuts, part = weight.live, samples.get(name), [], 0
        if isinstance(ref, MemoryRef) and ref.region and (grid := ref.region.grid):
            values = sample_of_shard(ref, grid.own)[1] if ref.tensor.numel() else None
            cuts, part = list(map(len, grid.spans)), list(grid.tiles()).index(grid.own)
        data = b"" if values is None or weight.buffer else bytes_of(values)
        marks[name] = f"{weight.shape}{cuts}", part, xxhash.xxh3_64_hexdigest(data)
    return marks


def _compare_marks(of_all_ranks: list[dict[str, Any]]) -> None:
    """Raise if a name means different tensors on two ranks."""
    seen: dict[tuple[str, int | None], tuple[int, str]] = {}
    for rank, marks in enumerate(of_all_ranks):
        for name, (form, part, values) in marks.items():
            for key, mark in ((name, None), form), ((name, part), values):
                other, theirs = seen.setdefault(key, (rank, mark))
                if theirs != mark:
                    raise RankError(
                        f"Rank {rank} and rank {other} hold different parameters, or values in "
                        f"them, under the name {name}. {NAMES}"
                    )
