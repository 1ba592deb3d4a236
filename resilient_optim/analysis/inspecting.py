"""`inspect`. Without statistics it reads manifests alone, and imports no torch."""

from __future__ import annotations

import os
from typing import Any

from ..schema.errors import CorruptCheckpointError
from ..schema.snapshot import Snapshot
from ..serialization.opening import (
    findings,
    locate,
    open_checkpoint,
    open_snapshot,
    passing_over_damage,
)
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
    if checkpoint and snapshot.source != locate(url, storage_options).url:
        checkpoint.check_sizes(shared=True)
        if run := _run(url, storage_options):
            summary["run"] = run
    if stats or html is not None:
        summary["stats"] = _statistics(snapshot, param)
    if html is not None:
        from .metrics import recorded_metrics
        from .page import page

        current = [
            saved
            for saved in summary.get("run", {}).get("checkpoints", ())
            if saved["history"] not in ("abandoned", "other")
        ]
        folder = checkpoint.store if checkpoint else locate(url, storage_options)
        summary["metrics"] = recorded_metrics(snapshot, folder, current, summary["notes"])
        if "run" in summary:
            summary["history"] = _history(summary, url, param, storage_options)
        target.parent().commit(target.name, page(summary).encode(), overwrite=overwrite)
        summary["page"] = target.url
    return summary


def _run(url: Location, storage_options: StorageOptions) -> dict[str, Any] | None:
    from .runs import summarise_run

    return summarise_run(url, storage_options, findings().damaged)


def _statistics(snapshot: Snapshot, param: str | None) -> dict[str, Any]:
    from .reading import checked
    from .statistics import statistics

    return statistics(checked(snapshot), param)


def _history(
    summary: dict[str, Any], url: Location, param: str | None, storage_options: StorageOptions
) -> list[dict[str, Any]]:
    from ..serialization.format.reader import Checkpoint
    from ..serialization.runs.listing import list_run

    run = [
        saved
        for saved in list_run(url, storage_options)
        if saved.status in ("ok", "non-finite") and saved.history not in ("abandoned", "other")
    ]
    if len(run) > HISTORY:
        summary["notes"].append(f"The plots over steps show {HISTORY} of {len(run):,} checkpoints.")
        run = [run[i * (len(run) - 1) // (HISTORY - 1)] for i in range(HISTORY)]
    history = []
    for saved in run:
        try:
            newest = saved.url == summary["source"]
            found = (
                summary["stats"] if newest else _statistics(Checkpoint(saved.store).snapshot, param)
            )
        except (CorruptCheckpointError, FileNotFoundError) as error:  # pruned meanwhile, say
            summary["notes"].append(f"Step {saved.step} is left out of the plots. {error}")
        else:
            history.append({"step": saved.step, **found})
    return history
