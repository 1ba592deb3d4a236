"""A checkpoint's statistics as one HTML page, which has no script and fetches nothing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..schema.text import first_few, format_bytes, plural
from .blocks import grid
from .diagnosis import ADAPTER_COLUMNS, COLUMNS, KINDS, by_kind, cells, gaps, verdict
from .plots import Cell, Point, escape, heat_map, line_plot

_MEASURES = {
    "update_to_weight": "Next update / weights",
    "gradient_rms": "Gradient (RMS)",
    "update_rms": "Next update (RMS)",
    "momentum_rms": "First moment (RMS)",
}
_CHANGES = {
    "change_to_weight": "Adapter's change / base weight",
    "change_rms": "Adapter's change (RMS)",
}
_RATIOS = {"update_to_weight": "update_rms", "change_to_weight": "change_rms"}
_PLACES, _MOST_METRICS = 8, 24
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1e21; background: #fff;
  max-width: 1340px; margin: 0 auto; padding: 8px 24px 48px; overflow-wrap: anywhere }
h1 { font-size: 22px } h2 { font-size: 18px; margin: 28px 0 8px }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 2px 20px } dd { margin: 0 }
dt, .key, .aside { color: #555 } .aside { margin: 4px 0 12px; font-size: 14px }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(290px, 100%), 1fr));
  gap: 16px 28px }
.maps { display: flex; flex-wrap: wrap; gap: 20px 24px }
figure { margin: 0; max-width: 100%; overflow-x: auto }
figcaption { font-weight: 600; font-size: 14px }
svg text { font-size: 11px; fill: #555 } .grid { stroke: #e3e3e3 }
polyline { fill: none; stroke-width: 1.5 } path.broken { stroke: #c62828; stroke-dasharray: 3 2 }
.key { margin: 2px 0; font-size: 12px }
.key i { display: inline-block; width: 130px; height: 9px; margin: 0 6px }
.key b { display: inline-block; width: 16px; height: 3px; margin: 0 5px 3px 12px }
.finding { border-left: 4px solid #999; padding: 2px 12px; margin: 10px 0 }
.error { border-color: #c62828 } .warning { border-color: #e69500 }
.finding ul { margin: 4px 0; font-size: 13px }
table { border-collapse: collapse }
.heat { font-size: 11px; line-height: 13px; white-space: nowrap }
.heat th { font-weight: 400; text-align: right; padding: 0 5px 0 0 }
.heat thead th { vertical-align: bottom; text-align: center; padding: 4px 0 }
.heat span { writing-mode: vertical-rl; transform: rotate(180deg) }
.heat td { min-width: 16px; padding: 0; border: 1px solid #fff; text-align: center }
.heat tbody tr:hover th { font-weight: 600 }
.blank { background: #ddd } td.broken { background: #c62828; color: #fff }
.list { width: 100%; font-size: 13px; font-variant-numeric: tabular-nums }
.list th, .list td { padding: 3px 8px; border-bottom: 1px solid #e3e3e3; text-align: right }
.list tr > :first-child { text-align: left } .list tr > :nth-child(n+2) { white-space: nowrap }
summary { cursor: pointer; margin: 8px 0 }
"""

Entries = Mapping[str, dict[str, Any]]
"""The statistics of parameters or of adapters, by name."""


def page(summary: dict[str, Any]) -> str:
    """`summary` is what `inspect` returns for a page: statistics, metrics and history."""
    stats = summary["stats"]
    body = [
        f"<h1>{escape(summary['source'])}</h1>",
        _overview(summary),
        f"<h2>Diagnosis: {escape(verdict(stats))}</h2>",
        *_findings(stats),
        *_metrics(summary["metrics"]),
        *_section(
            "Adapters",
            "What merging each adapter would add to its base weight.",
            "maps",
            _maps(stats["adapters"], _CHANGES),
        ),
        *_section(
            "By block and kind of module",
            "The tensors in a cell count as one. Point at it for their name and its value. The "
            "scales are logarithmic; ! marks values that are not finite, and ? unknown ones.",
            "maps",
            _maps(stats["params"], _MEASURES),
        ),
        *_section(
            "Over steps",
            "The median and the extremes of the modules above 0. A point names its module.",
            "plots",
            _over_steps(summary.get("history", ())),
        ),
        *_tables(summary),
    ]
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{escape(summary['source'])}</title><style>{_STYLE}</style></head><body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )


def _overview(summary: dict[str, Any]) -> str:
    totals = summary["totals"]
    facts = {
        "Step": "unknown" if summary["step"] is None else summary["step"],
        "Optimizer": ", ".join(state["name"] for state in summary["optimizers"].values()),
        "State": f"{format_bytes(totals['state_bytes'])} for {totals['parameters']:,} parameters, "
        f"{totals['bytes_per_parameter']:.2f} bytes each",
    }
    rows = "".join(f"<dt>{title}</dt><dd>{escape(fact)}</dd>" for title, fact in facts.items())
    notes = "".join(f'<p class="aside">{escape(note)}</p>' for note in summary["notes"])
    return f"<dl>{rows}</dl>{notes}"


