"""The geometry of small plots. templates/charts.html draws them as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from exportgate.reports.formatting import digits

# In pixels: the whole plot, and the edges of the frame that holds the points.
_WIDTH = 460
_HEIGHT = 230
_LEFT = 56
_RIGHT = _WIDTH - 24
_TOP = 22
_BOTTOM = _HEIGHT - 38
# The radius of a point of size 0, and how much is added at size 1.
_LEAST_RADIUS = 2.5
_ADDED_RADIUS = 9
# The room that a label takes, and its distance from its point.
_LETTER_WIDTH = 6.5
_LINE_HEIGHT = 13
_LABEL_GAP = 3

# An axis has about this many spaces between its ticks.
_TICK_SPACES = 4
# The ends beyond which a logarithmic axis does not go.
_SMALLEST = 1e-12
_LARGEST = 1e30


@dataclass(frozen=True)
class Point:
    """One value to plot, in the data's own units."""

    x: float
    # None stands for a value that is not finite, which is drawn at the top.
    y: float | None
    # Shown on hovering.
    title: str
    # Shown beside the point.
    label: str = ""
    # Its area, from 0 to 1.
    size: float = 0
    # Whether it is drawn in the colour of a failure.
    marked: bool = False


class Dot(NamedTuple):
    """A point with its place and radius in pixels."""

    point: Point
    x: float
    y: float
    radius: float


class Tick(NamedTuple):
    """A mark on an axis."""

    pixel: float
    text: str


class DotLabel(NamedTuple):
    """A point's label, with its place in pixels."""

    text: str
    x: float
    y: float


@dataclass(frozen=True)
class Chart:
    """A plot that is laid out in pixels, ready to draw."""

    title: str
    x_name: str
    dots: list[Dot]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    # The height of the line that shows a limit.
    limit: float | None
    # Whether a line joins the dots.
    joined: bool
    labels: list[DotLabel]

    size = (_WIDTH, _HEIGHT)
    frame = (_LEFT, _TOP, _RIGHT, _BOTTOM)


def chart(
    title: str, x_name: str, points: Sequence[Point], log: bool, limit: float | None = None, joined: bool = True
) -> Chart:
    """Return the layout of a plot. `log` makes its y axis logarithmic.

    Points that are `joined` are a series over whole numbers. Others are a scatter, whose x axis starts at 0.
    """
    xs = [point.x for point in points]
    x_axis = _round_numbers(min(xs) if joined else 0, max(xs), whole=joined)
    ys = [point.y for point in points if point.y is not None]
    if limit is not None:
        ys.append(limit)
    y_axis = _powers_of_ten(ys) if log else _round_numbers(0, max(ys, default=1), whole=False)

    dots = []
    for point in points:
        radius = round(_LEAST_RADIUS + _ADDED_RADIUS * point.size**0.5, 1)
        dots.append(Dot(point, _x_pixel(point.x, x_axis), _y_pixel(point.y, y_axis, log), radius))
    return Chart(
        title=title,
        x_name=x_name,
        dots=dots,
        x_ticks=[Tick(_x_pixel(x, x_axis), digits(x)) for x in x_axis],
        y_ticks=[Tick(_y_pixel(y, y_axis, log), f"{y:.0e}" if log else digits(y)) for y in y_axis],
        limit=_y_pixel(limit, y_axis, log) if limit else None,
        joined=joined,
        labels=_place_labels(dots),
    )


def _x_pixel(value: float, axis: Sequence[float]) -> float:
    share = (value - axis[0]) / (axis[-1] - axis[0])
    return round(_LEFT + share * (_RIGHT - _LEFT), 1)


def _y_pixel(value: float | None, axis: Sequence[float], log: bool) -> float:
    if value is None:
        return _TOP
    lowest = axis[0]
    highest = axis[-1]
    share = math.log(max(value, lowest) / lowest) / math.log(highest / lowest) if log else value / highest
    return round(_BOTTOM - share * (_BOTTOM - _TOP), 1)


def _place_labels(dots: Sequence[Dot]) -> list[DotLabel]:
    """Return each label above its point, and above any label that it would cover."""
    labelled = [dot for dot in dots if dot.point.label]
    placed: list[DotLabel] = []
    # A pixel's y grows downwards, so this starts with the lowest.
    for dot in sorted(labelled, key=lambda dot: -dot.y):
        text = dot.point.label
        y = dot.y - dot.radius - _LABEL_GAP
        for other in placed:
            room_needed = _LETTER_WIDTH * (len(other.text) + len(text)) / 2
            if abs(other.x - dot.x) < room_needed:
                y = min(y, other.y - _LINE_HEIGHT)
        placed.append(DotLabel(text, dot.x, y))
    return placed


def _round_numbers(low: float, high: float, whole: bool) -> list[float]:
    """Return at least two evenly spaced round numbers that cover a range."""
    rough_step = (high - low) / _TICK_SPACES or abs(high) or 1
    unit = 10 ** math.floor(math.log10(rough_step))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough_step)
    if whole:
        step = max(step, 1)
    first = math.floor(low / step)
    last = max(first + 1, math.ceil(high / step))
    return [index * step for index in range(first, last + 1)]


def _powers_of_ten(values: Sequence[float]) -> list[float]:
    """Return evenly spaced powers of ten that cover the positive values. A value of 0 sits on the lowest."""
    positive = [value for value in values if value > 0]
    low = max(_SMALLEST, min(positive, default=_SMALLEST))
    high = min(max([low, *values]), _LARGEST)
    first = math.floor(math.log10(low))
    last = math.floor(math.log10(high)) + 1
    stride = math.ceil((last - first) / _TICK_SPACES)
    return [10.0**power for power in range(first, last + stride, stride)]
