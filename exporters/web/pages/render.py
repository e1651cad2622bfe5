"""Renders documents as HTML. Links are relative, so any path prefix works."""

import math
import re
import time
from functools import cache
from typing import TYPE_CHECKING

from agent import VERSION
from agent.collect.plugin.readings import web_link
from agent.model.causes import RootCause
from agent.model.conditions import ConditionName
from agent.model.nodes import folded
from agent.model.values import MAX_NAME_LENGTH, brief_duration, counted
from agent.tracking.evidence.journal import MAX_CHECKPOINTS, MAX_INTERVALS, MAX_NOTICES
from exporters.views.links import page_path, run_path
from exporters.views.query import ATTENTION_FILTERS, STATES, Query
from exporters.views.schema import JobList, JobView, ListedJob, Status, Time
from exporters.views.words import formats
from exporters.views.words.record import (
    attempt_words,
    blocker_words,
    cause_of,
    cause_word,
    events_of,
    last_line_of,
    outcome_word,
    output_words,
    progress_words,
    state_word,
    stretches_of,
    tasks_words,
)
from exporters.views.words.runs import checkpoint_sentence, finish_sentence
from exporters.web.pages.plots import loss_plots, plot_of
from exporters.web.pages.timeline import timeline_of

if TYPE_CHECKING:
    import jinja2


def _ago(context: "jinja2.runtime.Context", at: float) -> str:
    seconds = context["now"] - at
    return f"{brief_duration(seconds)} ago" if seconds > -1 else f"in {brief_duration(-seconds)}"


def _run_query(job: ListedJob, **others: str) -> str:
    """Filter a listing to the job's run. A search for an array's number would find others too."""
    tasks = re.match(rf"{re.escape(job.run_id)}[\W_]", job.job_id)
    wanted = {"id_prefix": tasks[0]} if tasks else {"q": job.run_id}
    return Query(source=job.source).encoded(**wanted, **others)


def _runbook_section(job: ListedJob) -> str | None:
    alerts = (ConditionName(each.condition).about.alert for each in job.conditions if each.holds)
    return (next(alerts, None) or "").lower() or None


_GLOBALS = {
    "version": VERSION,
    "page_path": page_path,
    "run_path": run_path,
    "run_query": _run_query,
    "listing_query": Query().encoded,
}
_FILTERS = {
    "counted": counted,
    "cause": cause_of,
    "cause_word": cause_word,
    "attempt_words": attempt_words,
    "folded": folded,
    "name": formats.name_of,
    "outcome": outcome_word,
    "runbook_section": _runbook_section,
    "state": state_word,
    "tasks": tasks_words,
    "blocker_words": blocker_words,
    "finish": finish_sentence,
    "resume": checkpoint_sentence,
    "last_line": last_line_of,
    "output_words": output_words,
    "progress": progress_words,
    "clock": formats.clock,
    "figure": formats.figure,
    "latency": formats.latency,
    "percent": lambda ratio: f"{ratio:.0%}",
    "words": formats.words,
    "reason": formats.reason_words,
    "web_link": web_link,
}


@cache
def _environment() -> "jinja2.Environment":
    import jinja2  # it is a tenth of the daemon's start-up time

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("exporters.web"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= _GLOBALS
    environment.filters |= {**_FILTERS, "ago": jinja2.pass_context(_ago)}
    return environment


def render(template: str, root: str = "./", **values: object) -> str:
    """`root` leads from the page to the overview."""
    return _environment().get_template(template).render(values, root=root)


def overview_page(
    status: Status, listing: JobList, query: Query, check_command: str | None = None
) -> str:
    last_page = max(0, listing.total - 1) // query.limit * query.limit
    return render(
        "overview.html",
        now=status.now,
        status=status,
        listing=listing,
        query=query,
        states=STATES,
        attentions=ATTENTION_FILTERS,
        causes=RootCause,
        last_page=last_page,
        check_command=check_command,
    )


def job_page(job: JobView) -> str:
    plots = [
        *loss_plots(job.training),
        plot_of("Samples per second", job.training, "samples_per_second", from_zero=True),
        plot_of("Evaluation loss", job.evaluation, "loss"),
    ]
    watched_since = job.watched_since
    phase_lengths: dict[tuple[int, str], list[str]] = {}
    for stretch in stretches_of(job, job.now):
        paused = stretch.name == "suspended"
        lengths = phase_lengths.setdefault(
            (stretch.attempt, "pending" if paused else stretch.name), []
        )
        lengths.append(stretch.length + " suspended" * paused)
    return render(
        "job.html",
        root="../../",
        now=job.now,
        job=job,
        timeline=timeline_of(job),
        events=events_of(job),
        unwatched=(job.first_activity_at or math.inf) < watched_since,
        ended_unwatched=job.final and (job.last_activity_at or 0.0) < watched_since,
        phase_lengths=phase_lengths,
        operations=[
            (name, sub_job.sub_job_id, totals)
            for sub_job in job.sub_jobs
            for name, totals in sub_job.operations.items()
        ],
        kept={
            "sub_phases": MAX_INTERVALS,
            "notices": MAX_NOTICES,
            "checkpoints": MAX_CHECKPOINTS,
            "name": MAX_NAME_LENGTH,
        },
        plots=[plot for plot in plots if plot],
    )


def problem_page(root: str, title: str, explanation: str) -> str:
    return render(
        "problem.html", root=root, now=Time(time.time()), title=title, explanation=explanation
    )