def _findings(stats: dict[str, Any]) -> Iterator[str]:
    for kind, places in by_kind(stats).items():
        severity, title, advice = KINDS[kind]
        shown = places[:_PLACES]
        if len(places) > _PLACES:
            shown.append(f"and {len(places) - _PLACES:,} more")
        items = "".join(f"<li>{escape(place)}</li>" for place in shown)
        head = f"<b>{title}</b> ({severity}). {advice}"
        yield f'<div class="finding {severity}">{head}<ul>{items}</ul></div>'
    yield from (f'<div class="finding">{escape(gap)}</div>' for gap in gaps(stats))


def _section(title: str, aside: str, kind: str, figures: Iterable[str]) -> Iterator[str]:
    if drawn := "".join(figures):
        yield f'<h2>{title}</h2><p class="aside">{escape(aside)}</p>'
        yield f'<div class="{kind}">{drawn}</div>'


def _metrics(metrics: Mapping[str, Sequence[tuple[int, float | None]]]) -> Iterator[str]:
    """Losses come first. What was recorded once has no line to draw, and is given as a number."""
    names = sorted(metrics, key=lambda name: "loss" not in name)
    drawn = [n for n in names if len(metrics[n]) > 1 and any(v is not None for _, v in metrics[n])]
    drawn = drawn[:_MOST_METRICS]
    plots = (line_plot(name, {name: [Point(*pair) for pair in metrics[name]]}) for name in drawn)
    last = {name: metrics[name][-1] for name in names if name not in drawn}
    words = (
        f"{name} is {'not finite' if value is None else f'{value:.6g}'} at step {step:,}"
        for name, (step, value) in last.items()
    )
    if metrics:
        yield f'<h2>Metrics</h2><p class="aside">{escape(first_few(words, _MOST_METRICS))}</p>'
        yield f'<div class="plots">{"".join(plots)}</div>'


def _pooled(members: Sequence[dict[str, Any]], key: str) -> float | None:
    """A measure of several tensors, taken as one vector."""
    known = [member for member in members if member[key] is not None]
    if not known:
        return None

    def norm(values: Iterable[float]) -> float:
        return math.hypot(*(v * math.sqrt(m["count"]) for v, m in zip(values, known, strict=True)))

    below = norm(member["weight"]["rms"] if key in _RATIOS else 1 for member in known)
    return norm(member[_RATIOS.get(key, key)] for member in known) / below if below else None


def _is_broken(entry: dict[str, Any]) -> bool:
    tallies = (entry["weight"], *entry.get("slots", {}).values())
    return any(tally["nonfinite"] for tally in tallies)


def _maps(entries: Entries, measures: Mapping[str, str]) -> Iterator[str]:
    layout = grid(entry["module"] for entry in entries.values())
    piles: dict[tuple[int, int], list[str]] = {}
    for name, entry in entries.items():
        piles.setdefault(layout.cells[entry["module"]], []).append(name)

    def cell(names: list[str], key: str) -> Cell:
        members = [entries[name] for name in names]
        value = math.nan if any(map(_is_broken, members)) else _pooled(members, key)
        return Cell(value, first_few(names, 1))

    for key, title in measures.items():
        found = {place: cell(names, key) for place, names in piles.items()}
        yield heat_map(title, layout.blocks, layout.kinds, found)


def _over_steps(history: Sequence[dict[str, Any]]) -> Iterator[str]:
    for part, measures in (("adapters", _CHANGES), ("params", _MEASURES)):
        for key, title in measures.items() if len(history) > 1 else ():
            series: dict[str, list[Point]] = {"median": [], "highest": [], "lowest": []}
            for saved in history:
                modules: dict[str, list[dict[str, Any]]] = {}
                for entry in saved[part].values():
                    modules.setdefault(entry["module"], []).append(entry)
                pooled = ((_pooled(members, key), name) for name, members in modules.items())
                ranked = sorted((value, name) for value, name in pooled if value)
                for line, at in zip(series.values(), (len(ranked) // 2, -1, 0), strict=True):
                    line += [Point(saved["step"], *ranked[at])] if ranked else []
            yield line_plot(title, series)


def _table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    head = "".join(f"<th>{name}</th>" for name in header)
    body = "\n".join(f"<tr><td>{'</td><td>'.join(map(escape, row))}</td></tr>" for row in rows)
    table = f'<table class="list"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    return f"<details><summary>{plural(len(rows), title)}</summary>{table}</details>" * bool(rows)


def _tables(summary: dict[str, Any]) -> Iterator[str]:
    yield "<h2>Every value</h2>" * bool(summary["stats"]["params"] or summary["stats"]["adapters"])
    adapters = [(n, *cells(a, ADAPTER_COLUMNS)) for n, a in summary["stats"]["adapters"].items()]
    yield _table("adapter", ("adapter", *ADAPTER_COLUMNS.values()), adapters)
    held = {n: p for state in summary["optimizers"].values() for n, p in state["params"].items()}
    rows = []
    for name, stats in summary["stats"]["params"].items():
        param = held.get(name) or held[name.rpartition(" (")[0]]
        shape = "?" if param["shape"] is None else "x".join(map(str, param["shape"])) or "scalar"
        kinds = sorted({slot["container"] for slot in param["slots"].values() if slot["shape"]})
        rows.append((name, shape, ", ".join(kinds), format_bytes(param["bytes"]), *cells(stats)))
    yield _table(
        "parameter", ("parameter", "shape", "containers", "bytes", *COLUMNS.values()), rows
    )
