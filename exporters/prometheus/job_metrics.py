"""The metrics of one job. Each also has `source` and `job_id`.

They hold timestamps, never ages, so their text changes only when the job does.
"""

import math
from collections.abc import Callable, Iterable, Iterator

from agent.model.causes import RootCause
from agent.model.conditions import ConditionName
from agent.model.job import Job
from agent.model.observations import Failure, Progress, Usage
from agent.model.states import PHASES, PendingReason, State
from agent.model.totals import Histogram, OperationTotals
from agent.model.values import label_name
from exporters.prometheus.explanation_metrics import EXPLANATION_METRICS
from exporters.prometheus.metric import Metric, Sample, single

_ALERTING_REASONS = (PendingReason.IDLE_CAPACITY, PendingReason.UNSCHEDULABLE)


def _own_restarts(job: Job) -> Iterator[Sample]:
    if job.attempts[-1].number and job.own_restarts:
        yield (job.run_id,), len(job.own_restarts)


def _info(job: Job) -> Iterator[Sample]:
    facts = job.facts
    yield (
        (job.platform, job.kind, facts.name, facts.user, facts.namespace, facts.model, facts.pool),
        1,
    )


def _labels(job: Job) -> Iterator[Sample]:
    if job.labels:
        yield {label_name(key): value for key, value in job.labels.items()}, 1


def _compile(job: Job) -> Iterator[Sample]:
    if job.fed_by:
        yield (job.fed_by.job_id, job.fed_by.method), 1


def _open_phase(job: Job) -> Iterator[Sample]:
    if phase := job.open_phase:
        yield (phase.name,), phase.start


def _stuck_at(job: Job) -> Iterator[Sample]:
    # Every phase always has a series, so that a query that looks back finds no old deadline.
    for phase in PHASES:
        yield (phase,), (phase is job.state and job.stuck_at) or math.inf


def _reason_since(job: Job) -> Iterator[Sample]:
    known = job.last_known_reason
    for reason in _ALERTING_REASONS if job.state is State.PENDING else ():
        yield (reason,), known.since if known and known.reason is reason else math.inf


def _conditions(job: Job) -> Iterator[Sample]:
    since = {condition.name: condition.due_at for condition in job.conditions if condition.holds}
    if job.journal.training:  # the manual promises +Inf for these two while they do not hold
        since.setdefault(ConditionName.LOSS_NOT_FINITE, math.inf)
        since.setdefault(ConditionName.SLOWED, math.inf)
    return (((name,), at) for name, at in since.items())


def _failure_seen(job: Job) -> Iterator[Sample]:
    # The cause decides who gets the alert, so wait until the job's own output has been read.
    if job.counted or not job.confirmed:
        failure = job.failure or Failure()
        yield (failure.reason, failure.root_cause or RootCause.UNKNOWN), job.failure_seen_at


def _per_operation(
    read: Callable[[OperationTotals], float | Histogram | None],
) -> Callable[[Job], Iterable[Sample]]:
    return lambda job: (
        ((sub_job_id, name), read(totals))
        for sub_job_id, sub_job in job.sub_jobs.items()
        for name, totals in sub_job.operations.items()
    )


def _timestamp(event: str, help_: str, read: Callable[[Job], float | None]) -> Metric[Job]:
    return Metric(f"training_job_{event}_timestamp_seconds", "gauge", help_, (), single(read))


def _latest(
    read: Callable[[Progress], float | None], *, evaluation: bool = False
) -> Callable[[Job], list[Sample]]:
    def figure(job: Job) -> float | None:
        points = job.journal.evaluation if evaluation else job.journal.training
        return read(points[-1]) if points else None

    return single(figure)


def _finish_estimate(job: Job) -> Iterator[Sample]:
    if estimate := job.estimated_end:
        yield ("lower" if estimate.is_lower_bound else "none",), estimate.at


def _start_estimate(job: Job) -> Iterator[Sample]:
    if forecast := job.forecast:
        yield ("lower",), forecast.start_p10
        if not forecast.too_wide:
            yield ("median",), forecast.start_p50
            yield ("upper",), forecast.start_p90


def _usage(name: str, help_: str, read: Callable[[Usage], float | None]) -> Metric[Job]:
    return Metric(
        f"training_job_{name}",
        "gauge",
        help_,
        ("sub_job_id",),
        lambda job: [((usage.sub_job_id,), read(usage)) for usage in job.journal.usage],
        stable=False,
        needs="journal.usage",
    )


def _sub_job_info(job: Job) -> Iterator[Sample]:
    for sub_job_id, sub_job in job.sub_jobs.items():
        yield (sub_job_id, sub_job.facts.type, sub_job.facts.model, sub_job.facts.reason), 1


STUCK_AT: Metric[Job] = Metric(
    "training_job_stuck_at_timestamp_seconds",
    "gauge",
    "When the job becomes overdue in this phase; +Inf when it is not in it, or cannot be judged.",
    ("phase",),
    _stuck_at,
)

