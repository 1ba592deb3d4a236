"""What `convert` or `merge` has done, as JSON data and as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ..schema.snapshot import Snapshot
from ..schema.text import format_bytes, plural, printable
from .summary import summarise


def outcome(inputs: Sequence[Snapshot], result: Snapshot, url: str) -> dict[str, Any]:
    return {
        "inputs": [_side(snapshot, snapshot.source) for snapshot in inputs],
        "output": _side(result, url),
        "notes": list(dict.fromkeys(result.notes + result.warnings)),
    }


def _side(snapshot: Snapshot, url: str) -> dict[str, Any]:
    summary = summarise(snapshot)
    params = [p for state in summary["optimizers"].values() for p in state["params"].values()]
    slots = [slot for param in params for slot in param["slots"].values() if slot["shape"]]
    return {
        "url": url,
        "step": snapshot.step,
        "optimizers": [state.name for state in snapshot.optimizers.values()],
        "tensors": sum(bool(param["slots"]) for param in params),
        "containers": sorted({slot["container"] for slot in slots if slot["role"] != "birth"}),
        "state_bytes": summary["totals"]["state_bytes"],
        "bytes_per_parameter": summary["totals"]["bytes_per_parameter"],
    }


def render_outcome(result: dict[str, Any]) -> str:
    lines = [line for side in result["inputs"] for line in _side_lines("Read", side)]
    lines += _side_lines("Wrote", result["output"])
    before, after = sum(s["state_bytes"] for s in result["inputs"]), result["output"]["state_bytes"]
    if before and "mode" not in result:
        lines.append(
            f"Size     {format_bytes(before)} before, {format_bytes(after)} after "
            f"({after / before:.0%})"
        )
    if "error" in result:
        lines += _error_lines(result["error"])
    for number, (remark, count) in enumerate(result.get("slots", {}).items()):
        lines.append(f"{'' if number else 'Slots':9}{remark} ({plural(count, 'tensor')})")
    return "\n".join(map(printable, lines + result["notes"]))


def _side_lines(verb: str, side: dict[str, Any]) -> Iterator[str]:
    yield f"{verb:9}{side['url']}"
    step = "" if side["step"] is None else f" at step {side['step']}"
    kinds = f" ({', '.join(side['containers'])})" if side["containers"] else ""
    yield (
        f"{'':9}{', '.join(side['optimizers'])}{step}: {plural(side['tensors'], 'tensor')}, "
        f"{format_bytes(side['state_bytes'])} of state{kinds}"
    )


def percent(share: float | None) -> str:
    if share is None:
        return "unbounded"
    if 0 < share < 1e-5:
        return "under 0.001%"
    return f"{share:.0%}" if share >= 1 else f"{100 * share:.3g}%"


def _error_lines(error: dict[str, Any]) -> Iterator[str]:
    parts = [f"{percent(value)} in {name}" for name, value in error["slots"].items()]
    if "update" in error:
        parts.insert(0, f"{percent(error['update'])} in the next update")
    if parts:
        sampled = ", from a sample" if error["sampled"] else ""
        yield f"Error    {', '.join(parts)} (relative L2{sampled})"
