"""One save by all ranks: each writes its share, and the first commits once all have reported."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import xxhash

from ...live.per_rank import RANKS, all_extras, as_saved_by
from ...migration.matching.fingerprint import fingerprint, sample
from ...schema.errors import RankError, StorageError
from ...schema.plain import to_json
from ...schema.snapshot import Extra, Snapshot, TensorRef
from ...serialization.format.document import flatten
from ...serialization.format.finite import finite_checks
from ...serialization.format.index import Index
from ...serialization.format.shard_writer import Digest, bytes_of
from ...serialization.runs.garbage import remove_leftovers
from ...serialization.store import Store
from ...serialization.writing.frozen_weights import FrozenWeights
from ...serialization.writing.rank_index import joined, publish
from ...serialization.writing.writer import Draft, drafting
from ...tensors.refs import is_whole
from ..staging import Staging
from .coordinator import Coordinator, require_equal
from .partitions import own_partition, with_partitions
from .samples import Samples, own_samples, pooled_fingerprints
from .write_plan import RankShare, converted, plan_writes

Commit = Callable[[Draft, dict[str, Any], Index], list[str]]
"""Runs on the first rank, and returns warnings."""
_LATER = "later"
_SAME_MODEL = (
    "Nothing was saved. Ranks that train models of their own, such as pipeline stages, each need a "
    "location, and process_group='alone' or the group of their replicas."
)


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
        self._share: RankShare
        self._samples: dict[str, Any] = {}
        self._sharded: Samples = {}
        self._digests: dict[str, str] = {}

        def compare(reports: list[dict[str, Any]]) -> tuple[dict[str, str], list[Any]]:
            steps = [report["step"] for report in reports]
            require_equal(steps, "are at different steps", "Nothing was saved. Pass them one step.")
            weights = [report["weights"] for report in reports]
            require_equal(weights, "hold different parameters, or values in them", _SAME_MODEL)
            check()
            return self._digests, [entry for report in reports for entry in report["partition"]]

        first, partitions = coordinator.agree(lambda: self._capture(capture()), compare)
        coordinator.agree(
            lambda: self._divide(first, partitions, state_format, staging),
            lambda layouts: require_equal(layouts, "hold different state, or shards", _SAME_MODEL),
        )

    def _capture(self, snapshot: Snapshot) -> dict[str, Any]:
        self._snapshot = snapshot
        self._sharded = own_samples(snapshot.weights, self._member)
        replicas = xxhash.xxh3_64()
        for name, weight in snapshot.weights.items():
            replicas.update(json.dumps([name, weight.shape]).encode())
            if weight.live and is_whole(weight.live):
                self._samples[name] = sample(weight.live)
                replicas.update(b"" if weight.buffer else bytes_of(self._samples[name]))
            weight.fingerprint = _LATER
        self._digests = {key: _digest(extra) for key, extra in all_extras(snapshot).items()}
        partition = own_partition(snapshot, self._member)
        return {"step": snapshot.step, "weights": replicas.hexdigest(), "partition": partition}

    def _divide(
        self,
        first: dict[str, str],
        partitions: list[Any],
        state_format: str | None,
        staging: Staging | None,
    ) -> str:
        differing = {key for key, digest in self._digests.items() if first.get(key) != digest}
        snapshot = with_partitions(self._snapshot, partitions, self._member)
        snapshot = snapshot if state_format is None else converted(snapshot, state_format)
        flat = flatten(as_saved_by(self._rank, snapshot, differing))
        del self._snapshot
        self._share = plan_writes(flat, self._coordinator.peers)
        if staging:
            staging.hold(self._share.flat)
        return self._share.layout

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
        prints |= {name: fingerprint(values) for name, values in self._samples.items()}
        for name, weight in document["weights"].items():
            weight["fingerprint"] = prints.get(name, "")
        runtime = {name: extra for report in reports for name, extra in report["runtime"].items()}
        metadata = document["metadata"] | {RANKS: len(reports)}
        index = joined(reports, self._share.splits)
        return document | {"runtime": runtime, "metadata": metadata}, index


def _digest(extra: Extra) -> str:
    def of_tensor(ref: TensorRef) -> str:
        digest = Digest(ref, None)
        for _ in digest:
            pass
        return f"{ref.dtype}{ref.shape}{digest.checksums}"

    text = json.dumps([extra.type, extra.stateful, to_json(extra.load(), of_tensor)])
    return xxhash.xxh3_128_hexdigest(text.encode())