CONDITIONS: Metric[Job] = Metric(
    "training_job_condition_since_timestamp_seconds",
    "gauge",
    "Since when each condition has held. `slowed` and `loss_not_finite` are otherwise +Inf.",
    ("condition",),
    _conditions,
)

OPERATION_METRICS: tuple[Metric[Job], ...] = (
    Metric(
        "training_job_operation_duration_seconds",
        "summary",
        "Completed operations, failed ones included, and the time that they took.",
        ("sub_job_id", "operation"),
        _per_operation(lambda totals: totals.durations),
        needs="sub_jobs",
    ),
    Metric(
        "training_job_operation_errors_total",
        "counter",
        "Operations that failed.",
        ("sub_job_id", "operation"),
        _per_operation(lambda totals: totals.errors),
        needs="sub_jobs",
    ),
    Metric(
        "training_job_operation_request_bytes_total",
        "counter",
        "Size of the requests, for operations whose records state one.",
        ("sub_job_id", "operation"),
        _per_operation(lambda totals: totals.request_bytes),
        needs="sub_jobs",
    ),
    Metric(
        "training_job_operation_response_bytes_total",
        "counter",
        "Size of the responses, for operations whose records state one.",
        ("sub_job_id", "operation"),
        _per_operation(lambda totals: totals.response_bytes),
        needs="sub_jobs",
    ),
)

