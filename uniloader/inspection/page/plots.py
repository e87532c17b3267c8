"""Small plots, as inline SVG."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from uniloader.inspection.page.markup import Html, colour, svg, tag

_WIDTH, _HEIGHT = 560, 150
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 536, 8, 128
_MAX_BARS = 64


@dataclass
class _Axes:
    x_max: float
    y_min: float
    y_max: float

    def x(self, value: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * value / self.x_max

    def y(self, value: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * (value - self.y_min) / (self.y_max - self.y_min)

    def path(self, points: Iterable[tuple[float, float]]) -> str:
        return " ".join(f"{self.x(x):.1f},{self.y(y):.1f}" for x, y in points)

    def figure(self, title: str, marks: Sequence[Html], marked_x: float | None, legend: Any = None) -> Html:
        scales = []
        for value in _ticks(self.y_min, self.y_max, 4):
            y = self.y(value)
            scales.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, class_="grid"))
            scales.append(tag("text", f"{value:g}", x=_LEFT - 6, y=y + 4, text_anchor="end", class_="tick"))
        for value in filter(float.is_integer, _ticks(0, self.x_max, 7)):
            place = {"x": self.x(value), "y": _BOTTOM + 16, "text_anchor": "middle"}
            scales.append(tag("text", f"{value:,.0f}", class_="tick", **place))
        if marked_x is not None:
            x = self.x(marked_x)
            scales.append(tag("line", x1=x, x2=x, y1=_TOP, y2=_BOTTOM, class_="marker"))
        return tag("figure", tag("figcaption", title), svg(title, _WIDTH, _HEIGHT, scales, marks), legend)


def line_plot(
    title: str, series: Mapping[str, Sequence[tuple[float, float]]], marked_step: int | None = None
) -> Html:
    """Return a plot with a line of (step, value) points for each name."""
    steps, values = zip(*(point for points in series.values() for point in points), strict=True)
    axes = _Axes(max(1, marked_step or 0, *steps), min(0, *values), 1.1 * max(0, *values) or 1)
    curves = []
    for number, points in enumerate(series.values()):
        path = axes.path([points[0], *points])  # so that a lone point is a dot
        curves.append(tag("polyline", points=path, stroke_linecap="round", class_=f"curve {colour(number)}"))
    return axes.figure(title, curves, marked_step, _legend(series))


def share_plot(title: str, steps: Sequence[int], shares: Mapping[str, Sequence[float]]) -> Html:
    """Return a plot of each name's share at the `steps`, stacked up to 100%."""
    axes, floor, bands = _Axes(max(1, *steps), 0, 100), [0.0] * len(steps), []
    for number, (name, values) in enumerate(shares.items()):
        top = [below + 100 * value for below, value in zip(floor, values, strict=True)]
        outline = axes.path([*zip(steps, top, strict=True), *zip(steps[::-1], floor[::-1], strict=True)])
        bands.append(tag("polygon", tag("title", name), points=outline, class_=f"band {colour(number)}"))
        floor = top
    return axes.figure(title, bands, None, _legend(shares))


def histogram(title: str, values: Sequence[int], limit: int | None = None) -> Html:
    """Return a histogram of positive whole numbers, with those above the `limit` set apart."""
    largest = max(limit or 0, *values)
    width = -(-largest // _MAX_BARS)
    # The bars' edges start from the limit, so that none straddles it.
    counts = Counter(value + ((limit or 0) - value) % width for value in values)
    axes = _Axes(largest + width, 0, 1.1 * max(counts.values()))
    bars = []
    for last, count in sorted(counts.items()):
        first, top = max(1, last - width + 1), axes.y(count)
        tip = tag("title", f"{first}{'' if first == last else f' to {last}'}: {count}")
        size = {"width": 0.9 * (axes.x(last + 1) - axes.x(first)), "height": _BOTTOM - top}
        kind = "bar over" if limit and last > limit else f"bar {colour(0)}"
        bars.append(tag("rect", tip, x=axes.x(first - 0.5), y=top, **size, class_=kind))
    return axes.figure(title, bars, limit and limit + 0.5)


def _legend(names: Iterable[str]) -> Html:
    entries = [tag("span", tag("span", "● ", class_=colour(n)), name) for n, name in enumerate(names)]
    return tag("div", entries, class_="legend")


def _ticks(low: float, high: float, most: int) -> list[float]:
    """Round numbers between the two."""
    rough = (high - low) / most
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= rough)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
