"""The geometry of a plot of one figure. Positions are percentages of the width or height."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Literal, NamedTuple

from agent.model.values import number
from exporters.views.schema import PointEntry
from exporters.views.words.formats import clock, figure
from exporters.web.pages.timeline import Tick, time_ticks

_MAX_TICKS = 4
_LOG_SCALE_RATIO = 30  # beyond this, one spike would flatten the rest of the line


class Mark(NamedTuple):
    x: float
    y: float  # from the top; a value that is not finite is at the very top
    finite: bool
    label: str
    attempt: int  # of the run, on a run's page


@dataclass(frozen=True, slots=True)
class Plot:
    title: str
    latest: str
    caption: str
    warning: str  # of the values that are not finite
    marks: list[Mark]
    x_title: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]

    @property
    def lines(self) -> list[str]:
        """Give SVG points, broken between attempts and where the value is not finite.

        A lone point is a line of no length, which a round cap makes a dot.
        """
        pieces = groupby(self.marks, lambda mark: (mark.finite, mark.attempt))
        runs = (list(run) for (finite, _), run in pieces if finite)
        return [" ".join(f"{m.x},{m.y}" for m in (*run, run[-1])) for run in runs]


def loss_plots(points: Sequence[PointEntry]) -> list[Plot | None]:
    """Give a plot for each sub-job, since their losses are unrelated."""
    series: dict[str, list[PointEntry]] = {}
    for point in points:
        series.setdefault(point.sub_job_id or "", []).append(point)
    named = {
        id_: f"Loss of {id_.partition(':')[2] or id_}" for id_ in series if id_ and len(series) > 1
    }
    return [plot_of(named.get(id_, "Loss"), own, "loss") for id_, own in sorted(series.items())]


def plot_of(
    title: str,
    points: Sequence[PointEntry],
    name: Literal["loss", "samples_per_second"],
    *,
    from_zero: bool = False,
) -> Plot | None:
    stated = [point for point in points if getattr(point, name) is not None]
    if not stated:
        return None
    values = [number(getattr(point, name)) for point in stated]
    finite = [value for value in values if value is not None]
    xs, x_title, x_ticks = _x_axis(stated)
    low, high = min(finite, default=0.0), max(finite, default=0.0)
    logarithmic = not from_zero and high > low * _LOG_SCALE_RATIO > 0
    if logarithmic:
        y_of, y_ticks = _log_axis(low, high)
    else:
        y_of, y_ticks = _linear_axis(min(0.0, low) if from_zero else low, high)
    attempts = [getattr(point, "attempt", 0) for point in stated]
    marks = [
        Mark(
            round(x, 2),
            0.0 if value is None else round(y_of(value), 2),
            value is not None,
            f"{figure(getattr(point, name))} at {_place(point)}"
            + f", attempt {attempt + 1}" * bool(attempts[-1]),
            attempt,
        )
        for x, value, point, attempt in zip(xs, values, stated, attempts, strict=True)
    ]
    caption = (
        f"first {figure(getattr(stated[0], name))}, lowest {figure(low)}, highest {figure(high)}"
    )
    broken = next((mark for mark in marks if not mark.finite), None)
    return Plot(
        title + " (log scale)" * logarithmic,
        figure(getattr(stated[-1], name)),
        caption if finite else "no finite value",
        f"first {broken.label}" if broken else "",
        marks,
        x_title,
        x_ticks,
        y_ticks if finite else [],
    )


def _place(point: PointEntry) -> str:
    step = "" if point.step is None else f"step {point.step:,}, "
    return f"{step}{clock(point.at)}"


def _x_axis(points: Sequence[PointEntry]) -> tuple[list[float], str, list[Tick]]:
    """Go by step, unless the steps are missing, stand still or go back, as after a resume."""
    steps = [point.step for point in points if point.step is not None]
    if len(steps) == len(points) > 1 and all(a < b for a, b in pairwise(steps)):
        first, span = steps[0], steps[-1] - steps[0]
        whole = (step for step in _round_numbers(first, steps[-1]) if step == int(step))
        ticks = [Tick(100 * (step - first) / span, figure(step)) for step in whole]
        return [100 * (step - first) / span for step in steps], "step", ticks
    times = [point.at or 0.0 for point in points]
    seconds = times[-1] - times[0]
    xs = [100 * (at - times[0]) / seconds if seconds else 0.0 for at in times]
    return xs, f"time from {clock(times[0])}", time_ticks(max(1.0, seconds))


def _linear_axis(low: float, high: float) -> tuple[Callable[[float], float], list[Tick]]:
    span = high / 2 - low / 2  # halved, since the whole can overflow
    if span <= 1e-9 * max(abs(low), abs(high), 1e-290):
        return lambda _: 50.0, [Tick(50.0, figure(high))]

    def y_of(value: float) -> float:
        return 96 - 88 * ((value / 2 - low / 2) / span)

    values = _round_numbers(low, high)
    labels = [figure(value) if abs(value) < 1e6 else f"{value:.4g}" for value in values]
    if len(set(labels)) < len(labels):
        labels = [f"{value:.12g}" for value in values]
    return y_of, [Tick(y_of(value), label) for value, label in zip(values, labels, strict=True)]


def _log_axis(low: float, high: float) -> tuple[Callable[[float], float], list[Tick]]:
    bottom, top = math.log10(low), math.log10(high)

    def y_of(value: float) -> float:
        return 96 - 88 * (math.log10(value) - bottom) / (top - bottom)

    powers = range(math.ceil(bottom), math.floor(top) + 1)
    values = [10.0**power for power in powers[:: math.ceil(len(powers) / _MAX_TICKS)]]
    if top - bottom < 2.5:
        thirds = (3 * 10.0**power for power in (powers[0] - 1, *powers))
        values += (value for value in thirds if low <= value <= high)
    return y_of, [Tick(y_of(value), f"{value:g}") for value in values]


def _round_numbers(low: float, high: float) -> list[float]:
    rough = high / _MAX_TICKS - low / _MAX_TICKS
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 2.5, 5, 10) if power * factor >= rough)
    return [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