JOB_METRICS: tuple[Metric[Job], ...] = (
    Metric(
        "training_job_info",
        "gauge",
        "What the job is and whose it is. A label is empty when the platform does not say.",
        ("platform", "kind", "job_name", "user", "job_namespace", "model", "pool"),
        _info,
    ),
    Metric(
        "training_job_run_info",
        "gauge",
        "The run that the job belongs to, and the trace that holds its spans.",
        ("run_id", "trace_id"),
        lambda job: [((job.run_id, job.trace_id), 1)],
    ),
    Metric(
        "training_job_trace_info",
        "gauge",
        "The job's trace, once a span of the job has been queued or sent. Link by this one.",
        ("trace_id",),
        lambda job: [((job.trace_id,), 1)] if job.traced else [],
    ),
    Metric(
        "training_job_compile_info",
        "gauge",
        "On an execute job: the compile job that fed it, and how the two were matched.",
        ("compile_job_id", "method"),
        _compile,
        needs="fed_by",
    ),
    Metric(
        "training_job_labels",
        "gauge",
        "The job's own labels, as far as its source allow-lists them.",
        ("label_*",),
        _labels,
        needs="labels",
    ),
    Metric(
        "training_job_system_info",
        "gauge",
        "One series for each system that the job was given.",
        ("system",),
        lambda job: [((system,), 1) for system in dict.fromkeys(job.facts.systems or ())],
        needs="facts.systems",
    ),
    Metric(
        "training_job_state",
        "gauge",
        "The job's current state. Only that one state has a series.",
        ("state",),
        lambda job: [((job.state,), 1)],
    ),
    Metric(
        "training_job_phase_start_timestamp_seconds",
        "gauge",
        "When the phase that the job is in began.",
        ("phase",),
        _open_phase,
    ),
    Metric(
        "training_job_phase_elapsed_seconds",
        "gauge",
        "Time spent in a phase that has closed, summed over attempts.",
        ("phase",),
        lambda job: [((phase,), seconds) for phase, seconds in job.closed_seconds().items()],
    ),
    STUCK_AT,
    CONDITIONS,
    _timestamp("submitted", "When the job was submitted.", lambda job: job.submitted_at),
    _timestamp("started", "When the job first began to run.", lambda job: job.started_at),
    _timestamp("ended", "When the job ended.", lambda job: job.ended_at),
    _timestamp(
        "last_progress", "When the job last showed progress.", lambda job: job.last_progress_at
    ),
    _timestamp("last_error", "When an operation last failed.", lambda job: job.last_error_at),
    Metric(
        "training_job_failure_seen_timestamp_seconds",
        "gauge",
        "When the agent learned that the job had failed. History has no such series.",
        ("reason", "root_cause"),
        _failure_seen,
        needs="failure_seen_at",
    ),
    Metric(
        "training_job_accelerators",
        "gauge",
        "Accelerators that the job holds or has asked for.",
        ("accelerator_type",),
        lambda job: [((job.facts.accelerator_type,), job.facts.accelerators)],
    ),
    Metric(
        "training_sub_job_state",
        "gauge",
        "A sub-job's current state. Only that one state has a series.",
        ("sub_job_id", "state"),
        lambda job: [((id_, sub_job.state), 1) for id_, sub_job in job.sub_jobs.items()],
        needs="sub_jobs",
    ),
    Metric(
        "training_sub_job_info",
        "gauge",
        "What a sub-job is, and the platform's code for why it is in its state.",
        ("sub_job_id", "type", "model", "reason"),
        _sub_job_info,
        needs="sub_jobs",
    ),
    Metric(
        "training_sub_job_accelerators",
        "gauge",
        "Accelerators that a sub-job has asked for. One that shares another's has 0.",
        ("sub_job_id",),
        lambda job: [((id_,), sub_job.facts.accelerators) for id_, sub_job in job.sub_jobs.items()],
        needs="sub_jobs",
    ),
    Metric(
        "training_job_pending_reason",
        "gauge",
        "Why the job is pending. Only that one reason has a series.",
        ("reason",),
        lambda job: [((job.diagnosis.reason,), 1)] if job.diagnosis else [],
    ),
    Metric(
        "training_job_pending_reason_since_timestamp_seconds",
        "gauge",
        "Since when a pending job has had this reason, else +Inf. It holds through outages.",
        ("reason",),
        _reason_since,
    ),
    Metric(
        "training_job_usual_wait_seconds",
        "gauge",
        "Nine in ten like jobs that have to wait should start within this. It sets the deadline.",
        (),
        single(lambda job: job.deadline.usual if job.deadline else None),
        stable=False,
    ),
    Metric(
        "training_job_blocked_by_info",
        "gauge",
        "Up to ten jobs that hold what this pending job needs, or are ahead of it.",
        ("blocking_job_id",),
        lambda job: (
            [((id_,), 1) for id_ in dict.fromkeys(job.diagnosis.blocked_by)]
            if job.diagnosis
            else []
        ),
    ),
    Metric(
        "training_job_changed_timestamp_seconds",
        "gauge",
        "When the agent last learned something new of a job that is no longer active.",
        (),
        single(lambda job: None if job.active else job.changed_at),
    ),
    Metric(
        "training_job_restarts_total",
        "counter",
        "Those of its run's restarts after which this same job began again.",
        ("run_id",),
        _own_restarts,
        needs="own_restarts",
    ),
    Metric(
        "training_job_priority",
        "gauge",
        "The job's priority. Lower goes first.",
        (),
        single(lambda job: job.facts.priority),
    ),
    Metric(
        "training_job_queue_position",
        "gauge",
        "Jobs queued ahead of this pending job, so 0 is next.",
        (),
        single(lambda job: job.facts.queue_position if job.state is State.PENDING else None),
    ),
    Metric(
        "training_job_compile_cache_hit",
        "gauge",
        "On a compile job: 1 if its result was in the cache, 0 if it had to be built.",
        (),
        single(lambda job: job.facts.cache_hit),
    ),
    _timestamp(
        "timeout",
        "When a time limit or the platform's timeout will end the job, if nothing changes.",
        lambda job: job.times_out_at,
    ),
    _timestamp(
        "last_checkpoint",
        "When the job's newest checkpoint was saved.",
        lambda job: job.journal.last_saved_at,
    ),
    Metric(
        "training_job_step",
        "gauge",
        "The latest training step.",
        (),
        _latest(lambda p: p.step),
        needs="journal.training",
    ),
    Metric(
        "training_job_loss",
        "gauge",
        "The latest training loss.",
        (),
        _latest(lambda p: p.loss),
        needs="journal.training",
    ),
    Metric(
        "training_job_eval_loss",
        "gauge",
        "The latest evaluation loss.",
        (),
        _latest(lambda point: point.loss, evaluation=True),
        needs="journal.evaluation",
    ),
    Metric(
        "training_job_samples_per_second",
        "gauge",
        "The latest training rate, as the job reports it.",
        (),
        _latest(lambda point: point.samples_per_second),
        needs="journal.training",
    ),
    Metric(
        "training_job_estimated_end_timestamp_seconds",
        "gauge",
        "When the job expects to finish. With `bound` lower, that is the earliest time.",
        ("bound",),
        _finish_estimate,
        stable=False,
    ),
    Metric(
        "training_job_estimated_start_timestamp_seconds",
        "gauge",
        "When a pending job is likely to start. Eight in ten should start from `lower` to `upper`.",
        ("bound",),
        _start_estimate,
        stable=False,
    ),
    _usage("usage_timestamp_seconds", "When the usage figures were measured.", lambda u: u.at),
    _usage("accelerator_usage_ratio", "Mean use of accelerators.", lambda u: u.accelerator_ratio),
    _usage(
        "accelerator_memory_usage_ratio",
        "Share of accelerator memory in use.",
        lambda usage: usage.accelerator_memory_ratio,
    ),
    _usage(
        "accelerator_memory_used_bytes",
        "Accelerator memory in use, over all devices.",
        lambda usage: usage.accelerator_memory_bytes,
    ),
    _usage("accelerator_power_watts", "Power drawn by all accelerators.", lambda u: u.power_watts),
    _usage("cpu_usage_ratio", "Mean use of the hosts' CPUs.", lambda u: u.cpu_ratio),
    _usage("memory_usage_ratio", "Share of the hosts' memory in use.", lambda u: u.memory_ratio),
    *EXPLANATION_METRICS,
    *OPERATION_METRICS,
)
