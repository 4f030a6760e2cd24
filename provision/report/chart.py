"""Lay out a line chart for the page's template to draw as SVG. Its size does not depend on the run's length."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .curves import Array
from .run import Spans

WIDTH, HEIGHT, POINTS = 460, 150, 230
OVERLAY_HEIGHT = 230
FULL_WIDTH, FULL_HEIGHT = 1100, 240
"""Those of a chart that has a row to itself."""
_TIME_UNITS = ((3 * 86400, 86400, "days"), (3 * 3600, 3600, "hours"), (180, 60, "minutes"), (0, 1, "seconds"))
_Range = tuple[float, float]
_Size = tuple[int, int]


@dataclass(frozen=True)
class Line:
    label: str
    x: Array
    y: Array


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    paths: list[tuple[str, str]]
    """A label and an SVG path for each line."""
    shaded: list[tuple[float, float]]
    faint: Sequence[tuple[str, str]] = ()
    """Paths to draw behind the others."""
    height: int = HEIGHT
    width: int = WIDTH

    @property
    def is_full(self) -> bool:
        return self.width == FULL_WIDTH


def thin(line: Line) -> Line:
    """Means over equal stretches of x. A stretch with only unknown values stays a gap."""
    known_x = np.isfinite(line.x)
    x, y = line.x[known_x], line.y[known_x]
    if len(x) <= POINTS or x.min() == x.max():
        return Line(line.label, x[:POINTS], y[:POINTS])
    bins = np.minimum((x - x.min()) * (POINTS / (x.max() - x.min())), POINTS - 1).astype(np.int64)
    known, size = np.isfinite(y), np.bincount(bins)
    with np.errstate(invalid="ignore"):
        means = np.bincount(bins, np.where(known, y, 0)) / np.bincount(bins, known)
    return Line(line.label, np.bincount(bins, x)[size > 0] / size[size > 0], means[size > 0])


def _ticks(low: float, high: float) -> Array:
    """Round numbers from at or below `low` to at or above `high`."""
    span = high - low if high - low > 1e-6 * abs(high) else abs(high) or 1
    power = 10.0 ** math.floor(math.log10(span / 5))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= span / 5)
    first = math.floor(low / step)
    return step * np.arange(first, max(math.ceil(high / step - 1e-9), first + 1) + 1.0)


def _label(value: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e12:
            return f"{value / size:.4g}{letter}"
    return f"{value:.4g}"


def _path(x: Array, y: Array) -> str:
    """Each stretch starts with a line of no length, so that a lone point shows as a dot."""
    pieces, drawing = [], False
    for across, down in zip(x.tolist(), y.tolist(), strict=True):
        if math.isfinite(down):
            pieces.append(
                f" {across:.0f},{down:.1f}" if drawing else f"M{across:.0f},{down:.1f}h0L{across:.0f},{down:.1f}"
            )
        drawing = math.isfinite(down)
    return "".join(pieces)


def by_step(title: str, lines: list[Line], from_zero: bool = True, full: bool = False) -> Chart | None:
    return _chart(title, "step", lines, [], from_zero, 0, (FULL_WIDTH, FULL_HEIGHT) if full else (WIDTH, HEIGHT))


def by_time(title: str, lines: list[Line], whole: tuple[float, float], steady: Spans, top: float = 0) -> Chart | None:
    """A chart over the job's time. What lies outside `steady` is shaded. The y axis reaches at least `top`."""
    start, end = whole
    _, unit, name = next(each for each in _TIME_UNITS if max(0, end - start) >= each[0])
    edges = [(edge - start) / unit for edge in (start, *(edge for span in steady for edge in span), end)]
    shifted = [Line(line.label, (line.x - start) / unit, line.y) for line in map(thin, lines)]
    return _chart(title, name, shifted, list(zip(edges[::2], edges[1::2], strict=True)), True, top, (WIDTH, HEIGHT))


def overlaid(title: str, front: list[Line], back: list[Line], since: float = 0) -> Chart | None:
    """Curves from the share `since` of their steps on.

    The axes fit those in `front`. The whole chart also fits most of `back`, but a run that diverged leaves it.
    """
    front, back = ([thin(line) for line in lines] for lines in (front, back))
    drawn = [line for line in front if np.isfinite(line.y).any()]
    if not drawn:
        return None
    right = max(float(line.x.max()) for line in (*drawn, *(() if since else back)) if len(line.x))
    left = since * right if since else min(0, *(float(line.x.min()) for line in drawn))
    spans = [_span(line, left) for line in drawn]
    low, high = _usual_span(spans, spans[0])
    if not since:
        low, high = _usual_span([(low, high), *(_span(line, left) for line in back)], (low, high))
    if not high >= low or (since and max((line.x >= left).sum() for line in drawn) < 2):
        return None
    return _lay_out(title, "step", front, back, [], (left, right), (low, high), (WIDTH, OVERLAY_HEIGHT))


def _span(line: Line, left: float) -> _Range:
    y = line.y[(line.x >= left) & np.isfinite(line.y)]
    return float(y.min(initial=np.inf)), float(y.max(initial=-np.inf))


def _usual_span(spans: list[_Range], first: _Range) -> _Range:
    """What holds all `spans` but those that lie far outside the `first`."""
    far = max(3 * (first[1] - first[0]), abs(first[0]), abs(first[1]))
    near = [(low, high) for low, high in spans if first[0] - far <= low and high <= first[1] + far] or spans
    return min(low for low, _ in near), max(high for _, high in near)


def _chart(
    title: str, x_label: str, lines: list[Line], shaded: Spans, from_zero: bool, top: float, size: _Size
) -> Chart | None:
    lines = [line for line in map(thin, lines) if np.isfinite(line.y).any()]
    if not lines:
        return None
    xs = np.concatenate([*(line.x for line in lines), np.ravel(shaded), [0]])
    ys = np.concatenate([line.y[np.isfinite(line.y)] for line in lines])
    low, high = min(ys.min(), 0) if from_zero else ys.min(), max(ys.max(), top) if top else ys.max()
    finite = [Line(line.label, line.x, np.where(np.isfinite(line.y), line.y, np.nan)) for line in lines]
    return _lay_out(title, x_label, finite, [], shaded, (xs.min(), xs.max()), (low, high), size)


def _lay_out(
    title: str, x_label: str, front: list[Line], back: list[Line], shaded: Spans, xs: _Range, ys: _Range, size: _Size
) -> Chart:
    width, height = size
    left, right = xs[0], max(xs[1], xs[0] + 1e-9)
    x_ticks, y_ticks = _ticks(left, right), _ticks(*ys)
    x_ticks = x_ticks[(left <= x_ticks) & (x_ticks <= right)]

    def across(x: Array) -> Array:
        return np.round((x - left) / (right - left) * width, 1)

    def down(y: Array) -> Array:
        bottom, top = float(y_ticks[0]), float(y_ticks[-1])
        return np.round(np.clip((top - y) / (top - bottom), -99, 99) * height, 1)

    def path(line: Line) -> tuple[str, str]:
        start = max(0, int((line.x < left).sum()) - 1)
        return line.label, _path(across(line.x[start:]), down(line.y[start:]))

    return Chart(
        title,
        x_label,
        list(zip(across(x_ticks).tolist(), map(_label, x_ticks), strict=True)),
        list(zip(down(y_ticks).tolist(), map(_label, y_ticks), strict=True)),
        [path(line) for line in front],
        [(start, round(end - start, 1)) for start, end in across(np.reshape(shaded, (-1, 2))).tolist() if end > start],
        [path(line) for line in back],
        height,
        width,
    )
