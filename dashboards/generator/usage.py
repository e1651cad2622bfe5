"""Usage: where the time went, over the jobs that finished in the range."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards.generator import job_columns as jobs
from dashboards.generator import links
from dashboards.generator.frame import Folded, Line, frame
from dashboards.generator.panels import bars, figure, note
from dashboards.generator.promql import JOB_KEY, gained, last, milliseconds, of_sources, once, total
from dashboards.generator.tables import SOURCE, Column, table
from dashboards.site import USAGE_PAGE, USAGE_UID

HELD = 'phase!="pending"'
PENDING = 'phase="pending"'
HOURS = "suffix:h"
WHAT_IS_COUNTED = (
    "Only what Prometheus saw: the attempts that ended in this range, after its first scrape. "
    f"For accounts, use {USAGE_PAGE}, which also counts older and active jobs, "
    "and ranks waste by team, cause and node."
)


def dashboard() -> Dashboard:
    compiles = last(of_sources("training_compiles_total"))
    return frame(
        USAGE_UID,
        "Accelerator time, waits and failures. A job counts, whole, at the moment that it ends.",
        "7d",
        {
            "": [[note("What is counted here", WHAT_IS_COUNTED)], _headlines()],
            "Accelerator time": [_accelerator_time()],
            "Waits": [_waits()],
            "Outcomes": [_outcomes(), _failed_jobs()],
            "Compiles": Folded("compiles", f"{compiles} > 0", [_compiles()]),
        },
    ).refresh("15m")


def _gain(metric: str, own_labels: str, *matchers: str, by: str = "") -> str:
    return total(gained(of_sources(metric, *matchers)), own_labels, by)


def _accelerator_hours(phase: str, by: str) -> str:
    labels = "user, phase, accelerator_type"
    return f"{_gain('training_accelerator_seconds_total', labels, phase, by=by)} / 3600"


def _finished(*matchers: str, by: str = "") -> str:
    return _gain("training_jobs_finished_total", "kind, state", *matchers, by=by)


def _mean_length(*matchers: str, by: str = "") -> str:
    seconds, count = (
        _gain(f"training_phase_duration_seconds_{part}", "kind, phase", *matchers, by=by)
        for part in ("sum", "count")
    )
    return f"{seconds} / ({count} > 0)"


def _headlines() -> Line:
    failed = _finished('state="failed"')
    decided = _finished('state=~"succeeded|failed"')
    hits, known = (
        _gain("training_compiles_total", "cache", f'cache=~"{cache}"')
        for cache in ("hit", "hit|miss")
    )
    return [
        figure("Jobs finished", "Jobs that ended in the range.", "short", _finished()).decimals(0),
        figure(
            "Failure rate",
            "Failed jobs, of those that succeeded or failed. Cancelled jobs are left out. "
            "A planned time-out counts as failed here. The usage report sets those apart.",
            "percentunit",
            f"{failed} / ({decided} > 0)",
        ),
        figure(
            "Mean wait",
            "The mean time that finished jobs spent pending.",
            "s",
            _mean_length(PENDING),
        ),
        figure(
            "Compile cache hits",
            "Compiles served from the cache, of those for which that is known.",
            "percentunit",
            f"{hits} / ({known} > 0)",
        ),
    ]


def _accelerator_time() -> Line:
    by_user = "source, user, accelerator_type"
    return [
        table(
            "Accelerator hours by user",
            "Accelerators times hours, of the jobs that ended in the range. Waiting is demand, "
            "not use. Types are never added together.",
            [],
            [
                SOURCE,
                Column("User", "user"),
                Column("Type", "accelerator_type"),
                *(
                    Column(
                        title,
                        expression=_accelerator_hours(f'phase="{phase}"', by_user),
                        unit=HOURS,
                        settings={"decimals": 2},
                    )
                    for title, phase in (
                        ("Running", "running"),
                        ("Preparing", "preparing"),
                        ("Waiting", "pending"),
                    )
                ),
            ],
            descending="Running",
        )
        .filterable(False)
        .min_width(85),
        bars(
            "Accelerator hours by phase",
            "The time for which accelerators were held, by what their jobs were doing.",
            HOURS,
            "{{accelerator_type}} {{phase}}",
            _accelerator_hours(HELD, "accelerator_type, phase"),
        ).decimals(2),
    ]


def _waits() -> Line:
    buckets = _gain(
        "training_phase_duration_seconds_bucket", "kind, phase, le", PENDING, by="source, kind, le"
    )
    return [
        bars(
            "Mean wait by kind",
            "The mean time that finished jobs spent pending.",
            "s",
            "{{source}} {{kind}}",
            _mean_length(PENDING, by="source, kind"),
        ).height(6),
        bars(
            "90th percentile wait",
            "Nine in ten finished jobs waited less. Estimated from histogram buckets.",
            "s",
            "{{source}} {{kind}}",
            f"histogram_quantile(0.9, {buckets}) >= 0",
        ),
        bars(
            "Mean time preparing",
            "The mean time between leaving the queue and running.",
            "s",
            "{{source}} {{kind}}",
            _mean_length('phase="preparing"', by="source, kind"),
        ),
    ]


def _compiles() -> Line:
    seconds = _gain("training_compile_seconds_total", "user, cache", by="user")
    return [
        bars(
            "Compiles by cache result",
            "Compiles that succeeded.",
            "short",
            "{{cache}}",
            _gain("training_compiles_total", "cache", by="cache"),
        )
        .decimals(0)
        .height(6),
        bars(
            "Compile time by user",
            "The ten users whose compile jobs ran for longest.",
            "s",
            "{{user}}",
            f"sort_desc(topk(10, {seconds}))",
        ),
    ]


def _outcomes() -> Line:
    failures = jobs.failures()
    return [
        bars(
            "Jobs by outcome",
            "Jobs that ended in the range. For `ended` the outcome is not known.",
            "short",
            "{{state}}",
            _finished(by="state"),
        )
        .decimals(0)
        .height(6),
        bars(
            "Failures by reason",
            "Jobs that the agent saw fail in the range, by root cause where that is known.",
            "short",
            "{{reason}}",
            f"sort_desc(count by (reason) ({failures}))",
        ).decimals(0),
    ]


def _failed_jobs() -> Line:
    failures = jobs.failures()
    # The range is too long for the subquery in `latest`, so prefer the labels that name a user.
    info = of_sources("training_job_info")
    named = of_sources("training_job_info", 'user!=""')
    known = f"topk by ({JOB_KEY}) (1, {last(named)} or on ({JOB_KEY}) {last(info)})"
    return [
        table(
            "Failed jobs",
            "Each job that the agent saw fail in the range. Click an id to open that job.",
            [jobs.among(once(known, f"{JOB_KEY}, job_name, user, kind"), failures)],
            [
                *jobs.linked_job(of_sources, failures),
                jobs.NAME,
                jobs.USER,
                jobs.REASON,
                Column("Seen", expression=milliseconds(failures), unit="dateTimeAsIso", width=160),
                SOURCE,
                jobs.KIND,
            ],
            descending="Seen",
            empty="No job was seen to fail in this time range",
            keys=jobs.keys(failures),
        ).id(links.FAILED_TABLE.panel_id)
    ]
