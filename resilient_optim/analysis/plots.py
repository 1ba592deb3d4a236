"""Plots as inline SVG, with a logarithmic value axis. All text in them is escaped."""

from __future__ import annotations

import html
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..schema.text import printable

_WIDTH, _HEIGHT = 560, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 16, 12, 40
# Paul Tol's "muted" scheme, which readers with a colour deficiency can tell apart, and a grey.
COLOURS = (
    *("#332288", "#cc6677", "#117733", "#88ccee", "#882255"),
    *("#ddcc77", "#44aa99", "#999933", "#aa4499", "#777777"),
)


class Point(NamedTuple):
    x: int
    y: float | None
    label: str


def escape(text: object) -> str:
    return html.escape(printable(str(text)))


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def dashes(number: int) -> str:
    """Tells apart the series that have to share a colour."""
    return ("none", "5 3", "1.5 3")[number // len(COLOURS) % 3]


def legend(names: Sequence[str]) -> str:
    items = (
        f'<span><svg width="22" height="8"><path d="M0 4H22" stroke="{colour(number)}" '
        f'stroke-width="3" stroke-dasharray="{dashes(number)}"/></svg> {escape(name)}</span>'
        for number, name in enumerate(names)
    )
    return f'<p class="legend">{"".join(items)}</p>'


def figure(
    title: str,
    axis: str,
    series: Mapping[str, Sequence[Point]],
    names: Mapping[int, str] | None = None,
) -> str:
    """One line for each series, or nothing if no value is positive. `names` relabels ticks."""
    shown = [[point for point in points if point.y and point.y > 0] for points in series.values()]
    points = [point for line in shown for point in line]
    if not points:
        return ""
    exponents = [math.log10(point.y or 1) for point in points]
    low = math.floor(min(exponents))
    high = max(low + 1, math.ceil(max(exponents)))
    xs = sorted({point.x for point in points})

    def x(value: float) -> float:
        share = (value - xs[0]) / (xs[-1] - xs[0]) if len(xs) > 1 else 0.5
        return round(_LEFT + 14 + share * (_WIDTH - _LEFT - _RIGHT - 28), 1)

    def y(exponent: float) -> float:
        return round(_TOP + (high - exponent) / (high - low) * (_HEIGHT - _TOP - _BOTTOM), 1)

    def parts() -> Iterator[str]:
        for exponent in range(low, high + 1, -(-(high - low) // 8)):
            yield f'<path class="grid" d="M{_LEFT} {y(exponent)}H{_WIDTH - _RIGHT}"/>'
            yield _text(_LEFT - 6, y(exponent) + 4, f"1e{exponent}", "end")
        last = -math.inf
        for value in xs:
            if x(value) - last >= 44:
                last = x(value)
                yield _text(last, _HEIGHT - _BOTTOM + 16, (names or {}).get(value, value), "middle")
        yield _text((_LEFT + _WIDTH - _RIGHT) / 2, _HEIGHT - 4, axis, "middle")
        for number, line in enumerate(shown):
            places = [(x(p.x), y(math.log10(p.y or 1)), p) for p in sorted(line)]
            path = " ".join(f"{left},{top}" for left, top, _ in places)
            fill = colour(number) if dashes(number) == "none" else "#fff"
            yield f'<g stroke="{colour(number)}" fill="{fill}">'
            yield f'<polyline points="{path}" stroke-dasharray="{dashes(number)}"/>'
            for left, top, point in places:
                tip = f"<title>{escape(point.label)}: {point.y:.3g}</title>"
                yield f'<circle cx="{left}" cy="{top}" r="2.5">{tip}</circle>'
            yield "</g>"

    return (
        f"<figure><figcaption>{escape(title)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
        f"{''.join(parts())}</svg></figure>"
    )


def _text(x: float, y: float, text: object, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
