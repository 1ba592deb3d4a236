"""What a run holds, from its manifests and listings alone."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..schema.text import format_bytes, format_table, plural, printable
from ..serialization.runs.listing import newest
from ..serialization.runs.trainer_folders import list_any_run
from ..serialization.store import Location, StorageOptions


def summarise_run(
    url: Location, storage_options: StorageOptions = None, damaged: Mapping[str, str] | None = None
) -> dict[str, Any] | None:
    """The summary as JSON data, or None if the location is no run.

    `damaged` has the problems that the manifests do not show, by the checkpoint's URL.
    """
    run = [
        replace(saved, status="damaged", problem=damaged[saved.url])
        if damaged and saved.url in damaged
        else saved
        for saved in list_any_run(url, storage_options)
    ]
    if not run:
        return None
    chosen = newest(run)
    shared = {name: size for saved in run for name, size in saved.shared.items()}
    return {
        "run": run[0].store.parent().url,
        "newest": chosen.step if chosen else None,
        "checkpoints": [
            {
                "step": saved.step,
                "url": saved.url,
                "status": saved.status,
                "problem": saved.problem,
                "history": saved.history,
                "held": saved.held,
                "created": saved.created if saved.id else None,
                "bytes": sum(saved.files.values()),
                "metrics": saved.metrics,
            }
            for saved in run
        ],
        "shared_bytes": sum(shared.values()),
    }


def render_run(summary: dict[str, Any]) -> str:
    checkpoints = summary["checkpoints"]
    size = sum(saved["bytes"] for saved in checkpoints) + summary["shared_bytes"]
    total = f"{plural(len(checkpoints), 'step')}, {format_bytes(size)}"
    if summary["shared_bytes"]:
        total += f", of which {format_bytes(summary['shared_bytes'])} shared"
    step = "none can be resumed" if summary["newest"] is None else f"step {summary['newest']}"
    header = ("step", "saved (UTC)", "bytes", "status", "metrics")
    lines = [f"Run         {summary['run']}", f"Contains    {total}", f"Newest      {step}", ""]
    lines += format_table(header, map(_row, checkpoints), right="step bytes").split("\n")
    lines += [
        f"Step {saved['step']}: {saved['problem']}"
        for saved in checkpoints
        if saved["status"] not in ("ok", "weights-only")
    ]
    lines += [
        f"Step {saved['step']} is held, since a resume from it lost something. To release it: "
        f"roptim prune {summary['run']} --release {saved['step']}"
        for saved in checkpoints
        if saved["held"]
    ]
    return "\n".join(map(printable, lines))


def _row(saved: dict[str, Any]) -> tuple[str, ...]:
    if saved["created"] is None:
        return str(saved["step"]), "", "", saved["status"], ""
    aside = {"abandoned": ", abandoned", "other": ", of another start"}.get(saved["history"], "")
    metrics = (f"{k}={'nan' if v is None else f'{v:.6g}'}" for k, v in saved["metrics"].items())
    return (
        str(saved["step"]),
        time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(saved["created"])),
        format_bytes(saved["bytes"]),
        saved["status"] + aside + (", held" if saved["held"] else ""),
        ", ".join(metrics),
    )
