"""`inspect`. Without statistics it reads manifests alone, and imports no torch."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from ..schema.errors import CorruptCheckpointError, UnsupportedFormatError
from ..serialization.format.reader import Checkpoint
from ..serialization.opening import (
    findings,
    locate,
    open_checkpoint,
    open_snapshot,
    passing_over_damage,
)
from ..serialization.runs.listing import CheckpointInfo
from ..serialization.store import Location, StorageOptions
from .summary import summarise

HISTORY = 12
"""The most checkpoints of a run that a page reads, evenly spread over its history."""


@passing_over_damage
def inspect(
    url: Location,
    *,
    param: str | None = None,
    stats: bool = False,
    html: Location | None = None,
    model: Any = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """What any tool's checkpoint holds, as JSON data.

    For a run, that is its newest usable checkpoint, with the list of them all under `"run"`.

    Args:
        param: a glob that selects parameters.
        stats: read every tensor, and add `"stats"`: statistics by parameter, and the findings.
        html: where to write the statistics as a page with plots. Implies `stats`.
        model: a module, or the location of weights or a config, to name positional state.
        overwrite: replace the page, if there is one.
    """
    if html is not None:
        from ..serialization.writing.guards import output_file

        # A page inside the checkpoint's folder is harmless, as long as it replaces none of it.
        beside = os.fspath(html).lower().endswith((".html", ".htm"))
        target = output_file(
            html,
            inputs=[] if beside else [url],
            overwrite=overwrite,
            storage_options=storage_options,
        )
    try:
        checkpoint = open_checkpoint(url, storage_options)
    except CorruptCheckpointError:
        # The list of a run is wanted most when none of its checkpoints is usable.
        if stats or html is not None or not (run := _run(url, storage_options)):
            raise
        return {"run": run}
    snapshot = (
        checkpoint.snapshot if checkpoint else open_snapshot(url, storage_options, model=model)
    )
    summary = summarise(snapshot, param)
    store = locate(url, storage_options)
    if snapshot.source != store.url:
        if checkpoint:
            checkpoint.check_sizes(shared=True)
        if run := _run(url, storage_options):
            summary["run"] = run
    if not stats and html is None:
        return summary
    from .reading import checked
    from .statistics import statistics

    base_sizes: dict[str, float] = {}
    summary["stats"] = statistics(checked(snapshot), param, base_sizes)
    if html is not None:
        from ..serialization import foreign
        from ..serialization.runs.trainer_folders import is_foreign, list_any_run
        from .metrics import recorded_metrics
        from .page import page

        def measure(saved: CheckpointInfo) -> dict[str, Any]:
            if saved.url == snapshot.source:
                return summary["stats"]
            if is_foreign(saved):
                older = foreign.read(saved.store, storage_options=storage_options, model=model)
            else:
                older = Checkpoint(saved.store).snapshot
            return statistics(checked(older), param, base_sizes)

        listed = list_any_run(url, storage_options) if "run" in summary else []
        current = [saved for saved in listed if saved.history not in ("abandoned", "other")]
        folder = next((saved.store for saved in listed if saved.url == snapshot.source), store)
        summary["metrics"] = recorded_metrics(snapshot, folder, current, summary["notes"])
        if listed:
            summary["history"] = _history(current, measure, summary["notes"])
        target.parent().commit(target.name, page(summary).encode(), overwrite=overwrite)
        summary["page"] = target.url
    return summary


def _run(url: Location, storage_options: StorageOptions) -> dict[str, Any] | None:
    from .runs import summarise_run

    return summarise_run(url, storage_options, findings().damaged)


def _history(
    run: list[CheckpointInfo], measure: Callable[[CheckpointInfo], Any], notes: list[str]
) -> list[dict[str, Any]]:
    run = [saved for saved in run if saved.status in ("ok", "non-finite")]
    if len(run) > HISTORY:
        notes.append(f"The statistics over steps show {HISTORY} of {len(run):,} checkpoints.")
        run = [run[i * (len(run) - 1) // (HISTORY - 1)] for i in range(HISTORY)]
    history = []
    for saved in run:
        try:
            history.append({"step": saved.step, **measure(saved)})
        except (CorruptCheckpointError, UnsupportedFormatError, FileNotFoundError) as error:
            notes.append(f"Step {saved.step} is left out of the plots. {error}")
    return history
