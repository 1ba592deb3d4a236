"""Line plots as inline SVG, and heat maps as tables. All text in them is escaped."""

from __future__ import annotations

import html
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..schema.text import printable

_WIDTH, _HEIGHT = 330, 200
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 18, 10, 36
_MOST_POINTS, _MOST_MARKS = 600, 60
# From Paul Tol's "muted" scheme, which readers with a colour deficiency can tell apart.
_COLOURS = ("#332288", "#cc6677", "#44aa99")
# Five stops of viridis, by van der Walt and Smith (CC0).
_SCALE = ((68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37))


class Point(NamedTuple):
    x: float
    y: float | None
    """None if it is not finite."""
    label: str = ""


class Cell(NamedTuple):
    value: float | None
    """None if it is unknown, and NaN if the tensors are not finite."""
    label: str


def escape(text: object) -> str:
    return html.escape(printable(str(text)))


def _figure(title: str, body: str) -> str:
    return f"<figure><figcaption>{escape(title)}</figcaption>{body}</figure>"


def heat_map(
    title: str, rows: Sequence[str], columns: Sequence[str], cells: Mapping[tuple[int, int], Cell]
) -> str:
    """Colours on a logarithmic scale, or nothing if no value is known."""
    known = [cell.value for cell in cells.values() if cell.value is not None]
    if not known:
        return ""
    positive = [value for value in known if 0 < value < math.inf]
    low, high = min(positive, default=1.0), max(positive, default=1.0)
    # At least a factor of two, so that rounding errors do not look like a pattern.
    slack = math.sqrt(max(1.0, 2 * low / high))
    low, high = low / slack, high * slack

    def cell(found: Cell | None) -> str:
        if found is None:
            return "<td></td>"
        value, label = found.value, escape(found.label)
        if value is None:
            return f'<td class="blank" title="{label}: unknown">?</td>'
        if not math.isfinite(value):
            return f'<td class="broken" title="{label}: not finite">!</td>'
        if value == 0:
            return f'<td class="blank" title="{label}: 0">0</td>'
        shade = _shade((math.log(value) - math.log(low)) / (math.log(high) - math.log(low)))
        return f'<td style="background:{shade}" title="{label}: {value:.3g}"></td>'

    head = "".join(f"<th><span>{escape(column)}</span></th>" for column in columns)
    body = "".join(
        f"<tr><th>{escape(name)}</th>"
        + "".join(cell(cells.get((row, column))) for column in range(len(columns)))
        + "</tr>\n"
        for row, name in enumerate(rows)
    )
    stops = ",".join(_shade(stop / 4) for stop in range(5))
    bar = f'<i style="background:linear-gradient(90deg,{stops})"></i>'
    key = f'<p class="key">{f"{low:.2g}{bar}{high:.2g}" if positive else "No value is above 0"}</p>'
    table = (
        f'<table class="heat"><thead><tr><th></th>{head}</tr></thead><tbody>{body}</tbody></table>'
    )
    return _figure(title, key + table)


def _shade(share: float) -> str:
    below = min(int(4 * share), 3)
    pairs = zip(_SCALE[below], _SCALE[below + 1], strict=True)
    return "#" + "".join(f"{round(a + (b - a) * (4 * share - below)):02x}" for a, b in pairs)


def line_plot(title: str, series: Mapping[str, Sequence[Point]]) -> str:
    """Up to three lines over steps. Positive values that span a factor of 30 get a log axis."""
    lines = {name: _thinned(points) for name, points in series.items()}
    points = [point for line in lines.values() for point in line]
    if not (values := [point.y for point in points if point.y is not None]):
        return ""
    logarithmic = 0 < 30 * min(values) <= max(values)
    if logarithmic:
        low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
        stride = -(-(high - low) // 6)
        ticks = {float(power): f"1e{power}" for power in range(low, high + stride, stride)}
    else:
        ticks = {tick: f"{tick:.6g}" for tick in _ticks(min(values), max(values))}
    first, last = min(point.x for point in points), max(point.x for point in points)
    bottom, top = min(ticks), max(ticks)

    def x(step: float) -> float:
        share = (step - first) / (last - first) if last > first else 0.5
        return round(_LEFT + 6 + share * (_WIDTH - _LEFT - _RIGHT - 12), 1)

    def y(level: float) -> float:
        return round(_TOP + (top - level) / (top - bottom) * (_HEIGHT - _TOP - _BOTTOM), 1)

    def parts() -> Iterator[str]:
        for level, text in ticks.items():
            yield f'<path class="grid" d="M{_LEFT} {y(level)}H{_WIDTH - _RIGHT}"/>'
            yield _text(_LEFT - 6, y(level) + 4, text, "end")
        steps = [s for s in _ticks(first, last) if first <= s <= last and s == int(s)]
        for step in steps if len(steps) > 1 else {first, last}:
            yield _text(x(step), _HEIGHT - _BOTTOM + 16, f"{step:,.0f}", "middle")
        yield _text((_LEFT + _WIDTH - _RIGHT) / 2, _HEIGHT - 4, "step", "middle")
        for colour, line in zip(_COLOURS, lines.values(), strict=False):
            places = [
                (x(p.x), y(math.log10(p.y) if logarithmic else p.y), p)
                for p in line
                if p.y is not None
            ]
            path = " ".join(f"{left},{height}" for left, height, _ in places)
            yield f'<polyline points="{path}" stroke="{colour}"/>'
            for left, height, point in places if len(places) <= _MOST_MARKS else ():
                tip = escape(f"{point.label} at step {point.x:,.0f}: {point.y:.4g}".lstrip())
                circle = f'<circle cx="{left}" cy="{height}" r="2.5" fill="{colour}">'
                yield f"{circle}<title>{tip}</title></circle>"
        for step in {point.x for point in points if point.y is None}:
            mark = f'<path class="broken" d="M{x(step)} {_TOP}V{_HEIGHT - _BOTTOM}">'
            yield f"{mark}<title>not finite at step {step:,.0f}</title></path>"

    names = zip(_COLOURS, lines, strict=False) if len(lines) > 1 else ()
    key = "".join(f'<b style="background:{colour}"></b>{escape(name)}' for colour, name in names)
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
    return _figure(
        title, f'<p class="key">{key}</p>' * bool(key) + svg + "".join(parts()) + "</svg>"
    )


def _thinned(points: Sequence[Point]) -> list[Point]:
    """A long line by the extremes of each stretch, so that no spike is lost."""
    if len(points) <= _MOST_POINTS:
        return list(points)
    size, kept = -(-2 * len(points) // _MOST_POINTS), []
    for start in range(0, len(points), size):
        ranked = sorted(points[start : start + size], key=lambda p: (p.y is None, p.y or 0))
        kept += sorted({ranked[0], ranked[-1]}, key=lambda point: point.x)
    return kept


def _ticks(low: float, high: float) -> list[float]:
    """Two to seven round numbers that enclose a range."""
    span = max(high - low, 1e-4 * abs(high), 1e-30) if high > low else max(abs(high), 1e-30) / 2
    unit = 10.0 ** math.floor(math.log10(span / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if 5 * unit * factor >= span)
    first = math.floor(low / step)
    return [number * step for number in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def _text(x: float, y: float, text: object, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
