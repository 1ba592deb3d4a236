"""A checkpoint's statistics as one HTML page, which has no script and fetches nothing."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median
from typing import Any

from ..schema.text import format_bytes, split_indices
from .diagnosis import COLUMNS, KINDS, by_kind, cells, verdict
from .plots import Point, escape, figure, legend

_MEASURES = {
    "update_rms": "Next update (RMS)",
    "update_to_weight": "Next update, relative to the weights",
    "gradient_rms": "Gradient (RMS), from the second moment",
    "momentum_rms": "First moment (RMS)",
}
_PLACES = 20
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1e21; background: #fff;
  max-width: 1180px; margin: 0 auto; padding: 8px 24px 48px; overflow-wrap: anywhere }
h1 { font-size: 22px } h2 { font-size: 18px; margin-top: 28px }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 2px 20px } dd { margin: 0 }
dt, .legend, .aside { color: #555 }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(460px, 100%), 1fr));
  gap: 16px 28px }
figure { margin: 0 } figcaption { font-weight: 600 }
svg text { font-size: 11px; fill: #555 } .grid { stroke: #e3e3e3 }
polyline { fill: none; stroke-width: 1.5 }
.legend span { display: inline-block; margin-right: 18px; font-size: 13px }
.finding { border-left: 4px solid #999; padding: 2px 12px; margin: 10px 0 }
.error { border-color: #c62828 } .warning { border-color: #e69500 }
.finding ul { margin: 4px 0; font-size: 13px }
table { border-collapse: collapse; width: 100%; font-size: 13px;
  font-variant-numeric: tabular-nums }
th, td { padding: 3px 8px; border-bottom: 1px solid #e3e3e3; text-align: left }
tr > :nth-child(n+4) { text-align: right; white-space: nowrap }
"""


def page(summary: dict[str, Any]) -> str:
    """`summary` is what `inspect` returns with statistics, and for a run with their `history`."""
    stats = summary["stats"]
    body = [
        f"<h1>{escape(summary['source'])}</h1>",
        _overview(summary),
        f"<h2>Diagnosis: {escape(verdict(stats))}</h2>",
        *_findings(stats),
        *_by_layer(stats["params"]),
        *_over_steps(summary.get("history", ())),
        "<h2>Parameters</h2>",
        _table(summary),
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


def _place(name: str) -> tuple[str, int | None]:
    """A tensor's name without its indices, and the number of its layer."""
    text, indices = split_indices(name)
    return "*".join(text), indices[0] if indices else None


def _plots(title: str, figures: Iterable[str], kinds: Sequence[str]) -> Iterator[str]:
    if drawn := "".join(figures):
        yield f'<h2>{title}</h2>{legend(kinds)}<div class="plots">{drawn}</div>'


def _medians(values: Iterable[tuple[str, int, str, float | None]]) -> dict[str, list[Point]]:
    """Series from (kind, x, label, value). Values that fall on one point give their median."""
    piles: dict[str, dict[int, list[tuple[str, float]]]] = {}
    for kind, x, label, value in values:
        pile = piles.setdefault(kind, {})
        if value is not None:
            pile.setdefault(x, []).append((label, value))
    return {
        kind: [
            Point(
                x, median(v for _, v in pile), pile[0][0] if len(pile) == 1 else f"{kind}, median"
            )
            for x, pile in points.items()
        ]
        for kind, points in piles.items()
    }


def _by_layer(params: Mapping[str, Any]) -> Iterator[str]:
    places = {name: _place(name) for name in params}
    layers = [layer for _, layer in places.values() if layer is not None]
    names, axis = {}, "layer"
    if layers:
        # What is in no layer goes before or after them all, as it does in the model.
        ends = min(layers) - 1, max(layers) + 1
        names, seen = dict(zip(ends, ("before", "after"), strict=True)), False
        for name, (kind, layer) in places.items():
            seen |= layer is not None
            places[name] = kind, ends[seen] if layer is None else layer
    else:
        axis = "tensor"
        places = {name: (re.sub(r".*\.", "*.", name), i) for i, name in enumerate(params)}

    def plot(key: str) -> str:
        values = ((kind, x or 0, name, params[name][key]) for name, (kind, x) in places.items())
        return figure(_MEASURES[key], axis, _medians(values), names)

    kinds = list(dict.fromkeys(kind for kind, _ in places.values()))
    yield from _plots("By layer", map(plot, _MEASURES), kinds)


def _over_steps(history: Sequence[dict[str, Any]]) -> Iterator[str]:
    entries = [
        (_place(name)[0], saved["step"], f"{name} at step {saved['step']}", param)
        for saved in history
        for name, param in saved["params"].items()
    ]

    def plot(key: str) -> str:
        series = _medians((kind, step, label, param[key]) for kind, step, label, param in entries)
        return figure(_MEASURES[key], "step", series)

    kinds = list(dict.fromkeys(kind for kind, *_ in entries))
    yield from _plots("Over steps, as the median of the layers", map(plot, _MEASURES), kinds)


def _table(summary: dict[str, Any]) -> str:
    held = {n: p for state in summary["optimizers"].values() for n, p in state["params"].items()}
    rows = []
    for name, stats in summary["stats"]["params"].items():
        param = held.get(name) or held[name.rpartition(" (")[0]]
        shape = "?" if param["shape"] is None else "x".join(map(str, param["shape"])) or "scalar"
        kinds = sorted({slot["container"] for slot in param["slots"].values() if slot["shape"]})
        row = (name, shape, ", ".join(kinds), format_bytes(param["bytes"]), *cells(stats))
        rows.append("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>")
    titles = ("parameter", "shape", "containers", "bytes", *COLUMNS.values())
    head = "".join(f"<th>{title}</th>" for title in titles)
    return f"<table><thead><tr>{head}</tr></thead><tbody>\n" + "\n".join(rows) + "</tbody></table>"
