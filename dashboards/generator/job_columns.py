"""Table columns about jobs, above all the id that links to the Job dashboard."""

from agent.model.causes import RootCause
from dashboards.generator.promql import (
    JOB_KEY,
    Selector,
    last,
    latest,
    milliseconds,
    of_sources,
    once,
    relabel,
)
from dashboards.generator.style import REASON_COLORS, STATE_COLORS, colored, words
from dashboards.generator.tables import HIDDEN, Column
from dashboards.site import JOB_UID

MARGIN_SECONDS = 300

NAME = Column("Name", "job_name", settings={"custom.minWidth": 130})
USER = Column("User", "user")
KIND = Column("Kind", "kind")
STATE = Column("State", "state", meanings=colored(STATE_COLORS), width=100)
REASON = Column("Reason", "reason", meanings=colored(REASON_COLORS), width=160)


def keys(rows: str, key: str = JOB_KEY) -> str:
    return f"group by ({key}) ({rows})"


def linked_job(
    select: Selector, rows: str, title: str = "Job", label: str = "job_id", key: str = JOB_KEY
) -> list[Column]:
    """A job id, and two hidden columns with the range that its link opens.

    A job with no known submission keeps this dashboard's start. The range ends now for an active
    job, and for one whose margin would reach into the future.
    """
    each_row, on = keys(rows, key), f"source, {label}"

    def for_rows(seconds: str, otherwise: str) -> str:
        value = f"floor({milliseconds(f'({seconds})')})"
        if label != "job_id":
            value = once(relabel(value, "job_id", label), on)
        return f"{each_row} * on ({on}) group_left () {value} or {each_row} * {otherwise}"

    submitted = last(select("training_job_submitted_timestamp_seconds"))
    changed = last(select("training_job_changed_timestamp_seconds"))
    # Only inactive jobs have `changed`, but one may have become active again within the range.
    start = f"min by ({JOB_KEY}) ({submitted}) - {MARGIN_SECONDS}"
    end = f"{once(changed, JOB_KEY)} + {MARGIN_SECONDS} < time() {_unless_active(select)}"
    url = (
        f"/d/{JOB_UID}?var-source=${{__data.fields.source:percentencode}}"
        f"&var-job_id=${{__data.fields.{label}:percentencode}}"
        f"&from=${{__data.fields.{label}_from.text}}&to=${{__data.fields.{label}_to.text}}"
        "&var-datasource=${datasource:percentencode}"
    )
    link = {"links": [{"title": "Open this job over its lifetime", "url": url}]}
    whole = HIDDEN | {"decimals": 0}
    return [
        Column(title, label, width=320, settings=link),
        Column(f"{label}_from", expression=for_rows(start, "$__from"), settings=whole),
        Column(
            f"{label}_to",
            expression=for_rows(end, "0"),
            settings=whole | {"mappings": [words({"0": ("now", "text")})]},
        ),
    ]


def job_labels(select: Selector, metric: str, labels: str, rows: str = "") -> str:
    """The latest `labels` of each job, or only of the jobs in `rows`."""
    return among(once(latest(select(metric)), f"{JOB_KEY}, {labels}"), rows)


def present_labels(select: Selector, labels: str, rows: str) -> str:
    """As `job_labels`, and cheaper, for jobs that are reported now."""
    return among(once(present_info(select), f"{JOB_KEY}, {labels}"), rows)


def present_info(select: Selector) -> str:
    return f"topk by ({JOB_KEY}) (1, {select('training_job_info')})"


def job_value(select: Selector, metric: str, rows: str = "") -> str:
    return among(once(last(select(metric)), JOB_KEY), rows)


def job_time(select: Selector, title: str, metric: str) -> Column:
    expression = milliseconds(job_value(select, metric))
    return Column(title, expression=expression, unit="dateTimeAsIso", width=160)


def job_reason(select: Selector, rows: str = "") -> str:
    """Why a job is pending now, or why it failed."""
    pending = select("training_job_pending_reason")
    failed = last(select("training_job_failure_seen_timestamp_seconds"))
    either = f"{pending} or on ({JOB_KEY}) ({failed} {_unless_active(select)})"
    return among(_one_reason(either), rows)


def failures() -> str:
    """When each job's failure was seen, if that was in the range."""
    seen = last(of_sources("training_job_failure_seen_timestamp_seconds"))
    return _one_reason(f"{seen} >= $__from / 1000")


def _one_reason(series: str) -> str:
    """One series for each job, whose `reason` is the root cause if that is known."""
    known = "|".join(cause for cause in RootCause if cause is not RootCause.UNKNOWN)
    chosen = f"topk by ({JOB_KEY}) (1, {series})"
    return once(relabel(chosen, "root_cause", "reason", known), f"{JOB_KEY}, reason")


def _unless_active(select: Selector) -> str:
    return f"unless on ({JOB_KEY}) {select('training_job_phase_start_timestamp_seconds')}"


def among(series: str, rows: str) -> str:
    return f"{series} and on ({JOB_KEY}) ({rows})" if rows else series
