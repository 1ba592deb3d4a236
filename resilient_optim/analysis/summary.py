"""What a checkpoint holds, from its manifest alone."""

from __future__ import annotations

import math
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from ..schema.plain import simplify
from ..schema.slots import Role
from ..schema.snapshot import OptimizerState, ParamState, Snapshot
from ..schema.text import fold_names, format_bytes, format_table, plural, printable

FP32_ADAM_BYTES = 8
_UNSHOWN_OPTIONS = ("backend", "migrate", "optim_steps", "foreach", "fused")


def summarise(snapshot: Snapshot, param: str | None = None) -> dict[str, Any]:
    """The summary as JSON data. `param` is a glob that narrows the parameters and the totals."""
    optimizers = {key: _optimizer(state, param) for key, state in snapshot.optimizers.items()}
    unnamed = snapshot.metadata.get("unnamed")
    params = [p for state in optimizers.values() for p in state["params"].values() if p["slots"]]
    elements = sum(math.prod(p["shape"] or ()) for p in params)
    size = sum(p["bytes"] for p in params)
    stored = [weight for weight in snapshot.weights.values() if weight.parts]
    return {
        "source": snapshot.source,
        "step": snapshot.step,
        "optimizers": optimizers,
        "weights": {
            "tensors": len(stored),
            "bytes": sum(part.nbytes for weight in stored for part in weight.parts.values()),
            "tied": {name: list(w.aliases) for name, w in snapshot.weights.items() if w.aliases},
        },
        "extras": {name: extra.type for name, extra in snapshot.extras.items()},
        "totals": {
            "parameters": elements,
            "state_bytes": size,
            "bytes_per_parameter": size / elements if elements else 0.0,
            "fp32_adam_bytes": FP32_ADAM_BYTES * elements,
        },
        "notes": [*snapshot.notes, *([unnamed] if unnamed else ())],
    }


def selects(glob: str | None, name: str) -> bool:
    return glob is None or name == glob or fnmatchcase(name, glob)


def _optimizer(state: OptimizerState, glob: str | None) -> dict[str, Any]:
    group_of = {name: index for index, group in enumerate(state.groups) for name in group.params}
    return {
        "name": state.name,
        "named": state.named,
        "groups": [{"params": g.params, "options": simplify(g.options)} for g in state.groups],
        "params": {
            name: _param(param, group_of.get(name))
            for name, param in state.params.items()
            if selects(glob, name)
        },
    }


def _param(state: ParamState, group: int | None) -> dict[str, Any]:
    slots: dict[str, Any] = {
        name: {
            "role": held.slot.role.value,
            "container": held.slot.storage.label,
            "shape": list(held.slot.shape),
            "bytes": held.nbytes,
        }
        for name, held in state.slots.items()
    }
    return {
        "shape": None if state.shape is None else list(state.shape),
        "dtype": state.dtype,
        "group": group,
        "parked": bool(slots) and (group is None or state.frozen),
        "frozen": state.frozen,
        "slots": slots,
        "bytes": sum(slot["bytes"] for slot in slots.values()),
    }


def render(summary: dict[str, Any]) -> str:
    step = "unknown" if summary["step"] is None else summary["step"]
    lines = [f"Checkpoint  {summary['source']}", f"Step        {step}"]
    for key, state in summary["optimizers"].items():
        label = f" ({key})" if len(summary["optimizers"]) > 1 else ""
        unnamed = "" if state["named"] else ", by position: the names are unknown"
        lines.append(f"Optimizer   {state['name']}{label}{unnamed}")
        lines += [*_groups(state["groups"]), "", *_table(state["params"]).split("\n"), ""]
    totals, weights = summary["totals"], summary["weights"]
    if totals["parameters"]:
        lines.append(
            f"State       {format_bytes(totals['state_bytes'])} for {totals['parameters']:,} "
            f"parameters: {totals['bytes_per_parameter']:.2f} bytes each, "
            f"{totals['state_bytes'] / totals['fp32_adam_bytes']:.0%} of fp32 Adam's "
            f"{format_bytes(totals['fp32_adam_bytes'])}"
        )
    else:
        lines.append("State       none")
    saved = f"{format_bytes(weights['bytes'])} in {plural(weights['tensors'], 'tensor')}"
    tied = f", {len(weights['tied'])} of them tied" if weights["tied"] else ""
    lines.append(f"Weights     {saved + tied if weights['tensors'] else 'not saved'}")
    if summary["extras"]:
        lines.append("Extras      " + ", ".join(f"{n} ({t})" for n, t in summary["extras"].items()))
    return "\n".join(map(printable, lines + summary["notes"]))


def _groups(groups: list[dict[str, Any]]) -> Iterator[str]:
    """The first group in full, and the others by how they differ from it."""
    first = groups[0]["options"] if groups else {}

    def words(index: int, options: dict[str, Any]) -> str:
        shown = {
            key: f"{value:.6g}" if isinstance(value, float) else value
            for key, value in options.items()
            if key not in _UNSHOWN_OPTIONS
            and (value != first.get(key) if index else value is not None and value is not False)
        }
        text = ", ".join(f"{key}={value}" for key, value in shown.items())
        return f"as group 0{', but ' if text else ''}{text}" if index else text

    for index, group in enumerate(groups[:8]):
        size = plural(len(group["params"]), "tensor")
        yield f"  group {index}   {size}: {words(index, group['options'])}"
    if groups[8:]:
        yield f"  and {plural(len(groups) - 8, 'more group')}, which --json lists"


def _table(params: dict[str, dict[str, Any]]) -> str:
    def row(param: dict[str, Any]) -> tuple[str, str, int]:
        by_container: dict[str, list[str]] = {}
        for name, slot in param["slots"].items():
            if slot["role"] not in (Role.COUNTER.value, Role.KEY.value):
                by_container.setdefault(slot["container"], []).append(name)
        slots = "; ".join(f"{', '.join(names)}: {kind}" for kind, names in by_container.items())
        slots = slots or ("frozen" if param["frozen"] else "no state")
        shape = "?" if param["shape"] is None else "x".join(map(str, param["shape"])) or "scalar"
        return shape, f"{slots} (parked)" if param["parked"] else slots, param["bytes"]

    folded = fold_names((name, row(param)) for name, param in params.items())
    return format_table(
        ("parameter", "count", "shape", "slots", "bytes"),
        [
            (name, str(n), shape, slots, format_bytes(n * size))
            for name, n, (shape, slots, size) in folded
        ],
        right="count bytes",
    )
