"""Queue and capacity: who waits, why, and for what."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards.generator import job_columns as jobs
from dashboards.generator.frame import Line, frame
from dashboards.generator.panels import bars, counts, graph, stacked
from dashboards.generator.promql import JOB_KEY, of_sources, once, total
from dashboards.generator.style import REASON_COLORS, colored
from dashboards.generator.tables import SOURCE, Column, share, table

POOL = "source, pool"
HARDWARE = "source, pool, accelerator_type"
POOL_LEGEND = "{{source}} / {{pool}}"
HARDWARE_LEGEND = POOL_LEGEND + " {{accelerator_type}}"
REASON = once(
    f"topk by ({JOB_KEY}) (1, {of_sources('training_job_pending_reason')})", f"{JOB_KEY}, reason"
)
OLDEST_WAIT = (
    f"time() - min by ({POOL}) ({of_sources('training_queue_oldest_wait_start_timestamp_seconds')})"
)


def dashboard() -> Dashboard:
    return frame(
        "traintrace-queue",
        "Which jobs wait and why, beside the capacity that they wait for.",
        "6h",
        {
            "Waiting now": [_waits(), _pending_jobs(), _blockers()],
            "Capacity": [_pools(), _capacity_trends()],
            "Queues over time": [_queue_trends()],
        },
    )


def _waits() -> Line:
    stalled = once(of_sources("training_queue_stalled_since_timestamp_seconds"), f"{POOL}, kind")
    return [
        bars(
            "Oldest wait per pool",
            "How long the oldest pending job in each pool has waited.",
            "s",
            POOL_LEGEND,
            OLDEST_WAIT,
        ).height(6),
        bars(
            "Time without movement",
            "How long jobs have waited with none ahead of them at work. 0 is a queue that moves.",
            "s",
            POOL_LEGEND,
            once(f"clamp_min(time() - {stalled}, 0)", POOL),
            orange=1,
        ),
    ]


def _pending_jobs() -> Line:
    pending = of_sources("training_job_state", 'state="pending"')
    info = f"topk by ({JOB_KEY}) (1, {of_sources('training_job_info')})"
    since = of_sources("training_job_phase_start_timestamp_seconds", 'phase="pending"')

    def value(metric: str) -> str:
        return jobs.among(once(of_sources(metric), JOB_KEY), pending)

    return [
        table(
            "Pending jobs",
            "Each job that is waiting, with the diagnosis. idle_capacity and unschedulable will "
            "not clear by themselves. Click an id to open that job.",
            [jobs.among(once(info, f"{JOB_KEY}, job_name, user, pool"), pending), REASON],
            [
                *jobs.linked_job(of_sources, pending),
                jobs.NAME,
                jobs.USER,
                Column("Waiting", expression=f"time() - {once(since, JOB_KEY)}", unit="s"),
                Column("Reason", "reason", meanings=colored(REASON_COLORS)),
                Column("Accelerators", expression=value("training_job_accelerators")),
                Column("Jobs ahead", expression=value("training_job_queue_position")),
                Column("Priority", expression=value("training_job_priority")),
                SOURCE,
                Column("Pool", "pool"),
            ],
            descending="Waiting",
        )
    ]


def _blockers() -> Line:
    blocked = of_sources("training_job_blocked_by_info")
    return [
        table(
            "Who waits for whom",
            "For each pending job, up to ten jobs that hold what it needs or are ahead of it.",
            [once(blocked, f"{JOB_KEY}, blocking_job_id")],
            [
                *jobs.linked_job(of_sources, blocked, "Pending job"),
                *jobs.linked_job(of_sources, blocked, "Waits for", "blocking_job_id"),
                SOURCE,
            ],
        ).height(6)
    ]


def _capacity(name: str) -> str:
    return once(of_sources(f"training_capacity_{name}_accelerators"), HARDWARE)


def _pools() -> Line:
    return [
        table(
            "Pools",
            "Accelerators by pool and type. Free is given only where the platform guarantees it. "
            "A source's rows leave when its figures are stale.",
            [],
            [
                SOURCE,
                Column("Pool", "pool"),
                Column("Type", "accelerator_type"),
                Column("Limit", expression=_capacity("limit")),
                Column("In use", expression=_capacity("in_use")),
                Column("Free", expression=_capacity("available")),
                Column("Asked for", expression=_capacity("pending")),
                share("Share in use", f"{_capacity('in_use')} / ({_capacity('limit')} > 0 < Inf)"),
            ],
            descending="In use",
        ).height(6)
    ]


def _capacity_trends() -> Line:
    return [
        counts(
            "In use and limit",
            "Accelerators that jobs hold, and the most that they may.",
            {
                f"{HARDWARE_LEGEND} in use": _capacity("in_use"),
                f"{HARDWARE_LEGEND} limit": f"{_capacity('limit')} < Inf",
            },
        ),
        counts(
            "Free and asked for",
            "Free accelerators, and those that waiting jobs ask for.",
            {
                f"{HARDWARE_LEGEND} free": _capacity("available"),
                f"{HARDWARE_LEGEND} asked for": _capacity("pending"),
            },
        ),
    ]


def _queue_trends() -> Line:
    by_reason = counts(
        "Pending jobs by reason",
        "Pending jobs, by their diagnosis.",
        {"{{reason}}": f"count by (reason) ({REASON})"},
    )
    return [
        counts(
            "Queue length",
            "Pending jobs in each pool.",
            {POOL_LEGEND: total(of_sources("training_queue_jobs"), "pool, kind", POOL)},
        ),
        graph(
            "Oldest wait",
            "How long the oldest pending job in each pool had waited.",
            "s",
            {POOL_LEGEND: OLDEST_WAIT},
        ),
        stacked(by_reason, REASON_COLORS),
    ]
