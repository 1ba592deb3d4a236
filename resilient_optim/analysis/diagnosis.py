"""Turn a checkpoint's statistics into findings: errors, warnings and notes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from ..migration.moments import LARGEST_UPDATE
from ..schema.text import fold_names, format_table, plural, printable

OUTLIER = 100.0
"""In units of the gradient, so 10,000 for a second moment."""
MOST = 0.5
"""The share of saturated codes, or of rates at a bound, that is worth a warning."""
_SHOWN = 5

KINDS = {
    "non-finite": ("error", "Non-finite values", "They spread: resume from an earlier checkpoint."),
    "negative": ("error", "Negative second moments", "Their root is NaN: the state is damaged."),
    "dead": (
        "error",
        "Dead second moments",
        "They are zero under a momentum that is not, so the next step blows up.",
    ),
    "large-update": (
        "warning",
        "Outliers in the next update",
        "The moments do not fit each other.",
    ),
    "outlier": ("warning", "Outliers", "Look for a spike in the loss shortly before this step."),
    "saturated": (
        "warning",
        "Saturated codes",
        "Outliers take up the range: try bf16 or fp32 state.",
    ),
    "stuck": ("warning", "Rates stuck at a bound", "They no longer adapt: widen the bounds."),
    "uneven-steps": (
        "warning",
        "Uneven step counts",
        "Expected after a model edit or a thaw; otherwise some steps missed these tensors.",
    ),
    "unused": (
        "note",
        "Second moments that are zero",
        "These entries have had no gradient, like the rows of unseen tokens.",
    ),
}
"""The severity, the title and the advice."""

Found = tuple[str, str | None, str]


def diagnose(params: dict[str, Any]) -> list[dict[str, Any]]:
    """The findings, most severe first."""
    found = [(name, *item) for name, stats in params.items() for item in _of_param(stats)]
    found += _across_params(params)
    order = list(KINDS)
    return [
        {"kind": kind, "severity": KINDS[kind][0], "param": name, "slot": slot, "detail": detail}
        for name, kind, slot, detail in sorted(found, key=lambda item: order.index(item[1]))
    ]


def _of_param(stats: dict[str, Any]) -> Iterator[Found]:
    if (weight := stats["weight"])["nonfinite"]:
        yield "non-finite", None, f"{weight['nonfinite']:,} of {weight['count']:,} weights"
    for name, slot in stats["slots"].items():
        yield from (
            (kind, name, detail) for kind, detail in _of_slot(slot, stats["dead"], stats["count"])
        )
    if (
        not stats["dead"]
        and (largest := stats["largest_update_in_rates"] or 0) > 1.01 * LARGEST_UPDATE
    ):
        yield "large-update", None, f"an entry moves by {largest:.3g} times the learning rate"


def _of_slot(slot: dict[str, Any], dead: int, size: int) -> Iterator[tuple[str, str]]:
    def share(count: int) -> str:
        return f"{count:,} of {slot['count']:,}"

    if slot["nonfinite"]:
        yield "non-finite", share(slot["nonfinite"])
    if slot["power"] == 2 and slot["negative"]:
        yield "negative", f"{share(slot['negative'])}, down to {slot['min']:.3g}"
    if slot["power"] == 2 and slot["zeros"]:
        yield ("dead", f"{dead:,} of {size:,}") if dead else ("unused", share(slot["zeros"]))
    if slot["power"] and slot["bulk"]:
        largest = max(slot["max"], -slot["min"])
        if largest > slot["bulk"] * OUTLIER ** slot["power"]:
            yield "outlier", f"reaches {largest:.3g}, while 99% stay below {slot['bulk']:.3g}"
    if slot.get("saturated", 0) > MOST * slot["count"]:
        yield "saturated", f"{share(slot['saturated'])} codes are at an end of their range"
    for bound in ("lower", "upper"):
        if (count := slot.get(f"at_{bound}_bound", 0)) > MOST * slot["count"]:
            yield "stuck", f"{share(count)} are at the {bound} bound"


def _across_params(params: dict[str, Any]) -> Iterator[tuple[str, str, None, str]]:
    steps = {name: stats["step"] for name, stats in params.items() if stats["step"] is not None}
    counts = Counter(steps.values())
    usual = max(counts, key=lambda step: (counts[step], step), default=None)
    for name, step in steps.items():
        if step != usual:
            yield name, "uneven-steps", None, f"at step {step:,}, and most are at {usual:,}"
    sizes = {name: s["gradient_rms"] for name, s in params.items() if s["gradient_rms"]}
    if len(sizes) >= 4:
        quartile = sorted(sizes.values())[3 * (len(sizes) - 1) // 4]
        for name, size in sizes.items():
            if size > OUTLIER * quartile:
                detail = f"gradients of {size:.3g}, while most tensors' stay below {quartile:.3g}"
                yield name, "outlier", None, detail


def has_errors(stats: dict[str, Any]) -> bool:
    return any(finding["severity"] == "error" for finding in stats["findings"])


def verdict(stats: dict[str, Any]) -> str:
    counts = Counter(finding["severity"] for finding in stats["findings"])
    grave = [plural(counts[kind], kind) for kind in ("error", "warning") if counts[kind]]
    if not stats["params"]:
        return "nothing was checked, as no parameter has state"
    entries = [*stats["params"].values(), *stats["adapters"].values()]
    keys = {key for entry in entries for key in entry["unknown"]}
    if not (unknown := [name for key, name in (COLUMNS | ADAPTER_COLUMNS).items() if key in keys]):
        return ", ".join(grave) or "no problems found"
    found = ", ".join(grave) or "the other checks found nothing"
    return f"{', '.join(unknown)} could not be worked out; {found}"


def gaps(stats: dict[str, Any]) -> list[str]:
    """A sentence for each reason why some columns are empty."""
    sentences = []
    for noun, entries, columns in (
        ("parameter", stats["params"], COLUMNS),
        ("adapter", stats["adapters"], ADAPTER_COLUMNS),
    ):
        titles: dict[tuple[str, int], list[str]] = {}
        for key, title in columns.items():
            reasons = (entry["unknown"].get(key) for entry in entries.values())
            for reason in Counter(filter(None, reasons)).items():
                titles.setdefault(reason, []).append(title)
        sentences += [
            f"Unknown {', '.join(names)} for {count:,} of {plural(len(entries), noun)}: {reason}."
            for (reason, count), names in titles.items()
        ]
    return sentences


def by_kind(stats: dict[str, Any]) -> dict[str, list[str]]:
    """Each kind of finding, with a line for every place where it was made."""
    places: dict[str, list[str]] = {}
    for finding in stats["findings"]:
        where = "/".join(filter(None, (finding["param"], finding["slot"])))
        places.setdefault(finding["kind"], []).append(f"{where}: {finding['detail']}")
    return places


COLUMNS = {
    "step": "step",
    "gradient_rms": "gradient",
    "update_rms": "update",
    "update_to_weight": "update/weight",
}
ADAPTER_COLUMNS = {"rank": "rank", "change_rms": "change", "change_to_weight": "change/weight"}


def cells(entry: dict[str, Any], columns: dict[str, str] = COLUMNS) -> tuple[str, ...]:
    values = (entry[key] for key in columns)
    return tuple("" if v is None else str(v) if isinstance(v, int) else f"{v:.2e}" for v in values)


def _table(noun: str, entries: dict[str, Any], columns: dict[str, str]) -> list[str]:
    folded = fold_names((name, cells(entry, columns)) for name, entry in entries.items())
    rows = [(name, *row) for name, _, row in folded]
    return format_table((noun, *columns.values()), rows, " ".join(columns.values())).split("\n")


def render_statistics(stats: dict[str, Any]) -> str:
    lines = ["Root mean squares of the gradient and of the next update:"]
    lines += [*_table("parameter", stats["params"], COLUMNS), ""]
    if stats["adapters"]:
        lines.append("Root mean square of what each adapter adds to its base weight:")
        lines += [*_table("adapter", stats["adapters"], ADAPTER_COLUMNS), ""]
    lines.append(f"Diagnosis   {verdict(stats)}")
    for kind, places in by_kind(stats).items():
        severity, title, advice = KINDS[kind]
        lines.append(f"  {severity}: {title}. {advice}")
        lines += [f"    {place}" for place in places[:_SHOWN]]
        if places[_SHOWN:]:
            lines.append(f"    and {len(places) - _SHOWN:,} more, which --json lists")
    return "\n".join(map(printable, lines + [f"  {gap}" for gap in gaps(stats)]))
