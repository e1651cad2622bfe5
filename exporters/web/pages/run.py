"""Renders a run's page. Positions are percentages of the width."""

from collections.abc import Iterator
from typing import NamedTuple

from exporters.views.schema import Budget, JobView, RunView, StretchEntry
from exporters.views.words import runs
from exporters.views.words.formats import clock, length, words
from exporters.web.pages.plots import loss_plots, plot_of
from exporters.web.pages.render import render
from exporters.web.pages.timeline import time_ticks

_THINNEST = 0.15


class Bar(NamedTuple):
    category: str
    x: float
    width: float
    title: str


def run_page(run: RunView, job: JobView) -> str:
    """`job` is the run's current job."""
    began_at, span = run.began_at or 0.0, max(1.0, run.wall_seconds)
    lanes: dict[int, list[Bar]] = {attempt.attempt: [] for attempt in run.attempts}
    for stretch in run.timeline:
        lanes[stretch.attempt].append(_bar(stretch, began_at, span))
    plots = [*loss_plots(run.training), plot_of("Evaluation loss", run.evaluation, "loss")]
    return render(
        "run.html",
        root="../../",
        now=run.now,
        run=run,
        job=job,
        say=runs,
        length=length,
        shares=_shares,
        lanes=lanes,
        ticks=time_ticks(span),
        plots=[plot for plot in plots if plot],
    )


def _bar(stretch: StretchEntry, began_at: float, span: float) -> Bar:
    """Where in a stretch each category fell is not known, so the largest gives the colour."""
    start, end = (at or began_at for at in (stretch.start, stretch.end))
    spent = sorted(stretch.seconds.items(), key=lambda item: -item[1])
    told = ", ".join(f"{words(name)} {length(seconds)}" for name, seconds in spent)
    width = max(_THINNEST, 100 * (end - start) / span)
    x = min(100 * (start - began_at) / span, 100 - width)
    category = spent[0][0] if spent else "unaccounted"
    return Bar(category, round(x, 3), round(width, 3), f"From {clock(start)}: {told}")


def _shares(budget: Budget) -> Iterator[Bar]:
    x, whole = 0.0, sum(budget.values())
    for name, time_spent, share in runs.budget_rows(budget):
        width = 100 * budget[name] / whole
        yield Bar(name, round(x, 3), round(width, 3), f"{words(name)} {time_spent} ({share})")
        x += width
