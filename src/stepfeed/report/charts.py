"""The geometry of the page's charts. The template draws them as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stepfeed.documents import Array
from stepfeed.report.curves import Curve, Spike
from stepfeed.report.figures import SourceFigures, Stretch

WIDTH, HEIGHT = 480, 200
LEFT, RIGHT, TOP, BOTTOM = 46, 468, 10, 176
_MOST_POINTS, _MOST_STRETCHES = 400, 200
COLOURS = 8


class Shape(NamedTuple):
    kind: str
    """Its CSS classes."""
    path: str
    title: str = ""
    step: int | None = None
    """That it links to."""


@dataclass
class Chart:
    title: str
    xs: list[tuple[float, str]]
    ys: list[tuple[float, str]]
    shapes: list[Shape] = field(default_factory=list)
    legend: list[str] = field(default_factory=list)


class _Axis:
    def __init__(self, low: float, high: float, start: int, stop: int, whole: bool = False) -> None:
        self.low, self.high = low, high if high > low else low + max(abs(low), 1)
        self._start, self._stop, self._whole = start, stop, whole

    def __call__(self, value: float) -> float:
        return round(self._start + (value - self.low) / (self.high - self.low) * (self._stop - self._start), 1)

    def ticks(self, share: bool = False) -> list[tuple[float, str]]:
        power = 10.0 ** math.floor(math.log10((self.high - self.low) / 5))
        gap = max(next(n * power for n in (1, 2, 5, 10) if (self.high - self.low) / (n * power) <= 5), self._whole)
        values = [n * gap for n in range(math.ceil(self.low / gap), math.floor(self.high / gap + 1e-9) + 1)]
        return [(self(value), f"{value * 100:.4g}%" if share else short(value, 5)) for value in values]


def short(number: float, digits: int = 3) -> str:
    for size, letter in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size * 0.9995 <= abs(number) < 1e15:
            return f"{number / size:.{digits}g}{letter}"
    return f"{number:.{digits}g}"


def histogram(source: SourceFigures, seq_len: int) -> Chart:
    """Each bar is a quarter of a doubling."""
    starts = [start for start, _ in source.histogram]
    edges = [*starts, max(starts[-1] + 1, math.ceil(starts[-1] * 2**0.25))]
    low, high = math.floor(math.log2(edges[0])), math.ceil(math.log2(max(edges[-1], seq_len + 1)))
    x, y = _Axis(low, high, LEFT, RIGHT), _Axis(0, max(count for _, count in source.histogram), BOTTOM, TOP, True)
    powers = range(low, high + 1, 1 + (high - low) // 9)
    chart = Chart(source.label, [(x(n), f"{2 ** (n - 10)}k" if n > 9 else str(2**n)) for n in powers], y.ticks())
    for (start, count), stop in zip(source.histogram, edges[1:], strict=True):
        box = _box(x(math.log2(start)), x(math.log2(stop)) - 0.5, BOTTOM, min(y(count), BOTTOM - 1))
        cut = start > seq_len and source.packing != "concat"
        chart.shapes += [
            Shape("over" if cut else "area c0", box, f"{start:,} to {stop - 1:,} tokens: {count:,}")
        ] * bool(count)
    if seq_len >= 2**low:
        chart.shapes.append(Shape("limit", f"M{x(math.log2(seq_len))} {TOP}V{BOTTOM}", f"seq_len {seq_len:,}"))
    return chart


def mixture(stretches: Sequence[Stretch], steps: int | None) -> Chart:
    """The sources beyond the largest few share the last colour."""
    end = steps or max(2 * stretches[-1].first_step, 1000)
    x, y = _Axis(0, end, LEFT, RIGHT, True), _Axis(0, 1, BOTTOM, TOP)
    peaks: dict[str, float] = {}
    for name, share in (pair for stretch in stretches for pair in stretch.shares.items()):
        peaks[name] = max(share, peaks.get(name, 0))
    names = list(peaks) if len(peaks) <= COLOURS else sorted(peaks, key=lambda name: -peaks[name])[: COLOURS - 1]
    legend = names + [f"{len(peaks) - len(names):,} others"] * (len(peaks) > len(names))
    chart = Chart("Share of the rows, by step" + " (endless)" * (not steps), x.ticks(), y.ticks(True), legend=legend)
    stretches = stretches[:: 1 + len(stretches) // _MOST_STRETCHES]
    for stretch, stop in zip(stretches, [*(later.first_step for later in stretches[1:]), end], strict=True):
        shares, below = [stretch.shares.get(name, 0) for name in names], 0.0
        for number, (name, share) in enumerate(zip(legend, [*shares, 1 - sum(shares)], strict=False)):
            title = f"{name[:60]}: {share:.1%} from step {stretch.first_step:,}, in {stretch.batch_size:,} rows"
            box = _box(x(stretch.first_step), x(stop), y(below), y(below := below + share))
            chart.shapes += [Shape(f"area c{number}", box, title)] * (share > 1e-9)
    return chart


def lines(title: str, curves: Mapping[str, Curve], share: bool = False, spikes: Sequence[Spike] = ()) -> Chart:
    """A long curve is drawn as the means of its stretches, in a band from their least to their most."""
    steps, values = (np.concatenate(columns) for columns in zip(*curves.values(), strict=True))
    low, high = float(values.min()), float(values.max())
    floor = low - (high - low) / 20 if low < 0 or (low > high / 3 and not share) else 0
    x = _Axis(float(steps.min()), float(steps.max()), LEFT, RIGHT, True)
    y = _Axis(floor, min(high + (high - floor) / 20, 1 if share else math.inf), BOTTOM, TOP)
    chart = Chart(title, x.ticks(), y.ticks(share), legend=list(curves) if len(curves) > 1 else [])

    def points(xs: Array, ys: Array) -> str:
        return "L".join(f"{x(a)} {y(b)}" for a, b in zip(xs.tolist(), ys.tolist(), strict=True))

    for number, (steps, values) in enumerate(curves.values()):
        starts = np.arange(0, len(steps), -(-len(steps) // _MOST_POINTS))
        at, means = steps[starts], np.add.reduceat(values, starts) / np.diff(starts, append=len(steps))
        if len(starts) < len(steps):
            band = (
                points(at, np.maximum.reduceat(values, starts)),
                points(at[::-1], np.minimum.reduceat(values, starts)[::-1]),
            )
            chart.shapes.append(Shape(f"band c{number}", f"M{band[0]}L{band[1]}Z"))
        chart.shapes.append(Shape(f"line c{number}", f"M{points(at, means)}"))
        if len(at) < 10:
            chart.shapes += [
                Shape(f"area c{number}", _dot(x(a), y(b), 2.5), f"{b:.4g}") for a, b in zip(at, means, strict=True)
            ]
    for step, loss, _ in spikes:
        chart.shapes.append(Shape("spike", _dot(x(step), y(loss), 4.5), f"Step {step:,}: loss {loss:.4g}", step))
    return chart


def _box(left: float, right: float, bottom: float, top: float) -> str:
    return f"M{left:.1f} {bottom}V{top}H{right:.1f}V{bottom}Z"


def _dot(x: float, y: float, radius: float) -> str:
    return f"M{x - radius:.1f} {y}a{radius} {radius} 0 1 0 {2 * radius} 0a{radius} {radius} 0 1 0 {-2 * radius} 0"
